"""The two forms in which sherpa-onnx can run our models, each as a module that is ready to trace.

They are the contracts of its `omnilingual_asr_ctc` and `zipformer2_ctc` types. Each form also runs
a written file as that runtime would, so that the file can be checked without it.

Shapes: B streams, S samples, T frames, V vocabulary, N numbers that one chunk leaves to the next.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim

from extras.streaming import features
from extras.streaming.encoder import TAIL_FRAMES
from model import HOP_SAMPLES, MELS, SAMPLE_RATE, Model

_QUIET_SAMPLES = 400
_USUAL_LEVEL = 0.05  # of speech as it is recorded: the root of its mean square
_LEAST_SAMPLES = SAMPLE_RATE // 4  # of padding, so that the graph has no case for a short clip


def _repeated(log_probs: Tensor, hop_samples: int, wanted_samples: int) -> Tensor:
    """The runtime's word times assume frames of one length. CTC merges the repeats again."""
    times = max(hop_samples // wanted_samples, 1)
    return log_probs[:, :, None].expand(-1, -1, times, -1).flatten(1, 2)


def _as_recorded(waves: Tensor) -> Tensor:
    """The runtime brings a waveform to mean 0 and deviation 1. Undo that, and change no other.

    It would turn digital silence into an offset, which a model has never trained on.
    """
    level = waves.square().mean().sqrt()
    blocks = F.pad(waves[0], (0, 2 * _QUIET_SAMPLES)).unfold(0, _QUIET_SAMPLES, _QUIET_SAMPLES)
    means = blocks.mean(1, keepdim=True)
    is_whole = (torch.arange(blocks.shape[0]) + 1) * _QUIET_SAMPLES <= waves.shape[1]
    spreads = torch.where(is_whole, (blocks - means).square().mean(1), torch.inf)
    offset = means.index_select(0, spreads.argmin(0, keepdim=True))
    waves = torch.where(waves.mean().abs() <= 1e-5 * level, waves - offset, waves)
    return torch.where(waves.abs().max() > 2, waves * _USUAL_LEVEL / level, waves)


class Whole(nn.Module):
    """Samples (1, S) to log-probabilities (1, T, V), with a frame every 20 ms."""

    frame_samples = 2 * HOP_SAMPLES
    inputs, outputs = ["samples"], ["log_probs"]
    usage = """\
import sherpa_onnx, soundfile
recognizer = sherpa_onnx.OfflineRecognizer.from_omnilingual_asr_ctc(
    model={model!r}, tokens={tokens!r})
file = soundfile.SoundFile("talk.wav")
step, steps = file.samplerate // 5, {steps}  # a long recording is cut at its quietest moments
while len(samples := file.read(steps * step, "float32", always_2d=True).mean(1)):
    if len(samples) == steps * step:
        quietest = steps // 3 + samples.reshape(steps, step)[steps // 3 :].std(1).argmin()
        samples = samples[: quietest * step + step // 2]
        file.seek(len(samples) - steps * step, soundfile.SEEK_CUR)
    stream = recognizer.create_stream()
    stream.accept_waveform(file.samplerate, samples)
    recognizer.decode_stream(stream)
    print(stream.result.text)"""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        self.metadata: dict[str, object] = {}
        self.example: tuple[Any, ...] = (torch.rand(1, 3 * SAMPLE_RATE) - 0.5,)
        self.shapes: tuple[Any, ...] = ({1: Dim.DYNAMIC},)

    def forward(self, samples: Tensor) -> Tensor:
        encoder, lengths = self.model.encoder, torch.full((1,), samples.shape[1])
        waves = F.pad(_as_recorded(samples), (0, _LEAST_SAMPLES))
        states, lengths = self.model.encode(waves, lengths)
        real = states[0].index_select(1, (torch.arange(states.shape[2]) < lengths).nonzero()[:, 0])
        log_probs = self.model.head(real).log_softmax(-1)
        return _repeated(log_probs, encoder.framing.hop_samples, self.frame_samples)

    def run(self, session: Any, wave: Tensor, as_the_runtime: bool = True) -> np.ndarray:
        """(T, V) from an onnxruntime session."""
        if as_the_runtime:
            wave = (wave - wave.mean()) / (wave.var(correction=0) + 1e-5).sqrt()
        return session.run(None, {"samples": wave[None].numpy()})[0][0]


class Chunked(nn.Module):
    """A chunk of Kaldi's log-mels (B, T, 80) and states, to log-probabilities and states.

    The runtime makes eight states for a Zipformer of one layer. All our past goes in the first,
    as (1, B, N), and the others pass through.
    """

    frame_samples = 4 * HOP_SAMPLES
    inputs = ["log_mels", "past", *(f"unused_{number}" for number in range(7))]
    outputs = ["log_probs", *(f"next_{name}" for name in inputs[1:])]
    usage = """\
import itertools, numpy, sherpa_onnx, soundfile
recognizer = sherpa_onnx.OnlineRecognizer.from_zipformer2_ctc(
    model={model!r}, tokens={tokens!r})
file, stream = soundfile.SoundFile("talk.wav"), recognizer.create_stream()
silence = numpy.zeros((int({silence} * file.samplerate), 1))  # only whole chunks are decoded
for samples in itertools.chain(file.blocks(file.samplerate, always_2d=True), [silence]):
    stream.accept_waveform(file.samplerate, samples.mean(1))
    while recognizer.is_ready(stream):
        recognizer.decode_stream(stream)
print(recognizer.get_result(stream))"""

    def __init__(self, model: Model) -> None:
        super().__init__()
        encoder: Any = model.encoder  # one that streams
        self.head, self.encoder, size = model.head, encoder, encoder.chunk_frames
        self._past = encoder.step(torch.zeros(1, size, MELS), None)[1].shape[1]
        self.example: tuple[Any, ...] = (torch.randn(2, size, MELS), *self._first_states(2))
        self.shapes = {0: Dim.DYNAMIC}, tuple({axis: Dim.DYNAMIC} for axis in [1] * 4 + [0] * 4)
        ones = "value_head_dims", "num_heads", "num_encoder_layers", "left_context_len"
        self.metadata: dict[str, object] = {
            "model_type": "zipformer2", "T": size, "decode_chunk_len": size,
            "query_head_dims": self._past, "encoder_dims": 4, "cnn_module_kernels": 2,
            **dict.fromkeys(ones, 1),
        }  # fmt: skip
        self.usage = self.usage.replace("{silence}", f"{(size + TAIL_FRAMES + 4) / 100:g}")

    def _first_states(self, streams: int) -> list[Tensor]:
        shapes = [(1, streams, self._past), (1, streams, 1, 3), *[(1, streams, 1)] * 2]
        shapes += [(streams, 4, 1), (streams, 4, 1), (streams, 128, 3, 19)]
        return [*map(torch.zeros, shapes), torch.zeros(streams, dtype=torch.int64)]

    def forward(self, log_mels: Tensor, *states: Tensor) -> tuple[Tensor, ...]:
        x, packed = self.encoder.step(log_mels, states[0][0])
        log_probs = self.head(x).log_softmax(-1)
        log_probs = _repeated(log_probs, self.encoder.framing.hop_samples, self.frame_samples)
        return log_probs, packed[None], *(state.clone() for state in states[1:])

    def run(self, session: Any, wave: Tensor, as_the_runtime: bool = True) -> np.ndarray:
        """(T, V) from an onnxruntime session."""
        size, silence = self.encoder.chunk_frames, self.encoder.closing_samples(len(wave))
        mels = features.log_mels(features.power(features.begun(F.pad(wave[None], (0, silence)))))
        found, states = [], [state.numpy() for state in self._first_states(1)]
        for chunk in mels.split(size, 1):
            feed = dict(zip(self.inputs, [chunk.numpy(), *states], strict=True))
            log_probs, *states = session.run(None, feed)
            found.append(log_probs[0])
        return np.concatenate(found)
