"""--resume-from goes on from a checkpoint with changed settings. --init takes only its weights."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import checkpoint
from checkpoint import ARCHITECTURE, BEST, LAST, ONLY_BY_INIT, PREVIOUS, Checkpoint, Progress, Start
from config import Config, flag, overridden
from console import UserError, expanded


def _refuse_changes(
    asked: dict[str, Any], saved: Config, names: Sequence[str], source: str
) -> None:
    for name in names:
        if asked.get(name, old := getattr(saved, name)) != old:
            had = f"{flag(name)} {checkpoint.shown(old)}"
            raise UserError(f"the model of {source} has {had}. Leave that flag out.")


def _branch(asked: dict[str, Any], source: str) -> tuple[Config, Checkpoint]:
    saved = checkpoint.load(source, (LAST, PREVIOUS, BEST))
    _refuse_changes(asked, saved.config, ARCHITECTURE + ONLY_BY_INIT, source)
    if not saved.training:
        raise UserError(
            f"{source} has no optimizer to go on with. Give {LAST} or {PREVIOUS}, or fine-tune it "
            "with --init."
        )
    if asked.get("init", saved.config.init) != saved.config.init:  # a run's own config names it
        raise UserError(
            "--init and --resume-from both say which weights to start from. Give only one: --init "
            "begins a new schedule, and --resume-from goes on with the old."
        )
    progress = Progress(**saved.training["progress"])
    progress.forget_scores()
    saved.training["progress"] = asdict(progress)
    saved.training["scaler"] = {}  # a run that diverged may have driven the scale to 0
    return checkpoint.going_on(asked, saved), saved


def _fine_tuning(asked: dict[str, Any], source: str) -> tuple[Config, Checkpoint]:
    saved = checkpoint.load(source)
    saved.training = None
    _refuse_changes(asked, saved.config, ARCHITECTURE, source)
    kept = [*ARCHITECTURE, "head", "language", "normalize", "keep_chars", "text_rules"]
    return Config(**overridden({name: getattr(saved.config, name) for name in kept}, asked)), saved


def _is_source(path: Path, source: str) -> bool:
    """Is it what --resume-from has named? A folder stands for its latest checkpoint."""
    named = expanded(source)
    if named.is_dir():
        named = next(filter(checkpoint.whole, [named / LAST, named / PREVIOUS]), named)
    return path.exists() and path.samefile(named)


def start(asked: dict[str, Any], out: Path, held: Path | None, unfit: list[Path]) -> Start:
    """`held` is the checkpoint that `out` could go on from, and `unfit` those that it could not."""
    if source := asked.get("resume_from"):
        config, saved = _branch(asked, source)
        if held and not _is_source(held, source):  # it goes back, or to a kept one
            unfit = [*unfit, out / LAST, out / PREVIOUS]
        unfit = [path for path in unfit if not _is_source(path, source)]
    else:
        config, saved = _fine_tuning(asked, source := asked["init"])
    spare = checkpoint.valid_rows(saved.config, checkpoint.folder_of(source))
    return Start(config, saved, spare=spare, in_the_way=unfit)
