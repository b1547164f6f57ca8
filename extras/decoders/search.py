"""Text from a published decoder, and the choice between it and the CTC head."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import decode
from console import UserError, say
from decode import Errors, Hypothesis, Recogniser, Trained
from extras.decoders.vocabulary import DecodedToken, vocabulary
from extras.recordings.align import LEAST_CONFIDENCE, Word
from model import Output

_MOST_CER = 0.5  # a worse CTC head has not yet learnt, and cannot tell where a word is


class _Cased(Hypothesis):
    display_text = ""


@dataclass(frozen=True)
class Published(Recogniser):
    mode: str = "published"

    @property
    def has_times(self) -> bool:
        model: Any = self.model
        return model.decoder.has_times or has_learnt_ctc(self.trained)

    def decoded(self, output: Output) -> list[list[DecodedToken]]:
        model: Any = self.model
        is_sound = output.encoded[..., 0].any(1).cpu()  # see `Hybrid.infer`
        frames = model.decoder_frames(output.lengths) * is_sound
        return model.decoder.greedy(output.encoded, frames)

    def text(self, decoded: list[DecodedToken]) -> str:
        return vocabulary(self.model.decoder.layout).decode(each.token for each in decoded)

    def search(self, output: Output) -> Iterator[list[Hypothesis]]:
        for decoded in self.decoded(output):
            display_text = self.text(decoded)
            score = sum(math.log(each.probability) for each in decoded)
            hypothesis = _Cased(self.tokenizer.for_output.normalize(display_text), score)
            hypothesis.display_text = display_text
            yield [hypothesis]

    def words(self, decoded: list[DecodedToken], offset: float) -> list[Word]:
        """By the decoder's own frames. Marks of punctuation neither time a word nor doubt it."""
        begins_word = vocabulary(self.model.decoder.layout).begins_word
        starts = [n for n, each in enumerate(decoded) if n == 0 or begins_word(each.token)]
        words = []
        for first, last in pairwise([*starts, len(decoded)]):
            tokens = decoded[first:last]
            spoken = [x for x in tokens if any(map(str.isalnum, self.text([x])))] or tokens
            confidence = max(math.prod(each.probability for each in spoken), LEAST_CONFIDENCE)
            figures = offset + spoken[0].start, offset + spoken[-1].end, confidence
            words += [Word(x, *(round(y, 3) for y in figures)) for x in self.text(tokens).split()]
        return words


def has_learnt_ctc(trained: Trained) -> bool:
    model: Any = trained.model
    return trained.head != "published" or bool(model.ctc_cer < _MOST_CER)


def require_ctc(trained: Trained, what: str, learnt: bool = True) -> None:
    model: Any = trained.model
    if trained.head == "published" and not model.has_ctc:
        raise UserError(
            f"{what} needs a CTC head, and this model has only a decoder. Fine-tuning adds one "
            "(train.py --pretrained), and nvidia/parakeet-ctc-0.6b has its own."
        )
    if learnt and not has_learnt_ctc(trained):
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


class BothHeads(Published):
    """For validation: two hypotheses for each utterance, the decoder's and then CTC's."""

    def search(self, output: Output) -> Iterator[list[Hypothesis]]:
        pairs = zip(super().search(output), Recogniser.search(self, output), strict=True)
        return (of_decoder + of_ctc for of_decoder, of_ctc in pairs)


def better_head(of_decoder: list[Any], trained: Trained) -> list[Any]:
    """From the scored results of `BothHeads`, those of the head that makes fewer errors.

    The model remembers which that is.
    """
    model: Any = trained.model
    of_ctc = []
    for each in of_decoder:
        errors = decode.count_errors([each.reference], [each.hypotheses[1].text])
        of_ctc.append(each._replace(hypotheses=each.hypotheses[1:], errors=errors))
    ctc = sum((each.errors for each in of_ctc), Errors())
    decoder = sum((each.errors for each in of_decoder), Errors())
    model.ctc_error.fill_(ctc.wer)
    model.decoder_error.fill_(decoder.wer)
    model.ctc_cer.fill_(ctc.cer)
    say(f"heads    the decoder: {decoder}. CTC: {ctc}")
    return of_ctc if model.ctc_error < model.decoder_error else of_decoder
