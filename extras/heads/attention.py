"""An attention decoder, which writes a text one token after another.

Try: python train.py --head attention

Shapes: B utterances, T frames, U tokens, D width, H heads, V vocabulary.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import (
    attention,
    feed_forward,
    head_count,
    non_padding_mask,
    rotary_table,
    rotate,
    to_device,
)
from text import BLANK


class _Attention(nn.Module):
    """From tokens to a source, which is the tokens themselves or the encoder's frames."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = head_count(width)
        self.norm = nn.LayerNorm(width)
        self.q, self.kv = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.out = nn.Linear(width, width)

    def forward(
        self, x: Tensor, rotary: Tensor, source: tuple[Tensor, Tensor, Tensor] | None = None
    ) -> Tensor:
        x = self.norm(x)
        values, source_rotary, mask = source or (x, rotary, None)
        k, v = self.kv(values).unflatten(-1, (2 * self.heads, -1)).chunk(2, dim=2)
        q = self.q(x).unflatten(-1, (self.heads, -1))  # (B, U, H, D / H)
        q, k, v = (y.transpose(1, 2) for y in (rotate(q, rotary), rotate(k, source_rotary), v))
        x = attention(q, k, v, mask)
        return self.out(x.transpose(1, 2).flatten(2))


class _DecoderBlock(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.to_tokens, self.to_frames = _Attention(width), _Attention(width)
        self.feed_forward = feed_forward(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, rotary: Tensor, frames: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        x = x + self.dropout(self.to_tokens(x, rotary))
        x = x + self.dropout(self.to_frames(x, rotary, frames))
        return x + self.dropout(self.feed_forward(x))


class AttentionDecoder(nn.Module):
    """A pre-norm Transformer decoder, as in joint CTC and attention (Kim and others, 2017).

    With little speech, a decoder learns the transcripts by heart before it learns where to attend.
    So a frame's position is a learnt count of the tokens before it (after Dong and Xu, 2020), and
    the frames that matter to token u are those at a position near u.
    """

    def __init__(
        self, vocab_size: int, width: int, layers: int, dropout: float, label_smoothing: float = 0.1
    ) -> None:
        super().__init__()
        self.label_smoothing = label_smoothing
        self.counter = nn.Linear(width, 1)
        self.embedding = nn.Embedding(vocab_size, width)
        self.blocks = nn.ModuleList(_DecoderBlock(width, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, encoded: Tensor, lengths: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Logits (B, U + 1, V) of what follows the start and each token, and the counts (B,)."""
        real = non_padding_mask(lengths, encoded.shape[1], encoded.device)
        counts = (self.counter(encoded)[..., 0].float().sigmoid() * real).cumsum(1)  # (B, T)
        frames = encoded, rotary_table(counts.detach(), encoded.shape[2]), real[:, None, None, :]
        x = self.embedding(F.pad(tokens, (1, 0), value=BLANK))
        rotary = rotary_table(torch.arange(x.shape[1], device=x.device), x.shape[2])
        for block in self.blocks:
            x = block(x, rotary, frames)
        return self.head(self.norm(x)).float(), counts[:, -1]

    def losses(
        self, encoded: Tensor, lengths: Tensor, tokens: Tensor, token_lengths: Tensor
    ) -> Tensor:
        """(B,). `tokens` is padded with blanks. Training adds smoothing, and the count's error."""
        if self.training and not encoded.is_cpu:
            # A GPU plans its attention anew for each shape, which can take a second. No utterance
            # has more tokens than frames, so with that many, a bucket has one shape.
            tokens = F.pad(tokens, (0, encoded.shape[1] - tokens.shape[1]), value=BLANK)
        logits, counts = self(encoded, lengths, tokens)
        targets, smoothing = (
            F.pad(tokens, (0, 1), value=BLANK),
            self.label_smoothing * self.training,
        )
        losses = F.cross_entropy(logits.mT, targets, reduction="none", label_smoothing=smoothing)
        losses = (
            losses * non_padding_mask(token_lengths + 1, targets.shape[1], targets.device)
        ).sum(1)
        miscounts = (counts - to_device(token_lengths, counts.device)).abs()
        return losses + miscounts if self.training else losses

    @torch.inference_mode()
    def greedy(self, encoded: Tensor, lengths: Tensor) -> list[list[int]]:
        """The best token after each, up to a blank, or well past the count: that is a loop."""
        tokens = torch.zeros(len(encoded), 0, dtype=torch.long, device=encoded.device)
        going = to_device(lengths, encoded.device) > 0
        while going.any():
            logits, counts = self(encoded, lengths.clamp(min=1), tokens)
            best = logits[:, -1].argmax(-1)
            going &= (best != BLANK) & (tokens.shape[1] < 1.5 * counts + 5)
            tokens = torch.cat([tokens, best.where(going, BLANK)[:, None]], 1)
        return [each[each != BLANK].tolist() for each in tokens.cpu()]
