"""Where a training command starts: afresh, where it stopped, or from a checkpoint with changes.

The same command must give the same losses, so any change that would alter them is refused and
named. `--resume-from` is the way to make such a change on purpose.
"""

import math
import shlex
import sys
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import checkpoint
import console
from checkpoint import BEST, LAST, PREVIOUS, Checkpoint, Resumable
from config import Config, Settings, flag, overridden
from console import UserError, warn
from corpus.selection import Corpus
from runtime import ranks
from training.bad_rows import SKIPPED
from training.run import Progress

_ARCHITECTURE = ("preset", "encoder", "layers", "width", "subsampling", "pretrained")
_TEXT = ("normalize", "keep_chars", "tokens", "vocab_size")
_DATA = ("train", "valid", "data_root")
_FIXED = [setting.name for setting in fields(Config) if not setting.metadata.get("free")]


@dataclass
class Start:
    config: Config  # what was asked for, and what the checkpoint hands down
    saved: Checkpoint | None = None  # of this run, or of --resume-from, or of --init
    continuing: bool = False  # the same run, with the same losses
    progress: Progress = field(default_factory=Progress)

    @property
    def training(self) -> Resumable | None:
        return self.saved.training if self.saved else None


def _shown(value: Any) -> str:
    return "unset" if value is None else " ".join(value) if isinstance(value, tuple) else str(value)


def _differences(asked: dict[str, Any], saved: Checkpoint) -> list[str]:
    assert saved.training
    now, then, found = Config(**asked), Config(**saved.training["given"]), []
    for name in _FIXED:
        new, old = getattr(now, name), getattr(saved.config, name)
        extends = name in ("epochs", "max_steps") and new and old and new > old
        if new not in (old, getattr(then, name)) and not extends:
            found.append(f"{flag(name)} was {_shown(old)} and is now {_shown(new)}")
    return found


def _inheriting(asked: dict[str, Any], saved: Config, names: list[str]) -> Config:
    return Config(**overridden({name: getattr(saved, name) for name in names}, asked))


def _going_on(asked: dict[str, Any], saved: Config) -> Config:
    return _inheriting(
        asked, saved, [*_FIXED, "valid_every", "patience", *(() if asked.get("train") else _DATA)]
    )


def _refuse_changes(
    asked: dict[str, Any], saved: Config, names: tuple[str, ...], source: str
) -> None:
    for name in names:
        if asked.get(name, old := getattr(saved, name)) != old:
            raise UserError(
                f"the model of {source} has {flag(name)} {_shown(old)}. Leave that flag out."
            )


def _branch(asked: dict[str, Any], source: str, in_place_of: Checkpoint | None) -> Start:
    saved = checkpoint.load(source, (LAST, PREVIOUS, BEST))
    _refuse_changes(asked, saved.config, (*_ARCHITECTURE, *_TEXT, "head", "optimizer"), source)
    if not saved.training:
        raise UserError(
            f"{source} has no optimizer to go on with. Give {LAST} or {PREVIOUS}, or fine-tune it "
            "with --init."
        )
    # The best so far is that of the best.pt which the run would replace, if there is one.
    rival = (
        in_place_of.training["progress"]
        if in_place_of and in_place_of.training
        else asdict(Progress())
    )
    saved.training["progress"] |= {name: rival[name] for name in ("best_error", "best_loss")}
    saved.training["progress"]["stale_validations"] = 0
    saved.training["scaler"] = {}  # a run that diverged may have driven the scale to 0
    return Start(_going_on(asked, saved.config), saved)


def _set_aside(damaged: Path) -> None:
    """Or the next save would put it in the place of the good checkpoint before it."""
    if damaged.exists():
        damaged.replace(damaged.with_name("damaged.pt"))


def _protect_strangers(out: Path) -> None:
    """A folder that is not a run's may hold the user's own files under a run's names."""
    config = out / "config.json"
    if not (config.is_file() and config.read_bytes().startswith(b'{\n  "format": ')):
        for path in config, out / "valid.jsonl", out / "metrics.jsonl", out / SKIPPED:
            if path.exists():
                raise UserError(f"a run would overwrite {path}. Give --out a folder of its own.")


def starting_point(asked: dict[str, Any], out: Path, afresh: bool) -> Start:
    """Decide from the settings that were `asked` for, and from what `out` already holds."""
    found = checkpoint.first_whole([out / LAST, out / PREVIOUS])
    if not found:
        _protect_strangers(out)
    if not found and (out / BEST).exists() and not afresh:
        raise UserError(f"{out} has a {BEST}, but no {LAST} to go on from. Give another --out.")
    held = (
        found[0] if found and found[0].training and found[0].training["progress"]["step"] else None
    )
    if afresh and held and held.config.train:
        raise UserError(f"{out} holds a run on other data. Move it, or give the demo an --out.")
    source = asked.get("resume_from")
    if found and held and not afresh:
        differences = _differences(asked, held)
        if source in (None, held.config.resume_from) and not differences:
            if found[1].name == PREVIOUS:
                ranks.gather(None)  # all have read it
                ranks.first(lambda: _set_aside(out / LAST))
            return Start(_going_on(asked, held.config), held, continuing=True)
        if not source:
            raise UserError(
                f"{out} holds a run with other settings: {'; '.join(differences)}. Put them back, "
                f"give another --out, or go on with the change by adding --resume-from {found[1]}"
            )
        if out.resolve() not in (Path(source).resolve(), Path(source).resolve().parent):
            raise UserError(f"{out} already holds a run, which would be lost. Give another --out.")
    if source:
        return _branch(asked, source, held)
    if init := asked.get("init"):
        saved = checkpoint.load(init)
        saved.training = None
        _refuse_changes(asked, saved.config, _ARCHITECTURE, init)
        return Start(
            _inheriting(asked, saved.config, [*_ARCHITECTURE, "head", "normalize", "keep_chars"]),
            saved,
        )
    return Start(Config(**asked))


def progress_on(corpus: Corpus, start: Start) -> Progress:
    """The saved position, once it is sure that the corpus is the one that it belongs to."""
    training = start.training
    if not training:
        return Progress()
    progress = Progress(**training["progress"])
    then, now = training["train"], corpus.train.identity()
    if start.continuing and now != then:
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
    if corpus.valid.identity() != training["valid"] and progress.best_error < math.inf:
        warn(f"the validation rows have changed, so {BEST} will be chosen afresh on the new ones.")
        progress.best_error, progress.best_loss, progress.stale_validations = math.inf, math.inf, 0
    return progress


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
