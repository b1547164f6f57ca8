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

from console import UserError, say

NO_LICENCE = "not stated with its files"
_WHOLE = ("model.safetensors", "pytorch_model.bin")
_WEIGHTS = (*_WHOLE, *(f"{name}.index.json" for name in _WHOLE))


def find(source: str, *names: str, download: bool = True) -> Path | None:
    """The first of these files that the model has. What is cached needs no network."""
    if Path(source).is_dir():
        return next(filter(Path.is_file, (Path(source, name) for name in names)), None)
    import huggingface_hub as hub

    try:
        # A path, or None if it was never asked for, or a sign that the hub has no such file.
        cached = {name: hub.try_to_load_from_cache(source, name) for name in names}
        if paths := [path for path in cached.values() if isinstance(path, str)]:
            return Path(paths[0])
        for name in (name for name in names if download and cached[name] is None):
            if name == "config.json":  # the first that is read
                say(f"there is no folder {source} here, so it is taken for a model on the hub.")
            try:
                return Path(hub.hf_hub_download(source, name))
            except hub.errors.EntryNotFoundError as error:  # a mirror's 404 is only its cause
                answer = getattr(error, "response", getattr(error.__cause__, "response", None))
                is_absent = hub.is_offline_mode() or getattr(answer, "status_code", 0) == 404
                if name == "config.json" or not is_absent:
                    raise
    except Exception as error:  # the hub's client has many, from several libraries
        raise UserError(
            f"there is no folder {source} here, and the Hugging Face hub did not give its "
            f"{names[0]} ({type(error).__name__}). Check the path, or the name and the network."
        ) from None
    return None


def settings(source: str, *names: str) -> dict[str, Any]:
    path = find(source, *names)
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object ({error}). Copy it again.") from None


def loaded(path: Path) -> dict[str, Tensor]:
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
    path = find(source, *_WEIGHTS)
    if not path:
        raise UserError(f"{source} has no {' and no '.join(_WHOLE)}. Download its weights too.")
    if path.suffix != ".json":
        return loaded(path)
    found: dict[str, Tensor] = {}
    for name in sorted(set(map(str, settings(source, path.name).get("weight_map", {}).values()))):
        if not (part := find(source, Path(name).name)):
            raise UserError(f"{source} lacks {name}, a part of its weights. Download that too.")
        found |= loaded(part)
    return found


def licence(source: str, download: bool = False) -> str:
    """As the model's card names it."""
    with suppress(UserError):  # it is worth no wait for a network, once the weights are here
        download = download or not find(source, *_WEIGHTS, download=False)
        card = find(source, "README.md", download=download)
        if card and (named := re.search(rb"(?m)^license: *['\"]?([\w.+-]+)", card.read_bytes())):
            return named[1].decode()
    return NO_LICENCE
