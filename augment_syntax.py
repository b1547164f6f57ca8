"""The language of `--augment`, which is DeepSpeech's: from its words to entries.

An entry is `name[parameter=value,...]`. A value is `v`, a uniform draw `v~radius`, a schedule `a:b`
that moves from a to b during the run, or both, as in `a:b~radius`. `augment.py` has the effects.
"""

import math
import re
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from console import UserError, nearest

_MOVABLE_TO = ("signal", "spectrogram", "features")
# In the order in which they apply. The first two run as the files are read: on whole utterances,
# and in the loader's workers. The last two are only for the encoders of `extras/`.
DOMAINS = ("utterances", "workers", *_MOVABLE_TO, "encoder", "context")
_NEEDS = {
    "utterances": "It is not for --pretrained",
    "encoder": "It needs --pretrained",
    "context": "It needs --streaming",
}
_OTHER_SPELLINGS = {"num_t": "nt", "num_f": "nf", "warp_t": "wt", "warp_f": "wf"}  # DeepSpeech's


class Parameter(NamedTuple):
    default: str  # in the language of --augment
    low: float  # a draw is clamped to these
    high: float
    whole: bool = False


class Effect(NamedTuple):
    function: Callable[..., Tensor]
    domain: str
    parameters: dict[str, Parameter]
    stretches: bool = False  # it divides an utterance's length by its `factor`
    longest_seconds: float = math.inf  # a longer utterance is not stretched by it
    erases: bool = False  # it leaves no speech, so the utterance's text becomes empty
    movable: bool = False  # `domain=` can choose another
    source: Callable[[str, torch.device], Tensor] | None = None  # loads what `source=` names


class Value(NamedTuple):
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
    slot: int  # gives it draws of its own, which no other entry's presence changes
    domain: str
    values: dict[str, Value]
    source: str = ""  # of noises or room responses, for the effects that need one


def parse_entries(
    texts: Sequence[str], effects: Mapping[str, Effect], domains: Collection[str]
) -> list[Entry]:
    """The entries of `--augment` in the order in which they apply. `domains` are the encoder's."""
    if "none" in texts:
        if len(texts) > 1:
            raise UserError("--augment none turns everything off. Give it alone, or leave it out.")
        return []
    entries: list[Entry] = []
    for text in texts:
        try:
            entries.append(entry := _parse_entry(text, entries, effects))
            if entry.domain != "workers" and entry.domain not in domains:
                remedy = "Add domain=signal" if entry.effect.movable else "Leave it out"
                remedy = _NEEDS.get(entry.domain, remedy)
                raise UserError(f"this encoder does not have the domain {entry.domain}. {remedy}.")
        except UserError as error:
            raise UserError(f"--augment '{text}': {error}") from None
    return sorted(entries, key=lambda entry: DOMAINS.index(entry.domain))


def _parse_entry(text: str, earlier: list[Entry], effects: Mapping[str, Effect]) -> Entry:
    match = re.fullmatch(r"\s*(?P<name>\w+)\s*(\[(?P<inside>[^][]*)\])?\s*", text)
    if not match:
        raise UserError("write name or name[key=value,...], each entry as an argument of its own.")
    name = match["name"]
    if name not in effects:
        raise UserError(f"there is no effect {name}. {nearest(name, effects)}")
    effect = effects[name]
    parameters = {"p": Parameter("1", 0, 1), **effect.parameters}  # its chance, for an utterance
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
    slot = zlib.crc32(f"{name} {sum(each.name == name for each in earlier)}".encode())
    return Entry(name, effect, slot, domain, values, given.get("source", ""))


def _parse_value(name: str, text: str, parameter: Parameter) -> Value:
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
    return Value(start, end, radius, parameter)
