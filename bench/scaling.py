"""Training and validation on N ranks against one, beside what N independent processes reach.

    python bench/scaling.py [--ranks 2] [flags for train.py, such as --preset medium]

The independent processes are the machine's limit: each is the one-rank run, and they share only
caches and memory. On a CPU each rank has one thread. With GPUs, each has its own card.
Two costs that a real run hardly feels would swamp so short a one, and are left out: each shape's
first step, and drawing the curves, which is held to a small share of the time.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from common import machine, table

import train
from extras import synth
from harness import monitor, scoring
from processes import RANK


def timed_run(flags: list[str]) -> None:
    """In a child process: train.py, with a clock on its loop and its validation."""
    spent, evaluate, step, marks, met = {}, scoring.evaluate, train.train_step, [], set()

    def timed_step(model, micro_batches, *rest):
        metrics, batch = step(model, micro_batches, *rest), micro_batches[0].global_batch
        marks.append((time.perf_counter(), batch.seconds, batch.bucket in met))
        met.add(batch.bucket)
        return metrics

    def timed_evaluate(trained, valid, *rest):
        began = time.perf_counter()
        results = evaluate(trained, valid, *rest)
        spent["validation"] = 3600 * valid.hours / (time.perf_counter() - began)
        return results

    train.train_step, scoring.evaluate = timed_step, timed_evaluate
    monitor.draw_curves = lambda *_: None
    train.main(["--augment-ramp", "0.001", *flags])  # so that the effects have begun
    usual = [
        (seconds, ended - began)
        for (began, _, _), (ended, seconds, is_met) in itertools.pairwise(marks)
        if is_met
    ]
    spent["training"] = sum(audio for audio, _ in usual) / sum(clock for _, clock in usual)
    if RANK == 0:
        print(json.dumps(spent))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--ranks", type=int, default=max(2, torch.cuda.device_count()))
    parser.add_argument("--rounds", type=int, default=3, help="their median is shown")
    parser.add_argument("--rows", type=int, default=600, help="of synthetic speech to make")
    args, flags = parser.parse_known_args()
    on_gpu = torch.cuda.is_available()
    everyone = ",".join(map(str, range(torch.cuda.device_count())))
    cards = os.environ.get("CUDA_VISIBLE_DEVICES", everyone).split(",")
    with tempfile.TemporaryDirectory() as folder:
        corpus, valid = map(str, synth.make_corpus(Path(folder), args.rows, args.rows))
        usual = ["--max-steps", "300" if on_gpu else "80", "--valid-every", "1000"]
        usual += ["--batch-seconds", str(160 * args.ranks)] * on_gpu  # a CPU has the default
        usual += ["--train", *[corpus] * 10, "--valid", *[valid] * (20 if on_gpu else 2)]

        def speeds(jobs: int, count: int) -> dict[str, float]:
            processes = []
            for job in range(jobs):
                words = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
                words += [f"--nproc-per-node={count}", __file__, "child", *usual, *flags]
                words += ["--out", tempfile.mkdtemp(dir=folder)]
                more = {"OMP_NUM_THREADS": "1", "PLAINASR_CACHE": folder}
                more |= {"CUDA_VISIBLE_DEVICES": cards[job]} if on_gpu and jobs > 1 else {}
                pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
                processes.append(subprocess.Popen(words, env=os.environ | more, **pipes))
            outputs = [process.communicate() for process in processes]
            if any(process.returncode for process in processes):
                sys.exit("".join(err for _, err in outputs))
            results = [json.loads(out.splitlines()[-1]) for out, _ in outputs]
            return {part: sum(result[part] for result in results) for part in results[0]}

        rounds = [
            [speeds(1, 1), speeds(args.ranks, 1), speeds(1, args.ranks)] for _ in range(args.rounds)
        ]
    lines = []
    for part in "training", "validation":
        found = [[each[part] for each in tried] for tried in rounds]
        medians = [f"{statistics.median(speeds):,.0f}" for speeds in zip(*found, strict=True)]
        # Each from two runs in a row, as a machine's speed drifts.
        shares = sorted(joined / apart for _, apart, joined in found)
        lines.append([part, *medians, ", ".join(f"{share:.0%}" for share in shares)])
    print(f"seconds of audio a second; {machine()}")
    table(
        ["", "1 rank", f"{args.ranks} independent", f"{args.ranks} ranks", "Share, by round"],
        lines,
    )


if __name__ == "__main__":
    timed_run(sys.argv[2:]) if sys.argv[1:2] == ["child"] else main()
