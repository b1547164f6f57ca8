"""Which rows a run trains and validates on."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import audio
from config import Config
from console import UserError, say, warn
from corpus.index import Index, open_index
from corpus.manifest import Row
from runtime.hashing import row_keys

_PROBED_ROWS = 100
_HELD_OUT_SHARE, _MOST_HELD_OUT_SECONDS = 0.1, 2 * 3600
_ENOUGH_SPEAKERS = 10


@dataclass
class Selection:
    index: Index
    rows: np.ndarray

    def __str__(self) -> str:
        return f"{len(self.rows):,} rows, {self.hours:,.2f} h"

    @property
    def hours(self) -> float:
        return float(self.index.records["duration"][self.rows].sum()) / 3600

    @property
    def usual_seconds(self) -> float:
        """Nine in ten of the rows are shorter."""
        rows = self.rows[:: 1 + len(self.rows) // 10_000]
        return float(np.quantile(self.index.records["duration"][rows], 0.9))

    @property
    def longest(self) -> Row:
        return self.index[self.rows[self.index.records["duration"][self.rows].argmax()]]

    @property
    def longest_seconds(self) -> float:
        return float(self.index.records["duration"][self.rows].max())

    def sample(self, most: int) -> list[Row]:
        """Evenly spaced rows."""
        places = np.linspace(0, len(self.rows) - 1, min(most, len(self.rows))).astype(int)
        return [self.index[row] for row in self.rows[places]]

    def identity(self) -> dict[str, str]:
        """What the corpus is known by: never its paths or its file times."""
        chosen = hashlib.sha256(self.rows.astype("<i4").tobytes()).hexdigest()
        return {"size": str(self), **self.index.digests, "speakers or length limits": chosen}


def everything(index: Index) -> Selection:
    return Selection(index, np.arange(len(index), dtype=np.int32))


def _header_problem(row: Row) -> str:
    if row.problem:
        return row.problem
    try:
        audio.check_header(row.clip)
    except audio.BadAudio as error:
        return str(error)
    return ""


def too_many_bad(bad: list[tuple[Row, str]], seen: int) -> str:
    """The message for a corpus that is wrong as a whole, which names its commonest problem."""
    kind = Counter(problem[:16] for _, problem in bad).most_common(1)[0][0]
    row, problem = next(pair for pair in bad if pair[1].startswith(kind))
    message = f"{len(bad)} of {seen} rows tried are unusable, such as {row.named(problem)}."
    if problem == "is missing":
        message += " Paths start at the manifest's folder: set --data-root if not."
    return message


def probe(index: Index) -> str:
    """What is wrong with the corpus as a whole, such as its --data-root, by a few headers."""
    rows = everything(index).sample(_PROBED_ROWS)
    with ThreadPoolExecutor(16) as pool:
        bad = [pair for pair in zip(rows, pool.map(_header_problem, rows), strict=True) if pair[1]]
    is_wrong = len(bad) >= min(0.5 * len(rows), 0.3 * _PROBED_ROWS)
    return too_many_bad(bad, len(rows)) if is_wrong else ""


def _held_out(usable: Selection) -> tuple[np.ndarray, str]:
    """A mask of validation rows, the same for every seed: whole speakers, if there are enough."""
    records, rows = usable.index.records, usable.rows
    share = min(_HELD_OUT_SHARE, _MOST_HELD_OUT_SECONDS / 3600 / usable.hours)
    sample = records[rows[:: 1 + len(rows) // 100_000]]
    speakers, owners = np.unique(sample["speaker"], return_inverse=True)
    shares = np.bincount(owners, sample["duration"]) / sample["duration"].sum()
    order = np.argsort(row_keys(0, 0, speakers))
    order = order[(speakers[order] != 0) & (shares[order] < 1.5 * share)]
    taken = order[shares[order].cumsum() - shares[order] / 2 < share]
    if len(speakers) >= _ENOUGH_SPEAKERS and shares[taken].sum() > share / 2:
        return np.isin(records["speaker"][rows], speakers[taken]), f"{len(taken)} whole speakers"
    # One row from each of so many equal stretches.
    starts = np.linspace(0, len(rows), max(1, round(share * len(rows))) + 1).astype(np.uint64)
    held = np.zeros(len(rows), bool)
    held[starts[:-1] + row_keys(0, 0, starts[:-1]) % np.diff(starts)] = True
    return held, "too few speakers are named to keep them apart, so expect a higher WER on new ones"


@dataclass
class Corpus:
    train: Selection
    valid: Selection
    left_out: dict[str, Selection]  # by reason
    held_out: str = ""  # how, where the run chose its own validation rows

    def summarise(self) -> None:
        say(f"train    {self.train}")
        for reason, rows in self.left_out.items():
            say(f"dropped  {rows}: {reason}, such as {rows.index[rows.rows[0]].named('')}".rstrip())
        say(
            f"valid    {self.valid}"
            + f", held out of --train ({self.held_out})" * bool(self.held_out)
        )


def select(
    config: Config, train: Sequence[str | Path], valid: Sequence[str | Path], check: bool
) -> Corpus:
    """Split the rows. With `check`, first make sure that they point at their audio."""
    index = open_index(train, config.data_root)
    valid_index = open_index(valid, config.data_root) if valid else None
    for each in filter(None, [index, valid_index] if check else []):
        if problem := probe(each):
            raise UserError(problem)
    durations = index.records["duration"]
    too_long = f"over --max-seconds {config.max_seconds:g}"
    reasons = {
        "unusable": durations == 0,
        f"under --min-seconds {config.min_seconds:g}": (durations > 0)
        & (durations < config.min_seconds),
        too_long: durations > config.max_seconds,
    }

    def chosen(mask: np.ndarray) -> Selection:
        return Selection(index, np.flatnonzero(mask).astype(np.int32))

    left_out = {reason: chosen(mask) for reason, mask in reasons.items() if mask.any()}
    usable = chosen(~np.any(list(reasons.values()), axis=0))
    advice = ""
    if too_long in left_out and left_out[too_long].hours > usable.hours:
        advice = (
            f"Most of the audio is {too_long}. Cut it up with a row for each sentence: `offset` "
            "and `duration`, or a table of file, start, end and text. The files can stay as they "
            "are."
        )
    if len(usable.rows) < (1 if valid else 2):
        dropped = "".join(f"; {len(rows.rows):,} are {reason}" for reason, rows in left_out.items())
        advice = advice or "Give more rows or a --valid, or change the limits."
        raise UserError(
            f"{index[0].source} leaves {len(usable.rows)} rows to train on{dropped}. {advice}"
        )
    if advice:
        warn(advice)
    if valid_index:
        return Corpus(usable, everything(valid_index), left_out)
    held, how = _held_out(usable)
    return Corpus(
        Selection(index, usable.rows[~held]), Selection(index, usable.rows[held]), left_out, how
    )
