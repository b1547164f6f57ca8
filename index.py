"""The corpus as arrays: manifests are parsed once, into a cached, memory-mapped index.

There is no Python object for an utterance, so ten million rows open at once, and all ranks and
workers share one copy in the page cache. A row is a fixed-size record, and its strings lie in a
second file. The cache is `PLAINASR_CACHE` or `~/.cache/plainasr`, and is always safe to delete.
"""

import hashlib
import json
import math
import mmap
import os
import shutil
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

import audio
import files
import folders
from console import ProgressBar, UserError
from manifest import Row

_VERSION = 1  # raise it when any manifest would be read differently
_CHUNK_ROWS = 8192
_MOST_WATCHED = 100_000
_MOST_ROWS = 2**31 - 1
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
    ]
)


class Index:
    """`records` has the numbers of all the rows, and `index[i]` is one row in full."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        meta = json.loads((folder / "meta.json").read_bytes())
        self._sources: list[str] = meta["sources"]
        self.tars: list[str] = meta["tars"]  # in the order in which the rows first name them
        self.characters: dict[str, int] = meta["characters"]  # how often each is in the texts
        self.digests: dict[str, str] = meta["digests"]  # of the durations and of the texts
        self.records = np.memmap(folder / "records", _RECORD, "r").view(np.ndarray)
        with (folder / "strings").open("rb") as file:
            self._strings = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Index, (self._folder,)  # a spawned worker maps the files, and copies nothing

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, row: int | np.integer) -> Row:
        duration, offset, byte_offset, byte_size, start, size, source, line, *_ = self.records[
            row
        ].item()
        strings = self._strings[start : start + size].decode(errors="surrogatepass")
        path, speaker, problem, text = strings.split("\0", 3)
        offset = None if math.isnan(offset) else offset
        return Row(
            self._sources[source], line, path, text, duration or None, offset, speaker,
            byte_offset, byte_size, problem,
        )  # fmt: skip


def _with_duration(row: Row) -> Row:
    try:
        return row._replace(duration=audio.measure(row.clip))
    except audio.BadAudio as error:
        return row._replace(problem=str(error))


def _measured(rows: Iterator[Row], watched: set[str]) -> Iterator[list[Row]]:
    """Chunks of rows, with the missing durations read from the audio's headers."""
    bar = ProgressBar(None, name="indexing", unit=" rows")
    with bar, ThreadPoolExecutor(16) as pool:  # threads, as the time goes in waiting for the disk
        while chunk := list(islice(rows, _CHUNK_ROWS)):
            unknown = [i for i, row in enumerate(chunk) if not (row.duration or row.problem)]
            for i, row in zip(
                unknown, pool.map(_with_duration, [chunk[i] for i in unknown]), strict=True
            ):
                chunk[i] = row
                bar.update()
            bar.update(len(chunk) - len(unknown))
            # A changed tar, or a file that has been mended, must rebuild the index.
            watched.update(row.path for row in chunk if row.byte_size)
            if len(watched) < _MOST_WATCHED:
                watched.update(row.path for row in chunk if row.problem)
            yield chunk


def _count_characters(text: str) -> Counter[str]:
    codes = np.frombuffer(unicodedata.normalize("NFC", text).encode("utf-32-le"), np.uint32)
    counts = np.bincount(codes)
    return Counter({chr(code): int(counts[code]) for code in np.flatnonzero(counts)})


def _build(rows: Iterator[Row], folder: Path) -> None:
    sources: dict[str, int] = {}
    tars: dict[str, int] = {}
    characters: Counter[str] = Counter()
    durations, transcripts = hashlib.sha256(), hashlib.sha256()
    watched: set[str] = set()
    with (folder / "records").open("wb") as records, (folder / "strings").open("wb") as strings:
        for chunk in _measured(rows, watched):
            packed = [
                f"{row.path}\0{row.speaker}\0{row.problem}\0{row.text}".encode(
                    errors="surrogatepass"
                )
                for row in chunk
            ]
            texts = [row.text for row in chunk]
            part = np.zeros(len(chunk), _RECORD)
            part["duration"] = [0 if row.problem else row.duration for row in chunk]
            part["offset"] = [math.nan if row.offset is None else row.offset for row in chunk]
            part["byte_offset"] = [row.byte_offset for row in chunk]
            part["byte_size"] = [row.byte_size for row in chunk]
            part["strings_size"] = sizes = np.fromiter(map(len, packed), np.int64)
            part["strings_start"] = strings.tell() + np.cumsum(sizes) - sizes
            part["source"] = [sources.setdefault(row.source, len(sources)) for row in chunk]
            part["tar"] = [tars.setdefault(r.path, len(tars)) if r.byte_size else -1 for r in chunk]
            part["line"] = [row.line for row in chunk]
            part["characters"] = list(map(len, texts))
            part["speaker"] = [zlib.crc32(row.speaker.encode(errors="replace")) for row in chunk]
            records.write(part.tobytes())
            strings.write(b"".join(packed))
            joined = "\n".join(texts) + "\n"
            characters += _count_characters(joined)
            durations.update(np.rint(part["duration"] * audio.SAMPLE_RATE).astype("<i8").tobytes())
            transcripts.update(joined.encode())
            if records.tell() > _MOST_ROWS * _RECORD.itemsize:
                raise UserError(
                    f"{chunk[0].source} takes the corpus past {_MOST_ROWS:,} rows. Use fewer."
                )
        for written in records, strings:
            written.flush()
            os.fsync(written.fileno())
    digests = {"durations": durations.hexdigest(), "transcripts": transcripts.hexdigest()}
    meta = {
        "sources": list(sources),
        "tars": list(tars),
        "characters": characters,
        "digests": digests,
    }
    with files.replacing(folder / "meta.json") as file:  # written last: it marks the index as whole
        file.write(
            json.dumps(
                meta | {"watched": sorted(watched), "stamp": _stamp(sorted(watched))}
            ).encode()
        )


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:20]


def _stamp(paths: Iterable[str | Path]) -> str:
    """Changes whenever one of these files does, appears or goes."""
    digest = hashlib.sha256()
    for path in paths:
        try:
            status = os.stat(path)
            digest.update(
                f"{path!a} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode()
            )
        except (OSError, ValueError):
            digest.update(b"missing")
    return digest.hexdigest()[:20]


def _is_current(folder: Path) -> bool:
    if not (folder / "meta.json").exists():
        return False
    meta = json.loads((folder / "meta.json").read_bytes())
    return meta["stamp"] == _stamp(meta["watched"])


def open_index(manifests: Sequence[str | Path], data_root: str | None = None) -> Index:
    """The rows of all these manifests in order. One process builds; others wait, then share."""
    paths = [Path(os.path.abspath(os.path.expanduser(path))) for path in manifests]
    root = data_root and os.path.abspath(os.path.expanduser(data_root))
    stamp = _stamp(chain.from_iterable(map(folders.sources, paths)))
    cache = Path(os.environ.get("PLAINASR_CACHE") or Path.home() / ".cache" / "plainasr")
    corpus = cache / _digest([_VERSION, list(map(str, paths)), root])
    try:
        corpus.mkdir(parents=True, exist_ok=True)
        lock = files.lock(corpus.with_suffix(".lock"), wait=True)
    except OSError as error:
        raise UserError(f"{error}. Set PLAINASR_CACHE to a folder that you can write.") from None
    assert lock
    with lock:
        if not _is_current(corpus / stamp):
            shutil.rmtree(corpus, ignore_errors=True)  # older versions, and builds that were killed
            (corpus / stamp).mkdir(parents=True, exist_ok=True)
            _build(chain.from_iterable(folders.read(path, root) for path in paths), corpus / stamp)
        return Index(corpus / stamp)
