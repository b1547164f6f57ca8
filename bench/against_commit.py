"""A whole run of `train.py`, beside the same run at another commit.

    python bench/against_commit.py COMMIT --train MANIFEST [--keep FOLDER] [other flags of train.py]

The two start together, with one thread each, so that a machine's drift reaches both alike. The time
is the processor's, from the start of Python to the last checkpoint, with validation and any worker.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from common import ROOT, machine, table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("commit")
    parser.add_argument("--keep", type=Path, help="a new folder for the two runs")
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", args.commit])
        subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
        runs, started = args.keep or Path(scratch, "runs"), {}
        for name, code in (args.commit, Path(scratch)), ("now", ROOT):
            command = [sys.executable, code / "train.py", *flags, "--out", runs / name]
            started[name] = subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"})
        lines = []
        for name, process in started.items():
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit(f"error: the run of {name} failed")
            metrics = (runs / name / "metrics.jsonl").read_text().splitlines()
            last = [line for line in map(json.loads, metrics) if "wer" in line][-1]
            minutes, peak = (usage.ru_utime + usage.ru_stime) / 60, usage.ru_maxrss / 1024
            lines.append(
                [name, last["step"], f"{minutes:.1f}", f"{peak:,.0f}", f"{last['wer']:.2%}"]
            )
    print(machine())
    table(["Code", "Steps", "Minutes", "Peak MiB", "Last validation WER"], lines)


if __name__ == "__main__":
    main()
