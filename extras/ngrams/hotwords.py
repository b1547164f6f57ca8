"""--hotwords: a bonus for each listed word or phrase that a text has, with or without an LM.

It is paid letter by letter, and taken back if the phrase is not finished. Paid only at the end, it
would come too late: an unlikely name would have left the beam by then.
"""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from console import UserError, expanded, read_text, warn
from extras.ngrams.fusion import Fusion, Weights, received
from text import Tokenizer, is_unspaced

_MOST_BYTES, _MOST_CHARACTERS = 1_000_000, 100  # of the file, and of a phrase
_LETTER_BONUS, _MOST_BONUS = 1.0, 10.0
_COMMA = re.compile(r"[;，、；،]|,(?!\d{3})")
_WEIGHT = re.compile(r"(?:(?<!\d)[:：]|\t) *[-+]?\d*\.?\d+$")  # as other programs take


def written_phrases(path: str | Path) -> dict[str, int]:
    """Those between line ends or commas, as they are written, each with its line."""
    path, phrases = expanded(path), dict[str, int]()
    if not path.is_file():
        raise UserError(f"there is no file {path}. Give --hotwords a word or phrase on each line.")
    for number, line in enumerate(read_text(path, _MOST_BYTES).split("\n"), 1):
        for written in filter(None, map(str.strip, _COMMA.split(line))):
            if weight := _WEIGHT.search(written):
                raise UserError(
                    f"{path}:{number}: {weight[0].strip()} is a weight, and hotwords have none "
                    "here. Leave it out."
                )
            if len(written) > _MOST_CHARACTERS:
                raise UserError(
                    f"{path}:{number}: this is over {_MOST_CHARACTERS} letters. Cut it."
                )
            phrases.setdefault(" ".join(written.split()), number)
    if not phrases:
        raise UserError(f"{path} has no hotword to use. Put a word or phrase on each line.")
    return phrases


def read_hotwords(path: str | Path, tokenizer: Tokenizer) -> frozenset[str]:
    """Normalised, as the model's text is."""
    phrases, unwritable = set(), []
    for written, number in written_phrases(path).items():
        if (phrase := tokenizer.normalize(written)) and not tokenizer.for_output.unknown(phrase):
            phrases.add(phrase)
        else:
            unwritable.append(f"{path}:{number}: {written[:40]}")
    if unwritable:
        warn(
            f"the model cannot write {len(unwritable):,} of the hotwords, such as {unwritable[0]}. "
            "They are left out. Spell them with the letters of its training text."
        )
    if not phrases:
        raise UserError(f"{path} has no hotword to use. Put a word or phrase on each line.")
    return frozenset(phrases)


def _bounded(phrase: str) -> str:
    """Between spaces, so that "ann" is not found in "anna", unless its script has none."""
    before, after = ("" if is_unspaced({char: 1}) else " " for char in (phrase[0], phrase[-1]))
    return before + phrase + after


def _bonus(letters: str) -> float:
    return min(_LETTER_BONUS * len(letters.strip()), _MOST_BONUS)


class Boosted:
    """Its state is the longest end of the text that a phrase begins with, and the LM's state."""

    reach = 4.0

    def __init__(self, phrases: frozenset[str], inner: Fusion | None = None) -> None:
        self._listed, self._inner = phrases, inner
        self._phrases = set(map(_bounded, phrases))
        self._beginnings = {each[:size] for each in self._phrases for size in range(len(each))}
        self._matched = lru_cache(2**16)(self._match)
        self.start = self._match("", " ")[0], inner.start if inner else None

    def __reduce__(self) -> tuple[object, tuple[object, ...]]:
        return received, (Boosted, self._listed, self._inner)

    @property
    def weights(self) -> Weights | None:
        return self._inner.weights if self._inner else None

    def weighted(self, weights: Weights) -> "Boosted":
        return Boosted(self._listed, self._inner and self._inner.weighted(weights))

    def _match(self, begun: str, spelling: str) -> tuple[str, float]:
        change = -_bonus(begun)
        for letter in spelling:
            text = begun + letter
            ends = [text[first:] for first in range(len(text) + 1)]  # the longest first
            change += max((_bonus(end) for end in ends if end in self._phrases), default=0)
            begun = next(end for end in ends if end in self._beginnings)
        return begun, change + _bonus(begun)

    def adjusted(self, log_probs: np.ndarray) -> np.ndarray:
        return self._inner.adjusted(log_probs) if self._inner else log_probs

    def after(self, state: tuple[str, Any], spelling: str) -> tuple[tuple[str, Any], float]:
        begun, change = self._matched(state[0], spelling)
        if not self._inner:
            return (begun, None), change
        lm_state, lm_change = self._inner.after(state[1], spelling)
        return (begun, lm_state), change + lm_change

    def ending(self, state: tuple[str, Any]) -> float:
        begun, change = self._matched(state[0], " ")
        return change - _bonus(begun) + (self._inner.ending(state[1]) if self._inner else 0)
