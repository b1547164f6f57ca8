"""Augmentation: random changes to the audio, so that the model never hears a row the same twice.

`speed[p=0.5,factor=1~0.1]` changes the speed of half of the rows, by a factor from 0.9 to 1.1:
`a~r` is a uniform draw within r of a, and `a:b` moves from a to b as training goes on. This file
has the default effects, splicing, the operations that effects are built from, that language, and
then drawing and applying. `extras/augmentation` has 17 more effects.

Each effect works in one domain, on the way from the file to the model: on the waveform ("signal"),
on its "spectrogram" (the power at each frequency, in frames of 10 ms), or on the "features" that
the model hears (the logs of 80 bands of that, called mels). `model.py` makes those.

In each epoch a row has a key, a hash of the seed, the epoch and its number. All its random draws
are further hashes of that key. So there is no generator to save, and a row gets the same draws in
any batch, on any machine. Draws are made on the CPU, and effects run on whole batches on the GPU.

Try: python augment.py speech.wav heard.wav --augment 'reverb[delay=50]' speed --plot seen.png

Shapes: B rows, S samples, T frames, F frequency bins. `x` is (B, S) or (B, T, F).
"""

import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor
from torchaudio.functional import forced_align

from audio import filter_margin, sinc_filters
from console import UserError, command, nearest, say
from model import FRAME_RATE, HOP_SAMPLES, SAMPLE_RATE, frame_count, moved

_MOVABLE_TO = ("signal", "spectrogram", "features")
# In the order in which they apply. The first two are for effects that run as the rows are read.
_DOMAINS = ("rows", "workers", *_MOVABLE_TO, "encoder", "context")
_NEEDS = {
    "rows": "It is not for --pretrained",
    "encoder": "It needs --pretrained",
    "context": "It needs --streaming",
}
_OTHER_SPELLINGS = {"num_t": "nt", "num_f": "nf", "warp_t": "wt", "warp_f": "wf"}  # DeepSpeech's
_SLOWEST, _FASTEST = 50, 200  # percent, for all the effects that change length together
_FASTEST_CHARACTERS_A_SECOND = 20  # beyond this, CTC would run out of frames


class Parameter(NamedTuple):
    default: str  # in the language of --augment
    low: float  # a draw is clamped to these
    high: float
    whole: bool = False


class Effect(NamedTuple):
    function: Callable[..., Tensor]
    domain: str
    parameters: dict[str, Parameter]
    stretches: bool = False  # it divides a row's length by its `factor`
    longest_seconds: float = math.inf  # a longer row is not stretched by it
    erases: bool = False  # it leaves no speech, so the row's text becomes empty
    movable: bool = False  # `domain=` can choose another
    source: Callable[[str, torch.device], Tensor] | None = None  # loads what `source=` names


EFFECTS: dict[str, Effect] = {}


def effect(domain: str, **options: Any) -> Callable[[Callable[..., Tensor]], Any]:
    """Make a function an effect that --augment can name. Give its `Parameter`s, and any options.

    It gets the rows chosen for it, which it may overwrite, their `Rows`, and an array of B drawn
    values for each parameter. What it leaves in the padding is zeroed.
    """
    parameters = {name: each for name, each in options.items() if isinstance(each, Parameter)}
    others = {name: each for name, each in options.items() if name not in parameters}

    def declare(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        EFFECTS[function.__name__.lstrip("_")] = Effect(function, domain, parameters, **others)
        return function

    return declare


@dataclass
class Rows:
    """The lengths of the rows chosen for an effect, and their own randomness."""

    lengths: ndarray
    keys: ndarray

    def uniform(self, count: int) -> ndarray:
        """(B, count) fresh draws from [0, 1). A larger count only adds columns."""
        self.keys = mix(self.keys, 0)
        return _uniform(mix(self.keys[:, None], np.arange(1, count + 1)))


# The default effects. Most are mild, as heavier ones did harm on a few hours of speech.
# `on(x, array)` puts drawn values on the device of `x`. `hiss` is the spectrogram of white noise,
# which flickers around 1, and gives a smooth power the grain of a real sound.


@effect("signal", factor=Parameter("1~0.1", 0.5, 2), stretches=True)
def _speed(x: Tensor, rows: Rows, factor: ndarray) -> Tensor:
    """Play faster or slower, pitch and all, which sounds like another speaker (Ko et al., 2015)."""
    takes = np.rint(100 * factor).astype(int)  # at 1.1, every 110 samples become 100
    kept_band = np.minimum(1, 1 / factor)  # what would rise above the top frequency must go
    return resampled(x, rows, takes, kept_band)


@effect("signal", level=Parameter("0.3~0.2", 0.01, 1))
def _overload(x: Tensor, rows: Rows, level: ndarray) -> Tensor:
    """Cut off whatever is above the share `level` of the peak, as too loud a recording does."""
    x = zero_padding(x - x.sum(1, keepdim=True) / on(x, rows.lengths[:, None]), rows.lengths)
    limit = x.abs().amax(1, keepdim=True) * on(x, level)[:, None]
    return x.clamp(-limit, limit)


@effect("spectrogram", voices=Parameter("3~3", 0, 8, whole=True), erases=True)
def _music(x: Tensor, rows: Rows, voices: ndarray) -> Tensor:
    """Drums and tunes, or with no `voices` a hiss, in the place of the speech and of its text.

    A model that has only ever heard speech takes any sound for words. A first reading can skip
    how the notes are made, from draws between 0 and 1.
    """
    hertz = on(x, np.linspace(1, SAMPLE_RATE / 2, x.shape[2]))
    y = 1e-4 * hiss(x, rows)
    for voice in range(voices.max()):
        pace, fading, rising = rows.uniform(3).T[..., None]  # each (B, 1)
        # Each (B, T). A note lasts from 0.1 to 1.3 s, over which its age runs from 0 to 1.
        notes, age = np.divmod(np.arange(x.shape[1]) / (10 + 120 * pace**2), 1)
        keys = mix(rows.keys[:, None], notes)  # so that each note has draws of its own
        loudness, tone, pitch = (on(x, _uniform(mix(keys, n)))[..., None] for n in range(3))
        swell = np.minimum((age + 0.02) / (rising**3 + 1e-3), 1) ** 2  # struck, or bowed
        level = on(x, swell * np.exp(-10 * fading * age) * (voice < voices[:, None]))[..., None]
        band = 1 / (1 + (hertz / (200 * 30**tone)).log() ** 4)  # somewhere from 200 to 6,000 Hz
        if voice % 3 == 2:  # a drum is noise
            sound = hiss(x, rows)
        else:  # a tune has only what is near a multiple of its pitch, each with a gain of its own
            pitch = 60 * 15**pitch  # up to 900 Hz
            multiples = (hertz / pitch).round().clamp(min=1)  # (B, T, F), and at most 133
            timbre = on(x, 100 * 30 ** -rows.uniform(134))[:, None]
            gains = timbre.take_along_dim(multiples.long(), 2)
            sound = gains / (1 + ((hertz - pitch * multiples) / 35) ** 6)
        y += sound * band * level * 100**-loudness
    return y


@effect(
    "spectrogram",
    factor=Parameter("0.6~0.1", 0.5, 1),
    level=Parameter("5~15", -200, 60),
    stretches=True,
    longest_seconds=4,  # longer rows have pauses of their own
)
def _pause(x: Tensor, rows: Rows, factor: ndarray, level: ndarray) -> Tensor:
    """A pause before and after, so that the row itself is only the share `factor` of the result.

    A model that has heard only tightly cut clips is lost when someone waits before speaking. The
    pause sounds like the row's quietest frame, `level` dB louder. The row grows as it would at the
    speed `factor`, so the rest of this file treats it as a speed.
    """
    added = (rows.lengths / factor - rows.lengths).astype(int)
    before = (rows.uniform(1)[:, 0] * added).astype(int)
    is_padding = on(x, np.arange(x.shape[1]) >= rows.lengths[:, None])
    quietest = x.sum(2).masked_fill(is_padding, math.inf).argmin(1)  # (B,)
    tone = x.take_along_dim(quietest[:, None, None], 1) * on(x, 10 ** (level / 10))[:, None, None]
    y = hiss(resized(x, x.shape[1] + added.max() + 1), rows) * tone
    for row, (start, length) in enumerate(zip(before.tolist(), rows.lengths.tolist(), strict=True)):
        y[row, start : start + length] = x[row, :length]
    return y


# The next four make the speech sound as if it had been recorded elsewhere. They work on the
# spectrogram, where the powers of two sounds add up, and a filter is a factor for each frequency.
# Powers are compared in decibels (dB): each 10 dB is a factor of 10.


@effect("spectrogram", depth=Parameter("8~8", 0, 60))
def _fade(x: Tensor, rows: Rows, depth: ndarray) -> Tensor:
    """The loudness drifts by up to `depth` dB each way, as when a speaker moves or turns away."""
    slowness, start = rows.uniform(2).T[..., None]  # each (B, 1)
    cycles = start + np.arange(x.shape[1]) / FRAME_RATE / (3 + 9 * slowness)  # of 3 to 12 s
    return x * on(x, 10 ** (depth[:, None] * np.sin(2 * np.pi * cycles) / 10))[..., None]


@effect("spectrogram", decay=Parameter("450~350", 20, 1500), level=Parameter("7~9", -20, 100))
def _room(x: Tensor, rows: Rows, decay: ndarray, level: ndarray) -> Tensor:
    """Echoes, whose sum is `level` dB under the speech, and which fall by 60 dB in `decay` ms."""
    decay_frames = decay[:, None, None] * FRAME_RATE / 1000
    kept = 1e-6 ** (1 / decay_frames)  # from one frame to the next
    # echoes[t] is the sum of kept**k * x[t - 2 - k] for k under 64. Each pass doubles the terms.
    echoes = F.pad(x, (0, 0, 2, 0))[:, :-2]
    for delay in 1, 2, 4, 8, 16, 32:
        echoes[:, delay:] += echoes[:, :-delay] * on(x, kept**delay)
    gain = 10 ** (-level[:, None, None] / 10) * (1 - kept)  # the kept**k add up to 1 / (1 - kept)
    return x + echoes * hiss(x, rows) * on(x, gain)


@effect("spectrogram", snr=Parameter("17~13", -40, 100), colour=Parameter("15", 0, 60))
def _noise(x: Tensor, rows: Rows, snr: ndarray, colour: ndarray) -> Tensor:
    """A steady noise, `snr` dB (the signal-to-noise ratio) under the speech at each frequency.

    It strays from that by about `colour` dB, which makes it anything from a rumble to a whisper.
    """
    places = np.linspace(0, 1, x.shape[2]) ** 0.5  # with the low frequencies spread out, as we hear
    bends = np.arange(1, 5)[:, None]
    cosines = np.cos(np.pi * bends * places) / bends  # (4, F): any mix of them is a smooth curve
    decibels = colour[:, None] * ((2 * rows.uniform(4) - 1) @ cosines) - snr[:, None]  # (B, F)
    speech = x.sum(1) / on(x, rows.lengths[:, None])  # its mean power at each frequency
    return x + hiss(x, rows) * (speech * on(x, 10 ** (decibels / 10)))[:, None]


@effect("spectrogram", low=Parameter("175~175", 0, 4000), high=Parameter("4500~1300", 500, 8000))
def _line(x: Tensor, rows: Rows, low: ndarray, high: ndarray) -> Tensor:
    """Pass only what is from `low` to `high` Hz, as a telephone line or a low sample rate does."""
    hertz = np.linspace(1, SAMPLE_RATE / 2, x.shape[2])
    steepness = 10 + 70 * rows.uniform(1)  # from a gentle slope to a resampler's cliff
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
    x: Tensor, rows: Rows, bands: ndarray, band_size: ndarray, rate: ndarray, size: ndarray
) -> Tensor:
    """SpecAugment (Park et al., 2019): hide parts of the features, so that no one cue is relied on.

    It hides `bands` bands of up to `band_size` mels, and `rate` spans a second of up to `size`
    ms. What is hidden becomes 0, which is the mean of the features.
    """
    band_sizes = rows.uniform(bands.max()) * (band_size[:, None] + 1)  # (B, bands)
    x = zero_bands(x, rows, bands, band_sizes)

    # Adding a uniform draw before rounding down makes 1.3 spans 1 or 2, and 1.3 on average.
    counts = (rate * rows.lengths / FRAME_RATE + rows.uniform(1)[:, 0]).astype(int)
    longest = np.minimum(size * FRAME_RATE / 1000, rows.lengths / 5)  # at most a fifth of the row
    sizes = rows.uniform(counts.max()) * (longest[:, None] + 1)  # (B, spans), in frames
    return zero_times(x, rows, counts, sizes)


@effect("rows")
def join(first: Tensor, second: Tensor) -> Tensor:
    """A second row follows, sound and text, as one sentence follows another in a long recording.

    This is no usual effect, as it needs another row: `data.py` chooses that, and calls this first.
    """
    return torch.cat([first, second])


def spliced(
    wave: Tensor, tokens: Tensor, spellings: ndarray, log_probs: Tensor, hop_samples: int,
    chance: float, key: ndarray,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Cut one row's wave and tokens at the same places, and shuffle the pieces (--splice).

    A model soon learns a few hours of sentences by heart, but shuffled ones force it to listen
    (after Lam et al., 2021). Its own `log_probs` (T, V) show where the tokens are: see `model.py`.
    `spellings` has each token's text, which for the first of a word begins with a space.
    """
    # Forced alignment: the likeliest token for each frame, given that they must spell this text.
    path, _ = forced_align(log_probs[None], tokens[None])
    is_heard = log_probs.argmax(1) == path[0]
    if is_heard[path[0] > 0].sum() < len(tokens) / 3:  # cuts by guesswork would stop it learning
        return wave, tokens
    path = np.pad(path[0].numpy(), 1)  # with a blank, which is 0, at each end
    changes = np.flatnonzero(np.diff(path))
    starts = changes[path[changes + 1] > 0]  # each token's first frame
    ends = changes[path[changes] > 0]  # and the one after its last

    # Cut before words. Some languages have very long ones, or no spaces, so cut within those too,
    # though only before a letter: an accent or a vowel sign must stay with its own.
    begins_word, is_space = np.char.startswith(spellings, " "), spellings == " "
    words = begins_word.cumsum()  # the number of each token's word
    is_inner = (np.bincount(words)[words] > 9) & np.char.isalpha(spellings.astype("U1"))
    chances = np.where(begins_word, chance, is_inner * chance / 2)
    draws = Rows(np.zeros(1), mix(key, 2**32))  # unrelated to those of any entry
    is_cut = draws.uniform(len(tokens))[0] < chances
    cuts = 1 + np.flatnonzero(is_cut[1:] & ~is_space[:-1])  # the tokens that begin a new piece

    # In time, a cut is half-way between its neighbours, passing over a space, which has no sound.
    middles = (ends[cuts - 1] + starts[cuts + is_space[cuts]]) / 2
    samples = (middles - 1.25).clip(0) * hop_samples  # the model's frames are that many late
    sounds = wave.tensor_split(samples.astype(int).tolist())
    texts = tokens.tensor_split(cuts.tolist())
    order = draws.uniform(len(texts))[0].argsort()
    return torch.cat([sounds[i] for i in order]), torch.cat([texts[i] for i in order])


# What effects are built from. Nothing here waits for the GPU, and nothing lets a row's result
# depend on its batch or its padding. A first reading can skip to the language.


def resized(x: Tensor, length: int) -> Tensor:
    """Pad or trim the time axis."""
    if x.shape[1] >= length:
        return x[:, :length]
    missing = length - x.shape[1]
    return F.pad(x, (0, missing) if x.ndim == 2 else (0, 0, 0, missing))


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
    # Each block of 100 outputs is a window of inputs (B, blocks, size) times its row's filters.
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
    size, hop = 2 * (bins - 1), HOP_SAMPLES  # its frames overlap as those of speech do
    wave = np.random.default_rng(0).standard_normal(999 * hop + size)
    frames = np.lib.stride_tricks.sliding_window_view(wave, size)[::hop]
    power = np.abs(np.fft.rfft(frames * np.hanning(size))) ** 2
    return torch.tensor(power / power.mean(), dtype=torch.float32, device=device)


def hiss(x: Tensor, rows: Rows) -> Tensor:
    """Shaped like the spectrogram `x`: that of white noise, another stretch of it for each row."""
    noise = _white_noise(x.shape[2], x.device)
    frames = (rows.uniform(1) * len(noise)).astype(int) + np.arange(x.shape[1])
    return F.embedding(on(x, frames % len(noise)), noise)


# The language, which is DeepSpeech's. An entry is `name[parameter=value,...]`.


class _Value(NamedTuple):
    """`start:end~radius`: a uniform draw around a centre that moves from `start` to `end`.

    It moves with the clock, which runs from 0 to 1 over --augment-ramp.
    """

    start: float
    end: float
    radius: float
    parameter: Parameter

    def at(self, clock: float, uniforms: ndarray) -> ndarray:
        centre = self.start + clock * (self.end - self.start)
        drawn = centre + self.radius * (2 * uniforms - 1)
        drawn = np.clip(drawn, self.parameter.low, self.parameter.high)
        return np.rint(drawn).astype(int) if self.parameter.whole else drawn

    def range(self, clock: float) -> list[float]:
        """The least and the most that can be drawn."""
        return self.at(clock, np.array([0, 1])).tolist()

    def __str__(self) -> str:
        def shown(least: float, most: float) -> str:
            return f"{least:g}" if least == most else f"{least:g} to {most:g}"

        first, last = shown(*self.range(clock=0)), shown(*self.range(clock=1))
        return first if first == last else f"{first} at first and {last} at last"


@dataclass(frozen=True)
class Entry:
    """One word of `--augment`: an effect, with a value for each of its parameters."""

    name: str
    effect: Effect
    slot: int  # its place in the list, which gives it draws of its own
    domain: str
    values: dict[str, _Value]
    source: str = ""  # of noises or room responses, for the effects that need one

    def draw(self, keys: ndarray, clock: float) -> tuple[ndarray, dict[str, ndarray]]:
        """From each row's hash key: whether this entry applies to it, and the values for it."""
        keys = mix(keys, self.slot)  # mixing in another number gives other, unrelated keys
        drawn = {}
        for salt, (name, value) in enumerate(self.values.items(), 2):
            uniforms = _uniform(mix(keys, salt)) if value.radius else np.zeros(len(keys))
            drawn[name] = value.at(clock, uniforms)
        chosen = _uniform(mix(keys, 1)) < drawn.pop("p")
        return chosen, drawn


def parse(texts: Sequence[str], domains: Collection[str] = _DOMAINS) -> list[Entry]:
    """The entries of `--augment` in the order in which they apply. `domains` are the encoder's."""
    if "none" in texts:
        if len(texts) > 1:
            raise UserError("--augment none turns everything off. Give it alone, or leave it out.")
        return []
    entries = []
    for slot, text in enumerate(texts):
        try:
            entries.append(entry := _parse_entry(text, slot))
            if entry.domain != "workers" and entry.domain not in domains:
                remedy = "Add domain=signal" if entry.effect.movable else "Leave it out"
                remedy = _NEEDS.get(entry.domain, remedy)
                raise UserError(f"this encoder does not have the domain {entry.domain}. {remedy}.")
        except UserError as error:
            raise UserError(f"--augment '{text}': {error}") from None
    return sorted(entries, key=lambda entry: _DOMAINS.index(entry.domain))


def _effect_named(name: str) -> Effect:
    if name not in EFFECTS:
        from extras.augmentation import effects  # noqa: F401, as importing declares them
    if name not in EFFECTS:
        raise UserError(f"there is no effect {name}. {nearest(name, EFFECTS)}")
    return EFFECTS[name]


def _parse_entry(text: str, slot: int) -> Entry:
    match = re.fullmatch(r"\s*(?P<name>\w+)\s*(\[(?P<inside>[^][]*)\])?\s*", text)
    if not match:
        raise UserError("write name or name[key=value,...], each entry as an argument of its own.")
    name, effect = match["name"], _effect_named(match["name"])
    parameters = {"p": Parameter("1", 0, 1), **effect.parameters}  # its chance, for a row
    known = list(parameters)
    if effect.movable:
        known.append("domain")
    if effect.source:
        known.append("source")

    given: dict[str, str] = {}
    for setting in filter(str.strip, (match["inside"] or "").split(",")):
        typed, _, value = (part.strip() for part in setting.partition("="))
        word = _OTHER_SPELLINGS.get(typed, typed)
        if word not in known:
            raise UserError(f"{name} has no key {typed}. {nearest(typed, known)}")
        if word in given:
            raise UserError(f"{word} is given twice. Keep one.")
        given[word] = value
    if "domain" in given and given["domain"] not in _MOVABLE_TO:
        hint = nearest(given["domain"], _MOVABLE_TO)
        raise UserError(f"there is no domain {given['domain']}. {hint}")
    if effect.source and not given.get("source"):
        raise UserError(f"{name} needs source=, with an audio file, a folder or a manifest.")
    values = {
        word: _parse_value(word, given.get(word, parameter.default), parameter)
        for word, parameter in parameters.items()
    }
    domain = given.get("domain", effect.domain)
    return Entry(name, effect, slot, domain, values, given.get("source", ""))


def _parse_value(name: str, text: str, parameter: Parameter) -> _Value:
    number = r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*"
    match = re.fullmatch(f"{number}(?::{number})?(?:~{number})?", text)
    if not match:
        raise UserError(f"{name}={text} is not a value. Write v, v~radius, a:b or a:b~radius.")
    start, end, radius = float(match[1]), float(match[2] or match[1]), float(match[3] or 0)
    if radius < 0 or not math.isfinite(end - start + radius):
        raise UserError(f"{name}={text} needs finite numbers, and a radius of 0 or more.")
    if parameter.whole and not (start.is_integer() and end.is_integer()):
        raise UserError(f"{name}={text} must be a whole number.")
    if name == "p" and not (0 <= start <= 1 and 0 <= end <= 1):
        raise UserError(f"p={text} is a chance, and must be from 0 to 1.")
    return _Value(start, end, radius, parameter)


def announce(entries: list[Entry], device: torch.device) -> None:
    """Print what each entry will really draw, and load the sources."""
    for entry in entries:
        shown = ", ".join(f"{name} {value}" for name, value in entry.values.items())
        if math.isfinite(longest := entry.effect.longest_seconds):
            shown += f", for rows of up to {longest:g} s"
        say(f"augment  {entry.name} ({entry.domain}): {shown}")
        if entry.effect.source:
            entry.effect.source(entry.source, device)


# Drawing and applying. Speeds are drawn ahead of the rest, as the plan needs each row's length.


def mix(keys: np.ndarray, salt: int | np.ndarray) -> np.ndarray:
    """New 64-bit keys, unrelated to the old ones and to those of any other salt (SplitMix64)."""
    x = keys + (np.array(salt, np.uint64, ndmin=1) + 1) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def _uniform(keys: np.ndarray) -> np.ndarray:
    """A number in [0, 1) for each key."""
    return (keys >> 11) * 2.0**-53


def row_keys(seed: int, epoch: int, rows: int | np.ndarray) -> np.ndarray:
    """A key for each of these rows, which is new in each epoch."""
    return mix(mix(mix(np.zeros(1, np.uint64), seed), epoch), rows)


class Draws(NamedTuple):
    """All that decides the augmentation of one batch."""

    entries: list[Entry]
    keys: ndarray  # (B,), from `row_keys`
    clock: float
    speeds: dict[int, ndarray]  # (B,) in percent, by the slot of each entry that changes length
    view: int = 0  # another number gives other masks on the features, of the very same audio

    def part(self, rows: slice) -> "Draws":
        speeds = {slot: percent[rows] for slot, percent in self.speeds.items()}
        return self._replace(keys=self.keys[rows], speeds=speeds)


def draw(
    entries: list[Entry], keys: ndarray, clock: float, characters_a_second: ndarray | float = 0,
    seconds: ndarray | float = 0,
) -> Draws:  # fmt: skip
    """Draw each row's speeds. Speech that is fast already is sped up less, or not at all."""
    fastest = 100 * _FASTEST_CHARACTERS_A_SECOND / np.maximum(characters_a_second, 1)
    fastest = np.clip(fastest, 100, _FASTEST)
    speeds = {}
    factor_so_far = np.ones(len(keys))  # the limits are for all the entries together
    for entry in entries:
        if entry.effect.stretches:
            chosen, drawn = entry.draw(keys, clock)
            chosen &= seconds <= entry.effect.longest_seconds
            least = np.ceil(_SLOWEST / factor_so_far)
            most = np.floor(fastest / factor_so_far + 1e-6)
            percent = np.where(chosen, np.rint(100 * drawn["factor"]), 100).clip(least, most)
            speeds[entry.slot] = percent.astype(int)
            factor_so_far *= percent / 100
    return Draws(entries, keys, clock, speeds)


def is_chosen(entries: list[Entry], keys: ndarray, clock: float) -> ndarray:
    """(B,): the rows to which any of these entries applies."""
    chosen = [entry.draw(keys, clock)[0] for entry in entries]
    return np.any([np.zeros(len(keys), bool), *chosen], axis=0)


def erased(draws: Draws) -> ndarray:
    """(B,): the rows that will have no speech left in them."""
    erasing = [entry for entry in draws.entries if entry.effect.erases]
    return is_chosen(erasing, draws.keys, draws.clock)


def _stretched(lengths: ndarray, percent: ndarray) -> ndarray:
    return (lengths * 100 + percent - 1) // percent  # rounded up


def final_frames(draws: Draws, samples: ndarray) -> ndarray:
    """How many frames rows of so many samples will have, once these draws are applied."""
    stretching = [entry for entry in draws.entries if entry.slot in draws.speeds]
    for entry in stretching:
        if entry.domain == "signal":
            samples = _stretched(samples, draws.speeds[entry.slot])
    frames = frame_count(samples)
    for entry in stretching:
        if entry.domain == "spectrogram":
            frames = _stretched(frames, draws.speeds[entry.slot])
    return frames


def most_frames(entries: list[Entry], samples: int) -> int:
    """The most that `final_frames` can give, whatever is drawn and at any clock."""
    stretching = [entry for entry in entries if entry.effect.stretches]
    most = 0.0
    # The longest row need not end up longest: 4 s with a pause may be 8 s, while 6 s gets none.
    for limit in [math.inf, *(entry.effect.longest_seconds for entry in stretching)]:
        length, slowest = round(min(samples, limit * SAMPLE_RATE)), 1.0
        for entry in stretching:
            if length <= entry.effect.longest_seconds * SAMPLE_RATE:
                factor = entry.values["factor"]
                slowest *= min(1, round(min(factor.range(clock=0) + factor.range(clock=1)), 2))
        most = max(most, frame_count(length) / max(slowest, _SLOWEST / 100))
    return math.ceil(most) + 4 * (1 + len(stretching))  # each step may round up


def heaviest(entries: list[Entry], rows: int, frames: int) -> tuple[Draws, int]:
    """The draws that take the most memory, and the most samples that they leave within `frames`."""

    def top(name: str, value: _Value) -> _Value:
        highest = 1 if name == "p" else max(value.range(0) + value.range(1))
        return value._replace(start=highest, end=highest, radius=0)

    entries = [
        replace(entry, values={name: top(name, value) for name, value in entry.values.items()})
        for entry in entries
    ]
    draws = draw(entries, row_keys(0, 0, np.arange(rows)), 0, seconds=math.inf)
    factor = math.prod(percent[0] / 100 for percent in draws.speeds.values())
    return draws, int(max(frames - 4 * len(draws.speeds) - 1, 1) * HOP_SAMPLES * factor)


def apply(domain: str, x: Tensor, lengths: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
    """Run the entries of one domain, and give the result and its lengths. It may overwrite `x`."""
    sizes = lengths.numpy()
    for entry in draws.entries:
        if entry.domain == domain:
            x, sizes = _applied(entry, x, sizes, draws)
    return x, torch.from_numpy(sizes)


def _applied(entry: Entry, x: Tensor, lengths: ndarray, draws: Draws) -> tuple[Tensor, ndarray]:
    """Take out the rows that are chosen for this entry, run its effect, and put them back."""
    effect = entry.effect
    keys = draws.keys
    if draws.view and entry.domain in ("features", "encoder"):
        keys = mix(keys, draws.view)
    chosen, drawn = entry.draw(keys, draws.clock)
    new_lengths = lengths
    if effect.stretches:  # keep to the speeds for which the buckets were planned
        percent = draws.speeds[entry.slot]
        chosen, drawn["factor"] = percent != 100, percent / 100
        new_lengths = _stretched(lengths, percent)
    chosen &= lengths > 0
    if not chosen.any():
        return x, lengths

    values: dict[str, ndarray | Tensor] = {name: each[chosen] for name, each in drawn.items()}
    if effect.source:
        values["source"] = effect.source(entry.source, x.device)
    rows = Rows(lengths[chosen], mix(keys[chosen], entry.slot))
    places = None if chosen.all() else on(x, np.flatnonzero(chosen))  # on its device
    taken = x if places is None else x[places]
    changed = effect.function(zero_padding(taken, rows.lengths), rows, **values)
    if entry.domain == "spectrogram" and effect.movable:
        changed = changed.clamp_(min=0)  # noise must not leave a negative power

    longest = max(x.shape[1], new_lengths.max())
    changed = zero_padding(resized(changed, longest), new_lengths[chosen])
    if places is None:
        return changed, new_lengths
    return resized(x, longest).index_copy_(0, places, changed), new_lengths


def main(argv: list[str]) -> None:
    from extras.augmentation import preview

    preview.main(argv)


if __name__ == "__main__":
    command(main)
