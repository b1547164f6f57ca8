"""Rows with their audio inside, from Parquet or from Python, as a manifest and one large file.

The clips are laid end to end, so that a row is a byte range, as in a tar. Both files are named by a
digest of their contents: the same rows come back to the same paths, and other rows never do.
"""

import hashlib
import io
import json
import os
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import soundfile

import audio
import cache
import console
import manifest
from console import ProgressBar, UserError, say
from extras.corpus import columns
from processes import RANK

_FORMS = "Give a dict whose `audio` is a path, or has `bytes`, or `array` and `sampling_rate`"
_LONGEST_CUT_SECONDS = 30  # longer audio is taken for a whole recording, if its row has times


def _encoded(array: Any, rate: Any) -> bytes:
    samples = np.asarray(array)
    samples = samples.T if samples.shape[0] < samples.shape[-1] else samples  # time is the longer
    if samples.dtype.kind != "f":
        if samples.dtype.kind != "i" or (samples != samples.astype("i2")).any():
            raise ValueError("its samples are neither floats nor 16-bit integers")
        samples = samples / 2**15
    file = io.BytesIO()
    # A WAV of floats would hold the time of writing, and so change the digest.
    soundfile.write(file, samples.astype("f4"), int(rate), "FLOAT", format="AU")
    return file.getvalue()


def _path_or_file(sound: Any) -> str | bytes:
    if isinstance(sound, Mapping) and sound.get("array") is None:
        sound = sound.get("bytes") or sound.get("path")
    if sound is None or (isinstance(sound, str | bytes) and not sound):
        raise ValueError("it is empty")
    if isinstance(sound, str | bytes | os.PathLike):
        return os.fspath(sound)
    if isinstance(sound, bytearray | memoryview):
        return bytes(sound)
    return _encoded(sound["array"], sound["sampling_rate"])


def _audio_column(names: Iterable[str], embedded: list[str]) -> str:
    """One with audio inside, if any. Beside it there is often a `path`, on someone else's disk."""
    names = tuple(embedded or names)
    if "audio" in names or len(embedded) > 1:
        return "audio"
    return names[0] if embedded else columns.roles(names).get("path", "audio")


def _is_embedded(value: Any) -> bool:
    return isinstance(value, Mapping) and not value.keys().isdisjoint({"bytes", "array"})


def _of_clip(fields: dict[str, Any], clip: bytes, recordings: Container[bytes]) -> dict[str, Any]:
    """The record. Times and a channel may choose from a recording, or say where a clip was cut."""
    whole, cut = columns.our_form(fields), columns.our_form(fields, is_cut=True)
    offset, duration = whole.get("offset"), whole.get("duration")
    has_times = offset is not None or whole.get("plainasr_problem") != cut.get("plainasr_problem")
    if not has_times and cut.get("channel") is None:
        return cut
    with suppress(audio.BadAudio), audio.open_audio(io.BytesIO(clip)) as file:
        seconds = file.frames / file.samplerate
        fits = offset is not None and duration and offset + duration < seconds + 0.02
        is_long = seconds > _LONGEST_CUT_SECONDS and abs(seconds - (duration or 0)) > 2
        if has_times and (fits or is_long or hashlib.sha256(clip).digest() in recordings):
            cut = whole
        if file.channels == 1:
            cut.pop("channel", None)
    return cut


def _converted(row: Any, root: str, recordings: Container[bytes]) -> tuple[dict[str, Any], bytes]:
    """A record of our own form, and the file that was inside the row, unless it had a path."""
    if not isinstance(row, Mapping):
        return {"text": None, "plainasr_problem": f"is a {type(row).__name__}. {_FORMS}"}, b"\0"
    row = {str(name): x.item() if getattr(x, "ndim", 1) == 0 else x for name, x in row.items()}
    sound = row.pop(_audio_column(row, [name for name in row if _is_embedded(row[name])]), None)
    row.pop("shard_id", None)  # which would make the manifest look like one of NeMo's tarred sets
    fields = {name: x for name, x in row.items() if isinstance(x, str | int | float)}
    try:
        found = _path_or_file(sound)
    except Exception as error:  # a decoder may raise anything
        problem = f"has unusable audio ({type(error).__name__}: {str(error)[:200]}). {_FORMS}"
        fields["plainasr_problem"], found = problem, b"\0"
    if isinstance(found, str):
        return columns.our_form(fields) | {"audio_filepath": os.path.join(root, found)}, b""
    record = _of_clip(fields, found, recordings)
    del record["audio_filepath"]
    return record, found


def _store(rows: Iterable[Any], folder: Path, root: str, writes: bool = True) -> Path:
    """Gives the manifest, whose relative paths have `root` put before them."""
    of_clips, of_records, size = hashlib.sha256(), hashlib.sha256(), 0
    recordings: dict[bytes, int] = {}  # where each lies, as all its stretches bring a copy
    unnamed = folder / "unnamed.clips"
    with TemporaryFile(dir=folder) as records, ProgressBar(None, 0, "storing", " rows") as bar:
        with console.replacing(unnamed) if writes else open(os.devnull, "wb") as file:
            for row in rows:
                record, clip = _converted(row, root, recordings)
                start = size
                if clip and record.get("offset") is not None:
                    start = recordings.setdefault(hashlib.sha256(clip).digest(), size)
                if clip:
                    record |= {"byte_offset": start, "byte_size": len(clip)}
                if start == size:
                    size += file.write(clip)
                    of_clips.update(clip)
                records.write(line := manifest.line(record))
                of_records.update(line)
                bar.update()
        clips = folder / f"{of_clips.hexdigest()[:20]}.clips"
        listing = folder / f"{clips.stem}-{of_records.hexdigest()[:20]}.jsonl"
        if writes:
            unnamed.replace(clips)
            records.seek(0)
            with console.replacing(listing) as file:
                for line in records:
                    file.write(manifest.line({"audio_filepath": clips.name} | json.loads(line)))
    return listing


def stored(rows: Iterable[Any], out: str | Path | None) -> str:
    """The manifest of these rows, in the run's folder. Every rank must have the same rows."""
    if not out:
        raise UserError("rows need a folder to be stored in. Give Config(out='runs/mine').")
    if isinstance(rows, Mapping | str | os.PathLike):
        raise UserError(
            f"the rows are a {type(rows).__name__}. Give an iterable of dicts, such as one split: "
            "dataset['train']. A corpus on disk goes in Config(train=...)."
        )
    folder = Path(os.path.abspath(console.expanded(out)), manifest.ROWS)
    folder.mkdir(parents=True, exist_ok=True)
    writes = RANK == 0  # the others only work out the name, and later wait for this one
    with console.locked(folder / ".lock") if writes else nullcontext():
        return str(_store(rows, folder, os.getcwd(), writes))


# Parquet.


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    # Without the first two, a whole group of rows is read at once, and that may be the whole file.
    options = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
    with path.open("rb") as file:
        try:
            yield pyarrow.parquet.ParquetFile(file, **options)
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise UserError(
                f"{path} is damaged, or is not Parquet ({' '.join(str(error).split())[:200]}). "
                "Download it again, or in a git clone, run git lfs pull."
            ) from None


def _sound_column(schema: Any) -> str:
    from pyarrow import types

    def has_bytes(kind: Any) -> bool:
        return types.is_struct(kind) and not {"bytes", "array"}.isdisjoint(x.name for x in kind)

    return _audio_column(schema.names, [each.name for each in schema if has_bytes(each.type)])


def has_transcripts(path: Path) -> bool:
    with _opened(path) as table:
        names = table.schema_arrow.names
        return _sound_column(table.schema_arrow) in names and "text" in columns.roles(tuple(names))


def _class_names(schema: Any, column: str) -> dict[int, str]:
    """What Hugging Face has noted of a column of class numbers."""
    with suppress(ValueError, TypeError, LookupError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return dict(enumerate(features[column]["names"]))
    return {}


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    from pyarrow.types import is_nested, is_temporal

    with _opened(path) as table:
        schema = table.schema_arrow
        if not has_transcripts(path):
            raise UserError(
                f"{path} has the columns {', '.join(schema.names)}. Call the one with the sound "
                "`audio`, and the one with the transcript `text`."
            )
        sound, text = _sound_column(schema), columns.roles(tuple(schema.names))["text"]
        plain = [x.name for x in schema if not (is_nested(x.type) or is_temporal(x.type))]
        wanted, classes = list(dict.fromkeys([*plain, sound])), _class_names(schema, text)
        for batch in table.iter_batches(8, columns=wanted, use_threads=False):
            for row in batch.to_pylist():
                row["audio"] = row.pop(sound)
                yield row | {text: classes.get(row[text])} if classes else row


def unpacked(path: Path) -> Path:
    """The manifest of one Parquet file, in the cache."""
    real = path.resolve()
    # A new unpacking adds to this folder, as a live run may be reading an earlier one.
    home = cache.place(["parquet", str(real)])

    def build(folder: Path, notes: list[str]) -> None:
        say(f"unpacking {path} into {home}")
        home.mkdir(exist_ok=True)
        (folder / "name").write_text(_store(_parquet_rows(path), home, "").name)

    def files(folder: Path) -> list[Path]:
        name = (folder / "name").read_text()
        return [home / name, home / f"{name.partition('-')[0]}.clips"]

    return files(cache.stored(["unpacked", manifest.VERSION, str(real)], [real], build, files))[0]


def rows(paths: list[Path], data_root: str | None) -> Iterator[manifest.Row]:
    """A row's line is its place in its Parquet file."""
    for path in paths:
        for row in manifest.json_rows(unpacked(path), data_root or str(path.parent)):
            yield row._replace(source=str(path))
