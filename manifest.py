"""The corpus as arrays: JSON lines are parsed once, into a cached, memory-mapped index.

    {"audio_filepath": "clips/a.flac", "duration": 2.31, "text": "Go, do you hear?"}

There is no Python object for an utterance, so ten million rows open at once, and all ranks and
workers share one copy in the page cache. A bad row is still a row, with its problem named. Any
other kind of corpus needs a `Reader`, which gives rows of this same form.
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
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

import audio
import cache
import console
import outputs
from console import ProgressBar, UserError, escaped, nearest
from text import NUMBER, TAG

VERSION = 6  # raise it when any corpus would be read differently
NO_TRANSCRIPT = "has no transcript. Give it a `text`, as a string, or in a folder a .txt"
IGNORED = "is marked as no part of the corpus"
CLIPS = "plainasr-clips"  # a folder beside a manifest, for audio that was only in the cache
ROWS = "rows"  # a folder in a run's, for the utterances that came from Python
_STORED = re.compile(rf"\.clips$|^{CLIPS}")
_MARKER = re.compile("ignore_time_segment_in_scoring", re.I)  # NIST's, which converters pass on
_SIDES = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1}
_MOST_ROWS, _MOST_CHARACTERS = 2**31 - 1, 100_000  # the latter in one transcript
_PLAIN_NAMES = {"audio_filepath", "duration", "text", "offset", "speaker"}
_PLAIN_NAMES |= {"byte_offset", "byte_size", "plainasr_problem"}
_NO_LETTERS = (string.punctuation + string.whitespace).encode()
_JSON = json.JSONDecoder(strict=False)
_RECORD = np.dtype(
    [
        ("duration", "f8"),  # seconds; 0 for a row with a problem
        ("offset", "f8"),  # NaN for a whole file
        ("byte_offset", "i8"),
        ("byte_size", "i8"),
        ("channel", "i2"),  # -1 for all
        ("source", "i4"),
        ("line", "i4"),
        ("strings_start", "i8"),  # in a second file
        ("strings_size", "i4"),
        ("characters", "i4"),
        ("was_opened", "?"),  # we had to look at its audio, so a change there rebuilds the index
        ("speaker", "u4"),  # a hash, as are the next two; 0 for none
        ("file", "u4"),
        ("text", "u4"),  # without its case and punctuation
    ]
)


# From a line to a row.


class Row(NamedTuple):
    source: str  # the file that lists it
    line: int
    path: str = ""
    text: str = ""  # as the source has it
    duration: float | None = None
    offset: float | None = None
    speaker: str = ""
    byte_offset: int = 0
    byte_size: int = 0
    problem: str = ""
    columns_json: str = ""  # the user's own columns, such as an accent, as a JSON object
    channel: int | None = None
    was_opened: bool = False  # so that any problem is its audio's, and may pass

    @property
    def columns(self) -> dict[str, Any]:
        return json.loads(self.columns_json) if self.columns_json else {}

    @property
    def clip(self) -> audio.Clip:
        return audio.Clip(
            self.path, self.offset, self.duration, self.byte_offset, self.byte_size, self.channel
        )

    def fields(self) -> dict[str, Any]:
        """The row as our own manifests write it, which `to_row` reads back as the same row."""
        fields = {"audio_filepath": self.path, "duration": self.duration, "text": self.text}
        if self.problem == NO_TRANSCRIPT:
            fields["text"] = None
        elif self.problem and not self.was_opened:
            fields["plainasr_problem"] = self.problem
        optional = {"offset": self.offset, "channel": self.channel, "speaker": self.speaker or None}
        if self.byte_size:
            optional |= {"byte_offset": self.byte_offset, "byte_size": self.byte_size}
        return fields | self.columns | {name: x for name, x in optional.items() if x is not None}

    def named(self, problem: str) -> str:
        return f"{escaped(self.source)}:{self.line}: {escaped(self.path or 'the row')} {problem}"


def _number(record: dict[str, Any], name: str) -> float | None:
    value = record.get(name)
    if value is None or value == "" or value != value:  # the last is NaN, as pandas writes a gap
        return None
    try:
        if 0 <= float(value) < 1e15:
            return float(value)
    except (ValueError, TypeError, OverflowError):
        pass
    raise ValueError(f"has the {name} {value!r:.40}. Write a number from 0 up, such as 2.5")


def _located(written: str, root: str) -> str:
    """Spaces around a path are a slip, and backslashes are from Windows, unless a file says not."""
    path = written.strip().replace("\\", "/")
    if path != written and os.path.isfile(os.path.join(root, written)):
        path = written
    return path if path[0] == "/" or path[1:3] in (":/", ":\\") else root + path


_channel_count = lru_cache(maxsize=1)(audio.channel_count)  # a recording's rows come together


def _channel(value: object, clip: audio.Clip) -> int | None:
    """None for what is just a column: a broadcaster, or the side of a call that is a mono file."""
    if re.fullmatch(r"\d\d?(\.0)?", name := str(value).strip().lower()):
        return int(float(name))
    return _SIDES[name] if name in _SIDES and _channel_count(clip) != 1 else None


def to_row(source: str, line: int, record: dict[str, Any], root: str) -> Row:
    """Every format's records become rows here. `root` is where relative paths start, with its /.

    A `text` of None is a missing transcript, and an empty one is silence.
    """
    path, text, speaker = record.get("audio_filepath"), record.get("text"), record.get("speaker")
    problem = str(record.get("plainasr_problem") or "")  # which a converter or a shard has found
    if not isinstance(text, str) or not (text.isascii() or not re.search("[\ud800-\udfff]", text)):
        text, problem = "", problem or NO_TRANSCRIPT
    elif len(text) > _MOST_CHARACTERS:
        text, problem = "", f"has a transcript of over {_MOST_CHARACTERS:,} characters. Cut it up"
    elif "_" in text and _MARKER.search(text):
        return Row(source, line, problem=IGNORED)
    if not isinstance(path, str) or not path.strip() or "\0" in path:
        problem = record.get("plainasr_problem") or "names no audio file. Give its audio_filepath"
        return Row(source, line, "", text, problem=str(problem))
    path, speaker = _located(path, root), "" if speaker is None else str(speaker).strip()
    try:
        duration, offset = _number(record, "duration"), _number(record, "offset")
        start, size = 0, 0
        if "byte_size" in record:
            start, size = (int(_number(record, x) or 0) for x in ("byte_offset", "byte_size"))
    except ValueError as error:
        return Row(source, line, path, text, problem=str(error))
    columns_json, channel = "", None
    if not record.keys() <= _PLAIN_NAMES:
        columns = {name: value for name, value in record.items() if name not in _PLAIN_NAMES}
        if columns.get("channel") in (None, ""):
            columns.pop("channel", None)
        else:
            channel = _channel(columns["channel"], audio.Clip(path, None, None, start, size))
        if channel is not None:
            del columns["channel"]
        columns_json = json.dumps(columns) if columns else ""
    return Row(
        source, line, path, text, duration, offset, speaker, start, size, problem, columns_json,
        channel,
    )  # fmt: skip


def parsed(line: str) -> dict[str, Any] | str:
    """The object on one line, or what is wrong with the line."""
    line = line.strip().lstrip("\ufeff")  # files that were joined have a mark at each start
    try:
        record, end = _JSON.raw_decode(line)
    except (ValueError, RecursionError) as error:
        return f"is not valid JSON ({getattr(error, 'msg', 'too deep')}). Mend it or delete it"
    if not isinstance(record, dict) or line[end:] not in ("", ","):
        return "is not one JSON object. Write one {...} on a line, for each utterance"
    if type(record.get("text")) in (int, float):  # keep it as it was typed, such as 1.50
        record["text"] = json.loads(line[:end], parse_int=str, parse_float=str)["text"]
    return record


def json_rows(path: Path, data_root: str | None) -> Iterator[Row]:
    source, root = str(path), os.path.join(data_root or path.parent, "")
    beside = os.path.join(path.parent, "")
    for number, line in console.lines(path):
        if not line.isspace():
            record = parsed(line)
            if isinstance(record, str):
                yield Row(source, number, problem=record)
            else:
                # Clips that we have stored go with their manifest, wherever the other audio is.
                name = str(record.get("audio_filepath")) if "byte_size" in record else ""
                yield to_row(
                    source, number, record, beside if name and _STORED.search(name) else root
                )


def is_ours(path: Path) -> bool:
    """Is it JSON lines with `audio_filepath` and `text`, which name files and not tars' members?"""
    if not path.is_file() or not re.search(r"\.(json|jsonl|manifest)(\.gz|\.xz)?$", path.name):
        return False
    head = [parsed(line) for _, line in islice(console.lines(path), 20) if not line.isspace()]
    names = {name for record in head if isinstance(record, dict) for name in record}
    is_tarred = "shard_id" in names or "tarred" in path.name
    return not head or ({"audio_filepath", "text"} <= names and not is_tarred)


class Reader(Protocol):
    """How a kind of corpus becomes rows. `extras/corpus/convert.py` is one, for other toolkits'."""

    def sources(self, path: Path, data_root: str | None) -> Iterable[str | Path]:
        """The files whose change makes an index of this corpus out of date."""

    def rows(
        self, path: Path, data_root: str | None, tiers: Sequence[str], notes: list[str]
    ) -> Iterator[Row]:
        """`notes` gains what the user should be told each time that the corpus is opened."""


class _JsonLines:
    def sources(self, path: Path, data_root: str | None) -> Iterable[str | Path]:
        if not is_ours(path):
            raise UserError(
                f"{path} is not JSON lines with audio_filepath and text. Convert it: prepare.py "
                f"check {path} --output FILE.jsonl"
            )
        return [path]

    def rows(
        self, path: Path, data_root: str | None, tiers: Sequence[str], notes: list[str]
    ) -> Iterator[Row]:
        return json_rows(path, data_root)


JSON_LINES = _JsonLines()


def _existing(manifest: str | Path) -> Path:
    path = Path(os.path.abspath(console.expanded(manifest)))
    if not path.exists():
        hint = nearest(path.name, os.listdir(path.parent)[:1000] if path.parent.is_dir() else [])
        raise UserError(f"{path} does not exist. {hint if hint[-1] == '?' else 'Check the path.'}")
    return path


def line(record: dict[str, Any]) -> bytes:
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def out_of_cache(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Nothing may point into the cache. So a clip that lies there is copied to `folder`."""
    path, size = record.get("audio_filepath", ""), record.get("byte_size")
    if not (size and path.startswith(os.path.join(cache.root(), ""))):
        return record
    clip = audio.Clip(path, byte_offset=record["byte_offset"], byte_size=size)
    try:
        content = audio.file_bytes(clip)
    except audio.BadAudio:
        raise UserError("the cache was cleared while this ran. Run it again.") from None
    copy = Path(os.path.abspath(folder), CLIPS) / hashlib.sha256(content).hexdigest()[:20]
    if not (copy.exists() and copy.stat().st_size == size):
        copy.parent.mkdir(exist_ok=True)
        with console.filling(copy):
            copy.write_bytes(content)
    return record | {"audio_filepath": str(copy), "byte_offset": 0}


def write(path: Path, records: Iterable[dict[str, Any]]) -> None:
    folder = Path() if outputs.is_stream(path) else path.parent
    with outputs.write(path) as file:
        file.writelines(line(out_of_cache(record, folder)) for record in records)


def append(path: Path, records: Iterable[dict[str, Any]]) -> None:
    with console.filling(path), path.open("ab") as file:
        file.writelines(map(line, records))


# The index.


class Index:
    """`records` has the numbers of all the rows, and `index[i]` is one row in full."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.meta: dict[str, Any] = json.loads((folder / "meta.json").read_bytes())
        self.sources: list[str] = self.meta["sources"]
        self.characters: dict[str, int] = self.meta["characters"]  # how often each is in the texts
        self.digests: dict[str, str] = self.meta["digests"]  # of the durations and of the texts
        self.records = np.memmap(folder / "records", _RECORD, "r").view(np.ndarray)
        with (folder / "strings").open("rb") as file:
            self._strings = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Index, (self._folder,)  # a spawned worker maps the files, and copies nothing

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, row: int | np.integer) -> Row:
        numbers = self.records[row].item()[:11]
        duration, offset, *span, channel, source, line, start, size, _, was_opened = numbers
        strings = self._strings[start : start + size].split(b"\xff")  # a byte that UTF-8 lacks
        path, speaker, problem, columns_json, text = (
            x.decode(errors="surrogatepass") for x in strings
        )
        offset = None if math.isnan(offset) else offset
        return Row(
            self.sources[source], line, path, text, duration or None, offset, speaker,
            span[0], span[1], problem, columns_json, None if channel < 0 else channel, was_opened,
        )  # fmt: skip


@dataclass
class Selection:
    """Some utterances of an index, by their ids, which are their places in it."""

    index: Index
    ids: np.ndarray

    def __str__(self) -> str:
        return f"{len(self.ids):,} utterances, {self.hours:,.2f} h"

    def __iter__(self) -> Iterator[Row]:
        return (self.index[row] for row in self.ids)

    def column(self, name: str) -> np.ndarray:
        return self.index.records[name][self.ids]

    @property
    def manifests(self) -> np.ndarray:
        """For each, the place of its manifest or folder among those that the index was made of."""
        return np.cumsum(self.index.meta["sizes"]).searchsorted(self.ids, "right")

    @property
    def hours(self) -> float:
        return float(self.column("duration").sum()) / 3600

    def where(self, mask: np.ndarray) -> "Selection":
        return Selection(self.index, self.ids[mask])

    def sample(self, most: int) -> "Selection":
        """Evenly spaced rows."""
        return self.where(np.linspace(0, len(self.ids) - 1, min(most, len(self.ids)), dtype=int))


def everything(index: Index) -> Selection:
    return Selection(index, np.arange(len(index), dtype=np.int32))


def open_index(
    manifests: Sequence[str | Path], data_root: str | None = None, tiers: Sequence[str] = (),
    reader: Reader = JSON_LINES,
) -> Index:  # fmt: skip
    """The rows of all these manifests in order. One process builds; others wait, then share."""
    paths = [_existing(each) for each in manifests]
    root = data_root and os.path.abspath(console.expanded(data_root))
    sources = (each for path in paths for each in reader.sources(path, root))

    def build(folder: Path, notes: list[str]) -> None:
        meta = _build(paths, root, tiers, reader, folder, notes)
        (folder / "meta.json").write_text(json.dumps(meta))

    def opened_audio(folder: Path) -> Iterator[str]:
        index = Index(folder)
        return (row.path for row in everything(index).where(index.records["was_opened"]))

    name = [VERSION, list(map(str, paths)), root, tiers]
    return Index(cache.stored(name, sources, build, opened_audio))


def load(*manifests: str | Path) -> Selection:
    """Every utterance of these JSON-lines manifests."""
    return everything(open_index(manifests))


def _doubted(rows: Iterator[Row], notes: list[str]) -> Iterator[Row]:
    """The same rows, once the first few have shown that the manifest means what we take it to."""
    head = list(islice(rows, 20))
    whole = [row for row in head if row.offset is None and not row.problem]
    files = {row.clip._replace(duration=None) for row in whole}
    if len({(row.path, row.text) for row in whole}) > 2 * len(files):
        raise UserError(
            f"{whole[0].source} gives one whole file several transcripts. If its rows are "
            "stretches, give each an `offset` and a `duration` in seconds, or in a table a `start` "
            "and an `end`. If not, give each row its own file."
        )
    stated = [row for row in whole if row.duration]
    wrong = [pair for pair in unreadable(stated) if isinstance(pair[1], audio.WrongDuration)]
    if 2 * len(wrong) <= len(stated):
        return chain(head, rows)
    example = wrong[0][0].named(str(wrong[0][1]))  # as when they were made from the files' sizes
    notes.append(f"warning: {example}. Most rows there are like it, so all are measured instead.")
    return (row._replace(duration=None) if row.offset is None else row for row in chain(head, rows))


def _measured(row: Row) -> Row:
    try:
        return row._replace(duration=audio.measure(row.clip))
    except audio.BadAudio as error:
        return row._replace(problem=str(error))


def _packed(chunk: list[Row], sources: dict[str, int], start: int) -> tuple[np.ndarray, bytes]:
    """Records and strings. It goes a column at a time, as a loop over the rows would be slow."""
    column: Any = Row._make(zip(*chunk, strict=True))
    strings = column.path, column.speaker, column.problem, column.columns_json, column.text
    encoded = [[each.encode("utf-8", "surrogatepass") for each in some] for some in strings]
    packed = list(map(b"\xff".join, zip(*encoded, strict=True)))
    records = np.zeros(len(chunk), _RECORD)
    for name in "duration", "offset", "byte_offset", "byte_size", "line":
        records[name] = getattr(column, name)  # None becomes NaN
    records["duration"][list(map(bool, column.problem))] = 0
    records["channel"] = [-1 if each is None else each for each in column.channel]
    records["source"] = [sources.setdefault(each, len(sources)) for each in column.source]
    records["strings_size"] = sizes = np.fromiter(map(len, packed), np.int64)
    records["strings_start"] = start + np.cumsum(sizes) - sizes
    records["characters"] = list(map(len, column.text))
    letters = b"\xff".join(text.lower().encode() for text in column.text).translate(
        None, _NO_LETTERS
    )
    hashed = {"file": encoded[0], "speaker": encoded[1], "text": letters.split(b"\xff")}
    for name, values in hashed.items():
        records[name] = list(map(zlib.crc32, values))
    return records, b"".join(packed)


def _build(
    paths: list[Path], root: str | None, tiers: Sequence[str], reader: Reader, folder: Path,
    notes: list[str],
) -> dict:  # fmt: skip
    sources: dict[str, int] = {}
    splits: dict[str, set[str]] = {}  # by source: the values of its column `split`
    characters: Counter[str] = Counter()
    tags, signs = 0, set[str]()
    digests = {"durations": hashlib.sha256(), "transcripts": hashlib.sha256()}
    ignored: Counter[str] = Counter()  # by source
    sizes = [0] * len(paths)

    def wanted_rows() -> Iterator[Row]:
        for place, path in enumerate(paths):
            for row in _doubted(reader.rows(path, root, tiers, notes), notes):
                if row.problem is IGNORED:
                    ignored[row.source] += 1
                else:
                    sizes[place] += 1
                    yield row

    all_rows = wanted_rows()
    with (
        console.replacing(folder / "records") as record_file,
        console.replacing(folder / "strings") as string_file,
        ProgressBar(None, name="indexing", unit=" rows") as bar,
        ThreadPoolExecutor(16) as pool,  # threads, as measuring mostly waits for the disk
    ):
        while chunk := list(islice(all_rows, 1024)):
            unknown = {i: row for i, row in enumerate(chunk) if not (row.duration or row.problem)}
            for i, row in zip(unknown, pool.map(_measured, unknown.values()), strict=True):
                chunk[i] = row
            records, strings = _packed(chunk, sources, string_file.tell())
            records["was_opened"][list(unknown)] = True
            record_file.write(records.tobytes())
            string_file.write(strings)
            if record_file.tell() > _MOST_ROWS * _RECORD.itemsize:
                raise UserError(f"{chunk[0].source} takes the corpus past {_MOST_ROWS:,} rows.")

            text = "".join([row.text + "\n" for row in chunk])
            digests["durations"].update(np.rint(records["duration"] * audio.SAMPLE_RATE).tobytes())
            digests["transcripts"].update(text.encode())
            counts = _character_counts(text)
            characters += counts
            tags += len(TAG.findall(text)) if counts.keys() & "[<" else 0
            signs |= _number_shapes(chunk, [each for each in counts if each.isdecimal()])
            for row in (row for row in chunk if '"split"' in row.columns_json):
                splits.setdefault(row.source, set()).add(str(row.columns.get("split")))
            bar.update(len(chunk))
    if not sources:
        raise UserError(f"{paths[0]} has no rows. docs/data.md shows what a manifest looks like.")
    notes += (f"{path} is empty." for path in paths if is_ours(path) and str(path) not in sources)
    if ignored:
        notes.append(
            f"left out {ignored.total():,} stretches whose text is {_MARKER.pattern}, as in "
            f"{escaped(next(iter(ignored)))}"
        )
    return {
        "sources": list(sources), "characters": characters, "tags": tags,
        "ignored": ignored.total(), "manifests": list(map(str, paths)), "sizes": sizes,
        "numbers": sorted(signs - {"0"}, key=lambda shape: (len(shape), shape))[:1000],
        "splits": {source: sorted(names)[:100] for source, names in splits.items()},
        "digests": {name: digest.hexdigest() for name, digest in digests.items()},
    }  # fmt: skip


def _number_shapes(chunk: list[Row], digits: list[str]) -> set[str]:
    """Such as $0.0. NUMBER is slow, so it reads only the rows that have one of these digits."""
    texts = {row.text for digit in digits for row in chunk if digit in row.text}
    numbers = NUMBER.findall(unicodedata.normalize("NFKC", "|".join(texts)))  # wide signs too
    return {re.sub(r"\d+", "0", each) for each in set(numbers)}


def _character_counts(text: str) -> Counter[str]:
    text = unicodedata.normalize("NFC", text)
    encoding, kind = ("ascii", "u1") if text.isascii() else ("utf-32-le", "<u4")
    counts = np.bincount(np.frombuffer(text.encode(encoding), kind))
    return Counter({chr(code): int(counts[code]) for code in np.flatnonzero(counts)})


# A quick look at whether rows point at their audio.


def _header_error(row: Row) -> audio.BadAudio | None:
    try:
        if row.problem:
            raise audio.BadAudio(row.problem)
        audio.check_header(row.clip)
    except audio.BadAudio as error:
        return error
    return None


def unreadable(rows: list[Row]) -> list[tuple[Row, audio.BadAudio]]:
    with ThreadPoolExecutor(16) as pool:
        errors = zip(rows, pool.map(_header_error, rows), strict=True)
        return [(row, error) for row, error in errors if error]


def too_many_bad(bad: Sequence[tuple[Row, object]], tried: int) -> str:
    """The message for a corpus that is wrong as a whole. The first rows stand for the rest."""
    examples = "".join(f"\n  {row.named(str(problem))}." for row, problem in bad[:3])
    if any(str(problem) == "is missing" for _, problem in bad[:3]):
        examples += "\nPaths start at the manifest's folder: set --data-root if not."
    elif len(bad) < tried:
        examples += "\nTo keep only the others: prepare.py check CORPUS --output FILE.jsonl"
    return f"{len(bad)} of {tried} utterances tried are unusable, such as:{examples}"


def probe(index: Index, normalize: Callable[[str], str] = str) -> None:
    """Refuse a corpus that is wrong as a whole, such as by its --data-root, from 100 rows."""
    rows = [check_words(row, normalize) for row in everything(index).sample(100)]
    if len(bad := unreadable(rows)) >= min(len(rows) / 2, 30):
        raise UserError(too_many_bad(bad, len(rows)))


def check_words(row: Row, normalize: Callable[[str], str]) -> Row:
    """Only an empty transcript means silence. One such as [inaudible] makes a bad row."""
    if row.problem or not row.text.strip() or normalize(row.text):
        return row
    problem = f"has no words in {row.text[:40]!r}. Write what is said, or nothing for silence"
    return row._replace(problem=problem)
