"""Some rows of an index, and a quick look at whether they point at their audio."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

import audio
from corpus.index import Index
from corpus.manifest import Row

_PROBED_ROWS = 100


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

    def __iter__(self) -> Iterator[Row]:
        return (self.index[row] for row in self.rows)

    def where(self, mask: np.ndarray) -> "Selection":
        return Selection(self.index, self.rows[mask])

    def thinned(self, most: int) -> "Selection":
        """Evenly spaced rows."""
        places = np.linspace(0, len(self.rows) - 1, min(most, len(self.rows))).astype(int)
        return Selection(self.index, self.rows[places])

    def sample(self, most: int) -> list[Row]:
        return list(self.thinned(most))

    def identity(self) -> dict[str, str]:
        """What the corpus is known by: never its paths or its file times."""
        chosen = hashlib.sha256(self.rows.astype("<i4").tobytes()).hexdigest()
        return {"size": str(self), **self.index.digests, "speakers or length limits": chosen}

    def content(self) -> str:
        """A digest of these rows alone, whichever manifest has them, and in whatever order."""
        records = self.index.records.take(self.rows)
        samples = np.rint(records["duration"] * audio.SAMPLE_RATE).astype(np.uint64)
        return hashlib.sha256(np.sort(samples << 32 | records["text"]).tobytes()).hexdigest()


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


def kind_of(problem: str) -> str:
    """Its last sentence: the remedy, which has none of a row's own figures or names."""
    return problem.rpartition(". ")[2][:16]


def too_many_bad(bad: list[tuple[Row, str]], seen: int) -> str:
    """The message for a corpus that is wrong as a whole, which names its commonest problem."""
    kind = Counter(kind_of(problem) for _, problem in bad).most_common(1)[0][0]
    row, problem = next(pair for pair in bad if kind_of(pair[1]) == kind)
    message = f"{len(bad)} of {seen} rows tried are unusable, such as {row.named(problem)}."
    if problem == audio.MISSING:
        message += " Paths start at the manifest's folder: set --data-root if not."
    return message


def unreadable(rows: list[Row]) -> list[tuple[Row, str]]:
    """Those whose headers show a problem, each with it."""
    with ThreadPoolExecutor(16) as pool:
        return [pair for pair in zip(rows, pool.map(_header_problem, rows), strict=True) if pair[1]]


def probe(index: Index) -> str:
    """What is wrong with the corpus as a whole, such as its --data-root, by a few headers."""
    rows = everything(index).sample(_PROBED_ROWS)
    bad = unreadable(rows)
    is_wrong = len(bad) >= min(0.5 * len(rows), 0.3 * _PROBED_ROWS)
    return too_many_bad(bad, len(rows)) if is_wrong else ""
