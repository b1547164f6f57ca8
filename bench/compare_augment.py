"""Which augmentation helps on your corpus, and at what cost: none, then each entry alone.

    python bench/compare_augment.py --train M --valid M --noise DIR --rir DIR --out DIR [--epochs N]

Other flags go to train.py. Stop it at any time: the same command goes on. The noisy validation
audio uses every second clip of --noise, and `overlay` trains on the others, so it is not tested
on what it heard.
"""

import argparse
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import soundfile
import torch
from common import ROOT, table

import audio
import augment
import checkpoint
from config import Config
from corpus import folders, manifest
from corpus.index import open_index
from corpus.selection import everything
from decode import evaluate
from model import log_mels, spectrogram

ENTRIES = [
    *Config.augment, "overlay[p=0.5,source={noise},snr=20~10]", "rir[p=0.5,source={rir}]",
    "reverb[p=0.5]", "pitch[pitch=1~0.1]", "tempo[factor=1~0.2]", "warp", "resample[p=0.5]",
    "volume[dbfs=-10~20]", "gaps[n=2]", "frequency_mask[size=8]", "time_mask[size=50]", "dropout",
    "add", "multiply", "codec[p=0.1,bitrate=12000]",
]  # fmt: skip


def noisy_copy(valid: str, noise: Path, folder: Path) -> Path:
    """The validation rows, with noise whose peak is 5 to 15 dB under the speech's."""
    folder.mkdir(exist_ok=True)
    index, entries, records = (
        open_index([valid]),
        augment.parse([f"overlay[source={noise},snr=10~5]"]),
        [],
    )
    for number in range(len(index)):
        wave = audio.read(index[number].clip)[None]
        draws = augment.draw(entries, augment.row_keys(0, 0, number), 0)
        wave, _ = augment.apply("signal", wave, torch.tensor([wave.shape[1]]), draws)
        soundfile.write(folder / f"{number}.wav", wave[0].numpy(), audio.SAMPLE_RATE)
        records.append({"audio_filepath": f"{number}.wav", "text": index[number].text})
    manifest.write(folder / "manifest.jsonl", records)
    return folder / "manifest.jsonl"


def cost(texts: list[str], valid: str) -> float:
    """Milliseconds of one core that these entries take for a second of this corpus."""
    rows = everything(open_index([valid])).sample(16)
    waves = [audio.read(row.clip) for row in rows]
    samples = torch.tensor([len(wave) for wave in waves])
    signal = torch.nn.utils.rnn.pad_sequence(waves, batch_first=True)
    power, frames = spectrogram(signal, samples)
    inputs = {
        "workers": (signal, samples),
        "signal": (signal, samples),
        "spectrogram": (power, frames),
    }
    inputs["features"] = log_mels(power, frames), frames
    seconds = []
    for repeat in range(11):
        draws = augment.draw(
            augment.parse(texts), augment.row_keys(0, repeat, np.arange(len(rows))), 0
        )
        copies = {domain: (x.clone(), lengths) for domain, (x, lengths) in inputs.items()}
        began = time.process_time()
        for domain, (x, lengths) in copies.items():
            augment.apply(domain, x, lengths, draws)
        seconds.append(time.process_time() - began)
    return 1000 * statistics.mean(seconds[1:]) / (samples.sum().item() / audio.SAMPLE_RATE)


def main() -> None:

    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for name in "train", "valid", "noise", "out":
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--rir", help="room responses; without them, that entry is left out")
    parser.add_argument("--entries", nargs="+", default=ENTRIES, help="in place of the usual list")
    parser.add_argument("--seeds", type=int, default=3, help="runs with no augmentation")
    parser.add_argument("--jobs", type=int, default=1, help="runs at the same time")
    args, train_flags = parser.parse_known_args()
    out = Path(args.out).resolve()
    out.mkdir(parents=True, exist_ok=True)
    clips = [row.fields() for row in folders.read(Path(args.noise).resolve())]
    if len(clips) < 2:
        parser.error("--noise needs two clips or more: some to train on, and some to test with")
    manifest.write(out / "noise_train.jsonl", clips[0::2])
    manifest.write(out / "noise_valid.jsonl", clips[1::2])
    noisy = noisy_copy(args.valid, out / "noise_valid.jsonl", out / "noisy")
    entries = [entry for entry in args.entries if args.rir or "{rir}" not in entry]
    trials = [(["none"], seed) for seed in range(args.seeds)]
    trials += [(list(Config.augment), 0)] + [([entry], 0) for entry in entries]
    sources = {"noise": out / "noise_train.jsonl", "rir": args.rir}

    def train(number: int) -> Path:
        texts, seed = trials[number]
        run = out / f"{number:02}-{texts[0].partition('[')[0]}"
        print(f"training {run}", file=sys.stderr)
        flags = ["--train", args.train, "--valid", args.valid, "--out", run, "--seed", str(seed)]
        flags += ["--augment", *(text.format(**sources) for text in texts), *train_flags]
        with run.with_suffix(".log").open("a") as log:
            if subprocess.call([sys.executable, ROOT / "train.py", *flags], stdout=log, stderr=log):
                sys.exit(f"error: that run failed. See {log.name}")
        return run

    with ThreadPoolExecutor(args.jobs) as pool:
        runs = list(pool.map(train, range(len(trials))))
    torch.set_num_threads(1)
    lines = []
    for (texts, seed), run in zip(trials, runs, strict=True):
        # Not best.pt, which was chosen on the clean rows.
        trained = checkpoint.trained(run / "last.pt", torch.device("cpu"))
        wers = [evaluate(trained, everything(open_index([m]))).wer for m in (args.valid, noisy)]
        ms = cost([text.format(**sources) for text in texts], args.valid)
        name = f"none, seed {seed}" if texts == ["none"] else f"`{' '.join(texts)}`"
        lines.append([name, f"{ms:.2f}", *(f"{100 * wer:.1f}" for wer in wers)])
    table(["Entry", "Cost, ms for 1 s of audio", "WER clean, %", "WER noisy, %"], lines)


if __name__ == "__main__":
    main()
