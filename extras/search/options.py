"""From the flags of a search to the `Recogniser` that does it, and --tune's weights for it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

from config import BONUS_PER_WEIGHT, USUAL_BEAM, USUAL_LM_WEIGHT
from console import UserError, say
from decode import Recogniser, Scorer
from extras.decoders import search
from extras.heads.rescoring import Rescoring
from extras.ngrams import fusion
from extras.ngrams.hotwords import Boosted, read_hotwords

_WEIGHTS = (0, 0.15, 0.3, 0.5, 0.75, 1, 1.5, 2)
_BONUSES = (-2, -1, 0, 1, 2, 3, 4.5, 6)


def weights(lm_weight: float | None, word_bonus: float | None) -> tuple[float, float]:
    weight = USUAL_LM_WEIGHT if lm_weight is None else lm_weight
    return weight, BONUS_PER_WEIGHT * weight if word_bonus is None else word_bonus


def applied(
    recogniser: Recogniser, mode: str | None, lm: str | Path | None, lm_weight: float | None,
    word_bonus: float | None, hotwords: str | Path | None, chunk_ms: int | None,
    language: str | None,
) -> Recogniser:  # fmt: skip
    trained, tokenizer = recogniser.trained, recogniser.tokenizer
    if mode not in (None, "ctc", trained.head):
        raise UserError(f"this model has no {mode} head. Leave --mode out, or train --head {mode}.")
    if trained.head == "published":
        mode = search.chosen_mode(trained, mode, bool(recogniser.beam or lm or hotwords))
        if language:
            trained.model.keep_to(language)  # type: ignore[operator]
    elif language:
        raise UserError("--language is for the decoder of Whisper or Parakeet TDT. Leave it out.")
    if not lm and (lm_weight, word_bonus) != (None, None):
        raise UserError("--lm-weight and --word-bonus need a language model. Give one with --lm.")
    if chunk_ms and "context" not in trained.model.encoder.domains:
        raise UserError("--chunk-ms needs a model that was trained with --streaming. Leave it out.")
    if chunk_ms:
        trained.model.encoder.hear_in_chunks(chunk_ms)  # type: ignore[operator]

    if mode == "published":
        return search.Published(trained)

    phrases = read_hotwords(hotwords, tokenizer) if hotwords else frozenset()
    fused, cased = None, not tokenizer.normalize.enabled
    if lm:
        fused = fusion.Fusion(fusion.load(lm), *weights(lm_weight, word_bonus), cased, phrases)
    scorer: Scorer | None = Boosted(phrases, fused) if phrases else fused
    beam = recogniser.beam or (USUAL_BEAM if scorer or mode == "attention" else 0)
    if mode in (None, "ctc"):
        return replace(recogniser, beam=beam, scorer=scorer)
    return Rescoring(trained, beam, scorer, mode=str(mode))


def tune(error_rate: Callable[[float, float], float]) -> tuple[float, float]:
    """The weight and bonus with the least error, moving one at a time. Ties go to the smaller."""

    @cache
    def error(pair: tuple[float, float]) -> float:
        rate = error_rate(*pair)
        say(f"--lm-weight {pair[0]:<4g} --word-bonus {pair[1]:<4g} {rate:.2%}")
        return rate

    best = min(((weight, round(BONUS_PER_WEIGHT * weight, 2)) for weight in _WEIGHTS), key=error)
    best = min([best, *((best[0], bonus) for bonus in _BONUSES)], key=error)
    return min([best, *((weight, best[1]) for weight in _WEIGHTS)], key=error)
