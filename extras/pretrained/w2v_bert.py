"""w2v-BERT 2.0 (Chung et al., 2021; Barrault et al., 2023), with transformers' names for weights.

It learnt from 4.5 million hours of untranscribed speech in 143 languages, so it suits a language
that no published model writes. Its last layers are specialised in that task, so a new head reads
an earlier one, under a few of our own blocks.

Try: python train.py --pretrained facebook/w2v-bert-2.0 --train train.jsonl --out runs/mine

Shapes: B utterances, T frames, D width, H heads.
"""

import math
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchaudio.compliance.kaldi import get_mel_banks

from extras.pretrained.layered import Layered
from extras.pretrained.top import Top, Topped
from model import (
    FFT_SAMPLES,
    HOP_SAMPLES,
    MELS,
    SAMPLE_RATE,
    WINDOW_SAMPLES,
    Framing,
    non_padding_mask,
)

# What we read of config.json, with the values that transformers assumes.
_LAYOUT = {
    "hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16,
    "intermediate_size": 4096, "conv_depthwise_kernel_size": 31,
    "left_max_position_embeddings": 64, "right_max_position_embeddings": 8,
    "add_adapter": False, "num_adapter_layers": 1,
}  # fmt: skip
ONLY = {
    "hidden_act": "swish", "position_embeddings_type": "relative_key", "layer_norm_eps": 1e-5,
    "feature_projection_input_dim": 2 * MELS, "num_mel_bins": MELS, "stride": 2,
    "use_intermediate_ffn_before_adapter": False, "adapter_act": "relu", "adapter_kernel_size": 3,
    "adapter_stride": 2,
}  # fmt: skip
# From the start of our name for a weight, to the start of transformers'.
NAMES = {
    "layer_norm.": "feature_projection.layer_norm.",
    "projection.": "feature_projection.projection.",
    "layers.": "encoder.layers.", "adapter.": "adapter.layers.",
}  # fmt: skip

_USED_SHARE = 15 / 24  # of the layers, under a new head: the best on held-out Malayalam
_PAIR_SAMPLES = WINDOW_SAMPLES + HOP_SAMPLES  # that the first pair of mel frames needs


def read_layout(config: dict[str, Any]) -> dict[str, Any]:
    """A model that has been fine-tuned for CTC is used whole."""
    layout = {name: config.get(name, usual) for name, usual in _LAYOUT.items()}
    if any("CTC" in name for name in config.get("architectures") or ()):
        return layout
    depth = math.ceil(_USED_SHARE * layout["num_hidden_layers"])
    return layout | {"num_hidden_layers": depth, "add_adapter": False, "is_topped": True}


@cache
def _kaldi_filters(device: torch.device) -> Tensor:
    filters, _ = get_mel_banks(MELS, FFT_SAMPLES, SAMPLE_RATE, 20, 0, 100, -500, 1)
    return F.pad(filters, (0, 1)).T.to(device)


class _FeedForward(nn.Module):
    def __init__(self, layout: dict[str, Any], activation: nn.Module) -> None:
        super().__init__()
        width, inner = layout["hidden_size"], layout["intermediate_size"]
        self.intermediate_dense, self.activation = nn.Linear(width, inner), activation
        self.output_dense = nn.Linear(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.output_dense(self.activation(self.intermediate_dense(x)))


class _Attention(nn.Module):
    def __init__(self, layout: dict[str, Any]) -> None:
        super().__init__()
        width, self.heads = layout["hidden_size"], layout["num_attention_heads"]
        self.linear_q, self.linear_k, self.linear_v, self.linear_out = (
            nn.Linear(width, width) for _ in range(4)
        )

    def _added_scores(self, q: Tensor, mask: Tensor) -> Tensor:
        return mask[:, None, None, :]

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = (
            project(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for project in (self.linear_q, self.linear_k, self.linear_v)
        )
        x = F.scaled_dot_product_attention(q, k, v, self._added_scores(q, mask))
        return self.linear_out(x.transpose(1, 2).flatten(2))


class _RelativeAttention(_Attention):
    """A query is also compared with a learnt key for each distance (Shaw et al., 2018)."""

    def __init__(self, layout: dict[str, Any]) -> None:
        super().__init__(layout)
        self.left, self.right = (layout[f"{x}_max_position_embeddings"] for x in ("left", "right"))
        channels = layout["hidden_size"] // self.heads
        self.distance_embedding = nn.Embedding(self.left + self.right + 1, channels)

    def _added_scores(self, q: Tensor, mask: Tensor) -> Tensor:
        places = torch.arange(q.shape[2], device=q.device)
        distances = (places - places[:, None]).clamp(-self.left, self.right) + self.left  # (T, T)
        by_distance = q @ self.distance_embedding.weight.T * q.shape[3] ** -0.5
        scores = by_distance.gather(3, distances.expand(*q.shape[:2], -1, -1))  # (B, H, T, T)
        return scores.masked_fill(~mask[:, None, None, :], -torch.inf)


class _Convolution(nn.Module):
    """It sees only earlier frames, and so never the padding."""

    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.layer_norm, self.depthwise_layer_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.pointwise_conv1 = nn.Conv1d(width, 2 * width, 1, bias=False)
        self.depthwise_conv = nn.Conv1d(width, width, kernel, groups=width, bias=False)
        self.pointwise_conv2 = nn.Conv1d(width, width, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = F.glu(F.linear(self.layer_norm(x), self.pointwise_conv1.weight[..., 0]))
        x = self.depthwise_conv(F.pad(x.mT, (self.depthwise_conv.kernel_size[0] - 1, 0))).mT
        return F.linear(F.silu(self.depthwise_layer_norm(x)), self.pointwise_conv2.weight[..., 0])


class _Layer(nn.Module):
    def __init__(self, layout: dict[str, Any], dropout: float) -> None:
        super().__init__()
        width = layout["hidden_size"]
        self.ffn1, self.ffn2 = _FeedForward(layout, nn.SiLU()), _FeedForward(layout, nn.SiLU())
        self.self_attn = _RelativeAttention(layout)
        self.conv_module = _Convolution(width, layout["conv_depthwise_kernel_size"])
        self.ffn1_layer_norm, self.ffn2_layer_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.self_attn_layer_norm, self.final_layer_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = x + 0.5 * self.ffn1(self.ffn1_layer_norm(x))
        x = x + self.self_attn(self.self_attn_layer_norm(x), mask)
        x = x + self.dropout(self.conv_module(x))
        x = x + 0.5 * self.ffn2(self.ffn2_layer_norm(x))
        return self.final_layer_norm(x)


class _AdapterLayer(nn.Module):
    """A Transformer layer that halves the frames. Most CTC models of this family end with one."""

    def __init__(self, layout: dict[str, Any]) -> None:
        super().__init__()
        width = layout["hidden_size"]
        self.residual_conv, self.self_attn_conv = (
            nn.Conv1d(width, 2 * width, 3, stride=2, padding=1) for _ in range(2)
        )
        self.residual_layer_norm, self.self_attn_layer_norm, self.ffn_layer_norm = (
            nn.LayerNorm(width) for _ in range(3)
        )
        self.self_attn = _Attention(layout)
        self.ffn = _FeedForward(layout, nn.ReLU())

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        is_real = non_padding_mask(lengths, x.shape[1], x.device)[..., None]

        def halve(norm: nn.Module, conv: nn.Module) -> Tensor:
            return F.glu(conv((norm(x) * is_real).mT).mT)

        halved, lengths = halve(self.self_attn_layer_norm, self.self_attn_conv), (lengths + 1) // 2
        mask = non_padding_mask(lengths, halved.shape[1], x.device)
        x = halve(self.residual_layer_norm, self.residual_conv) + self.self_attn(halved, mask)
        return x + self.ffn(self.ffn_layer_norm(x)), lengths


class BertEncoder(Layered):
    """As a CTC model of transformers has it: every layer, and any adapter."""

    piece_frames, mask_samples = 6000, 2 * HOP_SAMPLES

    def __init__(self, layout: dict[str, Any], dropout: float = 0.0) -> None:
        super().__init__(layout)
        self.width = layout["hidden_size"]
        self.layer_norm, self.projection = nn.LayerNorm(2 * MELS), nn.Linear(2 * MELS, self.width)
        self.subsampling_modules = [self.layer_norm, self.projection]
        depth = layout["num_hidden_layers"]
        self.layers = nn.ModuleList(_Layer(layout, dropout) for _ in range(depth))
        adapters = layout["num_adapter_layers"] if layout["add_adapter"] else 0
        self.adapter = nn.ModuleList(_AdapterLayer(layout) for _ in range(adapters))
        self.framing = Framing(self.mask_samples * 2**adapters, _PAIR_SAMPLES)

    @property
    def blocks(self) -> nn.ModuleList:  # type: ignore[override]
        return self.layers

    def pretrained_weights(self) -> list[nn.Parameter]:
        return list(self.parameters())

    def _unused_frames(self, sample_lengths: Tensor) -> Tensor | int:
        """Kaldi has a frame only where its whole window fits."""
        return sample_lengths // HOP_SAMPLES - (sample_lengths - WINDOW_SAMPLES) // HOP_SAMPLES

    def _power(self, waves: Tensor, mask: Tensor) -> Tensor:
        """As Kaldi makes it, from 16-bit samples: each frame is centred and emphasised alone."""
        padded = F.pad(waves * mask * 2**15, (0, WINDOW_SAMPLES))
        frames = padded.unfold(1, WINDOW_SAMPLES, HOP_SAMPLES)
        frames = frames - frames.mean(2, keepdim=True)
        frames = frames - 0.97 * torch.cat([frames[..., :1], frames[..., :-1]], 2)
        window = torch.hann_window(WINDOW_SAMPLES, False, dtype=waves.dtype, device=waves.device)
        spectra = torch.fft.rfft(frames * window**0.85, FFT_SAMPLES)
        return spectra.real.square() + spectra.imag.square()

    def _log_mels(self, power: Tensor, mask: Tensor) -> Tensor:
        logs = (power @ _kaldi_filters(power.device).type_as(power)).clamp(min=2**-23).log()
        count = mask.sum(1, keepdim=True)
        centred = (logs - (logs * mask).sum(1, keepdim=True) / count) * mask
        variance = centred.square().sum(1, keepdim=True) / (count - 1).clamp(min=1)
        return centred * (variance + 1e-7).rsqrt()

    def _subsample(self, mels: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Frames are stacked in pairs, and an odd one is dropped."""
        pairs = F.pad(mels, (0, 0, 0, mels.shape[1] % 2)).unflatten(1, (-1, 2)).flatten(2)
        return self.projection(self.layer_norm(pairs)).type_as(mels), _pair_count(lengths)

    def _through(self, layers: Iterable[nn.Module], x: Tensor, mask: Tensor) -> Tensor:
        for layer in layers:
            x = layer(x, mask)
        return x

    def forward(
        self, mels: Tensor, lengths: Tensor, kept: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """States (1, B, T, D), and their lengths."""
        x, lengths = self.published_states(mels, lengths, kept), _pair_count(lengths)
        for layer in self.adapter:
            x, lengths = layer(x, lengths)
        return x[None], lengths


def _pair_count(lengths: Tensor) -> Tensor:
    return (lengths // 2).clamp(min=1)


class ToppedBertEncoder(Topped, BertEncoder):
    """Its lower layers, under our blocks."""

    def __init__(
        self, layout: dict[str, Any], layers: int, width: int, subsampling: int, dropout: float
    ) -> None:
        super().__init__(layout, dropout)  # type: ignore[call-arg]
        self.width, self.framing = width, Framing(subsampling * HOP_SAMPLES, _PAIR_SAMPLES)
        self.top = Top(layout["hidden_size"], layers, width, dropout, joined=subsampling // 2)

    def topped(
        self, x: Tensor, mels: Tensor, lengths: Tensor, kept: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self.top(x, _pair_count(lengths), kept)
