"""The cost of each augmentation beside audiomentations and torchaudio, and of many in a step.

    python bench/augment.py [entries] [step]

Entries run on one thread, on 8 real utterances of 12 s. Ours are timed in their own domain, as
training makes the spectrogram anyway. Peers that are not installed are left out.
"""

import importlib.util
import statistics
import sys
import time
import warnings
from types import SimpleNamespace

import numpy as np
import torch
import torchaudio.functional as taf
from common import corpus_file, machine, table

import audio
import augment
import train
from config import PRESETS
from corpus.index import open_index
from data import Batch
from extras.augmentation import effects
from model import Encoder, Model, log_mels, spectrogram

EFFECTS = augment.EFFECTS | effects.EFFECTS
RATE, SAMPLES = 16000, 12 * 16000
PEOPLES_LINES = """
reverb[p=0.1,delay=50.0~30.0,decay=10.0:2.0~1.0] gaps[p=0.05,n=1:3~2,size=10:100]
resample[p=0.1,rate=12000:8000~4000] volume[p=0.1,dbfs=-10:-40] pitch[p=0.1,pitch=1.1~0.95]
tempo[p=0.1,factor=1.25~0.75] dropout[p=0.1,rate=0.05] add[p=0.1,domain=signal,stddev=0~0.5]
multiply[p=0.1,domain=features,stddev=0~0.5] frequency_mask[p=0.1,n=1:3,size=1:5]
time_mask[p=0.1,domain=signal,n=3:10~2,size=50:100~40]
overlay[p=0.5,source={},layers=1,snr=50:20~10]
"""


def speech() -> torch.Tensor:
    index = open_index([corpus_file("librispeech/train-clean-5.jsonl")])
    rows = np.flatnonzero(index.records["duration"] > 12.1)[::100][:8]
    return torch.stack([audio.read(index[row].clip)[:SAMPLES] for row in rows])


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
    inputs["features"] = log_mels(power, frames), frames
    response = audio.read(audio.Clip(str(corpus_file("rir/rir1.wav"))))[None]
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
    others, sources = (
        audiomentations(),
        {"overlay": corpus_file("noise"), "rir": corpus_file("rir")},
    )
    for name in [
        *(name for name in EFFECTS if EFFECTS[name].domain not in ("encoder", "context")),
        "add[domain=signal]",
    ]:
        parsed = augment.parse([f"{name}[source={sources[name]}]" if name in sources else name])
        draws, domain = (
            augment.draw(parsed, augment.row_keys(0, 0, np.arange(len(waves))), 0),
            parsed[0].domain,
        )
        x, lengths = inputs[domain]
        jobs = [
            (lambda y, d=domain, n=lengths, drawn=draws: augment.apply(d, y, n, drawn), x),
            (
                name in others and (lambda y, f=others[name]: [f(row, RATE) for row in y.numpy()]),
                waves,
            ),
            (theirs.get(name), x),
        ]
        yield [
            f"`{name}`",
            *(f"{times_real_time(job, y, seconds):,.0f}" if job else "" for job, y in jobs),
        ]


def step(waves: torch.Tensor):
    """The time that the lines add to `_inputs`, over many draws, against a whole plain step."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = Model(Encoder("conformer", *PRESETS["small"][:3], 0.1), 256).to(device)
    rows = len(waves)
    state = SimpleNamespace(
        model=model, ddp=None, device=device, precision=train._precision("auto", device)
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    tokens, counts = torch.randint(1, 256, (rows, 40)), torch.full((rows,), 40)

    def seconds(texts: list[str], clock: float, epoch: int, whole: bool = False) -> float:
        draws = augment.draw(
            augment.parse(texts), augment.row_keys(0, epoch, np.arange(rows)), clock
        )
        # As in a real bucket, each row's final length is the edge, whatever its tempo.
        lengths = np.prod(
            [np.full(rows, SAMPLES), *(each / 100 for each in draws.speeds.values())], 0
        ).astype(int)
        signal = waves.repeat(1, 2)[:, : lengths.max()].clone()
        batch = Batch(
            signal,
            torch.from_numpy(lengths),
            tokens,
            counts,
            torch.ones(rows),
            np.arange(rows),
            {},
            draws,
            1208,
        )
        began = time.perf_counter()
        if whole:
            train._loss(batch, state).backward()
            optimizer.step()
        else:
            Encoder.features(batch.waves.to(device), batch.sample_lengths, batch.augmented)
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - began

    plain = statistics.median([seconds(["none"], 0, 0, whole=True) for _ in range(5)][1:])
    lines = PEOPLES_LINES.format(corpus_file("noise")).split()
    for clock in 0, 1:
        added = statistics.mean(
            [seconds(lines, clock, n) - seconds(["none"], clock, n) for n in range(41)][1:]
        )
        yield [
            device.type,
            clock,
            f"{1000 * plain:,.0f}",
            f"{1000 * added:.0f}",
            f"{added / plain:.1%}",
        ]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(machine())
    parts, threads = sys.argv[1:] or ["entries", "step"], torch.get_num_threads()
    if "entries" in parts:
        table(["Times real time", "plainasr", "audiomentations", "torchaudio"], entries(speech()))
    if "step" in parts:
        torch.set_num_threads(threads)
        table(["Device", "Clock", "Plain step, ms", "Added, ms", "Slower by"], step(speech()))
