"""Kaldi's log-mels, which a streaming runtime makes for itself, so training must make the same.

Frame i covers the 400 samples from 160 i - 120 on. Nothing is normalised here.

Shapes: B utterances, S samples, T frames, F frequency bins.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torchaudio.compliance import kaldi

from model import FFT_SAMPLES, HOP_SAMPLES, MELS, SAMPLE_RATE, WINDOW_SAMPLES

EDGE_SAMPLES = (WINDOW_SAMPLES - HOP_SAMPLES) // 2  # by which a frame reaches past its 10 ms
FLOOR = torch.finfo(torch.float32).eps  # of a band's power


def begun(waves: Tensor) -> Tensor:
    """The first frame starts before the audio does, and there it has a reflection."""
    return torch.cat([waves[:, :EDGE_SAMPLES].flip(1), waves], 1)


def power(samples: Tensor) -> Tensor:
    """(B, S) to (B, T, F), for each whole frame."""
    frames = samples.unfold(1, WINDOW_SAMPLES, HOP_SAMPLES)
    frames = frames - frames.mean(2, keepdim=True)
    emphasised = frames - 0.97 * torch.cat([frames[..., :1], frames[..., :-1]], 2)
    window = torch.hann_window(WINDOW_SAMPLES, periodic=False, device=samples.device) ** 0.85
    spectra = torch.fft.rfft(emphasised * window, FFT_SAMPLES)
    return spectra.real.square() + spectra.imag.square()


@cache
def _filters(device: torch.device) -> Tensor:
    banks, _ = kaldi.get_mel_banks(MELS, FFT_SAMPLES, SAMPLE_RATE, 20, 7600, 100, -500, 1.0)
    return F.pad(banks, (0, 1)).T.contiguous().to(device)


def log_mels(spectra: Tensor) -> Tensor:
    return (spectra @ _filters(spectra.device)).clamp(min=FLOOR).log()
