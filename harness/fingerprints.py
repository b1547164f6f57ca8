"""Knowing an utterance by its sound, as names, paths and transcripts change.

A fingerprint is six numbers: the length in centiseconds, a hash of the recording, the start in that
(-1 for the whole), and 96 bits from the sound. One of zeros is of no utterance. Checkpoints store
them, so `fingerprint` is a part of the format.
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
from console import ProgressBar
from harness import workers
from manifest import Index, Row, Selection
from model import SAMPLE_RATE
from processes import cores

_BITS, _MOST_DIFFERING_BITS = 96, 18  # unrelated sounds differ in 48, give or take 5
SLACK_CENTISECONDS = 10  # durations get rounded, and codecs pad


def no_fingerprints(count: int) -> np.ndarray:
    return np.zeros((count, 6), np.int32)


def read_leniently(row: Row) -> tuple[Tensor | None, str]:
    """An utterance's wave, or None, and its problem. A wrong duration is only named."""
    if row.problem:
        return None, row.problem
    try:
        try:
            return audio.read(row.clip), ""
        except audio.WrongDuration as error:
            is_wanted = error.seconds < (row.duration or 0) + 60
            wave = audio.convert(*audio.decode(row.clip, strict=False)) if is_wanted else None
            return (wave if wave is not None and len(wave) else None), str(error)
    except audio.BadAudio as error:
        return None, str(error)


@cache
def _random_signs() -> np.ndarray:
    keys = augment.hash_keys(0, 0, np.arange(30 * SAMPLE_RATE))
    return np.where(keys >> 63, 1, -1).astype("f4").reshape(-1, _BITS)


@lru_cache(maxsize=4096)
def _recording_hash(path: str, start: int, size: int) -> int:
    """Of a file's size, its first bytes and some from its middle."""
    count = min((size + 1) // 2, 1 << 15)
    parts = (audio.Clip(path, byte_offset=start + x, byte_size=count) for x in (0, size // 2))
    return zlib.crc32(b"".join(map(audio.file_bytes, parts)), size % 2**32)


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


def fingerprint(row: Row, wave: Tensor) -> np.ndarray:
    centiseconds = max(round(100 * len(wave) / SAMPLE_RATE), 1)
    file = _recording_hash(row.path, row.byte_offset, row.byte_size or os.path.getsize(row.path))
    recording = (file + (row.channel or 0)) % 2**31
    start = -1 if row.offset is None else round(100 * row.offset)
    return np.array([centiseconds, recording, start, *_sound_bits(wave.numpy())], np.int32)


class FingerprintSet:
    """Many fingerprints, sorted so that a fingerprint is compared with few."""

    def __init__(self, fingerprints: np.ndarray) -> None:
        self._fingerprints, real = fingerprints, np.flatnonzero(fingerprints[:, 0])
        self._by_length = real[np.argsort(fingerprints[real, 0])]
        self._by_recording = real[np.argsort(fingerprints[real, 1])]
        self._lengths, self._recordings = (
            fingerprints[self._by_length, 0],
            fingerprints[self._by_recording, 1],
        )

    def matches(self, wanted: np.ndarray) -> np.ndarray:
        """The places of those that sound like it, or that share the middle of either with it."""
        length, _, start = wanted[:3].tolist()
        if not length:
            return np.zeros(0, int)
        limits = np.array([length - SLACK_CENTISECONDS, length + SLACK_CENTISECONDS + 1], "i4")
        first, last = self._lengths.searchsorted(limits)
        alike = self._by_length[first:last]
        differing = np.bitwise_count((self._fingerprints[alike, 3:] ^ wanted[3:]).view("u4")).sum(1)
        alike = alike[differing <= _MOST_DIFFERING_BITS]
        first, last = (self._recordings.searchsorted(wanted[1], side) for side in ("left", "right"))
        beside = self._by_recording[first:last]
        lengths, _, starts = self._fingerprints[beside, :3].T
        distances = abs(starts + lengths / 2 - (start + length / 2))  # between their middles
        # Of two whole files only the sound counts, as among millions some hashes are equal.
        overlaps = (distances < np.maximum(lengths, length) / 2) & (np.maximum(starts, start) >= 0)
        return np.union1d(alike, beside[overlaps])

    def __contains__(self, wanted: np.ndarray) -> bool:
        return len(self.matches(wanted)) > 0

    def have(self, fingerprints: np.ndarray) -> np.ndarray:
        return np.array([each in self for each in fingerprints], bool)


@dataclass
class _Fingerprinting(Dataset):
    index: Index

    def __getitem__(self, numbers: np.ndarray) -> np.ndarray:
        def of_row(row: Row) -> np.ndarray:
            wave, _ = read_leniently(row)
            return no_fingerprints(1)[0] if wave is None else fingerprint(row, wave)

        with ThreadPoolExecutor(data.READS_IN_FLIGHT) as pool:
            return np.stack(list(pool.map(of_row, map(self.index.__getitem__, numbers))))


def fingerprints_of(rows: Selection) -> np.ndarray:
    """(N, 6). Other processes read, so that a file which crashes its decoder is an error."""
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
    return rows.where(np.sort(np.unique(_clip_keys(rows), return_index=True)[1]))
