"""Checkpoints of formats 1 and 2, as `checkpoint.migrate` brings them up to format 3.

Format 2 added the normalisation, `mel_norm`, the numbers of the held-out rows, and held_out.jsonl.
Format 3 has the history in the checkpoint in place of that file, and a record of the code.
"""

from contextlib import suppress
from functools import partial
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


def upgraded(contents: dict[str, Any], folder: Path) -> dict[str, Any]:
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
    known = Config(**{name: config[name] for name in config.keys() & vars(Config()).keys()})
    recall = partial(_recalled, known, training, folder)
    return contents | {"history": {"is_whole": False}, "code": {}, "recall": recall}


def _listed(paths: Any, root: str | None = None, tiers: Any = ()) -> Selection | None:
    with suppress(UserError):
        return manifest.everything(manifest.open_index(paths, root, tiers))
    return None


def _recalled(
    config: Config, training: dict[str, Any] | None, folder: Path, now: Config
) -> data.History:
    """From the run's folder and its corpus, as far as they are still there, or are `now`'s."""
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

    # The corpus as it was, if that is in either place. Else all that is now in its old place.
    then, places = training["corpus"] if training else {}, (config, now)
    found = [x for each in places if (x := _listed(each.train, each.data_root, each.tier))]
    same = [rows for rows in found if rows.index.digests.items() <= then.items()]
    rows = same[0] if same else _listed(config.train, config.data_root, config.tier)
    if not rows:
        return history
    if same and training and not training["split"]:  # format 1 chose them anew at every start
        usable, _ = data.usable_rows(rows.index, config)
        valid = usable.sample(0) if config.valid else data.afresh(usable)[0]
        training["split"] = dict.fromkeys(["held", "valid"], torch.tensor(valid.rows))
    if same and training:
        is_held = np.isin(rows.rows, training["split"]["held"].numpy())
        ours = rows.where(is_held)  # as they are now, should they have moved
        history.held = np.vstack([history.held, data.held_records(ours, data.marks_of(ours))])
    elif config.valid:
        is_held = np.zeros(len(rows.rows), bool)
    elif held:
        is_held = data.is_copy(rows, history.held)
    else:
        return history

    seconds = rows.column("duration")
    is_usable = (seconds >= config.min_seconds) & (seconds <= config.max_seconds)
    trained = rows.where(is_usable & ~is_held)
    history.heard, history.slots = np.zeros((len(rows.rows), 6), np.int32), len(rows.rows)
    history.heard[trained.rows] = data.marks_of(trained)
    # Those formats let a row both train and validate. It goes on training.
    is_heard = data.Marks(history.heard).have(history.held_marks)
    history.held, history.scores_heard = history.held[~is_heard], bool(is_heard.any())
    speakers = rows.column("speaker")
    history.speakers = np.setdiff1d(speakers[is_held], [0, *np.unique(speakers[~is_held])])
    has_ancestors = config.init or config.resume_from or config.pretrained
    history.is_whole = bool(same and history.heard.any() and not has_ancestors)
    return history
