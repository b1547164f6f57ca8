"""Start-up, memory, planning, padding and reading, at one and ten million rows.

    python bench/data.py [start] [short] [plan] [padding] [loader] [--rows 1000000 10000000]

Durations and sentences are real: LibriSpeech's, repeated. Rows name stretches of one silent file
through a thousand links. Linux only. `plan` runs Lhotse and SpeechBrain too, where installed.
"""

import argparse
import importlib.util
import itertools
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile
import torch
from common import ROOT, corpus_file, machine, table

import audio
import augment
import data
from config import Config
from corpus import manifest, overlap, split
from corpus.index import open_index
from extras.corpus_tools import shards
from text import Normalizer, train_tokenizer
from training.summary import _waste

BATCH_SECONDS = 320


def durations(rows: int) -> np.ndarray:
    real = np.loadtxt(corpus_file("librispeech/train-clean-100_durations.txt"))
    return real if rows == len(real) else np.random.default_rng(0).choice(real, rows)


def corpus(folder: Path, rows: int) -> Path:
    path = folder / f"{rows}.jsonl"
    if not (folder / "0.wav").exists():
        soundfile.write(folder / "0.wav", np.zeros(30 * 16000), 16000)
        for number in range(1, 1000):
            os.link(folder / "0.wav", folder / f"{number}.wav")
    if not path.exists():
        text = Normalizer()(corpus_file("librispeech/lm_sentences.txt").read_text("utf-8"))
        with path.open("w", encoding="utf-8") as file:
            for number, seconds in enumerate(durations(rows).tolist()):
                start = number * 211 % (len(text) - 500)
                said = text[start : start + int(14 * seconds)]
                row = f'"audio_filepath": "{number % 1000}.wav", "offset": 0, "duration": {seconds}'
                file.write(f'{{{row}, "text": "{said}", "speaker": "{number // 100}"}}\n')
    return path


def private_megabytes(pid: int) -> float:
    try:
        return int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) / 1024
    except (OSError, IndexError):
        return 0


def watched(words: list, until: Path | None = None) -> tuple[float, float, str]:
    """Seconds until the file `until` has a line, the largest process's peak RssAnon, the output."""
    began, peak, seconds = time.perf_counter(), 0.0, 0.0
    size = until.stat().st_size if until and until.exists() else 0
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, *map(str, words)], stdout=log, stderr=log)
        while process.poll() is None:
            children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
            peak = max(peak, *map(private_megabytes, [process.pid, *children]))
            if not seconds and until and until.exists() and until.stat().st_size > size:
                seconds = time.perf_counter() - began
                process.terminate()
            time.sleep(0.02)
        log.seek(0)
        output = log.read()
    if process.returncode:
        sys.exit(output)
    return seconds, peak, output


def start(folder: Path, sizes: list[int]):
    """From the command to the end of its first step, with the same model and batch at each size."""
    for rows in [1000, *sizes]:
        out = folder / f"run-{rows}"
        words = [
            ROOT / "train.py",
            "--train",
            corpus(folder, rows),
            "--out",
            out,
            "--preset",
            "tiny",
            "--tokens",
            "bpe",
        ]
        words += ["--vocab-size", 256, "--batch-seconds", 60, "--log-every", 1, "--device", "cpu"]
        runs = [
            watched([*words, "--workers", workers], out / "metrics.jsonl") for workers in (1, 1, 4)
        ]
        yield [
            f"{rows:,}",
            *(f"{run[0]:.1f}" for run in runs[:2]),
            *(f"{run[1]:,.0f}" for run in runs),
        ]


def short(folder: Path, sizes: list[int]):
    """A first --dry-run with all defaults on AN4's manifest repeated, and its check for overlap."""
    source = corpus_file("an4/train.jsonl")
    text, path = source.read_text("utf-8"), folder / "repeated.jsonl"
    for times in 1, *(math.ceil(rows / text.count("\n")) for rows in sizes):
        with path.open("w", encoding="utf-8") as file:
            file.writelines(itertools.repeat(text, times))
        words = ["--train", path, "--data-root", source.parent, "--out", folder / "dry"]
        began = time.perf_counter()
        _, peak, _ = watched([ROOT / "train.py", *words, "--dry-run", "--device", "cpu"])
        seconds = time.perf_counter() - began
        config = Config(train=(str(path),), data_root=str(source.parent))
        corpus = split.select(config, None, check=False)
        began = time.perf_counter()
        overlap.shared(corpus.train, corpus.valid)
        checking = time.perf_counter() - began
        yield [f"{len(corpus.train.index):,}", f"{seconds:.1f}", f"{checking:.2f}", f"{peak:,.0f}"]


def our_plan(path: Path, batch_seconds: float = BATCH_SECONDS) -> data.Plan:
    index = open_index([path])
    return data.Plan(
        index, np.arange(len(index), dtype=np.int32), augment.parse(["speed"]), 0, batch_seconds
    )


def plan_in_child(name: str, path: Path, rows: int) -> None:
    """Prints the seconds to plan one epoch, once the corpus is loaded, and the memory added."""
    if name == "Lhotse":
        from lhotse import CutSet, MonoCut
        from lhotse.dataset import DynamicBucketingSampler
    if name == "SpeechBrain":
        from speechbrain.dataio.dataset import DynamicItemDataset
        from speechbrain.dataio.sampler import DynamicBatchSampler
    before = private_megabytes(os.getpid())
    if name == "plainasr":
        plan, times, memory = our_plan(path), [], []
        for epoch in range(4):
            began = time.perf_counter()
            plan.epoch(epoch)
            times.append(time.perf_counter() - began)
            memory.append(private_megabytes(os.getpid()))
        return print(np.median(times), before, memory[-1] - memory[1])
    lengths = durations(rows).tolist()
    if name == "Lhotse":
        cuts = CutSet.from_cuts(MonoCut(str(n), 0, seconds, 0) for n, seconds in enumerate(lengths))
        sampler = DynamicBucketingSampler(
            cuts, max_duration=BATCH_SECONDS, num_buckets=16, shuffle=True
        )
    else:
        dataset = DynamicItemDataset(
            {str(n): {"duration": seconds} for n, seconds in enumerate(lengths)}
        )
        sampler = DynamicBatchSampler(
            dataset,
            BATCH_SECONDS,
            num_buckets=16,
            length_func=lambda x: x["duration"],
            shuffle=True,
        )
    began = time.perf_counter()
    sampler.set_epoch(1)
    assert sum(map(len, sampler)) == rows
    print(time.perf_counter() - began, before, "nan")


def plans(folder: Path, sizes: list[int]):
    peers = [name for name in ("Lhotse", "SpeechBrain") if importlib.util.find_spec(name.lower())]
    for name, rows in [("plainasr", rows) for rows in sizes] + [(name, sizes[0]) for name in peers]:
        open_index([path := corpus(folder, rows)])
        _, peak, output = watched([__file__, "child", name, path, rows])
        seconds, before, growth = map(float, output.splitlines()[-1].split())
        yield [
            name,
            f"{rows:,}",
            f"{seconds:.2f}",
            f"{peak - before:,.0f}",
            "" if np.isnan(growth) else f"{growth:.0f}",
        ]


def padding(folder: Path):
    for seconds in 60, BATCH_SECONDS, 670:
        plan = our_plan(corpus(folder, 28_539), seconds)
        yield [seconds, len(plan.edges), f"{_waste(plan, plan.batch_sizes)[1]:.1%}"]


def loader(folder: Path):
    """One worker's reading, held to one core, against a loop of `soundfile.read` with no delay."""
    source = open_index([corpus_file("librispeech/train-clean-5.jsonl")])
    rows = [source[number] for number in range(0, len(source), 12)]
    for number, row in enumerate(rows):
        wave = audio.read(row.clip)
        soundfile.write(folder / f"s{number}.flac", wave.numpy(), 16000)
        soundfile.write(folder / f"s{number}.mp3", audio.resample(wave, 1, 3).numpy(), 48000)
    for suffix in "flac", "mp3":
        manifest.write(
            folder / suffix,
            (row._replace(path=f"s{n}.{suffix}").fields() for n, row in enumerate(rows)),
        )
    shards.write(open_index([folder / "flac"]), folder / "tars")
    tokenizer = train_tokenizer([row.text for row in rows], "", "bpe", 256, Normalizer())
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    opened = audio._opened

    def bare(suffix: str) -> None:
        for number in range(len(rows)):
            soundfile.read(folder / f"s{number}.{suffix}", dtype="float32")

    def ours(plan: data.Plan, delay: float) -> None:
        audio._opened = (lambda clip: time.sleep(delay) or opened(clip)) if delay else opened
        dataset = data.Training(plan, tokenizer, audio.Framing(1280), plan.batch_sizes)
        for update in itertools.islice(plan.updates(0, 0), len(plan.epoch(0).starts)):
            dataset[update]

    def speed(job, *arguments) -> float:
        began = time.perf_counter()
        job(*arguments)
        return sum(row.duration for row in rows) / (time.perf_counter() - began)

    for name, path, suffix in (
        ("FLAC", "flac", "flac"),
        ("MP3, 48 kHz", "mp3", "mp3"),
        ("tars", "tars", "flac"),
    ):
        plan = our_plan(folder / path)
        tries = [
            [speed(bare, suffix), speed(ours, plan, 0), speed(ours, plan, 0.01)] for _ in range(5)
        ]
        limit, *reached = np.median(tries, 0)
        yield [name, f"{limit:,.0f}", *(f"{each:,.0f} ({each / limit:.0%})" for each in reached)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["start", "short", "plan", "padding", "loader"])
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        folder, os.environ["PLAINASR_CACHE"] = Path(name), name
        if "start" in args.parts:
            table(
                [
                    "Rows",
                    "First start, s",
                    "Restart, s",
                    "Peak MiB, first",
                    "Restart",
                    "With 4 workers",
                ],
                start(folder, args.rows),
            )
        if "short" in args.parts:
            table(["Rows", "Seconds", "Checking overlap", "Peak MiB"], short(folder, args.rows))
        if "plan" in args.parts:
            table(
                ["Planner", "Rows", "An epoch, s", "Peak MiB added", "Growth over 2 more epochs"],
                plans(folder, args.rows),
            )
        if "padding" in args.parts:
            table(["--batch-seconds", "Shapes", "Padding, with filler"], padding(folder))
        if "loader" in args.parts:
            table(["Times real time", "soundfile", "A worker", "With 10 ms a read"], loader(folder))


if __name__ == "__main__":
    plan_in_child(sys.argv[2], Path(sys.argv[3]), int(sys.argv[4])) if sys.argv[1:2] == [
        "child"
    ] else main()
