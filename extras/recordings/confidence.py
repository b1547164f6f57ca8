"""How sure the model is of a word: the probability that its frames spell it, and nothing else.

That is CTC's own sum over paths. Unlike the heights of a word's peaks, it also falls where a letter
was nearly added. A word's frames reach to the middle of the pause on each side.
"""

import numpy as np
import torch

from model import ctc_losses
from text import BLANK

_MARGIN_SECONDS = 0.3  # the most that it reaches into a pause


class Confidences:
    """Is told of each frame in turn, and holds only those of one word."""

    def __init__(self, tokens: list[list[int]], silent: list[int], frame_seconds: float) -> None:
        """`tokens` are each word's. The `silent` ones, such as a space, count as blanks."""
        self._tokens, self._silent = tokens, silent
        self._margin = round(_MARGIN_SECONDS / frame_seconds)
        self._found = np.zeros(len(tokens))  # which a word with no frames keeps
        self._word: int | None = None
        self._frames: list[np.ndarray] = []
        self._pause: list[np.ndarray] = []

    def add(self, log_probs: np.ndarray, word: int | None) -> None:
        """With None, the frame lies between words."""
        if word is None:
            self._pause.append(log_probs)
            if len(self._pause) > 2 * self._margin:
                del self._pause[self._margin]
            return
        if word != self._word:
            self._frames, self._word = self._ended(), word
        self._frames.append(log_probs)

    def _ended(self) -> list[np.ndarray]:
        """Score the word so far, and give the half of the pause that is the next one's."""
        pause, self._pause, half = self._pause, [], len(self._pause) // 2
        if self._word is not None:
            table = torch.from_numpy(np.stack(self._frames + pause[:half]))
            table[:, BLANK] = table[:, self._silent].logsumexp(1)
            tokens = torch.tensor([self._tokens[self._word]])
            lengths = torch.tensor([len(table)]), torch.tensor([tokens.shape[1]])
            loss = ctc_losses(table[None], lengths[0], tokens, lengths[1])
            self._found[self._word] = (-loss).exp().clamp(max=1).item()
        return pause[half:]

    def all(self) -> np.ndarray:
        self._ended()
        return self._found
