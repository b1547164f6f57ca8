"""The augmentation language, such as `speed[p=0.5,factor=1~0.1]`. The effects are in `effects.py`.

Every random draw is a hash of the seed, the epoch, the utterance and the entry. So there is no
generator to save, and ranks, workers and micro-batches cannot change what a row gets. Draws are
made on the CPU, and effects run batched on the training device, which is never waited for.

Try: python augment.py speech.wav heard.wav --augment 'reverb[delay=50]' pitch --plot seen.png

Shapes: B rows, S samples, T frames, F bins.
"""

import flags

if __name__ == "__main__":
    flags.answer_early("augment")

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import preview
from audio import frame_count
from config import Config
from console import UserError, command, nearest
from effects import EFFECTS, Key, Rows, mix, on, uniform, zero_padding

_MOVABLE_TO = ("signal", "spectrogram", "features")
_DOMAINS = ("workers", *_MOVABLE_TO, "encoder")  # in the order in which they apply
_OTHER_SPELLINGS = {"num_t": "nt", "num_f": "nf", "warp_t": "wt", "warp_f": "wf"}
_CHANCE = Key("1", 0, 1)
_SLOWEST, _FASTEST = 50, 200  # percent, for all the entries that change length together
_FASTEST_CHARACTERS_A_SECOND = 20  # beyond this, CTC would run out of frames


class _Value(NamedTuple):
    """`start:end~radius`: a centre that moves with the clock, and a uniform draw around it."""

    start: float
    end: float
    radius: float
    key: Key

    def at(self, clock: float, uniforms: np.ndarray) -> np.ndarray:
        centre = self.start + clock * (self.end - self.start)
        drawn = np.clip(centre + self.radius * (2 * uniforms - 1), self.key.low, self.key.high)
        return np.rint(drawn).astype(int) if self.key.whole else drawn

    def range(self, clock: float) -> list[float]:
        return self.at(clock, np.array([0, 1])).tolist()


@dataclass(frozen=True)
class Entry:
    name: str
    slot: int  # its place in the list, which gives it draws of its own
    domain: str
    values: dict[str, _Value]
    source: str = ""

    def draw(self, keys: np.ndarray, clock: float) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Which rows this entry applies to, and its parameters for every row."""
        keys = mix(keys, self.slot)
        drawn = {
            name: value.at(clock, uniform(mix(keys, salt)) if value.radius else np.zeros(len(keys)))
            for salt, (name, value) in enumerate(self.values.items(), 2)
        }
        return uniform(mix(keys, 1)) < drawn.pop("p"), drawn


def _parse_value(name: str, text: str, key: Key) -> _Value:
    number = r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*"
    match = re.fullmatch(f"{number}(?::{number})?(?:~{number})?", text)
    if not match:
        raise UserError(f"{name}={text} is not a value. Write v, v~radius, a:b or a:b~radius.")
    start, end, radius = float(match[1]), float(match[2] or match[1]), float(match[3] or 0)
    if radius < 0 or not math.isfinite(end - start + radius):
        raise UserError(f"{name}={text} needs finite numbers, and a radius of 0 or more.")
    if key.whole and not (start.is_integer() and end.is_integer()):
        raise UserError(f"{name}={text} must be a whole number.")
    if name == "p" and not (0 <= start <= 1 and 0 <= end <= 1):
        raise UserError(f"p={text} is a chance, and must be from 0 to 1.")
    return _Value(start, end, radius, key)


def _parse_entry(text: str, slot: int) -> Entry:
    match = re.fullmatch(r"\s*(\w+)\s*(?:\[([^][]*)\])?\s*", text)
    if not match:
        raise UserError("write name or name[key=value,...], each entry as an argument of its own.")
    name, settings = match[1], (match[2] or "").split(",")
    if name not in EFFECTS:
        raise UserError(f"there is no effect {name}. {nearest(name, EFFECTS)}")
    effect = EFFECTS[name]
    keys = {"p": _CHANCE, **effect.keys}
    known = [*keys] + ["domain"] * effect.movable + ["source"] * bool(effect.source)
    given: dict[str, str] = {}
    for setting in filter(str.strip, settings):
        typed, _, value = (part.strip() for part in setting.partition("="))
        if (key := _OTHER_SPELLINGS.get(typed, typed)) not in known:
            raise UserError(f"{name} has no key {typed}. {nearest(typed, known)}")
        if key in given:
            raise UserError(f"{key} is given twice. Keep one.")
        given[key] = value
    if "domain" in given and given["domain"] not in _MOVABLE_TO:
        hint = nearest(given["domain"], _MOVABLE_TO)
        raise UserError(f"there is no domain {given['domain']}. {hint}")
    if effect.source and not given.get("source"):
        raise UserError(f"{name} needs source=, with an audio file, a folder or a manifest.")
    values = {key: _parse_value(key, given.get(key, keys[key].default), keys[key]) for key in keys}
    return Entry(name, slot, given.get("domain", effect.domain), values, given.get("source", ""))


def _check_domain(entry: Entry, pretrained: bool) -> None:
    if entry.domain == "encoder" and not pretrained:
        raise UserError(f"{entry.name} is for training with --pretrained. Use specaugment.")
    if entry.domain in ("spectrogram", "features") and pretrained:
        remedy = "Add domain=signal" if EFFECTS[entry.name].movable else "Use speed or encoder_mask"
        raise UserError(
            f"{entry.name} works on the {entry.domain}, and a pretrained encoder hears the "
            f"waveform. {remedy}, or leave it out."
        )


def parse(texts: Sequence[str], pretrained: bool = False) -> list[Entry]:
    """The entries of `--augment`, in the order in which they apply."""
    if "none" in texts:
        if len(texts) > 1:
            raise UserError("--augment none turns everything off. Give it alone, or leave it out.")
        return []
    entries = []
    for slot, text in enumerate(texts):
        try:
            entries.append(_parse_entry(text, slot))
            _check_domain(entries[-1], pretrained)
        except UserError as error:
            raise UserError(f"--augment '{text}': {error}") from None
    return sorted(entries, key=lambda entry: _DOMAINS.index(entry.domain))


def row_keys(seed: int, epoch: int, rows: int | np.ndarray) -> np.ndarray:
    return mix(mix(mix(np.zeros(1, np.uint64), seed), epoch), rows)


class Draws(NamedTuple):
    """All that decides the augmentation of one batch."""

    entries: list[Entry]
    keys: np.ndarray  # (B,)
    clock: float
    speeds: dict[int, np.ndarray]  # (B,) in percent, by the slot of each entry that changes length

    def part(self, rows: slice) -> "Draws":
        speeds = {slot: percent[rows] for slot, percent in self.speeds.items()}
        return self._replace(keys=self.keys[rows], speeds=speeds)


def draw(
    entries: list[Entry], keys: np.ndarray, clock: float, characters_a_second: Any = 0
) -> Draws:
    """The plan calls this, so that buckets see final lengths. Fast speech is sped up less."""
    fastest = 100 * _FASTEST_CHARACTERS_A_SECOND / np.maximum(characters_a_second, 1)
    fastest = np.clip(fastest, 100, _FASTEST)
    speeds, so_far = {}, np.ones(len(keys))
    for entry in entries:
        if EFFECTS[entry.name].stretches:
            chosen, drawn = entry.draw(keys, clock)
            percent = np.where(chosen, np.rint(100 * drawn["factor"]), 100)
            percent = percent.clip(np.ceil(_SLOWEST / so_far), np.floor(fastest / so_far + 1e-6))
            speeds[entry.slot] = percent.astype(int)
            so_far *= percent / 100
    return Draws(entries, keys, clock, speeds)


def _stretched(lengths: np.ndarray, percent: np.ndarray) -> np.ndarray:
    return (lengths * 100 + percent - 1) // percent


def final_frames(draws: Draws, samples: np.ndarray) -> np.ndarray:
    """How many frames will be left of so many samples."""
    lengths = samples
    for domain in "signal", "spectrogram":
        for entry in draws.entries:
            if entry.domain == domain and entry.slot in draws.speeds:
                lengths = _stretched(lengths, draws.speeds[entry.slot])
        lengths = frame_count(lengths) if domain == "signal" else lengths
    return lengths


def most_frames(entries: list[Entry], samples: int) -> int:
    """The most that `final_frames` can give, whatever is drawn and at any clock."""
    stretching = [entry.values["factor"] for entry in entries if EFFECTS[entry.name].stretches]
    slowest = math.prod(min(1, round(min(v.range(0) + v.range(1)), 2)) for v in stretching)
    rounding = 4 * (1 + len(stretching))
    return math.ceil(frame_count(samples) / max(slowest, _SLOWEST / 100)) + rounding


def resized(x: Tensor, length: int) -> Tensor:
    """Pad or trim the time axis."""
    if x.shape[1] >= length:
        return x[:, :length]
    return F.pad(x, (0, 0) * (x.ndim - 2) + (0, length - x.shape[1]))


def apply(domain: str, x: Tensor, lengths: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
    """Run the entries of one domain, each on the rows chosen for it. `x` may be overwritten."""
    sizes = lengths.numpy()
    for entry in (entry for entry in draws.entries if entry.domain == domain):
        effect, percent = EFFECTS[entry.name], draws.speeds.get(entry.slot)
        chosen, drawn = entry.draw(draws.keys, draws.clock)
        if percent is not None:
            chosen, drawn = percent != 100, {"factor": percent / 100}
        chosen &= sizes > 0
        if not chosen.any():
            continue
        values: dict[str, Any] = {name: each[chosen] for name, each in drawn.items()}
        if effect.source:
            values["source"] = effect.source(entry.source, x.device)
        places = None if chosen.all() else on(x, np.flatnonzero(chosen))
        rows = Rows(sizes[chosen], mix(draws.keys[chosen], entry.slot))
        y = zero_padding(x if places is None else x[places], rows.lengths)
        y = effect.function(y, rows, **values)
        if domain == "spectrogram" and effect.movable:
            y = y.clamp_(min=0)  # noise must not leave a negative power
        if percent is not None:
            sizes = _stretched(sizes, percent)
        width = max(x.shape[1], sizes.max())
        y = zero_padding(resized(y, width), sizes[chosen])
        x = y if places is None else resized(x, width).index_copy_(0, places, y)
    return x, torch.from_numpy(sizes)


def main(argv: list[str]) -> None:
    args = flags.augment(argv)
    config = Config(seed=args.seed, augment=args.augment or Config.augment)
    draws = draw(parse(config.augment), row_keys(config.seed, 0, 0), args.clock)
    preview.show(args, draws, apply)


if __name__ == "__main__":
    command(main)
