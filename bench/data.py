"""Start-up, memory, planning, padding and reading, at one and ten million utterances. Linux only.

    python bench/data.py [start] [short] [plan] [padding] [loader] [--rows 1000000 10000000]

`start` is read speech: LibriSpeech's durations and sentences, repeated, and 100 utterances to a
speaker. `short` is the hold-out's hard case: ten commands of 0.5 to 1.5 s, with no speakers. Nearly
every utterance then has the text and length of a validation utterance, and only its sound tells
them apart.

The audio is not real. Each utterance is a stretch of its own in at most 20 hours of white noise
(1.2 GB), which stays in the page cache, so reading is faster than it would be from a corpus of this
size. Stretches overlap, and up to about a tenth are skipped for overlapping a validation utterance.

`sampler` runs Lhotse and SpeechBrain too, where installed. `loader` reads real speech.
"""

import argparse
import importlib.util
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import soundfile
import torch
from common import ROOT, corpus_file, machine, sample, table

import audio
import augment
import data
import manifest
from harness.corpus import open_corpus
from harness.fingerprints import FingerprintSet
from harness.hold_out import History, load_unless_held_out
from harness.layout import METRICS
from harness.summary import waste
from model import SAMPLE_RATE, Framing
from text import Normalizer, train_tokenizer

BATCH_SECONDS = 320
RECORDINGS, RECORDING_SECONDS = 1200, 60
COMMANDS = "yes no up down left right on off stop go".split()


def durations(rows: int) -> np.ndarray:
    real = np.loadtxt(corpus_file("librispeech/train-clean-100_durations.txt"))
    return real if rows == len(real) else np.random.default_rng(0).choice(real, rows)


def sentences(rows: int):
    """Each utterance's seconds, and its other fields as JSON."""
    text = Normalizer()(corpus_file("librispeech/lm_sentences.txt").read_text("utf-8"))
    for number, seconds in enumerate(durations(rows).tolist()):
        start = number * 211 % (len(text) - 500)
        said = text[start : start + int(14 * seconds)]
        yield seconds, f'"text": "{said}", "speaker": "{number // 100}"'


def commands(rows: int):
    rng = np.random.default_rng(0)
    lengths, words = rng.integers(50, 151, rows) / 100, rng.integers(len(COMMANDS), size=rows)
    for seconds, word in zip(lengths.tolist(), words.tolist(), strict=True):
        yield seconds, f'"text": "{COMMANDS[word]}"'


def corpus(folder: Path, rows: int, kind=sentences) -> Path:
    for number in range(min(rows, RECORDINGS)):
        if not (recording := folder / f"{number}.wav").exists():
            size = RECORDING_SECONDS * SAMPLE_RATE
            noise = np.random.default_rng(number).integers(-8000, 8000, size, np.int16)
            soundfile.write(recording, noise, SAMPLE_RATE, "PCM_U8")
    if not (path := folder / f"{kind.__name__}-{rows}.jsonl").exists():
        places = np.random.default_rng(1).random(rows).tolist()
        with path.open("w", encoding="utf-8") as file:
            for number, (seconds, rest) in enumerate(kind(rows)):
                offset = places[number] * (RECORDING_SECONDS - seconds)
                clip = f'"audio_filepath": "{number % RECORDINGS}.wav", "offset": {offset:.3f}'
                file.write(f'{{{clip}, "duration": {seconds}, {rest}}}\n')
    return path


def private_megabytes(pid: int) -> float:
    try:
        return int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) / 1024
    except (OSError, IndexError):
        return 0


def watched(words: list, most_seconds: float, until: Path | None = None) -> tuple[str, float, str]:
    """Seconds until the file `until` grows, the largest process's peak RssAnon, and the output."""
    began, peak, seconds = time.perf_counter(), 0.0, ""
    size = until.stat().st_size if until and until.exists() else 0
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, *map(str, words)], stdout=log, stderr=log)
        while process.poll() is None:
            children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
            peak = max(peak, *map(private_megabytes, [process.pid, *children]))
            if not seconds and until and until.exists() and until.stat().st_size > size:
                seconds = f"{time.perf_counter() - began:.1f}"
                process.terminate()
            if not seconds and time.perf_counter() > began + most_seconds:
                process.kill()
                process.wait()
                return f"over {most_seconds:g}", peak, ""
            time.sleep(0.02)
        log.seek(0)
        output = log.read()
    if process.returncode:
        sys.exit(output)
    return seconds, peak, output


def starts(folder: Path, sizes: list[int], kind, most_seconds: float):
    """From the command to the end of its first step, with the same model and batch at each size."""
    for rows in [1000, *sizes]:
        out = folder / f"run-{kind.__name__}-{rows}"
        words = [ROOT / "train.py", "--train", corpus(folder, rows, kind), "--out", out]
        words += ["--preset", "tiny", "--tokens", "bpe", "--vocab-size", 256]
        words += ["--batch-seconds", 60, "--log-every", 1, "--device", "cpu"]
        times, peaks, trained = ["", "", ""], ["", "", ""], ""
        for turn, workers in enumerate([1, 1, 4]):
            command = [*words, "--workers", workers]
            times[turn], peak, output = watched(command, most_seconds, out / METRICS)
            peaks[turn] = f"{peak:,.0f}"
            if not output:
                break
            trained = json.loads((out / METRICS).read_text().splitlines()[0])["rows_by_rank"][0]
        weighted = out.with_name(f"{out.name}-weighted")
        command = [*words, "--workers", 1, "--train-weights", 3, "--out", weighted]
        peak = watched(command, most_seconds, weighted / METRICS)[1]
        yield [f"{rows:,}", *times[:2], *peaks, f"{peak:,.0f}", trained]


def our_sampler(path: Path, batch_seconds: float = BATCH_SECONDS) -> data.BucketSampler:
    rows = manifest.everything(open_corpus([path]))
    return data.BucketSampler(rows, batch_seconds, augment.parse(["speed"]), 0)


def reader(sampler: data.BucketSampler, tokenizer=None) -> data.TrainingSet:
    load = partial(load_unless_held_out, held_out=FingerprintSet(History().trained_on))
    return data.TrainingSet(sampler, tokenizer, Framing(1280), load=load)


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
        ours, times, memory = our_sampler(path), [], []
        for epoch in range(4):
            began = time.perf_counter()
            ours.epoch(epoch)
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


def plans(folder: Path, sizes: list[int], most_seconds: float):
    peers = [name for name in ("Lhotse", "SpeechBrain") if importlib.util.find_spec(name.lower())]
    for name, rows in [("plainasr", rows) for rows in sizes] + [(name, sizes[0]) for name in peers]:
        open_corpus([path := corpus(folder, rows)])
        late, peak, output = watched([__file__, "child", name, path, rows], most_seconds)
        if late:
            yield [name, f"{rows:,}", late, "", ""]
            continue
        seconds, before, growth = map(float, output.splitlines()[-1].split())
        grown = "" if np.isnan(growth) else f"{growth:.0f}"
        yield [name, f"{rows:,}", f"{seconds:.2f}", f"{peak - before:,.0f}", grown]


def padding(folder: Path):
    for seconds in 60, BATCH_SECONDS, 670:
        sampler = our_sampler(corpus(folder, 28_539), seconds)
        yield [seconds, len(sampler.boundaries), f"{waste(reader(sampler))[1]:.1%}"]


def loader(folder: Path):
    """One worker's reading, held to one core, against a loop of `soundfile.read` with no delay."""
    from commands import shards

    rows = sample(corpus_file("librispeech/train-clean-5.jsonl"), 127)
    for number, row in enumerate(rows):
        wave = audio.read(row.clip)
        soundfile.write(folder / f"s{number}.flac", wave.numpy(), 16000)
        soundfile.write(folder / f"s{number}.mp3", audio.resample(wave, 1, 3).numpy(), 48000)
    for suffix in "flac", "mp3":
        renamed = (row._replace(path=f"s{n}.{suffix}").fields() for n, row in enumerate(rows))
        manifest.write(folder / f"{suffix}.jsonl", renamed)
    shards.write(open_corpus([folder / "flac.jsonl"]), folder / "tars")
    tokenizer = train_tokenizer([row.text for row in rows], {}, "bpe", 256, Normalizer())
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    open_audio = audio.open_audio

    def bare(suffix: str) -> None:
        for number in range(len(rows)):
            soundfile.read(folder / f"s{number}.{suffix}", dtype="float32")

    def ours(sampler: data.BucketSampler, delay: float) -> None:
        dataset, count = reader(sampler, tokenizer), len(sampler.epoch(0).starts)
        slowly = (lambda clip: time.sleep(delay) or open_audio(clip)) if delay else open_audio
        with patch.object(audio, "open_audio", slowly):
            for global_batch in itertools.islice(sampler.batches(0, 0), count):
                dataset[global_batch]

    def speed(job, *arguments) -> float:
        began = time.perf_counter()
        job(*arguments)
        return sum(row.duration for row in rows) / (time.perf_counter() - began)

    for name, path, suffix in (
        ("FLAC", "flac.jsonl", "flac"),
        ("MP3, 48 kHz", "mp3.jsonl", "mp3"),
        ("tars", "tars", "flac"),
    ):
        sampler = our_sampler(folder / path)
        tries = [
            [speed(bare, suffix), speed(ours, sampler, 0), speed(ours, sampler, 0.01)]
            for _ in range(5)
        ]
        limit, *reached = np.median(tries, 0)
        yield [name, f"{limit:,.0f}", *(f"{each:,.0f} ({each / limit:.0%})" for each in reached)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["start", "short", "plan", "padding", "loader"])
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--most-seconds", type=float, default=900, help="to wait for one start")
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        folder, os.environ["PLAINASR_CACHE"] = Path(name), name
        for part, kind in ("start", sentences), ("short", commands):
            if part in args.parts:
                header = [f"Utterances of {kind.__name__}", "First start, s", "Restart, s"]
                header += ["MiB, first start", "Restart", "With 4 workers"]
                header += ["With --train-weights 3", "Utterances in step 1"]
                table(header, starts(folder, args.rows, kind, args.most_seconds))
        if "plan" in args.parts:
            header = ["Planner", "Rows", "An epoch, s", "Peak MiB added", "Growth in 2 more epochs"]
            table(header, plans(folder, args.rows, args.most_seconds))
        if "padding" in args.parts:
            table(["--batch-seconds", "Shapes", "Padding, with filler"], padding(folder))
        if "loader" in args.parts:
            table(["Times real time", "soundfile", "A worker", "With 10 ms a read"], loader(folder))


if __name__ == "__main__":
    if sys.argv[1:2] == ["child"]:
        plan_in_child(sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]))
    else:
        main()
