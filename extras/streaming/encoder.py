"""Our encoder, changed so that it can take a chunk of audio at a time, and never waits for more.

Its convolutions look only back, and a frame attends to its own chunk and to a stretch before it.
Training runs on a whole utterance at once, under a mask that says the same. Half of the utterances
get no mask, and the rest a chunk of their own size (Zhang et al., 2020), so one model serves both
uses.

Try: python train.py --streaming

Shapes: B utterances, S samples, T frames, D width, H heads, N numbers that one chunk leaves to the
next.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from console import UserError
from extras.streaming import features
from extras.streaming.features import EDGE_SAMPLES
from model import (
    FRAME_RATE,
    HOP_SAMPLES,
    Augment,
    Encoder,
    Framing,
    Model,
    Output,
    attention,
    frame_count,
    no_augment,
    non_padding_mask,
    rotary_table,
    rotate,
)

# In frames of 10 ms:
TAIL_FRAMES = 16  # of silence after an utterance, in which its last word may still come out
_LEFT_FRAMES = 256  # before a chunk, to which it attends
_LEVEL_FRAMES = 256  # over which loudness is measured
_SUBSAMPLING_FRAMES = 16  # no fewer than subsampling looks back
_QUIETEST = 1e-6  # of the level: a band's floor


class _Context:
    """What a block's parts get in place of a mask: the mask, and what earlier chunks have left.

    Each part asks for its own past in the same order every time, so all of it fits in one (B, N).
    """

    mask: Tensor

    def __init__(self, in_chunks: bool = False, packed: Tensor | None = None) -> None:
        self.in_chunks, self._packed = in_chunks, packed
        self._kept: list[Tensor] = []
        self.left = 0  # frames of keys before the queries

    def after_past(self, x: Tensor, frames: int) -> Tensor:
        """(B, T, C) with so many frames before it: those of earlier chunks, or at first zeros."""
        if self._packed is None:
            x = F.pad(x, (0, 0, frames, 0))
        else:
            start = sum(each.shape[1] for each in self._kept)
            past = self._packed[:, start : start + frames * x.shape[2]]
            x = torch.cat([past.unflatten(1, (frames, x.shape[2])), x], 1)
        if self.in_chunks:
            self._kept.append(x[:, -frames:].flatten(1))
        return x

    def packed(self) -> Tensor:
        return torch.cat(self._kept, 1)


class _Attention(nn.Module):
    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.heads, self.norm, self.qkv, self.out = plain.heads, plain.norm, plain.qkv, plain.out

    def forward(self, x: Tensor, context: _Context, rotary: Tensor) -> Tensor:
        q, kv = self.qkv(self.norm(x)).split([x.shape[2], 2 * x.shape[2]], 2)
        if context.in_chunks:  # keys are kept unturned, so positions start at 0 in every chunk
            kv = context.after_past(kv, context.left)
        k, v = kv.unflatten(2, (2 * self.heads, -1)).chunk(2, 2)
        q = rotate(q.unflatten(2, (self.heads, -1)), rotary[:, context.left :])
        q, k, v = (each.transpose(1, 2) for each in (q, rotate(k, rotary), v))  # (B, H, T, D / H)
        x = attention(q, k, v, context.mask)
        return self.out(x.transpose(1, 2).flatten(2))


class _Convolution(nn.Module):
    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.gate, self.depthwise, self.out = plain.gate, plain.depthwise, plain.out
        self.depthwise.padding = 0, 0

    def forward(self, x: Tensor, context: _Context) -> Tensor:
        x = context.after_past(self.gate(x), self.depthwise.kernel_size[0] - 1)
        x = self.depthwise(x[:, :, None].permute(0, 3, 1, 2))
        return self.out(x.permute(0, 2, 3, 1).squeeze(2))


def _levelled(log_mels: Tensor, context: _Context) -> Tensor:
    """Relative to the last few seconds, so that a microphone's gain makes no difference."""
    mels = (log_mels.exp() - 2 * features.FLOOR).clamp(min=0)  # digital silence is 0 again
    energy = mels.mean(2, keepdim=True)
    is_sound = (energy > 0).type_as(energy)
    recent = context.after_past(torch.cat([energy, is_sound], 2), _LEVEL_FRAMES - 1)
    energy, share = F.avg_pool1d(recent.mT, _LEVEL_FRAMES, 1).mT.chunk(2, 2)
    relative = mels * share / energy.clamp(min=1e-12)
    return ((relative + _QUIETEST).log() + 4) / 3  # to a mean near 0, and a deviation near 1


def chunk_mask(lengths: Tensor, frames: int, chunks: Tensor, lefts: Tensor) -> Tensor:
    """(B, 1, T, T): which keys each query sees. All are (B,), in frames. A chunk of 0 is none."""
    places = torch.arange(frames, device=chunks.device)
    chunks, lefts = chunks[:, None, None], lefts[:, None, None]
    chunks = torch.where(chunks > 0, chunks, frames)
    starts = places[:, None] // chunks * chunks  # of each query's chunk
    seen = (starts - lefts <= places) & (places < starts + chunks)
    seen &= non_padding_mask(lengths, frames, chunks.device)[:, None]
    return (seen | (places[:, None] == places))[:, None]  # padding too must attend to something


class StreamingEncoder(Encoder):
    domains = Encoder.domains | {"context"}
    chunk_frames = 0  # of 10 ms. Outside training it takes so many at a time, and with 0, all

    def __init__(
        self, block: str, layers: int, width: int, subsampling: int, dropout: float = 0.0
    ) -> None:
        if block not in ("conformer", "transformer"):
            raise UserError(
                f"--streaming cannot know whether a {block} block looks ahead. Choose conformer "
                "or transformer, or add its parts to extras/streaming/encoder.py."
            )
        super().__init__(block, layers, width, subsampling, dropout)
        self.subsampling = subsampling
        self.framing = Framing(subsampling * HOP_SAMPLES, -TAIL_FRAMES * HOP_SAMPLES)
        for each in self.blocks:
            each.attention = _Attention(each.attention)
            if block == "conformer":
                each.convolution = _Convolution(each.convolution)

    def set_chunk_ms(self, milliseconds: int) -> None:
        """--chunk-ms: from now on, it gives what live speech would."""
        frame_ms = 1000 * self.subsampling // FRAME_RATE
        if milliseconds % frame_ms:
            above = math.ceil(milliseconds / frame_ms) * frame_ms
            raise UserError(f"this model's frames are {frame_ms} ms long. Try --chunk-ms {above}.")
        self.chunk_frames = milliseconds * FRAME_RATE // 1000

    def closing_samples(self, samples: int) -> int:
        """Of silence after so many, for the tail and to fill the last chunk."""
        chunks = math.ceil((frame_count(samples) + TAIL_FRAMES) / self.chunk_frames)
        return chunks * self.chunk_frames * HOP_SAMPLES + EDGE_SAMPLES - samples

    def features(  # type: ignore[override]
        self, waves: Tensor, sample_lengths: Tensor, augment: Augment = no_augment
    ) -> tuple[Tensor, ...]:
        """Log-mels, their lengths, and each utterance's chunk and left context in ms (B, 2)."""
        waves, sample_lengths = augment("signal", waves, sample_lengths)
        waves = torch.where(
            non_padding_mask(sample_lengths, waves.shape[1], waves.device), waves, 0
        )
        waves = F.pad(waves, (0, 2 * HOP_SAMPLES + EDGE_SAMPLES))  # for each frame that has any
        spectra = features.power(features.begun(waves))
        spectra, lengths = augment("spectrogram", spectra, frame_count(sample_lengths))
        silence = TAIL_FRAMES + max(self.chunk_frames, self.subsampling)
        mels = _levelled(features.log_mels(F.pad(spectra, (0, 0, 0, silence))), _Context())
        mels, lengths = augment("features", mels, lengths + TAIL_FRAMES)
        drawn, _ = augment("context", mels.new_zeros(mels.shape[0], 2), torch.full_like(lengths, 2))
        return mels, lengths, drawn

    def _subsample(self, mels: Tensor, context: _Context) -> Tensor:
        """With this much before it, each frame ends on the last of the log-mels that it merges."""
        x = context.after_past(mels, _SUBSAMPLING_FRAMES + 1 - self.subsampling)
        x, _ = self.stem(x, 0)
        first = _SUBSAMPLING_FRAMES // self.subsampling
        return x.narrow(1, first, mels.shape[1] // self.subsampling).float()

    def _blocks(self, x: Tensor, context: _Context) -> Tensor:
        rotary = rotary_table(torch.arange(context.left + x.shape[1], device=x.device), self.width)
        outputs = []
        for block in self.blocks:
            outputs.append(x := block(x, context, rotary))
        return self.norm(torch.stack([x, outputs[(len(outputs) - 1) // 2]]))

    def _chunk(self, mels: Tensor, context: _Context) -> Tensor:
        x = self._subsample(mels, context)
        context.left = _LEFT_FRAMES // self.subsampling
        is_seen = context.after_past(torch.ones_like(x[..., :1]), context.left) > 0
        context.mask = is_seen.mT[:, None]
        return self._blocks(x, context)

    def step(self, log_mels: Tensor, packed: Tensor | None) -> tuple[Tensor, Tensor]:
        """From a chunk of Kaldi's log-mels and what the last step left: states, and what this does.

        At the start, `packed` is None or all zeros.
        """
        context = _Context(True, packed)
        return self._chunk(_levelled(log_mels, context), context)[0], context.packed()

    def _in_chunks(self, mels: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        size, states, packed = self.chunk_frames, [], None
        counts = (lengths + size - 1) // size  # silence fills the last
        for chunk in mels.split(size, 1)[: int(counts.max())]:
            states.append(self._chunk(chunk, context := _Context(True, packed)))
            packed = context.packed()
        return torch.cat(states, 2), counts * size // self.subsampling

    def forward(  # type: ignore[override]
        self, mels: Tensor, lengths: Tensor, drawn: Tensor
    ) -> tuple[Tensor, Tensor]:
        """States (2, B, T, D) after the last block and after the middle one, and their lengths."""
        if self.chunk_frames:
            return self._in_chunks(mels, lengths)
        context = _Context()
        x = self._subsample(mels, context)
        lengths = (lengths + self.subsampling - 1) // self.subsampling
        if self.training:
            frames = (drawn * FRAME_RATE / 1000 / self.subsampling - 1e-3).ceil().long()
            context.mask = chunk_mask(lengths, x.shape[1], *frames.unbind(1))
        else:
            context.mask = non_padding_mask(lengths, x.shape[1], x.device)[:, None, None]
        return self._blocks(x, context), lengths


class StreamingSession:
    """Samples in, however they are cut, and states out as soon as a chunk is whole."""

    def __init__(self, encoder: StreamingEncoder) -> None:
        self._encoder, self._device = encoder, encoder.norm.weight.device
        self._buffered, self._samples = torch.zeros(1, 0), 0
        self._packed: Tensor | None = None

    @torch.inference_mode()
    def infer(self, samples: Tensor) -> list[Tensor]:
        """The states (T, D) of each chunk that these samples complete."""
        shift = self._encoder.chunk_frames * HOP_SAMPLES
        states: list[Tensor] = []
        self._buffered = torch.cat([self._buffered, samples[None]], 1)
        self._samples += len(samples)
        while True:
            buffered = features.begun(self._buffered) if self._packed is None else self._buffered
            if buffered.shape[1] < shift + 2 * EDGE_SAMPLES:
                return states
            spectra = features.power(buffered[:, : shift + 2 * EDGE_SAMPLES].to(self._device))
            x, self._packed = self._encoder.step(features.log_mels(spectra), self._packed)
            self._buffered = buffered[:, shift:]
            states.append(x[0])

    def end(self) -> list[Tensor]:
        """The rest, with the silence that `Model.infer` also adds."""
        return self.infer(torch.zeros(self._encoder.closing_samples(self._samples)))


class Unbroken:
    """A whole recording, encoded with no break as a runtime would, and given out in stretches."""

    def __init__(self, model: Model) -> None:
        encoder: Any = model.encoder
        self._head, self._session = model.head, StreamingSession(encoder)
        self._hop = encoder.framing.hop_samples
        self._states, self._first = [model.head.weight.new_zeros(0, encoder.width)], 0

    def feed(self, pieces: Iterator[Tensor]) -> Iterator[Tensor]:
        """The same pieces, which it encodes as they pass."""
        for piece in pieces:
            self._states += self._session.infer(piece)
            yield piece
        self._states += self._session.end()

    @torch.inference_mode()
    def output(self, start: int, end: int | None) -> Output:
        """From one sample to another, or to the very end. What is before `start` is forgotten."""
        first = start // self._hop
        states = torch.cat(self._states)[first - self._first :]
        self._states, self._first = [states], first
        states = states[None, : end and end // self._hop - first]
        return Output(self._head(states).log_softmax(-1), torch.tensor([states.shape[1]]), states)
