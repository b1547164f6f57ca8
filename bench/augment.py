"""The cost of each augmentation, beside audiomentations and torchaudio.

    python bench/augment.py

Entries run on one thread, on 8 real utterances of 12 s. Ours are timed in their own domain, as
training makes the spectrogram anyway. Peers that are not installed are left out.
"""

import importlib.util
import statistics
import time
import warnings
from functools import partial

import numpy as np
import torch
import torchaudio.functional as taf
from common import corpus_file, machine, sample, table

import audio
import augment
from extras.augmentation import effects  # noqa: F401, as this adds to `augment.EFFECTS`
from model import _speech_mels, spectrogram

RATE, SAMPLES = 16000, 12 * 16000


def speech() -> torch.Tensor:
    rows = sample(corpus_file("librispeech/train-clean-5.jsonl"), 2000)
    rows = [row for row in rows if row.duration > 12.1][::100][:8]
    return torch.stack([audio.read(row.clip)[:SAMPLES] for row in rows])


def times_real_time(job, x: torch.Tensor, audio_seconds: float) -> float:
    seconds = []
    while len(seconds) < 3 or (sum(seconds[1:]) < 0.4 and len(seconds) < 100):
        copy, began = x.clone(), time.perf_counter()
        job(copy)
        seconds.append(time.perf_counter() - began)
    return audio_seconds / statistics.median(seconds[1:])


def audiomentations() -> dict:
    if not importlib.util.find_spec("audiomentations"):
        return {}
    import audiomentations as a

    return {
        "speed": a.Resample(14500, 17800, p=1),
        "resample": a.Compose([a.Resample(8000, 8000, p=1), a.Resample(32000, 32000, p=1)]),
        "overlay": a.AddBackgroundNoise(corpus_file("noise"), p=1),
        "rir": a.ApplyImpulseResponse([corpus_file(f"rir/rir{n}.wav") for n in (1, 2, 3)], p=1),
        "volume": a.Compose([a.Normalize(p=1), a.Gain(p=1), a.Clip(p=1)]),
        "gaps": a.TimeMask(0.004, 0.005, p=1),
        "pitch": a.PitchShift(-1, 3, p=1),
        "tempo": a.TimeStretch(1.1, 1.1, leave_length_unchanged=False, p=1),
        "add[domain=signal]": a.AddGaussianNoise(p=1),
    }


def entries(waves: torch.Tensor):
    torch.set_num_threads(1)
    samples, seconds = torch.full((len(waves),), SAMPLES), waves.numel() / RATE
    power, frames = spectrogram(waves, samples)
    inputs = {
        "workers": (waves, samples),
        "signal": (waves, samples),
        "spectrogram": (power, frames),
    }
    inputs["features"] = _speech_mels(power, frames), frames
    response = audio.read(corpus_file("rir/rir1.wav"))[None]
    advance = torch.linspace(0, torch.pi * 160, 257)[:, None]

    def masked(x: torch.Tensor, masks: list[tuple[int, int]]) -> torch.Tensor:
        for size, axis in masks:
            x = taf.mask_along_axis_iid(x, size, 0.0, axis)
        return x

    theirs = {
        "speed": lambda x: [taf.speed(row, RATE, (0.9, 1.1)[n % 2]) for n, row in enumerate(x)],
        "resample": lambda x: taf.resample(taf.resample(x, RATE, 8000), 8000, RATE),
        "overlay": lambda x: taf.add_noise(x, waves.flip(0), torch.full((len(x),), 3.0)),
        "rir": lambda x: taf.fftconvolve(x, response),
        "tempo": lambda x: taf.phase_vocoder(x.mT.to(torch.complex64), 1.1, advance),
        "frequency_mask": lambda x: masked(x, [(4, 2)] * 3),
        "time_mask": lambda x: masked(x, [(2, 1)] * 3),
        "specaugment": lambda x: masked(x, [(10, 2)] * 2 + [(10, 1)] * 6),
    }
    others, sources = audiomentations(), {"overlay": "noise", "rir": "rir"}
    names = [name for name, effect in augment.EFFECTS.items() if effect.domain in inputs]
    for name in [*names, "add[domain=signal]"]:
        source = f"[source={corpus_file(sources[name])}]" if name in sources else ""
        [entry] = augment.parse([name + source])
        draws = augment.draw([entry], augment.hash_keys(0, 0, np.arange(len(waves))), 0)
        x, lengths = inputs[entry.domain]
        ours = partial(augment.apply, entry.domain, lengths=lengths, draws=draws)
        peer = name in others and (lambda y, f=others[name]: [f(row, RATE) for row in y.numpy()])
        jobs = (ours, x), (peer, waves), (theirs.get(name), x)
        speeds = (f"{times_real_time(job, y, seconds):,.0f}" if job else "" for job, y in jobs)
        yield [f"`{name}`", *speeds]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(machine())
    table(["Times real time", "plainasr", "audiomentations", "torchaudio"], entries(speech()))
