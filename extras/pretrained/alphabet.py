"""A published model's own tokens, as a tokenizer that a checkpoint can keep."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from text import Normalizer, Tokenizer


@dataclass
class Alphabet(Tokenizer):
    """`model` is a JSON list of what each token spells, with the blank first."""

    @cached_property
    def _tokens(self) -> dict[str, int]:
        return {symbol: token for token, symbol in reversed(list(enumerate(self.spellings)))}

    @cached_property
    def _has_pieces(self) -> bool:
        return any(len(symbol) > 1 and symbol[0] == " " for symbol in self.spellings)

    def pieces(self) -> list[str]:
        return [symbol.replace(" ", "▁") for symbol in json.loads(self.model)]

    def _merged(self, parts: list[str]) -> list[str]:
        """Byte-pair encoding: keep joining the two neighbours that make the earliest token."""
        while pairs := [
            (self._tokens[a + b], place)
            for place, (a, b) in enumerate(pairwise(parts))
            if a + b in self._tokens
        ]:
            _, place = min(pairs)
            parts[place : place + 2] = [parts[place] + parts[place + 1]]
        return parts

    def encode(self, text: str) -> list[int]:
        words = self.normalize(text).split()
        if self._has_pieces:
            parts = [part for word in words for part in self._merged([" ", *word])]
        else:  # wav2vec2 writes letters, and a mark after each word
            parts = [part for word in words for part in (*word, " ")]
        return [self._tokens[part] for part in parts if part in self._tokens]


def of(names: list[str]) -> Alphabet:
    """From the tokens' names, the blank's first. They are normalised, as references are."""
    normalize, symbols = Normalizer(), [""]
    for name in names[1:]:
        letters = "" if re.fullmatch(r"<.+>|\[.+\]|\|", name) else name.lstrip("▁")
        space = " " if name == "|" or name.startswith("▁") else ""
        symbols.append(space + normalize.within_word(letters))
    return Alphabet(json.dumps(symbols).encode(), normalize)
