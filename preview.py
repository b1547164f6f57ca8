"""Showing what augmentation does: each entry's real range, and a recording to hear and see."""

import itertools
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import soundfile
import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor

import audio
import files
import manifest
import plots
from audio import HOP_SAMPLES, SAMPLE_RATE
from console import UserError, say, warn
from effects import EFFECTS
from model import FFT_SAMPLES, WINDOW_SAMPLES, log_mels, spectrogram


def announce(entries: list[Any], device: torch.device) -> None:
    """Print what each entry will really draw, warn of harm, and load the sources."""

    def ranges(entry: Any, clock: int) -> str:
        ends = {name: dict.fromkeys(value.range(clock)) for name, value in entry.values.items()}
        return ", ".join(f"{name} {' to '.join(f'{x:g}' for x in ends[name])}" for name in ends)

    for entry in entries:
        effect, first, last = EFFECTS[entry.name], ranges(entry, 0), ranges(entry, 1)
        shown = first if first == last else f"at clock 0 {first}; at clock 1 {last}"
        say(f"augment  {entry.name} ({entry.domain}): {shown}")
        for name, (start, end, _, key) in entry.values.items():
            if min(start, end) < key.low or max(start, end) > key.high:
                say(f"         {name} can only be {key.low:g} to {key.high:g}, and is held to that")
        corners = (
            dict(zip(entry.values, corner, strict=True))
            for clock in (0, 1)
            for corner in itertools.product(
                *(value.range(clock) for value in entry.values.values())
            )
        )
        if any(v["p"] and effect.harms(SimpleNamespace(domain=entry.domain, **v)) for v in corners):
            warn(
                f"{entry.name} can destroy the speech at an end of its range ({shown}). Narrow it: "
                "v~r reaches r to each side of v. `python augment.py` lets you hear it."
            )
        if effect.source:
            effect.source(entry.source, device)


def _read(path: str, outputs: list[Path | None]) -> Tensor:
    for output in filter(None, outputs):
        manifest.check_output(output, [path])
    try:
        return audio.read(audio.Clip(path))
    except audio.BadAudio as error:
        raise UserError(f"{path} {error}.") from None


def _resynthesised(power: Tensor) -> Tensor:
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


def show(args: Namespace, draws: Any, apply: Callable[..., tuple[Tensor, Tensor]]) -> None:
    """Write what the model would get, by the steps of training, and perhaps its picture."""
    waves = _read(args.input, [args.output, args.plot])[None]  # (1, S)
    announce(draws.entries, waves.device)
    lengths = torch.tensor([waves.shape[1]])
    before = log_mels(*spectrogram(waves, lengths))
    for domain in "workers", "signal":
        waves, lengths = apply(domain, waves, lengths, draws)
    wave = waves[0, : lengths[0]]
    plain, lengths = spectrogram(wave[None], lengths)
    power, lengths = apply("spectrogram", plain.clone(), lengths, draws)
    if not power.equal(plain):
        wave = _resynthesised(power[0, : lengths[0]])
    # As floats: the model's input is neither rounded nor clipped.
    with files.replacing(args.output) as file:
        soundfile.write(file, wave.numpy(), SAMPLE_RATE, "FLOAT", format="WAV")
    if any(entry.domain == "features" for entry in draws.entries):
        say("effects on the features cannot be heard, but --plot shows them.")
    if args.plot:
        after, lengths = apply("features", log_mels(power, lengths), lengths, draws)
        plots.features(args.plot, {"before": before[0], "after": after[0, : lengths[0]]})
