"""Validation of a model that has two heads."""

from collections.abc import Iterator

from decode import Hypothesis, Recogniser
from extras.decoders.segments import published_search
from model import Output


class BothHeads(Recogniser):
    """For each utterance, CTC's greedy text and then the second head's."""

    def search(self, output: Output) -> Iterator[list[Hypothesis]]:
        if self.trained.head == "published":
            second = published_search(self.trained).search(output)
        else:
            best = self.model.decoder.greedy(output.encoded, output.lengths)
            second = ([Hypothesis(self.tokenizer.decode(tokens))] for tokens in best)
        return (a + b for a, b in zip(super().search(output), second, strict=True))
