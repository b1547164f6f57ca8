"""People's audio files into one form: mono float32 at 16 kHz.

A clip is a whole file, a stretch of one, or a byte range in a tar. Whatever is wrong with it
becomes a `BadAudio` that says why, so that a caller can name the row and go on.

`media.py` opens it, with soundfile or with FFmpeg.
"""

import math
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import soundfile
import torch
import torch.nn.functional as F
from torch import Tensor

import media
from console import needs
from media import BadAudio

SAMPLE_RATE = 16_000  # as in model.py
LONGEST_SECONDS = 1800  # of one utterance: attention's time grows with the square of it
_ZERO_CROSSINGS, _ROLLOFF = 12, 0.97  # of the resampling filter, on each side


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


def file_bytes(clip: Clip) -> bytes:
    """The encoded file, or the member of the tar. No handle stays open, however many tars."""
    with as_bad_audio(), open(clip.path, "rb") as file:
        file.seek(clip.byte_offset)
        return file.read(clip.byte_size or -1)


@contextmanager
def as_bad_audio() -> Iterator[None]:
    """Within this, any failure to read a file is a `BadAudio`."""
    try:
        yield
    except FileNotFoundError:
        raise BadAudio("is missing") from None
    except ModuleNotFoundError as error:
        raise BadAudio(f"is damaged, or {needs(error)}") from None
    except soundfile.LibsndfileError as error:
        raise BadAudio(f"cannot be decoded ({error.error_string}). Copy it again") from None
    except (OSError, ValueError) as error:
        raise BadAudio(f"cannot be opened ({error})") from None


def _source(clip: Clip | BinaryIO) -> str | bytes:
    """A path, or the contents of a file."""
    if not isinstance(clip, Clip):
        clip.seek(0)
        return clip.read()
    if re.search(r"\.ark:\d+(\[.*\])?$", clip.path):
        raise BadAudio("is in a Kaldi archive, which is not read. List the recordings themselves")
    status = os.stat(clip.path)
    if not stat.S_ISREG(status.st_mode):  # reading a pipe or a device might never end
        raise BadAudio("is not a regular file")
    if status.st_size < max(1, clip.byte_offset + clip.byte_size):
        raise BadAudio("is cut short. Copy it again" if status.st_size else "is empty")
    return file_bytes(clip) if clip.byte_size else clip.path


@contextmanager
def open_audio(clip: Clip | BinaryIO) -> Iterator[Any]:
    """As a `soundfile.SoundFile`, with `samplerate`, `channels`, `frames`, `seek` and `read`."""
    offset, channel = (clip.offset, clip.channel) if isinstance(clip, Clip) else (None, None)
    with as_bad_audio(), media.open_file(_source(clip), bool(offset)) as file:
        if not 1000 <= file.samplerate <= 768_000:
            raise BadAudio(f"claims a rate of {file.samplerate} Hz. Export it again")
        if channel and channel >= file.channels:
            raise BadAudio(f"has no channel {channel}. Its last is {file.channels - 1}")
        yield file


def channel_count(clip: Clip) -> int:
    """0 for a file that cannot be read, which its rows will say."""
    with suppress(BadAudio), open_audio(clip) as file:
        return file.channels
    return 0


def _too_late(clip: Clip, file_seconds: float) -> BadAudio:
    if not clip.offset:
        return BadAudio("holds no audio")
    return BadAudio(
        f"is {file_seconds:.1f} s long, and the row starts at {clip.offset:,g} s. See that it is "
        "the right recording, and that its times are in seconds"
    )


def measure(clip: Clip) -> float:
    """Seconds from the clip's offset to the end of its file, found without decoding it."""
    with open_audio(clip) as file:
        file_seconds = file.frames / file.samplerate
    if file_seconds <= (clip.offset or 0):
        raise _too_late(clip, file_seconds)
    return file_seconds - (clip.offset or 0)


def _check_duration(clip: Clip, seconds: float) -> None:
    """A duration may be rounded, but speech must never be cut from its transcript unnoticed."""
    if clip.duration and abs(seconds - clip.duration) > 0.25 + 0.02 * seconds:
        error = WrongDuration(
            f"does not last as long as its row says ({seconds:.2f} s, not {clip.duration:g} s). "
            "Correct the duration, add an `offset` for part of a file, or copy a cut file again"
        )
        if clip.offset is None and 500 < clip.duration / max(seconds, 1e-9) < 2000:
            error = WrongDuration("has its duration in milliseconds. Give seconds")
        error.seconds = seconds
        raise error


def check_header(clip: Clip) -> None:
    seconds = measure(clip)
    _check_duration(clip, seconds if clip.offset is None else min(seconds, clip.duration or 0))


def check_samples(samples: np.ndarray) -> None:
    """Floats may be on the scale of 32-bit integers. Any beyond it would overflow the features."""
    if not -(2**32) < samples.min(initial=0) <= samples.max(initial=0) < 2**32:
        raise BadAudio("holds samples that are not numbers, or are far too large. Export it again")


def next_samples(file: Any, count: int, channel: int | None) -> np.ndarray:
    samples = file.read(count, dtype="float32", always_2d=True)
    check_samples(samples)
    return samples if channel is None else samples[:, [channel]]


def decode(clip: Clip, strict: bool = True) -> tuple[np.ndarray, int]:
    """The samples as stored, (S, channels), and their rate. Strict: the duration must be right."""
    with open_audio(clip) as file:
        rate, start = file.samplerate, round((clip.offset or 0) * file.samplerate)
        if start and start >= file.frames:
            raise _too_late(clip, file.frames / rate)
        seconds = clip.duration or math.inf
        if clip.offset is None:  # a second's row must not make us read half an hour
            seconds = 1.1 * seconds + 1 if strict else math.inf
        if seconds > LONGEST_SECONDS:
            if file.frames - start > LONGEST_SECONDS * rate:
                raise BadAudio(f"is over {LONGEST_SECONDS} s long. Cut it into rows with `offset`")
            seconds = (file.frames - start) / rate + 1
        if start:
            file.seek(start)
        samples = next_samples(file, round(seconds * rate), clip.channel)
        if strict and clip.offset is None and len(samples) == round(seconds * rate):
            _check_duration(clip, file.frames / rate)
    if strict and not len(samples):
        raise BadAudio("holds no audio")
    if strict:
        _check_duration(clip, len(samples) / rate)
    return samples, rate


def mono(samples: np.ndarray) -> Tensor:
    channels = samples.shape[1]
    if channels == 1:
        return torch.from_numpy(samples[:, 0])
    # A channel that was wired the wrong way round would cancel the first, so it is turned over.
    some = np.ascontiguousarray(samples[::16].T)
    energies = np.einsum("cs,cs->c", some, some)
    is_inverted = some @ some[0] < -0.5 * np.sqrt(energies * energies[0])
    return torch.from_numpy(samples @ (np.where(is_inverted, -1, 1) / channels).astype("f4"))


def ratio(rate: int) -> tuple[int, int]:
    """Exact for every usual rate. For an odd one, an error under 0.1% keeps the filter small."""
    return Fraction(rate, SAMPLE_RATE).limit_denominator(640).as_integer_ratio()


def convert(samples: np.ndarray, rate: int) -> Tensor:
    """(S, channels) at any rate to (S,) at 16 kHz."""
    return resample(mono(samples), *ratio(rate))


def read(clip: Clip | str | os.PathLike) -> Tensor:
    """(S,) at 16 kHz, from a clip or from a file's path."""
    return convert(*decode(clip if isinstance(clip, Clip) else Clip(os.fspath(clip))))


# Resampling, by a windowed sinc filter. The `speed` effect uses the same one.


def filter_margin(band: float) -> int:
    """How many samples to each side it takes to keep only this lowest share of the spectrum."""
    return math.ceil(_ZERO_CROSSINGS / band)


def sinc_filters(steps: Tensor, bands: Tensor, give: int, margin: int, size: int) -> Tensor:
    """(B, size, give): matrices that read `give` samples, `steps` apart, from one block."""
    steps, bands = steps[:, None, None], bands[:, None, None]
    inputs = torch.arange(size, device=steps.device)[:, None] - margin
    crossings = (inputs - torch.arange(give, device=steps.device) * steps) * bands
    window = crossings * (torch.pi / 2 / _ZERO_CROSSINGS)
    window = window.clamp_(-torch.pi / 2, torch.pi / 2).cos_().square_()
    angles = crossings.mul_(_ROLLOFF * torch.pi).abs_().clamp_(min=1e-6)
    return angles.sin().div_(angles).mul_(window).mul_(_ROLLOFF * bands)  # torch.sinc is far slower


@lru_cache(maxsize=32)
def _filter(take: int, give: int) -> tuple[Tensor, int]:
    band = min(1, give / take)  # under the lower of the two Nyquist frequencies
    margin = filter_margin(band)
    steps, bands = torch.tensor([take / give]), torch.tensor([band])
    return sinc_filters(steps, bands, give, margin, take + 2 * margin)[0], margin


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


def harmonics(bins: int, pitch_hz: Tensor, width_hz: Tensor, falloff: Tensor) -> Tensor:
    """(..., bins): spectra of power 1, with a peak of height n**-falloff at n times the pitch."""
    hertz = torch.linspace(0, SAMPLE_RATE / 2, bins, device=pitch_hz.device)
    pitch_hz = pitch_hz.clamp(max=SAMPLE_RATE / 2)[..., None]
    n = (hertz / pitch_hz).round().clamp(min=1)  # of the nearest peak
    distance = (hertz - n * pitch_hz) / width_hz[..., None]
    spectra = n ** -falloff[..., None] / (1 + distance**6)
    return spectra / spectra.sum(-1, keepdim=True)
