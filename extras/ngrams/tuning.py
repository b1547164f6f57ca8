"""How much a language model should count: whatever makes the fewest errors in validation.

A weak model needs a high weight, which would harm a strong one. So no one default will do, and each
run finds its own, once for each LM.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

import audio
import manifest
from config import BONUS_PER_WEIGHT
from console import UserError, say
from decode import Recogniser, count_errors
from extras.ngrams.fusion import LanguageModel, Weights
from manifest import Selection

VERSION = 2  # of the search, whose results are kept
_WEIGHTS = (0.15, 0.3, 0.5, 0.75, 1, 1.5, 2, 0)  # none at all only if that is better
_BONUSES = (-2, -1, 0, 1, 2, 3, 4.5, 6)
_PENALTIES = (0, 1, 2, 3)
_UNASKED_HOURS = 0.25  # about 2,500 words, which is enough to choose four values


def lowest(error_rate: Callable[[Weights], float], lexicon: str | None) -> Weights:
    """Moving one value at a time. Ties go to the mildest LM. A `lexicon` that is given stays."""

    @cache
    def error(weights: Weights) -> float:
        rate = error_rate(weights)
        say(f"{rate:7.2%}  {weights}")
        return rate

    lexicons = (lexicon == "on",) if lexicon else (False, True)
    usual = (Weights(x, round(BONUS_PER_WEIGHT * x, 2), lexicons[0]) for x in _WEIGHTS)
    best = min(usual, key=error)
    best = min((best._replace(blank_penalty=each) for each in _PENALTIES), key=error)
    best = min((best._replace(lexicon=each) for each in lexicons), key=error)
    best = min([best, *(best._replace(word_bonus=each) for each in _BONUSES)], key=error)
    return min([best, *(best._replace(lm_weight=each) for each in _WEIGHTS)], key=error)


def weighted(recogniser: Recogniser, weights: Weights) -> Recogniser:
    return replace(recogniser, scorer=recogniser.scorer.weighted(weights))  # type: ignore[union-attr]


def some_of(rows: Selection, hours: float) -> Selection:
    return Selection(rows.index, rows.ids[:: max(1, math.ceil(rows.hours / hours))])


def utterances(valid: Path) -> Selection:
    """Those of a run's validation set on which it is tuned unasked."""
    return some_of(manifest.load(valid), _UNASKED_HOURS)


def tune(
    recogniser: Recogniser, rows: Selection, lm: LanguageModel, lexicon: str | None,
    notes: list[str],
) -> Weights:  # fmt: skip
    """In this process alone, as `load` must not need other ranks to call it too."""
    normalize, valid = recogniser.tokenizer.normalize, rows.index.sources[0]
    outputs, texts, unread = [], [], []
    if 2 * sum(lm.has_seen(normalize(row.text)) for row in rows) > len(rows.ids):
        raise UserError(f"the LM has seen most sentences of {valid}.")
    say(f"finding the LM's weights on {len(rows.ids):,} of the run's validation utterances, once")
    for row in rows:
        try:
            if row.problem:
                raise audio.BadAudio(row.problem)
            wave = audio.read(row.clip)
        except audio.BadAudio as error:
            unread.append(row.named(str(error)))
            continue
        outputs.append(recogniser.model.infer(wave[None], torch.tensor([len(wave)])))
        texts.append(normalize(row.text))
    if not outputs:
        raise UserError(f"the audio of {valid} cannot be read.")
    if unread:
        count = f"{len(unread):,} of the {len(rows.ids):,} utterances"
        notes.append(f"warning: the LM's weights were found without {count}, such as {unread[0]}.")

    def error_rate(weights: Weights) -> float:
        search = weighted(recogniser, weights).search
        hypotheses = [next(search(each))[0].text for each in outputs]
        return count_errors(texts, hypotheses).wer

    return lowest(error_rate, lexicon)
