"""Where a command starts: from scratch, from its own checkpoint, or from another run's.

The same command must give the same losses, so any change that would alter them is refused and
named. No start loses a trained model: one that is in the way is kept under another name.
"""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import manifest
import outputs
from augment_syntax import Entry
from config import Config
from config_checks import flag
from console import UserError, expanded, say, warn
from harness import checkpoint
from harness.checkpoint import Checkpoint
from harness.code import describe_code, this_code
from harness.corpus import open_corpus
from harness.fingerprints import are_alike, fingerprints_of
from harness.flags import override
from harness.hold_out import Corpus, History, Split
from harness.layout import (
    BEST,
    CONFIG,
    CURVES,
    LAST,
    METRICS,
    PREVIOUS,
    SKIPPED,
    VALID,
    folder_of,
    is_demo,
)
from manifest import Index, Selection
from model import SAMPLE_RATE, Model
from text import case_is_spelling, read_rules

# Which settings a run may change is marked on the fields of `Config`.
FIXED = [each.name for each in fields(Config) if not each.metadata.get("free")]
ARCHITECTURE = [each.name for each in fields(Config) if each.metadata.get("architecture")]
ONLY_BY_INIT = [each.name for each in fields(Config) if each.metadata.get("needs_init")]


def valid_rows(config: Config, folder: Path) -> Selection | None:
    """Those that the run in this folder validated on, if they are still listed."""
    with suppress(UserError):
        if (folder / VALID).exists() and (folder / CONFIG).exists():
            return manifest.everything(open_corpus([folder / VALID]))
        if config.valid:
            index = open_corpus(config.valid, config.data_root, config.tier)
            return manifest.everything(index)
    return None


@dataclass
class Start:
    config: Config  # what was asked for, and what a checkpoint hands down
    saved: Checkpoint | None = None  # of this run, or of --resume-from, or of --init
    is_same_run: bool = False  # the same command again, which must give the same losses
    spare: Selection | None = None  # that checkpoint's validation utterances
    in_the_way: list[Path] = field(default_factory=list)  # checkpoints to keep under other names


def _latest(out: Path) -> tuple[Checkpoint | None, Path, list[Path]]:
    """The checkpoint to resume from, if any, its path, and those that will not serve."""
    found: dict[Path, Checkpoint | None] = {}
    for path in filter(Path.exists, [out / LAST, out / PREVIOUS]):
        saved = checkpoint.load_if_whole(path)
        if saved and saved.progress.step:
            return saved, path, list(found)
        if not saved:
            warn(f"{path} is damaged, and is passed over.")
        found[path] = saved
    if found and not any(found.values()):
        raise UserError(f"no checkpoint in {out} is whole. Copy one back, or give another --out.")
    unfit = [path for path, saved in found.items() if not (saved and saved.training)]
    # Step 0 is nothing to lose, unless the run was killed after a validation and before a save.
    best = checkpoint.load_if_whole(out / BEST) if found else None
    for path, saved in found.items():
        if path not in unfit and saved and best and saved.config == best.config:
            return saved, path, unfit
    return None, out / LAST, unfit


def shown(value: Any) -> str:
    if value in (None, ()):
        return "unset"
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)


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


def resumed_config(asked: dict[str, Any], saved: Checkpoint) -> Config:
    """The settings with which to resume from a checkpoint."""
    if saved.code != this_code():
        say(
            f"code     this run was saved by {describe_code(saved.code)}. This is "
            f"{describe_code(this_code())}."
        )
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
    return Config(**override({name: getattr(saved.config, name) for name in names}, asked))


def starting_point(asked: dict[str, Any], out: Path) -> Start:
    """Decide from the settings that were `asked` for, and from what `out` already holds."""
    latest, latest_path, unfit = _latest(out)
    theirs = {os.path.realpath(path) for path in asked.get("valid", ())}
    paths = [out / name for name in (CONFIG, METRICS, CURVES, SKIPPED, VALID)]
    paths = [path for path in paths if os.path.realpath(path) not in theirs]
    is_a_run = (out / LAST).exists() or (out / PREVIOUS).exists()  # which vouches for those names
    outputs.check(paths, is_a_run or asked.get("overwrite", False), asked.get("train", ()))
    source = asked.get("resume_from")
    if latest and asked.get("out"):  # with no --out it is the demo, which starts afresh
        changed = _changed(asked, latest)
        if source in (None, latest.config.resume_from) and not changed:
            spare = None if latest.config.valid else valid_rows(latest.config, out)
            return Start(resumed_config(asked, latest), latest, True, spare, unfit)
        if not source:
            raise UserError(_refusal(changed, Config(**asked), latest.config, latest_path))
    is_in_place = source and folder_of(source).resolve() == out.resolve()
    if (latest or (out / BEST).exists()) and asked.get("out") and not is_in_place:
        raise UserError(f"{out} already holds a model, which would be lost. Give another --out.")
    if source or asked.get("init"):
        return _from_other_run(asked, out, latest_path if latest else None, unfit)
    return Start(replace(Config(**asked), out=str(out)), in_the_way=unfit)


def _refusal(changed: list[str], now: Config, then: Config, path: Path) -> str:
    changes = "; ".join(
        f"{flag(name)} was {shown(getattr(then, name))} and is now {shown(getattr(now, name))}"
        for name in changed
    )
    way_on = f" To resume here with the change, add --resume-from {path}"
    if set(changed) & set(ONLY_BY_INIT):
        way_on = f" There, --init {path.parent} starts from this model."
    if set(changed) & set(ARCHITECTURE):
        way_on = ""
    remedy = f"Put them back, or give another --out.{way_on}"
    return f"{path.parent} holds a run with other settings: {changes}. {remedy}"


def corpus_identity(corpus: Corpus) -> dict[str, Any]:
    """What the utterances are known by: their durations and texts, and never their paths."""
    samples = np.rint(corpus.valid.column("duration") * SAMPLE_RATE).astype(np.uint64)
    valid = hashlib.sha256(np.sort(samples << 32 | corpus.valid.column("text")).data).hexdigest()
    index = corpus.train.index
    return {"rows": len(index), **index.digests, "valid": valid, "reader": manifest.VERSION}


def _sounds_as_before(history: History, index: Index, then: dict[str, Any]) -> bool:
    """By a few of the utterances that it has trained on. Another version may mix channels."""
    if history.slots != len(index) or then["reader"] != manifest.VERSION:
        return True
    known = history.trained_in_this_run
    some = Selection(index, np.flatnonzero(known[:, 0])).sample(32)
    return are_alike(fingerprints_of(some), known[some.ids])


def source_samples(entries: list[Entry], device: torch.device) -> list[list[float]]:
    """What the effects' sources are known by: the size of each, and a few of its samples."""
    found = []
    for entry in entries:
        if entry.effect.source:
            sound = entry.effect.source(entry.source, device).flatten()
            found.append([len(sound), *sound[:: 1 + len(sound) // 500].tolist()])
    return found


def refuse_other_sources(then: list[list[float]], now: list[list[float]], out: Path) -> None:
    for old, new in zip(then, now, strict=False):
        if old[0] != new[0] or not np.allclose(old, new, rtol=0, atol=1e-4):
            raise UserError(
                f"a source of --augment has other audio than {out} was trained with. Put it back, "
                f"or resume with the new one: give another --out, and --resume-from {out}"
            )


def kept_split(start: Start, index: Index) -> Split | None:
    """The checkpoint's own, if it resumes with the corpus that it had."""
    config, training = start.config, start.saved and start.saved.training
    if not training:
        return None
    then = training["corpus"]
    differing = [name for name, digest in index.digests.items() if digest != then[name]]
    if not differing and start.saved and not _sounds_as_before(start.saved.history, index, then):
        differing = ["recordings"]
    if not differing and start.saved:
        limits = {(each.min_seconds, each.max_seconds) for each in (config, start.saved.config)}
        stored = training["split"] if len(limits) == 1 else None
        return Split(**checkpoint.from_stored(stored)) if stored else None
    # Another version may measure files otherwise, or convert another toolkit's corpus otherwise.
    is_converted = index.meta["ignored"] or not manifest.is_ours(Path(index.sources[0]))
    may_differ = differing == ["durations"] or (is_converted and differing != ["recordings"])
    if start.is_same_run and not (may_differ and then["reader"] != manifest.VERSION):
        change = f"its {differing[0]} differ"
        if then["rows"] not in (0, len(index)):
            change = f"it was {then['rows']:,} utterances and is now {len(index):,} utterances"
        raise UserError(
            f"the training corpus of {config.out} has changed: {change}. Put it back, or resume "
            f"with the new one: give another --out, and --resume-from {config.out}"
        )
    if start.is_same_run:
        warn("this version parses the manifest differently, so the batches will differ.")
    return None


def _refuse_changes(
    asked: dict[str, Any], saved: Config, names: Sequence[str], source: str
) -> None:
    for name in names:
        if asked.get(name, old := getattr(saved, name)) != old:
            had = f"{flag(name)} {shown(old)}"
            raise UserError(f"the model of {source} has {had}. Leave that flag out.")


def _branch(asked: dict[str, Any], source: str) -> tuple[Config, Checkpoint]:
    saved = checkpoint.load(source, (LAST, PREVIOUS, BEST))
    _refuse_changes(asked, saved.config, ARCHITECTURE + ONLY_BY_INIT, source)
    if not saved.training:
        raise UserError(
            f"{source} has no optimizer to resume with. Give {LAST} or {PREVIOUS}, or fine-tune it "
            "with --init."
        )
    if asked.get("init", saved.config.init) != saved.config.init:  # a run's own config names it
        raise UserError(
            "--init and --resume-from both say which weights to start from. Give only one: --init "
            "begins a new schedule, and --resume-from continues the old."
        )
    progress = saved.progress
    progress.forget_scores()
    saved.training["progress"] = checkpoint.to_stored(progress)
    saved.training["scaler"] = {}  # a run that diverged may have driven the scale to 0
    return resumed_config(asked, saved), saved


def _fine_tuning(asked: dict[str, Any], source: str) -> tuple[Config, Checkpoint]:
    saved = checkpoint.load(source)
    saved.training = None
    _refuse_changes(asked, saved.config, ARCHITECTURE, source)
    kept = [*ARCHITECTURE, "head", "language", "normalize", "keep_chars", "text_rules"]
    return Config(**override({name: getattr(saved.config, name) for name in kept}, asked)), saved


def _is_source(path: Path, source: str) -> bool:
    """Is it what --resume-from has named? A folder stands for its latest checkpoint."""
    named = expanded(source)
    if named.is_dir():
        named = next(filter(checkpoint.load_if_whole, [named / LAST, named / PREVIOUS]), named)
    return path.exists() and path.samefile(named)


def _from_other_run(
    asked: dict[str, Any], out: Path, latest: Path | None, unfit: list[Path]
) -> Start:
    """--resume-from resumes a checkpoint with changed settings, and --init takes its weights.

    `latest` is the checkpoint that `out` could resume from, and `unfit` those that it could not.
    """
    if source := asked.get("resume_from"):
        config, saved = _branch(asked, source)
        if latest and not _is_source(latest, source):  # it goes back, or to a kept one
            unfit = [*unfit, out / LAST, out / PREVIOUS]
        unfit = [path for path in unfit if not _is_source(path, source)]
    else:
        config, saved = _fine_tuning(asked, source := asked["init"])
    spare = valid_rows(saved.config, folder_of(source))
    return Start(config, saved, spare=spare, in_the_way=unfit)


def refuse_losing_case(index: manifest.Index) -> None:
    texts = [row.text for row in manifest.everything(index).sample(2000)]
    if example := case_is_spelling(texts):
        raise UserError(
            f"in {index.sources[0]}, case seems a part of the spelling, as in {example!r}. To keep "
            "it, give --normalize off. To put all in lower case, give --normalize on."
        )


def refuse_idle_settings(given: dict[str, Any], model: Model) -> None:
    has_attention = hasattr(model.decoder, "label_smoothing")
    for name, applies, head in (
        ("ctc_weight", model.decoder, "a second --head"),
        ("label_smoothing", has_attention, "--head attention"),
    ):
        if not applies and given.get(name, getattr(Config, name)) != getattr(Config, name):
            raise UserError(f"{flag(name)} is for {head}. Leave it out.")
