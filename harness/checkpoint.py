"""The checkpoint's format: saving and loading.

A checkpoint holds no code. `best.pt` has the settings, the tokenizer, the averaged weights, and the
history of what was trained on. `last.pt`, and `previous.pt` before it, add `training`: the raw
weights, the optimizers and the position. Each is complete, but for a pretrained model's frozen
weights, which they share in one more file.
"""

import base64
import os
import pickle
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

import console
import manifest
from config import Config, Settings, finalize_settings
from config_checks import flag
from console import UserError, warn
from decode import HeadScores
from harness.code import describe_code
from harness.hold_out import ANY_TEXT, History
from harness.layout import BEST, LAST, PREVIOUS, is_published
from harness.migrations import FORMAT, Unrecorded, migrate, our_weights_file, take_head_scores
from harness.models import make_model
from harness.progress import Progress
from model import Model
from text import Normalizer, Tokenizer

# A field's key in a stored file, where that is not its name. The keys are a part of the format.
_STORED_KEYS = {
    "trained_on_joins": "has_heard_joins", "trained_on": "heard", "held_out": "held",
    "is_complete": "is_whole", "validates_on_trained": "scores_heard",
    "epoch_steps": "epoch_updates",
}  # fmt: skip
_FIELD_NAMES = {key: name for name, key in _STORED_KEYS.items()}


def to_stored(record: Any) -> dict[str, Any]:
    """A dataclass or a named tuple under its stored keys, with arrays as tensors."""
    values = record._asdict() if hasattr(record, "_asdict") else vars(record)
    return {
        _STORED_KEYS.get(name, name): torch.from_numpy(x) if isinstance(x, np.ndarray) else x
        for name, x in values.items()
    }


def from_stored(stored: dict[str, Any]) -> dict[str, Any]:
    return {
        _FIELD_NAMES.get(key, key): x.numpy() if isinstance(x, Tensor) else x
        for key, x in stored.items()
    }


class Resumable(TypedDict):
    """What it takes to resume training, beyond what decoding needs."""

    weights: dict[str, Tensor]  # as the optimizers left them
    optimizers: list[dict[str, Any]]
    scaler: dict[str, Any]
    progress: dict[str, Any]
    given: dict[str, Any]  # the settings that the user asked for
    corpus: dict[str, Any]  # from `corpus_identity`
    split: dict[str, Tensor] | None
    machine: str
    most_rows: list[int]  # the micro-batch limit of each bucket


@dataclass
class Checkpoint:
    config: Settings
    tokenizer: Tokenizer
    weights: dict[str, Tensor]  # the moving average
    layout: dict[str, Any] | None  # of a pretrained encoder
    usual_seconds: float  # few of the utterances that it learnt from were longer
    history: History
    code: dict[str, Any]  # from `this_code`
    trained_on_joins: bool = False  # often, so a long recording need not be cut at every pause
    training: Resumable | None = None
    frozen: Sequence[str] = ()  # the names of the weights that never change
    step: int | None = None  # of the run, at which these weights were saved
    first_errors: dict[str, int] | None = None  # the `Errors` of a fine-tuning's step 0
    by_head: HeadScores = field(default_factory=dict)  # of the latest validation, for two heads
    unrecorded: Unrecorded | None = None  # from `migrate`, where no history was stored

    @property
    def is_unchanged(self) -> bool:
        """Is it the model that a fine-tuning started from?"""
        return self.step == 0 and bool(self.config.init or self.config.pretrained)

    @property
    def progress(self) -> Progress:
        """At step 0, for a checkpoint that has no `training`."""
        return Progress(**from_stored(self.training["progress"])) if self.training else Progress()


def save(saved: Checkpoint, path: Path) -> None:
    """Write atomically. What `last.pt` was becomes `previous.pt`."""
    raw = saved.training["weights"] if saved.training else {}
    if not all(weight.isfinite().all() for weight in [*saved.weights.values(), *raw.values()]):
        warn(f"the weights are not finite, so {path} stays as it was.")
        return
    contents = to_stored(saved) | {
        "format": FORMAT,
        "config": asdict(saved.config),
        "tokenizer": saved.tokenizer.model,
        "normalizer": asdict(saved.tokenizer.normalize),
        "history": to_stored(saved.history),
    }
    del contents["unrecorded"]
    if saved.frozen:
        from extras.pretrained import frozen

        contents = frozen.taken_out(contents, path.parent)
    with console.replacing(path, path.with_name(PREVIOUS) if path.name == LAST else None) as file:
        torch.save(contents, file)


class Damaged(UserError):
    """The file cannot be read as a checkpoint."""


def _beside(corpus: str, path: Path) -> str:
    """Utterances from Python are stored in the run's folder, which may have moved."""
    moved = path.absolute().parent.joinpath(*Path(corpus).parts[-2:])
    is_stored = moved.parent.name == manifest.ROWS and moved.exists()
    return str(moved) if is_stored and not os.path.exists(corpus) else corpus


def _load_file(path: Path) -> Checkpoint:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not check the sums that torch.save writes
                raise zipfile.BadZipFile
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        contents = None  # it holds code, which is never run
    except (FileNotFoundError, PermissionError):
        raise
    except Exception:  # damage takes many forms
        remedy = "Use another from the run" if path.suffix == ".pt" else "The model comes first"
        raise Damaged(f"{path} is damaged, or is no checkpoint. {remedy}.") from None
    if not (isinstance(contents, dict) and {"format", "tokenizer"} <= contents.keys()):
        raise UserError(f"{path} is not a plainasr checkpoint. Give a run folder or its {BEST}.")
    contents = migrate(contents, path)
    contents["config"]["train"] = [_beside(each, path) for each in contents["config"]["train"]]
    if contents.get("frozen"):
        from extras.pretrained import frozen

        frozen.put_back(contents, path)
    saved = from_contents(contents, path)
    saved.by_head |= take_head_scores(saved.weights, saved.training)
    return saved


def from_contents(contents: dict[str, Any], path: Path) -> Checkpoint:
    for name in contents["config"].keys() - asdict(Config()).keys():
        warn(f"{path} is from a fork with the flag {flag(name)}, which is ignored here.")
        del contents["config"][name]
    config = finalize_settings(Config(**contents["config"]))
    tokenizer = Tokenizer(contents["tokenizer"], Normalizer(**contents["normalizer"]))
    if contents["layout"] or tokenizer.normalize.version != Normalizer.version:
        from extras import variants

        tokenizer = variants.tokenizer(config, tokenizer, contents["layout"])
    history = History(**from_stored(contents["history"]))
    contents = from_stored(contents) | {
        "config": config,
        "tokenizer": tokenizer,
        "history": history,
    }
    return Checkpoint(
        **{x.name: contents[x.name] for x in fields(Checkpoint) if x.name in contents}
    )


def load_if_whole(path: Path) -> Checkpoint | None:
    """None if it is damaged, or is not there."""
    with suppress(Damaged, FileNotFoundError):
        return _load_file(path)
    return None


def load(run: str | Path, names: Sequence[str] = (BEST, LAST, PREVIOUS)) -> Checkpoint:
    """A checkpoint, or the first of `names` in a run folder that is undamaged."""
    if is_published(str(run)):
        return _load_export(str(run))
    run = console.expanded(run)
    paths = list(filter(Path.is_file, [run / name for name in names] if run.is_dir() else [run]))
    if not paths:
        raise UserError(
            f"there is no checkpoint at {run}. Give a run's --out folder, or a .pt in it. A "
            "published model's name has its owner, as in nvidia/parakeet-ctc-0.6b."
        )
    for path in paths[:-1]:
        if saved := load_if_whole(path):
            return saved
        warn(f"{path} is damaged, and is passed over.")
    return _load_file(paths[-1])


def restore_model(saved: Checkpoint, to_train: Config | None = None) -> Model:
    """With the averaged weights, to decode or to resume with the settings `to_train`."""
    config = to_train or saved.config
    is_large = bool(saved.layout and not to_train)  # so it takes these tensors, and makes none
    with torch.device("meta" if is_large else "cpu"):
        model = make_model(config, len(saved.tokenizer), saved.layout, bool(to_train))
    try:
        model.load_state_dict(saved.weights, assign=is_large)
    except RuntimeError as error:
        raise UserError(
            f"the weights of {saved.config.out} do not fit this code's model. Use the code that "
            f"trained them: {describe_code(saved.code)}. {str(error)[:300]}"
        ) from None
    return model


# A folder of safetensors, which `export.py` writes.


def _load_export(source: str) -> Checkpoint:
    """From a folder or its name on the hub."""
    from extras.pretrained import hub, published

    def find(name: str) -> Path:
        if not (path := hub.find(source, name)):
            raise UserError(f"{source} has no {name}. Copy the whole folder, or export it again.")
        return path

    if not published.is_ours(source):
        raise UserError(
            f"{source} is a published model, and not a plainasr one. To start from it, give it to "
            "train.py as --pretrained."
        )
    contents = migrate(hub.settings(source, "config.json")["plainasr"], Path(source))
    contents["config"]["out"] = source
    contents["normalizer"]["rules"] = tuple(map(tuple, contents["normalizer"]["rules"]))
    if (layout := contents["layout"]) and layout.pop("has_files"):
        layout["files"] = published.files(source)
    held_out = np.frombuffer(base64.b64decode(contents.get("held", "")), "<i4").reshape(-1, 6)
    history = History(is_complete=False, holds_speakers=contents.get("holds_speakers", False))
    history.held_out = np.hstack(
        [np.full_like(held_out[:, :1], ANY_TEXT), held_out[:, :1], held_out]
    )
    contents |= {"weights": hub.tensors(source), "history": to_stored(history)}
    contents["tokenizer"] = find(published.OUR_TOKENS).read_bytes()
    saved = from_contents(contents, Path(source))
    if "head.weight" not in saved.weights:  # those are under their published names
        with torch.device("meta"):
            model = make_model(saved.config, len(saved.tokenizer), saved.layout)
        names = published.published_names(model).items()
        saved.weights = {ours: saved.weights[its] for ours, its in names if its in saved.weights}
        saved.weights |= hub.loaded(find(our_weights_file(contents["format"])))
    saved.by_head |= take_head_scores(saved.weights, None)
    return saved
