"""What an earlier run trained on and held out, from its checkpoint and its folder.

`held_out.jsonl` has the rows that a run and those before it held out, with `validates` true for
its own validation rows. A folder of format 1 lacks it: there they are `--valid`, or `valid.jsonl`.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import checkpoint
from checkpoint import LAST, PREVIOUS, Checkpoint
from config import Config
from console import UserError, say, warn
from corpus import folders, manifest
from corpus.index import Index, open_index
from corpus.overlap import shared
from corpus.selection import Selection, everything
from corpus.split import Corpus, Parent, Split, held_afresh, usable_rows, warn_of_overlap
from runtime import files

VALID, HELD_OUT = "valid.jsonl", "held_out.jsonl"
DEMO_CORPUS = "synthetic-speech"
_MARK = "validates"


def folder_of(source: str | Path) -> Path:
    """Of a run, given that folder or one of its checkpoints."""
    path = Path(os.path.expanduser(source))
    return path if path.is_dir() else path.parent


def with_manifests(config: Config, folder: Path) -> Config:
    """The demo's settings name none, as it makes its own."""
    if config.train:
        return config
    train, valid = (str(folder / DEMO_CORPUS / name) for name in ("train.jsonl", "valid.jsonl"))
    return replace(config, train=(train,), valid=(valid,))


def held_and_valid(config: Config, folder: Path) -> tuple[Selection | None, Selection | None]:
    is_run = folders.is_run(folder)  # beside a checkpoint's copy, such files are someone else's
    with suppress(UserError):
        if is_run and (folder / HELD_OUT).exists():
            held = everything(open_index([folder / HELD_OUT]))
            valid = held.where(np.array([row.columns.get(_MARK) is True for row in held]))
            return held, valid if len(valid.rows) else None
        if config.valid:
            held = everything(open_index(config.valid, config.data_root, config.tier))
            return held, held
        if is_run:
            held = everything(open_index([folder / VALID]))
            return held, held
    return None, None


def _split_of(saved: Checkpoint, index: Index) -> Split | None:
    """The run's own split, if it is known and this is the corpus that the run had."""
    if not (saved.training and index.digests.items() <= saved.training["train"].items()):
        return None
    if stored := saved.training.get("split"):
        return Split(stored["held"].numpy(), stored["valid"].numpy())
    if saved.config.valid or not saved.config.train:
        return Split(*np.zeros((2, 0), np.int32))
    usable, _ = usable_rows(index, saved.config)  # format 1 made this choice at every start
    held = usable.rows[held_afresh(usable)[0]]
    return Split(held, held)


def _trained(saved: Checkpoint, folder: Path, held: Selection | None) -> tuple[Selection, bool]:
    """The rows of its --train that it did not hold out, and whether the corpus is as it was."""
    config = with_manifests(saved.config, folder)
    if gone := [path for path in config.train if not os.path.exists(path)]:
        raise UserError(
            f"{folder} trained on {gone[0]}, which is gone. Put it or a link back there."
        )
    if not saved.training and folders.is_run(folder):  # best.pt has no record of the corpus
        with suppress(UserError):
            saved = checkpoint.load(folder, (LAST, PREVIOUS))
    usable, _ = usable_rows(open_index(config.train, config.data_root, config.tier), config)
    if split := _split_of(saved, usable.index):
        return usable.where(~np.isin(usable.rows, split.held)), True
    if not held:
        raise UserError(
            f"the rows that {folder} held out are not known: its {HELD_OUT} and {VALID} are not "
            "beside the checkpoint. Give its folder, or a manifest that lacks those rows."
        )
    return usable.where(~shared(usable, held)), False


def trained_rows(saved: Checkpoint, folder: Path) -> Selection:
    held, valid = held_and_valid(saved.config, folder)
    rows, is_exact = _trained(saved, folder, held)
    if not is_exact:
        warn(f"the corpus of {folder} has changed. All its rows are taken but those held out.")
    if valid:
        warn_of_overlap(valid, rows, f"{folder} trained on")
    return rows


def is_only_remeasured(saved: Checkpoint, index: Index) -> bool:
    """Format 1 believed some MP3s' wrong lengths, and could not read M4A. Its runs go on."""
    training = saved.training
    if not training or "split" in training:
        return False
    changed = [name for name, digest in index.digests.items() if digest != training["train"][name]]
    return changed == ["durations"]


def itself(saved: Checkpoint, folder: Path, config: Config) -> Parent:
    """A run that goes on is its own parent."""
    held, valid = held_and_valid(saved.config, folder)
    index = open_index(config.train, config.data_root, config.tier)
    split = _split_of(saved, index)
    # With no split the corpus has changed, which is refused later, and nothing need be compared.
    if not split and not is_only_remeasured(saved, index):
        held = valid = None
    return Parent("this run", held, valid, split=split, is_resumed=True)


def parent(saved: Checkpoint, source: str, config: Config, is_resumed: bool) -> Parent:
    """The run of `source`, for a new one with this config."""
    folder = folder_of(source)
    held, valid = held_and_valid(saved.config, folder)
    trained = split = None
    with suppress(UserError):  # its corpus may be gone
        trained, _ = _trained(saved, folder, held)
    if is_resumed:
        split = _split_of(saved, open_index(config.train, config.data_root, config.tier))
    if not held and not (split and (len(split.valid) or config.valid)):
        warn(
            f"the rows that {source} held out are not known, as its run's {VALID} is not beside "
            "it. Validation may be on rows that it trained on, and flatter this run. Give its "
            "run's folder, or see that it never heard the rows of --valid."
        )
    return Parent(str(folder) if held else source, held, valid, trained, split, is_resumed)


def _unmarked(rows: Selection) -> Iterator[dict[str, Any]]:
    for row in rows:
        yield {name: value for name, value in row.fields().items() if name != _MARK}


def _rewrite_valid(folder: Path, corpus: Corpus, with_valid: bool, written: bytes) -> None:
    """`written` is what the run last put in valid.jsonl, which its user may since have edited."""
    path, lines = folder / VALID, b"".join(map(manifest.line, _unmarked(corpus.valid)))
    if path.exists() and not any(map(path.samefile, corpus.valid.index.sources)):
        if path.read_bytes() == written or (with_valid and path.read_bytes() == lines):
            path.unlink()  # with --valid, it would be out of date
        elif with_valid:
            path.replace(kept := files.unused_name(folder / "valid-earlier.jsonl"))
            say(f"{path} is kept as {kept.name}. To correct a validation row, edit the corpus.")
    if with_valid:
        with files.replacing(path) as file:
            file.write(lines)


def record(folder: Path, corpus: Corpus, before: Parent | None, with_valid: bool) -> None:
    """Write what a run holds out, for its user and for the runs that come from it."""
    earlier = (folder / HELD_OUT).read_bytes() if (folder / HELD_OUT).exists() else b""
    ending = f', "{_MARK}": true}}\n'.encode()
    marked = [line for line in earlier.splitlines(True) if line.endswith(ending)]
    rows = [row | {_MARK: True} for row in _unmarked(corpus.valid)]
    if before and before.held:
        # As this corpus has them if it does, and else as they were, since they may come back.
        ours = Selection(corpus.train.index, corpus.split.held)
        gone = ~shared(before.held, corpus.valid) & ~shared(before.held, ours)
        for each in ours.where(~shared(ours, corpus.valid)), before.held.where(gone):
            rows += (row | {_MARK: False} for row in _unmarked(each))
    manifest.write(folder / HELD_OUT, rows)
    _rewrite_valid(folder, corpus, with_valid, b"".join(marked).replace(ending, b"}\n"))
