"""Parakeet: NeMo's FastConformer (Rekesh et al., 2023), with transformers' names for weights.

Try: python transcribe.py nvidia/parakeet-ctc-0.6b talk.wav

Shapes: B utterances, T frames, D width, H heads.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from extras.pretrained.layered import Layered, power, slaney_filters
from extras.pretrained.top import Top, Topped
from model import FFT_SAMPLES, HOP_SAMPLES, WINDOW_SAMPLES, Framing, non_padding_mask

# What we read of the encoder's config, with the values that transformers assumes.
LAYOUT = {
    "hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 8,
    "intermediate_size": 4096, "conv_kernel_size": 9, "num_mel_bins": 80, "scale_input": True,
    "subsampling_conv_channels": 256, "attention_bias": True, "convolution_bias": True,
}  # fmt: skip
ONLY = {
    "hidden_act": "silu", "subsampling_factor": 8, "subsampling_conv_kernel_size": 3,
    "subsampling_conv_stride": 2, "preemphasis": 0.97, "n_fft": FFT_SAMPLES,
    "win_length": WINDOW_SAMPLES, "hop_length": HOP_SAMPLES,
}  # fmt: skip


class _Subsampling(nn.Module):
    def __init__(self, mels: int, channels: int, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList([nn.Conv2d(1, channels, 3, 2, 1), nn.ReLU(inplace=True)])
        for _ in range(2):
            depthwise = nn.Conv2d(channels, channels, 3, 2, 1, groups=channels)
            self.layers.extend([depthwise, nn.Conv2d(channels, channels, 1), nn.ReLU(inplace=True)])
        self.linear = nn.Linear(channels * (mels // 8), width)

    def forward(self, mels: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x = mels[..., None].permute(0, 3, 1, 2)  # (B, 1, T, mels), with channels last in memory
        for layer in self.layers:
            if getattr(layer, "stride", None) == (2, 2):  # it would see the padding
                x = x * non_padding_mask(lengths, x.shape[2], x.device)[:, None, :, None]
                lengths = (lengths + 1) // 2
            x = layer(x)
        return self.linear(x.transpose(1, 2).flatten(2)), lengths


class _FeedForward(nn.Module):
    def __init__(self, width: int, inner: int, bias: bool) -> None:
        super().__init__()
        self.linear1, self.linear2 = nn.Linear(width, inner, bias), nn.Linear(inner, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear2(F.silu(self.linear1(x)))


class _Attention(nn.Module):
    """A pair's score has a second term, for how far apart they are (Dai et al., 2019)."""

    def __init__(self, width: int, heads: int, bias: bool) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(width, width, bias) for _ in range(4)
        )
        self.relative_k_proj = nn.Linear(width, width, bias=False)
        self.bias_u = nn.Parameter(torch.zeros(heads, width // heads))
        self.bias_v = nn.Parameter(torch.zeros(heads, width // heads))

    def forward(self, x: Tensor, mask: Tensor, distances: Tensor) -> Tensor:
        frames, shape = x.shape[1], self.bias_u.shape
        q, k, v = (each(x).unflatten(-1, shape) for each in (self.q_proj, self.k_proj, self.v_proj))
        by_distance = self.relative_k_proj(distances).unflatten(-1, shape)  # (2T - 1, H, D / H)
        scores = torch.einsum("bthd,rhd->bhtr", (q + self.bias_v) * shape[1] ** -0.5, by_distance)
        # Row t wants the T columns from T - 1 - t on. Utterances one shorter shift each by one.
        scores = F.pad(scores, (1, 0)).flatten(2)[..., frames:]
        scores = scores.unflatten(2, (frames, 2 * frames - 1)).narrow(3, 0, frames)
        scores = scores.masked_fill(~mask[:, None, None, :], -torch.inf)
        q, k, v = (each.transpose(1, 2) for each in ((q + self.bias_u).type_as(k), k, v))
        x = F.scaled_dot_product_attention(q, k, v, scores.type_as(k))
        return self.o_proj(x.transpose(1, 2).flatten(2))


class _Convolution(nn.Module):
    def __init__(self, width: int, kernel: int, bias: bool) -> None:
        super().__init__()
        self.pointwise_conv1 = nn.Conv1d(width, 2 * width, 1, bias=bias)
        self.depthwise_conv = nn.Conv1d(width, width, kernel, 1, kernel // 2, 1, width, bias)
        self.norm = nn.BatchNorm1d(width)
        self.pointwise_conv2 = nn.Conv1d(width, width, 1, bias=bias)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        first, norm, last = self.pointwise_conv1, self.norm, self.pointwise_conv2
        x = F.glu(F.linear(x, first.weight[..., 0], first.bias)) * mask[..., None]
        x = self.depthwise_conv(x.mT)
        # With its published statistics, also in training: a batch's own would mix the utterances.
        x = F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias)
        return F.linear(F.silu(x).mT, last.weight[..., 0], last.bias)


class _Block(nn.Module):
    def __init__(self, layout: dict[str, Any], dropout: float) -> None:
        super().__init__()
        width, bias = layout["hidden_size"], layout["attention_bias"]
        self.feed_forward1 = _FeedForward(width, layout["intermediate_size"], bias)
        self.self_attn = _Attention(width, layout["num_attention_heads"], bias)
        self.conv = _Convolution(width, layout["conv_kernel_size"], layout["convolution_bias"])
        self.feed_forward2 = _FeedForward(width, layout["intermediate_size"], bias)
        self.norm_feed_forward1, self.norm_feed_forward2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.norm_self_att, self.norm_conv = nn.LayerNorm(width), nn.LayerNorm(width)
        self.norm_out, self.dropout = nn.LayerNorm(width), nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor, distances: Tensor) -> Tensor:
        x = x + 0.5 * self.dropout(self.feed_forward1(self.norm_feed_forward1(x)))
        x = x + self.dropout(self.self_attn(self.norm_self_att(x), mask, distances))
        x = x + self.dropout(self.conv(self.norm_conv(x), mask))
        x = x + 0.5 * self.dropout(self.feed_forward2(self.norm_feed_forward2(x)))
        return self.norm_out(x)


class ParakeetEncoder(Layered):
    framing = Framing(8 * HOP_SAMPLES, HOP_SAMPLES)
    piece_frames, mask_samples = 12_000, 8 * HOP_SAMPLES

    def __init__(self, layout: dict[str, Any], dropout: float = 0.0) -> None:
        super().__init__(layout)
        self.width, channels = layout["hidden_size"], layout["subsampling_conv_channels"]
        self.subsampling = _Subsampling(layout["num_mel_bins"], channels, self.width)
        self.subsampling_modules = [self.subsampling]
        depth = layout["num_hidden_layers"]
        self.layers = nn.ModuleList(_Block(layout, dropout) for _ in range(depth))

    @property
    def blocks(self) -> nn.ModuleList:  # type: ignore[override]
        return self.layers

    def pretrained_weights(self) -> list[nn.Parameter]:
        return list(self.parameters())

    def _power(self, waves: Tensor, mask: Tensor) -> Tensor:
        emphasised = (waves - 0.97 * F.pad(waves, (1, -1))) * mask
        window = torch.hann_window(WINDOW_SAMPLES, False, dtype=waves.dtype, device=waves.device)
        return power(F.pad(emphasised, (WINDOW_SAMPLES // 2,) * 2), window, FFT_SAMPLES)

    def _log_mels(self, power: Tensor, mask: Tensor) -> Tensor:
        filters = slaney_filters(power.shape[2], self.layout["num_mel_bins"], power.device)
        logs, count = (power @ filters.type_as(power) + 2**-24).log(), mask.sum(1, keepdim=True)
        centred = (logs - (logs * mask).sum(1, keepdim=True) / count) * mask
        deviation = (centred.square().sum(1, keepdim=True) / (count - 1).clamp(min=1)).sqrt()
        return centred / (deviation + 1e-5)

    def _subsample(self, mels: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x, lengths = self.subsampling(mels, lengths)
        return x.type_as(mels) * (x.shape[2] ** 0.5 if self.layout["scale_input"] else 1), lengths

    def _through(self, layers: Iterable[nn.Module], x: Tensor, mask: Tensor) -> Tensor:
        rates = 1e4 ** (-torch.arange(0, x.shape[2], 2, device=x.device) / x.shape[2])
        angles = torch.arange(x.shape[1] - 1, -x.shape[1], -1, device=x.device)[:, None] * rates
        distances = torch.stack([angles.sin(), angles.cos()], -1).flatten(1).type_as(x)
        for layer in layers:
            x = layer(x, mask, distances)
        return x

    def forward(
        self, mels: Tensor, lengths: Tensor, kept: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """States (1, B, T, D), and their lengths."""
        return self.published_states(mels, lengths, kept)[None], (lengths + 7) // 8


class TdtEncoder(Topped, ParakeetEncoder):
    """The same under our blocks, which split its frames: people say over 12 letters a second."""

    def __init__(
        self, layout: dict[str, Any], layers: int, width: int, subsampling: int, dropout: float
    ) -> None:
        super().__init__(layout, dropout)  # type: ignore[call-arg]
        self.width, self.framing = width, Framing(subsampling * HOP_SAMPLES, HOP_SAMPLES)
        self.top = Top(layout["hidden_size"], layers, width, dropout, split=8 // subsampling)

    def topped(
        self, x: Tensor, mels: Tensor, lengths: Tensor, kept: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self.top(x, (lengths + 7) // 8, kept)
