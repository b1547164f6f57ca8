"""Manifests into one stream of rows. A bad row is still a row, with its problem named.

Our own manifest is NeMo's: JSON lines with `audio_filepath`, `duration` and `text`. `tables.py`
finds the columns of the others, and this file gives their values one meaning. Nothing in a
manifest is ever run.
"""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import audio
from audio import Clip
from console import escaped
from corpus import tables, tars
from corpus.tables import Record
from runtime.files import replacing

NO_TRANSCRIPT = "has no transcript"  # a problem for speech, but not for a list of noises
OVERLAPPED = '{"overlapped": true}'  # the columns of an annotated row where others talk too
AUDIO_FOLDERS = ("clips", "wavs")
_MOST_CHARACTERS = 100_000  # in one transcript
_TICKS_A_SECOND = (1, 1000, 8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000, 96000)
_LARGEST_NUMBER = 1e15
_PLAIN_ROLES = set("path text duration start speaker byte_offset byte_size shard written".split())
_MISSING = (None, "", "NaN", "nan", "NA", "N/A", "n/a", "#N/A", "null", "None")
_ROOT_MARK = re.compile(r"(\$data_root|\$?\{data_root\})/?")
_SURROGATE = re.compile("[\ud800-\udfff]")


def _channel(value: object) -> int | None:
    """A column of this name may also hold a broadcaster, or a kind of line."""
    return int(match[1]) if (match := re.fullmatch(r"(\d\d?)(\.0)?", str(value))) else None


def _is_channel(name: str, value: object) -> bool:
    return name.strip().lower() == "channel" and _channel(value) is not None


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
    written: str = ""  # its columns as a JSON object, if it has any that the fields above lack
    channel: int | None = None

    @property
    def columns(self) -> dict[str, Any]:
        """The user's own, such as an accent or a language."""
        columns = json.loads(self.written, strict=False) if self.written else {}
        names = tables.others(tuple(columns))
        return {name: columns[name] for name in names if not _is_channel(name, columns[name])}

    @property
    def clip(self) -> Clip:
        return Clip(
            self.path, self.offset, self.duration, self.byte_offset, self.byte_size, self.channel
        )

    def fields(self) -> dict[str, Any]:
        """The row as our own manifests write it."""
        fields = {"audio_filepath": self.path, "duration": self.duration, "text": self.text}
        if self.offset is not None:
            fields["offset"] = self.offset
        if self.channel is not None:
            fields["channel"] = self.channel
        if self.speaker:
            fields["speaker"] = self.speaker
        if self.byte_size:
            fields |= {"byte_offset": self.byte_offset, "byte_size": self.byte_size}
        return fields | {name: value for name, value in self.columns.items() if name not in fields}

    def named(self, problem: str) -> str:
        return f"{escaped(self.source)}:{self.line}: {escaped(self.path or 'the row')} {problem}"


class _BadRow(Exception):
    """The message completes a sentence that starts with the row's audio file."""


def _number(record: dict[str, Any], role: str) -> float | None:
    """Plain, with a decimal comma, or as a clock's 1:02.5. A column in ms comes back in seconds."""
    value, unit = record.get(role), 1
    if value is None:
        value, unit = record.get(role + "_ms"), 1000
    if value in _MISSING:
        return None
    try:
        number = float(value)
    except (ValueError, TypeError):
        # A mark between thousands is sure only where a decimal mark follows it.
        text = re.sub(r"(?<=\d)[,.\s](?=\d{3}[.,]\d+$)", "", str(value).strip())
        clock = re.fullmatch(r"(?:(?:(\d+):)?(\d+):)?(\d+(?:[.,]\d+)?) ?s?", text)
        hours, minutes, seconds = (
            (part.replace(",", ".") for part in clock.groups("0")) if clock else ["nan"] * 3
        )
        number = 3600 * float(hours) + 60 * float(minutes) + float(seconds)
    if not 0 <= number < _LARGEST_NUMBER:
        raise _BadRow(f"has the {role} {value!r:.40}. Write a number from 0 up, such as 2.5")
    return number / unit


def _stretch(record: dict[str, Any], path: str) -> tuple[float | None, float | None]:
    """The offset and the duration, in seconds."""
    duration = _number(record, "duration")
    if record.keys().isdisjoint(("start", "end", "start_ms", "end_ms")):
        return None, duration
    start, end = _number(record, "start"), _number(record, "end")
    if end is None:
        return start, duration
    if start is None and record.keys() & {"start", "start_ms"}:
        raise _BadRow("has an end but no start. Fill it in")
    start = start or 0.0
    if end <= start:
        raise _BadRow(
            f"ends at {end:g}, which is not after its start at {start:g}. Correct the times"
        )
    ticks = 1  # SpeechBrain counts samples, at a rate that the duration gives away
    if duration:
        ticks = min(
            _TICKS_A_SECOND, key=lambda each: abs(math.log((end - start) / duration / each))
        )
    elif record.get("in_samples"):
        ticks = audio.rate(Clip(path))
    if (end - start) / ticks > audio.LONGEST_SECONDS:
        raise _BadRow(
            "has times too far apart for seconds. Give seconds, or columns start_ms and end_ms"
        )
    return start / ticks, round((end - start) / ticks, 6)


def _located(written: str, root: str) -> str:
    """Spaces around a path are a slip, and backslashes are from Windows, unless a file says not."""
    path = written.strip().replace("\\", "/")
    if path != written and os.name == "posix" and os.path.isfile(os.path.join(root, written)):
        return os.path.join(root, written)
    if "data_root" in path and (mark := _ROOT_MARK.match(path)):
        path = path[mark.end() :]
    return path if path[:1] == "/" or path[1:3] == ":/" else root + path


def to_row(source: str, line: int, record: Record, root: str) -> Row:
    """`root` is where relative paths start, and ends in a separator."""
    if isinstance(record, str):
        return Row(source, line, problem=record)
    path, text, speaker = record.get("path"), record.get("text"), record.get("speaker")
    if isinstance(path, dict):  # SpeechBrain's {file, start, stop}, or Hugging Face's {path}
        inner = tables.by_role(path)
        assert isinstance(inner, dict)
        record, path = record | inner | {"in_samples": True}, inner.get("path")
    has_text = isinstance(text, str) and (text.isascii() or not _SURROGATE.search(text))
    text = text if isinstance(text, str) and has_text else ""
    if not isinstance(path, str) or not path.strip() or "\0" in path:
        return Row(source, line, "", text, problem="names no audio file. Give its audio_filepath")
    path = _located(path, root)
    try:
        if problem := record.get("problem"):
            raise _BadRow(str(problem).replace("\0", ""))
        if len(text) > _MOST_CHARACTERS:
            text = ""
            raise _BadRow(
                f"has a transcript of over {_MOST_CHARACTERS:,} characters. Cut it into rows"
            )
        offset, duration = _stretch(record, path)
        speaker = speaker.replace("\0", "") if isinstance(speaker, str) else ""
        start = size = 0
        if "byte_size" in record:
            start, size = (int(_number(record, role) or 0) for role in ("byte_offset", "byte_size"))
        problem = "" if has_text else f"{NO_TRANSCRIPT}. Give it as a string, under the name `text`"
        written = record.get("written", "").replace("\0", "")
        channel = _channel(record["channel"]) if "channel" in record else None
        return Row(
            source, line, path, text, duration, offset, speaker, start, size, problem, written,
            channel,
        )  # fmt: skip
    except (_BadRow, audio.BadAudio) as error:
        return Row(source, line, path, text, problem=str(error))


def _plain_rows(
    source: str, lines: Iterable[int], columns: dict[str, list[Any]], root: str
) -> list[Row]:
    """What `to_row` gives, several times faster, for rows that need none of its care. Else none."""

    def numbers(role: str, kind: type, absent: Any) -> Iterable[Any]:
        if role not in columns:
            return repeat(absent)
        values = list(map(kind, columns[role]))
        if not (min(values) >= 0 and sum(values) < _LARGEST_NUMBER):
            raise ValueError
        return values

    try:
        paths, texts, speakers = (
            columns["path"],
            columns["text"],
            columns.get("speaker", [""] * len(columns["path"])),
        )
        names = "".join(paths) + "".join(speakers)
        if (
            columns.keys() - _PLAIN_ROLES
            or ("byte_offset" in columns) != ("byte_size" in columns)
            or any(mark in names for mark in ("\\", "\0", ":/", "data_root"))
            or paths != list(map(str.strip, paths))
            or max(map(len, texts)) > _MOST_CHARACTERS
        ):
            return []
        "".join(texts).encode()  # fails on what is not text
        paths = [path if path[0] == "/" else root + path for path in paths]
        times = numbers("duration", float, None), numbers("start", float, None)
        spans = numbers("byte_offset", int, 0), numbers("byte_size", int, 0)
        written = columns.get("written", repeat(""))
        if "written" in columns and "\0" in "".join(written):
            return []
        return list(
            map(
                Row._make,
                zip(
                    repeat(source),
                    lines,
                    paths,
                    texts,
                    *times,
                    speakers,
                    *spans,
                    repeat(""),
                    written,
                    repeat(None),
                ),
            )
        )
    except (ValueError, LookupError, TypeError, OverflowError):
        return []


def _from_cut(cut: dict[str, Any]) -> list[Record]:
    """A Lhotse cut, as one record for each of its supervisions."""
    try:
        recording, channel = cut["recording"], cut.get("channel", [])
        sources = recording["sources"]
        source = next((each for each in sources if channel in each["channels"]), sources[0])
        problem = ""
        if source["type"] != "file":
            problem = (
                f"is a Lhotse {source['type']} source, never run or fetched. Save it as a file"
            )
        elif any(each["name"] != "Resample" for each in recording.get("transforms") or ()):
            problem = "is a perturbed cut. Use the plain cuts, as training perturbs them itself"
        records: list[Record] = []
        for said in cut["supervisions"] or [{"start": 0, "duration": cut["duration"]}]:
            start, duration = float(cut["start"]) + float(said["start"]), float(said["duration"])
            whole = start == 0 and abs(duration - float(recording["duration"])) < 0.01
            record = {"path": source["source"][:4096], "duration": duration, "problem": problem}
            record |= {"text": said.get("text"), "speaker": said.get("speaker")}
            heard = np.ravel(said.get("channel", channel)).tolist()
            if len(source["channels"]) > 1 and len(heard) == 1:
                record["channel"] = source["channels"].index(heard[0])
            records.append(record | {"start": None if whole else round(start, 6)})
        return records
    except (LookupError, TypeError, ValueError, AttributeError):
        return ["is not a Lhotse cut of one recording. Save its audio as a file"]


def _in_tars(rows: Iterable[Row], paths: list[Path]) -> Iterator[Row]:
    """NeMo's tarred sets name a member, and leave it to be found."""
    directory = tars.Directory(paths)
    for row in rows:
        # A second stretch of one member is called NAME-sub1.
        found = directory.find(row.path) or directory.find(
            re.sub(r"-sub\d+(?=\.\w+$)", "", row.path)
        )
        if row.problem:
            yield row
        elif len(found) == 1:
            yield row._replace(
                path=found[0][0], byte_offset=found[0][1], byte_size=found[0][2] or 1
            )
        else:
            name = os.path.basename(row.path)
            problem = f"has {len(found)} tar members called {name}. Each tar must be there, whole"
            yield row._replace(path=str(paths[0].parent), problem=problem)


def _tars_for(manifests: list[Path], root: str) -> list[Path]:
    for folder in Path(root), Path(root, "audio_tars"), Path(root).parent:
        own = folder / re.sub(r"manifest_(\d+)\.json.*", r"audio_\1.tar", manifests[0].name)
        if len(manifests) == 1 and own.suffix == ".tar" and own.exists():
            return [own]
        if found := sorted(folder.glob("*.tar")):
            return found
    return []


def _audio_by_id(root: str) -> dict[str, list[str]]:
    """For a table that gives names alone: the audio files with each, anywhere below it."""
    found = defaultdict(list)
    for parent, _, names in sorted(os.walk(root)):
        for name in sorted(filter(tables.AUDIO_NAME.search, names)):
            found[os.path.splitext(name)[0]].append(os.path.join(parent, name))
    return found


def rows(manifests: list[Path], data_root: str | None) -> Iterator[Row]:
    """The rows of one manifest, or of the shards of one."""
    head = islice(tables.records(manifests[0]), 20)
    root = os.path.join(data_root or manifests[0].parent, "")
    known = [record for _, record in head if isinstance(record, dict)]
    names = [name for record in known if isinstance(name := record.get("path"), str)]
    suffix, in_tars, by_id = "", [], {}
    if names and not any(os.path.exists(to_row("", 0, record, root).path) for record in known):
        # Common Voice keeps its audio in clips/, and LJ Speech in wavs/, named with no suffix.
        suffix = "" if any(map(tables.AUDIO_NAME.search, names)) else ".wav"
        for folder in AUDIO_FOLDERS:
            if any(os.path.exists(os.path.join(root, folder, name + suffix)) for name in names):
                root = os.path.join(root, folder, "")
                break
        else:
            is_tarred = "shard" in known[0] or "tarred" in manifests[0].name
            in_tars = _tars_for(manifests, root) if is_tarred else []
            if suffix and not any(os.path.exists(f"{root}{name}{suffix}") for name in names):
                by_id = _audio_by_id(root)

    def one_by_one(source: str, records: Iterable[tuple[int, Record]]) -> Iterator[Row]:
        for line, record in records:
            if isinstance(record, dict) and "supervisions" in record:
                yield from (to_row(source, line, each, root) for each in _from_cut(record))
                continue
            if suffix and isinstance(record, dict) and record.get("path"):
                found = by_id.get(str(record["path"]), [f"{record['path']}{suffix}"])
                record["path"] = found[0]
                if len(found) > 1:
                    record["problem"] = f"has the same name as {found[1]}. Give the row its path"
            yield to_row(source, line, record, root)

    converted = chain.from_iterable(
        (not suffix and _plain_rows(str(path), lines, columns, root))
        or one_by_one(str(path), records)
        for path in manifests
        for lines, columns, records in tables.chunks(path)
    )
    return _in_tars(converted, in_tars) if in_tars else converted


def line(record: dict[str, Any]) -> bytes:
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def write(path: Path, records: Iterable[dict[str, Any]]) -> None:
    """Write JSON lines. The file appears whole or not at all."""
    with replacing(path) as file:
        file.writelines(map(line, records))
