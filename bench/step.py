"""Seconds of audio trained a second, beside other toolkits' Conformers of the same size.

    python bench/step.py [--preset small] [--batch-seconds 60 ...] [--no-compile]

Every model gets the same batch of random log-mels, precision and fused AdamW. Each has a process
of its own, for its memory and its start, and they take their steps in turn, so that a machine's
drift reaches all alike. Ours also pays for intermediate CTC, which the peers do not have.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache
from unittest.mock import patch

import peers
import torch
from common import machine, table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from config import PRESETS
from model import MELS, Model
from training.muon import Muon

VOCABULARY, DROPOUT = 256, 0.1
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
HALF = torch.float16 if ON_GPU and not torch.cuda.is_bf16_supported(False) else torch.bfloat16
DTYPE = HALF if ON_GPU else torch.float32


def seconds(work: Callable[[], object], repeats: int = 5 if ON_GPU else 1) -> float:
    wait = torch.cuda.synchronize if ON_GPU else bool
    wait()
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    return (time.perf_counter() - began) / repeats


def matrix_peak() -> float:
    """Operations a second, in the best of several large products."""
    size = 8192 if ON_GPU else 1536
    x = torch.randn(size, size, device=DEVICE, dtype=DTYPE)
    return 2 * size**3 / min(seconds(lambda: x @ x) for _ in range(6))


class Contender:
    def __init__(self, name: str, compiled: bool, preset: str) -> None:
        torch.set_flush_denormal(True)
        torch._dynamo.config.recompile_limit = 64
        self.model = Model(peers.ENCODERS[name](*PRESETS[preset][:3], DROPOUT), VOCABULARY)
        self.optimizer = torch.optim.AdamW(self.model.to(DEVICE).parameters(), 1e-4, fused=True)
        for block in self.model.encoder.blocks if compiled else ():
            block.compile(dynamic=False)

    def losses(self) -> torch.Tensor:
        with torch.autocast(DEVICE.type, HALF, enabled=ON_GPU):
            return self.model(self.inputs, *self.targets)

    def step(self) -> None:
        self.losses().sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def blocks(self) -> None:
        """Forward and backward with no stem, head, loss or optimizer."""
        with (
            patch.object(self.model.encoder.stem, "forward", lambda *_, **__: self.stemmed),
            torch.autocast(DEVICE.type, HALF, enabled=ON_GPU),
        ):
            states, _ = self.model.encoder(*self.inputs)
        states.sum().backward()
        self.optimizer.zero_grad()

    def start(self, rows: int) -> dict[str, float]:
        lengths = torch.linspace(1200, 1130, rows).long()
        self.inputs = torch.randn(rows, 1200, MELS, device=DEVICE), lengths
        tokens = torch.randint(1, VOCABULARY, (rows, 60), device=DEVICE)
        self.targets = tokens, torch.full((rows,), 60)
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()
        hook = self.model.encoder.stem.register_forward_hook(self._keep)
        first = seconds(self.step, 1)
        hook.remove()
        self.step()
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peak = torch.cuda.max_memory_allocated() if ON_GPU else resident - self.resident_before
        self.blocks()
        with (
            torch.compiler.set_stance("force_eager"),
            sdpa_kernel(SDPBackend.MATH),
            FlopCounterMode(display=False) as counter,
        ):
            self.losses()
        torch.cuda.empty_cache()  # the others need the card too
        return {
            "first": first,
            "peak": peak,
            "operations": 3 * counter.get_total_flops(),  # backward is twice forward
            "parameters": sum(weight.numel() for weight in self.model.parameters()),
            "audio": lengths.sum().item() / 100,
        }

    def _keep(self, stem: object, inputs: object, output: object) -> None:
        def leaf(x: torch.Tensor) -> torch.Tensor:
            return x.detach().requires_grad_(x.requires_grad)

        self.stemmed = tree_map_only(torch.Tensor, leaf, output)

    def turn(self) -> tuple[float, float]:
        if ON_GPU:
            self.step()  # it takes its memory back
        times = seconds(self.step), seconds(self.blocks)
        torch.cuda.empty_cache()
        return times

    def muon(self) -> float:
        """What Muon takes for the blocks' matrices, over what AdamW takes for them."""
        matrices = [each for each in self.model.encoder.blocks.parameters() if each.ndim == 2]
        for matrix in matrices:
            matrix.grad = torch.randn_like(matrix)
        both = Muon([{"params": matrices}]), torch.optim.AdamW(matrices, 0, fused=True)
        both[0].found_inf = torch.zeros((), device=DEVICE)
        muon, adamw = (min(seconds(each.step) for _ in range(3)) for each in both)
        return muon - adamw


@cache
def contender(name: str, compiled: bool, preset: str, folder: str) -> Contender:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # NeMo logs to the standard output
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=folder)  # a cold start
    made = Contender(name, compiled, preset)
    made.resident_before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return made


def call(who: tuple, method: str, *arguments: object) -> object:
    return getattr(contender(*who), method)(*arguments)


def compare(processes: dict[tuple, ProcessPoolExecutor], rows: int, steps: int) -> None:
    def ask(who: tuple, method: str, *arguments: object) -> object:
        return processes[who].submit(call, who, method, *arguments).result()

    def start(who: tuple) -> object:
        try:
            return ask(who, "start", rows)
        except Exception as error:  # a peer that does not compile, or does not fit
            print(f"Left out {who[:2]}: {str(error).strip()[:200]!r}")

    # Compiling is most of the time, so a large machine starts several at once.
    with ThreadPoolExecutor(max(1, os.cpu_count() // 4) if ON_GPU else 1) as pool:
        starts = dict(zip(processes, pool.map(start, processes), strict=True))
    turns: dict[tuple, list] = {who: [] for who in processes if starts[who]}
    peaks = []
    for _ in range(steps):
        peaks.append(matrix_peak())
        for who in turns:
            turns[who].append(ask(who, "turn"))
    peak, lines = statistics.median(peaks), []
    for who, times in turns.items():
        (step, blocks), found = map(statistics.median, zip(*times, strict=True)), starts[who]
        lines.append(
            [
                who[0] + ", compiled" * who[1],
                f"{found['parameters'] / 1e6:.1f}",
                f"{found['audio'] / step:,.0f}",
                f"{found['audio'] / blocks:,.0f}",
                f"{found['peak'] / 2**20:,.0f}",
                f"{found['first']:.1f}",
                f"{found['operations'] / step / peak:.0%}",
            ]
        )
    ours = next(iter(processes))
    print(f"\n{ours[2]}, {rows} rows of 12 s; the matrix peak is {peak / 1e9:,.0f} GFLOP/s")
    header = "Model|Parameters, M|Audio seconds a second|Blocks alone|Peak MiB|First step, s"
    table([*header.split("|"), "Share of the peak"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="small", choices=PRESETS)
    parser.add_argument("--batch-seconds", type=float, nargs="+", default=[60])
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--only", nargs="+", choices=peers.ENCODERS, default=peers.ENCODERS)
    args = parser.parse_args()
    print(f"{DTYPE}, {torch.get_num_threads()} threads; {machine()}")
    if peers.MISSING:
        print("Not installed:", ", ".join(peers.MISSING))
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        processes = {
            (name, compiled, args.preset, folder): ProcessPoolExecutor(1, spawn)
            for name in dict.fromkeys(["plainasr", *args.only])
            for compiled in ([False] if args.no_compile else [False, True])
        }
        for batch_seconds in sorted(args.batch_seconds):
            compare(processes, max(1, round(batch_seconds / 12)), args.steps)
        ours = next(iter(processes))
        muon = processes[ours].submit(call, ours, "muon").result()
        print(f"\nMuon in place of AdamW adds {1000 * muon:.1f} ms to an update of any batch.")
        for process in processes.values():
            process.shutdown()


if __name__ == "__main__":
    main()
