"""compare.py's table: runs grouped by their settings, and each group against the first.

Another seed alone moves a score, often by more than a change of settings does. So a difference is
judged against the spread among runs that differ only in their seed.
"""

import math
import textwrap
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from config_checks import flag
from console import UserError, escaped, printable
from extras.pictures import drawing
from harness import checkpoint
from harness.comparison import student
from harness.curves import read_lines
from harness.fingerprints import FingerprintSet, are_alike
from harness.hold_out import History
from harness.layout import LAST, METRICS, PREVIOUS
from harness.start import FIXED, shown
from heads import selection_error

# Their defaults follow from the steps in an epoch, which a seed changes a little.
_BY_SEED = "epochs", "warmup_steps", "freeze_steps", "augment_ramp", "decay_epochs"


class Run(NamedTuple):
    name: str
    seed: int
    settings: dict[str, str]  # by flag, and the corpus and the code
    given: set[str]  # the flags of its latest start
    corpus: tuple[str, str]  # its digests
    test: Any  # the validation rows and their normalisation
    history: History
    validations: list[dict[str, Any]]
    rate: str  # wer, or in some runs of earlier releases cer
    error: float  # at its best validation


class Group(NamedTuple):
    settings: dict[str, str]  # those in which groups differ
    runs: list[Run]

    @property
    def errors(self) -> np.ndarray:
        return 100 * np.array([run.error for run in self.runs])


def read(folder: Path) -> Run:
    saved = checkpoint.load(folder, [LAST, PREVIOUS]) if (folder / METRICS).is_file() else None
    if not (saved and saved.training):
        raise UserError(f"{folder} is no run's folder. Give the --out of train.py.")
    progress, corpus = saved.progress, saved.training["corpus"]
    if not progress.is_finished(saved.config):
        raise UserError(f"{folder} has not finished. Run its command again, or leave it out.")
    validations = [line for line in read_lines(folder / METRICS, "step") if "wer" in line]
    best = [
        (rate, line[rate])
        for rate in ("wer", "cer")
        for line in validations
        if selection_error(line[rate], saved.config.head, line.get("by_head", {}))
        == progress.best_error
    ]
    if not best:
        raise UserError(f"{folder / METRICS} lacks the run's best validation. Leave this run out.")
    settings = {flag(name): shown(getattr(saved.config, name)) for name in FIXED}
    del settings["--seed"]
    settings["--augment"] = "\n".join(saved.config.augment)  # as an entry may have spaces
    names = " ".join(Path(path).name for path in saved.config.train)
    settings["--train"] = f"{names} {corpus['transcripts'][:3]}{corpus['durations'][:3]}"
    settings["code"] = saved.code.get("source", "earlier")
    given = [*saved.training["given"], *["resume_from"] * bool(saved.config.resume_from)]
    return Run(
        name=escaped(folder),
        seed=saved.config.seed,
        settings=settings,
        given=set(map(flag, given)),
        corpus=(corpus["durations"], corpus["transcripts"]),
        history=saved.history,
        test=(corpus["valid"], vars(saved.tokenizer.normalize)),
        validations=validations,
        rate=best[0][0],
        error=best[0][1],
    )


def _same_validation(one: Run, other: Run) -> bool:
    """By the lengths, texts and sound. A run's history may have those of its ancestors too."""
    fewer, more = sorted((run.history.held_out_fingerprints for run in (one, other)), key=len)
    found = FingerprintSet(more).have(fewer[fewer[:, 0] > 0])
    return one.test == other.test and 4 * found.sum() >= 3 * len(found)


def _same_audio(one: Run, other: Run) -> bool:
    ours, theirs = one.history.trained_in_this_run, other.history.trained_in_this_run
    return len(ours) != len(theirs) or are_alike(ours, theirs)


def _both_by_default(one: Run, other: Run, name: str) -> bool:
    """--resume-from does not say what its parent was given, so there the values must be near."""
    given = one.given | other.given
    if name in given or name not in one.settings:
        return False
    with suppress(ValueError):
        is_near = math.isclose(float(one.settings[name]), float(other.settings[name]), rel_tol=0.2)
        return is_near or "--resume-from" not in given
    return False


def grouped(runs: list[Run]) -> list[Group]:
    """By the settings in force, in the order given."""
    for place, run in enumerate(runs):
        if not _same_validation(run, runs[0]):
            raise UserError(
                f"{run.name} and {runs[0].name} validated on other rows, or normalise text "
                "otherwise, so their scores say nothing of each other. Give both one --valid, or "
                "score both on one manifest with decode.py --against."
            )
        earlier = [each for each in runs[:place] if each.corpus == run.corpus]
        twin = next((each for each in earlier if _same_audio(each, run)), None)
        if twin or earlier:
            other_audio = f"{run.settings['--train']}, audio of {run.name}"
            run.settings["--train"] = twin.settings["--train"] if twin else other_audio
        for name, each in product(map(flag, _BY_SEED), runs[:place]):
            if _both_by_default(run, each, name):
                run.settings[name] = each.settings[name]
    differing = [name for name in runs[0].settings if len({x.settings[name] for x in runs}) > 1]
    alike: dict[tuple, list[Run]] = defaultdict(list)
    for run in runs:
        twins = alike[tuple(run.settings[name] for name in differing)]
        if same := [twin.name for twin in twins if twin.seed == run.seed]:
            raise UserError(f"{run.name} has the settings and seed of {same[0]}. Leave one out.")
        twins.append(run)
    groups = [Group({name: x[0].settings[name] for name in differing}, x) for x in alike.values()]
    for group in groups if "--augment" in differing else ():
        entries = (run.settings["--augment"].split("\n") for run in (runs[0], group.runs[0]))
        group.settings["--augment"] = _changed_entries(*entries)
    return groups


def _changed_entries(first: list[str], entries: list[str]) -> str:
    if first == entries:
        return "the first's"
    changes = [f"without {each}" for each in Counter(first) - Counter(entries)]
    changes += [f"with {each}" for each in Counter(entries) - Counter(first)]
    return " ".join(entries) if entries == ["none"] or not changes else ", ".join(changes)


def margin(first: np.ndarray, second: np.ndarray) -> float:
    """Half of the 95% interval of the difference of means, if both spread alike. 0 if unknown."""
    if np.ptp(first) == np.ptp(second) == 0:
        return 0.0
    freedom = len(first) + len(second) - 2
    variance = (len(first) * first.var() + len(second) * second.var()) / freedom
    return student(freedom) * math.sqrt(variance / len(first) + variance / len(second))


def _against(baseline: np.ndarray, errors: np.ndarray) -> str:
    change, half = errors.mean() - baseline.mean(), margin(baseline, errors)
    if not half:
        return f"{change:+.2f}: cannot tell without more seeds"
    verdict = "could be chance" if abs(change) <= half else "better" if change < 0 else "worse"
    return f"{change:+.2f} ({change - half:+.2f} to {change + half:+.2f}): {verdict}"


def table(groups: list[Group]) -> list[str]:
    first, rate = groups[0], groups[0].runs[0].rate.upper()
    rows = [["run", *first.settings, f"{rate}, %", "spread", "by seed", "against the first"]]
    for group in groups:
        errors = group.errors
        row = [group.runs[0].name, *map(printable, group.settings.values()), f"{errors.mean():.2f}"]
        row.append(f"{errors.std(ddof=1):.2f}" if len(errors) > 1 else "")
        row.append(", ".join(f"{run.seed}: {100 * run.error:.2f}" for run in group.runs))
        rows.append([*row, "" if group is first else _against(first.errors, errors)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def as_json(groups: list[Group]) -> dict[str, Any]:
    """The table, with its rates as fractions."""
    rows, first = [], groups[0].errors
    for group in groups:
        errors, half = group.errors, margin(first, group.errors)
        row: dict[str, Any] = {"settings": group.settings, "mean": errors.mean() / 100}
        row["spread"] = errors.std(ddof=1) / 100 if len(errors) > 1 else None
        row["runs"] = [{"run": x.name, "seed": x.seed, x.rate: x.error} for x in group.runs]
        if group is not groups[0]:
            change = errors.mean() - first.mean()
            row["difference"] = change / 100
            row["interval"] = [(change - half) / 100, (change + half) / 100] if half else None
            row["verdict"] = _against(first, errors).partition(": ")[2]
        rows.append(row)
    return {"rate": groups[0].runs[0].rate, "groups": rows}


def draw(groups: list[Group], path: Path) -> None:
    """Each run's validations, and its best beside the others."""
    rate = groups[0].runs[0].rate
    with drawing(path, (11, max(4.5, 0.5 * len(groups)))) as figure:
        curves, scores = figure.subplots(1, 2, width_ratios=[3, 2])
        labels = []
        for place, group in enumerate(groups):
            colour, errors = f"C{place}", group.errors
            for run in group.runs:
                points = [(line["step"], 100 * line[rate]) for line in run.validations]
                curves.plot(*zip(*points, strict=True), ".-", color=colour, alpha=0.7)
            scores.plot(errors, [place] * len(errors), "o", color=colour, alpha=0.7)
            scores.plot(errors.mean(), place, "|", color=colour, markersize=24)
            settings = " ".join(map(" ".join, group.settings.items())) or group.runs[0].name
            labels.append(textwrap.fill(printable(settings), 36, max_lines=3))
        curves.set(title=f"validation {rate.upper()}, %", xlabel="step")
        curves.set_ylim(bottom=0)
        scores.set(title="each seed's best, and their mean", xlabel=f"{rate.upper()}, %")
        scores.set_yticks(range(len(groups)), labels)
        scores.set_ylim(len(groups) - 0.5, -0.5)
