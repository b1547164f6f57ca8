"""The files behind `python augment.py`: the recording, what is heard, and what is seen."""

from pathlib import Path

import soundfile
import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor

import audio
import files
import manifest
from audio import FRAME_RATE, HOP_SAMPLES, SAMPLE_RATE
from console import UserError
from model import FFT_SAMPLES, MELS, WINDOW_SAMPLES


def read(path: str, outputs: list[Path | None]) -> Tensor:
    for output in filter(None, outputs):
        manifest.check_output(output, [path])
    try:
        return audio.read(audio.Clip(path))
    except audio.BadAudio as error:
        raise UserError(f"{path} {error}.") from None


def resynthesised(power: Tensor) -> Tensor:
    """A waveform with about this (T, F) spectrogram. Its phases are guessed, so it rings."""
    torch.manual_seed(0)
    wave = torchaudio.functional.griffinlim(
        F.pad(power.T, (0, 3)),
        torch.hann_window(WINDOW_SAMPLES),
        FFT_SAMPLES,
        HOP_SAMPLES,
        WINDOW_SAMPLES,
        power=2,
        n_iter=50,
        momentum=0.9,
        length=None,
        rand_init=True,
    )
    return wave[: len(power) * HOP_SAMPLES - HOP_SAMPLES // 2]


def write(path: Path, wave: Tensor) -> None:
    with files.replacing(
        path
    ) as file:  # as floats: the model's input is neither rounded nor clipped
        soundfile.write(file, wave.numpy(), SAMPLE_RATE, "FLOAT", format="WAV")


def plot(path: Path, before: Tensor, after: Tensor) -> None:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(10, 5), layout="constrained")
    panels = figure.subplots(2, sharex=True)
    for axes, title, features in zip(panels, ("before", "after"), (before, after), strict=True):
        extent = (0, len(features) / FRAME_RATE, 0, MELS)
        axes.imshow(
            features.T.numpy(), origin="lower", aspect="auto", extent=extent, vmin=-3, vmax=3
        )
        axes.set(title=title, ylabel="mel band")
    panels[1].set(xlabel="seconds", xlim=(0, max(len(before), len(after)) / FRAME_RATE))
    with files.replacing(path) as file:
        figure.savefig(file, format="png")
