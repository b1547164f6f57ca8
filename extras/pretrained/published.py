"""A published model by its name or folder: which family it is, its weights, and its head."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from config import Config
from console import UserError, say
from decode import Trained
from extras.decoders.hybrid import Hybrid
from extras.decoders.vocabulary import Paired, described
from extras.pretrained import alphabet, hub, parakeet, w2v_bert, wav2vec2, whisper, whisper_files
from model import SAMPLE_RATE, AnyEncoder, Model
from text import Normalizer, Tokenizer

OUR_TOKENS = "plainasr-tokens.model"  # in an export
PARAKEET, TDT, WHISPER, BERT = "parakeet_ctc", "parakeet_tdt", "whisper", "wav2vec2-bert"
_OUTER = re.compile(r"^(model|wav2vec2_bert)\.")  # where a model was saved with a head
_FILES = "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"
_PREPROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
)  # a model has one or the other


def is_ours(source: str) -> bool:
    """Did export.py write it? What transformers saves again keeps our key, but not our files."""
    config = hub.settings(source, "config.json")
    if config.get("model_type") == "plainasr":
        return True
    return "plainasr" in config and bool(hub.find(source, OUR_TOKENS))


def read_layout(source: str) -> dict[str, Any]:
    """All that it takes to build the encoder, which a checkpoint keeps."""
    config = hub.settings(source, "config.json")
    family = config.get("model_type")
    if family not in (*wav2vec2.FAMILIES, PARAKEET, TDT, WHISPER, BERT):
        raise UserError(
            f"{source} is a {family or 'different kind of'} model. Give a Parakeet CTC or TDT, "
            "Whisper, w2v-BERT, wav2vec2, XLS-R, HuBERT or WavLM one, as transformers saves it."
        )
    preprocessor = hub.settings(source, *_PREPROCESSOR_FILES)
    preprocessor = preprocessor.get("feature_extractor", preprocessor)
    only: dict[str, Any]
    if family in (PARAKEET, TDT):
        config, only = config.get("encoder_config") or {}, parakeet.ONLY
        layout = {name: config.get(name, usual) for name, usual in parakeet.LAYOUT.items()}
    elif family == WHISPER:
        only, layout = whisper.ONLY, {ours: config.get(its) for ours, its in whisper.NAMES.items()}
        layout["true_silence"] = True
    elif family == BERT:
        only, layout = w2v_bert.ONLY, w2v_bert.read_layout(config)
    else:
        only = wav2vec2.ONLY
        layout = {name: config.get(name, usual) for name, usual in wav2vec2.LAYOUT.items()}
        layout["do_normalize"] = preprocessor.get("do_normalize", True)
        if "do_normalize" not in preprocessor:
            say(f"{source} does not say whether to normalise its audio, so it is normalised.")
    for name, wanted in (only | {"sampling_rate": SAMPLE_RATE}).items():
        if (value := (config | preprocessor).get(name, wanted)) != wanted:
            raise UserError(
                f"{source} has {name} {value}, and only {wanted} works. Choose another."
            )
    if missing := [name for name, value in layout.items() if value is None]:
        raise UserError(f"the config.json of {source} gives no {missing[0]}. Download it again.")
    say(f"licence  of {source}: {(licence := hub.licence(source))}")
    hub_name = None if Path(source).is_dir() else source
    return layout | {"model_type": family, "licence": licence, "hub_name": hub_name}


def has_our_blocks(layout: dict[str, Any]) -> bool:
    """They lie between CTC and an encoder that was not trained for CTC."""
    return layout["model_type"] in (TDT, WHISPER) or layout.get("is_topped", False)


def files(source: str) -> dict[str, str]:
    """Those that describe it to transformers: its sizes, its tokens and its features."""
    paths = [*(hub.find(source, name) for name in _FILES), hub.find(source, *_PREPROCESSOR_FILES)]
    return {path.name: json.dumps(hub.settings(source, path.name)) for path in paths if path}


def with_decoder(layout: dict[str, Any], source: str) -> dict[str, Any] | None:
    """The layout with all that its decoder needs, if it has one."""
    if layout["model_type"] not in (TDT, WHISPER):
        return None
    layout = layout | {"files": files(source)}
    if layout["model_type"] == WHISPER and "tokenizer.json" not in layout["files"]:
        layout["files"]["tokenizer.json"] = whisper_files.tokenizer_json(source)
    if not described(layout, "tokenizer.json").get("decoder"):
        raise UserError(
            f"{source} has no tokenizer.json, which its decoder needs. Copy in that of the model "
            "that it was made from, or train it without its decoder: --head ctc."
        )
    if layout["model_type"] == WHISPER:
        whole = whisper_files.generation_config(layout)
        layout["files"]["generation_config.json"] = json.dumps(whole)
    return layout


def encoder(layout: dict[str, Any], config: Config) -> AnyEncoder:
    """With no weights yet."""
    dropout = config.dropout
    assert dropout is not None, "sized chooses it"
    if has_our_blocks(layout):
        assert config.layers and config.width and config.subsampling
        size = config.layers, config.width, config.subsampling, dropout
        if layout["model_type"] == TDT:
            return parakeet.TdtEncoder(layout, *size)
        if layout["model_type"] == BERT:
            return w2v_bert.ToppedBertEncoder(layout, *size)
        kind = whisper.PaddedEncoder if "files" in layout else whisper.WhisperEncoder
        return kind(layout, *size)
    if layout["model_type"] == PARAKEET:
        return parakeet.ParakeetEncoder(layout, dropout)
    if layout["model_type"] == BERT:
        return w2v_bert.BertEncoder(layout, dropout)
    return wav2vec2.WaveEncoder(layout, dropout)


def published_names(model: Model) -> dict[str, str]:
    """From our name of each weight that transformers has too, but for a CTC head's, to theirs."""
    assert model.encoder.layout
    prefixes = {"encoder.": "encoder."}
    if model.encoder.layout["model_type"] == BERT:
        prefixes = {f"encoder.{ours}": theirs for ours, theirs in w2v_bert.NAMES.items()}
    if isinstance(model, Hybrid):
        prefixes |= {f"decoder.{ours}": theirs for ours, theirs in model.decoder.NAMES.items()}
    outer = "model." if model.encoder.layout["model_type"] == WHISPER else ""
    return {
        name: outer + theirs + name.removeprefix(ours)
        for name in model.state_dict()
        for ours, theirs in prefixes.items()
        if name.startswith(ours) and not name.startswith("encoder.top.")
    }


def load_weights(model: Model, source: str, assign: bool = False) -> dict[str, Tensor]:
    """Fill the encoder and any published decoder. Return all the tensors, for a CTC head's sake.

    With `assign` the model takes the file's own tensors, so that they are in memory only once.
    """
    assert model.encoder.layout
    weights = hub.tensors(source)
    try:
        if model.encoder.layout["model_type"] in wav2vec2.FAMILIES:
            renamed = wav2vec2.renamed(weights, model.encoder)
            found = {f"encoder.{name}": renamed[name] for name in model.encoder.state_dict()}
        else:
            weights = {_OUTER.sub("", name): tensor for name, tensor in weights.items()}
            names = published_names(model).items()
            found = {ours: weights[_OUTER.sub("", theirs)] for ours, theirs in names}
        wanted = model.state_dict()
        found = {name: tensor.to(wanted[name].dtype) for name, tensor in found.items()}
        model.load_state_dict(found, strict=False, assign=assign)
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


def token_order(source: str) -> list[tuple[int, str]]:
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
    order = token_order(source)
    return alphabet.of([name for _, name in order]) if order else None


def load_head(model: Model, source: str, weights: dict[str, Tensor]) -> None:
    order = [token for token, _ in token_order(source)]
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


def with_its_decoder(source: str, layout: dict[str, Any], device: torch.device) -> Trained:
    """Untrained, and so with no CTC head."""
    with torch.device("meta"):  # random first weights would take seconds
        smallest = Config(layers=1, width=8, subsampling=8, dropout=0)
        model = Hybrid(encoder(layout, smallest), 0, dropout=0)
    load_weights(model, source, assign=True)
    for ours in model.encoder.top, model.head:  # whose output is never used
        ours.to_empty(device="cpu")
    return Trained(model.to(device).eval(), Paired(b"", Normalizer(), layout), "published")


def recogniser(source: str, device: torch.device) -> Trained:
    """A model that was published with its CTC head or its decoder, ready to decode."""
    layout = read_layout(source)
    if whole := with_decoder(layout, source):
        return with_its_decoder(source, whole, device)
    if has_our_blocks(layout) or not (tokens := tokenizer(source)):
        raise UserError(_no_head(source))
    with torch.device("meta"):
        model = Model(encoder(layout, Config(dropout=0)), len(tokens))
    model.head.to_empty(device="cpu")
    load_head(model, source, load_weights(model, source, assign=True))
    return Trained(model.to(device).eval(), tokens)
