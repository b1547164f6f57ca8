"""Whisper's encoder (Radford et al., 2022), under a few of our own blocks.

Its decoder needs every utterance padded to 30 s, as it was trained. That would be most of a step's
work, so training only samples the padding. Without the decoder, an utterance is padded to 4 s. A
longer one is encoded in pieces of 30 s.

Try: python train.py --pretrained openai/whisper-base --train train.jsonl --out runs/mine

Shapes: B utterances, T frames, D width, H heads.
"""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from extras.pretrained.layered import freeze, power, slaney_filters
from extras.pretrained.top import Top, Topped
from model import (
    HOP_SAMPLES,
    WINDOW_SAMPLES,
    Augment,
    Framing,
    Linear,
    frame_count,
    no_augment,
    non_padding_mask,
)

# Our names for what we read of config.json.
NAMES = {
    "hidden_size": "d_model", "num_hidden_layers": "encoder_layers",
    "num_attention_heads": "encoder_attention_heads", "intermediate_size": "encoder_ffn_dim",
    "num_mel_bins": "num_mel_bins", "max_source_positions": "max_source_positions",
}  # fmt: skip
ONLY = {"activation_function": "gelu", "n_fft": WINDOW_SAMPLES, "hop_length": HOP_SAMPLES}

_LEAST_FRAMES = 400  # with no silence after it, a lone word comes out badly
_ADDED_FRAMES = 4  # by `PaddedEncoder.features`
_NEAR_FRAMES, _SAMPLED_FRAMES = 25, 32  # of the padding, in training

Pair = tuple[Tensor, Tensor]  # keys and values, each (B, H, T, D / H)


def sampled(states: Tensor, whole: int) -> tuple[Tensor, Tensor]:
    """Where in a window of `whole` frames these (B, T, D) lie, and what to add to their attention.

    The last few are spread evenly over the rest of the window. Each stands for all the silence
    around it, so it is given that many frames' share of attention.
    """
    near, device = states.shape[1] - _SAMPLED_FRAMES, states.device
    far = torch.linspace(near, whole - 1, _SAMPLED_FRAMES, device=device).round().long()
    places = torch.cat([torch.arange(near, device=device), far])
    return places, (places[None] >= near) * math.log((whole - near) / _SAMPLED_FRAMES)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, linear: type[Linear] = Linear) -> None:
        super().__init__()
        self.heads, self.k_proj = heads, linear(width, width, bias=False)
        self.q_proj, self.v_proj, self.out_proj = (linear(width, width) for _ in range(3))

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def pair(self, source: Tensor) -> Pair:
        return self._by_head(self.k_proj(source)), self._by_head(self.v_proj(source))

    def forward(
        self, x: Tensor, pair: Pair, attend: Any = F.scaled_dot_product_attention, **options: Any
    ) -> Tensor:
        x = attend(self._by_head(self.q_proj(x)), *pair, **options)
        return self.out_proj(x.transpose(1, 2).flatten(2))


class _Layer(nn.Module):
    def __init__(self, layout: dict[str, Any], dropout: float) -> None:
        super().__init__()
        width, inner = layout["hidden_size"], layout["intermediate_size"]
        self.self_attn = Attention(width, layout["num_attention_heads"])
        self.self_attn_layer_norm, self.final_layer_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.fc1, self.fc2 = Linear(width, inner), Linear(inner, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        normed = self.self_attn_layer_norm(x)
        pair = self.self_attn.pair(normed)
        x = x + self.dropout(self.self_attn(normed, pair, attn_mask=mask))
        return x + self.dropout(self.fc2(F.gelu(self.fc1(self.final_layer_norm(x)))))


class WhisperEncoder(Topped):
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
        self.subsampling_modules = [self.conv1, self.conv2]
        self.embed_positions = nn.Embedding(positions, inner).requires_grad_(False)
        depth = layout["num_hidden_layers"]
        self.layers = nn.ModuleList(_Layer(layout, dropout) for _ in range(depth))
        self.layer_norm = nn.LayerNorm(inner)
        freeze(self.layer_norm)  # our standardising follows it
        self.top = Top(inner, layers, width, dropout, joined=subsampling // 2)

    def _power(self, waves: Tensor, mask: Tensor) -> Tensor:
        half = WINDOW_SAMPLES // 2
        padded = F.pad(F.pad(waves * mask, (half, 0), "reflect"), (0, half))
        window = torch.hann_window(WINDOW_SAMPLES, dtype=waves.dtype, device=waves.device)
        return power(padded, window, WINDOW_SAMPLES)

    def _log_mels(self, power: Tensor, mask: Tensor) -> Tensor:
        filters = slaney_filters(power.shape[2], self.layout["num_mel_bins"], power.device)
        logs = (power @ filters.type_as(power) * mask).clamp(min=1e-10).log10()
        return (logs.maximum(logs.amax((1, 2), keepdim=True) - 8) + 4) / 4

    def _subsample(self, mels: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x = (
            F.gelu(self.conv1(mels.mT))
            * non_padding_mask(lengths, mels.shape[1], mels.device)[:, None]
        )
        x = F.gelu(self.conv2(x)).mT
        return x + self.embed_positions.weight[: x.shape[1]], (lengths + 1) // 2

    def _through(self, layers: Iterable[nn.Module], x: Tensor, mask: Tensor) -> Tensor:
        for layer in layers:
            x = layer(x, mask[:, None, None, :])
        return x

    def published(self, mels: Tensor, lengths: Tensor, kept: Tensor | None = None) -> Tensor:
        frames = mels.shape[1]
        missing: Any = torch.sym_max(_LEAST_FRAMES - frames, 0)  # `max`, which can be exported
        mels = F.pad(mels, (0, 0, 0, missing))
        mask = non_padding_mask(lengths, mels.shape[1], mels.device)[..., None]
        silence = torch.where(mask, mels, -1.5).amax((1, 2), keepdim=True) - 2  # their floor
        if self.layout.get("true_silence"):  # a model of 0.2 has learnt it lower, after quiet audio
            silence = silence.clamp(min=-1.5)
        lengths = lengths.clamp(min=_LEAST_FRAMES)
        silence = silence * non_padding_mask(lengths, mels.shape[1], mels.device)[..., None]
        mels = torch.where(mask, mels, silence)
        x = self.published_states(mels, lengths).narrow(1, 0, (frames + 1) // 2)
        return self.layer_norm(x)

    def topped(self, x: Tensor, mels: Tensor, lengths: Tensor, kept: Tensor | None = None) -> Pair:
        x = F.pad(x, (0, 0, 0, (mels.shape[1] + 1) // 2 - x.shape[1]))  # which may shorten it
        return self.top(x, (lengths + 1) // 2, kept)


class PaddedEncoder(WhisperEncoder):
    """As the decoder needs it: with the very features of audio that has silence up to 30 s."""

    def __init__(self, *size: Any) -> None:
        super().__init__(*size)
        self.least_frames = self.piece_frames

    def features(
        self, waves: Tensor, sample_lengths: Tensor, augment: Augment = no_augment
    ) -> tuple[Tensor, ...]:
        """Here the padding is not 0, but silence. The last frame is always padding."""
        waves, sample_lengths = augment("signal", waves, sample_lengths)
        waves = F.pad(waves, (0, 2 * HOP_SAMPLES))
        spectra = self._power(waves, non_padding_mask(sample_lengths, waves.shape[1], waves.device))
        spectra, lengths = augment("spectrogram", spectra, frame_count(sample_lengths))
        spectra = F.pad(spectra, (0, 0, 0, 1))
        # One more frame has the end of the utterance in its window, but effects know nothing of
        # that.
        sounding = non_padding_mask(lengths + (not self.training), spectra.shape[1], waves.device)
        mels, lengths = self._log_mels(spectra, sounding[..., None]), (lengths - 1).clamp(min=1)
        mask = non_padding_mask(lengths, mels.shape[1], waves.device)[..., None]
        augmented, _ = augment("features", mels * mask, lengths)
        return self._with_masks(augmented.where(mask, mels), lengths, augment)

    def _subsample(self, mels: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x, lengths = super()._subsample(mels, lengths)
        if self.training:
            table = self.embed_positions.weight
            x = x - table[: x.shape[1]] + table[sampled(x, len(table))[0]]
        return x, lengths

    def _through(self, layers: Iterable[nn.Module], x: Tensor, mask: Tensor) -> Tensor:
        """To it, all frames are real."""
        shares = sampled(x, self.piece_frames // 2)[1] if self.training else None
        for layer in layers:
            x = layer(x, shares)
        return x

    def train_top(self, layers: int, states_folder: Path | None = None) -> None:
        super().train_top(layers)  # what is sampled depends on the batch, so it is not remembered

    def published(self, mels: Tensor, lengths: Tensor, kept: Tensor | None = None) -> Tensor:
        size = self.piece_frames
        frames: Any  # a symbol, while it is exported
        if self.training:
            frames = min(2 * (mels.shape[1] // 2 + _NEAR_FRAMES + _SAMPLED_FRAMES), size)
        else:
            pieces = (mels.shape[1] - _ADDED_FRAMES + size - 1) // size
            frames = torch.sym_max(pieces, 1) * size
        places = torch.arange(frames, device=mels.device).clamp(max=mels.shape[1] - 1)
        return self.layer_norm(self.published_states(mels[:, places], lengths * 0 + frames))
