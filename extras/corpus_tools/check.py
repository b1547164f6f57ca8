"""`prepare.py check`: read every row, and say what the corpus holds and what is wrong with it."""

import hashlib
import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

import audio
from console import ProgressBar, UserError
from corpus import manifest, selection
from corpus.index import Index
from corpus.manifest import Row
from text import Normalizer

_RARE = 10  # occurrences
_SECONDS = [0, 1, 2, 4, 8, 12, 16, 20, 30, 60, 120, np.inf]


class _Finding(NamedTuple):
    row: Row
    problem: str
    kind: str = ""  # its rate and channels
    sound: int = 0  # a hash of the samples, so that a copy under another name is found too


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
    for number in copies:
        original = originals[matches[number]]
        print("  " + index[number].named(f"has the audio of {original.source}:{original.line}"))


def _print_alphabet(characters: Counter[str], index: Index) -> None:
    del characters[" "]
    print(
        f"alphabet: {len(characters):,} characters after normalisation: "
        f"{' '.join(sorted(characters))}"
    )
    for char in sorted(char for char in characters if characters[char] < _RARE):
        print(
            f"  rare: {char} (U+{ord(char):04X} {unicodedata.name(char, '')}), {characters[char]} "
            "in all"
        )
    print(f"normalisation removes: {Normalizer().removed(index.characters) or 'nothing'}")


def check(index: Index, valid: Index | None, output: Path | None) -> None:
    sounds = np.zeros(len(index), np.uint64)  # 0 for an unusable row
    kinds: Counter[str] = Counter()
    characters: Counter[str] = Counter()
    bad: list[tuple[Row, str]] = []
    empty, normalize = 0, Normalizer()
    for number, (row, problem, kind, sound) in enumerate(_findings(index)):
        if problem:
            print(f"unusable: {row.named(problem)}.")
            bad += [(row, problem)] * (len(bad) < 1000)
            continue
        sounds[number], text = sound, normalize(row.text)
        kinds[kind] += 1
        characters.update(text)
        empty += not text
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
    _print_alphabet(characters, index)
    print(
        f"empty transcripts: {empty:,} rows"
        + ", which are trained on as having no speech" * bool(empty)
    )
    _print_copies("duplicates", index, sounds, index, sounds)
    if valid:
        theirs = np.fromiter((finding.sound for finding in _findings(valid)), np.uint64)
        _print_copies("shared with validation", index, sounds, valid, theirs)
    if output:
        manifest.write(output, (index[number].fields() for number in np.flatnonzero(sounds)))
