"""Frozen weights, which are most of a pretrained model, stored once for all of a run's checkpoints.

Their file is named by a digest of them, so it is never replaced by other weights.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import console
from console import UserError
from extras.pretrained.states import digest


def _file_name(weights: dict[str, Tensor]) -> str:
    return f"frozen-{digest(weights.values())[:12]}.pt"


def _without(weights: dict[str, Tensor], names: Iterable[str]) -> dict[str, Tensor]:
    return {name: weight for name, weight in weights.items() if name not in names}


def taken_out(contents: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A checkpoint's contents, in which `frozen` has become the name of their file."""
    weights = {name: contents["weights"][name] for name in contents["frozen"]}
    if not (path := folder / _file_name(weights)).exists():
        with console.replacing(path) as file:
            torch.save(weights, file)
    rest = {"frozen": path.name, "weights": _without(contents["weights"], weights)}
    if training := contents["training"]:
        rest["training"] = training | {"weights": _without(training["weights"], weights)}
    return contents | rest


def put_back(contents: dict[str, Any], checkpoint: Path) -> None:
    path = checkpoint.resolve().with_name(Path(contents["frozen"]).name)
    try:
        weights = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        is_whole = _file_name(weights) == path.name
    except Exception:  # damage takes many forms
        is_whole = False
    if not is_whole:
        raise UserError(
            f"{checkpoint} needs {path.name} beside it, which is missing or damaged. Copy it from "
            "the run's folder. To hand on a model, use export.py --format safetensors."
        )
    contents["frozen"] = list(weights)
    contents["weights"] |= weights
    if contents["training"]:
        contents["training"]["weights"] |= weights
