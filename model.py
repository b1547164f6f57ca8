"""The recogniser: log-mels, convolutional subsampling, an encoder and a CTC head.

Padding never changes a result: each normalisation, convolution and attention respects the
lengths, and nothing mixes rows (there is no BatchNorm). Lengths stay on the CPU, where reading
them does not wait for the GPU.

Shapes: B rows, S samples, T frames, F frequency bins, D width, H heads, U tokens, V vocabulary.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor, nn

from audio import HOP_SAMPLES, SAMPLE_RATE, Framing, frame_count
from text import BLANK

FFT_SAMPLES = 512
WINDOW_SAMPLES = 400
MELS = 80
_STEM_CHANNELS = 32
_KERNEL_FRAMES = 15
_INTERMEDIATE_WEIGHT = 0.3
DECODER_WEIGHT = 0.5  # of the attention decoder or the transducer, against CTC


def real_mask(lengths: Tensor, size: int, device: torch.device) -> Tensor:
    """(B, size): true within each row's length, false in its padding."""
    return torch.arange(size, device=device) < lengths.to(device, non_blocking=True)[:, None]


def spectrogram(waves: Tensor, sample_lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Waveforms (B, S) to power spectra (B, T, F), 100 a second, and their lengths."""
    waves = torch.where(real_mask(sample_lengths, waves.shape[1], waves.device), waves, 0)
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
    real = real_mask(frame_lengths, power.shape[1], power.device)[..., None]  # (B, T, 1)
    mels = (power @ _mel_filters(power.device)) * real
    peak = mels.amax((1, 2), keepdim=True)
    # Digital silence, as editors and noise gates leave it, would shift the statistics of speech.
    counted = real & (mels.amax(2, keepdim=True) >= 1e-7 * peak)
    # A floor 80 dB under the utterance's own peak makes the recording's level irrelevant.
    mels = (mels + 1e-8 * peak + 1e-20).log()
    frames = counted.sum(1, keepdim=True)
    mels = (mels - (mels * counted).sum(1, keepdim=True) / frames) * real
    # One deviation for all bands: one for each would blow up the empty bands of telephone audio.
    variance = (mels * counted).square().sum((1, 2), keepdim=True) / (frames * MELS)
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
        x = x[:, :, : -(-features.shape[1] // self.subsampling)]
        x = self.project(x.permute(0, 2, 3, 1).flatten(2))  # (B, T, D)
        return x, -(-lengths // self.subsampling)


def feed_forward(width: int) -> nn.Module:
    return nn.Sequential(
        nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width)
    )


def head_count(width: int) -> int:
    return width // 64 if width >= 256 and width % 64 == 0 else 4


def rotary_table(positions: Tensor, width: int) -> Tensor:
    """(T,) to (2, T, 1, D / H): the cosines and signed sines of each position's angles."""
    half = width // head_count(width) // 2
    rates = 1e4 ** (-torch.arange(half, device=positions.device) / half)
    angles = positions[..., None, None] * rates
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)])


def rotated(x: Tensor, rotary: Tensor) -> Tensor:
    """Turning a query and a key by their angles leaves only their distance in their product."""
    cos, sin = rotary
    return (x * cos + x.roll(x.shape[-1] // 2, -1) * sin).to(x.dtype)


class _Attention(nn.Module):
    """Self-attention with rotary positions (Su and others, 2021)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = head_count(width)
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, real: Tensor, rotary: Tensor) -> Tensor:
        qkv = self.qkv(self.norm(x)).unflatten(-1, (3 * self.heads, -1))  # (B, T, 3H, D / H)
        qk, v = qkv.split([2 * self.heads, self.heads], dim=2)
        q, k = rotated(qk, rotary).transpose(1, 2).chunk(2, dim=1)  # (B, H, T, D / H)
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
        self.feed_forward = feed_forward(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, real: Tensor, rotary: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(x, real, rotary))
        return x + self.dropout(self.feed_forward(x))


class ConformerBlock(TransformerBlock):
    """The same with a convolution, between two half feed-forwards (Gulati and others, 2020)."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__(width, dropout)
        self.first_feed_forward = feed_forward(width)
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


class Encoder(nn.Module):
    def __init__(
        self, block: str, layers: int, width: int, subsampling: int, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.width, self.framing = width, Framing(subsampling * HOP_SAMPLES)
        self.stem = _Stem(width, subsampling)
        self.blocks = nn.ModuleList(BLOCKS[block](width, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, features: Tensor, frame_lengths: Tensor) -> tuple[Tensor, Tensor]:
        """States (2, B, T, D) after the last block and after the middle one, and their lengths."""
        x, lengths = self.stem(features, frame_lengths)
        x = middle = x.float()  # the sum that runs through the blocks keeps full precision
        real = real_mask(lengths, x.shape[1], x.device)
        rotary = rotary_table(torch.arange(x.shape[1], device=x.device), self.width)
        for depth, block in enumerate(self.blocks, 1):
            x = block(x, real, rotary)
            if depth == (len(self.blocks) + 1) // 2:
                middle = x
        return self.norm(torch.stack([x, middle])), lengths


def ctc_losses(log_probs: Tensor, lengths: Tensor, tokens: Tensor, token_lengths: Tensor) -> Tensor:
    """(B,): each row's negative log-likelihood. The loader has set aside rows that cannot fit."""
    return F.ctc_loss(log_probs.transpose(0, 1), tokens, lengths, token_lengths, BLANK, "none")


class Heard(NamedTuple):
    log_probs: Tensor  # (B, T, V)
    lengths: Tensor  # (B,)
    encoded: Tensor  # (B, T, D)


class Model(nn.Module):
    """An encoder and a CTC head. `pretrained.py` has another encoder, and `heads.py` decoders."""

    def __init__(self, encoder: Any, vocab_size: int, decoder: Any = None) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder, decoder
        self.head = nn.Linear(encoder.width, vocab_size)

    def forward(self, inputs: tuple[Any, ...], tokens: Tensor, token_lengths: Tensor) -> Tensor:
        """Training's loss (B,): CTC, and CTC at the middle block (Lee and Watanabe, 2021)."""
        states, lengths = self.encoder(*inputs)
        log_probs = self.head(states).float().log_softmax(-1).flatten(0, 1)
        # One call for both, as each call waits for the GPU.
        both = (torch.cat([x] * len(states)) for x in (lengths, tokens, token_lengths))
        losses = ctc_losses(log_probs, *both).view(len(states), -1)
        losses = losses[0].lerp(losses[-1], _INTERMEDIATE_WEIGHT)
        if self.decoder:
            decoded = self.decoder.losses(states[0], lengths, tokens, token_lengths)
            losses = losses.lerp(decoded, DECODER_WEIGHT)
        return losses

    @torch.inference_mode()
    def hear(self, waves: Tensor, lengths: Tensor) -> Heard:
        """From waveforms (B, S), with no augmentation."""
        x = waves.to(self.head.weight.device, non_blocking=True)
        if isinstance(self.encoder, Encoder):  # a pretrained one takes the waveforms themselves
            power, lengths = spectrogram(x, lengths)
            x = log_mels(power, lengths)
        states, lengths = self.encoder(x, lengths)
        return Heard(self.head(states[0]).log_softmax(-1), lengths, states[0])
