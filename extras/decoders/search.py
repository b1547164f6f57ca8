"""Text from a published decoder."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from console import UserError, say
from decode import Hypothesis, Recogniser, Trained
from extras.decoders.vocabulary import DecodedToken, by_segment, vocabulary
from extras.recordings.align import LEAST_CONFIDENCE, Word
from heads import Cased, better_head, has_learnt_ctc
from model import Output


class Decoded(list[DecodedToken]):
    language = ""  # in which Whisper was told to write


@dataclass(frozen=True)
class Published(Recogniser):
    """Parakeet's greedy search. `segments.Whisper` is the same for Whisper."""

    mode: str = "published"

    @property
    def has_times(self) -> bool:
        model: Any = self.model
        return model.decoder.has_times or has_learnt_ctc(self.trained)

    def decoded(self, outputs: list[Output], votes: Counter[str] | None = None) -> list[Decoded]:
        """For all their utterances. With `votes`, those are stretches of one recording."""
        model: Any = self.model
        found = []
        for output in outputs:
            is_speech = output.encoded[..., 0].any(1).cpu()  # see `Hybrid.infer`
            frames = model.decoder_frames(output.lengths) * is_speech
            found += model.decoder.greedy(output.encoded, frames)
        return list(map(Decoded, found))

    def text(self, decoded: list[DecodedToken]) -> str:
        return vocabulary(self.model.decoder.layout).decode(each.token for each in decoded)

    def search(self, output: Output) -> Iterator[list[Hypothesis]]:
        for decoded in self.decoded([output]):
            display_text = self.text(decoded)
            score = sum(math.log(each.probability or 1e-30) for each in decoded)
            hypothesis = Cased(self.tokenizer.for_output.normalize(display_text), score)
            hypothesis.display_text, hypothesis.language = display_text, decoded.language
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

    def segments(self, decoded: list[DecodedToken], offset: float) -> list[Word]:
        """Whisper's, each as one long word."""
        found = []
        for start, end, tokens in by_segment(decoded):
            confidence = max(min(each.probability for each in tokens), LEAST_CONFIDENCE)
            figures = (round(x, 3) for x in (offset + start, offset + end, confidence))
            if text := self.text(tokens):
                found.append(Word(text, *figures))
        return found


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
            "validation. Run the training command again with a larger --epochs, or --max-steps if "
            "it has that, and give the last.pt that it ends with. It may need more speech too."
        )


def chosen_mode(trained: Trained, mode: str | None, needs_ctc: str) -> str:
    """With no --mode, the head that was better in validation. Some flags may need the CTC head."""
    if needs_ctc and mode == "published":
        raise UserError(f"{needs_ctc} is for the CTC head. Leave it out, or --mode.")
    if needs_ctc or mode == "ctc":
        require_ctc(trained, needs_ctc or "--mode ctc, like --plot and --nbest,", learnt=not mode)
    better = better_head(trained.head, trained.by_head)
    if needs_ctc and not mode and better != "ctc":
        ctc, decoder = (trained.by_head[name]["wer"] for name in ("ctc", "published"))
        say(
            f"this search uses the CTC head. By itself that had {ctc:.1%} errors in validation, "
            f"and the decoder {decoder:.1%}."
        )
    return mode or ("ctc" if needs_ctc else better)
