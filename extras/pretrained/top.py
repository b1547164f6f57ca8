"""A few of our own blocks, between CTC and an encoder that was trained for a decoder.

A linear head on such an encoder stalls, where two small blocks learn at once.

Shapes: B utterances, T frames, D width.
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from extras.pretrained.layered import Layered
from model import HOP_SAMPLES, ConformerBlock, non_padding_mask, rotary_table


class Top(nn.Module):
    """Each feature standardised, frames joined or split to suit the tokens, and the blocks."""

    mean: Tensor
    scale: Tensor

    def __init__(
        self, inputs: int, layers: int, width: int, dropout: float, joined: int = 1, split: int = 1
    ) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("scale", torch.ones(inputs))
        self.joined, self.split, self.dropout = joined, split, nn.Dropout(dropout)
        self.project = nn.Linear(joined * inputs, split * width)
        self.blocks = nn.ModuleList(ConformerBlock(width, dropout) for _ in range(layers))
        self.blocks.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, x: Tensor, lengths: Tensor, kept: Tensor | None) -> tuple[Tensor, Tensor]:
        x = (
            (x - self.mean)
            * self.scale
            * non_padding_mask(lengths, x.shape[1], x.device)[..., None]
        )
        x = F.pad(x if kept is None else x * kept, (0, 0, 0, -x.shape[1] % self.joined))
        x = self.dropout(self.project(x.unflatten(1, (-1, self.joined)).flatten(2))).type_as(x)
        x = x.unflatten(2, (self.split, -1)).flatten(1, 2)
        lengths = (lengths + self.joined - 1) // self.joined * self.split
        mask = non_padding_mask(lengths, x.shape[1], x.device)
        rotary = rotary_table(torch.arange(x.shape[1], device=x.device), x.shape[2])
        for block in self.blocks:
            x = block(x, mask, rotary)
        return x[None], lengths


class Topped(Layered):
    top: Top

    # Both of these take what `features` gives. A family supplies the second.

    def published(self, mels: Tensor, lengths: Tensor, kept: Tensor | None = None) -> Tensor:
        """(B, T, D): what its own decoder reads."""
        return self.published_states(mels, lengths, kept)

    def topped(
        self, x: Tensor, mels: Tensor, lengths: Tensor, kept: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """From that, through `top`."""
        raise NotImplementedError

    @property
    def blocks(self) -> nn.ModuleList:  # type: ignore[override]
        return self.top.blocks

    def heavy_modules(self) -> list[nn.Module]:
        return [*self.layers, *self.blocks]

    def pretrained_weights(self) -> list[nn.Parameter]:
        ours = set(self.top.parameters())
        return [weight for weight in self.parameters() if weight not in ours]

    @torch.no_grad()
    def calibrate(self, waves: Iterable[Tensor]) -> None:
        """A few of the published features are far larger than the rest, and would drown them."""
        was_training, states = self.training, []
        self.eval()
        for wave in waves:
            mels, lengths = self.features(wave[None], torch.tensor([len(wave)]))
            frames = -(-int(lengths) * HOP_SAMPLES // self.mask_samples)
            states.append(self.published(mels, lengths)[0, :frames])
        x = torch.cat(states)
        self.top.mean.copy_(x.mean(0))
        self.top.scale.copy_((x.var(0, correction=0) + 1e-4).rsqrt())
        self.train(was_training)

    def forward(
        self, mels: Tensor, lengths: Tensor, kept: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """States (1, B, T, D) after our blocks, and their lengths."""
        return self.topped(self.published(mels, lengths, kept), mels, lengths, kept)
