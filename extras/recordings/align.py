"""When each word of a known text was said: the best CTC path that spells it (Viterbi).

The path goes through a gap, a token, a gap, a token and so on. Only a band of those states around
the best one is kept, and old frames are settled, so a recording of any length fits in memory.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise, repeat
from typing import NamedTuple

import numpy as np
import regex
import torch

import numerals
from decode import greedy
from model import ctc_losses
from text import BLANK, TAG, Tokenizer, join_words, split_words

_BAND_STATES = 8192
_UNSETTLED_FRAMES = 3000
_UNWRITTEN_COST = 3.0  # for a frame of speech between words, such as an introduction
_UNSPOKEN_COST, _UNSPOKEN_STATE_COST = 100.0, 0.01  # for leaping over words, such as a footnote
_MARGIN_SECONDS = 0.3  # the most that a word's confidence reaches into a pause
LEAST_CONFIDENCE = 0.001  # of a word that found room, so that 0 marks one that did not

_DIGIT = re.compile(r"\d")
CLOSING = regex.compile(r"[\p{Pe}\p{Pf}\p{Terminal_Punctuation}…]+")
OPENING = regex.compile(r"[\p{Ps}\p{Pi}¿¡]+")
_SENTENCE_END = regex.compile(r"[\p{Sentence_Terminal}…][\p{Pe}\p{Pf}\"']*$")


class Word(NamedTuple):
    word: str
    start: float  # seconds
    end: float
    confidence: float  # the probability that its frames spell it


class _Frame(NamedTuple):
    seconds: float
    log_probs: np.ndarray
    first: int  # the state at which the band begins
    moves: np.ndarray  # by how many states the best path into each one advanced


def words_of(written: str) -> list[str]:
    """A text with no spaces, cut only between grapheme clusters: a letter keeps its marks."""
    cuts = set(accumulate(map(len, split_words(written))))
    cuts |= {marks.end() for cut in cuts if (marks := CLOSING.match(written, cut))}
    cuts &= {cluster.end() for cluster in regex.finditer(r"\X", written)}
    return [written[start:end] for start, end in pairwise([0, *sorted(cuts)])]


def is_title(written: str) -> bool:
    """Such as Mr., which stays with its name."""
    return written.endswith(".") and written[:-1].lstrip('("“«').lower() in numerals.TITLES


def sentence_starts(words: list[Word]) -> list[bool]:
    """For each word, and for the end, whether a sentence has just ended with all its marks."""
    starts, ending = [], "."
    for word in words:
        is_closing = bool(CLOSING.fullmatch(word.word))
        starts.append(not is_closing and bool(_SENTENCE_END.search(ending)))
        ending = ending + word.word if is_closing else "" if is_title(word.word) else word.word
    return [*starts, bool(_SENTENCE_END.search(ending))]


def _traced(frames: list[_Frame], state: int) -> list[tuple[_Frame, int]]:
    path = []
    for frame in reversed(frames):
        path.append((frame, state))
        state -= int(frame.moves[state - frame.first])
    return path[::-1]


def _best_path(
    frames: Iterable[tuple[float, np.ndarray]], columns: np.ndarray
) -> Iterator[tuple[_Frame, int]]:
    """Each frame with its state. `columns` says which log-probability scores each state."""
    size, first = min(len(columns), _BAND_STATES), 0
    skips = np.full(len(columns), -np.inf)  # a gap may be skipped, except between equal tokens
    skips[3::2] = np.where(columns[3::2] != columns[1:-2:2], 0, -np.inf)
    between_words, slope = columns == columns[0], _UNSPOKEN_STATE_COST * np.arange(size)
    scores, unsettled = np.append(0.0, np.full(size - 1, -np.inf)), []
    for seconds, log_probs in frames:
        shift = min(max(int(scores.argmax()) - size // 2, 0), len(columns) - size - first)
        first += shift
        before = np.concatenate([[-np.inf] * 2, scores, np.full(shift, -np.inf)])[shift:]
        stay, step, skip = before[2:], before[1:-1], before[:-2] + skips[first : first + size]
        best = np.maximum(np.maximum(stay, step), skip)
        moves = np.where(best == stay, 0, np.where(best == step, 1, 2)).astype(np.int16)
        gaps = np.flatnonzero(between_words[first : first + size])
        leaving = stay[gaps] + slope[gaps]
        highest = np.maximum.accumulate(leaving)  # the best gap to leap from, up to each one
        origins = np.maximum.accumulate(np.where(leaving == highest, gaps, 0))
        leap = highest - slope[gaps] - _UNSPOKEN_COST
        moves[gaps] = np.where(leap > best[gaps], gaps - origins, moves[gaps])
        best[gaps] = np.maximum(leap, best[gaps])
        scores = best + log_probs[columns[first : first + size]]
        unsettled.append(_Frame(seconds, log_probs, first, moves))
        if len(unsettled) == 2 * _UNSETTLED_FRAMES:
            yield from _traced(unsettled, first + int(scores.argmax()))[:_UNSETTLED_FRAMES]
            del unsettled[:_UNSETTLED_FRAMES]
    if first + size == len(columns) and scores[-2:].max() > -np.inf:
        scores[:-2] = -np.inf  # the text must be finished, if it can be
    yield from _traced(unsettled, first + int(scores.argmax()))


class _Confidences:
    """How sure the model is of a word: the probability that its frames spell it, and nothing else.

    That is CTC's own sum over paths. Unlike the heights of a word's peaks, it also falls where a
    letter was nearly added. A word's frames reach to the middle of the pause on each side. This is
    told of each frame in turn, and holds only those of one word.
    """

    def __init__(self, tokens: list[list[int]], silent: list[int], frame_seconds: float) -> None:
        """`tokens` are each word's. The `silent` ones, such as a space, count as blanks."""
        self._tokens, self._silent = tokens, silent
        self._margin = round(_MARGIN_SECONDS / frame_seconds)
        self._found = np.zeros(len(tokens))  # which a word with no frames keeps
        self._word: int | None = None
        self._frames: list[np.ndarray] = []
        self._pause: list[np.ndarray] = []

    def add(self, log_probs: np.ndarray, word: int | None) -> None:
        """With None, the frame lies between words."""
        if word is None:
            self._pause.append(log_probs)
            if len(self._pause) > 2 * self._margin:
                del self._pause[self._margin]
            return
        if word != self._word:
            self._frames, self._word = self._ended(), word
        self._frames.append(log_probs)

    def _ended(self) -> list[np.ndarray]:
        """Score the word so far, and give the half of the pause that is the next one's."""
        pause, self._pause, half = self._pause, [], len(self._pause) // 2
        if self._word is not None:
            table = torch.from_numpy(np.stack(self._frames + pause[:half]))
            table[:, BLANK] = table[:, self._silent].logsumexp(1)
            tokens = torch.tensor([self._tokens[self._word]])
            lengths = torch.tensor([len(table)]), torch.tensor([tokens.shape[1]])
            loss = ctc_losses(table[None], lengths[0], tokens, lengths[1])
            self._found[self._word] = (-loss).exp().clamp(max=1).item()
        return pause[half:]

    def all(self) -> np.ndarray:
        self._ended()
        return self._found


def _as_said(
    words: list[str], stretches: list[tuple[float, np.ndarray]], tokenizer: Tokenizer, language: str
) -> list[str]:
    """For each word with digits, the reading that is most like what the model hears, else ""."""
    heard: list[str] = []
    for _, log_probs in stretches:
        [tokens] = greedy(torch.from_numpy(log_probs)[None], torch.tensor([len(log_probs)]))
        heard += split_words(tokenizer.decode(tokens))
    normalize = tokenizer.for_output.normalize
    parts = [
        (place, x) for place, word in enumerate(words) for x in tokenizer.normalize(word).split()
    ]
    numbers = [part for _, part in parts if _DIGIT.search(part)]
    language = language or numerals.likeliest_language(numbers[:20], set(heard), normalize)

    def options(part: str) -> numerals.Readings:
        as_written = () if tokenizer.unknown(part) else (part,)
        return *as_written, *numerals.readings(part, language, normalize)

    ours = [options(part) if _DIGIT.search(part) else (part,) for _, part in parts]
    chosen, _ = numerals.choose(ours, [(word,) for word in heard])
    said = [""] * len(words)
    for (place, _), reading in zip(parts, chosen, strict=True):
        if _DIGIT.search(words[place]):
            said[place] += f" {reading} "
    return said


def align(
    stretches: Iterable[tuple[float, np.ndarray]], frame_seconds: float, text: str,
    tokenizer: Tokenizer, language: str | None = None,
) -> list[Word]:  # fmt: skip
    """The words of `text` as written, in order. A stretch is a start and log-probabilities.

    A word that the model cannot spell, or that found no room, has no length and no confidence.
    Numbers are read in `language`. If that is "", it is found, and with None they stay digits.
    """
    said: Iterator[str] = repeat("")
    if language is not None and _DIGIT.search(text):
        stretches = [(start, log_probs.astype("f2")) for start, log_probs in stretches]
        all_words = [word for written in text.split() for word in words_of(written)]
        said = iter(_as_said(all_words, stretches, tokenizer, language))
    spellings = [each.strip() for each in tokenizer.spellings]
    silent = [token for token, spelling in enumerate(spellings) if not spelling]
    alphabet, between_words = set("".join(spellings)), len(spellings)
    columns, words = [between_words], []
    owners: list[int] = []  # the token of each letter
    tags = [tag.span() for tag in TAG.finditer(text) if " " in tag[0]]  # such as [door slams]
    in_tags = {
        place
        for span in tags
        if tokenizer.normalize.is_tag(text[span[0]])
        for place in range(*span)
    }
    for match in re.finditer(r"\S+", text):
        written, first = match[0], len(owners)
        spoken = "".join(
            char for place, char in enumerate(written, match.start()) if place not in in_tags
        )
        readings = list(zip(words_of(written), said, strict=False))
        if spoken == written and any(reading for _, reading in readings):
            spoken = join_words((reading or word).strip() for word, reading in readings)
        for token in tokenizer.encode(spoken):
            owners += [len(columns) // 2] * len(spellings[token])
            columns += [token, BLANK] * bool(spellings[token])
        columns[-1] = between_words
        for word, reading in readings:
            count = sum(letter in alphabet for letter in tokenizer.normalize(reading or word))
            words.append((word, first, first := min(first + count, len(owners))))

    def frames() -> Iterator[tuple[float, np.ndarray]]:
        for start, log_probs in stretches:
            gaps = np.maximum(log_probs[:, silent].max(1), log_probs.max(1) - _UNWRITTEN_COST)
            for number, frame in enumerate(np.column_stack([log_probs, gaps]).astype("f4")):
                yield start + number * frame_seconds, frame

    # Where a script has no spaces, one token may hold several words. They are scored as one.
    beginnings = sorted({0} | {owners[first] for _, first, last in words if first < last})
    spans = pairwise([*beginnings, len(columns) // 2])
    units = [columns[2 * first + 1 : 2 * last : 2] for first, last in spans]
    unit_of = [number for number, unit in enumerate(units) for _ in unit]  # each token's
    confidences = _Confidences(units, silent, frame_seconds)
    starts, ends = np.zeros((2, len(unit_of)))
    for frame, state in _best_path(frames(), np.array(columns)):
        token, is_token = divmod(state, 2)  # else it is the gap before that token
        if is_token:
            starts[token] = starts[token] if ends[token] else frame.seconds
            ends[token] = frame.seconds + frame_seconds
        in_word = is_token or (0 < token < len(unit_of) and unit_of[token - 1] == unit_of[token])
        confidences.add(frame.log_probs, unit_of[token] if in_word else None)
    by_token = confidences.all()[unit_of]
    timed, now = [], 0.0
    for word, first, last in words:
        tokens = owners[first:last]
        start = max(now, starts[tokens[0]]) if tokens else now
        now = max(start, ends[tokens[-1]]) if tokens else now
        is_placed = tokens and ends[tokens].all()
        confidence = max(by_token[tokens].min(), LEAST_CONFIDENCE) if is_placed else 0
        timed.append(Word(word, *(round(float(x), 3) for x in (start, now, confidence))))
    return _with_their_sentences(timed)


def _with_their_sentences(words: list[Word]) -> list[Word]:
    """An untimed word is at the end of the word before, unless a sentence begins between them."""
    waiting: list[int] = []
    starts = sentence_starts(words)
    for place, word in enumerate(words):
        if word.end > word.start:
            for each in waiting:
                words[each] = words[each]._replace(start=word.start, end=word.start)
            waiting.clear()
        elif waiting or starts[place] or OPENING.fullmatch(word.word):
            waiting.append(place)
    return words
