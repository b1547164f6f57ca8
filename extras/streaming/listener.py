"""Samples in, however they are cut, and the encoder's states out as soon as a chunk is whole."""

import torch
from torch import Tensor

from extras.streaming import features
from extras.streaming.encoder import TAIL_FRAMES, StreamingEncoder
from extras.streaming.features import EDGE_SAMPLES
from model import HOP_SAMPLES, frame_count


class Listener:
    """For one stretch of audio, of any length. It holds under a chunk of it."""

    def __init__(self, encoder: StreamingEncoder) -> None:
        self._encoder, self._device = encoder, encoder.norm.weight.device
        self._held, self._samples = torch.zeros(1, 0), 0
        self._packed: Tensor | None = None

    @torch.inference_mode()
    def hear(self, samples: Tensor) -> list[Tensor]:
        """The states (T, D) of each chunk that these samples complete."""
        shift = self._encoder.chunk_frames * HOP_SAMPLES
        states: list[Tensor] = []
        self._held = torch.cat([self._held, samples[None]], 1)
        self._samples += len(samples)
        while True:
            held = features.begun(self._held) if self._packed is None else self._held
            if held.shape[1] < shift + 2 * EDGE_SAMPLES:
                return states
            spectra = features.power(held[:, : shift + 2 * EDGE_SAMPLES].to(self._device))
            x, self._packed = self._encoder.step(features.log_mels(spectra), self._packed)
            self._held = held[:, shift:]
            states.append(x[0])

    def end(self) -> list[Tensor]:
        """The rest, with the silence that `Model.hear` also adds."""
        size = self._encoder.chunk_frames
        chunks = (frame_count(self._samples) + TAIL_FRAMES + size - 1) // size
        return self.hear(torch.zeros(chunks * size * HOP_SAMPLES + EDGE_SAMPLES - self._samples))
