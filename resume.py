"""Where a training command starts: afresh, where it stopped, or from a checkpoint with changes.

The same command must give the same losses, so any change that would alter them is refused and
named. `--resume-from` is the way to make such a change on purpose.
"""

import math
import shlex
import sys
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import checkpoint
import console
import ranks
from checkpoint import BEST, LAST, PREVIOUS, Checkpoint
from config import Config, flag, overridden, plateau_steps
from console import UserError, say, warn
from corpus import SKIPPED, Corpus

_ARCHITECTURE = ("preset", "encoder", "layers", "width", "subsampling", "pretrained")
_TEXT = ("normalize", "keep_chars", "tokens", "vocab_size")
_DATA = ("train", "valid", "data_root")
_FIXED = [setting.name for setting in fields(Config) if not setting.metadata.get("free")]


@dataclass
class Progress:
    step: int = 0  # updates done
    epoch: int = 0
    number: int = 0  # of the next update, within the epoch
    epoch_updates: int = 1
    validation_due: bool = False
    best_error: float = math.inf
    best_loss: float = math.inf
    stale_validations: int = 0  # since the last gain

    @property
    def epochs_done(self) -> float:
        return self.epoch + self.number / self.epoch_updates

    def advance(self, config: Config, epoch_updates: int) -> None:
        self.step += 1
        self.epoch_updates = epoch_updates
        self.epoch, self.number = divmod(
            self.epoch * epoch_updates + self.number + 1, epoch_updates
        )
        is_last = self.share_done(config) >= 1
        self.validation_due = is_last or self.step % (config.valid_every or 1) == 0

    def share_done(self, config: Config) -> float:
        if config.epochs:
            return self.epochs_done / config.epochs
        return self.step / (config.max_steps or 1)

    def out_of_patience(self, config: Config) -> bool:
        return self.stale_validations >= (config.patience or math.inf)

    def finished(self, config: Config) -> bool:
        return not self.validation_due and (
            self.share_done(config) >= 1 or self.out_of_patience(config)
        )

    def nothing_to_do(self, config: Config) -> str:
        limit = "epochs" if config.epochs else "max_steps"
        limit = limit if self.share_done(config) >= 1 else "patience"
        return (
            f"the run finished at step {self.step:,}, so this command trained nothing. "
            f"A larger {flag(limit)} extends it."
        )

    def validated(self, config: Config, error: float, loss: float) -> bool:
        """Count a validation, and say whether it is the best. The loss decides a tie."""
        best = (error, loss) < (self.best_error, self.best_loss)
        # Until the first words come out right, only the loss can show a gain.
        gain = error < self.best_error or (self.best_error > 0.9 and loss < 0.99 * self.best_loss)
        waiting = config.pretrained and self.best_error > 0.9 and self.step < plateau_steps(config)
        self.stale_validations = 0 if gain or waiting else self.stale_validations + 1
        self.best_error = min(error, self.best_error)
        self.best_loss = loss if best or gain else self.best_loss
        self.validation_due = False
        return best


@dataclass
class Start:
    config: Config
    saved: Checkpoint | None = None  # of this run, or of --resume-from, or of --init
    continuing: bool = False  # the same run, with the same losses


def _shown(value: Any) -> str:
    return "unset" if value is None else " ".join(value) if isinstance(value, tuple) else str(value)


def _differences(given: dict[str, Any], saved: Checkpoint) -> list[str]:
    assert saved.training
    now, then, found = Config(**given), Config(**saved.training["given"]), []
    for name in _FIXED:
        new, old = getattr(now, name), getattr(saved.config, name)
        extends = name in ("epochs", "max_steps") and new and old and new > old
        if new not in (old, getattr(then, name)) and not extends:
            found.append(f"{flag(name)} was {_shown(old)} and is now {_shown(new)}")
    return found


def _inheriting(given: dict[str, Any], saved: Config, names: list[str]) -> Config:
    return Config(**overridden({name: getattr(saved, name) for name in names}, given))


def _going_on(given: dict[str, Any], saved: Config) -> Config:
    return _inheriting(
        given, saved, [*_FIXED, "valid_every", "patience", *(() if given.get("train") else _DATA)]
    )


def _refuse_changes(
    given: dict[str, Any], saved: Config, names: tuple[str, ...], source: str
) -> None:
    for name in names:
        if given.get(name, old := getattr(saved, name)) != old:
            raise UserError(
                f"the model of {source} has {flag(name)} {_shown(old)}. Leave that flag out."
            )


def _branch(given: dict[str, Any], source: str, in_place_of: Checkpoint | None) -> Start:
    saved = checkpoint.load(source, (LAST, PREVIOUS, BEST))
    _refuse_changes(given, saved.config, (*_ARCHITECTURE, *_TEXT, "head", "optimizer"), source)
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
    return Start(_going_on(given, saved.config), saved)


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


def starting_point(given: dict[str, Any], out: Path, afresh: bool) -> Start:
    """Decide from the settings that were `given`, and from what `out` already holds."""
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
    source = given.get("resume_from")
    if found and held and not afresh:
        differences = _differences(given, held)
        if source in (None, held.config.resume_from) and not differences:
            if found[1].name == PREVIOUS:
                ranks.gather(None)  # all have read it
                ranks.first(lambda: _set_aside(out / LAST))
            return Start(_going_on(given, held.config), held, continuing=True)
        if not source:
            raise UserError(
                f"{out} holds a run with other settings: {'; '.join(differences)}. Put them back, "
                f"give another --out, or go on with the change by adding --resume-from {found[1]}"
            )
        if out.resolve() not in (Path(source).resolve(), Path(source).resolve().parent):
            raise UserError(f"{out} already holds a run, which would be lost. Give another --out.")
    if source:
        return _branch(given, source, held)
    if init := given.get("init"):
        saved = checkpoint.load(init)
        saved.training = None
        _refuse_changes(given, saved.config, _ARCHITECTURE, init)
        return Start(
            _inheriting(given, saved.config, [*_ARCHITECTURE, "head", "normalize", "keep_chars"]),
            saved,
        )
    return Start(Config(**given))


def progress_on(corpus: Corpus, start: Start) -> Progress:
    """The saved position, once it is sure that the corpus is the one that it belongs to."""
    if not (start.saved and start.saved.training):
        return Progress()
    training = start.saved.training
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
    if not progress.finished(start.config):
        say(f"resuming after step {progress.step:,}")
    return progress


def retry_command(config: Config, precision: str) -> str:
    """The command that goes on from the last healthy checkpoint, more gently."""
    out = Path(config.out or "")
    launcher = ["torchrun", *ranks.layout()] if ranks.LAUNCHED else ["python"]
    script = ["-m", "plainasr.cli", "train"] if console.installed else [sys.argv[0]]
    launch = (
        ["plainasr", "train"] if console.installed and not ranks.LAUNCHED else launcher + script
    )
    words = [*launch, "--resume-from", str(out / LAST), "--out", f"{out}-retry"]
    words += ["--lr", f"{(config.lr or 0) / 4:.2g}"]
    words += ["--encoder-lr", f"{config.encoder_lr / 4:.2g}"] if config.encoder_lr else []
    return shlex.join(words + ["--precision", "fp32"] * (precision == "fp16"))
