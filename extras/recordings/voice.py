"""Where a recording has speech, by Silero's voice activity detector (VAD; MIT).

A recogniser takes any sound for words, so it is spared what the detector takes for none. The
weights come with the package `silero-vad`, whose code is not run: importing it would leave torch
with one thread.

Shapes: T frames of 32 ms.
"""

from functools import cache
from importlib.metadata import distribution
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import SAMPLE_RATE

FRAME_SAMPLES, _CONTEXT_SAMPLES = 512, 64
FRAME_RATE = SAMPLE_RATE / FRAME_SAMPLES
SECOND = 32  # frames, about
# Speech begins at the first probability, and lasts while it is over the second.
_BEGINS, _LASTS = 0.5, 0.2
# After music the detector is slow to believe in speech. So a second one starts afresh each second.
# That is more easily fooled, and must give this probability for so many frames in a row.
_BEGINS_AFRESH, _FRAMES_AFRESH = 0.8, 4
_SURE = 0.99  # nearly every word reaches this, and noise and music hardly ever do
_LEVEL = 0.05  # to which each frame is scaled, by the second before it


class _Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stft_conv = nn.Conv1d(1, 258, 256, stride=128, bias=False)
        self.conv1, self.conv2 = nn.Conv1d(129, 128, 3, 1, 1), nn.Conv1d(128, 64, 3, 2, 1)
        self.conv3, self.conv4 = nn.Conv1d(64, 64, 3, 2, 1), nn.Conv1d(64, 128, 3, 1, 1)
        self.lstm, self.final_conv = nn.LSTM(128, 128), nn.Conv1d(128, 1, 1)

    def features(self, frames: Tensor) -> Tensor:
        """From each frame with its context (T, 576) to (T, 128)."""
        windows = F.pad(frames, (0, _CONTEXT_SAMPLES), "reflect").unfold(1, 256, 128)
        x = torch.hypot(*F.linear(windows, self.stft_conv.weight[:, 0]).chunk(2, 2)).mT
        for conv in self.conv1, self.conv2, self.conv3, self.conv4:
            x = conv(x).relu()
        return x[..., 0]

    def forward(self, features: Tensor, state: Any) -> tuple[Tensor, Any]:
        """(T,): each frame's probability of speech. And the state with which to go on."""
        x, state = self.lstm(features, state)
        return (x.relu() @ self.final_conv.weight.flatten() + self.final_conv.bias).sigmoid(), state


@cache
def network() -> _Network:
    path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k.safetensors")
    weights = {
        name.replace("lstm_cell", "lstm") + "_l0" * ("lstm" in name): weight
        for name, weight in safetensors.torch.load_file(str(path)).items()
    }
    with torch.device("meta"):
        made = _Network()
    made.load_state_dict(weights, assign=True)
    return made.requires_grad_(False)


class Detector:
    """It is given a recording in pieces of any size, which do not change its answers."""

    def __init__(self, is_on: bool = True) -> None:
        """One that is not on takes all for speech but digital silence."""
        self._is_on, self._waiting = is_on, torch.zeros(_CONTEXT_SAMPLES)
        self._powers, self._frames = torch.zeros(SECOND - 1), 0
        self._state = self._fresh_state = None
        self._is_speech, self._in_a_row = False, 0

    @torch.inference_mode()
    def __call__(self, piece: Tensor) -> np.ndarray:
        """For each frame that this piece completes, 0 or else how likely its speech is."""
        waiting = torch.cat([self._waiting, piece.float().cpu()])
        count = (len(waiting) - _CONTEXT_SAMPLES) // FRAME_SAMPLES
        self._waiting = waiting[count * FRAME_SAMPLES :]
        if not count:
            return np.zeros(0)
        frames = waiting.unfold(0, _CONTEXT_SAMPLES + FRAME_SAMPLES, FRAME_SAMPLES)
        if not self._is_on:
            return frames.any(1).double().numpy()
        features, found = network().features(self._levelled(frames)), []
        steady, self._state = network()(features, self._state)
        for usual, afresh in zip(steady.tolist(), self._afresh(features), strict=True):
            self._in_a_row = self._in_a_row + 1 if afresh > _BEGINS_AFRESH else 0
            begins = usual > _BEGINS or self._in_a_row >= _FRAMES_AFRESH
            self._is_speech = begins or (self._is_speech and usual > _LASTS)
            found.append(max(usual, afresh) if self._is_speech else 0.0)
        self._frames += count
        return np.array(found)

    def _levelled(self, frames: Tensor) -> Tensor:
        """So that a quiet speaker counts as much as a loud one."""
        frames = frames - frames.mean(1, keepdim=True)
        powers = torch.cat([self._powers, frames.square().mean(1)])
        self._powers = powers[1 - SECOND :]
        counted = (self._frames + 1 + torch.arange(len(frames))).clamp(max=SECOND)
        means = powers.unfold(0, SECOND, 1).sum(1) / counted
        return frames * (_LEVEL * (means + 1e-14).rsqrt())[:, None]

    def _afresh(self, features: Tensor) -> list[float]:
        found: list[float] = []
        while len(found) < len(features):
            age = (self._frames + len(found)) % SECOND
            some = features[len(found) :][: SECOND - age]
            probabilities, self._fresh_state = network()(some, self._fresh_state if age else None)
            found += probabilities.tolist()
        return found


def is_surely_speech(probabilities: np.ndarray) -> bool:
    """Of a `Detector`'s answers. Its false alarms are both weak and brief."""
    return bool((probabilities > _SURE).any() or np.count_nonzero(probabilities) >= SECOND)


def uses_vad(model: object) -> bool:
    """`load` notes on a model whether --vad is off."""
    return getattr(model, "uses_vad", True)


def detector_for(model: object) -> Detector:
    return Detector(uses_vad(model))


def level_speech(wave: Tensor, voiced: np.ndarray) -> Tensor:
    """With speech raised to within 10 dB of the loudest. Whisper takes a quieter voice for none."""
    if not voiced.any():
        return wave

    def widened(x: Tensor) -> Tensor:
        return F.max_pool1d(x[None], SECOND + 1, 1, SECOND // 2)[0]

    frames = F.pad(wave, (0, len(voiced) * FRAME_SAMPLES - len(wave))).view(len(voiced), -1)
    is_speech, levels = torch.from_numpy(voiced), widened(frames.std(1))
    gains = (levels[is_speech].quantile(0.9) / 3 / levels.clamp(min=1e-10)).clamp(1, 30)
    gains = torch.where(widened(is_speech.float()) > 0, gains, 1)
    return wave * F.interpolate(gains[None, None], len(wave), mode="linear")[0, 0]
