"""Checkpoints of formats 1 and 2, as `checkpoint.migrate` brings them up to format 3.

Format 2 added the normalisation, `mel_norm`, the numbers of the held-out rows, and held_out.jsonl.
Format 3 has the history in the checkpoint in place of that file, and a record of the code.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

import checkpoint
import data
import manifest
from config import Config
from console import UserError, say
from extras.demo import demo
from manifest import Selection

_READER = 4  # the last `manifest.VERSION` of those formats


def upgraded(contents: dict[str, Any], folder: Path, recall: bool) -> dict[str, Any]:
    config, training = contents["config"], contents["training"]
    if contents["format"] == 1:
        if not contents["layout"]:
            config["mel_norm"] = "utterance"
        enabled = config["normalize"] == "on"
        contents["normalizer"] = {"enabled": enabled, "keep": config["keep_chars"], "version": 1}
    if not config["train"]:  # the demo named no corpus
        config |= demo.manifests(folder)
    if training:
        corpus, valid = training.pop("train"), training.pop("valid").get("content")
        training["corpus"] = corpus | {"rows": 0, "valid": valid, "reader": _READER}
        training.setdefault("split", None)
    history = data.History(is_whole=False)
    if recall:
        known = {name: config[name] for name in config.keys() & vars(Config()).keys()}
        history = _recalled(Config(**known), training, folder)
    return contents | {"history": vars(history), "code": {}}


def _listed(paths: Any, root: str | None = None, tiers: Any = ()) -> Selection | None:
    with suppress(UserError):
        return manifest.everything(manifest.open_index(paths, root, tiers))
    return None


def _recalled(config: Config, training: dict[str, Any] | None, folder: Path) -> data.History:
    """From the run's folder and its corpus, as far as they are still there."""
    say(f"held     listening to the corpus of {folder}, as its checkpoint does not describe it")
    is_run = (folder / checkpoint.CONFIG).exists()  # beside a copy, such files are someone else's
    held = _listed([folder / "held_out.jsonl"]) if is_run else None
    held = held or checkpoint.valid_rows(config, folder)
    history = data.History(is_whole=False)
    if held:
        history.held = data.held_records(held, data.marks_of(held))
    if not training and is_run:  # best.pt has no record of the corpus
        last = checkpoint.whole(folder / checkpoint.LAST)
        training = dict(last.training) if last and last.training else None

    rows = _listed(config.train, config.data_root, config.tier)
    if not (rows and training):
        return history
    is_same = rows.index.digests.items() <= training["corpus"].items()
    if not is_same and rows.index.digests["transcripts"] != training["corpus"]["transcripts"]:
        return history
    if is_same and training["split"]:
        is_held = np.isin(rows.rows, training["split"]["held"].numpy())
    elif config.valid:
        is_held = np.zeros(len(rows.rows), bool)
    elif is_same:  # format 1 made this choice at every start
        valid, _ = data.afresh(data.usable_rows(rows.index, config)[0])
        training["split"] = dict.fromkeys(["held", "valid"], torch.tensor(valid.rows))
        is_held = np.isin(rows.rows, valid.rows)
    else:  # only the durations differ, as format 1 believed the wrong lengths of some MP3s
        is_held = data.is_copy(rows, history.held)

    durations = rows.column("duration")
    trained = rows.where(
        ~is_held & (durations >= config.min_seconds) & (durations <= config.max_seconds)
    )
    history.heard, history.slots = np.zeros((len(rows.rows), 6), np.int32), len(rows.rows)
    history.heard[trained.rows] = data.marks_of(trained)
    speakers = rows.column("speaker")
    history.speakers = np.setdiff1d(speakers[is_held], [0, *np.unique(speakers[~is_held])])
    history.is_whole = bool(history.heard.any() and not (config.init or config.pretrained))
    history.is_whole &= not config.resume_from
    return history
