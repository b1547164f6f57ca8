"""`prepare.py check`: read every row, and say what the corpus holds and what is wrong with it."""

import hashlib
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

import audio
from console import ProgressBar, UserError, printable
from corpus import manifest, selection
from corpus.index import Index
from corpus.manifest import Row
from corpus.spelling import Survey
from runtime import files
from text import TAG, Normalizer

_RARE = 10  # occurrences
_SHOWN = 5  # of each kind
_SHOWN_LETTERS = 200
_SURVEYED_ROWS = 100_000
# Letters a second. Ordinary speech has 12 to 15, or 4 to 6 in a script such as Chinese.
_FASTEST_PACE, _SLOWEST_PACE, _SLOW_SECONDS = 35, 0.5, 10
_SECONDS = [0, 1, 2, 4, 8, 12, 16, 20, 30, 60, 120, np.inf]


class _Finding(NamedTuple):
    row: Row
    problem: str
    kind: str = ""  # its rate and channels
    sound: int = 0  # a hash of the samples, so that a copy under another name is found too


class _Kinds:
    """Remarks on rows: how many there are of each kind, and the first few."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, list[str]] = defaultdict(list)

    def add(self, kind: str, remark: str) -> None:
        self._counts[kind] += 1
        if self._counts[kind] <= _SHOWN:
            self._firsts[kind].append(remark)

    def items(self) -> Iterator[tuple[str, int, list[str]]]:
        return ((kind, count, self._firsts[kind]) for kind, count in self._counts.most_common())


def _print_some(lines: Iterable[str], count: int) -> None:
    for line in islice(lines, _SHOWN):
        print(printable(line))
    if count > _SHOWN:
        print(f"  and {count - _SHOWN:,} more like it")


def _doubts(row: Row, text: str) -> Iterator[str]:
    """Why the transcript may not be what was said. `text` is its normalised form."""
    letters, seconds = sum(map(str.isalnum, text)), row.duration or 0
    if letters > _FASTEST_PACE * seconds:
        yield "an impossible pace, with too much text for the audio. Check the pairing and times"
    elif seconds > _SLOW_SECONDS and row.text.strip() and letters < _SLOWEST_PACE * seconds:
        yield "a very slow pace, with little text for much audio. See that none is missing"
    if TAG.search(row.text):
        yield "tags in brackets. Normalisation leaves them out, so see that nobody says them"
    if any(map(str.isdecimal, text)):
        yield "digits, which a model must learn to spell by heart. Write the words that were said"


def _examine(row: Row) -> _Finding:
    if row.problem:
        return _Finding(row, row.problem)
    try:
        samples, rate = audio.decode(row.clip)
    except audio.BadAudio as error:
        return _Finding(row, str(error))
    sound = int.from_bytes(hashlib.sha256(samples.data).digest()[:8]) or 1
    channels = "mono" if samples.shape[1] == 1 else f"{samples.shape[1]} channels"
    return _Finding(row, "", f"{rate} Hz {channels}", sound)


def _findings(index: Index) -> Iterator[_Finding]:
    with (
        ThreadPoolExecutor(4 * (os.cpu_count() or 1)) as pool,
        ProgressBar(len(index), 0, "reading", " rows") as bar,
    ):
        for start in range(0, len(index), 1024):
            rows = [index[number] for number in range(start, min(start + 1024, len(index)))]
            yield from pool.map(_examine, rows)
            bar.update(len(rows))


def _print_copies(
    kind: str, index: Index, sounds: np.ndarray, originals: Index, theirs: np.ndarray
) -> None:
    """The rows of `index` whose audio is that of a row of `originals`, itself aside."""
    known, firsts = np.unique(theirs, return_index=True)
    matches = firsts[np.searchsorted(known, sounds).clip(max=len(known) - 1)]
    is_itself = matches == np.arange(len(sounds)) if index is originals else np.False_
    copies = np.flatnonzero((theirs[matches] == sounds) & (sounds != 0) & ~is_itself)
    print(f"{kind}: {len(copies):,} rows" + ", which are kept" * bool(len(copies)))
    pairs = ((index[number], originals[matches[number]]) for number in copies)
    lines = ("  " + row.named(f"has the audio of {twin.source}:{twin.line}") for row, twin in pairs)
    _print_some(lines, len(copies))


def _print_alphabet(characters: Counter[str]) -> None:
    del characters[" "]
    shown = " ".join(sorted(char for char, _ in characters.most_common(_SHOWN_LETTERS)))
    more = " ..." if len(characters) > _SHOWN_LETTERS else ""
    print(printable(f"alphabet: {len(characters):,} characters after normalisation: {shown}{more}"))
    rare = sorted((count, char) for char, count in characters.items() if count < _RARE)
    for count, char in rare[: 4 * _SHOWN]:
        name = unicodedata.name(char, "")
        print(printable(f"  rare: {char} (U+{ord(char):04X} {name}), {count} in all"))
    if len(rare) > 4 * _SHOWN:
        print(f"  and {len(rare) - 4 * _SHOWN:,} more that are seen under {_RARE} times")


def _print_changes(index: Index, normalize: Normalizer) -> None:
    print(f"normalisation removes: {normalize.removed(index.characters) or 'nothing'}")
    rows = selection.everything(index).thinned(_SURVEYED_ROWS)
    survey = Survey((row.text for row in rows), normalize)
    for remark, is_common in survey.remarks():
        print(printable(f"warning: {remark}" if is_common else remark))
    for line in survey.commonest(12):
        print(printable(line))


def check(index: Index, valid: Index | None, output: Path | None, normalize: Normalizer) -> None:
    sounds = np.zeros(len(index), np.uint64)  # 0 for an unusable row
    kinds: Counter[str] = Counter()
    characters: Counter[str] = Counter()
    bad: list[tuple[Row, str]] = []
    empty, unusable, doubtful = 0, _Kinds(), _Kinds()
    for number, (row, problem, kind, sound) in enumerate(_findings(index)):
        if problem:
            unusable.add(selection.kind_of(problem), f"unusable: {row.named(problem)}.")
            bad += [(row, problem)] * (len(bad) < 1000)
            continue
        sounds[number], text = sound, normalize(row.text)
        kinds[kind] += 1
        characters.update(text)
        empty += not text
        for doubt in _doubts(row, text):
            doubtful.add(doubt, "  " + row.named(f"({row.duration:.1f} s) has {row.text[:60]!r}"))
    for _, count, lines in unusable.items():
        _print_some(lines, count)
    durations = index.records["duration"][sounds != 0]
    if not len(durations):
        raise UserError(selection.too_many_bad(bad, len(bad)))
    print(
        f"{len(durations):,} usable rows, {durations.sum() / 3600:,.2f} hours; "
        f"{len(index) - len(durations):,} unusable"
    )
    print(f"durations: {durations.min():.2f} to {durations.max():.2f} s")
    counts, _ = np.histogram(durations, _SECONDS)
    for low, high, count in zip(_SECONDS, _SECONDS[1:], counts, strict=False):
        if low <= durations.max() and high > durations.min():
            print(
                f"  {low:>3} to {high:>3} s {count:>11,} {'#' * round(40 * count / counts.max())}"
            )
    print("rates: " + ", ".join(f"{kind} ({count:,})" for kind, count in kinds.most_common()))
    _print_alphabet(characters)
    _print_changes(index, normalize)
    if index.overlapped:
        print(f"overlap: in {index.overlapped:,} rows another speaker talks too. They are kept.")
    print(
        f"empty transcripts: {empty:,} rows"
        + ", which are trained on as having no speech" * bool(empty)
    )
    for doubt, count, lines in doubtful.items():
        print(f"doubtful: {count:,} rows have {doubt}.")
        _print_some(lines, count)
    _print_copies("duplicates", index, sounds, index, sounds)
    if valid:
        theirs = np.fromiter((finding.sound for finding in _findings(valid)), np.uint64)
        _print_copies("shared with validation", index, sounds, valid, theirs)
    if output:
        written = (manifest.line(index[number].fields()) for number in np.flatnonzero(sounds))
        with files.replacing(output) as file:
            file.write(next(written)[:-1] + b"\t\n")  # the sign of `outputs.CHECKED_ROWS`
            file.writelines(written)
