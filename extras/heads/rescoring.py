"""`--mode`: a second head's opinion of the texts that CTC's search has found.

It only chooses among whole texts, so it cannot loop or stop early.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

import torch
from torch.nn.utils.rnn import pad_sequence

from decode import Hypothesis, Recogniser, Scorer, greedy
from model import BLANK, Output, ctc_losses

LONGEST_SECONDS = 120  # a longer utterance keeps CTC's text, as its tables would not fit


@dataclass(frozen=True)
class Rescoring(Recogniser):
    """With no beam, which only a transducer may have, it is that head's own greedy search."""

    def search(self, output: Output) -> Iterator[list[Hypothesis]]:
        if self.mode == "transducer":
            best = self.model.decoder.greedy(output.encoded, output.lengths)
        else:
            best = greedy(output.log_probs, output.lengths)
        texts = [self.tokenizer.decode(tokens) for tokens in best]
        if not self.beam:
            return ([Hypothesis(text)] for text in texts)
        found = enumerate(Recogniser.search(self, output))
        return (
            self._rescored(output, utterance, each, texts[utterance]) for utterance, each in found
        )

    @torch.inference_mode()
    def _rescored(
        self, output: Output, utterance: int, found: list[Hypothesis], greedy_text: str
    ) -> list[Hypothesis]:
        """The same texts, and the greedy one, in the order that both heads together prefer."""
        if not 0 < output.lengths[utterance] * self.trained.frame_seconds <= LONGEST_SECONDS + 1:
            return found
        texts = list(dict.fromkeys([*(each.text for each in found), greedy_text]))
        candidates = [self.tokenizer.for_output.encode(text) for text in texts]
        lengths = output.lengths[utterance].repeat(len(texts))  # they go through as one batch
        log_probs = output.log_probs[utterance, : lengths[0]]
        if self.scorer:
            log_probs = log_probs.new_tensor(self.scorer.adjusted(log_probs.cpu().numpy()))
        log_probs = log_probs.expand(len(texts), -1, -1)
        encoded = output.encoded[utterance, : lengths[0]].expand(len(texts), -1, -1)
        tokens = pad_sequence([torch.tensor([*x, BLANK]) for x in candidates], batch_first=True)
        targets = tokens.to(encoded.device), torch.tensor(list(map(len, candidates)))
        ctc = ctc_losses(log_probs, lengths, *targets)
        own = self.model.decoder.losses(encoded, lengths, *targets)
        rescored = [
            Hypothesis(text, text_score(self.scorer, text) - loss / 2)
            for text, loss in zip(texts, (ctc + own).tolist(), strict=True)
            if loss < math.inf
        ]
        return sorted(rescored, key=attrgetter("score"), reverse=True) or found


def text_score(scorer: Scorer | None, text: str) -> float:
    """All that an LM or the hotwords add for a whole text."""
    if not scorer:
        return 0.0
    state, change = scorer.after(scorer.start, text)
    return change + scorer.ending(state)
