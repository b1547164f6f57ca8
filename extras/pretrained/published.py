"""Reading a model that transformers has saved, from a folder or from the Hugging Face hub.

Only JSON and tensors are read. Nothing in the folder is ever run.
"""

import json
import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from audio import SAMPLE_RATE
from console import UserError, say
from extras.pretrained.wav2vec2 import WaveEncoder
from model import AnyEncoder, Model
from text import Normalizer, Tokenizer

_FAMILIES = ("wav2vec2", "hubert", "wavlm")  # XLS-R is a wav2vec2
# What we read of config.json, with the values that transformers assumes where it is silent.
_LAYOUT = {
    "model_type": "", "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12,
    "intermediate_size": 3072, "do_stable_layer_norm": False, "feat_proj_layer_norm": True,
    "feat_extract_norm": "group", "conv_bias": False, "conv_dim": [512] * 7,
    "conv_kernel": [10, 3, 3, 3, 3, 2, 2], "conv_stride": [5, 2, 2, 2, 2, 2, 2],
    "num_conv_pos_embeddings": 128, "num_conv_pos_embedding_groups": 16,
    "num_buckets": 320, "max_bucket_distance": 800,
}  # fmt: skip
_ONLY = {
    "hidden_act": "gelu", "feat_extract_activation": "gelu", "layer_norm_eps": 1e-5,
    "add_adapter": False, "adapter_attn_dim": None, "conv_pos_batch_norm": False,
    "sampling_rate": SAMPLE_RATE,
}  # fmt: skip
_RENAMED = {
    rf"^({'|'.join(_FAMILIES)})\.": "",
    r"^encoder\.": "transformer.",
    r"weight_g$": "parametrizations.weight.original0",
    r"weight_v$": "parametrizations.weight.original1",
}


def _find(source: str, *names: str) -> Path | None:
    """The first of these files that the model has. What is cached needs no network."""
    if Path(source).is_dir():
        return next(filter(Path.is_file, (Path(source, name) for name in names)), None)
    import huggingface_hub as hub

    name = names[0]
    try:
        cached = {name: hub.try_to_load_from_cache(source, name) for name in names}
        for name in sorted(names, key=lambda name: not isinstance(cached[name], str)):
            if isinstance(path := cached[name], str):
                return Path(path)
            if path is None:  # else the hub has said before that there is no such file
                try:
                    return Path(hub.hf_hub_download(source, name))
                except hub.errors.RemoteEntryNotFoundError:
                    continue
    except Exception as error:  # the hub's client has many, from several libraries
        raise UserError(
            f"{source} is no folder here, and its {name} could not be fetched from the Hugging "
            f"Face hub ({type(error).__name__}). Check the name and the network, or download the "
            "model elsewhere and give its folder."
        ) from None
    return None


def _json(source: str, *names: str) -> dict[str, Any]:
    path = _find(source, *names)
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object ({error}). Copy it again.") from None


def _tensors(source: str) -> dict[str, Tensor]:
    import safetensors.torch

    path = _find(source, "model.safetensors", "pytorch_model.bin")
    if not path:
        raise UserError(
            f"{source} has no model.safetensors and no pytorch_model.bin. Save its weights as one "
            "such file."
        )
    try:
        if path.suffix == ".bin":
            return dict(torch.load(path, map_location="cpu", weights_only=True))
        return safetensors.torch.load_file(path)
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} holds more than tensors, and its code is never run. Get the model as "
            "safetensors."
        ) from None
    except Exception:  # damage takes many forms
        raise UserError(f"{path} is damaged. Delete it, and download it again.") from None


def read_layout(source: str) -> dict[str, Any]:
    config = _json(source, "config.json")
    if config.get("model_type") not in _FAMILIES:
        raise UserError(
            f"{source} is a {config.get('model_type') or 'different kind of'} model. Give a "
            "wav2vec2, XLS-R, HuBERT or WavLM one, as transformers saves it."
        )
    hearing = _json(source, "preprocessor_config.json", "processor_config.json")
    hearing = hearing.get("feature_extractor", hearing)
    for name, only in _ONLY.items():
        if (value := (config | hearing).get(name, only)) != only:
            raise UserError(f"{source} has {name} {value}, and only {only} works. Choose another.")
    if "do_normalize" not in hearing:
        say(f"{source} does not say whether to normalise its audio, so it is normalised.")
    layout = {name: config.get(name, usual) for name, usual in _LAYOUT.items()}
    return layout | {"do_normalize": hearing.get("do_normalize", True)}


def load_weights(encoder: AnyEncoder, source: str) -> dict[str, Tensor]:
    """Fill the encoder, and return all the model's tensors, which may include a CTC head."""
    weights = {"masked_spec_embed": torch.zeros(encoder.width)}  # some were saved without
    for name, tensor in _tensors(source).items():
        for old, new in _RENAMED.items():
            name = re.sub(old, new, name)
        weights[name] = tensor
    try:
        for name in encoder.state_dict():
            if joined := re.fullmatch(r"(.*)attention\.in_proj_(\w+)", name):  # WavLM's, as one
                weights[name] = torch.cat(
                    [weights[f"{joined[1]}{x}_proj.{joined[2]}"] for x in "qkv"]
                )
            elif "attention.attention." in name:
                weights[name] = weights[name.replace("attention.", "", 1)]
        encoder.load_state_dict({name: weights[name] for name in encoder.state_dict()})
    except (KeyError, RuntimeError) as error:
        raise UserError(
            f"the weights of {source} do not fit its config.json ({str(error)[:200]!r}). Download "
            "both again."
        ) from None
    return weights


@dataclass
class _Alphabet(Tokenizer):
    """A published model's tokens. What they spell is normalised, as references are."""

    symbols: list[str]

    def pieces(self) -> list[str]:
        return [spelling.replace(" ", "▁") for spelling in self.symbols]

    def encode(self, text: str) -> list[int]:
        tokens = {symbol: token for token, symbol in reversed(list(enumerate(self.symbols)))}
        text = self.normalize(text)
        return [tokens[char] for char in text + " " * bool(text) if char in tokens]


def _blank(source: str, tokens: dict[str, int]) -> int:
    """The tokenizer's padding, by which transformers decodes. config.json's may be another."""
    padding = _json(source, "tokenizer_config.json", "special_tokens_map.json").get("pad_token")
    if isinstance(padding, dict):
        padding = padding.get("content")
    for name in str(padding), "<pad>", "[PAD]":
        if name in tokens:
            return tokens[name]
    return _json(source, "config.json").get("pad_token_id") or 0


def recogniser(source: str) -> tuple[Model, Tokenizer]:
    """A model that was published with its CTC head, ready to decode."""
    encoder = WaveEncoder(read_layout(source))
    weights = load_weights(encoder, source)
    names = _json(source, "vocab.json") if "lm_head.weight" in weights else {}
    if not names or not all(isinstance(token, int) for token in names.values()):
        raise UserError(
            f"{source} has no CTC head with a vocab.json, so it cannot write text yet. Train one: "
            f"train.py --pretrained {source}"
        )
    normalize, blank = Normalizer(), _blank(source, names)
    spelt = {
        token: " " if name == "|" else normalize(f"0{name}0")[1:-1]
        for name, token in names.items()
        if token != blank and not re.fullmatch(r"<.+>|\[.+\]", name)
    }
    order = sorted(range(len(weights["lm_head.bias"])), key=lambda token: token != blank)
    model = Model(encoder, len(order))  # whose blank is token 0
    model.head.load_state_dict({x: weights[f"lm_head.{x}"][order] for x in ("weight", "bias")})
    return model.eval(), _Alphabet(b"", normalize, [spelt.get(token, "") for token in order])
