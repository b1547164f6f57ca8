"""Text from a published decoder."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from console import UserError, say
from decode import Hypothesis, Recogniser, Trained
from extras.decoders.vocabulary import DecodedToken, vocabulary
from extras.recordings.align import LEAST_CONFIDENCE, Word
from heads import better_head, has_learnt_ctc
from model import Output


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


def require_ctc(trained: Trained, what: str, learnt: bool = True) -> None:
    model: Any = trained.model
    if trained.head == "published" and not model.has_ctc:
        raise UserError(
            f"{what} needs a CTC head, and this model has only a decoder. Fine-tuning adds one "
            "(train.py --pretrained), and nvidia/parakeet-ctc-0.6b has its own."
        )
    if learnt and not has_learnt_ctc(trained):
        cer = trained.by_head.get("ctc", {"cer": 1})["cer"]
        raise UserError(
            f"{what} needs a CTC head that has learnt, and this one had {cer:.0%} CER in "
            "validation. Train for longer, and give the run's last.pt."
        )


def chosen_mode(trained: Trained, mode: str | None, is_searched: bool) -> str:
    """With no --mode, the head that was better in validation. Only CTC has a beam."""
    flags = "a search with --beam, --lm, --hotwords or --nbest"
    if is_searched and mode == "published":
        raise UserError(f"{flags} is for the CTC head. Leave those out, or --mode.")
    if is_searched or mode == "ctc":
        require_ctc(trained, flags if is_searched else "--mode ctc, like --plot,", learnt=not mode)
    better = better_head(trained.head, trained.by_head)
    if is_searched and not mode and better != "ctc":
        ctc, decoder = (trained.by_head[name]["wer"] for name in ("ctc", "published"))
        say(
            f"this search uses the CTC head. By itself that had {ctc:.1%} errors in validation, "
            f"and the decoder {decoder:.1%}."
        )
    return mode or ("ctc" if is_searched else better)
