"""From the flags of a search to the `Recogniser` that does it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from config import BONUS_PER_WEIGHT, USUAL_BEAM, USUAL_LM_WEIGHT
from console import UserError, say
from decode import Recogniser, Scorer
from extras.decoders import search
from extras.decoders.segments import published_search
from extras.heads.rescoring import Rescoring
from extras.ngrams import fast_search, fusion
from extras.ngrams.hotwords import Boosted, read_hotwords, written_phrases
from heads import better_head


def weights(
    lm_weight: float | None, word_bonus: float | None, lexicon: str | None,
    blank_penalty: float | None = None,
) -> fusion.Weights:  # fmt: skip
    if lexicon not in (None, "on", "off"):
        raise UserError(f'lexicon cannot be {lexicon!r}. Give "on" or "off".')
    weight = USUAL_LM_WEIGHT if lm_weight is None else lm_weight
    bonus = round(BONUS_PER_WEIGHT * weight, 6) if word_bonus is None else word_bonus
    return fusion.Weights(weight, bonus, lexicon == "on", blank_penalty or 0.0)


def build_recogniser(
    recogniser: Recogniser, tune: Callable[[Recogniser], Any], mode: str | None,
    lm: str | Path | None,
    lm_weight: float | None, word_bonus: float | None, blank_penalty: float | None,
    lexicon: str | None, hotwords: str | Path | None, chunk_ms: int | None, language: str | None,
) -> Recogniser:  # fmt: skip
    """`tune` gives the LM's best weights for a search, if it has any way to find them."""
    trained, tokenizer = recogniser.trained, recogniser.tokenizer
    if mode not in (None, "ctc", trained.head):
        raise UserError(f"this model has no {mode} head. Leave --mode out, or train --head {mode}.")
    if trained.head == "published":
        model: Any = trained.model
        is_searched = (recogniser.beam or hotwords) and not model.is_whisper
        needs_ctc = "--lm" if lm else "a search with --beam or --hotwords" if is_searched else ""
        mode = search.chosen_mode(trained, mode, needs_ctc)
        if language:
            model.keep_to(language)
    mode = mode or better_head(trained.head, trained.by_head)
    has_weights = (lm_weight, word_bonus, blank_penalty) != (None, None, None)
    if not lm and (has_weights or lexicon):
        flags = "--lm-weight, --word-bonus, --blank-penalty and --lexicon"
        raise UserError(f"{flags} need an LM. Give one with --lm.")
    if chunk_ms and "context" not in trained.model.encoder.domains:
        raise UserError("--chunk-ms needs a model that was trained with --streaming. Leave it out.")
    if chunk_ms:
        trained.model.encoder.set_chunk_ms(chunk_ms)  # type: ignore[operator]

    if mode == "published":
        return published_search(
            trained, recogniser.beam, [*written_phrases(hotwords)] if hotwords else []
        )

    phrases = read_hotwords(hotwords, tokenizer) if hotwords else frozenset()
    chosen = weights(lm_weight, word_bonus, lexicon, blank_penalty)
    fused, cased = None, not tokenizer.normalize.enabled
    if lm:
        ngrams, recogniser = fusion.load(lm), replace(recogniser, searching=fast_search.best_text)
        if not has_weights:
            # At the usual beam and with CTC alone, so that one answer serves every search.
            plain = replace(
                recogniser, beam=USUAL_BEAM, scorer=fusion.Fusion(ngrams, chosen, cased)
            )
            chosen = tune(plain) or chosen
            say(f"the LM has {chosen}")
        fused = fusion.Fusion(ngrams, chosen, cased, phrases)
    scorer: Scorer | None = Boosted(phrases, fused) if phrases else fused
    beam = recogniser.beam or (USUAL_BEAM if scorer or mode == "attention" else 0)
    if mode == "ctc":
        return replace(recogniser, beam=beam, scorer=scorer)
    return Rescoring(trained, beam, scorer, mode=str(mode))
