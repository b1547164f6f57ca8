"""A transducer: its loss without the whole table in memory, and its greedy search.

Try: python train.py --head transducer

Shapes: B utterances, T frames, U tokens, D width, V vocabulary.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import to_device
from text import BLANK

_CONTEXT_TOKENS = 3
_WIDEST_JOINER = 512
_MOST_TOKENS_A_FRAME = 16  # past this, greedy search is in a loop, and moves on
_CHUNK_CELLS = {"cpu": 2**21, "cuda": 2**26}  # of the joiner's table that exist at once


def _path_sums(blanks: Tensor, labels: Tensor, lengths: Tensor, token_lengths: Tensor) -> Tensor:
    """(B,): the log of the sum over all paths through the lattice (Graves, 2012).

    At frame t with u tokens written, a path takes `blanks[:, t, u]` to the next frame or
    `labels[:, t, u]` to the next token. For one u, all the frames are one cumulative sum.
    """
    # Those sums reach thousands, where float32 has too few digits left.
    dtype, device = torch.float32 if blanks.is_mps else torch.float64, blanks.device
    waits = F.pad(blanks.to(dtype).cumsum(1), (0, 0, 1, 0))  # (B, T + 1, U + 1): from frame 0 to t
    steps = waits[:, :-1, :-1] + labels[:, :, :-1] - waits[:, :-1, 1:]
    reached = [torch.zeros_like(waits[:, :-1, 0])]  # (B, T) for each u, with its waits taken out
    for step in steps.unbind(2):
        reached.append((reached[-1] + step).logcumsumexp(1))
    last_frames, last_tokens = (to_device(x, device) for x in (lengths - 1, token_lengths))
    ends = torch.arange(len(blanks), device=device), last_frames, last_tokens
    return (torch.stack(reached, 2) + waits[:, 1:])[ends].float()


class _Joined(torch.autograd.Function):
    """The joiner's log-probabilities (B, T, U + 1, 2) of two moves: the blank, and the next token.

    That is all the loss needs of the table (B, T, U + 1, V), so the table is made a few frames at a
    time and thrown away, and made again for the backward pass.
    """

    @staticmethod
    def _chunks(
        acoustic: Tensor, predicted: Tensor, weight: Tensor, bias: Tensor
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        frame_cells = predicted[..., 0].numel() * max(weight.shape)
        size = max(1, _CHUNK_CELLS["cuda" if acoustic.is_cuda else "cpu"] // frame_cells)
        for start in range(0, acoustic.shape[1], size):
            hidden = (acoustic[:, start : start + size] + predicted).tanh_()
            logits = F.linear(hidden, weight, bias)
            yield slice(start, start + size), hidden, logits.log_softmax(-1, dtype=torch.float32)

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        acoustic, moves = inputs[0], inputs[4].expand(-1, inputs[0].shape[1], -1, -1)
        result = acoustic.new_empty(moves.shape, dtype=torch.float32)
        for frames, _, log_probs in _Joined._chunks(*inputs[:4]):
            result[:, frames] = log_probs.gather(-1, moves[:, frames])
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        *inputs, moves = ctx.saved_tensors
        totals = [torch.zeros_like(each, dtype=torch.float32) for each in inputs]
        to_acoustic, to_predicted, to_weight, to_bias = totals
        for frames, hidden, log_probs in _Joined._chunks(*inputs):
            chosen = grad[:, frames]
            to_logits = log_probs.exp_().mul_(-chosen.sum(-1, keepdim=True))  # through the softmax
            to_logits = to_logits.scatter_add_(-1, moves.expand_as(chosen), chosen).type_as(hidden)
            to_weight += to_logits.flatten(0, 2).T @ hidden.flatten(0, 2)
            to_bias += to_logits.sum((0, 1, 2))
            to_sum = (to_logits @ inputs[2]).mul_(1 - hidden.square())  # through the tanh
            to_acoustic[:, frames] = to_sum.sum(2, keepdim=True)
            to_predicted += to_sum.sum(1, keepdim=True)
        return *totals, None


class Transducer(nn.Module):
    """A joiner, and a predictor that sees only the last few tokens (Ghodsi and others, 2020)."""

    def __init__(self, vocab_size: int, width: int, dropout: float) -> None:
        super().__init__()
        joint = min(width, _WIDEST_JOINER)
        self.blocks = nn.ModuleList()
        self.embedding = nn.Embedding(vocab_size, joint)
        self.predictor = nn.Sequential(
            nn.Flatten(-2), nn.Linear(_CONTEXT_TOKENS * joint, joint), nn.SiLU(),
            nn.Dropout(dropout), nn.Linear(joint, joint),
        )  # fmt: skip
        self.project = nn.Linear(width, joint)
        self.head = nn.Linear(joint, vocab_size)

    def _sides(self, encoded: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """What the joiner adds: (B, T, 1, D) from the frames and (B, 1, U + 1, D) from tokens."""
        contexts = F.pad(tokens, (_CONTEXT_TOKENS, 0), value=BLANK).unfold(1, _CONTEXT_TOKENS, 1)
        return self.project(encoded)[:, :, None], self.predictor(self.embedding(contexts))[:, None]

    def _join(self, acoustic: Tensor, predicted: Tensor) -> Tensor:
        return self.head((acoustic + predicted).tanh_())

    def losses(
        self, encoded: Tensor, lengths: Tensor, tokens: Tensor, token_lengths: Tensor
    ) -> Tensor:
        """(B,): each utterance's negative log-likelihood."""
        following = F.pad(tokens, (0, 1), value=BLANK)
        moves = torch.stack([torch.full_like(following, BLANK), following], -1)[:, None]
        acoustic, predicted = self._sides(encoded, tokens)
        weight, bias = self.head.weight.to(acoustic.dtype), self.head.bias.to(acoustic.dtype)
        blanks, labels = _Joined.apply(acoustic, predicted, weight, bias, moves).unbind(-1)
        return -_path_sums(blanks, labels, lengths, token_lengths)

    @torch.inference_mode()
    def greedy(self, encoded: Tensor, lengths: Tensor) -> list[list[int]]:
        """In each round, every utterance either says its best token or moves to its next frame."""
        acoustic, lengths = self.project(encoded), lengths.to(encoded.device)
        utterances = torch.arange(len(acoustic), device=acoustic.device)
        frames, counts = torch.zeros_like(utterances), torch.zeros_like(utterances)
        contexts = utterances.new_full((len(utterances), _CONTEXT_TOKENS), BLANK)
        rounds = [torch.full_like(utterances, BLANK)]
        while (going := frames < lengths).any():
            predicted = self.predictor(self.embedding(contexts))
            best = self._join(acoustic[utterances, frames * going], predicted).argmax(-1)
            says = going & (best != BLANK) & (counts < _MOST_TOKENS_A_FRAME)
            rounds.append(best.where(says, BLANK))
            contexts = torch.cat([contexts[:, 1:], best[:, None]], 1).where(says[:, None], contexts)
            frames, counts = frames + ~says, (counts + 1) * says
        return [
            utterance[utterance != BLANK].tolist() for utterance in torch.stack(rounds, 1).cpu()
        ]
