"""What the effects of augmentation are built from: their description, and batched operations.

Nothing here waits for the GPU, and nothing lets a row's result depend on its batch or its padding.

Shapes: B rows, S samples, T frames, F bins. `x` is (B, S) or (B, T, F): time is always axis 1.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor

from runtime.filters import filter_margin, sinc_filters
from runtime.hashing import mix, uniform
from runtime.kernels import moved


class Parameter(NamedTuple):
    """Its default, and what a draw is clamped to."""

    default: str
    low: float
    high: float
    whole: bool = False


class Effect(NamedTuple):
    function: Callable[..., Tensor]
    domain: str
    parameters: dict[str, Parameter]
    movable: bool = False  # `domain=` can choose another
    stretches: bool = False  # it divides a row's length by its `factor`
    longest_seconds: float = math.inf  # a longer row is not stretched by it
    source: Callable[[str, torch.device], Tensor] | None = None  # loads what `source=` names
    harms: Callable[[SimpleNamespace], bool] = lambda values: False  # would these destroy speech?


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


def on(x: Tensor, array: ndarray) -> Tensor:
    """The array on the device of `x`, with no wait for it."""
    if array.dtype == "f8":
        array = array.astype("f4")
    return moved(torch.from_numpy(array), x.device)


def zero_padding(x: Tensor, lengths: ndarray) -> Tensor:
    short = [(row, length) for row, length in enumerate(lengths.tolist()) if length < x.shape[1]]
    if short:
        torch._foreach_zero_([x[row, length:] for row, length in short])
    return x


def _spans(
    rows: Rows, counts: ndarray, sizes: ndarray, extents: ndarray | int
) -> list[tuple[int, slice]]:
    """`counts` (B,) spans in each row, at random places. `sizes` is (B, 1) or (B, spans)."""
    sizes = np.minimum(sizes, extents).astype(int) * (np.arange(counts.max()) < counts[:, None])
    starts = (rows.uniform(counts.max()) * (extents - sizes + 1)).astype(int)
    ends = starts + sizes
    return [(row, slice(starts[row, n], ends[row, n])) for row, n in np.argwhere(sizes).tolist()]


def zero_times(x: Tensor, rows: Rows, counts: ndarray, sizes: ndarray) -> Tensor:
    """Zero `counts` stretches of time in each row, of these sizes, at random places."""
    if spans := _spans(rows, counts, sizes, rows.lengths[:, None]):
        torch._foreach_zero_([x[row, span] for row, span in spans])  # one kernel for them all
    return x


def zero_bands(x: Tensor, rows: Rows, counts: ndarray, sizes: ndarray) -> Tensor:
    """Zero `counts` bands of frequency in each row, of these sizes, at random places."""
    if spans := _spans(rows, counts, sizes, x.shape[2]):
        keep = np.ones((len(x), 1, x.shape[2]), np.float32)
        for row, span in spans:
            keep[row, 0, span] = 0
        x *= on(x, keep)
    return x


def resampled(x: Tensor, rows: Rows, takes: ndarray, bands: ndarray) -> Tensor:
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


@cache
def _white_noise(bins: int, device: torch.device) -> Tensor:
    """(1000, bins): the spectrogram of ten seconds of white noise, with a mean of 1."""
    size, hop = 2 * (bins - 1), 160  # its frames overlap as those of speech do
    wave = np.random.default_rng(0).standard_normal(999 * hop + size)
    frames = np.lib.stride_tricks.sliding_window_view(wave, size)[::hop]
    power = np.abs(np.fft.rfft(frames * np.hanning(size))) ** 2
    return torch.tensor(power / power.mean(), dtype=torch.float32, device=device)


def hiss(x: Tensor, rows: Rows) -> Tensor:
    """Shaped like the spectrogram `x`: that of white noise, another stretch of it for each row."""
    noise = _white_noise(x.shape[2], x.device)
    frames = (rows.uniform(1) * len(noise)).astype(int) + np.arange(x.shape[1])
    return F.embedding(on(x, frames % len(noise)), noise)
