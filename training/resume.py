"""Where a training command starts: afresh, where it stopped, or from a checkpoint with changes.

The same command must give the same losses, so any change that would alter them is refused and
named. `--resume-from` is the way to make such a change on purpose. No start loses a trained model:
one that the run would write over is first moved out of its way.
"""

import math
import shlex
import sys
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import checkpoint
import console
from checkpoint import BEST, LAST, PREVIOUS, Checkpoint, Resumable
from config import Config, Settings, flag, overridden
from console import UserError, warn
from corpus import lineage
from corpus.split import Corpus
from runtime import ranks
from training import folder
from training.run import Progress

_ARCHITECTURE = (
    "preset", "encoder", "layers", "width", "subsampling", "mel_norm", "pretrained", "streaming",
)  # fmt: skip
_TEXT = ("normalize", "keep_chars", "tokens", "vocab_size")
_ONLY_BY_INIT = (*_TEXT, "head", "optimizer", "train_layers")
_DATA = ("train", "valid", "data_root")
_NO_GAINS_YET: dict[str, Any] = {
    "best_error": math.inf,
    "best_loss": math.inf,
    "stale_validations": 0,
}
_FIXED = [setting.name for setting in fields(Config) if not setting.metadata.get("free")]


@dataclass
class Start:
    config: Config  # what was asked for, and what the checkpoint hands down
    saved: Checkpoint | None = None  # of this run, or of --resume-from, or of --init
    continuing: bool = False  # the same run, with the same losses
    progress: Progress = field(default_factory=Progress)
    in_the_way: list[Path] = field(default_factory=list)  # checkpoints to keep under other names
    afresh: bool = False  # the bare demo, whose earlier checkpoints go

    @property
    def training(self) -> Resumable | None:
        return self.saved.training if self.saved else None


def _shown(value: Any) -> str:
    return "unset" if value is None else " ".join(value) if isinstance(value, tuple) else str(value)


def _differences(asked: dict[str, Any], saved: Checkpoint) -> list[str]:
    assert saved.training
    given = saved.training["given"]
    now, then, found = Config(**asked), Config(**given), []
    for name in _FIXED:
        new, old = getattr(now, name), getattr(saved.config, name)
        # What is asked for only now may be today's default, and yet not what the run has had.
        as_before = new == getattr(then, name) and (name in given or name not in asked)
        extends = name in ("epochs", "max_steps") and new and old and new > old
        if new != old and not as_before and not extends:
            found.append(f"{flag(name)} was {_shown(old)} and is now {_shown(new)}")
    return found


def _way_on(differences: list[str], path: Path) -> str:
    """How to make these changes and keep the model, if that can be done."""
    changed = {each.split()[0] for each in differences}
    if changed & set(map(flag, _ARCHITECTURE)):
        return ""
    if changed & set(map(flag, _ONLY_BY_INIT)):
        return f" There, --init {path.parent} starts from this model."
    return f" To go on here with the change, add --resume-from {path}"


def _inheriting(asked: dict[str, Any], saved: Config, names: list[str]) -> Config:
    return Config(**overridden({name: getattr(saved, name) for name in names}, asked))


def _going_on(asked: dict[str, Any], saved: Config) -> Config:
    return _inheriting(
        asked,
        saved,
        [
            *_FIXED,
            "valid_every",
            "patience",
            "tier",
            "text_rules",
            *(() if asked.get("train") else _DATA),
        ],
    )


def _refuse_changes(
    asked: dict[str, Any], saved: Config, names: tuple[str, ...], source: str
) -> None:
    for name in names:
        if asked.get(name, old := getattr(saved, name)) != old:
            raise UserError(
                f"the model of {source} has {flag(name)} {_shown(old)}. Leave that flag out."
            )


def _branch(asked: dict[str, Any], source: str) -> Start:
    saved = checkpoint.load(source, (LAST, PREVIOUS, BEST))
    _refuse_changes(asked, saved.config, (*_ARCHITECTURE, *_ONLY_BY_INIT), source)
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
    saved.training["progress"] |= _NO_GAINS_YET
    saved.training["scaler"] = {}  # a run that diverged may have driven the scale to 0
    return Start(_going_on(asked, saved.config), saved)


def _fine_tuning(asked: dict[str, Any], source: str) -> Start:
    saved = checkpoint.load(source)
    saved.training = None
    _refuse_changes(asked, saved.config, _ARCHITECTURE, source)
    kept = [*_ARCHITECTURE, "head", "normalize", "keep_chars", "text_rules"]
    return Start(_inheriting(asked, saved.config, kept), saved)


def starting_point(asked: dict[str, Any], out: Path, afresh: bool) -> Start:
    """Decide from the settings that were `asked` for, and from what `out` already holds."""
    source, init = asked.get("resume_from"), asked.get("init")
    held, held_path, passed_over = folder.latest(out)
    folder.check_outputs(out, asked.get("train", ()), has_valid=bool(asked.get("valid")))
    if afresh:
        folder.check_demo(out, held)
        return Start(Config(**asked), afresh=True)
    if held:
        differences = _differences(asked, held)
        if source in (None, held.config.resume_from) and not differences:
            config = _going_on(asked, held.config)
            return Start(config, held, continuing=True, in_the_way=passed_over)
        if not source:
            raise UserError(
                f"{out} holds a run with other settings: {'; '.join(differences)}. Put them back, "
                f"or give another --out.{_way_on(differences, held_path)}"
            )

    is_in_place = source and lineage.folder_of(source).resolve() == out.resolve()
    if held and not is_in_place:
        raise UserError(f"{out} already holds a run, which would be lost. Give another --out.")
    if (out / BEST).exists() and not is_in_place:
        raise UserError(f"{out} has a {BEST}, but no {LAST} to go on from. Give another --out.")
    if source:
        start = _branch(asked, source)
        if held and not folder.is_source(held_path, source):  # it goes back, or to a kept one
            passed_over += [out / LAST, out / PREVIOUS]
        start.in_the_way = [path for path in passed_over if not folder.is_source(path, source)]
        return start
    start = _fine_tuning(asked, init) if init else Start(Config(**asked))
    start.in_the_way = passed_over
    return start


def progress_on(corpus: Corpus, start: Start) -> Progress:
    """The saved position, once it is sure that the corpus is the one that it belongs to."""
    training = start.training
    if not training:
        return Progress()
    progress = Progress(**training["progress"])
    then, now = training["train"], corpus.train.identity()
    if (
        start.continuing
        and start.saved
        and lineage.is_only_remeasured(start.saved, corpus.train.index)
    ):
        warn("some files measure otherwise than when this run began, so its batches will differ.")
    elif start.continuing and now != then:
        what = next(name for name in now if now[name] != then[name])
        change = (
            f"it was {then[what]} and is now {now[what]}"
            if what == "size"
            else f"its {what} differ"
        )
        raise UserError(
            f"the training corpus of {start.config.out} has changed: {change}. Put it back, or go "
            "on with the new one: give another --out, and --resume-from "
            f"{Path(start.config.out or '') / LAST}"
        )
    if not is_same_validation(corpus, start):
        progress = replace(progress, **_NO_GAINS_YET)
    return progress


def is_same_validation(corpus: Corpus, start: Start) -> bool:
    then = start.training["valid"] if start.training else {}
    return then in ({"content": corpus.valid.content()}, corpus.valid.identity())  # format 2, or 1


def retry_command(settings: Settings, precision: str) -> str:
    """The command that goes on from the last healthy checkpoint, more gently."""
    out = Path(settings.out)
    if ranks.LAUNCHED:
        script = ["-m", "plainasr.cli", "train"] if console.installed else [sys.argv[0]]
        words = ["torchrun", *ranks.layout(), *script]
    else:
        words = ["plainasr", "train"] if console.installed else ["python", sys.argv[0]]
    words += ["--resume-from", str(out / LAST), "--out", f"{out}-retry"]
    words += ["--lr", f"{settings.lr / 4:.2g}"]
    if settings.encoder_lr:
        words += ["--encoder-lr", f"{settings.encoder_lr / 4:.2g}"]
    if precision == "fp16":
        words += ["--precision", "fp32"]
    return shlex.join(words)
