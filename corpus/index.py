"""The corpus as arrays: manifests are parsed once, into a cached, memory-mapped index.

There is no Python object for an utterance, so ten million rows open at once, and all ranks and
workers share one copy in the page cache. A row is a fixed-size record, and its strings lie in a
second file.
"""

import hashlib
import json
import math
import mmap
import os
import re
import string
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, compress, islice, repeat
from pathlib import Path
from typing import Any, AnyStr

import numpy as np

import audio
from console import ProgressBar, UserError, warn
from corpus import folders, manifest
from corpus.manifest import Row
from runtime import files
from text import TAG

_VERSION = 4  # raise it when any manifest would be read differently
_CHUNK_ROWS = 1024
_TRIED_ROWS = 20
_MOST_WATCHED = 100_000
_MOST_ROWS = 2**31 - 1
_SUFFIX = re.compile(rb"\.[^.\0]*(?=\0|$)")
_NO_LETTERS = (string.punctuation + string.whitespace).encode()
_RECORD = np.dtype(
    [
        ("duration", "f8"),  # seconds; 0 for a row with a problem
        ("offset", "f8"),  # NaN for a whole file
        ("byte_offset", "i8"),
        ("byte_size", "i8"),
        ("strings_start", "i8"),
        ("strings_size", "i4"),
        ("source", "i4"),
        ("line", "i4"),
        ("characters", "i4"),
        ("speaker", "u4"),  # a hash; 0 for none
        ("tar", "i4"),  # its place in `tars`; -1 for none
        ("channel", "i2"),  # -1 for all
        # Hashes, by which `overlap.py` finds a row again in another corpus.
        ("folder", "u4"),
        ("folder_name", "u4"),
        ("file_name", "u4"),
        ("text", "u4"),
    ]
)


class Index:
    """`records` has the numbers of all the rows, and `index[i]` is one row in full."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        meta = json.loads((folder / "meta.json").read_bytes())
        self.sources: list[str] = meta["sources"]
        self.notes: list[str] = meta["notes"]
        self.tars: list[str] = meta["tars"]  # in the order in which the rows first name them
        self.characters: dict[str, int] = meta["characters"]  # how often each is in the texts
        self.tags: dict[str, int] = meta["tags"]  # how many begin with [ and with <
        self.overlapped: int = meta["overlapped"]  # rows in which another speaker talks too
        self.digests: dict[str, str] = meta["digests"]  # of the durations and of the texts
        self.records = np.memmap(folder / "records", _RECORD, "r").view(np.ndarray)
        with (folder / "strings").open("rb") as file:
            self._strings = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Index, (self._folder,)  # a spawned worker maps the files, and copies nothing

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, row: int | np.integer) -> Row:
        record = self.records[row]
        duration, offset, byte_offset, byte_size, start, size, source, line, *_ = record.item()
        channel = int(record["channel"])
        strings = self._strings[start : start + size].decode(errors="surrogatepass")
        path, speaker, problem, written, text = strings.split("\0", 4)
        offset = None if math.isnan(offset) else offset
        return Row(
            self.sources[source], line, path, text, duration or None, offset, speaker,
            byte_offset, byte_size, problem, written, None if channel < 0 else channel,
        )  # fmt: skip


def _with_duration(row: Row) -> Row:
    try:
        return row._replace(duration=audio.measure(row.clip))
    except audio.BadAudio as error:
        return row._replace(problem=str(error))


def _doubting(rows: Iterator[Row], notes: list[str]) -> Iterator[Row]:
    """Where the first durations are mostly wrong, as when made from file sizes, drop them all."""
    head = list(islice(rows, _TRIED_ROWS))
    whole = {
        (row.path, row.text)
        for row in head
        if row.offset is None and row.channel is None and not (row.byte_size or row.problem)
    }
    if len(whole) > 2 * len({path for path, _ in whole}):
        notes.append(
            f"{head[0].source} gives one whole file several transcripts. If its rows are "
            "stretches, name the columns of their times `start` and `end`, and give seconds."
        )
    stated = [row for row in head if row.duration and row.offset is None and not row.problem]
    wrong = []
    for row in stated:
        try:
            audio.check_header(row.clip)
        except audio.BadAudio as error:
            wrong += [row.named(str(error))] * isinstance(error, audio.WrongDuration)
    if 2 * len(wrong) <= len(stated):
        return chain(head, rows)
    notes.append(
        f"{wrong[0]}. Most rows there are like it, so their durations are measured instead."
    )
    return (row._replace(duration=None) if row.offset is None else row for row in chain(head, rows))


def _measured(rows: Iterator[Row]) -> Iterator[list[Row]]:
    """Chunks of rows, with the missing durations read from the audio's headers."""
    bar = ProgressBar(None, name="indexing", unit=" rows")
    with bar, ThreadPoolExecutor(16) as pool:  # threads, as the time goes in waiting for the disk
        while chunk := list(islice(rows, _CHUNK_ROWS)):
            unknown = {i: row for i, row in enumerate(chunk) if not (row.duration or row.problem)}
            for i, row in zip(unknown, pool.map(_with_duration, unknown.values()), strict=True):
                chunk[i] = row
            bar.update(len(chunk))
            yield chunk


def _count_characters(text: str) -> Counter[str]:
    text = unicodedata.normalize("NFC", text)
    encoding, kind = ("ascii", "u1") if text.isascii() else ("utf-32-le", "<u4")
    counts = np.bincount(np.frombuffer(text.encode(encoding), kind))
    return Counter({chr(code): int(counts[code]) for code in np.flatnonzero(counts)})


def _numbered(names: Sequence[AnyStr], numbers: dict[AnyStr, int]) -> list[int]:
    """Each name's number, by the order in which names first appear."""
    for name in dict.fromkeys(names):
        numbers.setdefault(name, len(numbers))
    return list(map(numbers.__getitem__, names))


def _hashes(names: Sequence[str]) -> list[int]:
    """Of names that are mostly the same few."""
    known = {name: zlib.crc32(name.encode(errors="replace")) for name in set(names)}
    return list(map(known.__getitem__, names))


def _add_hashes(part: np.ndarray, column: Any) -> None:
    paths = "\0".join(column.path).replace("\\", "/").encode(errors="replace").split(b"\0")
    folders, _, names = zip(*map(bytes.rpartition, paths, repeat(b"/")), strict=True)
    numbers: dict[bytes, int] = {}
    places = np.array(_numbered(folders, numbers))
    part["folder"] = np.array(list(map(zlib.crc32, numbers)))[places]
    last_parts = (folder.rpartition(b"/")[2] for folder in numbers)
    part["folder_name"] = np.array(list(map(zlib.crc32, last_parts)))[places]
    # Converting a file changes its suffix, and tidying a text its case and punctuation.
    stems = _SUFFIX.sub(b"", b"\0".join(names)).split(b"\0")
    part["file_name"] = list(map(zlib.crc32, stems))
    texts = b"\xff".join(map(str.encode, map(str.lower, column.text)))  # a byte that UTF-8 lacks
    part["text"] = list(map(zlib.crc32, texts.translate(None, _NO_LETTERS).split(b"\xff")))
    part["speaker"] = _hashes(column.speaker)


def _build(paths: list[Path], root: str | None, tiers: Sequence[str], folder: Path) -> None:
    notes: list[str] = []
    sources: dict[str, int] = {}
    tars: dict[str, int] = {}
    broken: set[str] = set()
    characters: Counter[str] = Counter()
    tags: Counter[str] = Counter()
    overlapped = 0
    digests = {"durations": hashlib.sha256(), "transcripts": hashlib.sha256()}
    rows = chain.from_iterable(_doubting(folders.read(path, root, tiers), notes) for path in paths)
    with (
        files.replacing(folder / "records") as records,
        files.replacing(folder / "strings") as strings,
    ):
        for chunk in _measured(rows):
            # A column at a time, as a loop over ten million rows would take minutes.
            column: Any = Row._make(zip(*chunk, strict=True))
            joined = map(
                "\0".join,
                zip(
                    column.path,
                    column.speaker,
                    column.problem,
                    column.written,
                    column.text,
                    strict=True,
                ),
            )
            packed = [each.encode("utf-8", "surrogatepass") for each in joined]
            part = np.zeros(len(chunk), _RECORD)
            for name in "duration", "offset", "byte_offset", "byte_size", "line":
                part[name] = getattr(column, name)  # None becomes NaN
            part["duration"][list(map(bool, column.problem))] = 0
            part["strings_size"] = sizes = np.fromiter(map(len, packed), np.int64)
            part["strings_start"] = strings.tell() + np.cumsum(sizes) - sizes
            part["characters"] = list(map(len, column.text))
            part["source"] = _numbered(column.source, sources)
            part["channel"] = np.nan_to_num(np.array(column.channel, float), nan=-1)
            part["tar"] = -1
            part["tar"][part["byte_size"] > 0] = _numbered(
                [*compress(column.path, column.byte_size)], tars
            )
            _add_hashes(part, column)
            records.write(part.tobytes())
            strings.write(b"".join(packed))
            text = "\n".join(column.text) + "\n"
            tags.update(tag[0] for tag in TAG.findall(text))
            overlapped += column.written.count(manifest.OVERLAPPED)
            characters += _count_characters(text)
            digests["durations"].update(np.rint(part["duration"] * audio.SAMPLE_RATE).tobytes())
            digests["transcripts"].update(text.encode())
            broken.update(
                compress(column.path, column.problem) if len(broken) < _MOST_WATCHED else ()
            )
            if records.tell() > _MOST_ROWS * _RECORD.itemsize:
                raise UserError(
                    f"{chunk[0].source} takes the corpus past {_MOST_ROWS:,} rows. Use fewer."
                )
    # A changed tar, a mended file or a folder of audio that was unpacked late rebuilds the index.
    late = {
        os.path.join(os.path.dirname(path), name)
        for path in broken
        for name in manifest.AUDIO_FOLDERS
    }
    watched = [*tars, *broken, *late]
    meta = {
        "sources": list(sources), "tars": list(tars), "notes": notes, "characters": characters,
        "digests": {name: digest.hexdigest() for name, digest in digests.items()},
        "tags": tags, "overlapped": overlapped, "watched": watched, "stamp": files.stamp(watched),
    }  # fmt: skip
    with files.replacing(folder / "meta.json") as file:  # written last: it marks the index as whole
        file.write(json.dumps(meta).encode())


def _is_current(folder: Path) -> bool:
    meta = json.loads((folder / "meta.json").read_bytes())
    return meta["stamp"] == files.stamp(meta["watched"])


def open_index(
    manifests: Sequence[str | Path], data_root: str | None = None, tiers: Sequence[str] = ()
) -> Index:
    """The rows of all these manifests in order. One process builds; others wait, then share."""
    paths = [Path(os.path.abspath(files.expanded(path))) for path in manifests]
    root = data_root and os.path.abspath(files.expanded(data_root))
    stamp = files.stamp(chain.from_iterable(map(folders.sources, paths)))
    name = [_VERSION, list(map(str, paths)), root, list(tiers)]
    index = Index(files.cached(name, stamp, partial(_build, paths, root, tiers), _is_current))
    for note in index.notes:
        warn(note)
    return index
