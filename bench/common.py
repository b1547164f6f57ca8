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


def sample(manifest: Path, count: int) -> list[Any]:
    """Rows spread evenly over the manifest."""
    from corpus.index import open_index
    from corpus.selection import everything

    return everything(open_index([manifest])).sample(count)


def emissions(
    run: str, rows: Sequence[Any], afresh: bool = False, snr: float = 0
) -> tuple[Any, list[Any]]:
    """A model's tokenizer, and its log-probabilities for each row, which are cached.

    With `snr`, white noise is added, that many dB under the speech.
    """
    import torch

    import audio
    import checkpoint
    from runtime import files

    trained = checkpoint.trained(run, torch.device("cpu"))

    def build(folder: Path) -> None:
        torch.manual_seed(0)
        waves = (audio.read(row.clip) for row in rows)
        if snr:
            waves = (x + torch.randn_like(x) * x.std() * 10 ** (-snr / 20) for x in waves)
        heard = (trained.model.hear(wave[None], torch.tensor([len(wave)])) for wave in waves)
        torch.save([each.log_probs[0] for each in heard], folder / "emissions.pt")
        (folder / "meta.json").touch()

    stamp = files.stamp([Path(run, checkpoint.BEST), run])
    name = [run, [row.clip for row in rows]] + [snr] * bool(snr)
    folder = files.cached(name, stamp, build, lambda _: not afresh)
    return trained.tokenizer, [each.numpy() for each in torch.load(folder / "emissions.pt")]


def halves(rows: Sequence[Any], heard: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Texts with their emissions: of every other speaker to choose on, and the rest to report."""
    from text import Normalizer

    speakers = sorted({row.speaker for row in rows})
    found: tuple[list[Any], list[Any]] = [], []
    for row, log_probs in zip(rows, heard, strict=True):
        found[speakers.index(row.speaker) % 2].append((Normalizer()(row.text), log_probs))
    return found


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
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.PIPE, cwd=ROOT)
    output = process.stdout.read().decode()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"error: {words[0]} failed")
    return output, time.perf_counter() - began, usage.ru_maxrss / 1024
