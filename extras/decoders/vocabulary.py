"""A published decoder's tokens, and the tokenizer that pairs them with those of our CTC head."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

from console import warn
from model import FRAME_RATE
from text import TAG, Tokenizer

_PROMPT_TOKENS = 4  # with which Whisper begins


class DecodedToken(NamedTuple):
    """One token of a decoder's output. Whisper's has the times of its segment."""

    token: int
    probability: float
    start: float = 0.0  # seconds
    end: float = 0.0


def by_segment(tokens: Iterable[DecodedToken]) -> Iterator[tuple[float, float, list[DecodedToken]]]:
    """Each of Whisper's segments: its start, its end and its tokens."""
    for (start, end), segment in groupby(tokens, lambda each: (each.start, each.end)):
        yield start, end, list(segment)


def described(layout: dict[str, Any], name: str = "config.json") -> dict[str, Any]:
    """One of the published model's JSON files, which its layout has as text."""
    return json.loads(layout["files"].get(name, "{}"))


class Vocabulary:
    def __init__(self, description: str) -> None:
        import tokenizers

        self._tokenizer = tokenizers.Tokenizer.from_str(description)
        self.ids: dict[str, int] = self._tokenizer.get_vocab()
        # Such as <unk> and <|fr|>, which are never part of a text.
        self.silent = {token for name, token in self.ids.items() if re.fullmatch(r"<\S+>", name)}

    def encode(self, text: str) -> list[int]:
        """Without what it cannot write."""
        tokens = self._tokenizer.encode(text, add_special_tokens=False).ids
        return [token for token in tokens if token not in self.silent]

    def decode(self, tokens: Iterable[int]) -> str:
        text = self._tokenizer.decode([token for token in tokens if token not in self.silent])
        return " ".join(text.replace("\ufffd", "").split())  # that stands for half a letter

    def begins_word(self, token: int) -> bool:
        return str(self._tokenizer.id_to_token(token)).startswith("▁")


_parsed = lru_cache(maxsize=2)(Vocabulary)


def vocabulary(layout: dict[str, Any]) -> Vocabulary:
    return _parsed(layout["files"]["tokenizer.json"])


def scripts(characters: dict[str, int]) -> Counter[str]:
    """How many of these letters are LATIN, CYRILLIC and so on."""
    found: Counter[str] = Counter()
    for char, count in characters.items():
        if unicodedata.category(char) in ("Ll", "Lu"):
            found[unicodedata.name(char, "").partition(" ")[0]] += count
    return found


@dataclass
class Paired(Tokenizer):
    """Our tokens for the CTC head, and the published ones for the decoder."""

    layout: dict[str, Any] = field(default_factory=dict, repr=False)

    def encode(self, text: str) -> list[int]:
        return super().encode(text) if self.model else []  # untrained, it has no CTC head

    def decoder_tokens(self, text: str, seconds: float) -> list[int]:
        text = self.normalize.ruled(text)
        text = TAG.sub(lambda tag: " " if self.normalize.is_tag(tag[0]) else tag[0], text)
        text = unicodedata.normalize("NFC", " ".join(text.split())).replace("’", "'")
        if self.layout.get("is_all_capitals"):  # which says nothing of where they belong
            text = text.lower()
        if "max_source_positions" not in self.layout:
            return vocabulary(self.layout).encode(text)

        most_seconds = 2 * self.layout["max_source_positions"] / FRAME_RATE
        if seconds > most_seconds:
            raise ValueError(f"is over the {most_seconds:g} s that Whisper takes. Cut it up")
        tokens = vocabulary(self.layout).encode(text and " " + text)
        if tokens[:1] == vocabulary(self.layout).encode(" "):  # with which it may never begin
            tokens = tokens[1:]
        if len(tokens) > (most := described(self.layout)["max_target_positions"] - _PROMPT_TOKENS):
            raise ValueError(f"has {len(tokens)} tokens, and Whisper writes {most}. Cut it up")
        return tokens

    def warn_of_unknown(self, characters: Iterable[str], name: str) -> None:
        own = vocabulary(self.layout)
        letters = [char for char in characters if char.isalpha()]
        if unknown := sorted(char for char in letters if not own.decode(own.encode(char))):
            warn(f"{name} has {' '.join(unknown[:60])}, which the decoder cannot write.")
