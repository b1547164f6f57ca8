"""Shards: a corpus as a few plain WebDataset tars, for disks that are slow to open a file or seek.

The manifest keeps every row in its place, and the tars keep every sample exactly, so training on
shards gives the same losses as on the files. Rows are shuffled among the tars.
"""

import io
import math
import os
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

import audio
import console
import manifest
from augment import hash_keys
from console import ProgressBar, UserError, say, warn
from extras.corpus.convert import SHARD_FORMAT, SHARD_INFO, shard_info
from manifest import Index, Row

_TARS = 64  # aimed at, within the limits below
_LEAST_TAR_SECONDS, _MOST_TAR_SECONDS = 300, 4 * 3600  # about 5 and 250 MB
# The suffix for each format that is copied as it is, by soundfile's or FFmpeg's name for it.
_COMPRESSED = {"flac": "flac", "ogg": "ogg", "mp3": "mp3", "mov": "m4a", "matroska": "webm"}
_COMPRESSED |= {"aac": "aac"}


def _encoded(row: Row) -> tuple[str, bytes]:
    """The suffix and bytes of a file that gives exactly this row's samples."""
    if row.problem:
        raise audio.BadAudio(row.problem)
    samples, rate = audio.decode(row.clip)
    if row.offset is None and row.channel is None:
        with audio.open_audio(row.clip) as sound:
            suffix = _COMPRESSED.get(sound.format.lower().partition(",")[0])
        if suffix and len(stored := audio.file_bytes(row.clip)) < samples.nbytes:  # unlike a video
            return suffix, stored
    file = io.BytesIO()
    for bits in (16, 24) if samples.shape[1] <= 8 and rate <= 192_000 else ():
        steps = samples * 2 ** (bits - 1)
        if (steps == np.rint(steps)).all() and samples.min() >= -1 and samples.max() < 1:
            whole_numbers = steps.astype(np.int32) << (32 - bits)
            soundfile.write(file, whole_numbers, rate, f"PCM_{bits}", format="FLAC")
            return "flac", file.getvalue()
    soundfile.write(file, samples, rate, "FLOAT", format="WAV")  # FLAC would round these
    return "wav", file.getvalue()


def _add(tar: tarfile.TarFile, name: str, content: bytes) -> int:
    """Add a member, and return where its content starts."""
    member = tarfile.TarInfo(name)
    member.size, start = len(content), tar.offset + tarfile.BLOCKSIZE
    tar.addfile(member, io.BytesIO(content))
    return start


def _write_tar(index: Index, rows: np.ndarray, path: Path) -> np.ndarray:
    """(rows, 2): each row's byte offset and size, or zeros for a bad row."""
    receipt = path.with_suffix(".npy")  # written after the tar, so it marks the tar as done
    if receipt.exists() and path.exists():
        return np.load(receipt)
    spans = np.zeros((len(rows), 2), np.int64)
    with (
        console.replacing(path) as file,
        tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as tar,
    ):
        for place, number in enumerate(rows):
            row = index[number]
            with suppress(audio.BadAudio):  # named when the manifest is written
                suffix, sound = _encoded(row)
                spans[place] = _add(tar, f"{number:09}.{suffix}", sound), len(sound)
                _add(tar, f"{number:09}.txt", row.text.encode())
                about = manifest.line({"duration": row.duration, "speaker": row.speaker})
                _add(tar, f"{number:09}.json", about)
    with console.replacing(receipt) as file:
        np.save(file, spans)
    return spans


def _record(row: Row, tar: Path, start: int, size: int) -> dict[str, Any]:
    if size:
        packed = row._replace(path=tar.name, offset=None, channel=None)
        return packed._replace(byte_offset=start, byte_size=size).fields()
    try:
        _encoded(row)
    except audio.BadAudio as error:
        warn(f"{row.named(str(error))}. Its row stays in the manifest, and will be skipped.")
    return row.fields() | ({"plainasr_problem": row.problem} if row.problem else {})


def write(index: Index, folder: Path) -> None:
    """Write the tars, then the manifest. After a kill, the same call goes on from the last tar."""
    folder.mkdir(parents=True, exist_ok=True)
    info = {"format": SHARD_FORMAT, "corpus": index.digests}
    if (folder / SHARD_INFO).exists():
        if shard_info(folder) != info:
            raise UserError(f"{folder} holds shards of another corpus. Give a new folder.")
    elif (folder / "manifest.jsonl").exists() or any(folder.glob("shard-*")):
        raise UserError(f"{folder} already has a manifest.jsonl or shards. Give a new folder.")
    busy = f"another process is writing shards to {folder}. Wait for it, or stop it."
    with console.locked(folder / ".lock", busy):
        if (folder / "manifest.jsonl").exists():
            return say(f"{folder} is already complete.")
        manifest.write(folder / SHARD_INFO, [info])
        seconds = index.records["duration"].sum()
        count = math.ceil(seconds / np.clip(seconds / _TARS, _LEAST_TAR_SECONDS, _MOST_TAR_SECONDS))
        shuffled = np.argsort(hash_keys(0, 0, np.arange(len(index))))
        groups = [np.sort(rows) for rows in np.array_split(shuffled, min(count, len(index)))]
        tars = [folder / f"shard-{number:06}.tar" for number in range(len(groups))]
        places = np.zeros((len(index), 3), np.int64)
        with (
            ThreadPoolExecutor(2 * (os.cpu_count() or 1)) as pool,
            ProgressBar(len(tars), 0, "sharding", " tars") as bar,
        ):
            for number, spans in enumerate(pool.map(_write_tar, [index] * len(tars), groups, tars)):
                places[groups[number], 0], places[groups[number], 1:] = number, spans
                bar.update()
        records = (
            _record(index[row], tars[place[0]], *place[1:].tolist())
            for row, place in enumerate(places)
        )
        manifest.write(folder / "manifest.jsonl", records)
        for tar in tars:
            tar.with_suffix(".npy").unlink()
    bad = np.count_nonzero(places[:, 2] == 0)
    say(
        f"wrote {len(index) - bad:,} utterances into {len(tars):,} tars; {bad:,} could not be read."
    )
