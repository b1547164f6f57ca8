"""Text from a published decoder, and the choice between it and the CTC head."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import decode
from checkpoint import Trained
from console import UserError, say
from decode import Hypothesis, Listened, Recogniser, Result
from extras.decoders.vocabulary import Said, vocabulary
from extras.recordings.align import LEAST_CONFIDENCE, Word
from model import Heard
from text import is_unspaced

_MOST_CER = 0.5  # a worse CTC head has not yet learnt, and cannot tell where a word is


class _Cased(Hypothesis):
    written = ""


@dataclass(frozen=True)
class Published(Recogniser):
    mode: str = "published"

    @property
    def has_times(self) -> bool:
        model: Any = self.model
        return model.decoder.has_times or _has_learnt_ctc(self.trained)

    def said(self, heard: Heard) -> list[list[Said]]:
        model: Any = self.model
        is_sound = heard.encoded[..., 0].any(1).cpu()  # see `Hybrid.hear`
        frames = model.decoder_frames(heard.lengths) * is_sound
        return model.decoder.greedy(heard.encoded, frames)

    def text(self, said: list[Said]) -> str:
        return vocabulary(self.model.decoder.layout).decode(each.token for each in said)

    def search(self, heard: Heard) -> Iterator[list[Hypothesis]]:
        for said in self.said(heard):
            written = self.text(said)
            score = sum(math.log(each.probability) for each in said)
            hypothesis = _Cased(self.tokenizer.for_output.normalize(written), score)
            hypothesis.written = written
            yield [hypothesis]

    def words(self, said: list[Said], offset: float) -> list[Word]:
        """By the decoder's own frames. Marks of punctuation neither time a word nor doubt it."""
        begins_word = vocabulary(self.model.decoder.layout).begins_word
        starts = [n for n, each in enumerate(said) if n == 0 or begins_word(each.token)]
        words = []
        for first, last in pairwise([*starts, len(said)]):
            tokens = said[first:last]
            spoken = [x for x in tokens if any(map(str.isalnum, self.text([x])))] or tokens
            confidence = max(math.prod(each.probability for each in spoken), LEAST_CONFIDENCE)
            figures = offset + spoken[0].start, offset + spoken[-1].end, confidence
            words += [Word(x, *(round(y, 3) for y in figures)) for x in self.text(tokens).split()]
        return words


def _has_learnt_ctc(trained: Trained) -> bool:
    model: Any = trained.model
    return trained.head != "published" or bool(model.ctc_cer < _MOST_CER)


def require_ctc(trained: Trained, what: str, learnt: bool = True) -> None:
    model: Any = trained.model
    if trained.head == "published" and not model.has_ctc:
        raise UserError(
            f"{what} needs a CTC head, and this model has only a decoder. Fine-tuning adds one "
            "(train.py --pretrained), and nvidia/parakeet-ctc-0.6b has its own."
        )
    if learnt and not _has_learnt_ctc(trained):
        raise UserError(
            f"{what} needs a CTC head that has learnt, and this one had {model.ctc_cer:.0%} CER in "
            "validation. Try the run's last.pt, or train for longer."
        )


def chosen_mode(trained: Trained, mode: str | None, is_searched: bool) -> str:
    """With no --mode, the head that was better in validation. Only CTC has a beam."""
    model: Any = trained.model
    flags = "a search with --beam, --lm, --hotwords or --nbest"
    if is_searched and mode == "published":
        raise UserError(f"{flags} is for the CTC head. Leave those out, or --mode.")
    if is_searched or mode == "ctc":
        require_ctc(trained, flags if is_searched else "--mode ctc, like --plot,", learnt=not mode)
    if is_searched and not mode and model.ctc_error > model.decoder_error:
        say(
            f"this search uses the CTC head. By itself that had {model.ctc_error:.1%} errors in "
            f"validation, and the decoder {model.decoder_error:.1%}."
        )
    return mode or ("ctc" if is_searched or model.ctc_error < model.decoder_error else "published")


class _Both(Published):
    def search(self, heard: Heard) -> Iterator[list[Hypothesis]]:
        pairs = zip(super().search(heard), Recogniser.search(self, heard), strict=True)
        return (of_decoder + of_ctc for of_decoder, of_ctc in pairs)


def validated(batches: Iterable[Listened], trained: Trained) -> list[Result]:
    """The results of the head that makes fewer errors. The model remembers which that is."""
    model: Any = trained.model
    of_decoder, of_ctc = decode.score(batches, _Both(trained), nbest=2), []
    for each in of_decoder:
        errors = decode.count_errors([each.reference], [each.hypotheses[1].text])
        of_ctc.append(each._replace(hypotheses=each.hypotheses[1:], errors=errors))
    by_character = is_unspaced(Counter("".join(each.reference for each in of_ctc)))
    ctc, decoder = decode.total(of_ctc), decode.total(of_decoder)
    model.ctc_error.fill_(ctc.rate(by_character))
    model.decoder_error.fill_(decoder.rate(by_character))
    model.ctc_cer.fill_(ctc.cer)
    say(f"heads    the decoder: {decoder.shown(by_character)}. CTC: {ctc.shown(by_character)}")
    return of_ctc if model.ctc_error < model.decoder_error else of_decoder
