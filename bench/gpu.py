"""Every GPU check and benchmark in under ten minutes, with the tables for docs/results.md.

    python bench/gpu.py MANIFEST

The manifest names some hours of real WAV or FLAC files. Each part has a share of the time. One
that fails or overruns is named at the end, with the command that runs it alone.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from common import ROOT, machine


def parts(manifest: Path) -> list[tuple[int, list[str]]]:
    """Seconds allowed, and Python's arguments."""
    step = ["bench/step.py", "--steps", "3", "--batch-seconds", "80", "320"]
    whole = ["--train", str(manifest), "--preset", "medium", "--batch-seconds", "320"]
    return [
        (140, ["-m", "pytest", "-q", "-n", "4", "tests/test_gpu.py"]),
        (150, [*step, "--preset", "medium"]),
        (210, [*step, "960", "--preset", "large"]),
        (80, ["bench/whole_run.py", *whole, "--compile", "off"]),
    ]


def outcome(seconds: int, arguments: list[str]) -> str:
    process = subprocess.Popen([sys.executable, "-u", *arguments], cwd=ROOT, start_new_session=True)
    try:
        return "failed" if process.wait(seconds) else "done"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)  # its children hold the card too
            process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    manifest = parser.parse_args().manifest.resolve()
    if not torch.cuda.is_available():
        sys.exit("error: torch sees no GPU. On a CPU, run bench/step.py and bench/whole_run.py.")
    lines = []
    for seconds, arguments in parts(manifest):
        began = time.perf_counter()
        ended = outcome(seconds, arguments)
        lines.append((ended, time.perf_counter() - began, shlex.join(arguments)))
    print(f"\n{machine()}")
    for ended, seconds, arguments in lines:
        print(f"{ended}, {seconds:.0f} s: python {arguments}")
    sys.exit(any(ended != "done" for ended, _, _ in lines))


if __name__ == "__main__":
    main()
