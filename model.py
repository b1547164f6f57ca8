"""The recogniser: from waveforms to log-mels, through an encoder, to a CTC head and its loss.

    waveform (B, S) -> spectrogram (B, T, F) -> log-mels (B, T, 80), with a frame every 10 ms
    -> subsampling, which merges every few frames into one -> blocks (B, T', D) -> head (B, T', V)

The head scores every token for every frame, but no label says in which frame each token is
spoken. Connectionist temporal classification (CTC; Graves et al., 2006) gets round that. There is
one more token, the blank, which writes nothing. A path has one token for each frame, and spells a
text once its repeats are merged and its blanks dropped: "c c _ a t _" spells "cat". A text's
probability is the sum over all the paths that spell it. docs/tour.md works through an example.

Padding never changes a result: each normalisation, convolution and attention respects the
utterances' lengths, and nothing mixes utterances (there is no BatchNorm). Lengths stay on the CPU,
where reading them does not wait for the GPU.

This file imports no other of ours, so it can be lifted as it is. Try: python model.py

Shapes: after subsampling, T stands for the fewer frames T'. B utterances, S samples, T frames, F
frequency bins, D width, H heads, U tokens, V vocabulary.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor, nn

BLANK = 0
SAMPLE_RATE = 16_000
HOP_SAMPLES = 160  # from one frame to the next
FRAME_RATE = SAMPLE_RATE // HOP_SAMPLES
WINDOW_SAMPLES = 400  # 25 ms, over which speech hardly changes
FFT_SAMPLES = 512
MELS = 80
_TELEPHONE_MELS = 56  # those under 3,400 Hz, which every recording has
_SUBSAMPLING_CHANNELS = 32
_KERNEL_FRAMES = 15

# Training's way in: given a domain's name, a tensor and its lengths, it returns them augmented.
Augment = Callable[[str, Tensor, Tensor], tuple[Tensor, Tensor]]
# Each utterance's row of the manifest, by column. A recording with no manifest has none.
Metadata = Sequence[dict[str, Any]]


def no_augment(domain: str, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    return x, lengths


def frame_count(samples: Any) -> Any:
    """A frame is centred on every 160th sample, so even an empty clip has one."""
    return samples // HOP_SAMPLES + 1


class Framing(NamedTuple):
    """Where an encoder's output frames lie in the audio."""

    hop_samples: int
    window_samples: int = 0  # that the first frame needs, if the encoder does not pad

    def frames(self, samples: Any) -> Any:
        return (samples - self.window_samples) // self.hop_samples + 1


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """On the device, with no wait for the copy. Only MPS must wait, or `x` may be freed first."""
    if x.is_cpu and device.type == "cuda":
        x = x.pin_memory()  # a copy from memory that could be paged out may wait after all
    return x.to(device, non_blocking=device.type != "mps")


def non_padding_mask(lengths: Tensor, size: int, device: torch.device) -> Tensor:
    """(B, size): true within each utterance's length, and false in its padding."""
    return torch.arange(size, device=device) < to_device(lengths, device)[:, None]


# The features, which have nothing to learn.


def spectrogram(waves: Tensor, sample_lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Waveforms (B, S) to the power at each frequency (B, T, F), every 10 ms, and the lengths."""
    waves = torch.where(non_padding_mask(sample_lengths, waves.shape[1], waves.device), waves, 0)
    spare = FFT_SAMPLES - WINDOW_SAMPLES  # the FFT is fastest for a power of 2, so add zeros
    centred = F.pad(waves, (WINDOW_SAMPLES // 2, WINDOW_SAMPLES // 2 + spare))
    frames = centred.unfold(1, FFT_SAMPLES, HOP_SAMPLES)  # (B, T, 512), overlapping
    window = torch.hann_window(WINDOW_SAMPLES, device=waves.device)  # fades each in and out
    spectra = torch.fft.rfft(frames * F.pad(window, (0, spare)))
    power = (spectra.real * spectra.real).addcmul_(spectra.imag, spectra.imag)
    return power, frame_count(sample_lengths)


@cache
def mel_filters(device: torch.device) -> Tensor:
    """(F, 80): bands that widen with frequency, as those of the ear do. That is the mel scale."""
    bins, top_hz = FFT_SAMPLES // 2 + 1, SAMPLE_RATE / 2
    return torchaudio.functional.melscale_fbanks(bins, 20, top_hz, MELS, SAMPLE_RATE).to(device)


def _speech_mels(power: Tensor, frame_lengths: Tensor) -> Tensor:
    """The log of the power in each mel band (B, T, 80), relative to the speech in that band.

    At heart this is `(power @ filters).log()` minus each band's mean. The rest keeps pauses out
    of that mean.
    """
    mask = non_padding_mask(frame_lengths, power.shape[1], power.device)[..., None]  # (B, T, 1)
    mels = ((power @ mel_filters(power.device)) * mask).clamp(min=1e-20)  # 0 has no log

    # Find the speech, so that pauses change nothing however long they are. Its usual amplitude is
    # a mean in which each frame counts by its own amplitude, so that silence adds nothing.
    amplitudes = mels[..., :_TELEPHONE_MELS].sqrt().sum(2, keepdim=True) * mask  # (B, T, 1)
    usual = amplitudes.square().sum(1, keepdim=True) / amplitudes.sum(1, keepdim=True)
    weights = (amplitudes / usual).clamp(max=1).square()  # 1 for speech, 0.01 at a tenth of it

    # A microphone multiplies each band by a constant. Dividing by the band's geometric mean over
    # the speech undoes that.
    mean_logs = (mels.log() * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
    means = mean_logs.exp()  # (B, 1, 80)
    # But a band with next to nothing in it, as after a telephone line, must not be blown up.
    means = means.maximum(1e-4 * means.amax(2, keepdim=True))
    # Under a thousandth of the speech's power, all looks alike: a quiet room, and digital silence.
    logs = (mels / means + 1e-3).log()
    return (logs + 2) / 2.5 * mask  # for real speech, a mean near 0 and a deviation near 1


# The encoder's parts.


class _Subsampling(nn.Module):
    """Strided convolutions over time and frequency, which merge `subsampling` frames into one.

    Speech has far fewer tokens than frames of 10 ms, and the blocks cost more for each frame.
    """

    def __init__(self, width: int, subsampling: int) -> None:
        super().__init__()
        self.subsampling = subsampling
        self.convs = nn.ModuleList()
        channels, bands = 1, MELS
        for time_stride in {2: [2, 1], 4: [2, 2], 8: [2, 2, 2]}[subsampling]:
            # After 2 frames of padding, a kernel of 3 ends on its own frame. It never looks ahead,
            # so it never sees what follows the end of an utterance. torch pads the end as well,
            # which only adds frames that `forward` drops.
            conv = nn.Conv2d(channels, _SUBSAMPLING_CHANNELS, 3, (time_stride, 2), padding=(2, 1))
            self.convs.append(conv)
            channels, bands = _SUBSAMPLING_CHANNELS, bands // 2
        self.project = Linear(channels * bands, width)  # nn.Linear, but faster: see the end

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x = features[..., None].permute(0, 3, 1, 2)  # an image (B, 1, T, 80), with channels last
        for conv in self.convs:
            x = F.relu(conv(x), inplace=True)
        frames = (features.shape[1] + self.subsampling - 1) // self.subsampling  # rounded up
        x = x.permute(0, 2, 3, 1).flatten(2).narrow(1, 0, frames)  # (B, frames, channels * bands)
        return self.project(x), (lengths + self.subsampling - 1) // self.subsampling


def feed_forward(width: int) -> nn.Module:
    return nn.Sequential(
        nn.LayerNorm(width), Linear(width, 4 * width), nn.SiLU(), Linear(4 * width, width)
    )


def head_count(width: int) -> int:
    """Attention's heads, which have nothing to do with the CTC head."""
    return width // 64 if width >= 256 and width % 64 == 0 else 4


def rotary_table(positions: Tensor, width: int) -> Tensor:
    """Rotary positions (Su et al., 2021), from (T,) to the (2, T, 1, D / H) that `rotate` needs.

    Channel i of a head's first half and channel i of its second are a point in a plane. Each such
    pair is turned by an angle that grows with the position, each at its own rate.
    """
    pairs = width // head_count(width) // 2
    rates = 1e4 ** (-torch.arange(pairs, device=positions.device) / pairs)
    angles = positions[..., None, None] * rates
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)])


def rotate(x: Tensor, rotary: Tensor) -> Tensor:
    """Turn each pair (a, b) to (a cos - b sin, b cos + a sin).

    The product of a turned query and a turned key then depends on how far apart they are, and not
    on where they are.
    """
    cos, signed_sin = rotary.to(x.dtype)
    halves_swapped = x.roll(x.shape[-1] // 2, -1)
    return (x * cos).addcmul(halves_swapped, signed_sin)  # x * cos + halves_swapped * signed_sin


class _Attention(nn.Module):
    """Self-attention, by which a frame gathers from the whole utterance."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = head_count(width)
        self.norm = nn.LayerNorm(width)
        self.qkv = Linear(width, 3 * width)
        self.out = Linear(width, width)

    def forward(self, x: Tensor, mask: Tensor, rotary: Tensor) -> Tensor:
        qkv = self.qkv(self.norm(x)).unflatten(-1, (3 * self.heads, -1))  # (B, T, 3H, D / H)
        qk, v = qkv.split([2 * self.heads, self.heads], dim=2)  # q and k are turned in one go
        q, k = rotate(qk, rotary).transpose(1, 2).chunk(2, dim=1)  # each (B, H, T, D / H)
        # softmax(q k^T / sqrt(D / H)) v, in which the padding's keys get no weight.
        x = attention(q, k, v.transpose(1, 2), mask[:, None, None, :])
        return self.out(x.transpose(1, 2).flatten(2))


class _Convolution(nn.Module):
    """A convolution over time, of each channel by itself, by which a frame sees its neighbours."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(nn.LayerNorm(width), Linear(width, 2 * width), nn.GLU())
        self.depthwise = nn.Conv2d(
            width, width, (_KERNEL_FRAMES, 1), padding=(_KERNEL_FRAMES // 2, 0), groups=width
        )
        self.out = nn.Sequential(nn.LayerNorm(width), nn.SiLU(), Linear(width, width))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = self.gate(x) * mask[..., None]
        # Conv1d would need a copy. Seen as an image one pixel wide, (B, D, T, 1), it needs none.
        x = self.depthwise(x[:, :, None].permute(0, 3, 1, 2))
        return self.out(x.permute(0, 2, 3, 1).squeeze(2))


class TransformerBlock(nn.Module):
    """Attention, then a feed-forward layer, each normalised first and added to its input.

    `x` is (B, T, D), `mask` is from `non_padding_mask`, and `rotary` is from `rotary_table`.
    """

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.attention = _Attention(width)
        self.feed_forward = feed_forward(width)
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor, rotary: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(x, mask, rotary))
        return x + self.dropout(self.feed_forward(x))


class ConformerBlock(TransformerBlock):
    """The same with a convolution, between two halved feed-forwards (Gulati et al., 2020)."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__(width, dropout)
        self.first_feed_forward = feed_forward(width)
        self.convolution = _Convolution(width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, mask: Tensor, rotary: Tensor) -> Tensor:
        x = x.add(self.dropout(self.first_feed_forward(x)), alpha=0.5)  # x + 0.5 * ..., in one go
        x = x + self.dropout(self.attention(x, mask, rotary))
        x = x + self.dropout(self.convolution(x, mask))
        x = x.add(self.dropout(self.feed_forward(x)), alpha=0.5)
        return self.norm(x)


# A new block is a class with the same constructor and forward, and an entry here. `--encoder` and
# the model's tests then pick it up.
BLOCKS: dict[str, type[nn.Module]] = {"conformer": ConformerBlock, "transformer": TransformerBlock}


class AnyEncoder(nn.Module):
    """All that the rest of the project knows of an encoder. `Encoder`, below, is ours.

    `forward(*features)` gives states (depths, B, T, D), and their lengths (B,). The first depth is
    the last block. There may be a second, the middle block, for a CTC loss of its own.
    """

    width: int
    framing: Framing
    blocks: nn.ModuleList  # whose matrices the Muon optimizer updates, and which may be compiled
    # The stages at which it can be augmented. `features` calls `augment` at all but the first.
    domains = {"utterances", "signal", "spectrogram", "features"}
    layout: dict[str, Any] | None = None  # what a checkpoint needs, beyond the config, to build it
    frozen = False  # the loop sets this while any pretrained weights wait for the head
    least_frames = 0  # of 10 ms: a shorter utterance takes as much memory as this
    takes_fragments = False  # does it do as well on speech that begins or ends in mid-sentence?

    def features(
        self, waves: Tensor, sample_lengths: Tensor, augment: Augment = no_augment
    ) -> tuple[Tensor, ...]:
        """From waveforms (B, S) to the arguments of `forward`, in float32. Nothing here learns."""
        raise NotImplementedError

    def heavy_modules(self) -> list[nn.Module]:
        """Those to recompute in the backward pass, if memory is short."""
        return list(self.blocks)

    def pretrained_weights(self) -> list[nn.Parameter]:
        """Those that learn at --encoder-lr, after --freeze-steps. The others learn at --lr."""
        return []


class Encoder(AnyEncoder):
    """Log-mels, subsampling, and `layers` blocks."""

    def __init__(
        self, block: str, layers: int, width: int, subsampling: int, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.width, self.framing = width, Framing(subsampling * HOP_SAMPLES)
        self.stem = _Subsampling(width, subsampling)  # under the name that checkpoints have
        self.blocks = nn.ModuleList(BLOCKS[block](width, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @staticmethod
    def features(
        waves: Tensor, sample_lengths: Tensor, augment: Augment = no_augment
    ) -> tuple[Tensor, Tensor]:
        """Log-mels (B, T, 80) and their lengths, with a chance to augment at each stage."""
        waves, sample_lengths = augment("signal", waves, sample_lengths)
        # Take the change from each sample to the next (pre-emphasis). That removes any constant
        # which a sound card has added, and weakens the lowest frequencies, where the mains hum.
        power, frame_lengths = spectrogram(waves.diff(prepend=waves[:, :1]), sample_lengths)
        power, frame_lengths = augment("spectrogram", power, frame_lengths)
        mels = _speech_mels(power, frame_lengths)
        return augment("features", mels, frame_lengths)

    def forward(self, features: Tensor, frame_lengths: Tensor) -> tuple[Tensor, Tensor]:
        """States (2, B, T, D) after the last block and after the middle one, and their lengths."""
        x, lengths = self.stem(features, frame_lengths)
        x = x.float()  # under autocast too, the sum that runs through the blocks stays precise
        mask = non_padding_mask(lengths, x.shape[1], x.device)
        rotary = rotary_table(torch.arange(x.shape[1], device=x.device), self.width)
        middle = x
        for depth, block in enumerate(self.blocks, 1):
            x = block(x, mask, rotary)
            if depth == (len(self.blocks) + 1) // 2:
                middle = x
        return self.norm(torch.stack([x, middle])), lengths


# The whole model.


class Output(NamedTuple):
    log_probs: Tensor  # (B, T, V)
    lengths: Tensor  # (B,)
    encoded: Tensor  # (B, T, D), the encoder's last states


class Model(nn.Module):
    """An encoder and a CTC head. `extras/heads` has second decoders, which train beside that."""

    def __init__(self, encoder: AnyEncoder, vocab_size: int, decoder: Any = None) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder, decoder
        self.head = Linear(encoder.width, vocab_size)

    def forward(
        self, waves: Tensor, sample_lengths: Tensor, tokens: Tensor, token_lengths: Tensor,
        augment: Augment = no_augment, metadata: Metadata = (),
    ) -> tuple[Output, dict[str, Tensor]]:  # fmt: skip
        """For training: the model's output, and each of its losses (B,) by name."""
        states, lengths = self.encode(waves, sample_lengths, augment, metadata)
        log_probs = self.head(states).float().log_softmax(-1)  # (depths, B, T, V)

        # This is `ctc_losses(log_probs[0], ...)` and the same for [1], made as one larger batch,
        # since each call waits for the GPU.
        depths = len(log_probs)
        targets = tokens.repeat(depths, 1), token_lengths.repeat(depths)
        by_utterance = ctc_losses(log_probs.flatten(0, 1), lengths.repeat(depths), *targets)
        losses = dict(zip(["ctc", "intermediate"], by_utterance.view(depths, -1), strict=False))
        if self.decoder:
            losses["decoder"] = self.decoder.losses(states[0], lengths, tokens, token_lengths)
        return Output(log_probs[0], lengths, states[0]), losses

    @torch.inference_mode()
    def infer(self, waves: Tensor, lengths: Tensor, metadata: Metadata = ()) -> Output:
        """What decoding starts from, for waveforms (B, S) of these lengths."""
        waves = to_device(waves, self.device)
        states, frame_lengths = self.encode(waves, lengths, no_augment, metadata)
        scores = self.head(states[0]).to(waves.dtype)  # not 16 bits, even in mixed precision
        return Output(scores.log_softmax(-1), frame_lengths, states[0])

    def encode(
        self, waves: Tensor, lengths: Tensor, augment: Augment = no_augment, metadata: Metadata = ()
    ) -> tuple[Tensor, Tensor]:
        """The encoder's states and their lengths. Training, decoding and export all come here, so
        this is where a model would take in `metadata`, such as an accent."""
        # Even in mixed precision, the powers of a spectrum need all of float32.
        with torch.autocast(waves.device.type, enabled=False):
            features = self.encoder.features(waves, lengths, augment)
        return self.encoder(*features)

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    def trained_weights(self) -> list[Tensor]:
        """All but any that are frozen."""
        return [weight for weight in self.parameters() if weight.requires_grad]

    def pretrained_weights(self) -> list[nn.Parameter]:
        return self.encoder.pretrained_weights()

    def block_matrices(self) -> list[nn.Parameter]:
        """The weights that suit Muon: the matrices inside the blocks."""
        blocks = list(self.encoder.blocks)
        if self.decoder:
            blocks += self.decoder.blocks
        return [weight for block in blocks for weight in block.parameters() if weight.ndim == 2]


def ctc_losses(log_probs: Tensor, lengths: Tensor, tokens: Tensor, token_lengths: Tensor) -> Tensor:
    """(B,): minus the log of the summed probability of all the paths that spell a transcript."""
    if log_probs.is_mps:  # an Apple GPU has this loss only in the latest versions of torch
        losses = ctc_losses(log_probs.cpu(), lengths, tokens.cpu(), token_lengths)
        return losses.to(log_probs.device)
    time_first = log_probs.transpose(0, 1)  # (T, B, V)
    tokens = to_device(tokens, log_probs.device)
    # This is F.ctc_loss(..., reduction="none"), less two waits for the GPU to choose a back end.
    losses, _ = torch._ctc_loss(time_first, tokens, lengths.tolist(), token_lengths.tolist(), BLANK)
    return losses


# The rest gives what torch's own functions do, only faster.

_CPU = torch.cpu.get_capabilities()
_IS_WIDE_AMD = "AMD" in _CPU.get("cpu_name", "") and _CPU.get("avx512_f")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x weight^T + bias. In float32, torch uses all of an AMD's AVX-512 only for convolutions."""
    is_suited = _IS_WIDE_AMD and x.is_cpu and not torch.compiler.is_compiling()
    is_float32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (is_suited and is_float32 and x.numel() > 2**15):
        return F.linear(x, weight, bias)
    return linear_by_convolution(x, weight, bias)


def linear_by_convolution(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    image = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    # Dilating a kernel of 1 changes nothing, but without it torch goes back to a plain product.
    image = F.conv2d(image, weight[:, :, None, None], bias, dilation=2)
    return image.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """softmax(q k^T / sqrt(C)) v, for q (B, H, T, C), and k and v (B, H, K, C).

    A query sees the keys for which `mask` is true. With no mask, it sees itself and those before.
    """
    channels = q.shape[-1]
    scale = channels**-0.5
    if q.is_cpu and q.dtype == torch.bfloat16 and mask is not None:
        # Here the fused kernel's backward pass takes up to four times as long as these lines'.
        hidden = torch.where(mask, 0, -torch.inf).to(q.dtype)
        return ((q * scale) @ k.mT + hidden).softmax(-1) @ v
    if not q.is_cpu and (missing := -channels % 8):  # a GPU's fused kernels need a multiple
        q, k, v = (F.pad(each, (0, missing)) for each in (q, k, v))  # zeros change no product
    x = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale)
    return x if x.shape[-1] == channels else x[..., :channels]


class Dropout(nn.Dropout):
    """On a CPU, torch draws a whole random number for each element. This makes one serve four."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and x.is_cpu) or torch.compiler.is_compiling():
            return super().forward(x)
        numbers = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
        draws = numbers.view(torch.int16)[: x.numel()].view(x.shape)
        is_kept = draws >= int(self.p * 2**16) - 2**15
        return x * is_kept.to(x.dtype).mul_(1 / (1 - self.p))


if __name__ == "__main__":
    untrained = Model(Encoder("conformer", layers=4, width=128, subsampling=4), vocab_size=30)
    two_seconds = torch.randn(1, 2 * SAMPLE_RATE)
    print(untrained.infer(two_seconds, torch.tensor([2 * SAMPLE_RATE])).log_probs.shape)
