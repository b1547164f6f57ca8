"""People's audio files into one form: mono float32 at 16 kHz.

A clip is a whole file, a stretch of one, or a byte range in a tar. Whatever is wrong with it
becomes a `BadAudio` that says why, so that a caller can name the row and go on.
`runtime/decoders.py` chooses the library that reads it.
"""

import io
import math
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import lru_cache
from typing import BinaryIO, NamedTuple, TypeVar

import numpy as np
import soundfile
import torch
import torch.nn.functional as F
from torch import Tensor

from runtime import decoders
from runtime.decoders import BadAudio as BadAudio
from runtime.filters import filter_margin as filter_margin
from runtime.filters import sinc_filters as sinc_filters

SAMPLE_RATE = 16_000
HOP_SAMPLES = 160
FRAME_RATE = SAMPLE_RATE // HOP_SAMPLES
LONGEST_SECONDS = 1800  # of one utterance: attention's time grows with the square of it
MISSING = "is missing"  # the problem of a file that is not there

_Lengths = TypeVar("_Lengths", int, np.ndarray, Tensor)


class WrongDuration(BadAudio):
    """The audio can be read, but is not as long as its row says."""

    seconds = 0.0  # how long it is


class Clip(NamedTuple):
    path: str
    offset: float | None = None  # seconds; None is the whole file, whatever `duration` says
    duration: float | None = None
    byte_offset: int = 0
    byte_size: int = 0  # above 0 for a member of a tar
    channel: int | None = None  # from 0; None is all of them, mixed


def frame_count(samples: _Lengths) -> _Lengths:
    """A frame is centred on every 160th sample, so even an empty clip has one."""
    return samples // HOP_SAMPLES + 1


class Framing(NamedTuple):
    """Where an encoder's output frames lie in the audio."""

    hop_samples: int
    window_samples: int = 0  # that the first frame needs, if the encoder does not pad

    def frames(self, samples: _Lengths) -> _Lengths:
        return (samples - self.window_samples) // self.hop_samples + 1


def file_bytes(clip: Clip) -> bytes:
    """The encoded file, or the member of the tar. No handle stays open, however many tars."""
    with open(clip.path, "rb") as file:
        file.seek(clip.byte_offset)
        return file.read(clip.byte_size or -1)


def _source(clip: Clip | BinaryIO) -> tuple[str | BinaryIO, int]:
    """What to open, and its size."""
    if not isinstance(clip, Clip):
        size = clip.seek(0, os.SEEK_END)
        clip.seek(0)
        return clip, size
    status = os.stat(clip.path)
    if not stat.S_ISREG(status.st_mode):  # reading a pipe or a device might never end
        raise BadAudio("is not a regular file")
    if status.st_size < max(1, clip.byte_offset + clip.byte_size):
        raise BadAudio("is cut short. Copy it again" if status.st_size else "is empty")
    if clip.byte_size:
        return io.BytesIO(file_bytes(clip)), clip.byte_size
    return clip.path, status.st_size


@contextmanager
def _opened(clip: Clip | BinaryIO) -> Iterator[soundfile.SoundFile | decoders.FFmpeg]:
    offset, channel = (clip.offset, clip.channel) if isinstance(clip, Clip) else (None, None)
    try:
        with decoders.opened(*_source(clip), seeking=bool(offset)) as file:
            if not 1000 <= file.samplerate <= 768_000:
                raise BadAudio(f"claims a rate of {file.samplerate} Hz. Export it again")
            if channel and channel >= max(file.channels, 2):  # some call a mono file's channel 1
                raise BadAudio(f"has no channel {channel}. Count its {file.channels} from 0")
            yield file
    except FileNotFoundError:
        raise BadAudio(MISSING) from None
    except (OSError, ValueError) as error:
        raise BadAudio(f"cannot be opened ({error})") from None


def measure(clip: Clip) -> float:
    """Seconds from the clip's offset to the end of its file, found without decoding it."""
    with _opened(clip) as file:
        seconds = file.frames / file.samplerate - (clip.offset or 0)
    if seconds <= 0:
        raise BadAudio("ends before the row's offset" if clip.offset else "holds no audio")
    return seconds


def header_seconds(path: str | BinaryIO) -> float:
    with _opened(Clip(path) if isinstance(path, str) else path) as file:
        return file.frames / file.samplerate


def rate(clip: Clip) -> int:
    with _opened(clip) as file:
        return file.samplerate


def channel_count(path: str | BinaryIO) -> int:
    with _opened(Clip(path) if isinstance(path, str) else path) as file:
        return file.channels


def _check_duration(clip: Clip, seconds: float) -> None:
    """A duration may be rounded, but speech must never be cut from its transcript unnoticed."""
    if clip.duration and abs(seconds - clip.duration) > 0.25 + 0.02 * seconds:
        error = WrongDuration(
            f"does not last as long as its row says ({seconds:.2f} s, not {clip.duration:g} s). "
            "Correct the duration, add an `offset` for part of a file, or copy a cut file again"
        )
        if 500 < clip.duration / max(seconds, 1e-9) < 2000:
            error = WrongDuration("has its duration in milliseconds. Give seconds")
        error.seconds = seconds
        raise error


def check_header(clip: Clip) -> None:
    seconds = measure(clip)
    _check_duration(clip, seconds if clip.offset is None else min(seconds, clip.duration or 0))


def _next_samples(
    file: soundfile.SoundFile | decoders.FFmpeg, count: int, channel: int | None
) -> np.ndarray:
    samples = file.read(count, dtype="float32", always_2d=True)
    if not np.isfinite(samples.sum()):
        raise BadAudio("holds samples that are not numbers. Export it again")
    return samples if channel is None or file.channels == 1 else samples[:, [channel]]


def decode(clip: Clip, strict: bool = True) -> tuple[np.ndarray, int]:
    """The samples as stored, (S, channels), and their rate. Strict: the duration must be right."""
    with _opened(clip) as file:
        rate, start = file.samplerate, round((clip.offset or 0) * file.samplerate)
        if start and isinstance(file, soundfile.SoundFile) and start >= file.frames:
            raise BadAudio("ends before the row's offset")
        seconds = clip.duration or math.inf
        if clip.offset is None:  # a second's row must not make us read half an hour
            seconds = 1.1 * seconds + 1 if strict else math.inf
        if seconds > LONGEST_SECONDS:
            if file.frames - start > LONGEST_SECONDS * rate:
                raise BadAudio(f"is over {LONGEST_SECONDS} s long. Cut it into rows with `offset`")
            seconds = (file.frames - start) / rate + 1
        if start:
            file.seek(start)
        samples = _next_samples(file, round(seconds * rate), clip.channel)
        if strict and clip.offset is None and len(samples) == round(seconds * rate):
            _check_duration(clip, file.frames / rate)
    if not len(samples) and (strict or start):
        raise BadAudio("ends before the row's offset" if start else "holds no audio")
    if strict:
        _check_duration(clip, len(samples) / rate)
    return samples, rate


def _mono(samples: np.ndarray) -> Tensor:
    channels = samples.shape[1]
    if channels == 1:
        return torch.from_numpy(samples[:, 0])
    # A channel that was wired the wrong way round would cancel the first, so it is turned over.
    some = np.ascontiguousarray(samples[::16].T)
    energies = np.einsum("cs,cs->c", some, some)
    is_inverted = some @ some[0] < -0.5 * np.sqrt(energies * energies[0])
    return torch.from_numpy(samples @ (np.where(is_inverted, -1, 1) / channels).astype("f4"))


def _ratio(rate: int) -> tuple[int, int]:
    """Exact for every usual rate. For an odd one, an error under 0.1% keeps the filter small."""
    return Fraction(rate, SAMPLE_RATE).limit_denominator(640).as_integer_ratio()


def convert(samples: np.ndarray, rate: int) -> Tensor:
    """(S, channels) at any rate to (S,) at 16 kHz."""
    return resample(_mono(samples), *_ratio(rate))


def read(clip: Clip) -> Tensor:
    return convert(*decode(clip))


def stream(path: str | BinaryIO, channel: int | None = None) -> Iterator[Tensor]:
    """What `read` would give, ten seconds at a time, for a file of any length."""
    with _opened(Clip(path) if isinstance(path, str) else path) as file:
        take, give = _ratio(file.samplerate)
        blocks = math.ceil(filter_margin(min(1, give / take)) / take)  # that the filter reaches
        held = torch.zeros(blocks * take)
        count = take * math.ceil(10 * file.samplerate / take)
        if channel is not None and not 0 <= channel < file.channels:
            raise BadAudio(f"has no channel {channel}. Count its {file.channels} from 0")
        if isinstance(file, soundfile.SoundFile):
            file.seekable = bool  # it would seek after each read, which puts a click in an MP3
        while len(samples := _next_samples(file, count, channel)) == count:
            held = torch.cat([held, _mono(samples)])
            yield resample(held, take, give)[blocks * give : -blocks * give]
            held = held[-2 * blocks * take :]
        yield resample(torch.cat([held, _mono(samples)]), take, give)[blocks * give :]


@lru_cache(maxsize=32)
def _filter(take: int, give: int) -> tuple[Tensor, int]:
    band = min(1, give / take)  # under the lower of the two Nyquist frequencies
    margin = filter_margin(band)
    ratio = torch.tensor([take / give]), torch.tensor([band])
    return sinc_filters(*ratio, give, margin, take + 2 * margin)[0], margin


def resample(wave: Tensor, take: int, give: int) -> Tensor:
    """Give `give` samples for every `take`, as matrix products over blocks of the wave."""
    if take == give:
        return wave
    length = -(-len(wave) * give // take)
    together = -(-32 // give)  # a product with very few columns is slow
    take, give = take * together, give * together
    matrix, margin = _filter(take, give)
    pieces, count = matrix.split(take), -(-length // give)
    blocks = F.pad(wave, (margin, (count + len(pieces)) * take - margin - len(wave))).view(-1, take)
    result = blocks[:count] @ pieces[0]
    for later, piece in enumerate(pieces[1:], 1):  # the filter reaches into the following blocks
        result.addmm_(blocks[later : later + count, : len(piece)], piece)
    return result.flatten()[:length]
