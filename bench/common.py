"""What the benchmarks share. Importing it makes the project's modules importable."""

import os
import platform
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # ahead of this folder, where some scripts have the same names


def corpus_file(name: str) -> Path:
    path = Path(os.environ.get("PLAINASR_DATA", "")) / name
    if not path.exists():
        sys.exit(f"error: this needs {name} in the folder PLAINASR_DATA. See docs/results.md.")
    return path.resolve()


def sample(path: Path, count: int) -> list[Any]:
    """Utterances spread evenly over a manifest."""
    import manifest
    from harness.corpus import open_corpus

    return list(manifest.everything(open_corpus([path])).sample(count))


def table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> None:
    """Print Markdown, a line as soon as it is known."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for line in lines:
        print(f"| {' | '.join(map(str, line))} |", flush=True)


def machine() -> str:
    import torch

    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return f"{os.cpu_count()} {platform.machine()} cores{gpu}, torch {torch.__version__}"


def child(*words: object) -> tuple[str, float, float]:
    """Run Python with these arguments: its output, its seconds and its peak resident MiB."""
    began, env = time.perf_counter(), os.environ | {"PYTHONPATH": str(ROOT)}
    process = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.PIPE, env=env)
    output = process.stdout.read().decode()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"error: {words[0]} failed")
    return output, time.perf_counter() - began, usage.ru_maxrss / 1024
