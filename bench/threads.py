"""Training's speed on free cores, and while other programs keep half of the cores busy.

    python bench/threads.py [--rounds 3]

Each figure is from a real run of `train.py` on synthetic speech, in seconds of audio a second,
without its first steps. The settings take turns, so that a machine's drift reaches all alike.
"Spinning" is how torch's threads wait when they are left to themselves.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import ROOT, machine, table

from extras import synth

MODELS = {
    "The demo": "--layers 3 --width 64 --batch-seconds 16 --max-steps 80",
    "`small`": "--preset small --batch-seconds 40 --max-steps 8",
}
THREADS = {
    "Default": {},
    "One thread": {"OMP_NUM_THREADS": "1"},
    "Spinning": {"GOMP_SPINCOUNT": "300000", "OMP_NUM_THREADS": str(os.cpu_count())},
}


def speed(flags: list[str], environment: dict[str, str], busy_cores: int) -> float:
    spin = [sys.executable, "-c", "while True: pass"]
    others = [subprocess.Popen(spin) for _ in range(busy_cores)]
    try:
        with tempfile.TemporaryDirectory() as out:
            words = [sys.executable, ROOT / "train.py", *flags, "--out", out]
            subprocess.run(words, env=os.environ | environment, capture_output=True, check=True)
            lines = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
    finally:
        for other in others:
            other.kill()
    speeds = [line["audio_per_second"] for line in lines if "audio_per_second" in line]
    return statistics.harmonic_mean(speeds[len(speeds) // 4 :])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    def line(name: str, flags: list[str], busy_cores: int) -> list[str]:
        rounds = [
            [speed(flags, environment, busy_cores) for environment in THREADS.values()]
            for _ in range(args.rounds)
        ]
        medians = map(statistics.median, zip(*rounds, strict=True))
        return [name, str(busy_cores), *(f"{each:,.0f}" for each in medians)]

    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        corpus, valid = map(str, synth.make_corpus(Path(folder), 200, 2))
        flags = ["--train", corpus, "--valid", valid, "--device", "cpu", "--log-every", "2"]
        flags += ["--augment-ramp", "0.001"]  # so that every effect has begun
        lines = (
            line(name, [*flags, *size.split()], busy_cores)
            for name, size in MODELS.items()
            for busy_cores in (0, (os.cpu_count() or 2) // 2)
        )
        table(["Model", "Busy cores", *THREADS], lines)


if __name__ == "__main__":
    main()
