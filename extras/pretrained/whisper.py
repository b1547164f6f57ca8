"""Whisper's encoder (Radford et al., 2022), under a few of our own blocks.

It has heard about a hundred languages, but was trained for a decoder and not for CTC. A linear
head on it stalls, where two small blocks learn at once. Rows are not padded to Whisper's 30 s,
which would cost several times as much, but only to 4 s. A longer one is heard in pieces of 30 s.

Try: python train.py --pretrained openai/whisper-base --train train.jsonl --out runs/mine

Shapes: B rows, T frames, D width.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from extras.pretrained.layered import Layered, freeze, power, slaney_filters
from model import HOP_SAMPLES, WINDOW_SAMPLES, ConformerBlock, Framing, real_mask, rotary_table

# Our names for what we read of config.json.
NAMES = {
    "hidden_size": "d_model", "num_hidden_layers": "encoder_layers",
    "num_attention_heads": "encoder_attention_heads", "intermediate_size": "encoder_ffn_dim",
    "num_mel_bins": "num_mel_bins", "max_source_positions": "max_source_positions",
}  # fmt: skip
ONLY = {"activation_function": "gelu", "n_fft": WINDOW_SAMPLES, "hop_length": HOP_SAMPLES}

_LEAST_FRAMES = 400  # with no silence after it, a lone word is heard badly


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.k_proj = heads, nn.Linear(width, width, bias=False)
        self.q_proj, self.v_proj, self.out_proj = (nn.Linear(width, width) for _ in range(3))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = (
            each(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for each in (self.q_proj, self.k_proj, self.v_proj)
        )
        x = F.scaled_dot_product_attention(q, k, v, mask[:, None, None, :])
        return self.out_proj(x.transpose(1, 2).flatten(2))


class _Layer(nn.Module):
    def __init__(self, layout: dict[str, Any], dropout: float) -> None:
        super().__init__()
        width, inner = layout["hidden_size"], layout["intermediate_size"]
        self.self_attn = _Attention(width, layout["num_attention_heads"])
        self.self_attn_layer_norm, self.final_layer_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.fc1, self.fc2 = nn.Linear(width, inner), nn.Linear(inner, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = x + self.dropout(self.self_attn(self.self_attn_layer_norm(x), mask))
        return x + self.dropout(self.fc2(F.gelu(self.fc1(self.final_layer_norm(x)))))


class _Top(nn.Module):
    """Ours: each feature standardised, a few frames joined into one, and Conformer blocks."""

    mean: Tensor
    scale: Tensor

    def __init__(self, inputs: int, joined: int, layers: int, width: int, dropout: float) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("scale", torch.ones(inputs))
        self.joined, self.dropout = joined, nn.Dropout(dropout)
        self.project = nn.Linear(joined * inputs, width)
        self.blocks = nn.ModuleList(ConformerBlock(width, dropout) for _ in range(layers))

    def forward(self, x: Tensor, lengths: Tensor, kept: Tensor | None) -> tuple[Tensor, Tensor]:
        x = (x - self.mean) * self.scale * real_mask(lengths, x.shape[1], x.device)[..., None]
        x = F.pad(x if kept is None else x * kept, (0, 0, 0, -x.shape[1] % self.joined))
        x = self.dropout(self.project(x.unflatten(1, (-1, self.joined)).flatten(2))).type_as(x)
        lengths = (lengths + self.joined - 1) // self.joined
        mask = real_mask(lengths, x.shape[1], x.device)
        rotary = rotary_table(torch.arange(x.shape[1], device=x.device), x.shape[2])
        for block in self.blocks:
            x = block(x, mask, rotary)
        return x[None], lengths


class WhisperEncoder(Layered):
    mask_samples, least_frames = 2 * HOP_SAMPLES, _LEAST_FRAMES

    def __init__(
        self, layout: dict[str, Any], layers: int, width: int, subsampling: int, dropout: float
    ) -> None:
        """The sizes are those of our blocks."""
        super().__init__(layout)
        inner, positions = layout["hidden_size"], layout["max_source_positions"]
        self.width, self.framing = width, Framing(subsampling * HOP_SAMPLES, HOP_SAMPLES)
        self.piece_frames = 2 * positions
        self.conv1 = nn.Conv1d(layout["num_mel_bins"], inner, 3, padding=1)
        self.conv2 = nn.Conv1d(inner, inner, 3, stride=2, padding=1)
        self.embed_positions = nn.Embedding(positions, inner).requires_grad_(False)
        depth = layout["num_hidden_layers"]
        self.layers = nn.ModuleList(_Layer(layout, dropout) for _ in range(depth))
        self.layer_norm = nn.LayerNorm(inner)
        freeze(self.layer_norm)  # our standardising follows it
        self.top = _Top(inner, subsampling // 2, layers, width, dropout)

    @property
    def blocks(self) -> nn.ModuleList:  # type: ignore[override]
        return self.top.blocks

    def heavy_modules(self) -> list[nn.Module]:
        return [*self.layers, *self.blocks]

    def pretrained_weights(self) -> list[nn.Parameter]:
        ours = set(self.top.parameters())
        return [weight for weight in self.parameters() if weight not in ours]

    def _stem_modules(self) -> list[nn.Module]:
        return [self.conv1, self.conv2]

    def _power(self, waves: Tensor, mask: Tensor) -> Tensor:
        half = WINDOW_SAMPLES // 2
        padded = F.pad(F.pad(waves * mask, (half, 0), "reflect"), (0, half))
        window = torch.hann_window(WINDOW_SAMPLES, dtype=waves.dtype, device=waves.device)
        return power(padded, window, WINDOW_SAMPLES)

    def _log_mels(self, power: Tensor, mask: Tensor) -> Tensor:
        filters = slaney_filters(power.shape[2], self.layout["num_mel_bins"], power.device)
        logs = (power @ filters.type_as(power) * mask).clamp(min=1e-10).log10()
        return (logs.maximum(logs.amax((1, 2), keepdim=True) - 8) + 4) / 4

    def _stem(self, mels: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x = F.gelu(self.conv1(mels.mT)) * real_mask(lengths, mels.shape[1], mels.device)[:, None]
        x = F.gelu(self.conv2(x)).mT
        return x + self.embed_positions.weight[: x.shape[1]], (lengths + 1) // 2

    def _through(self, layers: Iterable[nn.Module], x: Tensor, mask: Tensor) -> Tensor:
        for layer in layers:
            x = layer(x, mask)
        return x

    def _heard(self, mels: Tensor, lengths: Tensor) -> Tensor:
        frames = mels.shape[1]
        missing: Any = torch.sym_max(_LEAST_FRAMES - frames, 0)  # `max`, which can be exported
        mels = F.pad(mels, (0, 0, 0, missing))
        mask = real_mask(lengths, mels.shape[1], mels.device)[..., None]
        silence = torch.where(mask, mels, -1.5).amax((1, 2), keepdim=True) - 2  # their floor
        lengths = lengths.clamp(min=_LEAST_FRAMES)
        silence = silence * real_mask(lengths, mels.shape[1], mels.device)[..., None]
        mels = torch.where(mask, mels, silence)
        x = self.published_states(mels, lengths).narrow(1, 0, (frames + 1) // 2)
        return self.layer_norm(x)

    @torch.no_grad()
    def calibrate(self, waves: Iterable[Tensor]) -> None:
        """A few of Whisper's features are far larger than the rest, and would drown them."""
        was_training = self.training
        self.eval()
        inputs = (self.features(wave[None], torch.tensor([len(wave)])) for wave in waves)
        x = torch.cat([self._heard(*each)[0] for each in inputs])
        self.top.mean.copy_(x.mean(0))
        self.top.scale.copy_((x.var(0, correction=0) + 1e-4).rsqrt())
        self.train(was_training)

    def forward(
        self, mels: Tensor, lengths: Tensor, kept: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """States (1, B, T, D) after our blocks, and their lengths."""
        return self.top(self._heard(mels, lengths), (lengths + 1) // 2, kept)
