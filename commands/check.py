"""`prepare.py check`: read all the audio, and say what the corpus holds and what is wrong."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

import numpy as np

import audio
import manifest
from console import ProgressBar, UserError, nearest, printable
from harness.fingerprints import FingerprintSet, fingerprint, fingerprints_of, no_fingerprints
from manifest import Index, Row, Selection
from text import TAG, Normalizer

_RARE = 10  # occurrences
_SHOWN = 5  # of each kind
_SHOWN_LETTERS, _SHOWN_WORDS = 200, 12
_SURVEYED_ROWS = 100_000
# Letters a second. Ordinary speech has 12 to 15, or 4 to 6 in a script such as Chinese.
_FASTEST_PACE, _SLOWEST_PACE, _SLOW_SECONDS = 35, 0.5, 10
_SECONDS = [0, 1, 2, 4, 8, 12, 16, 20, 30, 60, 120, np.inf]


class _Finding(NamedTuple):
    row: Row  # with its problem, if it has one
    kind: str  # why it is unusable, or else its rate and channels
    fingerprint: np.ndarray = no_fingerprints(1)[0]


class _Remarks:
    """On utterances: how many there are of each kind, and the first few."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, list[str]] = defaultdict(list)

    def add(self, kind: str, remark: str) -> None:
        self._counts[kind] += 1
        if self._counts[kind] <= _SHOWN:
            self._firsts[kind].append(remark)

    def show(self, heading: str) -> None:
        for kind, count in self._counts.most_common():
            print(f"{heading}: {count:,} utterances have {kind}.")
            _print_some(self._firsts[kind], count)


def _print_some(lines: Iterable[str], count: int) -> None:
    for line in islice(lines, _SHOWN):
        print(printable(f"  {line}"))
    if count > _SHOWN:
        print(f"  and {count - _SHOWN:,} more like it")


def of_split(index: Index, split: str | None) -> Selection:
    rows = manifest.everything(index)
    names = sorted({name for each in index.meta["splits"].values() for name in each})
    if split is None:
        if names:
            print(printable(f"splits: {', '.join(names)}. --split NAME takes one."))
        return rows
    if split not in names:
        hint = nearest(split, names) if names else "It has no column `split`."
        raise UserError(f"{index.sources[0]} has no split {split}. {hint}")
    return rows.where(np.array([str(row.columns.get("split")) == split for row in rows]))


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


def _examine(row: Row, normalize: Normalizer) -> _Finding:
    if row.problem:
        is_missing = row.path and not os.path.exists(row.path)
        return _Finding(row, "no audio file" if is_missing else "a fault that indexing found")
    if (row := manifest.check_words(row, normalize)).problem:
        return _Finding(row, "a transcript with no words")
    try:
        samples, rate = audio.decode(row.clip)
        found = fingerprint(row, audio.convert(samples, rate))
    except audio.BadAudio as error:
        kind = "a wrong duration" if isinstance(error, audio.WrongDuration) else "unreadable audio"
        row = row._replace(problem=str(error))
        return _Finding(row, kind if os.path.exists(row.path) else "no audio file")
    channels = "mono" if samples.shape[1] == 1 else f"{samples.shape[1]} channels"
    return _Finding(row, f"{rate} Hz {channels}", found)


def _findings(rows: Selection, normalize: Normalizer) -> Iterator[_Finding]:
    remaining = iter(rows)
    with (
        ThreadPoolExecutor(4 * (os.cpu_count() or 1)) as pool,
        ProgressBar(len(rows.ids), 0, "reading", " utterances") as bar,
    ):
        while chunk := list(islice(remaining, 1024)):
            yield from pool.map(_examine, chunk, [normalize] * len(chunk))
            bar.update(len(chunk))


def _print_copies(
    kind: str, rows: Selection, fingerprints: np.ndarray, others: Index | None
) -> None:
    """The utterances whose audio is also in `others`, or with no others, came earlier."""
    originals = manifest.everything(others) if others else rows
    known = FingerprintSet(fingerprints_of(originals) if others else fingerprints)
    pairs = []
    for place, each in enumerate(fingerprints):
        found = known.matches(each)
        if len(found) and (others or found.min() < place):
            pairs.append((rows.ids[place], originals.ids[found.min()]))
    print(f"{kind}: {len(pairs):,} utterances")
    twins = ((rows.index[one], originals.index[other]) for one, other in pairs)
    lines = (row.named(f"has the audio of {twin.source}:{twin.line}") for row, twin in twins)
    _print_some(lines, len(pairs))


def _print_durations(durations: np.ndarray) -> None:
    print(f"durations: {durations.min():.2f} to {durations.max():.2f} s")
    counts, _ = np.histogram(durations, _SECONDS)
    for low, high, count in zip(_SECONDS, _SECONDS[1:], counts, strict=False):
        if low <= durations.max() and high > durations.min():
            bar = "#" * round(40 * count / counts.max())
            print(f"  {low:>3} to {high:>3} s {count:>11,} {bar}")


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


def _print_changes(rows: Selection, normalize: Normalizer) -> None:
    print(f"normalisation removes: {normalize.removed(rows.index.characters) or 'nothing'}")
    texts = [row.text for row in rows.sample(_SURVEYED_ROWS)]
    for remark, is_common in normalize.remarks(texts):
        print(printable(f"warning: {remark}" if is_common else remark))
    counts = Counter(word for text in texts for word in TAG.sub(" ", text).split())
    words = [word for word, _ in counts.most_common()] if normalize.enabled else []
    changed = (word for word in words if normalize(word) != word.lower().strip('.,;:!?"“”'))
    for kind, some in ("words", iter(words)), ("of those that change", changed):
        firsts = islice(some, _SHOWN_WORDS)
        if shown := [f"{word[:30]} > {normalize(word)[:30] or '(nothing)'}" for word in firsts]:
            print(printable(f"commonest {kind}, before and after: {' | '.join(shown)}"))


def check(rows: Selection, valid: Index | None, normalize: Normalizer) -> Selection:
    """Print the report, and return the usable utterances."""
    fingerprints, is_usable = no_fingerprints(len(rows.ids)), np.zeros(len(rows.ids), bool)
    rates: Counter[str] = Counter()
    characters: Counter[str] = Counter()
    empty, unusable, doubtful = 0, _Remarks(), _Remarks()
    for place, (row, kind, found) in enumerate(_findings(rows, normalize)):
        if row.problem:
            unusable.add(kind, f"{row.named(row.problem)}.")
            continue
        fingerprints[place], is_usable[place], text = found, True, normalize(row.text)
        rates[kind] += 1
        characters.update(text)
        empty += not text
        for doubt in _doubts(row, text):
            doubtful.add(doubt, row.named(f"({row.duration:.1f} s) has {row.text[:60]!r}"))
    unusable.show("unusable")
    usable, fingerprints = rows.where(is_usable), fingerprints[is_usable]
    if not is_usable.any():
        manifest.probe(rows.index, normalize)  # which gives examples
        raise UserError("no utterance is usable, for the reasons above.")
    print(
        f"{len(fingerprints):,} usable utterances, {usable.hours:,.2f} hours; "
        f"{(~is_usable).sum():,} unusable"
    )
    _print_durations(usable.column("duration"))
    print("rates: " + ", ".join(f"{kind} ({count:,})" for kind, count in rates.most_common()))
    _print_alphabet(characters)
    _print_changes(usable, normalize)
    print(f"empty transcripts, which are trained on as silence: {empty:,} utterances")
    doubtful.show("doubtful")
    _print_copies("duplicates", usable, fingerprints, None)
    if valid:
        _print_copies("shared with validation", usable, fingerprints, valid)
    return usable
