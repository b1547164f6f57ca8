import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import soundfile
import torch

import train as train_module

ROOT = Path(__file__).resolve().parent.parent
SMALL = ["--layers", 2, "--width", 16, "--batch-seconds", 8, "--log-every", 1, "--device", "cpu"]
TIME_LIMIT = 240


def train(*flags):
    try:
        train_module.main([str(flag) for flag in flags])
    finally:
        torch.set_flush_denormal(False)  # Hypothesis needs ordinary floats


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    return path


def rows_of(manifest):
    """With absolute paths, so that they can be written anywhere."""
    return [
        row | {"audio_filepath": str(manifest.parent / row["audio_filepath"])}
        for row in read_lines(manifest)
    ]


def metric(out, name):
    return [line[name] for line in read_lines(out / "metrics.jsonl") if name in line]


def tone(hz=1000.0, seconds=1.0, rate=16000, level=0.5):
    return (level * np.sin(2 * np.pi * hz * np.arange(round(seconds * rate)) / rate)).astype("f4")


def write_tone(path, seconds=1.0, hz=1000.0):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, tone(hz, seconds), 16000)
    return path


def peak_hz(wave, rate=16000):
    wave = np.asarray(wave)
    return np.abs(np.fft.rfft(wave * np.hanning(len(wave)))).argmax() * rate / len(wave)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(script, *flags, ranks=0, launcher=(), cwd=ROOT, **environment):
    """A real process, under torchrun if `ranks` is given."""
    words = [sys.executable]
    if ranks:
        launcher = launcher or ["--master-addr", "127.0.0.1", "--master-port", free_port()]
        words += ["-m", "torch.distributed.run", "--nproc-per-node", ranks, *launcher]
    return subprocess.Popen(
        [str(word) for word in [*words, ROOT / script, *flags]],
        cwd=cwd,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def finish(process, status=0):
    """Its output and its errors. A process that hangs fails the test."""
    try:
        out, err = process.communicate(timeout=TIME_LIMIT)
    except subprocess.TimeoutExpired:
        process.terminate()  # torchrun ends its ranks
        raise
    assert process.returncode == status, err[:4000]
    return out, err


def run(script, *flags, status=0, **options):
    return finish(start(script, *flags, **options), status)
