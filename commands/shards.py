"""Shards: a corpus as a few plain WebDataset tars, for disks that are slow to open a file or seek.

The manifest keeps every row in its place, and the tars keep every sample exactly, so training on
shards gives the same losses as on the files. Rows are shuffled among the tars.
"""

import hashlib
import io
import json
import math
import os
import re
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile

import audio
import cache
import console
import manifest
import outputs
from augment import hash_keys
from console import ProgressBar, UserError, say, warn
from extras.corpus.convert import SHARD_FORMAT, SHARD_INFO, shard_info
from manifest import Index, Row, Selection

_TARS = 64  # aimed at, within the limits below
_LEAST_TAR_SECONDS, _MOST_TAR_SECONDS = 300, 4 * 3600  # about 5 and 250 MB
# The suffix for each format that is copied as it is, by soundfile's or FFmpeg's name for it.
_COMPRESSED = {"flac": "flac", "ogg": "ogg", "mp3": "mp3", "mov": "m4a", "matroska": "webm"}
_COMPRESSED |= {"aac": "aac", "ac3": "ac3"}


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


def _receipt_path(tar: Path) -> Path:
    return tar.with_name(f".{tar.stem}.json")


def _made_from(index: Index, numbers: np.ndarray) -> str:
    """Changes with any of these rows, or their audio."""
    rows = list(Selection(index, numbers))
    digest = hashlib.sha256(b"".join(manifest.line(row.fields()) for row in rows))
    return digest.hexdigest() + cache.stamp(row.path for row in rows)


def _receipt(tar: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return json.loads(_receipt_path(tar).read_bytes())
    return {}


def _is_done(tar: Path, made_from: str) -> bool:
    receipt, size = _receipt(tar), tar.stat().st_size if tar.exists() else 0
    return (receipt.get("made_from"), receipt.get("size")) == (made_from, size)


def _about(row: Row) -> bytes:
    fields = {"audio_filepath": "", "duration": row.duration, "speaker": row.speaker}
    return manifest.line(fields | row.columns)


class _Packed(NamedTuple):
    """An utterance that a tar has already."""

    suffix: str
    clip: audio.Clip
    room: int  # the bytes that its columns take


def _packed(tar: Path) -> dict[int, _Packed]:
    """By id, in the tar's order, as far as that is whole."""
    members: list[tarfile.TarInfo] = []
    with suppress(OSError, tarfile.TarError), tarfile.open(tar, "r:") as archive:
        members.extend(archive)
    return {
        int(sound.name.partition(".")[0]): _Packed(
            sound.name.partition(".")[2],
            audio.Clip(str(tar), byte_offset=sound.offset_data, byte_size=sound.size),
            math.ceil(about.size / tarfile.BLOCKSIZE) * tarfile.BLOCKSIZE,
        )
        for sound, about in zip(members[::3], members[2::3], strict=False)
    }


def _refuse_loss(index: Index, tar: Path) -> None:
    """A tar may be the only copy of its audio, and other manifests may point at its bytes."""
    for number, (_, clip, room) in _packed(tar).items():
        row = index[number]
        try:
            if row.problem:
                raise audio.BadAudio(row.problem)
            if not np.array_equal(audio.decode(row.clip)[0], audio.decode(clip)[0]):
                raise audio.BadAudio("has changed")
            if len(_about(row)) > room:
                raise audio.BadAudio("has columns that no longer fit")
        except audio.BadAudio as error:
            raise UserError(
                f"{row.named(str(error))}. {tar} has its audio, which would be lost or moved. Put "
                "it back as it was, or give a new folder."
            ) from None


def _write_tar(index: Index, numbers: np.ndarray, path: Path, made_from: str) -> None:
    """What it held keeps its bytes' places. Its receipt has each row's, or zeros for a bad row."""
    packed, spans = _packed(path), dict.fromkeys(numbers.tolist(), (0, 0))
    earlier = dict(zip(spans, _receipt(path).get("spans", ()), strict=False))
    places = {number: start for number, (start, size) in earlier.items() if size}
    places |= {number: each.clip.byte_offset for number, each in packed.items()}
    with (
        console.replacing(path) as file,
        tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as tar,
    ):
        for number in sorted(spans, key=lambda number: places.get(number, math.inf)):
            row, old = index[number], packed.get(number)
            with suppress(audio.BadAudio):  # named when the manifest is written
                suffix, sound = (old.suffix, audio.file_bytes(old.clip)) if old else _encoded(row)
                spans[number] = _add(tar, f"{number:09}.{suffix}", sound), len(sound)
                _add(tar, f"{number:09}.txt", row.text.encode())
                _add(tar, f"{number:09}.json", _about(row).ljust(old.room if old else 0))
    receipt = {"made_from": made_from, "size": path.stat().st_size, "spans": [*spans.values()]}
    with console.replacing(_receipt_path(path)) as file:
        file.write(json.dumps(receipt).encode())


def _record(row: Row, tar: Path, start: int, size: int) -> dict[str, Any]:
    if size:
        packed = row._replace(path=tar.name, offset=None, channel=None)
        return packed._replace(byte_offset=start, byte_size=size).fields()
    try:
        _encoded(row)
    except audio.BadAudio as error:
        warn(f"{row.named(str(error))}. Its row stays in the manifest, and will be skipped.")
    return row.fields()


def _tar_count(index: Index, folder: Path) -> int:
    """It is chosen once for a folder, so that a row stays in its tar."""
    if (folder / SHARD_INFO).exists():
        info, transcripts = shard_info(folder), index.digests["transcripts"]
        if info["format"] > SHARD_FORMAT or info["corpus"]["transcripts"] != transcripts:
            raise UserError(f"{folder} holds shards of another corpus. Give a new folder.")
        if "tars" in info:
            return info["tars"]
        if (folder / "manifest.jsonl").exists():  # which has them all, though one may be gone
            names = {row.path for row in manifest.json_rows(folder / "manifest.jsonl", None)}
            return sum(bool(re.search(r"shard-\d{6}\.tar$", name)) for name in names)
    elif (folder / "manifest.jsonl").exists() or any(folder.glob("shard-*")):
        raise UserError(f"{folder} already has a manifest.jsonl or shards. Give a new folder.")
    seconds = index.records["duration"].sum()
    count = math.ceil(seconds / np.clip(seconds / _TARS, _LEAST_TAR_SECONDS, _MOST_TAR_SECONDS))
    return min(count, len(index))


def write(index: Index, folder: Path) -> None:
    """Write each tar that is missing or out of date, and then the manifest."""
    folder.mkdir(parents=True, exist_ok=True)
    listing, count = folder / "manifest.jsonl", _tar_count(index, folder)
    if Path(index[0].path).resolve() in map(Path.resolve, folder.glob("shard-*.tar")):
        raise UserError(f"{folder} holds the corpus itself. Give a new folder for the shards.")
    shuffled = np.argsort(hash_keys(0, 0, np.arange(len(index))))
    groups = [np.sort(numbers) for numbers in np.array_split(shuffled, count)]
    tars = [folder / f"shard-{number:06}.tar" for number in range(count)]
    busy = f"another process is writing shards to {folder}. Wait for it, or stop it."
    with console.locked(folder / ".lock", busy):
        jobs = [(x, tar, _made_from(index, x)) for x, tar in zip(groups, tars, strict=True)]
        jobs = [job for job in jobs if not _is_done(*job[1:])]
        if listing.exists() and not jobs:
            return say(f"{folder} is already complete.")
        for _, tar, _ in jobs:
            _refuse_loss(index, tar)
        if not outputs.is_replaceable(listing):
            listing.replace(kept := console.unused_name(folder / "manifest-earlier.jsonl"))
            say(f"{listing} may have been edited, and is kept as {kept.name}.")
        listing.unlink(missing_ok=True)  # until it is back, the folder is not read
        outputs.check([listing], overwrite=False)
        info = {"format": SHARD_FORMAT, "corpus": index.digests, "tars": count}
        manifest.write(folder / SHARD_INFO, [info])
        with (
            ThreadPoolExecutor(2 * (os.cpu_count() or 1)) as pool,
            ProgressBar(len(jobs), 0, "sharding", " tars") as bar,
        ):
            for _ in pool.map(lambda job: _write_tar(index, *job), jobs):
                bar.update()
        places = np.zeros((len(index), 3), np.int64)  # the tar, the byte offset and the size
        for number, (numbers, tar) in enumerate(zip(groups, tars, strict=True)):
            places[numbers, 0], places[numbers, 1:] = number, _receipt(tar)["spans"]
        records = (
            _record(index[row], tars[place[0]], *place[1:].tolist())
            for row, place in enumerate(places)
        )
        manifest.write(listing, records)
    bad = np.count_nonzero(places[:, 2] == 0)
    say(
        f"wrote {len(jobs):,} of the {count:,} tars, which hold {len(index) - bad:,} utterances; "
        f"{bad:,} could not be read."
    )
