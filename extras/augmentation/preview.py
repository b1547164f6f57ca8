"""What augmentation does to one recording, as a file to hear and a picture to see."""

import io
from collections.abc import Callable
from pathlib import Path

import soundfile
import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor

import audio
from audio import HOP_SAMPLES, SAMPLE_RATE
from console import UserError, say
from extras.pictures import features
from model import FFT_SAMPLES, WINDOW_SAMPLES, Augment, Encoder
from runtime import files, outputs


def _read(path: str) -> Tensor:
    try:
        return audio.read(audio.Clip(path))
    except audio.BadAudio as error:
        raise UserError(f"{path} {error}.") from None


def _resynthesised(power: Tensor) -> Tensor:
    """A waveform with about this (T, F) spectrogram. Its phases are guessed, so it rings."""
    torch.manual_seed(0)
    emphasis = 2 - 2 * torch.linspace(0, torch.pi, power.shape[1]).cos()  # that the encoder made
    power = power / emphasis.clamp(min=1e-3)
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


def _as_wav(wave: Tensor) -> bytes:
    """As floats: the model's input is neither rounded nor clipped."""
    encoded = io.BytesIO()
    with soundfile.SoundFile(encoded, "w", SAMPLE_RATE, 1, "FLOAT", format="WAV") as file:
        file.software = "plainasr"
        file.write(wave.numpy())
    return encoded.getvalue()


def show(source: str, output: Path, plot: Path | None, drawn: Callable[[float], Augment]) -> None:
    """Write what the model would get, by the steps of training, and perhaps its picture.

    `drawn` gives the augmentation for a row of so many seconds.
    """
    outputs.check(output, outputs.AUGMENTED_SOUND, [source])
    if plot:
        outputs.check(plot, outputs.picture("features"), [source])
        outputs.check_apart(output, plot)
    waves = _read(source)[None]  # (1, S)
    lengths = torch.tensor([waves.shape[1]])
    augment = drawn(waves.shape[1] / SAMPLE_RATE)
    plain, _ = Encoder.features(waves, lengths)
    results: dict[str, Tensor] = {}
    changed: set[str] = set()

    def watching(domain: str, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        y, lengths = augment(domain, x.clone(), lengths)
        results[domain] = y[0, : lengths[0]]
        if not y.equal(x):
            changed.add(domain)
        return y[:, : lengths[0]], lengths

    Encoder.features(*augment("workers", waves, lengths), watching)
    wave = results["signal"]
    if "spectrogram" in changed:
        wave = _resynthesised(results["spectrogram"])
    with files.replacing(output) as file:
        file.write(_as_wav(wave))
    if "features" in changed:
        say("effects on the features cannot be heard, but --plot shows them.")
    if plot:
        features.draw(plot, {"before": plain[0], "after": results["features"]})
