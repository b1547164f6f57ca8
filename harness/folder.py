"""Locking and setting up a run's folder, so that nothing in it is lost."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import console
import manifest
import outputs
from config_checks import flag
from console import UserError, say, warn
from harness import checkpoint, ranks
from harness.checkpoint import Checkpoint
from harness.corpus import by_manifest
from harness.hold_out import History
from harness.layout import BEST, CONFIG, DEMO_CORPUS, DEMO_OUT, LAST, PREVIOUS, VALID
from harness.migrations import FORMAT
from harness.start import Start
from manifest import Selection
from model import Model


@contextmanager
def lock_folder(given: dict[str, Any]) -> Iterator[Path]:
    """The run's folder, locked against other runs."""
    for name in "train", "resume_from", "init":
        if given.get(name) and not given.get("out"):
            raise UserError(f"{flag(name)} needs --out, the run's folder. Try --out runs/mine.")
    out = console.expanded(given.get("out") or DEMO_OUT)
    busy = f"another live run is writing to {out}. Stop it, or give another --out."
    with ExitStack() as stack:
        ranks.on_first_rank(lambda: out.mkdir(parents=True, exist_ok=True))
        ranks.on_first_rank(lambda: stack.enter_context(console.locked(out / ".lock", busy)))
        if not all(ranks.gather((out / ".lock").exists())):
            raise UserError(f"not every machine sees {out}. Put --out on a disk that they share.")
        yield out


def _keep_renamed(path: Path, copy: bool = False) -> None:
    """Keep a checkpoint under a name that no run writes to."""
    if not path.exists():
        return
    saved = checkpoint.load_if_whole(path)
    name = "damaged"
    if saved:
        name = f"step-{saved.progress.step}" if saved.training else "earlier-best"
    kept = console.unused_name(path.with_name(f"{name}.pt"))
    if copy:
        with path.open("rb") as original, console.replacing(kept) as file:
            shutil.copyfileobj(original, file)
    else:
        path.replace(kept)
    say(f"{path} is kept as {kept.name}.")


def _movable(record: dict[str, Any], out: Path) -> dict[str, Any]:
    """Audio that we have put in the run's folder gets a path from there."""
    for name in manifest.ROWS, manifest.CLIPS, DEMO_CORPUS:
        folder = os.path.join(os.path.abspath(out), name, "")
        if record["audio_filepath"].startswith(folder):
            return record | {"audio_filepath": os.path.relpath(record["audio_filepath"], out)}
    return record


def set_up(
    out: Path, start: Start, run: Checkpoint, valid: Selection, is_new_validation: bool
) -> None:
    for path in start.in_the_way:
        _keep_renamed(path)
    if not checkpoint.load_if_whole(out / BEST):
        _keep_renamed(out / BEST)
    elif is_new_validation:
        warn(f"the validation utterances have changed. {BEST} will be the best on the new ones.")
        _keep_renamed(out / BEST, copy=True)
    with outputs.write(out / CONFIG) as file:
        described = {"format": FORMAT} | asdict(run.config) | {"code": run.code}
        del described["overwrite"]  # which a later --config must not bring back
        file.write(json.dumps(described, indent=2).encode() + b"\n")

    records = [_movable(manifest.out_of_cache(row.fields(), out), out) for row in valid]
    for name, places in by_manifest(valid).items():
        for place in places:
            records[place]["manifest"] = name
    path, lines = out / VALID, b"".join(map(manifest.line, records))
    if path.exists():
        if path.read_bytes() == lines or any(map(path.samefile, valid.index.sources)):
            return
        if not outputs.is_replaceable(path):
            path.replace(kept := console.unused_name(out / "valid-earlier.jsonl"))
            say(f"{path} is kept as {kept.name}. To correct an utterance, edit the corpus.")
    with outputs.write(path) as file:
        file.write(lines)


def reserve_space(out: Path, model: Model, history: History) -> None:
    """Say the most that the checkpoints will take, and refuse if the disk does not have it."""
    # There are four files, with one being written. All but best.pt have four tensors for each
    # weight that trains. Those that are frozen are stored once.
    needed = sum(weight.nbytes for weight in model.parameters())
    needed += 12 * sum(weight.nbytes for weight in model.trained_weights())
    needed += 4 * (history.trained_on.nbytes + len(str(model.encoder.layout)) + 500_000)
    present = filter(
        Path.exists, [out / BEST, out / LAST, out / PREVIOUS, *out.glob("frozen-*.pt")]
    )
    free = shutil.disk_usage(out).free + sum(path.stat().st_size for path in present)
    if free < needed:
        raise UserError(
            f"checkpoints need {needed / 1e6:,.0f} MB in {out}, which has {free / 1e6:,.0f} MB for "
            "them. Free some space, or put --out on another disk."
        )
    say(f"disk     up to {needed / 1e6:,.0f} MB of checkpoints in {out}")
