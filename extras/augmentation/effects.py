"""The effects beyond the defaults of `augment.py`: small functions on a batch, on its device.

To add one, write a function under `@effect`. It gets the utterances chosen for it, which it may
overwrite, and an array of B drawn values for each parameter. What it leaves in the padding is
zeroed. Its randomness must come from `chosen`, so that an utterance fares the same in any batch.

Shapes: B utterances, S samples, T frames, F bins. `x` is (B, S) or (B, T, F): time is always axis
1.
"""

import io
import math
from collections.abc import Callable, Iterator

import numpy as np
import soundfile
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor

from augment import (
    Chosen,
    effect,
    hiss,
    mix,
    on,
    resample,
    specaugment,
    to_uniform,
    zero_bands,
    zero_padding,
    zero_times,
)
from augment_syntax import Parameter
from extras.augmentation import sounds
from model import FRAME_RATE, SAMPLE_RATE

_MOST_WARP_POINTS = 8


def _each(x: Tensor, chosen: Chosen) -> Iterator[Tensor]:
    """Views of the utterances without their padding."""
    return (place[:length] for place, length in zip(x, chosen.lengths.tolist(), strict=True))


def _noise_like(x: Tensor, chosen: Chosen, fill: Callable[..., Tensor]) -> Tensor:
    """It is drawn at each utterance's true length, so padding cannot change it."""
    noise = torch.zeros_like(x)
    generator = torch.Generator("cpu" if x.is_meta else x.device)
    for place, seed in zip(_each(noise, chosen), chosen.uniform(1)[:, 0] * 2**53, strict=True):
        fill(place, generator=generator.manual_seed(int(seed)))
    return noise


def _per_row(x: Tensor, values: ndarray) -> Tensor:
    return on(x, values).view(-1, *[1] * (x.ndim - 1))


def _peak(x: Tensor) -> Tensor:
    return torch.maximum(x.amax(1, keepdim=True), -x.amin(1, keepdim=True)).clamp(min=1e-10)


@effect("signal", rate=Parameter("8000", 1000, SAMPLE_RATE, whole=True))
def _resample(x: Tensor, chosen: Chosen, rate: ndarray) -> Tensor:
    """What is left after going down to `rate` and back: the band under half of it."""
    return resample(x, chosen, np.full(len(x), 100), rate / SAMPLE_RATE)


@effect(
    "signal",
    snr=Parameter("3", -40, 100),
    layers=Parameter("1", 1, 16, whole=True),
    source=sounds.noises,
)
def _overlay(x: Tensor, chosen: Chosen, source: Tensor, snr: ndarray, layers: ndarray) -> Tensor:
    """Mix in `layers` stretches of the source, whose peak is `snr` dB under the speech's."""
    noise = torch.zeros_like(x)
    starts = (chosen.uniform(layers.max()) * len(source)).astype(int).tolist()
    for each, own_starts, count in zip(_each(noise, chosen), starts, layers, strict=True):
        for start in own_starts[:count]:
            for place in range(-start, len(each), len(source)):  # the source goes round
                part = each[max(place, 0) : place + len(source)]
                part += source[max(-place, 0) :][: len(part)]
    peak = _peak(x)
    x.addcmul_(noise, peak / _peak(noise) * _per_row(x, 10 ** (-snr / 20)))
    return x.mul_(peak / _peak(x))


@effect("signal", delay=Parameter("20", 1, 1000), decay=Parameter("10", 0, 100))
def _reverb(x: Tensor, chosen: Chosen, delay: ndarray, decay: ndarray) -> Tensor:
    """The input plus five feedback combs, whose echoes are `delay` ms apart and up."""
    y = x.clone()
    for dry, wet, ms, decibels in zip(
        _each(x, chosen), _each(y, chosen), delay, decay, strict=True
    ):
        for prime in 17, 19, 23, 29, 31:
            comb = dry.clone()
            shift, gain = int(ms * SAMPLE_RATE / 1000 * prime / 17), 10 ** (-decibels / 20)
            while shift < len(comb) and gain > 1e-4:  # each pass doubles the number of echoes
                comb[shift:] = comb[shift:].add(comb[:-shift], alpha=gain)
                shift, gain = 2 * shift, gain * gain
            wet += comb
    return y.mul_(_peak(x) / _peak(y))


@effect("signal", source=sounds.responses)
def _rir(x: Tensor, chosen: Chosen, source: Tensor) -> Tensor:
    """Convolve with a measured room response, without delaying the direct path."""
    responses = source[on(x, (chosen.uniform(1)[:, 0] * len(source)).astype(int))]
    size = x.shape[1] + source.shape[1]
    step = 2 ** (size.bit_length() - 3)
    size = math.ceil(size / step) * step  # the FFT is many times slower at an awkward size
    y = torch.fft.irfft(torch.fft.rfft(x, size) * torch.fft.rfft(responses, size), size)
    y = zero_padding(y[:, sounds.LEAD_SAMPLES :][:, : x.shape[1]], chosen.lengths)
    return y * (_peak(x) / _peak(y))


@effect("workers", bitrate=Parameter("6000", 6000, 256_000, whole=True))
def _codec(x: Tensor, chosen: Chosen, bitrate: ndarray) -> Tensor:
    """A real round trip through Opus, which only a CPU can make."""
    for place, bits in zip(_each(x, chosen), bitrate, strict=True):
        file, level = io.BytesIO(), 1 - (bits - 6000) / 250_000
        soundfile.write(
            file, place.numpy(), SAMPLE_RATE, "OPUS", format="OGG", compression_level=level
        )
        file.seek(0)
        output = torch.from_numpy(soundfile.read(file, len(place), dtype="float32")[0])
        place[: len(output)] = output
    return x


@effect("signal", dbfs=Parameter("3.0103", -120, 60))
def _volume(x: Tensor, chosen: Chosen, dbfs: ndarray) -> Tensor:
    """Set the peak's level, then clip. A full-scale sine is at 3.0103."""
    return x.mul_(_per_row(x, 10 ** ((dbfs - 3.0103) / 20)) / _peak(x)).clamp_(-1, 1)


@effect("signal", n=Parameter("1", 0, 100, whole=True), size=Parameter("50", 0, 10_000))
def _gaps(x: Tensor, chosen: Chosen, n: ndarray, size: ndarray) -> Tensor:
    sizes = np.minimum(np.rint(size * SAMPLE_RATE / 1000), chosen.lengths // 10)
    return zero_times(x, chosen, n, sizes[:, None])


@effect("spectrogram", pitch=Parameter("1.075~0.125", 0.1, 4))
def _pitch(x: Tensor, chosen: Chosen, pitch: ndarray) -> Tensor:
    """Stretch the frequency axis. What comes down from beyond its top is silence."""
    bins = x.shape[2]
    places = (np.arange(bins) / pitch[:, None]).clip(max=bins)[:, None]  # (B, 1, F)
    below = on(x, places.astype(int)).expand_as(x)
    x = F.pad(x, (0, 2))
    return x.gather(2, below).lerp_(x[..., 1:].gather(2, below), on(x, places % 1))


@effect("spectrogram", factor=Parameter("1.1", 0.5, 2), stretches=True)
def _tempo(x: Tensor, chosen: Chosen, factor: ndarray) -> Tensor:
    """Stretch the time axis."""
    places = np.arange(math.ceil((chosen.lengths / factor).max())) * factor[:, None]  # (B, T)
    last, firsts = chosen.lengths[:, None] - 1, np.arange(len(x))[:, None] * x.shape[1]
    before, after = (
        x.flatten(0, 1).index_select(
            0, on(x, (firsts + np.minimum(places.astype(int) + i, last)).ravel())
        )
        for i in (0, 1)
    )
    return before.lerp_(after, on(x, places.reshape(-1, 1) % 1)).unflatten(0, places.shape)


def _bumps(size: int, extents: ndarray, counts: ndarray) -> ndarray:
    """(B, size, points): smooth weights that peak at each inner point and are 0 at the borders."""
    points = np.arange(1, _MOST_WARP_POINTS + 1)
    places = np.arange(size) * ((counts + 1) / np.maximum(extents - 1, 1))[:, None]
    distance = np.abs(places[..., None] - points).clip(max=1)
    return (1 - distance**2 * (3 - 2 * distance)) * (points <= counts[:, None, None])


@effect(
    "spectrogram",
    nt=Parameter("1", 0, _MOST_WARP_POINTS, whole=True),
    nf=Parameter("1", 0, _MOST_WARP_POINTS, whole=True),
    wt=Parameter("0.1", 0, 10),
    wf=Parameter("0", 0, 10),
)
def _warp(x: Tensor, chosen: Chosen, nt: ndarray, nf: ndarray, wt: ndarray, wf: ndarray) -> Tensor:
    """Move `nt` by `nf` inner points by normal draws, and all between them smoothly."""
    frames, bins = x.shape[1:]
    lengths, heights = chosen.lengths, np.full(len(x), bins)
    along, across = on(x, _bumps(frames, lengths, nt)), on(x, _bumps(bins, heights, nf)).mT

    def to_device(places: Tensor, extents: ndarray, counts: ndarray, strength: ndarray) -> Tensor:
        uniforms = torch.from_numpy(chosen.uniform(_MOST_WARP_POINTS**2).clip(1e-6, 1 - 1e-6))
        normal = on(x, torch.special.ndtri(uniforms).numpy())  # which MPS lacks
        moves = normal.view(len(x), _MOST_WARP_POINTS, -1) * _per_row(
            x, strength * extents / (2 * (counts + 1))
        )
        return (
            (along @ moves @ across).add_(places).clamp_(min=0).minimum(_per_row(x, extents - 1.0))
        )

    f = to_device(torch.arange(bins, device=x.device), heights, nf, wf) * (2 / (bins - 1))
    t = to_device(torch.arange(frames, device=x.device)[:, None], lengths, nt, wt) * (
        2 / max(frames - 1, 1)
    )
    return F.grid_sample(x[:, None], torch.stack([f, t], -1).sub_(1), align_corners=True)[:, 0]


@effect(
    "spectrogram", n=Parameter("3", 0, 100, whole=True), size=Parameter("2", 0, 257, whole=True)
)
def _frequency_mask(x: Tensor, chosen: Chosen, n: ndarray, size: ndarray) -> Tensor:
    return zero_bands(x, chosen, n, size[:, None])


@effect(
    "spectrogram",
    n=Parameter("3", 0, 100, whole=True),
    size=Parameter("10", 0, 10_000),
    movable=True,
)
def _time_mask(x: Tensor, chosen: Chosen, n: ndarray, size: ndarray) -> Tensor:
    rate = SAMPLE_RATE if x.ndim == 2 else FRAME_RATE
    return zero_times(x, chosen, n, np.rint(size * rate / 1000)[:, None])


@effect("spectrogram", rate=Parameter("0.05", 0, 1), movable=True)
def _dropout(x: Tensor, chosen: Chosen, rate: ndarray) -> Tensor:
    return x.mul_(_noise_like(x, chosen, Tensor.uniform_).ge_(_per_row(x, rate)))


@effect("features", stddev=Parameter("0.3", -100, 100), movable=True)
def _add(x: Tensor, chosen: Chosen, stddev: ndarray) -> Tensor:
    return x.addcmul_(_noise_like(x, chosen, Tensor.normal_), _per_row(x, abs(stddev)))


@effect("features", stddev=Parameter("0.3", -100, 100), movable=True)
def _multiply(x: Tensor, chosen: Chosen, stddev: ndarray) -> Tensor:
    return x.mul_(_noise_like(x, chosen, Tensor.normal_).mul_(_per_row(x, abs(stddev))).add_(1))


@effect("context", size=Parameter("560~480", 10, 60_000), left=Parameter("2560~1920", 0, 60_000))
def _chunks(x: Tensor, chosen: Chosen, size: ndarray, left: ndarray) -> Tensor:
    """For --streaming: the ms that the encoder takes at a time, and the left context before."""
    return on(x, np.stack([size, left], 1))


@effect(
    "encoder",
    bands=Parameter("2", 0, 20, whole=True),
    band_size=Parameter("64", 0, 1024, whole=True),
    rate=Parameter("0.5", 0, 20),
    size=Parameter("200", 0, 2000),
)
def _encoder_mask(
    x: Tensor, chosen: Chosen, bands: ndarray, band_size: ndarray, rate: ndarray, size: ndarray
) -> Tensor:
    """SpecAugment inside a pretrained encoder, on its channels and its frames."""
    # Those are 20 ms long, where `specaugment` assumes 10: hence the factors of 2.
    band_size = np.minimum(band_size, x.shape[2] // 8)
    return specaugment(x, chosen, bands, band_size, 2 * rate, size / 2)


@effect("spectrogram", voices=Parameter("3~3", 0, 8, whole=True), erases=True)
def _music(x: Tensor, chosen: Chosen, voices: ndarray) -> Tensor:
    """Drums and tunes, or with no `voices` a hiss, in the place of the speech and of its text.

    A model that has trained only on speech takes any sound for words. Each voice is a run of notes,
    whose pace, pitch and tone come from draws between 0 and 1.
    """
    hertz = on(x, np.linspace(1, SAMPLE_RATE / 2, x.shape[2]))
    y = 1e-4 * hiss(x, chosen)
    for voice in range(voices.max()):
        pace, fading, rising = chosen.uniform(3).T[..., None]  # each (B, 1)
        # Each (B, T). A note lasts from 0.1 to 1.3 s, over which its age runs from 0 to 1.
        notes, age = np.divmod(np.arange(x.shape[1]) / (10 + 120 * pace**2), 1)
        keys = mix(chosen.keys[:, None], notes)  # so that each note has draws of its own
        loudness, tone, pitch = (on(x, to_uniform(mix(keys, n)))[..., None] for n in range(3))
        swell = np.minimum((age + 0.02) / (rising**3 + 1e-3), 1) ** 2  # struck, or bowed
        level = on(x, swell * np.exp(-10 * fading * age) * (voice < voices[:, None]))[..., None]
        band = 1 / (1 + (hertz / (200 * 30**tone)).log() ** 4)  # somewhere from 200 to 6,000 Hz
        if voice % 3 == 2:  # a drum is noise
            sound = hiss(x, chosen)
        else:  # a tune has only what is near a multiple of its pitch, each with a gain of its own
            pitch = 60 * 15**pitch  # up to 900 Hz
            multiples = (hertz / pitch).round().clamp(min=1)  # (B, T, F), and at most 133
            timbre = on(x, 100 * 30 ** -chosen.uniform(134))[:, None]
            gains = timbre.take_along_dim(multiples.long(), 2)
            sound = gains / (1 + ((hertz - pitch * multiples) / 35) ** 6)
        y += sound * band * level * 100**-loudness
    return y
