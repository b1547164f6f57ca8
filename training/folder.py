"""What a run's folder holds at a start, and what in it must not be lost."""

import shutil
from collections.abc import Iterable
from pathlib import Path

import checkpoint
from checkpoint import BEST, LAST, PREVIOUS, Checkpoint
from console import UserError, say, warn
from corpus.lineage import HELD_OUT, VALID
from runtime import files, outputs

CONFIG, METRICS, SKIPPED, CURVES = "config.json", "metrics.jsonl", "skipped.jsonl", "curves.png"


def _whole(path: Path) -> Checkpoint | None:
    try:
        return checkpoint.load(path) if path.exists() else None
    except checkpoint.Damaged:
        return None


def _step(saved: Checkpoint) -> int:
    return saved.training["progress"]["step"] if saved.training else 0


def latest(out: Path) -> tuple[Checkpoint | None, Path, list[Path]]:
    """The checkpoint to go on from, if any, its path, and those before it that will not serve."""
    found: dict[Path, Checkpoint | None] = {}
    for path in filter(Path.exists, [out / LAST, out / PREVIOUS]):
        saved = _whole(path)
        if saved and _step(saved):
            return saved, path, list(found)
        if not saved:
            warn(f"{path} is damaged, and is passed over.")
        found[path] = saved
    if found and not any(found.values()):
        raise UserError(f"no checkpoint in {out} is whole. Copy one back, or give another --out.")
    unfit = [path for path, saved in found.items() if not (saved and saved.training)]
    # A run may have been killed after a validation, but before it had saved anything but step 0.
    best = _whole(out / BEST) if found else None
    for path, saved in found.items():
        if path not in unfit and saved and best and saved.config == best.config:
            return saved, path, unfit
    return None, out / LAST, unfit


def is_source(path: Path, source: str) -> bool:
    """Is it what --resume-from has named? A folder stands for its latest checkpoint."""
    named = files.expanded(source)
    if named.is_dir():
        named = next((named / name for name in (LAST, PREVIOUS) if _whole(named / name)), named)
    return path.exists() and path.samefile(named)


def check_outputs(out: Path, train: Iterable[str], has_valid: bool) -> None:
    """A folder that is not a run's may hold the user's own files under a run's names."""
    # A config.json proves nothing, as people copy one to begin from.
    is_ours = any((out / name).exists() for name in (LAST, PREVIOUS))
    is_ours |= outputs.holds(out / HELD_OUT, outputs.HELD_OUT_ROWS)
    outputs.check(out / CONFIG, outputs.RUN_CONFIG)
    outputs.check(out / CURVES, outputs.RUN_CURVES if is_ours else outputs.picture("the curves"))
    for name in [HELD_OUT, METRICS, SKIPPED] + ([] if has_valid else [VALID]):
        outputs.check(out / name, outputs.RUN_LINES if is_ours else outputs.UNMARKED, train)


def check_demo(out: Path, held: Checkpoint | None) -> None:
    for saved in held, _whole(out / BEST):
        if saved and saved.config.train:
            raise UserError(f"{out} holds a run on other data. Move it, or give the demo an --out.")


def set_aside(path: Path, copy: bool = False) -> None:
    """Keep a checkpoint under a name that no run writes to."""
    if not path.exists():
        return
    saved = _whole(path)
    name = "damaged" if not saved else f"step-{_step(saved)}" if saved.training else "earlier-best"
    kept = files.unused_name(path.with_name(f"{name}.pt"))
    if copy:
        with path.open("rb") as original, files.replacing(kept) as file:
            shutil.copyfileobj(original, file)
    else:
        path.replace(kept)
    say(f"{path} is kept as {kept.name}.")


def make_room(out: Path, in_the_way: list[Path], is_same_validation: bool) -> None:
    for path in in_the_way:
        set_aside(path)
    if not _whole(out / BEST):
        set_aside(out / BEST)
    elif not is_same_validation:
        warn(f"the validation rows have changed. {BEST} will be the best on the new ones.")
        set_aside(out / BEST, copy=True)
