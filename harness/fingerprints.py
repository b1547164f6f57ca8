"""Knowing an utterance by its sound, as names, paths and transcripts change.

A fingerprint is six numbers: the length in centiseconds, a hash of the recording, the start in that
(-1 for the whole), and 96 bits from the sound. One of zeros is of no utterance. Checkpoints store
them, so `_numbers` is a part of the format.

Some codecs put silence before the sound. So an utterance that is read gets two, in one row of
twelve numbers: as it is, and without that delay. Most have no delay, and the two are equal.
"""

import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

import audio
import augment
import data
import media
from console import ProgressBar
from harness import workers
from manifest import Index, Row, Selection
from model import SAMPLE_RATE
from processes import cores

_BITS, _MOST_DIFFERING_BITS = 96, 18  # unrelated sounds differ in 48, give or take 5
SLACK_CENTISECONDS = 10  # durations get rounded, and codecs pad
_DELAYS = {"aac": 1024, "ac3": 256, "eac3": 256, "mp2": 481, "mp3": 1105}  # samples, at its rate


def no_fingerprints(count: int, width: int = 12) -> np.ndarray:
    return np.zeros((count, width), np.int32)


def read_leniently(row: Row) -> tuple[Tensor | None, np.ndarray, str]:
    """An utterance's wave, or None, its fingerprint and its problem, such as a wrong duration."""
    problem = row.problem
    try:
        if not problem:
            try:
                wave = audio.read(row.clip)
            except audio.WrongDuration as error:
                if not 0 < error.seconds < (row.duration or 0) + 60:
                    raise
                wave, problem = audio.convert(*audio.decode(row.clip, strict=False)), str(error)
            if len(wave):
                return wave, fingerprint(row, wave), problem
    except audio.BadAudio as error:
        problem = str(error)
    return None, no_fingerprints(1)[0], problem


@cache
def _random_signs() -> np.ndarray:
    keys = augment.hash_keys(0, 0, np.arange(30 * SAMPLE_RATE))
    return np.where(keys >> 63, 1, -1).astype("f4").reshape(-1, _BITS)


@lru_cache(maxsize=4096)
def _of_recording(whole: audio.Clip, size: int, _changed_at: int) -> tuple[int, int]:
    """A hash of a file's size, first bytes and middle, and its codec's delay in our samples."""
    count, delay = min((size + 1) // 2, 1 << 15), 0
    parts = (
        whole._replace(byte_offset=whole.byte_offset + x, byte_size=count) for x in (0, size // 2)
    )
    sample = b"".join(map(audio.file_bytes, parts))
    # With no container, nothing has noted the delay for the decoder to take out.
    if media.FRAME_START.match(sample) or whole.path.lower().endswith(".aac"):
        with audio.open_audio(whole) as file:
            codec = getattr(file, "codec", "").removesuffix("float")
            delay = round(_DELAYS.get(codec, 0) * SAMPLE_RATE / file.samplerate)
    return zlib.crc32(sample, size % 2**32), delay


def _sound_bits(wave: np.ndarray) -> np.ndarray:
    """Each bit is the sign of a sum of samples with random signs (SimHash; Charikar, 2002).

    So the more alike two waves are, the fewer bits differ, and a lossy codec changes few.
    """
    wave = np.pad(wave - wave.mean(), (0, -len(wave) % _BITS))
    signs = _random_signs()[: len(wave) // _BITS]
    blocks = wave[: signs.size].reshape(signs.shape)
    # The louder blocks all count alike, or one beep that many utterances begin with would decide.
    levels = np.abs(blocks).mean(1)
    weights = 1 / np.maximum(levels, np.sort(levels)[2 * len(levels) // 3] + 1e-9)
    return np.packbits(np.einsum("b,bs,bs->s", weights, blocks, signs) > 0).view("<i4")


def _numbers(row: Row, file: int, wave: Tensor) -> list[int]:
    centiseconds = max(round(100 * len(wave) / SAMPLE_RATE), 1)
    start = -1 if row.offset is None else round(100 * row.offset)
    return [centiseconds, (file + (row.channel or 0)) % 2**31, start, *_sound_bits(wave.numpy())]


def fingerprint(row: Row, wave: Tensor) -> np.ndarray:
    """(12,). It raises `BadAudio` if the file has gone since the wave was read."""
    with audio.as_bad_audio():
        status = os.stat(row.path)
    whole = audio.Clip(row.path, byte_offset=row.byte_offset, byte_size=row.byte_size)
    file, delay = _of_recording(whole, row.byte_size or status.st_size, status.st_mtime_ns)
    as_it_is = _numbers(row, file, wave)
    undelayed = _numbers(row, file, wave[delay:]) if 0 < delay < len(wave) else as_it_is
    return np.array(as_it_is + undelayed, np.int32)


def are_alike(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Of the same utterances at two times: do most of those that both have still sound the same?"""
    both = np.flatnonzero((ours[:, 0] > 0) & (theirs[:, 0] > 0))[:10_000]
    differing = (
        np.bitwise_count((ours[both, x + 3 : x + 6] ^ theirs[both, 3:6]).view("u4")).sum(1)
        for x in range(0, ours.shape[1], 6)
    )
    return bool(4 * np.sum(np.min([*differing], 0) > _MOST_DIFFERING_BITS) <= len(both))


class FingerprintSet:
    """Many fingerprints, in rows of one or two, sorted so that each is compared with few."""

    def __init__(self, fingerprints: np.ndarray) -> None:
        self._each_row = fingerprints.shape[1] // 6
        self._all = every = fingerprints.reshape(-1, 6)
        real = np.flatnonzero(every[:, 0]).astype(np.uint32)
        self._by_length = real[np.argsort(every[real, 0])]
        self._by_recording = real[np.argsort(every[real, 1])]
        self._lengths, self._recordings = every[self._by_length, 0], every[self._by_recording, 1]
        # Side by side, so that even a corpus of equal lengths is quickly gone through.
        self._first_bits = every[self._by_length, 3:5].copy().view("u8").ravel()

    def _sounding_like(self, wanted: np.ndarray) -> np.ndarray:
        limits = np.array([-SLACK_CENTISECONDS, SLACK_CENTISECONDS + 1], "i4") + wanted[0]
        first, last = self._lengths.searchsorted(limits)
        differing = np.bitwise_count(self._first_bits[first:last] ^ wanted[3:5].copy().view("u8"))
        alike = self._by_length[first + np.flatnonzero(differing <= _MOST_DIFFERING_BITS)]
        differing = np.bitwise_count((self._all[alike, 3:] ^ wanted[3:]).view("u4")).sum(1)
        return alike[differing <= _MOST_DIFFERING_BITS]

    def _overlapping(self, wanted: np.ndarray) -> np.ndarray:
        """Stretches of its recording that share the middle of either with it."""
        length, _, start = wanted[:3].tolist()
        first, last = (self._recordings.searchsorted(wanted[1], side) for side in ("left", "right"))
        beside = self._by_recording[first:last]
        lengths, _, starts = self._all[beside, :3].T
        distances = abs(starts + lengths / 2 - (start + length / 2))  # between their middles
        # Of two whole files only the sound counts, as among millions some hashes are equal.
        overlaps = (distances < np.maximum(lengths, length) / 2) & (np.maximum(starts, start) >= 0)
        return beside[overlaps]

    def matches(self, wanted: np.ndarray) -> np.ndarray:
        """The rows that are of the same utterance."""
        if not wanted[0]:
            return np.zeros(0, int)
        found = [self._overlapping(wanted[:6]), self._sounding_like(wanted[:6])]
        if len(wanted) > 6 and wanted[:6].tolist() != wanted[6:].tolist():
            found.append(self._sounding_like(wanted[6:]))
        return np.unique(np.concatenate(found) // self._each_row)

    def __contains__(self, wanted: np.ndarray) -> bool:
        return len(self.matches(wanted)) > 0

    def have(self, fingerprints: np.ndarray) -> np.ndarray:
        return np.array([each in self for each in fingerprints], bool)


@dataclass
class _Fingerprinting(Dataset):
    index: Index

    def __getitem__(self, numbers: np.ndarray) -> np.ndarray:
        with ThreadPoolExecutor(data.READS_IN_FLIGHT) as pool:
            read = pool.map(read_leniently, map(self.index.__getitem__, numbers))
            return np.stack([found for _, found, _ in read])


def fingerprints_of(rows: Selection) -> np.ndarray:
    """(N, 12). Other processes read, so that a file which crashes its decoder is an error."""
    _, firsts, clip_of_row = np.unique(_clip_keys(rows), return_index=True, return_inverse=True)
    jobs = [rows.ids[firsts[start : start + 64]] for start in range(0, len(firsts), 64)]
    fingerprints = [no_fingerprints(0)]
    with (
        workers.load(
            _Fingerprinting(rows.index), jobs, min(len(jobs), cores(), 8), torch.device("cpu")
        ) as loaded,
        ProgressBar(len(firsts), name="fingerprinting", unit=" utterances") as bar,
    ):
        for some in loaded:
            fingerprints.append(some)
            bar.update(len(some))
    return np.concatenate(fingerprints)[clip_of_row]


def _clip_keys(rows: Selection) -> np.ndarray:
    """Equal where a corpus lists one clip several times."""
    keys = rows.column("file").astype("u8") << 32 | rows.column("text")
    for name in "offset", "duration", "byte_offset":
        keys = augment.mix(keys, rows.column(name).view("u8"))
    return augment.mix(keys, rows.column("channel") + 1)


def distinct(rows: Selection) -> Selection:
    """With each clip once, however often it is listed."""
    keys = _clip_keys(rows)
    if np.diff(np.sort(keys)).all():  # which is much the faster, and as a rule is so
        return rows
    return rows.where(np.sort(np.unique(keys, return_index=True)[1]))
