"""Augmentation: random changes to the audio, so that an utterance is never the same twice.

`speed[p=0.5,factor=1~0.1]` changes the speed of half of the utterances, by a factor from 0.9 to
1.1: `a~r` is a uniform draw within r of a, and `a:b` moves from a to b as training goes on. Each
such word is an `Entry`, which `augment_syntax.py` parses. This file has the default effects, the
operations that they are built from, and then drawing and applying. `extras/` has 18 more effects.

Each effect works in one domain, on the way from the file to the model: on the waveform ("signal"),
on its "spectrogram" (the power at each frequency, in frames of 10 ms), or on the "features" that
the model gets (the logs of 80 bands of that, called mels). `model.py` makes those.

In each epoch an utterance has a key, a hash of the seed, the epoch and its id. All its random draws
are further hashes of that key. So there is no generator to save, and an utterance gets the same
draws in any batch, on any machine. Draws are made on the CPU, and effects run on whole batches on
the GPU.

Try: python augment.py speech.wav out.wav --augment 'reverb[delay=50]' speed --plot seen.png

Shapes: B utterances, S samples, T frames, F frequency bins. `x` is (B, S) or (B, T, F).
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor

from audio import filter_margin, harmonics, sinc_filters
from augment_syntax import DOMAINS, Effect, Entry, Parameter, parse_entries
from console import command
from model import FRAME_RATE, HOP_SAMPLES, SAMPLE_RATE, frame_count, to_device

_SLOWEST, _FASTEST = 50, 200  # percent, for all the effects that change length together
_FASTEST_CHARACTERS_A_SECOND = 20  # beyond this, CTC would run out of frames


EFFECTS: dict[str, Effect] = {}


def effect(domain: str, **options: Any) -> Callable[[Callable[..., Tensor]], Any]:
    """Make a function an effect that --augment can name. Give its `Parameter`s, and any options.

    It gets `x`, the utterances chosen for it, which it may overwrite, then their lengths and keys,
    and an array of B drawn values for each `Parameter(default, least, most)`. What it leaves in the
    padding is zeroed. An effect that `stretches` changes the length, and one that `erases` leaves
    no speech.
    """
    parameters = {name: each for name, each in options.items() if isinstance(each, Parameter)}
    others = {name: each for name, each in options.items() if name not in parameters}

    def declare(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        EFFECTS[function.__name__.lstrip("_")] = Effect(function, domain, parameters, **others)
        return function

    return declare


@dataclass
class Chosen:
    """The lengths of the utterances chosen for an effect, and their own randomness."""

    lengths: ndarray
    keys: ndarray

    def uniform(self, count: int) -> ndarray:
        """(B, count) fresh draws from [0, 1). A larger count only adds columns."""
        self.keys = mix(self.keys, 0)
        return to_uniform(mix(self.keys[:, None], np.arange(1, count + 1)))


# The default effects. Most are mild, as heavier ones did harm on a few hours of speech.
# `on(x, array)` puts drawn values on the device of `x`. `hiss` is the spectrogram of white noise,
# which flickers around 1, and gives a smooth power the grain of a real sound.
# Powers are compared in decibels (dB): each 10 dB is a factor of 10.


@effect("signal", factor=Parameter("1~0.1", 0.5, 2), stretches=True)
def _speed(x: Tensor, chosen: Chosen, factor: ndarray) -> Tensor:
    """Play faster or slower, pitch and all, which sounds like another speaker (Ko et al., 2015)."""
    takes = np.rint(100 * factor).astype(int)  # at 1.1, every 110 samples become 100
    kept_band = np.minimum(1, 1 / factor)  # what would rise above the top frequency must go
    return resample(x, chosen, takes, kept_band)


@effect("signal", level=Parameter("0.3~0.2", 0.01, 1))
def _overload(x: Tensor, chosen: Chosen, level: ndarray) -> Tensor:
    """Clipping: cut off all above the fraction `level` of the peak, as a loud recording does."""
    offset = x.sum(1, keepdim=True) / on(x, chosen.lengths[:, None])
    x = zero_padding(x - offset, chosen.lengths)
    limit = x.abs().amax(1, keepdim=True) * on(x, level)[:, None]
    return x.clamp(-limit, limit)


@effect(
    "spectrogram",
    factor=Parameter("0.6~0.1", 0.5, 1),
    level=Parameter("5~15", -200, 60),
    stretches=True,
    longest_seconds=4,  # longer utterances have pauses of their own
)
def _pause(x: Tensor, chosen: Chosen, factor: ndarray, level: ndarray) -> Tensor:
    """A pause before and after, so that the speech is only the share `factor` of the result.

    A model that has trained only on tightly cut clips is lost when someone waits before speaking.
    The pause sounds like the utterance's quietest frame, `level` dB louder. The utterance grows as
    it would at the speed `factor`, so the rest of this file treats it as a speed.
    """
    added = (chosen.lengths / factor - chosen.lengths).astype(int)
    before = (chosen.uniform(1)[:, 0] * added).astype(int)
    quiet = x.take_along_dim(quietest(x, chosen)[..., None], 1)  # (B, 1, F)
    tone = quiet * on(x, 10 ** (level / 10))[:, None, None]
    y = hiss(resize(x, x.shape[1] + added.max() + 1), chosen) * tone
    # Copy each frame of speech to its place after the first pause.
    owners, frames = np.nonzero(np.arange(x.shape[1]) < chosen.lengths[:, None])
    utterance, old, new = on(x, np.stack([owners, frames, frames + before[owners]]))
    y[utterance, new] = x[utterance, old]
    return y


@effect(
    "spectrogram",
    factor=Parameter("0.88~0.1", 0.5, 1),
    level=Parameter("8~14", -60, 60),
    glide=Parameter("0~3", -6, 6),
    stretches=True,
    longest_seconds=8,  # one sound does little to the mean of a longer utterance
)
def _burst(x: Tensor, chosen: Chosen, factor: ndarray, level: ndarray, glide: ndarray) -> Tensor:
    """A beep, a chirp or a knock, `level` dB over the loudest frame, that glides so many octaves.

    A model that has trained only on speech takes any loud sound for speech, and the sound shifts
    the means by which the features are divided. Like a pause it adds frames, so it hides no word.
    """
    frames = (chosen.lengths / factor - chosen.lengths).astype(int) + 1
    age = on(x, np.arange(frames.max()) / frames[:, None]).clamp(max=1)  # 0 to 1, as it sounds
    height, width, dullness, fading, muting = on(x, chosen.uniform(5).T[..., None])  # each (B, 1)

    pitch_hz = 100 * 40**height * 2 ** (on(x, glide[:, None]) * age)  # 100 to 4,000 at its start
    width_hz = 30 * 100 ** (width**2)  # from 30, which is a tone, to 3,000, which is a noise
    tone = harmonics(x.shape[2], pitch_hz, width_hz, falloff=40 * dullness**2)
    peak = x.sum(2).amax(1, keepdim=True) * on(x, 10 ** (level[:, None] / 10))
    power = peak * torch.exp(-15 * fading**2 * age)

    start = quietest(x, chosen)
    background = x.take_along_dim(start[..., None], 1) * 1e-6 ** (muting[..., None] ** 2)
    sound = (tone * power[..., None] + background) * hiss(tone, chosen)
    return insert(x, sound, start, on(x, frames[:, None]))


# The next four make the speech sound as if it had been recorded elsewhere. They work on the
# spectrogram, where the powers of two sounds add up, and a filter is a factor for each frequency.


@effect("spectrogram", depth=Parameter("8~8", 0, 60))
def _fade(x: Tensor, chosen: Chosen, depth: ndarray) -> Tensor:
    """The loudness drifts by up to `depth` dB each way, as when a speaker moves or turns away."""
    slowness, start = chosen.uniform(2).T[..., None]  # each (B, 1)
    cycles = start + np.arange(x.shape[1]) / FRAME_RATE / (3 + 9 * slowness)  # of 3 to 12 s
    return x * on(x, 10 ** (depth[:, None] * np.sin(2 * np.pi * cycles) / 10))[..., None]


@effect("spectrogram", decay=Parameter("450~350", 20, 1500), level=Parameter("7~9", -20, 100))
def _room(x: Tensor, chosen: Chosen, decay: ndarray, level: ndarray) -> Tensor:
    """Reverberation: echoes, `level` dB under the speech, that fall by 60 dB in `decay` ms."""
    decay_frames = decay[:, None, None] * FRAME_RATE / 1000
    kept = 1e-6 ** (1 / decay_frames)  # from one frame to the next
    # echoes[t] is the sum of kept**k * x[t - 2 - k] for k under 64. Each pass doubles the terms.
    echoes = F.pad(x, (0, 0, 2, 0))[:, :-2]
    for delay in 1, 2, 4, 8, 16, 32:
        echoes[:, delay:] += echoes[:, :-delay] * on(x, kept**delay)
    gain = 10 ** (-level[:, None, None] / 10) * (1 - kept)  # the kept**k add up to 1 / (1 - kept)
    return x + echoes * hiss(x, chosen) * on(x, gain)


@effect("spectrogram", snr=Parameter("17~13", -40, 100), colour=Parameter("15", 0, 60))
def _noise(x: Tensor, chosen: Chosen, snr: ndarray, colour: ndarray) -> Tensor:
    """A steady noise, `snr` dB (the signal-to-noise ratio) under the speech at each frequency.

    It strays from that by about `colour` dB, which makes it anything from a rumble to a whisper.
    """
    places = np.linspace(0, 1, x.shape[2]) ** 0.5  # with the low frequencies spread out, as we hear
    bends = np.arange(1, 5)[:, None]
    cosines = np.cos(np.pi * bends * places) / bends  # (4, F): any mix of them is a smooth curve
    decibels = colour[:, None] * ((2 * chosen.uniform(4) - 1) @ cosines) - snr[:, None]  # (B, F)
    speech = x.sum(1) / on(x, chosen.lengths[:, None])  # its mean power at each frequency
    return x + hiss(x, chosen) * (speech * on(x, 10 ** (decibels / 10)))[:, None]


@effect("spectrogram", low=Parameter("175~175", 0, 4000), high=Parameter("4500~1300", 500, 8000))
def _line(x: Tensor, chosen: Chosen, low: ndarray, high: ndarray) -> Tensor:
    """A band-pass filter from `low` to `high` Hz, like a telephone line or a low sample rate."""
    hertz = np.linspace(1, SAMPLE_RATE / 2, x.shape[2])
    steepness = 10 + 70 * chosen.uniform(1)  # from a gentle slope to a resampler's cliff
    outside = (low[:, None] / hertz) ** 6 + (hertz / high[:, None]) ** steepness  # near 0 within
    return x * on(x, 1 / (1 + outside))[:, None]


@effect(
    "features",
    bands=Parameter("2", 0, 20, whole=True),
    band_size=Parameter("10", 0, 80, whole=True),
    rate=Parameter("0.5", 0, 20),
    size=Parameter("100", 0, 2000),
)
def specaugment(
    x: Tensor, chosen: Chosen, bands: ndarray, band_size: ndarray, rate: ndarray, size: ndarray
) -> Tensor:
    """SpecAugment (Park et al., 2019): hide parts of the features, so that no one cue is relied on.

    It masks `bands` bands of up to `band_size` mels, and `rate` spans of time per second, each up
    to `size` ms long. What is hidden becomes 0, which is the mean of the features.
    """
    band_sizes = chosen.uniform(bands.max()) * (band_size[:, None] + 1)  # (B, bands)
    x = zero_bands(x, chosen, bands, band_sizes)

    # Adding a uniform draw before rounding down makes 1.3 spans 1 or 2, and 1.3 on average.
    counts = (rate * chosen.lengths / FRAME_RATE + chosen.uniform(1)[:, 0]).astype(int)
    longest = np.minimum(size * FRAME_RATE / 1000, chosen.lengths / 5)  # a fifth of it, at most
    sizes = chosen.uniform(counts.max()) * (longest[:, None] + 1)  # (B, spans), in frames
    return zero_times(x, chosen, counts, sizes)


@effect("utterances")
def join(first: Tensor, second: Tensor) -> Tensor:
    """A second utterance follows, sound and text, as in a long recording.

    This is no usual effect, as it needs another utterance: `data.py` chooses that, and calls this
    first.
    """
    return torch.cat([first, second])


# What effects are built from. Nothing here waits for the GPU, and nothing lets an utterance's
# result depend on its batch or its padding.


def resize(x: Tensor, length: int) -> Tensor:
    """Pad or trim the time axis."""
    if x.shape[1] >= length:
        return x[:, :length]
    missing = length - x.shape[1]
    return F.pad(x, (0, missing) if x.ndim == 2 else (0, 0, 0, missing))


def on(x: Tensor, array: ndarray) -> Tensor:
    """The array on the device of `x`, with no wait for it."""
    if array.dtype == "f8":
        array = array.astype("f4")
    return to_device(torch.from_numpy(array), x.device)


def _zero(x: Tensor, is_hidden: Tensor) -> Tensor:
    """In place, where `is_hidden` (B, T) is true."""
    return x.masked_fill_(is_hidden if x.ndim == 2 else is_hidden[..., None], 0)


def zero_padding(x: Tensor, lengths: ndarray) -> Tensor:
    if (shortest := int(lengths.min())) < x.shape[1]:  # no padding comes before that
        places = torch.arange(shortest, x.shape[1], device=x.device)
        _zero(x[:, shortest:], places >= on(x, lengths[:, None]))
    return x


def _spans(
    chosen: Chosen, counts: ndarray, sizes: ndarray, extents: ndarray | int, length: int
) -> ndarray:
    """(B, length): true in `counts` (B,) spans, at random places within the first `extents`.

    `sizes` is (B, 1) or (B, spans).
    """
    sizes = np.minimum(sizes, extents).astype(int) * (np.arange(counts.max()) < counts[:, None])
    starts = (chosen.uniform(counts.max()) * (extents - sizes + 1)).astype(int)
    places = np.arange(length)
    return ((places >= starts[..., None]) & (places < (starts + sizes)[..., None])).any(1)


def zero_times(x: Tensor, chosen: Chosen, counts: ndarray, sizes: ndarray) -> Tensor:
    """Zero `counts` stretches of time in each utterance, of these sizes, at random places."""
    is_hidden = _spans(chosen, counts, sizes, extents=chosen.lengths[:, None], length=x.shape[1])
    return _zero(x, on(x, is_hidden))


def zero_bands(x: Tensor, chosen: Chosen, counts: ndarray, sizes: ndarray) -> Tensor:
    """Zero `counts` bands of frequency in each utterance, of these sizes, at random places."""
    is_hidden = _spans(chosen, counts, sizes, extents=x.shape[2], length=x.shape[2])  # (B, F)
    return x.mul_(on(x, ~is_hidden[:, None]))


def resample(x: Tensor, chosen: Chosen, takes: ndarray, bands: ndarray) -> Tensor:
    """Give 100 samples for every `takes` (B,), keeping the lowest share `bands` of the spectrum.

    One small product serves any mix of ratios, so no draw can ask for a huge kernel.
    """
    # Each block of 100 outputs is a window of inputs (B, blocks, size) times its utterance's
    # filters.
    margin = filter_margin(bands.min())
    size = int(takes.max()) + 2 * margin
    blocks = np.arange((chosen.lengths // takes).max() + 1)
    starts = np.minimum(takes[:, None] * blocks, x.shape[1] + margin)
    windows = F.pad(x, (margin, size)).flatten().unfold(0, size, 1)
    starts += np.arange(len(x))[:, None] * (margin + x.shape[1] + size)
    windows = windows.index_select(0, on(x, starts.ravel())).view(len(x), -1, size)
    return (windows @ sinc_filters(on(x, takes / 100), on(x, bands), 100, margin, size)).flatten(1)


@cache
def _white_noise(bins: int, device: torch.device) -> Tensor:
    """(1000, bins): the spectrogram of ten seconds of white noise, with a mean of 1."""
    size, hop = 2 * (bins - 1), HOP_SAMPLES  # its frames overlap as those of speech do
    wave = np.random.default_rng(0).standard_normal(999 * hop + size)
    frames = np.lib.stride_tricks.sliding_window_view(wave, size)[::hop]
    power = np.abs(np.fft.rfft(frames * np.hanning(size))) ** 2
    return torch.tensor(power / power.mean(), dtype=torch.float32, device=device)


def hiss(x: Tensor, chosen: Chosen) -> Tensor:
    """Shaped like the spectrogram `x`: that of white noise, a new stretch for each utterance."""
    noise = _white_noise(x.shape[2], x.device)
    frames = (chosen.uniform(1) * len(noise)).astype(int) + np.arange(x.shape[1])
    return F.embedding(on(x, frames % len(noise)), noise)


def quietest(x: Tensor, chosen: Chosen) -> Tensor:
    """(B, 1): the place of each utterance's frame with the least power."""
    is_padding = np.arange(x.shape[1]) >= chosen.lengths[:, None]
    return x.sum(2).masked_fill(on(x, is_padding), math.inf).argmin(1, keepdim=True)


def insert(x: Tensor, sound: Tensor, start: Tensor, frames: Tensor) -> Tensor:
    """With the first `frames` (B, 1) of `sound` put before the frame `start` (B, 1)."""
    both = torch.cat([x, sound], 1)
    places = torch.arange(both.shape[1], device=x.device)
    sources = torch.where(places < start, places, places - frames)  # what follows moves on
    is_sound = (start <= places) & (places < start + frames)
    sources = torch.where(is_sound, x.shape[1] + places - start, sources)
    return both.take_along_dim(sources[..., None], 1)


# Drawing and applying. Speeds are drawn ahead of the rest, as the sampler needs each utterance's
# length. An entry's slot is a number that stands for it.


def parse(texts: Sequence[str], domains: Collection[str] = DOMAINS) -> list[Entry]:
    """From words such as "speed[p=0.5]" to entries. `domains` are those that the encoder has."""
    return parse_entries(texts, EFFECTS, domains)


def mix(keys: np.ndarray, salt: int | np.ndarray) -> np.ndarray:
    """New 64-bit keys, unrelated to the old ones and to those of any other salt (SplitMix64)."""
    x = keys + (np.array(salt, np.uint64, ndmin=1) + 1) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def to_uniform(keys: np.ndarray) -> np.ndarray:
    """A number in [0, 1) for each key."""
    return (keys >> 11) * 2.0**-53


def hash_keys(seed: int, epoch: int, ids: int | np.ndarray) -> np.ndarray:
    """A key for each of these ids, such as an epoch's utterances: a hash of all three numbers."""
    return mix(mix(mix(np.zeros(1, np.uint64), seed), epoch), ids)


class Draws(NamedTuple):
    """All that decides the augmentation of one batch."""

    entries: list[Entry]
    keys: ndarray  # (B,), from `hash_keys`
    clock: float
    speeds: dict[int, ndarray]  # (B,) in percent, by the slot of each entry that changes length
    view: int = 0  # another number gives other masks on the features, of the very same audio

    def select(self, share: slice) -> "Draws":
        speeds = {slot: percent[share] for slot, percent in self.speeds.items()}
        return self._replace(keys=self.keys[share], speeds=speeds)


def draw(
    entries: list[Entry], keys: ndarray, clock: float, characters_a_second: ndarray | float = 0,
    seconds: ndarray | float = 0,
) -> Draws:  # fmt: skip
    """Draw each utterance's speeds. Speech that is fast already is sped up less, or not at all."""
    fastest = 100 * _FASTEST_CHARACTERS_A_SECOND / np.maximum(characters_a_second, 1)
    fastest = np.clip(fastest, 100, _FASTEST)
    speeds = {}
    factor_so_far = np.ones(len(keys))  # the limits are for all the entries together
    for entry in entries:
        if entry.effect.stretches:
            chosen, drawn = draw_entry(entry, keys, clock)
            chosen &= seconds <= entry.effect.longest_seconds
            least = np.ceil(_SLOWEST / factor_so_far)
            most = np.floor(fastest / factor_so_far + 1e-6)
            percent = np.where(chosen, np.rint(100 * drawn["factor"]), 100).clip(least, most)
            speeds[entry.slot] = percent.astype(int)
            factor_so_far *= percent / 100
    return Draws(entries, keys, clock, speeds)


def draw_entry(entry: Entry, keys: ndarray, clock: float) -> tuple[ndarray, dict[str, ndarray]]:
    """From each utterance's key: whether this entry applies to it, and the values for it."""
    keys = mix(keys, entry.slot)  # mixing in another number gives other, unrelated keys
    drawn = {}
    for salt, (name, value) in enumerate(entry.values.items(), 2):
        uniforms = to_uniform(mix(keys, salt)) if value.radius else np.zeros(len(keys))
        drawn[name] = value.at(clock, uniforms)
    chosen = to_uniform(mix(keys, 1)) < drawn.pop("p")
    return chosen, drawn


def is_chosen(entries: list[Entry], keys: ndarray, clock: float) -> ndarray:
    """(B,): the utterances to which any of these entries applies."""
    chosen = [draw_entry(entry, keys, clock)[0] for entry in entries]
    return np.any([np.zeros(len(keys), bool), *chosen], axis=0)


def is_erased(draws: Draws) -> ndarray:
    """(B,): the utterances that will have no speech left in them."""
    erasing = [entry for entry in draws.entries if entry.effect.erases]
    return is_chosen(erasing, draws.keys, draws.clock)


def _stretch(lengths: ndarray, percent: ndarray) -> ndarray:
    return (lengths * 100 + percent - 1) // percent  # rounded up


def final_frames(draws: Draws, samples: ndarray) -> ndarray:
    """How many frames utterances of so many samples will have, once these draws are applied."""
    stretching = [entry for entry in draws.entries if entry.slot in draws.speeds]
    for entry in stretching:
        if entry.domain == "signal":
            samples = _stretch(samples, draws.speeds[entry.slot])
    frames = frame_count(samples)
    for entry in stretching:
        if entry.domain == "spectrogram":
            frames = _stretch(frames, draws.speeds[entry.slot])
    return frames


def most_frames(entries: list[Entry], samples: int) -> int:
    """The most that `final_frames` can give, whatever is drawn and at any clock."""
    stretching = [entry for entry in entries if entry.effect.stretches]
    most = 0.0
    # The longest utterance need not end up longest: 4 s with a pause may be 8 s, while 6 s gets
    # none.
    for limit in [math.inf, *(entry.effect.longest_seconds for entry in stretching)]:
        length, slowest = round(min(samples, limit * SAMPLE_RATE)), 1.0
        for entry in stretching:
            if length <= entry.effect.longest_seconds * SAMPLE_RATE:
                least = min(entry.values["factor"].range(clock)[0] for clock in (0, 1))
                slowest *= min(1, round(least, 2))
        most = max(most, frame_count(length) / max(slowest, _SLOWEST / 100))
    return math.ceil(most) + 4 * (1 + len(stretching))  # each effect may round up


def apply(domain: str, x: Tensor, lengths: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
    """Run the entries of one domain, and give the result and its lengths. It may overwrite `x`."""
    sizes = lengths.numpy()
    if entries := [entry for entry in draws.entries if entry.domain == domain]:
        x = zero_padding(x, sizes)
    for entry in entries:
        x, sizes = _apply_entry(entry, x, sizes, draws)
    return x, torch.from_numpy(sizes)


def _apply_entry(entry: Entry, x: Tensor, lengths: ndarray, draws: Draws) -> tuple[Tensor, ndarray]:
    """Take out the utterances that are chosen for this entry, run its effect, and put them back."""
    effect = entry.effect
    keys = draws.keys
    if draws.view and entry.domain in ("features", "encoder"):
        keys = mix(keys, draws.view)
    applies, drawn = draw_entry(entry, keys, draws.clock)
    new_lengths = lengths
    if effect.stretches:  # keep to the speeds for which the buckets were planned
        percent = draws.speeds[entry.slot]
        applies, drawn["factor"] = percent != 100, percent / 100
        new_lengths = _stretch(lengths, percent)
    applies &= lengths > 0
    if not applies.any():
        return x, lengths

    values: dict[str, ndarray | Tensor] = {name: each[applies] for name, each in drawn.items()}
    if effect.source:
        values["source"] = effect.source(entry.source, x.device)
    chosen = Chosen(lengths[applies], mix(keys[applies], entry.slot))
    places = None if applies.all() else on(x, np.flatnonzero(applies))  # on its device
    taken = x if places is None else x.index_select(0, places)
    changed = effect.function(taken, chosen, **values)
    if entry.domain == "spectrogram" and effect.movable:
        changed = changed.clamp_(min=0)  # noise must not leave a negative power

    longest = max(x.shape[1], new_lengths.max())
    changed = zero_padding(resize(changed, longest), new_lengths[applies])
    if places is None:
        return changed, new_lengths
    return resize(x, longest).index_copy_(0, places, changed), new_lengths


if __name__ == "__main__":
    from commands import preview

    command(preview.main)
