"""How much a language model should count: whatever makes the fewest errors on validation rows.

A weak model needs a strong LM, and gains from keeping to its words. The same would harm a strong
model. So no one default will do, and each run finds its own, once for each LM.
"""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import checkpoint
import console
import decode
import manifest
import ranks
from config import BONUS_PER_WEIGHT
from console import UserError, say
from decode import Listened, Recogniser
from extras.ngrams.fusion import LanguageModel, Weights, load
from manifest import Selection
from text import is_unspaced

_VERSION = 1  # of the search, whose results are kept
_WEIGHTS = (0, 0.15, 0.3, 0.5, 0.75, 1, 1.5, 2)
_BONUSES = (-2, -1, 0, 1, 2, 3, 4.5, 6)
_UNASKED_HOURS = 0.25  # about 2,500 words, which is enough to choose three values


def lowest(error_rate: Callable[[Weights], float], lexicons: tuple[bool, ...]) -> Weights:
    """Moving one value at a time. Ties go to the LM that does less."""
    error = cache(error_rate)
    usual = (Weights(x, round(BONUS_PER_WEIGHT * x, 2), lexicons[0]) for x in _WEIGHTS)
    best = min(usual, key=error)
    best = min((best._replace(lexicon=each) for each in lexicons), key=error)
    best = min([best, *(best._replace(word_bonus=each) for each in _BONUSES)], key=error)
    return min([best, *(best._replace(lm_weight=each) for each in _WEIGHTS)], key=error)


def weighted(recogniser: Recogniser, weights: Weights) -> Recogniser:
    return replace(recogniser, scorer=recogniser.scorer.weighted(weights))  # type: ignore[union-attr]


def some_of(rows: Selection, hours: float) -> Selection:
    return Selection(rows.index, rows.rows[:: max(1, math.ceil(rows.hours / hours))])


def tuned(
    recogniser: Recogniser, batches: list[Listened], rows: Selection, lexicon: str | None
) -> Weights:
    """`batches` is what the model made of these rows. A `lexicon` of on or off is left so."""
    by_character = is_unspaced(rows.index.characters)

    def error_rate(weights: Weights) -> float:
        rate = decode.total(decode.score(batches, weighted(recogniser, weights))).rate(by_character)
        say(f"{rate:7.2%}  {weights}")
        return rate

    return lowest(error_rate, (lexicon == "on",) if lexicon else (False, True))


def _validated(
    recogniser: Recogniser, valid: Path, lm: LanguageModel, lexicon: str | None
) -> Weights | None:
    with suppress(UserError):  # as when the run has come here without its corpus
        rows = some_of(manifest.everything(manifest.open_index([valid])), _UNASKED_HOURS)
        texts = [recogniser.tokenizer.normalize(row.text) for row in rows]
        if 2 * sum(map(lm.has_seen, texts)) > len(texts):
            say(f"the LM has seen most sentences of {valid}, so they cannot choose its weights.")
            return None
        say(f"finding the LM's weights on {len(texts):,} of the run's validation rows, once")
        batches = list(decode.listen(recogniser.trained, rows, workers=0))
        if ranks.anyone(any(x.seconds for _, results in batches for x in results.values()))[0]:
            return tuned(recogniser, batches, rows, lexicon)
    say(f"the audio of {valid} cannot be read, so it cannot choose the LM's weights.")
    return None


def for_run(
    recogniser: Recogniser, run: str | Path, lm: str | Path, lexicon: str | None, options: object
) -> Weights | None:
    """From the run's validation rows, if it has any. Other `options` get weights of their own."""
    model, valid = console.expanded(run).resolve(), checkpoint.folder_of(run) / checkpoint.VALID
    if not (valid.exists() and valid.with_name(checkpoint.CONFIG).exists()):
        return None
    files = sorted(model.glob("*.pt")) if model.is_dir() else [model]
    stamp = console.stamp([*files, valid.resolve(), console.expanded(lm).resolve()])
    name = ["weights", _VERSION, stamp, lexicon, options]
    folder = ranks.first(lambda: console.cached(name, bool, lambda new: (new / "stamp").touch()))
    path = folder / "weights.json"

    def keep(weights: Weights) -> None:
        with console.replacing(path) as file:
            file.write(json.dumps(weights).encode())

    if ranks.first(path.exists):
        return ranks.first(lambda: Weights(*json.loads(path.read_bytes())))
    if found := _validated(recogniser, valid, load(lm), lexicon):
        ranks.first(lambda: keep(found))
    return found
