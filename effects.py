"""The effects of the augmentation language: small functions on a batch, on the training device.

To add one, write a function under `@_effect`. It gets the rows chosen for it, which it may
overwrite, and an array of B drawn values for each key. What it leaves in the padding is zeroed.
Its randomness must come from `rows`, so that a row fares the same in any batch.

Shapes: B rows, S samples, T frames, F bins. `x` is (B, S) or (B, T, F): time is always axis 1.
"""

import io
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import soundfile
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor

import sounds
from audio import FRAME_RATE, SAMPLE_RATE, filter_margin, sinc_filters

_MOST_WARP_POINTS = 8


def mix(keys: ndarray, salt: int | ndarray) -> ndarray:
    """New 64-bit keys, unrelated to the old ones and to those of any other salt (SplitMix64)."""
    x = keys + (np.array(salt, np.uint64, ndmin=1) + 1) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def uniform(keys: ndarray) -> ndarray:
    return (keys >> 11) * 2.0**-53


@dataclass
class Rows:
    """The lengths of the rows chosen for an effect, and their own randomness."""

    lengths: ndarray
    keys: ndarray

    def uniform(self, count: int) -> ndarray:
        """(B, count) fresh draws from [0, 1). A larger count only adds columns."""
        self.keys = mix(self.keys, 0)
        return uniform(mix(self.keys[:, None], np.arange(1, count + 1)))

    def each(self, x: Tensor) -> Iterator[Tensor]:
        """Views of the rows without their padding."""
        return (row[:length] for row, length in zip(x, self.lengths.tolist(), strict=True))

    def noise(self, x: Tensor, fill: Callable[..., Tensor]) -> Tensor:
        """Shaped like `x`, but drawn at each row's true length, so padding cannot change it."""
        noise = torch.zeros_like(x)
        generator = torch.Generator("cpu" if x.is_meta else x.device)
        for row, seed in zip(self.each(noise), self.uniform(1)[:, 0] * 2**53, strict=True):
            fill(row, generator=generator.manual_seed(int(seed)))
        return noise


class Key(NamedTuple):
    """One parameter of an effect: its default, and what a draw is clamped to."""

    default: str
    low: float
    high: float
    whole: bool = False


class Effect(NamedTuple):
    function: Callable[..., Tensor]
    domain: str
    keys: dict[str, Key]
    movable: bool = False  # `domain=` can choose another
    stretches: bool = False  # it divides a row's length by its `factor`
    source: Callable[[str, torch.device], Tensor] | None = None  # loads what `source=` names
    harms: Callable[[Any], bool] = lambda values: False  # would these values destroy the speech?


EFFECTS: dict[str, Effect] = {}


def _effect(domain: str, **options: Any) -> Callable[[Callable[..., Tensor]], Any]:
    keys = {name: options.pop(name) for name in list(options) if isinstance(options[name], Key)}

    def enter(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        EFFECTS[function.__name__.lstrip("_")] = Effect(function, domain, keys, **options)
        return function

    return enter


def on(x: Tensor, array: ndarray) -> Tensor:
    """The array on the device of `x`, with no wait for it."""
    return torch.from_numpy(array.astype("f4") if array.dtype == "f8" else array).to(
        x.device, non_blocking=True
    )


def _per_row(x: Tensor, values: ndarray) -> Tensor:
    return on(x, values).view(-1, *[1] * (x.ndim - 1))


def _peak(x: Tensor) -> Tensor:
    return torch.maximum(x.amax(1, keepdim=True), -x.amin(1, keepdim=True)).clamp(min=1e-10)


def zero_padding(x: Tensor, lengths: ndarray) -> Tensor:
    short = [(row, length) for row, length in enumerate(lengths.tolist()) if length < x.shape[1]]
    if short:
        torch._foreach_zero_([x[row, length:] for row, length in short])
    return x


def _zero_spans(x: Tensor, axis: int, rows: Rows, counts: ndarray, sizes: ndarray) -> Tensor:
    """Zero `counts` (B,) spans in each row, anywhere on `axis`. `sizes` is (B, 1) or (B, spans)."""
    extents = rows.lengths[:, None] if axis == 1 else x.shape[axis]
    sizes = np.minimum(sizes, extents).astype(int) * (np.arange(counts.max()) < counts[:, None])
    starts = (rows.uniform(counts.max()) * (extents - sizes + 1)).astype(int)
    spans = [
        (row, starts[row, span], sizes[row, span]) for row, span in np.argwhere(sizes).tolist()
    ]
    if axis == 1 and spans:  # these are contiguous, so one kernel zeroes them all
        torch._foreach_zero_([x[row, start : start + size] for row, start, size in spans])
    elif spans:
        keep = np.ones((len(x), 1, x.shape[2]), np.float32)
        for row, start, size in spans:
            keep[row, 0, start : start + size] = 0
        x *= on(x, keep)
    return x


def _filtered(x: Tensor, rows: Rows, takes: ndarray, bands: ndarray) -> Tensor:
    """Give 100 samples for every `takes` (B,), keeping the lowest share `bands` of the spectrum.

    One small product serves any mix of ratios, so no draw can ask for a huge kernel.
    """
    margin = filter_margin(bands.min())
    size = int(takes.max()) + 2 * margin
    blocks = np.arange((rows.lengths // takes).max() + 1)
    starts = np.minimum(takes[:, None] * blocks, x.shape[1] + margin)
    windows = F.pad(x, (margin, size)).flatten().unfold(0, size, 1)
    starts += np.arange(len(x))[:, None] * (margin + x.shape[1] + size)
    windows = windows.index_select(0, on(x, starts.ravel())).view(len(x), -1, size)
    return (windows @ sinc_filters(on(x, takes / 100), on(x, bands), 100, margin, size)).flatten(1)


@_effect(
    "signal", factor=Key("1~0.1", 0.5, 2), stretches=True, harms=lambda v: not 0.6 < v.factor < 1.6
)
def _speed(x: Tensor, rows: Rows, factor: ndarray) -> Tensor:
    """Play faster or slower, pitch and all (Ko and others, 2015)."""
    return _filtered(x, rows, np.rint(100 * factor).astype(int), np.minimum(1, 1 / factor))


@_effect("signal", rate=Key("8000", 1000, SAMPLE_RATE, whole=True), harms=lambda v: v.rate < 3000)
def _resample(x: Tensor, rows: Rows, rate: ndarray) -> Tensor:
    """What is left after going down to `rate` and back: the band under half of it."""
    return _filtered(x, rows, np.full(len(x), 100), rate / SAMPLE_RATE)


@_effect(
    "signal",
    snr=Key("3", -40, 100),
    layers=Key("1", 1, 16, whole=True),
    source=sounds.noises,
    harms=lambda v: v.snr < -5,
)
def _overlay(x: Tensor, rows: Rows, source: Tensor, snr: ndarray, layers: ndarray) -> Tensor:
    """Mix in `layers` stretches of the source, whose peak is `snr` dB under the speech's."""
    noise = torch.zeros_like(x)
    starts = (rows.uniform(layers.max()) * len(source)).astype(int).tolist()
    for row, row_starts, count in zip(rows.each(noise), starts, layers, strict=True):
        for start in row_starts[:count]:
            for place in range(-start, len(row), len(source)):  # the source goes round
                part = row[max(place, 0) : place + len(source)]
                part += source[max(-place, 0) :][: len(part)]
    peak = _peak(x)
    x.addcmul_(noise, peak / _peak(noise) * _per_row(x, 10 ** (-snr / 20)))
    return x.mul_(peak / _peak(x))


@_effect("signal", delay=Key("20", 1, 1000), decay=Key("10", 0, 100), harms=lambda v: v.decay < 0.5)
def _reverb(x: Tensor, rows: Rows, delay: ndarray, decay: ndarray) -> Tensor:
    """The input plus five feedback combs, whose echoes are `delay` ms apart and up."""
    y = x.clone()
    for dry, wet, ms, decibels in zip(rows.each(x), rows.each(y), delay, decay, strict=True):
        for prime in 17, 19, 23, 29, 31:
            comb = dry.clone()
            shift, gain = int(ms * SAMPLE_RATE / 1000 * prime / 17), 10 ** (-decibels / 20)
            while shift < len(comb) and gain > 1e-4:  # each pass doubles the number of echoes
                comb[shift:] = comb[shift:].add(comb[:-shift], alpha=gain)
                shift, gain = 2 * shift, gain * gain
            wet += comb
    return y.mul_(_peak(x) / _peak(y))


@_effect("signal", source=sounds.responses)
def _rir(x: Tensor, rows: Rows, source: Tensor) -> Tensor:
    """Convolve with a measured room response, without delaying the direct path."""
    responses = source[on(x, (rows.uniform(1)[:, 0] * len(source)).astype(int))]
    size = x.shape[1] + source.shape[1]
    step = 2 ** (size.bit_length() - 3)
    size = math.ceil(size / step) * step  # the FFT is many times slower at an awkward size
    y = torch.fft.irfft(torch.fft.rfft(x, size) * torch.fft.rfft(responses, size), size)
    y = zero_padding(y[:, sounds.LEAD_SAMPLES :][:, : x.shape[1]], rows.lengths)
    return y * (_peak(x) / _peak(y))


@_effect("workers", bitrate=Key("6000", 6000, 256_000, whole=True))
def _codec(x: Tensor, rows: Rows, bitrate: ndarray) -> Tensor:
    """A real round trip through Opus, which only a CPU can make."""
    for row, bits in zip(rows.each(x), bitrate, strict=True):
        file, level = io.BytesIO(), 1 - (bits - 6000) / 250_000
        soundfile.write(
            file, row.numpy(), SAMPLE_RATE, "OPUS", format="OGG", compression_level=level
        )
        file.seek(0)
        heard = torch.from_numpy(soundfile.read(file, len(row), dtype="float32")[0])
        row[: len(heard)] = heard
    return x


@_effect("signal", dbfs=Key("3.0103", -120, 60), harms=lambda v: v.dbfs > 30)
def _volume(x: Tensor, rows: Rows, dbfs: ndarray) -> Tensor:
    """Set the peak's level, then clip. A full-scale sine is at 3.0103."""
    return x.mul_(_per_row(x, 10 ** ((dbfs - 3.0103) / 20)) / _peak(x)).clamp_(-1, 1)


@_effect(
    "signal",
    n=Key("1", 0, 100, whole=True),
    size=Key("50", 0, 10_000),
    harms=lambda v: v.n * v.size > 2000,
)
def _gaps(x: Tensor, rows: Rows, n: ndarray, size: ndarray) -> Tensor:
    sizes = np.minimum(np.rint(size * SAMPLE_RATE / 1000), rows.lengths // 10)
    return _zero_spans(x, 1, rows, n, sizes[:, None])


@_effect("spectrogram", pitch=Key("1.075~0.125", 0.1, 4), harms=lambda v: not 0.5 <= v.pitch <= 2)
def _pitch(x: Tensor, rows: Rows, pitch: ndarray) -> Tensor:
    """Stretch the frequency axis. What comes down from beyond its top is silence."""
    bins = x.shape[2]
    places = (np.arange(bins) / pitch[:, None]).clip(max=bins)[:, None]  # (B, 1, F)
    below = on(x, places.astype(int)).expand_as(x)
    x = F.pad(x, (0, 2))
    return x.gather(2, below).lerp_(x[..., 1:].gather(2, below), on(x, places % 1))


@_effect(
    "spectrogram",
    factor=Key("1.1", 0.5, 2),
    stretches=True,
    harms=lambda v: not 0.6 < v.factor < 1.6,
)
def _tempo(x: Tensor, rows: Rows, factor: ndarray) -> Tensor:
    """Stretch the time axis."""
    places = np.arange(math.ceil((rows.lengths / factor).max())) * factor[:, None]  # (B, T)
    last, firsts = rows.lengths[:, None] - 1, np.arange(len(x))[:, None] * x.shape[1]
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


@_effect(
    "spectrogram",
    nt=Key("1", 0, _MOST_WARP_POINTS, whole=True),
    nf=Key("1", 0, _MOST_WARP_POINTS, whole=True),
    wt=Key("0.1", 0, 10),
    wf=Key("0", 0, 10),
    harms=lambda v: max(v.wt, v.wf) > 1,
)
def _warp(x: Tensor, rows: Rows, nt: ndarray, nf: ndarray, wt: ndarray, wf: ndarray) -> Tensor:
    """Move `nt` by `nf` inner points by normal draws, and all between them smoothly."""
    frames, bins = x.shape[1:]
    lengths, heights = rows.lengths, np.full(len(x), bins)
    along, across = on(x, _bumps(frames, lengths, nt)), on(x, _bumps(bins, heights, nf)).mT

    def moved(places: Tensor, extents: ndarray, counts: ndarray, strength: ndarray) -> Tensor:
        normal = torch.special.ndtri(on(x, rows.uniform(_MOST_WARP_POINTS**2).clip(1e-6, 1 - 1e-6)))
        moves = normal.view(len(x), _MOST_WARP_POINTS, -1) * _per_row(
            x, strength * extents / (2 * (counts + 1))
        )
        return (
            (along @ moves @ across).add_(places).clamp_(min=0).minimum(_per_row(x, extents - 1.0))
        )

    f = moved(torch.arange(bins, device=x.device), heights, nf, wf) * (2 / (bins - 1))
    t = moved(torch.arange(frames, device=x.device)[:, None], lengths, nt, wt) * (
        2 / max(frames - 1, 1)
    )
    return F.grid_sample(x[:, None], torch.stack([f, t], -1).sub_(1), align_corners=True)[:, 0]


@_effect(
    "spectrogram",
    n=Key("3", 0, 100, whole=True),
    size=Key("2", 0, 257, whole=True),
    harms=lambda v: v.n * v.size > 128,
)
def _frequency_mask(x: Tensor, rows: Rows, n: ndarray, size: ndarray) -> Tensor:
    return _zero_spans(x, 2, rows, n, size[:, None])


@_effect(
    "spectrogram",
    n=Key("3", 0, 100, whole=True),
    size=Key("10", 0, 10_000),
    movable=True,
    harms=lambda v: v.n * v.size > 2000,
)
def _time_mask(x: Tensor, rows: Rows, n: ndarray, size: ndarray) -> Tensor:
    rate = SAMPLE_RATE if x.ndim == 2 else FRAME_RATE
    return _zero_spans(x, 1, rows, n, np.rint(size * rate / 1000)[:, None])


@_effect("spectrogram", rate=Key("0.05", 0, 1), movable=True, harms=lambda v: v.rate > 0.5)
def _dropout(x: Tensor, rows: Rows, rate: ndarray) -> Tensor:
    return x.mul_(rows.noise(x, Tensor.uniform_).ge_(_per_row(x, rate)))


@_effect(
    "features",
    stddev=Key("0.3", -100, 100),
    movable=True,
    harms=lambda v: abs(v.stddev) > (1.5 if v.domain == "features" else 0.1),
)
def _add(x: Tensor, rows: Rows, stddev: ndarray) -> Tensor:
    return x.addcmul_(rows.noise(x, Tensor.normal_), _per_row(x, abs(stddev)))


@_effect(
    "features", stddev=Key("0.3", -100, 100), movable=True, harms=lambda v: abs(v.stddev) > 1.5
)
def _multiply(x: Tensor, rows: Rows, stddev: ndarray) -> Tensor:
    return x.mul_(rows.noise(x, Tensor.normal_).mul_(_per_row(x, abs(stddev))).add_(1))


@_effect(
    "features", bands=Key("2", 0, 20, whole=True), band_size=Key("10", 0, 80, whole=True),
    rate=Key("0.5", 0, 20), size=Key("100", 0, 2000),
    harms=lambda v: v.bands * v.band_size > 120 or v.rate * v.size > 1500,
)  # fmt: skip
def _specaugment(
    x: Tensor, rows: Rows, bands: ndarray, band_size: ndarray, rate: ndarray, size: ndarray
) -> Tensor:
    """Mask `bands` of up to `band_size` mels, and `rate` spans a second of up to `size` ms.

    After Park and others (2019). Zero is the mean of the normalised features.
    """
    x = _zero_spans(x, 2, rows, bands, rows.uniform(bands.max()) * (band_size[:, None] + 1))
    spans = (rate * rows.lengths / FRAME_RATE + rows.uniform(1)[:, 0]).astype(int)
    longest = np.minimum(size * FRAME_RATE / 1000, rows.lengths / 5)  # never a short word whole
    return _zero_spans(x, 1, rows, spans, rows.uniform(spans.max()) * (longest[:, None] + 1))


@_effect(
    "encoder", bands=Key("2", 0, 20, whole=True), band_size=Key("64", 0, 1024, whole=True),
    rate=Key("0.5", 0, 20), size=Key("200", 0, 2000), harms=lambda v: v.rate * v.size > 1500,
)  # fmt: skip
def _encoder_mask(
    x: Tensor, rows: Rows, bands: ndarray, band_size: ndarray, rate: ndarray, size: ndarray
) -> Tensor:
    """The same inside a pretrained encoder, on its channels and its frames of 20 ms."""
    band_size = np.minimum(band_size, x.shape[2] // 8)
    return _specaugment(x, rows, bands, band_size, 2 * rate, size / 2)
