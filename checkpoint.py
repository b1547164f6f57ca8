"""The run folder: saving, loading, and deciding where a command starts.

A checkpoint holds no code. `best.pt` has the settings, the tokenizer, the averaged weights, and the
history of what was heard. `last.pt`, and `previous.pt` before it, add `training`: the raw weights,
the optimizers and the position. Each is complete, but for a pretrained model's frozen weights,
which they share in one more file.

The same command must give the same losses, so any change that would alter them is refused and
named. No start loses a trained model: one that is in the way is kept under another name.
"""

import hashlib
import json
import math
import os
import pickle
import re
import shutil
import subprocess
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor

import console
import manifest
import ranks
from config import Config, Settings, flag, overridden, settled
from console import UserError, nearest, say, warn
from data import Corpus, History, Split, Update
from manifest import Index, Selection
from model import BLOCKS, SAMPLE_RATE, Encoder, Model
from text import Normalizer, Tokenizer, read_rules

FORMAT = 3  # the version of a run folder and its checkpoints
BEST, LAST, PREVIOUS = "best.pt", "last.pt", "previous.pt"
CONFIG, METRICS, CURVES = "config.json", "metrics.jsonl", "curves.png"
VALID, SKIPPED = "valid.jsonl", "skipped.jsonl"
DEMO_OUT, DEMO_CORPUS = "runs/demo", "synthetic-speech"

# The settings that no later run can change, and those that only --init can.
ARCHITECTURE = "preset encoder layers width subsampling mel_norm pretrained streaming".split()
ONLY_BY_INIT = "normalize keep_chars tokens vocab_size head language optimizer train_layers".split()
FIXED = [each.name for each in fields(Config) if not each.metadata.get("free")]


@dataclass
class Progress:
    """How far a run has come. Only the loop moves it on."""

    step: int = 0  # updates done
    epoch: int = 0
    number: int = 0  # of the next update, within the epoch
    epoch_updates: int = 1
    validation_due: bool = False
    # For --patience: the lowest error, the loss at the last gain, and the validations since.
    best_error: float = math.inf
    best_loss: float = math.inf
    stale_validations: int = 0

    @property
    def epochs_done(self) -> float:
        return self.epoch + self.number / self.epoch_updates

    def share_done(self, settings: Settings) -> float:
        if settings.max_steps:
            return self.step / settings.max_steps
        assert settings.epochs
        return self.epochs_done / settings.epochs

    def is_finished(self, settings: Settings) -> bool:
        if self.validation_due:
            return False
        if settings.patience and self.stale_validations >= settings.patience:
            return True
        return self.share_done(settings) >= 1

    def advance(self, update: Update, settings: Settings) -> None:
        self.step += 1
        self.epoch, self.number = update.epoch, update.number + 1
        self.epoch_updates = update.epoch_updates
        if self.number == update.epoch_updates:
            self.epoch, self.number = update.epoch + 1, 0
        is_last = self.share_done(settings) >= 1
        self.validation_due = is_last or self.step % settings.valid_every == 0

    def fit_to(self, epoch_updates: int) -> None:
        """Keep the same share of the epoch, should --resume-from have changed its length."""
        self.number = self.number * epoch_updates // self.epoch_updates
        self.epoch_updates = epoch_updates

    def forget_scores(self) -> None:
        self.best_error, self.best_loss, self.stale_validations = math.inf, math.inf, 0


class Resumable(TypedDict):
    """What it takes to go on training, beyond what decoding needs."""

    weights: dict[str, Tensor]  # as the optimizers left them
    optimizers: list[dict[str, Any]]
    scaler: dict[str, Any]
    progress: dict[str, Any]
    given: dict[str, Any]  # the settings that the user asked for
    corpus: dict[str, Any]  # from `identity`
    split: dict[str, Tensor] | None
    machine: str
    most_rows: list[int]


@dataclass
class Checkpoint:
    config: Settings
    tokenizer: Tokenizer
    weights: dict[str, Tensor]  # the moving average
    layout: dict[str, Any] | None  # of a pretrained encoder
    usual_seconds: float  # few of the utterances that it learnt from were longer
    history: History
    code: dict[str, Any]  # from `this_code`
    has_heard_joins: bool = False  # often, so a long recording need not be cut at every pause
    training: Resumable | None = None
    frozen: Sequence[str] = ()  # the names of the weights that never change
    recall: Callable[[Config], History] | None = None  # from `migrate`, where none was stored

    def history_for(self, config: Config) -> History:
        """For a run with these settings, which may say where the corpus has moved to."""
        return self.recall(config) if self.recall else self.history


class Trained(NamedTuple):
    """What decoding needs."""

    model: Model
    tokenizer: Tokenizer
    head: str = "ctc"
    usual_seconds: float = 20.0
    history: History = History(is_whole=False)

    @property
    def device(self) -> torch.device:
        return self.model.head.weight.device

    @property
    def frame_seconds(self) -> float:
        return self.model.encoder.framing.hop_samples / SAMPLE_RATE


def build_model(
    config: Config, vocab_size: int, layout: dict[str, Any] | None = None, to_train: bool = False
) -> Model:
    """An untrained model. `layout` describes a pretrained encoder."""
    if config.encoder not in BLOCKS:
        hint = nearest(config.encoder, BLOCKS)
        raise UserError(f"the encoder {config.encoder} is not in model.BLOCKS. {hint}")
    assert config.layers and config.width and config.dropout is not None, "`sized` chooses these"
    # A block has 24 square matrices, and training holds 4 floats for each weight.
    needed = 0 if layout else 16 * 24 * config.layers * config.width**2
    if hasattr(os, "sysconf") and needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise UserError(f"this model needs over {needed / 1e9:,.0f} GB. Lower --layers or --width.")
    if layout or config.streaming or config.head != "ctc" or config.mel_norm != "speech":
        from extras.models import variants

        return variants.build(config, vocab_size, layout, to_train)
    assert config.subsampling
    size = config.layers, config.width, config.subsampling
    return Model(Encoder(config.encoder, *size, config.dropout), vocab_size)


# Saving and loading.


@cache
def this_code() -> dict[str, Any]:
    """The commit, whether the code differs from it, a digest of the source, and torch's version."""
    home, digest = Path(__file__).resolve().parent, hashlib.sha256()
    for path in sorted([*home.glob("*.py"), *home.glob("extras/*/*.py")]):
        digest.update(path.read_bytes())
    commit = ""
    with suppress(OSError):
        words = ["git", "-C", str(home), "describe", "--always", "--dirty", "--exclude=*"]
        if (home / ".git").exists():  # else git would answer for a folder above
            commit = subprocess.run(words, capture_output=True, text=True).stdout.strip()
    return {
        "commit": commit.removesuffix("-dirty") or None,
        "changed": commit.endswith("-dirty") if commit else None,
        "source": digest.hexdigest()[:12],
        "torch": str(torch.__version__),
    }


def _named(code: dict[str, Any]) -> str:
    if not code:
        return "an earlier release"
    commit = f" of commit {code['commit']}" if code["commit"] else ""
    changes = ", with changes" if code["changed"] else ""
    return f"source {code['source']}{commit}{changes}, on torch {code['torch']}"


def save(saved: Checkpoint, path: Path) -> None:
    """Write atomically. What `last.pt` was becomes `previous.pt`."""
    raw = saved.training["weights"] if saved.training else {}
    if not all(weight.isfinite().all() for weight in [*saved.weights.values(), *raw.values()]):
        warn(f"the weights are not finite, so {path} stays as it was.")
        return
    history = vars(saved.history).items()
    contents = vars(saved) | {
        "format": FORMAT,
        "config": asdict(saved.config),
        "tokenizer": saved.tokenizer.model,
        "normalizer": asdict(saved.tokenizer.normalize),
        "history": {k: torch.from_numpy(x) if isinstance(x, np.ndarray) else x for k, x in history},
    }
    del contents["recall"]
    if saved.frozen:
        from extras.pretrained import frozen

        contents = frozen.taken_out(contents, path.parent)
    with console.replacing(path, path.with_name(PREVIOUS) if path.name == LAST else None) as file:
        torch.save(contents, file)


class Damaged(UserError):
    """The file cannot be read as a checkpoint."""


def migrate(contents: dict[str, Any], path: Path) -> dict[str, Any]:
    """From any released format to today's. Nothing else knows of the older ones.

    They have no history, but can `recall` one by listening to their corpora.
    """
    if contents["format"] > FORMAT:
        raise UserError(f"{path} is from a later plainasr. Update this one.")
    if contents["format"] < FORMAT:
        from extras.older import formats

        return formats.upgraded(contents, path.parent)
    return contents


def _load_file(path: Path) -> Checkpoint:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not check the sums that torch.save writes
                raise zipfile.BadZipFile
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        contents = None  # it holds code, which is never run
    except (FileNotFoundError, PermissionError):
        raise
    except Exception:  # damage takes many forms
        remedy = "Use another from the run" if path.suffix == ".pt" else "The model comes first"
        raise Damaged(f"{path} is damaged, or is no checkpoint. {remedy}.") from None
    if not (isinstance(contents, dict) and {"format", "tokenizer"} <= contents.keys()):
        raise UserError(f"{path} is not a plainasr checkpoint. Give a run folder or its {BEST}.")
    contents = migrate(contents, path)
    if contents.get("frozen"):
        from extras.pretrained import frozen

        frozen.put_back(contents, path)
    return from_contents(contents, path)


def from_contents(contents: dict[str, Any], path: Path) -> Checkpoint:
    for name in contents["config"].keys() - asdict(Config()).keys():
        warn(f"{path} is from a fork with the flag {flag(name)}, which is ignored here.")
        del contents["config"][name]
    config = settled(Config(**contents["config"]))
    tokenizer = Tokenizer(contents["tokenizer"], Normalizer(**contents["normalizer"]))
    if contents["layout"] or tokenizer.normalize.version != Normalizer.version:
        from extras.models import variants

        tokenizer = variants.tokenizer(config, tokenizer, contents["layout"])
    history = contents["history"].items()
    arrays: dict[str, Any] = {k: x.numpy() if isinstance(x, Tensor) else x for k, x in history}
    contents |= {"config": config, "tokenizer": tokenizer, "history": History(**arrays)}
    return Checkpoint(
        **{x.name: contents[x.name] for x in fields(Checkpoint) if x.name in contents}
    )


def whole(path: Path) -> Checkpoint | None:
    """None if it is damaged, or is not there."""
    with suppress(Damaged, FileNotFoundError):
        return _load_file(path)
    return None


def load(run: str | Path, names: Sequence[str] = (BEST, LAST, PREVIOUS)) -> Checkpoint:
    """A checkpoint, or the first of `names` in a run folder that is undamaged."""
    if is_published(str(run)):
        from extras.exporting import portable

        return portable.opened(str(run))
    run = console.expanded(run)
    paths = list(filter(Path.is_file, [run / name for name in names] if run.is_dir() else [run]))
    if not paths:
        raise UserError(
            f"there is no checkpoint at {run}. Give a run's --out folder, or a .pt in it. A "
            "published model's name has its owner, as in nvidia/parakeet-ctc-0.6b."
        )
    for path in paths[:-1]:
        if saved := whole(path):
            return saved
        warn(f"{path} is damaged, and is passed over.")
    return _load_file(paths[-1])


def restored(saved: Checkpoint, to_train: Config | None = None) -> Model:
    """With the averaged weights, to decode or to go on with the settings `to_train`."""
    config = to_train or saved.config
    is_large = bool(saved.layout and not to_train)  # so it takes these tensors, and makes none
    with torch.device("meta" if is_large else "cpu"):
        model = build_model(config, len(saved.tokenizer), saved.layout, bool(to_train))
    try:
        model.load_state_dict(saved.weights, assign=is_large)
    except RuntimeError as error:
        raise UserError(
            f"the weights of {saved.config.out} do not fit this code's model. Use the code that "
            f"trained them: {_named(saved.code)}. {str(error)[:300]}"
        ) from None
    return model


def is_published(source: str) -> bool:
    """Is it a folder that transformers has saved, or no path and shaped like a name on the hub?"""
    if Path(source, CONFIG).is_file():
        return b'"model_type"' in Path(source, CONFIG).read_bytes()
    is_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and not source.endswith(".pt")
    return bool(is_name) and not Path(source).parent.exists()


def trained(source: str | Path, device: torch.device) -> Trained:
    """The model of a run folder or a checkpoint, or one that was published."""
    if is_published(str(source)):
        from extras.pretrained import published

        if not published.is_ours(str(source)):
            return published.recogniser(str(source), device)
    saved = load(source)
    model = restored(saved).to(device).eval()
    model.encoder.takes_fragments |= saved.has_heard_joins
    return Trained(model, saved.tokenizer, saved.config.head, saved.usual_seconds, saved.history)


def folder_of(source: str | Path) -> Path:
    """Of a run, given that folder or one of its checkpoints."""
    path = console.expanded(source)
    return path if path.is_dir() else path.parent


def valid_rows(config: Config, folder: Path) -> Selection | None:
    """Those that the run in this folder validated on, if they are still listed."""
    with suppress(UserError):
        if (folder / VALID).exists() and (folder / CONFIG).exists():
            return manifest.everything(manifest.open_index([folder / VALID]))
        if config.valid:
            index = manifest.open_index(config.valid, config.data_root, config.tier)
            return manifest.everything(index)
    return None


# Where a command starts.


@dataclass
class Start:
    config: Config  # what was asked for, and what a checkpoint hands down
    saved: Checkpoint | None = None  # of this run, or of --resume-from, or of --init
    is_same_run: bool = False  # the same command again, which must give the same losses
    spare: Selection | None = None  # that checkpoint's validation rows
    in_the_way: list[Path] = field(default_factory=list)  # checkpoints to keep under other names


@contextmanager
def claimed(asked: dict[str, Any]) -> Iterator[Path]:
    """The run's folder, locked against other runs."""
    for name in "train", "resume_from", "init":
        if asked.get(name) and not asked.get("out"):
            raise UserError(f"{flag(name)} needs --out, the run's folder. Try --out runs/mine.")
    out = console.expanded(asked.get("out") or DEMO_OUT)
    busy = f"another live run is writing to {out}. Stop it, or give another --out."
    with ExitStack() as stack:
        ranks.first(lambda: out.mkdir(parents=True, exist_ok=True))
        ranks.first(lambda: stack.enter_context(console.locked(out / ".lock", busy)))
        if not all(ranks.gather((out / ".lock").exists())):
            raise UserError(f"not every machine sees {out}. Put --out on a disk that they share.")
        yield out


def step_of(saved: Checkpoint) -> int:
    return saved.training["progress"]["step"] if saved.training else 0


def _latest(out: Path) -> tuple[Checkpoint | None, Path, list[Path]]:
    """The checkpoint to go on from, if any, its path, and those that will not serve."""
    found: dict[Path, Checkpoint | None] = {}
    for path in filter(Path.exists, [out / LAST, out / PREVIOUS]):
        saved = whole(path)
        if saved and step_of(saved):
            return saved, path, list(found)
        if not saved:
            warn(f"{path} is damaged, and is passed over.")
        found[path] = saved
    if found and not any(found.values()):
        raise UserError(f"no checkpoint in {out} is whole. Copy one back, or give another --out.")
    unfit = [path for path, saved in found.items() if not (saved and saved.training)]
    # Step 0 is nothing to lose, unless the run was killed after a validation and before a save.
    best = whole(out / BEST) if found else None
    for path, saved in found.items():
        if path not in unfit and saved and best and saved.config == best.config:
            return saved, path, unfit
    return None, out / LAST, unfit


def shown(value: Any) -> str:
    return "unset" if value is None else " ".join(value) if isinstance(value, tuple) else str(value)


def _changed(asked: dict[str, Any], saved: Checkpoint) -> list[str]:
    """The settings with which this command would not give that run's losses."""
    assert saved.training
    given, now, changed = saved.training["given"], Config(**asked), []
    for name in FIXED:
        new, old = getattr(now, name), getattr(saved.config, name)
        as_before = new == given[name] if name in given else name not in asked
        extends = name in ("epochs", "max_steps") and new and old and new > old
        if new != old and not as_before and not extends:
            changed.append(name)
    return changed


def is_demo(config: Config) -> bool:
    return Path(config.train[0]).parent.name == DEMO_CORPUS


def going_on(asked: dict[str, Any], saved: Checkpoint) -> Config:
    """The settings with which to go on from a checkpoint."""
    if saved.code != this_code():
        say(f"code     this run was saved by {_named(saved.code)}. This is {_named(this_code())}.")
    rules, known = asked.get("text_rules"), set(saved.tokenizer.normalize.rules)
    is_gone = rules == saved.config.text_rules and not os.path.exists(rules or "")  # no matter
    if rules and not is_gone and set(read_rules(rules)) != known:
        raise UserError(
            f"the rules in {rules} are not those that this model trained with. Put them back, or "
            "fine-tune it with --init and another --out."
        )
    names = [*FIXED, "valid_every", "patience", "tier", "text_rules"]
    if not (asked.get("train") or is_demo(saved.config)):  # whose corpus moves with its folder
        names += "train", "valid", "data_root"
    return Config(**overridden({name: getattr(saved.config, name) for name in names}, asked))


def starting_point(asked: dict[str, Any], out: Path) -> Start:
    """Decide from the settings that were `asked` for, and from what `out` already holds."""
    held, held_path, unfit = _latest(out)
    theirs = {os.path.realpath(path) for path in asked.get("valid", ())}
    paths = [out / name for name in (CONFIG, METRICS, CURVES, SKIPPED, VALID)]
    paths = [path for path in paths if os.path.realpath(path) not in theirs]
    is_a_run = (out / LAST).exists() or (out / PREVIOUS).exists()  # which vouches for those names
    console.check_outputs(paths, is_a_run or asked.get("overwrite", False), asked.get("train", ()))
    source = asked.get("resume_from")
    if held and asked.get("out"):  # with no --out it is the demo, which starts afresh
        changed = _changed(asked, held)
        if source in (None, held.config.resume_from) and not changed:
            spare = None if held.config.valid else valid_rows(held.config, out)
            return Start(going_on(asked, held), held, True, spare, unfit)
        if not source:
            raise UserError(_refusal(changed, Config(**asked), held.config, held_path))
    is_in_place = source and folder_of(source).resolve() == out.resolve()
    if (held or (out / BEST).exists()) and asked.get("out") and not is_in_place:
        raise UserError(f"{out} already holds a model, which would be lost. Give another --out.")
    if source or asked.get("init"):
        from extras.starts import other_run

        return other_run.start(asked, out, held_path if held else None, unfit)
    return Start(replace(Config(**asked), out=str(out)), in_the_way=unfit)


def _refusal(changed: list[str], now: Config, then: Config, path: Path) -> str:
    changes = "; ".join(
        f"{flag(name)} was {shown(getattr(then, name))} and is now {shown(getattr(now, name))}"
        for name in changed
    )
    way_on = f" To go on here with the change, add --resume-from {path}"
    if set(changed) & set(ONLY_BY_INIT):
        way_on = f" There, --init {path.parent} starts from this model."
    if set(changed) & set(ARCHITECTURE):
        way_on = ""
    remedy = f"Put them back, or give another --out.{way_on}"
    return f"{path.parent} holds a run with other settings: {changes}. {remedy}"


def identity(corpus: Corpus) -> dict[str, Any]:
    """What the rows are known by: their durations and texts, and never their paths."""
    samples = np.rint(corpus.valid.column("duration") * SAMPLE_RATE).astype(np.uint64)
    valid = hashlib.sha256(np.sort(samples << 32 | corpus.valid.column("text")).data).hexdigest()
    index = corpus.train.index
    return {"rows": len(index), **index.digests, "valid": valid, "reader": manifest.VERSION}


def kept_split(start: Start, index: Index) -> Split | None:
    """The checkpoint's own, if it is going on with the corpus that it had."""
    config, training = start.config, start.saved and start.saved.training
    if not training:
        return None
    then = training["corpus"]
    differing = [name for name, digest in index.digests.items() if digest != then[name]]
    if not differing and start.saved:
        limits = {(each.min_seconds, each.max_seconds) for each in (config, start.saved.config)}
        stored = training["split"] if len(limits) == 1 else None
        return Split(stored["held"].numpy(), stored["valid"].numpy()) if stored else None
    # Another version may measure files otherwise, or convert another toolkit's corpus otherwise.
    may_differ = differing == ["durations"] or not manifest.is_ours(Path(config.train[0]))
    if start.is_same_run and not (may_differ and then["reader"] != manifest.VERSION):
        change = f"its {differing[0]} differ"
        if then["rows"] not in (0, len(index)):
            change = f"it was {then['rows']:,} rows and is now {len(index):,} rows"
        raise UserError(
            f"the training corpus of {config.out} has changed: {change}. Put it back, or go on "
            f"with the new one: give another --out, and --resume-from {config.out}"
        )
    if start.is_same_run:
        warn("this version reads some rows otherwise than the run's first, so its batches differ.")
    return None


# Setting up the folder. Nothing in it has changed before this.


def set_aside(path: Path, copy: bool = False) -> None:
    """Keep a checkpoint under a name that no run writes to."""
    if not path.exists():
        return
    saved = whole(path)
    name = "damaged"
    if saved:
        name = f"step-{step_of(saved)}" if saved.training else "earlier-best"
    kept = console.unused_name(path.with_name(f"{name}.pt"))
    if copy:
        with path.open("rb") as original, console.replacing(kept) as file:
            shutil.copyfileobj(original, file)
    else:
        path.replace(kept)
    say(f"{path} is kept as {kept.name}.")


def set_up(
    out: Path, start: Start, run: Checkpoint, valid: Selection, is_new_validation: bool
) -> None:
    for path in start.in_the_way:
        set_aside(path)
    if not whole(out / BEST):
        set_aside(out / BEST)
    elif is_new_validation:
        warn(f"the validation rows have changed. {BEST} will be the best on the new ones.")
        set_aside(out / BEST, copy=True)
    with console.output(out / CONFIG) as file:
        described = {"format": FORMAT} | asdict(run.config) | {"code": run.code}
        del described["overwrite"]  # which a later --config must not bring back
        file.write(json.dumps(described, indent=2).encode() + b"\n")

    path, lines = out / VALID, b"".join(manifest.line(row.fields()) for row in valid)
    if path.exists():
        if path.read_bytes() == lines or any(map(path.samefile, valid.index.sources)):
            return
        if not console.is_replaceable(path):
            path.replace(kept := console.unused_name(out / "valid-earlier.jsonl"))
            say(f"{path} is kept as {kept.name}. To correct a validation row, edit the corpus.")
    with console.output(path) as file:
        file.write(lines)


def reserve_space(out: Path, model: Model, history: History) -> None:
    """Say the most that the checkpoints will take, and refuse if the disk does not have it."""
    # There are four files, with one being written. All but best.pt have four tensors for each
    # weight that trains. Those that are frozen are stored once.
    needed = sum(weight.nbytes for weight in model.parameters())
    needed += 12 * sum(weight.nbytes for weight in model.trained_weights())
    needed += 4 * (history.heard.nbytes + len(str(model.encoder.layout)) + 500_000)
    held = filter(Path.exists, [out / BEST, out / LAST, out / PREVIOUS, *out.glob("frozen-*.pt")])
    free = shutil.disk_usage(out).free + sum(path.stat().st_size for path in held)
    if free < needed:
        raise UserError(
            f"checkpoints need {needed / 1e6:,.0f} MB in {out}, which has {free / 1e6:,.0f} MB for "
            "them. Free some space, or put --out on another disk."
        )
    say(f"disk     up to {needed / 1e6:,.0f} MB of checkpoints in {out}")
