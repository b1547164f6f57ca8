"""Augmentation: a small language, such as `speed[p=0.5,factor=1~0.1]`, and its effects.

Every random draw is a hash of the seed, the epoch, the utterance and the entry. So there is no
generator to save, and ranks, workers and micro-batches cannot change what a row gets. Draws are
made on the CPU, and effects run batched on the training device, which is never waited for.

Shapes: B rows, S samples, T frames, F bins. Time is always the second axis.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from audio import FRAME_RATE, HOP_SAMPLES, filter_margin, frame_count, sinc_filters
from console import UserError, nearest

_DOMAINS = ("signal", "spectrogram", "features")  # in the order in which they apply
_SLOWEST, _FASTEST = 50, 200  # percent, for all the entries that change length together
_FASTEST_CHARACTERS_A_SECOND = 20  # beyond this, CTC would run out of frames


def mix(keys: np.ndarray, salt: int | np.ndarray) -> np.ndarray:
    """New 64-bit keys, unrelated to the old ones and to those of any other salt (SplitMix64)."""
    x = keys + (np.array(salt, np.uint64, ndmin=1) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def row_keys(seed: int, epoch: int, rows: int | np.ndarray) -> np.ndarray:
    return mix(mix(mix(np.zeros(1, np.uint64), seed), epoch), rows)


def _uniform(keys: np.ndarray) -> np.ndarray:
    return (keys >> np.uint64(11)) * 2.0**-53


class _Rows:
    """What an effect knows of the rows chosen for it: their lengths, and their own randomness."""

    def __init__(self, lengths: np.ndarray, keys: np.ndarray) -> None:
        self.lengths, self.keys = lengths, keys

    def uniform(self, count: int) -> np.ndarray:
        """(B, count) fresh draws from [0, 1). A larger count only adds columns."""
        self.keys = mix(self.keys, 0)
        return _uniform(mix(self.keys[:, None], np.arange(1, count + 1)))


class _Key(NamedTuple):
    """One parameter of an effect: its default, and what a draw is clamped to."""

    default: str
    low: float
    high: float
    whole: bool = False


class _Effect(NamedTuple):
    function: Callable[..., Tensor]
    domain: str
    keys: dict[str, _Key]
    stretches: bool = False  # it divides a row's length by its `factor`


def _on(x: Tensor, array: np.ndarray) -> Tensor:
    return torch.from_numpy(array).to(x.device, non_blocking=True)


def _zero_spans(x: Tensor, axis: int, rows: _Rows, counts: np.ndarray, sizes: np.ndarray) -> Tensor:
    """Zero the first `counts` (B,) of the spans `sizes` (B, N) in each row, anywhere on `axis`."""
    extent = rows.lengths[:, None] if axis == 1 else x.shape[axis]
    sizes = np.minimum(sizes, extent) * (np.arange(sizes.shape[1]) < counts[:, None])
    starts = rows.uniform(sizes.shape[1]) * (extent - sizes + 1)
    keep = np.ones((len(x), x.shape[axis]), bool)
    for (row, span), size in np.ndenumerate(sizes.astype(int)):
        start = int(starts[row, span])
        keep[row, start : start + size] = False
    shape = [size if i in (0, axis) else 1 for i, size in enumerate(x.shape)]
    return x * _on(x, keep).view(shape)


def _speed(x: Tensor, rows: _Rows, factor: np.ndarray) -> Tensor:
    """Play faster or slower, pitch and all (Ko and others, 2015).

    Each row turns blocks of its own size into 100 samples, so all factors share one product.
    """
    takes = np.rint(100 * factor).astype(int)
    margin = filter_margin(int(takes.max()), 100)
    size = int(takes.max()) + 2 * margin
    blocks = np.arange((rows.lengths // takes).max() + 1)
    starts = np.minimum(takes[:, None] * blocks, x.shape[1] + margin)
    windows = F.pad(x, (margin, size)).unfold(1, size, 1)
    windows = windows[_on(x, np.arange(len(x))[:, None]), _on(x, starts)]  # (B, blocks, size)
    return (windows @ sinc_filters(_on(x, takes), 100, margin, size)).flatten(1)


def _specaugment(
    x: Tensor, rows: _Rows, bands: np.ndarray, band_size: np.ndarray, rate: np.ndarray,
    size: np.ndarray,
) -> Tensor:  # fmt: skip
    """Mask `bands` of up to `band_size` mels, and `rate` spans a second of up to `size` ms.

    After Park and others (2019). Zero is the mean of the normalised features.
    """
    sizes = np.floor(rows.uniform(bands.max()) * (band_size[:, None] + 1))
    x = _zero_spans(x, 2, rows, bands, sizes)
    spans = (rate * rows.lengths / FRAME_RATE + rows.uniform(1)[:, 0]).astype(int)
    longest = np.minimum(size * FRAME_RATE / 1000, rows.lengths / 5)  # never a short word whole
    return _zero_spans(
        x, 1, rows, spans, np.floor(rows.uniform(spans.max()) * (longest[:, None] + 1))
    )


_EFFECTS = {
    "speed": _Effect(_speed, "signal", {"factor": _Key("1~0.1", 0.5, 2)}, stretches=True),
    "specaugment": _Effect(
        _specaugment,
        "features",
        {
            "bands": _Key("2", 0, 20, whole=True),
            "band_size": _Key("15", 0, 80, whole=True),
            "rate": _Key("1", 0, 20),
            "size": _Key("150", 0, 2000),
        },
    ),
}
_CHANCE = _Key("1", 0, 1)


class _Value(NamedTuple):
    """`start:end~radius`: a centre that moves with the clock, and a uniform draw around it."""

    start: float
    end: float
    radius: float
    key: _Key

    def at(self, clock: float, uniform: np.ndarray) -> np.ndarray:
        centre = self.start + clock * (self.end - self.start)
        drawn = np.clip(centre + self.radius * (2 * uniform - 1), self.key.low, self.key.high)
        return np.rint(drawn).astype(int) if self.key.whole else drawn


@dataclass(frozen=True)
class Entry:
    name: str
    slot: int  # its place in the list, which gives it draws of its own
    domain: str
    values: dict[str, _Value]  # `p` first

    def draw(self, keys: np.ndarray, clock: float) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Which rows this entry applies to, and its parameters for every row."""
        keys = mix(keys, self.slot)
        drawn = {
            name: value.at(
                clock, _uniform(mix(keys, salt)) if value.radius else np.zeros(len(keys))
            )
            for salt, (name, value) in enumerate(self.values.items(), 2)
        }
        return _uniform(mix(keys, 1)) < drawn.pop("p"), drawn


def _parse_value(name: str, text: str, key: _Key) -> _Value:
    number = r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*"
    match = re.fullmatch(f"{number}(?::{number})?(?:~{number})?", text)
    if not match:
        raise UserError(f"{name}={text} is not a value. Write v, v~radius, a:b or a:b~radius.")
    start, end, radius = float(match[1]), float(match[2] or match[1]), float(match[3] or 0)
    if radius < 0 or not math.isfinite(end - start + radius):
        raise UserError(f"{name}={text} needs finite numbers, and a radius of 0 or more.")
    if key.whole and not (start.is_integer() and end.is_integer()):
        raise UserError(f"{name}={text} must be a whole number.")
    if not (key.low <= start <= key.high and key.low <= end <= key.high):
        raise UserError(f"{name}={text} must be from {key.low:g} to {key.high:g}.")
    return _Value(start, end, radius, key)


def _parse_entry(text: str, slot: int) -> Entry:
    match = re.fullmatch(r"\s*(\w+)\s*(?:\[(.*)\])?\s*", text)
    if not match:
        raise UserError("write name or name[key=value,...], each entry as an argument of its own.")
    name, settings = match[1], (match[2] or "").split(",")
    if name not in _EFFECTS:
        raise UserError(f"there is no effect {name}. {nearest(name, _EFFECTS)}")
    keys = {"p": _CHANCE, **_EFFECTS[name].keys}
    given: dict[str, str] = {}
    for setting in filter(str.strip, settings):
        key, _, value = (part.strip() for part in setting.partition("="))
        if key not in keys:
            raise UserError(f"{name} has no key {key}. {nearest(key, keys)}")
        if key in given:
            raise UserError(f"{key} is given twice. Keep one.")
        given[key] = value
    values = {key: _parse_value(key, given.get(key, keys[key].default), keys[key]) for key in keys}
    return Entry(name, slot, _EFFECTS[name].domain, values)


def parse(texts: Sequence[str]) -> list[Entry]:
    """The entries of `--augment`, in the order in which they apply."""
    if "none" in texts:
        if len(texts) > 1:
            raise UserError("--augment none turns everything off. Give it alone, or leave it out.")
        return []
    entries = []
    for slot, text in enumerate(texts):
        try:
            entries.append(_parse_entry(text, slot))
        except UserError as error:
            raise UserError(f"--augment '{text}': {error}") from None
    return sorted(entries, key=lambda entry: _DOMAINS.index(entry.domain))


def draw_speeds(
    entries: list[Entry], keys: np.ndarray, clock: float, characters_a_second: np.ndarray
) -> dict[int, np.ndarray]:
    """Each row's factor, in percent, for each entry that changes length.

    The plan draws these, so that buckets see final lengths. Fast speech is sped up less.
    """
    fastest = 100 * _FASTEST_CHARACTERS_A_SECOND / np.maximum(characters_a_second, 1)
    fastest = fastest.clip(100, _FASTEST)
    speeds, so_far = {}, np.ones(len(keys))
    for entry in entries:
        if _EFFECTS[entry.name].stretches:
            chosen, drawn = entry.draw(keys, clock)
            percent = np.where(chosen, np.rint(100 * drawn["factor"]), 100)
            percent = percent.clip(np.ceil(_SLOWEST / so_far), np.floor(fastest / so_far))
            speeds[entry.slot] = percent.astype(int)
            so_far *= percent / 100
    return speeds


def _stretched(lengths: np.ndarray, percent: np.ndarray) -> np.ndarray:
    return -(-lengths * 100 // percent)


def slowest_factor(entries: list[Entry]) -> float:
    """The least that all the factors together can come to, at any clock."""
    factor = 1.0
    for entry in entries:
        if _EFFECTS[entry.name].stretches:
            lowest = min(entry.values["factor"].at(clock, np.zeros(1))[0] for clock in (0, 1))
            factor *= min(1, np.rint(100 * lowest) / 100)
    return max(factor, _SLOWEST / 100)


class Draws(NamedTuple):
    """All that decides the augmentation of one batch."""

    entries: list[Entry]
    keys: np.ndarray  # (B,)
    clock: float
    speeds: dict[int, np.ndarray]


def final_frames(draws: Draws, samples: np.ndarray) -> np.ndarray:
    """How many frames `apply` will leave of so many samples."""
    for percent in draws.speeds.values():
        samples = _stretched(samples, percent)
    return frame_count(samples)


def heaviest(entries: list[Entry], rows: int, frames: int) -> tuple[Draws, int]:
    """The draws that take the most memory, and the most samples that they leave within `frames`."""

    def top(value: _Value) -> _Value:
        highest = max(value.start, value.end) + value.radius
        return value._replace(start=highest, end=highest, radius=0)

    always = {"p": _Value(1, 1, 0, _CHANCE)}
    entries = [
        replace(entry, values={name: top(value) for name, value in entry.values.items()} | always)
        for entry in entries
    ]
    keys = row_keys(0, 0, np.arange(rows))
    speeds = draw_speeds(entries, keys, 0, np.zeros(rows))
    factor = math.prod(percent[0] / 100 for percent in speeds.values())
    return Draws(entries, keys, 0, speeds), int(max(frames - 4, 1) * HOP_SAMPLES * factor)


def resized(x: Tensor, length: int) -> Tensor:
    """Pad or trim the time axis."""
    return x if x.shape[1] == length else F.pad(x, (0, 0) * (x.ndim - 2) + (0, length - x.shape[1]))


def apply(domain: str, x: Tensor, lengths: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
    """Run the entries of one domain, each on the rows chosen for it. Padding stays zero."""
    sizes = lengths.numpy().copy()
    for entry in draws.entries:
        if entry.domain != domain:
            continue
        chosen, drawn = entry.draw(draws.keys, draws.clock)
        percent = draws.speeds.get(entry.slot)
        if percent is not None:
            chosen, drawn = percent != 100, {"factor": percent / 100}
        if not chosen.any():
            continue
        rows = _Rows(sizes[chosen], mix(draws.keys[chosen], entry.slot))
        places = _on(x, np.flatnonzero(chosen))
        drawn = {name: values[chosen] for name, values in drawn.items()}
        y = _EFFECTS[entry.name].function(x.index_select(0, places), rows, **drawn)
        if percent is not None:
            sizes = _stretched(sizes, percent)
            x = resized(x, max(x.shape[1], sizes.max()))
        real = torch.arange(x.shape[1], device=x.device) < _on(x, sizes[chosen])[:, None]
        y = resized(y, x.shape[1]) * real.view(real.shape + (1,) * (x.ndim - 2))
        x = x.index_copy(0, places, y)
    return x, torch.from_numpy(sizes)
