"""The history of a checkpoint of format 1 or 2, which stored none: found by reading its corpus."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

import manifest
from config import Config
from console import UserError, say
from harness import checkpoint
from harness.checkpoint import Checkpoint
from harness.corpus import open_corpus
from harness.fingerprints import FingerprintSet, fingerprints_of
from harness.hold_out import History, choose_validation, held_out_records, is_copy, usable_rows
from harness.layout import CONFIG, LAST
from harness.start import valid_rows
from manifest import Selection


def history_of(saved: Checkpoint, now: Config) -> History:
    """For a run with the settings `now`, which may say where the corpus has moved to."""
    return _recall(*saved.unrecorded, now) if saved.unrecorded else saved.history


def _listed(paths: Any, root: str | None = None, tiers: Any = ()) -> Selection | None:
    with suppress(UserError):
        return manifest.everything(open_corpus(paths, root, tiers))
    return None


def _recall(config: Config, training: dict[str, Any] | None, folder: Path, now: Config) -> History:
    """From the run's folder and its corpus, as far as they are still there, or are `now`'s."""
    say(f"history  reading the corpus of {folder}, as its checkpoint does not describe it")
    is_run = (folder / CONFIG).exists()  # beside a copy, such files are someone else's
    held_out = _listed([folder / "held_out.jsonl"]) if is_run else None
    held_out = held_out or valid_rows(config, folder)
    history = History(is_complete=False)
    if held_out:
        history.held_out = held_out_records(held_out, fingerprints_of(held_out))
    if not training and is_run:  # best.pt has no record of the corpus
        last = checkpoint.load_if_whole(folder / LAST)
        training = dict(last.training) if last and last.training else None

    # The corpus as it was, if that is in either place. Else all that is now in its old place.
    then, places = training["corpus"] if training else {}, (config, now)
    found = [x for each in places if (x := _listed(each.train, each.data_root, each.tier))]
    same = [rows for rows in found if rows.index.digests.items() <= then.items()]
    rows = same[0] if same else _listed(config.train, config.data_root, config.tier)
    if not rows:
        return history
    if same and training and not training["split"]:  # format 1 chose them anew at every start
        usable, _ = usable_rows(rows.index, config)
        valid = usable.sample(0) if config.valid else choose_validation(usable)[0]
        training["split"] = dict.fromkeys(["held", "valid"], torch.tensor(valid.ids))
    if same and training:
        is_held_out = np.isin(rows.ids, training["split"]["held"].numpy())
        ours = rows.where(is_held_out)  # as they are now, should they have moved
        history.held_out = np.vstack(
            [history.held_out, held_out_records(ours, fingerprints_of(ours))]
        )
    elif config.valid:
        is_held_out = np.zeros(len(rows.ids), bool)
    elif held_out:
        is_held_out = is_copy(rows, history.held_out)
    else:
        return history

    seconds = rows.column("duration")
    is_usable = (seconds >= config.min_seconds) & (seconds <= config.max_seconds)
    trained = rows.where(is_usable & ~is_held_out)
    history.trained_on, history.slots = np.zeros((len(rows.ids), 6), np.int32), len(rows.ids)
    history.trained_on[trained.ids] = fingerprints_of(trained)[:, :6]
    # Those formats let an utterance both train and validate. It goes on training.
    is_seen = FingerprintSet(history.trained_on).have(history.held_out_fingerprints)
    history.held_out, history.validates_on_trained = history.held_out[~is_seen], bool(is_seen.any())
    speakers = rows.column("speaker")
    history.speakers = np.setdiff1d(speakers[is_held_out], [0, *np.unique(speakers[~is_held_out])])
    has_ancestors = config.init or config.resume_from or config.pretrained
    history.is_complete = bool(same and history.trained_on.any() and not has_ancestors)
    return history
