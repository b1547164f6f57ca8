"""From log-probabilities to text, by greedy or beam search, and from text to error rates.

Greedy search takes the best path. Many paths spell one text, though, so that may not be the best
text. Beam search keeps the best few texts so far, each with the sum over its paths, and can add the
opinion of a language model (LM).

The word error rate (WER) is the fewest words to substitute, delete and insert to turn the reference
(the true transcript) into the hypothesis (what the model wrote), divided by the words of the
reference. The character error rate (CER) is the same for characters. In a script without spaces,
such as Chinese, each character counts as a word.

Try: python decode.py runs/demo runs/demo/valid.jsonl --beam 16

Shapes: B utterances, T frames, V vocabulary.
"""

from console import command

if __name__ == "__main__":  # as a script, it hands over to the command, which imports this file
    from harness.flags import decode_flags

    command(decode_flags)  # --help and mistakes end here, before torch takes seconds to load
    from harness import decode_command

    command(decode_command.main)
    raise SystemExit

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple, dataclass
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import jiwer
import numpy as np
import torch
from torch import Tensor

from model import BLANK, SAMPLE_RATE, Model, Output
from text import Tokenizer, scored_characters, scored_words

# Searching.


def greedy(log_probs: Tensor, frame_lengths: Tensor) -> list[list[int]]:
    """Take the best token of each frame, merge repeats, then drop blanks."""
    best = log_probs.argmax(-1).cpu()  # (B, T); one copy, not a wait for the GPU for each
    # Merge before dropping: the blank in "l _ l" is what keeps both letters of "hello".
    paths = (path[:n] for path, n in zip(best, frame_lengths.tolist(), strict=True))
    merged = (path.unique_consecutive() for path in paths)
    return [tokens[tokens != BLANK].tolist() for tokens in merged]


class Hypothesis(NamedTuple):
    text: str
    score: float = 0.0  # a natural log-probability, with what an LM adds

    @property
    def display_text(self) -> str:
        """What is shown. A published decoder's has capitals and punctuation, unlike `text`."""
        return self.text


class Scorer(Protocol):
    """What adds to a text's score as it is spelt: an LM, or a list of hotwords."""

    start: Any  # a state, which is all that it has to remember of the text so far
    reach: float  # for its sake, the search tries tokens whose log-probability is this much lower

    def adjusted(self, log_probs: np.ndarray) -> np.ndarray:
        """The model's output (T, V), as the search is to see it."""

    def after(self, state: Any, spelling: str) -> tuple[Any, float]:
        """The state once these letters are added, and the change in the score."""

    def ending(self, state: Any) -> float:
        """The change if the text ends here."""


@dataclass(slots=True)
class _Prefix:
    """The beginning of a text, with the probability of all the paths so far that spell it.

    That is kept as two sums, since the last token, repeated, means two things. After a blank it
    is a new letter, as in "l _ l". Straight after itself it is the same one still, as in "l l".
    """

    text: str
    last_token: int
    lm_score: float  # what the LM has added for this text
    lm_state: Any
    ending_in_blank: float = 0.0
    ending_in_token: float = 0.0
    score: float = 0.0  # the log of both sums together, plus `lm_score`


Frame = dict[int, float]  # the probabilities of its likely tokens, best first


def beam_search(
    log_probs: Tensor | np.ndarray, spellings: list[str], beam: int, fusion: Scorer | None = None
) -> list[Hypothesis]:
    """The likeliest texts for (T, V), best first, by prefix beam search (Hannun et al., 2014).

    In each frame, `_extend` extends every prefix by the likely tokens, and `_prune` keeps `beam` of
    the results. That is the whole search: the other lines only rescale, and skip hopeless work.

    `spellings` has what each token adds to a text, and `fusion` is an LM with its weights.
    """
    if isinstance(log_probs, Tensor):
        log_probs = log_probs.detach().float().cpu().numpy()
    if fusion:
        log_probs = fusion.adjusted(log_probs)
    # Every text begins after a space, as a word does.
    prefixes = [_Prefix(" ", BLANK, 0.0, fusion.start if fusion else None, ending_in_blank=1.0)]
    # A product of many probabilities would round to 0. So they are kept relative to the best, both
    # the tokens' and the prefixes', and this is the log of all that they have been divided by.
    log_divisor = float(np.nansum(log_probs.max(1)))
    margin = 3 + math.log(beam)  # drop what is this far behind: less, the wider the beam
    reach = fusion.reach if fusion else 0.0

    for frame in likely_tokens(log_probs, beam, reach):
        score_to_beat = prefixes[-1].score if len(prefixes) == beam else prefixes[0].score - margin
        divisor = prefixes[0].ending_in_blank + prefixes[0].ending_in_token
        log_divisor += math.log(divisor)
        # Allow 1 more, as several paths may add up to one prefix, and an LM may give a bonus.
        least_score = score_to_beat - 1 - reach
        grown = _extend(prefixes, frame, divisor, least_score, beam, spellings, fusion)
        prefixes = _prune(grown, beam, margin)

    return rank_hypotheses(
        (each.text, log_divisor + each.score + (fusion.ending(each.lm_state) if fusion else 0))
        for each in prefixes
    )


def rank_hypotheses(scored_texts: Iterable[tuple[str, float]]) -> list[Hypothesis]:
    """Each text once, best first. Several prefixes may spell one, with different last tokens."""
    scores: dict[str, float] = {}
    for text, score in scored_texts:
        text = text.strip()
        scores[text] = float(np.logaddexp(scores.get(text, -math.inf), score))
    hypotheses = [Hypothesis(text, score) for text, score in scores.items()]
    return sorted(hypotheses, key=attrgetter("score"), reverse=True)


def _extend(
    prefixes: list[_Prefix], frame: Frame, divisor: float, least_score: float, beam: int,
    spellings: list[str], fusion: Scorer | None,
) -> Iterable[_Prefix]:  # fmt: skip
    """Take every path one frame further. Each token leaves its prefix as it is, or lengthens it.

    With p the token's probability, and `blank` and `token` the prefix's two sums:

        the blank:       same.blank += (blank + token) * p
        the last token:  same.token += token * p, and longer.token += blank * p
        any other:       longer.token += (blank + token) * p
    """
    grown = {
        (each.text, each.last_token): _Prefix(
            each.text, each.last_token, each.lm_score, each.lm_state
        )
        for each in prefixes
    }
    for place, prefix in enumerate(prefixes, 1):
        text, last_token = prefix.text, prefix.last_token
        after_blank = prefix.ending_in_blank / divisor
        after_token = prefix.ending_in_token / divisor
        same = grown[text, last_token]
        same.ending_in_blank += (after_blank + after_token) * frame.get(BLANK, 0.0)
        same.ending_in_token += after_token * frame.get(last_token, 0.0)

        # The 10th prefix with its 10th token has about 100 better pairs ahead of it. So a later
        # prefix tries fewer tokens, and a frame's work does not grow with the vocabulary.
        most_tokens = min(max(8, 4 * beam // place), len(frame))
        least_probability = math.exp(least_score - prefix.score)
        for token, probability in islice(frame.items(), most_tokens):
            if probability < least_probability:
                break
            before = after_blank if token == last_token else after_blank + after_token
            if token == BLANK or before == 0:
                continue

            spelling = spellings[token]
            if text[-1] == " ":
                spelling = spelling.lstrip(" ")  # two spaces are one
            key = text + spelling, token
            if key not in grown:  # else this is another way to a prefix that is there already
                lm_state, lm_change = None, 0.0
                if fusion:
                    lm_state, lm_change = fusion.after(prefix.lm_state, spelling)
                grown[key] = _Prefix(text + spelling, token, prefix.lm_score + lm_change, lm_state)
            grown[key].ending_in_token += before * probability
    return grown.values()


def _prune(prefixes: Iterable[_Prefix], beam: int, margin: float) -> list[_Prefix]:
    """At most `beam` of them, best first, and none that is over `margin` behind the best."""
    possible = []
    for prefix in prefixes:
        probability = prefix.ending_in_blank + prefix.ending_in_token
        if probability > 0:
            prefix.score = math.log(probability) + prefix.lm_score
            possible.append(prefix)
    possible.sort(key=attrgetter("score"), reverse=True)
    least_score = possible[0].score - margin
    return [prefix for prefix in possible[:beam] if prefix.score > least_score]


def likely_tokens(log_probs: np.ndarray, beam: int, reach: float) -> Iterator[Frame]:
    """For each frame, the few tokens that are worth trying, relative to the frame's best."""
    best = log_probs.max(1)
    least = best - math.log(4 * beam) - reach  # held-out speech gained nothing from the rest
    frames, tokens = np.divmod(np.flatnonzero(log_probs > least[:, None]), log_probs.shape[1])
    probabilities = np.exp((log_probs[frames, tokens] - best[frames]).astype(float))
    order = np.lexsort((-probabilities, frames))  # by frame, and best first within each
    candidates = list(zip(tokens[order].tolist(), probabilities[order].tolist(), strict=True))
    start = 0
    previous: Frame = {}
    for count in np.bincount(frames).tolist():
        frame = dict(candidates[start : start + count])
        # Most frames have only one token, as a rule the blank. Repeated, it changes nothing.
        # A frame of NaNs has no likely tokens.
        if count > 1 or (count and frame != previous):
            yield frame
        start, previous = start + count, frame


HeadScores = dict[str, dict[str, float]]  # for each head, its "wer" and "cer"


class Trained(NamedTuple):
    """What decoding needs."""

    model: Model
    tokenizer: Tokenizer
    head: str = "ctc"  # or a second decoder beside it
    usual_seconds: float = 20.0  # few of its training utterances were longer
    by_head: HeadScores = {}  # in validation, if there are two heads

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def frame_seconds(self) -> float:
        return self.model.encoder.framing.hop_samples / SAMPLE_RATE


@dataclass(frozen=True)
class Recogniser:
    """A model, and how its output becomes text. With no beam, the search is greedy."""

    trained: Trained
    beam: int = 0
    scorer: Scorer | None = None
    searching: Callable[..., list[Hypothesis]] = beam_search  # or, with an LM, a faster one
    mapping: Callable[..., Iterator[list[Hypothesis]]] = map  # or a pool's, to use more cores
    mode: str = "ctc"  # the head. The others' searches are in `extras/`.

    @property
    def model(self) -> Model:
        return self.trained.model

    @property
    def tokenizer(self) -> Tokenizer:
        return self.trained.tokenizer

    def search(self, output: Output) -> Iterator[list[Hypothesis]]:
        """Each utterance's hypotheses, best first."""
        if not self.beam:
            best = greedy(output.log_probs, output.lengths)
            return ([Hypothesis(self.tokenizer.decode(tokens))] for tokens in best)
        log_probs = output.log_probs.cpu().numpy()
        unpadded = [each[:n] for each, n in zip(log_probs, output.lengths.tolist(), strict=True)]
        spellings = self.tokenizer.spellings
        search = partial(self.searching, spellings=spellings, beam=self.beam, fusion=self.scorer)
        return self.mapping(search, unpadded)


# Counting errors.


@dataclass(frozen=True)
class Errors:
    """Counts, which can be summed over utterances and ranks. A mean of rates would be wrong."""

    utterances: int = 0
    words: int = 0
    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0
    characters: int = 0
    character_errors: int = 0

    def __add__(self, other: "Errors") -> "Errors":
        return Errors(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def word_errors(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    @property
    def wer(self) -> float:
        return self.word_errors / max(self.words, 1)

    @property
    def cer(self) -> float:
        return self.character_errors / max(self.characters, 1)

    def __str__(self) -> str:
        return f"WER {self.wer:.2%}  CER {self.cer:.2%}"


def count_errors(references: list[str], hypotheses: list[str]) -> Errors:
    def align(process: Any, units: Callable[[str], str]) -> Any:
        return process([units(text) for text in references], [units(text) for text in hypotheses])

    words = align(jiwer.process_words, scored_words)  # which splits a script that has no spaces
    characters = align(jiwer.process_characters, scored_characters)
    return Errors(
        utterances=len(references),
        words=sum(map(len, words.references)),
        substitutions=words.substitutions,
        deletions=words.deletions,
        insertions=words.insertions,
        characters=sum(map(len, characters.references)),
        character_errors=characters.substitutions + characters.deletions + characters.insertions,
    )
