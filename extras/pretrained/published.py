"""A published model by its name or folder: which family it is, its weights, and its CTC head."""

from typing import Any

import torch
from torch import Tensor

from config import Config
from console import UserError, say
from extras.pretrained import alphabet, hub, parakeet, wav2vec2, whisper
from model import SAMPLE_RATE, AnyEncoder, Model
from text import Tokenizer

PARAKEET, WHISPER = "parakeet_ctc", "whisper"


def read_layout(source: str) -> dict[str, Any]:
    """All that it takes to build the encoder, which a checkpoint keeps."""
    config = hub.settings(source, "config.json")
    family = config.get("model_type")
    if family not in (*wav2vec2.FAMILIES, PARAKEET, WHISPER):
        raise UserError(
            f"{source} is a {family or 'different kind of'} model. Give a Parakeet CTC, Whisper, "
            "wav2vec2, XLS-R, HuBERT or WavLM one, as transformers saves it."
        )
    hearing = hub.settings(source, "preprocessor_config.json", "processor_config.json")
    hearing = hearing.get("feature_extractor", hearing)
    only: dict[str, Any]
    if family == PARAKEET:
        config, only = config.get("encoder_config") or {}, parakeet.ONLY
        layout = {name: config.get(name, usual) for name, usual in parakeet.LAYOUT.items()}
    elif family == WHISPER:
        only, layout = whisper.ONLY, {ours: config.get(its) for ours, its in whisper.NAMES.items()}
    else:
        only = wav2vec2.ONLY
        layout = {name: config.get(name, usual) for name, usual in wav2vec2.LAYOUT.items()}
        layout["do_normalize"] = hearing.get("do_normalize", True)
        if "do_normalize" not in hearing:
            say(f"{source} does not say whether to normalise its audio, so it is normalised.")
    for name, wanted in (only | {"sampling_rate": SAMPLE_RATE}).items():
        if (value := (config | hearing).get(name, wanted)) != wanted:
            raise UserError(
                f"{source} has {name} {value}, and only {wanted} works. Choose another."
            )
    if missing := [name for name, value in layout.items() if value is None]:
        raise UserError(f"the config.json of {source} gives no {missing[0]}. Download it again.")
    say(f"licence  of {source}: {hub.licence(source)}")
    return layout | {"model_type": family}


def encoder(layout: dict[str, Any], config: Config) -> AnyEncoder:
    """With no weights yet."""
    dropout = config.dropout
    assert dropout is not None, "sized chooses it"
    if layout["model_type"] == WHISPER:
        assert config.layers and config.width and config.subsampling
        size = config.layers, config.width, config.subsampling
        return whisper.WhisperEncoder(layout, *size, dropout)
    if layout["model_type"] == PARAKEET:
        return parakeet.ParakeetEncoder(layout, dropout)
    return wav2vec2.WaveEncoder(layout, dropout)


def load_weights(encoder: AnyEncoder, source: str) -> dict[str, Tensor]:
    """Fill the encoder, and return all the model's tensors, which may include a CTC head."""
    assert encoder.layout
    weights = hub.tensors(source)
    try:
        if encoder.layout["model_type"] in (PARAKEET, WHISPER):
            weights = {
                name.removeprefix("model.").removeprefix("encoder."): tensor
                for name, tensor in weights.items()
            }
            own = {name: x for name, x in encoder.state_dict().items() if name.startswith("top.")}
            weights |= own  # our blocks on Whisper
        else:
            weights = wav2vec2.renamed(weights, encoder)
        encoder.load_state_dict({name: weights[name] for name in encoder.state_dict()})
    except (KeyError, RuntimeError) as error:
        raise UserError(
            f"the weights of {source} do not fit its config.json ({str(error)[:200]!r}). Download "
            "both again."
        ) from None
    return weights


def _blank(source: str, tokens: dict[str, int]) -> int:
    """The tokenizer's padding, by which transformers decodes. config.json's may be another."""
    settings = hub.settings(source, "tokenizer_config.json", "special_tokens_map.json")
    if isinstance(padding := settings.get("pad_token"), dict):
        padding = padding.get("content")
    for name in str(padding), "<pad>", "[PAD]":
        if name in tokens:
            return tokens[name]
    return hub.settings(source, "config.json").get("pad_token_id") or 0


def _token_order(source: str) -> list[tuple[int, str]]:
    """The number and the name of each token of its CTC head, with the blank first."""
    config = hub.settings(source, "config.json")
    if not any("CTC" in name for name in config.get("architectures") or ["CTC"]):
        return []
    if config.get("model_type") == PARAKEET:
        described = hub.settings(source, "tokenizer.json")
        vocabulary = described.get("model", {}).get("vocab", {})
        if isinstance(vocabulary, list):  # a unigram model's pieces and scores
            vocabulary = {piece: token for token, (piece, _) in enumerate(vocabulary)}
        tokens = vocabulary | {x["content"]: x["id"] for x in described.get("added_tokens", ())}
    else:
        tokens = hub.settings(source, "vocab.json")
    if not tokens or not all(isinstance(token, int) for token in tokens.values()):
        return []
    names, blank = {token: name for name, token in tokens.items()}, _blank(source, tokens)
    order = sorted(range(config.get("vocab_size", 32)), key=lambda token: token != blank)
    return [(token, names.get(token, "")) for token in order]


def tokenizer(source: str) -> Tokenizer | None:
    """That of its CTC head, if it has one."""
    order = _token_order(source)
    return alphabet.of([name for _, name in order]) if order else None


def load_head(model: Model, source: str, weights: dict[str, Tensor]) -> None:
    order = [token for token, _ in _token_order(source)]
    prefix = next((each for each in ("lm_head", "ctc_head") if f"{each}.bias" in weights), None)
    if not prefix or len(weights[f"{prefix}.bias"]) != len(order):
        raise UserError(_no_head(source))
    matrix, bias = weights[f"{prefix}.weight"].flatten(1), weights[f"{prefix}.bias"]
    model.head.load_state_dict({"weight": matrix[order], "bias": bias[order]})


def _no_head(source: str) -> str:
    return (
        f"{source} has no CTC head with its tokens, so it cannot write text here yet. Train one on "
        f"your own speech: train.py --pretrained {source}"
    )


def recogniser(source: str) -> tuple[Model, Tokenizer]:
    """A model that was published with its CTC head, ready to decode."""
    layout = read_layout(source)
    if layout["model_type"] == WHISPER:
        raise UserError(
            f"only the encoder of {source} can be used here, so train a head on it first (train.py "
            f"--pretrained {source}), or for English give nvidia/parakeet-ctc-0.6b."
        )
    if not (tokens := tokenizer(source)):
        raise UserError(_no_head(source))
    with torch.device("meta"):  # random first weights would take seconds
        model = Model(encoder(layout, Config(dropout=0)), len(tokens))
    load_head(model.to_empty(device="cpu"), source, load_weights(model.encoder, source))
    return model.eval(), tokens
