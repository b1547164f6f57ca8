"""N-gram language models: the probability of a word, and what a beam search adds for it."""

import json
import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from console import expanded, say, warn
from extras.ngrams import arpa
from extras.ngrams.arpa import END, START, UNKNOWN, ngram_hash, word_hash
from text import Normalizer, split_words

Context = tuple[int, ...]  # the hashes of the last few words

_NO_UNKNOWN_LOG10 = -100.0  # KenLM's default for a file with no <unk>
# A search must be able to spell a name. It pays for <unk>, at most this, and for each letter.
_RAREST_UNKNOWN_LOG10, _LETTER_LOG10 = -7.0, -1.0
_LEXICON_SCORE = -100.0  # more with --lexicon: finite, as the model may offer no known word at all
_REMEMBERED = 2**16


def _normalized(word: str) -> str:
    return word.lower() if word.isascii() and word.isalpha() else Normalizer()(word)


class LanguageModel:
    def __init__(self, folder: Path, stamp: str) -> None:
        self._cached = folder, stamp
        meta = json.loads((folder / "meta.json").read_bytes())
        self.order: int = meta["order"]
        self.split = split_words if meta["by_character"] else str.split
        self._has_other_forms: bool = meta["has_other_forms"]
        # Python indexes a memoryview several times faster than an array.
        views = {path.stem: np.load(path, "r").data for path in folder.glob("*.npy")}
        self._keys, self._bins, self._shift = views["keys"], views["bins"], meta["shift"]
        self._log10s, self._backoffs = views["log10s"], views["backoffs"]
        self._letters, self._starts, self._heads = views["letters"], views["starts"], views["heads"]
        self._word_hashes, self._word_log10s = views["word_hashes"], np.array(views["word_log10s"])
        self.start, self._end = (word_hash(START),)[: self.order - 1], word_hash(END)
        self.matches = lru_cache(_REMEMBERED)(self._matches)
        self.likeliest = lru_cache(_REMEMBERED)(self._likeliest)
        self.unknown_log10 = self.log10((), word_hash(UNKNOWN))[0]

    def __reduce__(self) -> tuple[object, tuple[Path, str]]:
        return _opened, self._cached  # another process maps the files, and copies nothing

    def _place(self, words: Context) -> int | None:
        key = ngram_hash(words)
        top = key >> self._shift
        end = self._bins[top + 1]
        place = bisect_left(self._keys, key, self._bins[top], end)
        return place if place < end and self._keys[place] == key else None

    def log10(self, context: Context, word: int) -> tuple[float, Context]:
        """Of a word, by its longest n-gram and the back-offs above that, and the next context.

        That is no longer than the n-gram: what lies further back can change no later word.
        """
        words, backoffs = (*context, word), 0.0
        for first in range(len(words)):
            if (place := self._place(words[first:])) is not None:
                following = words[max(len(words) - self.order + 1, first) :]
                return backoffs + self._log10s[place], following
            if context[first:] and (place := self._place(context[first:])) is not None:
                backoffs += self._backoffs[place]
        return backoffs + _NO_UNKNOWN_LOG10, ()

    def end_log10(self, context: Context) -> float:
        """With no </s> in the file, a sentence may end anywhere for nothing."""
        return 0.0 if self._place((self._end,)) is None else self.log10(context, self._end)[0]

    def score(self, sentence: str) -> float:
        """The log10 probability of a sentence as it is written, with its start and its end."""
        total, context = 0.0, self.start
        for word in map(word_hash, self.split(sentence)):
            known = self._place((word,)) is not None
            log10, context = self.log10(context, word if known else word_hash(UNKNOWN))
            total += log10
        return total + self.end_log10(context)

    def has_seen(self, sentence: str) -> bool:
        """Has it every n-gram of this, as if it had been made from it?"""
        words = tuple(map(word_hash, [START, *self.split(sentence), END]))
        ngrams = (words[max(end - self.order, 0) : end] for end in range(2, len(words) + 1))
        return self.order > 1 and all(self._place(each) is not None for each in ngrams)

    def _spelling(self, number: int) -> bytes:
        return self._letters[self._starts[number] : self._starts[number + 1]].tobytes()

    def _first_from(self, spelling: bytes) -> int:
        first = bisect_left(self._heads, head := arpa.head(spelling))
        if len(spelling) <= 8:
            return first
        last = bisect_right(self._heads, head, first)
        return bisect_left(range(last), spelling, first, key=self._spelling)

    def _matches(self, word: str, cased: bool = False) -> list[tuple[str, list[int]]]:
        """One of a model's words as parts, each with the LM's forms of it: none if it is unknown.

        From a model that writes no capitals, "paris" may be "Paris" though the LM has both.
        """
        if (cased or word != _normalized(word)) and word[0] != "<" and self._known(word):
            return [(word, self._known(word))]
        found = []
        for part in _normalized(word).split():
            number = self._first_from(part.encode())
            forms = []
            if number < len(self._word_hashes) and self._spelling(number) == part.encode():
                forms.append(self._word_hashes[number])
            if forms and self._has_other_forms:
                forms += self._known(part, part.capitalize())
            found.append((part, sorted(set(forms))))
        return found

    def _known(self, *words: str) -> list[int]:
        return [each for each in map(word_hash, words) if self._place((each,)) is not None]

    def _likeliest(self, beginning: str) -> float | None:
        """The best log10 probability, with no context, of the words that begin so."""
        spelling = _normalized(beginning).rpartition(" ")[2].encode()
        first = self._first_from(spelling)
        if first == len(self._heads) or not self._spelling(first).startswith(spelling):
            return None
        return float(self._word_log10s[first : self._first_from(spelling + b"\xff")].max())

    def report_unknown(self, texts: Iterable[str], name: str) -> None:
        counts = Counter(word for text in texts for word in self.split(text))
        unknown = Counter({
            word: count for word, count in counts.items()
            if not all(forms for _, forms in self.matches(word))
        })  # fmt: skip
        share = unknown.total() / max(counts.total(), 1)
        examples = ", such as " + " ".join(word for word, _ in unknown.most_common(5))
        message = f"{share:.1%} of the words of {name} are not in the LM{examples * bool(unknown)}."
        if share > 0.2:
            return warn(f"{message} It may do harm. Make one from text like this: lm.py train")
        say(message)


@cache
def _opened(folder: Path, stamp: str) -> LanguageModel:
    return LanguageModel(folder, stamp)


def load(path: str | Path) -> LanguageModel:
    return _opened(*arpa.cached(expanded(path)))


class Weights(NamedTuple):
    lm_weight: float  # of each word's natural log-probability
    word_bonus: float
    lexicon: bool = False  # does the search keep to the LM's words?
    blank_penalty: float = 0.0

    def __str__(self) -> str:
        flags = f"--lm-weight {self.lm_weight:g} --word-bonus {self.word_bonus:g}"
        flags += f" --blank-penalty {self.blank_penalty:g}" * bool(self.blank_penalty)
        return flags + " --lexicon on" * self.lexicon


State = tuple[Context, str]  # the words so far, and the letters after them


class Fusion:
    """Adds the LM's opinion of each word, and a bonus for it, as text is spelt.

    An unfinished word is charged as the likeliest that it could become, and that is refunded when
    it ends. Else the search would favour texts that never end a word, and so never pay.
    """

    reach = 0.0

    def __init__(
        self, lm: LanguageModel, weights: Weights, cased: bool = False,
        hotwords: frozenset[str] = frozenset(),
    ) -> None:  # fmt: skip
        """The words of `hotwords` cost no more than a rare word does, though the LM lacks them."""
        self.lm, self.weights, self.cased = lm, weights, cased
        self._hotwords = hotwords
        self._listed = {word for phrase in hotwords for word in lm.split(_normalized(phrase))}
        self._begun = {word[: size + 1] for word in self._listed for size in range(len(word))}
        self.start: State = lm.start, ""
        self._scale, self._bonus = weights.lm_weight * math.log(10), weights.word_bonus
        self.word = lru_cache(_REMEMBERED)(self._score_word)
        self.spelt = lru_cache(_REMEMBERED)(self._spell)
        self._estimate = lru_cache(_REMEMBERED)(self._estimate_word)

    def __reduce__(self) -> tuple[object, tuple[object, ...]]:
        return received, (Fusion, self.lm, self.weights, self.cased, self._hotwords)

    def weighted(self, weights: Weights) -> "Fusion":
        return Fusion(self.lm, weights, self.cased, self._hotwords)

    def _unknown_score(self, word: str, listed: set[str]) -> float:
        score = self._scale * max(self.lm.unknown_log10, _RAREST_UNKNOWN_LOG10)
        if listed and _normalized(word) in listed:
            return score
        score += self._scale * _LETTER_LOG10 * len(word)
        return score + _LEXICON_SCORE * self.weights.lexicon

    def _score_word(self, context: Context, word: str) -> tuple[Context, float]:
        score = 0.0
        for part, forms in self.lm.matches(word, self.cased):
            if forms:
                log10, context = max([self.lm.log10(context, form) for form in forms])
                score += self._scale * log10 + self._bonus
            else:
                context = ()
                score += self._unknown_score(part, self._listed) + self._bonus
        return context, score

    def _estimate_word(self, letters: str) -> float:
        if not letters:
            return 0.0
        best = self.lm.likeliest(letters)
        score = self._unknown_score(letters, self._begun) if best is None else self._scale * best
        return score + self._bonus

    def _spell(self, letters: str, spelling: str) -> tuple[tuple[str, ...], str, float]:
        """The words that this ends, the letters after them, and the change in the estimate."""
        words, rest = [], letters + spelling
        if " " in spelling or not spelling.isascii():  # else no word can have ended
            split = str.split if spelling.isascii() else self.lm.split  # the same there, and faster
            *words, rest = split(rest + "_")  # so the last is unfinished
            rest = rest[:-1]
        return tuple(words), rest, self._estimate(rest) - self._estimate(letters)

    def adjusted(self, log_probs: np.ndarray) -> np.ndarray:
        """A weak model writes a blank where it is unsure, which leaves the LM nothing to choose."""
        if self.weights.blank_penalty:
            log_probs = log_probs.copy()
            log_probs[:, 0] -= self.weights.blank_penalty  # model.BLANK, which would load torch
        return log_probs

    def after(self, state: State, spelling: str) -> tuple[State, float]:
        """The state once these letters are added, and the change in the score."""
        context, letters = state
        words, letters, change = self.spelt(letters, spelling)
        for word in words:
            context, score = self.word(context, word)
            change += score
        return (context, letters), change

    def ending(self, state: State) -> float:
        (context, _), change = self.after(state, " ")
        return change + self._scale * self.lm.end_log10(context)


@lru_cache(4)
def received(kind: type, *arguments: Any) -> Any:
    """A searching process gets its scorer with each utterance, and keeps what it has worked out."""
    return kind(*arguments)
