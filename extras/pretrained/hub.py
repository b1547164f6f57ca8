"""The files of a model that transformers has saved, in a folder or on the Hugging Face hub.

Only text and tensors are read. Nothing in the folder is ever run.
"""

import json
import pickle
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from console import UserError

_WHOLE = ("model.safetensors", "pytorch_model.bin")


def find(source: str, *names: str) -> Path | None:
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


def settings(source: str, *names: str) -> dict[str, Any]:
    path = find(source, *names)
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object ({error}). Copy it again.") from None


def _loaded(path: Path) -> dict[str, Tensor]:
    import safetensors.torch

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


def tensors(source: str) -> dict[str, Tensor]:
    """From one file, or from the several that an index lists."""
    path = find(source, *_WHOLE, *(f"{name}.index.json" for name in _WHOLE))
    if not path:
        raise UserError(f"{source} has no {' and no '.join(_WHOLE)}. Download its weights too.")
    if path.suffix != ".json":
        return _loaded(path)
    found: dict[str, Tensor] = {}
    for name in sorted(set(map(str, settings(source, path.name).get("weight_map", {}).values()))):
        if not (part := find(source, Path(name).name)):
            raise UserError(f"{source} lacks {name}, a part of its weights. Download that too.")
        found |= _loaded(part)
    return found


def licence(source: str) -> str:
    """As the model's card names it."""
    with suppress(UserError):  # weights that are cached serve with no network
        card = find(source, "README.md")
        if card and (named := re.search(rb"(?m)^license: *['\"]?([\w.+-]+)", card.read_bytes())):
            return named[1].decode()
    return "not stated with its files"
