"""Which rows of one corpus are also in another, though it was moved, renamed, shuffled or packed.

Rows that name the same stretch of the same file are the same. For the rest, the index's hashes
point to a few candidates of the same duration, and listening decides. All but that last step is
done on arrays, as it must be quick for ten million rows.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

import audio
from corpus.manifest import Row
from corpus.selection import Selection
from runtime.hashing import mix
from text import Normalizer

_CHUNK_ROWS = 1 << 15
_SIEVE_SIZE = 1 << 20
_SLACK_CENTISECONDS = 3  # durations get rounded
_MOST_CANDIDATES = 8  # a clue that fits more clips than this, such as the text "yes", is none
_LEAST_CORRELATION = 0.8  # of two waveforms, which a lossy codec keeps
# What a copy of a row may still have in common with it, beside its duration.
_CLUES = [("file_name",), ("text",), ("folder_name", "file_name"), ("speaker", "file_name", "text")]


def _keys(hashes: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Numbers that sort by 40 bits of a hash, and then by a time of up to 46 hours."""
    centiseconds = np.rint(100 * seconds).clip(0, 2**24 - 1).astype(np.uint64)
    return hashes >> 24 << 24 | centiseconds


def _moments(records: np.ndarray, *shares: float) -> list[np.ndarray]:
    """Keys for the file, and for the time in it that is each share of the way through the row."""
    paths = records["folder"].astype(np.uint64) << 32 | records["file_name"]
    files = mix(mix(paths, records["byte_offset"]), records["channel"].clip(0))
    starts = np.fmax(records["offset"], 0)
    return [_keys(files, starts + share * records["duration"]) for share in shares]


def _sieved(ours: Selection, theirs: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """In chunks, the places and records of our rows that may have a name or a text of theirs."""
    names, texts = np.zeros((2, _SIEVE_SIZE), bool)
    names[theirs["file_name"] % _SIEVE_SIZE] = texts[theirs["text"] % _SIEVE_SIZE] = True
    records = ours.index.records
    for start in range(0, len(ours.rows), _CHUNK_ROWS):
        rows = ours.rows[start : start + _CHUNK_ROWS]
        has_name = names[records["file_name"][rows] % _SIEVE_SIZE]
        hits = np.flatnonzero(has_name | texts[records["text"][rows] % _SIEVE_SIZE])
        yield start + hits, records.take(rows[hits])


class _Stretches:
    """Where some rows lie in their files."""

    def __init__(self, records: np.ndarray) -> None:
        starts, middles, ends = _moments(records, 0, 0.5, 1)
        self._starts, self._middles, self._ends = map(np.sort, (starts, middles, ends))

    def meet(self, records: np.ndarray) -> np.ndarray:
        """Is each row's middle in one of the stretches, or the middle of one of them in it?"""
        starts, middles, ends = _moments(records, 0, 0.5, 1)
        met = self._starts.searchsorted(middles) > self._ends.searchsorted(middles, "right")
        starts, ends = starts[~met], ends[~met]
        met[~met] = self._middles.searchsorted(ends) > self._middles.searchsorted(starts, "right")
        return met


def _clue_keys(records: np.ndarray, clue: tuple[str, ...]) -> np.ndarray:
    hashes = np.zeros(len(records), np.uint64)
    for name in clue:
        hashes = mix(hashes, records[name])
    if "file_name" in clue:  # many rows may be in one file
        start_centiseconds = np.rint(100 * np.fmax(records["offset"], 0))
        hashes = mix(mix(hashes, records["byte_offset"]), start_centiseconds)
    return _keys(hashes, records["duration"])


def _candidates(ours: Selection, theirs: np.ndarray) -> dict[int, set[int]]:
    """For the place of each of their records, the places of our rows that may be copies of it."""
    found: dict[int, set[int]] = defaultdict(set)
    chunks = np.array_split(ours.rows, 1 + len(ours.rows) // _CHUNK_ROWS)
    for clue in _CLUES:
        keys = np.concatenate([_clue_keys(ours.index.records.take(rows), clue) for rows in chunks])
        order, wanted = keys.argsort(), _clue_keys(theirs, clue)
        firsts = keys.searchsorted(wanted - _SLACK_CENTISECONDS, "left", order)
        lasts = keys.searchsorted(wanted + _SLACK_CENTISECONDS, "right", order)
        for place in np.flatnonzero((firsts < lasts) & (lasts - firsts <= _MOST_CANDIDATES)):
            found[int(place)].update(order[firsts[place] : lasts[place]].tolist())
    return found


def _wave(row: Row) -> Tensor | None:
    try:
        return audio.read(row.clip)
    except audio.BadAudio:
        return None


def _sound_alike(one: Tensor, other: Tensor | None) -> bool:
    if other is None:
        return False
    length = min(len(one), len(other))
    return bool(torch.cosine_similarity(one[:length], other[:length], dim=0) > _LEAST_CORRELATION)


def _likeness(row: Row, other: Row) -> tuple[bool, int, bool, bool]:
    """For audio that is no longer where it was. Greater is more alike, and a first True is sure."""
    stems = (os.path.splitext(path)[0].replace("\\", "/") for path in (row.path, other.path))
    same_parts = len(os.path.commonprefix([stem.split("/")[::-1] for stem in stems]))
    same_text = Normalizer()(row.text) == Normalizer()(other.text)
    return same_parts > 0 and same_text, same_parts, row.speaker == other.speaker, same_text


def _copies(row: Row, candidates: dict[int, Row]) -> tuple[list[int], bool]:
    """Those of the candidates that are this row, and whether that is sure."""
    if (wave := _wave(row)) is not None:
        return [key for key, each in candidates.items() if _sound_alike(wave, _wave(each))], True
    likeness = {key: _likeness(row, each) for key, each in candidates.items()}
    best = max(likeness.values())
    return [key for key in candidates if likeness[key] == best], best[0]


def _elsewhere(clips: Selection, theirs: Selection) -> list[int]:
    """The places of those clips that are copies of their rows."""
    candidates = _candidates(clips, theirs.index.records.take(theirs.rows))

    def copies(place: int) -> tuple[list[int], bool]:
        rows = {each: clips.index[clips.rows[each]] for each in candidates[place]}
        return _copies(theirs.index[theirs.rows[place]], rows)

    with ThreadPoolExecutor(16) as pool:
        found = [(places, sure) for places, sure in pool.map(copies, candidates) if places]
    # Unrelated corpora have a few such guesses by chance, and a renamed one has them for most rows.
    trusts_guesses = 2 * len(found) > len(theirs.rows)
    return [place for places, sure in found if sure or trusts_guesses for place in places]


def shared(ours: Selection, theirs: Selection) -> np.ndarray:
    """For each of our rows, whether its audio is that of one of theirs."""
    is_shared = np.zeros(len(ours.rows), bool)
    if not (len(ours.rows) and len(theirs.rows)):
        return is_shared
    records = theirs.index.records.take(theirs.rows)
    stretches, doubtful, doubtful_keys = _Stretches(records), [], []
    for places, ours_there in _sieved(ours, records):
        is_shared[places] = met = stretches.meet(ours_there)
        doubtful.append(places[~met].astype(np.int32))
        doubtful_keys.append(_moments(ours_there[~met], 0.5)[0])

    # A corpus may list one clip many times, and it need be heard only once.
    places = np.concatenate(doubtful)
    _, firsts, clip_of = np.unique(np.concatenate(doubtful_keys), True, True)
    is_copy = np.zeros(len(firsts), bool)
    is_copy[_elsewhere(Selection(ours.index, ours.rows[places[firsts]]), theirs)] = True
    is_shared[places] = is_copy[clip_of]
    return is_shared
