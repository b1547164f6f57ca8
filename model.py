"""The recogniser: log-mels, convolutional subsampling, an encoder and a CTC head.

Padding never changes a result: each normalisation, convolution and attention respects the
lengths, and nothing mixes rows (there is no BatchNorm). Lengths stay on the CPU, where reading
them does not wait for the GPU.

Shapes: B rows, S samples, T frames, F frequency bins, D width, H heads, U tokens, V vocabulary.
"""

from functools import cache

import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor, nn

from audio import HOP_SAMPLES, SAMPLE_RATE, frame_count, subsampled
from text import BLANK

FFT_SAMPLES = 512
WINDOW_SAMPLES = 400
MELS = 80
_STEM_CHANNELS = 32
_KERNEL_FRAMES = 15
_INTERMEDIATE_WEIGHT = 0.3


def _real(lengths: Tensor, size: int, device: torch.device) -> Tensor:
    """(B, size): true within each row's length, false in its padding."""
    return torch.arange(size, device=device) < lengths.to(device, non_blocking=True)[:, None]


def spectrogram(waves: Tensor, sample_lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Waveforms (B, S) to power spectra (B, T, F), 100 a second, and their lengths."""
    waves = torch.where(_real(sample_lengths, waves.shape[1], waves.device), waves, 0)
    frames = F.pad(waves, (WINDOW_SAMPLES // 2,) * 2).unfold(1, WINDOW_SAMPLES, HOP_SAMPLES)
    window = torch.hann_window(WINDOW_SAMPLES, device=waves.device)
    spectra = torch.fft.rfft(frames * window, FFT_SAMPLES)
    return spectra.real.square() + spectra.imag.square(), frame_count(sample_lengths)


@cache
def _mel_filters(device: torch.device) -> Tensor:
    bins, top_hz = FFT_SAMPLES // 2 + 1, SAMPLE_RATE / 2
    return torchaudio.functional.melscale_fbanks(bins, 20, top_hz, MELS, SAMPLE_RATE).to(device)


def log_mels(power: Tensor, frame_lengths: Tensor) -> Tensor:
    """Power spectra to log-mels (B, T, 80), normalised over each utterance. Call in float32."""
    real = _real(frame_lengths, power.shape[1], power.device)[..., None]  # (B, T, 1)
    mels = (power @ _mel_filters(power.device)) * real
    # A floor 80 dB under the utterance's own peak makes the recording's level irrelevant.
    mels = (mels + 1e-8 * mels.amax((1, 2), keepdim=True) + 1e-20).log()
    frames = real.sum(1, keepdim=True)
    mels = (mels - (mels * real).sum(1, keepdim=True) / frames) * real
    # One deviation for all bands: one for each would blow up the empty bands of telephone audio.
    variance = mels.square().sum((1, 2), keepdim=True) / (frames * MELS)
    return mels * (variance + 1e-2).rsqrt()


class _Stem(nn.Module):
    """Strided convolutions over time and frequency, which leave one frame in `subsampling`."""

    def __init__(self, width: int, subsampling: int) -> None:
        super().__init__()
        self.subsampling = subsampling
        time_strides = {2: [2, 1], 4: [2, 2], 8: [2, 2, 2]}[subsampling]
        self.convs = nn.ModuleList(
            nn.Conv2d(_STEM_CHANNELS if i else 1, _STEM_CHANNELS, 3, (stride, 2), padding=(2, 1))
            for i, stride in enumerate(time_strides)
        )
        self.project = nn.Linear(_STEM_CHANNELS * MELS // 2 ** len(time_strides), width)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x = features[..., None].permute(0, 3, 1, 2)  # (B, 1, T, F), with channels last in memory
        for conv in self.convs:
            # Padded by two, each kernel ends on its own frame and never reaches a row's padding.
            x = F.relu(conv(x), inplace=True)
        x = x[:, :, : subsampled(features.shape[1], self.subsampling)]
        x = self.project(x.permute(0, 2, 3, 1).flatten(2))  # (B, T, D)
        return x, subsampled(lengths, self.subsampling)


def _feed_forward(width: int) -> nn.Module:
    return nn.Sequential(
        nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width)
    )


def _head_count(width: int) -> int:
    return width // 64 if width >= 256 and width % 64 == 0 else 4


def _rotary_table(frames: int, width: int, device: torch.device) -> Tensor:
    """(2, T, 1, D / H): the cosines and signed sines that turn queries and keys at each frame."""
    half = width // _head_count(width) // 2
    rates = 10_000 ** (-torch.arange(half, device=device) / half)
    angles = torch.arange(frames, device=device)[:, None, None] * rates
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)])


class _Attention(nn.Module):
    """Self-attention with rotary positions (Su and others, 2021)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = _head_count(width)
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, real: Tensor, rotary: Tensor) -> Tensor:
        qkv = self.qkv(self.norm(x)).unflatten(-1, (3 * self.heads, -1))  # (B, T, 3H, D / H)
        qk, v = qkv.split([2 * self.heads, self.heads], dim=2)
        # Turning both by their frame's angle leaves only the distance in their product.
        cos, sin = rotary
        qk = (qk * cos + qk.roll(qk.shape[-1] // 2, -1) * sin).to(v.dtype)
        q, k = qk.transpose(1, 2).chunk(2, dim=1)  # (B, H, T, D / H)
        x = F.scaled_dot_product_attention(q, k, v.transpose(1, 2), real[:, None, None, :])
        return self.out(x.transpose(1, 2).flatten(2))


class _Convolution(nn.Module):
    """A gated depthwise convolution over time, which sees what is near."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GLU())
        self.depthwise = nn.Conv2d(
            width, width, (_KERNEL_FRAMES, 1), padding=(_KERNEL_FRAMES // 2, 0), groups=width
        )
        self.out = nn.Sequential(nn.LayerNorm(width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        x = self.gate(x) * real[..., None]
        # (B, T, D) is a channels-last image one pixel wide, so these views copy nothing.
        x = self.depthwise(x[:, :, None].permute(0, 3, 1, 2))
        return self.out(x.permute(0, 2, 3, 1).squeeze(2))


class TransformerBlock(nn.Module):
    """Attention, then a feed-forward layer, each normalised first and added to its input."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.attention = _Attention(width)
        self.feed_forward = _feed_forward(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, real: Tensor, rotary: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(x, real, rotary))
        return x + self.dropout(self.feed_forward(x))


class ConformerBlock(TransformerBlock):
    """The same with a convolution, between two half feed-forwards (Gulati and others, 2020)."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__(width, dropout)
        self.first_feed_forward = _feed_forward(width)
        self.convolution = _Convolution(width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, real: Tensor, rotary: Tensor) -> Tensor:
        x = x.add(self.dropout(self.first_feed_forward(x)), alpha=0.5)
        x = x + self.dropout(self.attention(x, real, rotary))
        x = x + self.dropout(self.convolution(x, real))
        x = x.add(self.dropout(self.feed_forward(x)), alpha=0.5)
        return self.norm(x)


# A new block is a class with this constructor and this forward, and an entry here. `real` is
# (B, T) and false in the padding. `--encoder` and the model's tests then pick it up.
BLOCKS: dict[str, type[nn.Module]] = {"conformer": ConformerBlock, "transformer": TransformerBlock}


class Model(nn.Module):
    def __init__(
        self, vocab_size: int, encoder: str, layers: int, width: int, subsampling: int,
        dropout: float = 0.0,
    ) -> None:  # fmt: skip
        super().__init__()
        self.subsampling = subsampling
        self.stem = _Stem(width, subsampling)
        self.blocks = nn.ModuleList(BLOCKS[encoder](width, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab_size)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, features: Tensor, frame_lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Log-probabilities (B, T, V) after the last block and the middle one, and lengths."""
        x, lengths = self.stem(features, frame_lengths)
        x = middle = x.float()  # the sum that runs through the blocks keeps full precision
        real = _real(lengths, x.shape[1], x.device)
        rotary = _rotary_table(x.shape[1], x.shape[2], x.device)
        for depth, block in enumerate(self.blocks, 1):
            x = block(x, real, rotary)
            if depth == (len(self.blocks) + 1) // 2:
                middle = x
        final, middle = self.head(self.norm(torch.stack([x, middle]))).float().log_softmax(-1)
        return final, middle, lengths


def ctc_losses(log_probs: Tensor, lengths: Tensor, tokens: Tensor, token_lengths: Tensor) -> Tensor:
    """(B,): each row's negative log-likelihood. The loader has set aside rows that cannot fit."""
    return F.ctc_loss(log_probs.transpose(0, 1), tokens, lengths, token_lengths, BLANK, "none")


def training_loss(
    outputs: tuple[Tensor, Tensor, Tensor], tokens: Tensor, token_lengths: Tensor, weights: Tensor
) -> Tensor:
    """The sum over rows of CTC and intermediate CTC (Lee and Watanabe, 2021)."""
    final, middle, lengths = outputs
    # One call for both, as each call waits for the GPU.
    losses = ctc_losses(
        torch.cat([final, middle]), lengths.repeat(2), tokens.repeat(2, 1), token_lengths.repeat(2)
    )
    final_losses, middle_losses = losses.chunk(2)
    return (torch.lerp(final_losses, middle_losses, _INTERMEDIATE_WEIGHT) * weights).sum()
