"""Seconds of audio trained a second, beside other toolkits' Conformers of the same size.

    python bench/step.py [--preset small] [--batch-seconds 146 ...] [--no-compile]

Every model gets the same batch of random log-mels. Ours has its default optimizer, Muon, and also
pays for intermediate CTC. The peers have fused AdamW. On a CPU with bfloat16, each is tried in that
and in float32. Each has a process of its own, for its memory and its start, and they take their
steps in turn, so that a machine's drift reaches all alike.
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

import train
from config import PRESETS, Config
from harness.machine import has_bfloat16, speed_up_uncompiled
from model import MELS

VOCABULARY, DROPOUT = 256, 0.1
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
PRECISIONS = ["bf16"] if has_bfloat16(DEVICE) else ["fp16"] if ON_GPU else []
if not ON_GPU:
    PRECISIONS.append("fp32")


def seconds(work: Callable[[], object], repeats: int = 5 if ON_GPU else 1) -> float:
    wait = torch.cuda.synchronize if ON_GPU else bool
    wait()
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    return (time.perf_counter() - began) / repeats


def matrix_peak(precision: str) -> float:
    """Operations a second, in the best of several large products."""
    size = 8192 if ON_GPU else 1536
    x = torch.randn(size, size, device=DEVICE, dtype=DTYPES[precision])
    return 2 * size**3 / min(seconds(lambda: x @ x) for _ in range(6))


class Contender:
    def __init__(self, name: str, precision: str, way: str, preset: str) -> None:
        torch.set_flush_denormal(True)
        torch._dynamo.config.recompile_limit = 64
        encoder = peers.ENCODERS[name](*PRESETS[preset][:3], DROPOUT)
        self.model = peers.on_features(encoder, VOCABULARY)
        self.autocast = torch.autocast(DEVICE.type, DTYPES[precision], enabled=precision != "fp32")
        self.model.to(DEVICE)
        if name == "plainasr":
            settings = Config(optimizer="muon", lr=1e-4, precision=precision)
            self.optimizers = train.make_optimizers(self.model, settings)
        else:
            self.optimizers = [torch.optim.AdamW(self.model.parameters(), fused=True)]
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = 1e-4
        if name == "plainasr" and "compiled" not in way:  # as train.py does, until the process ends
            self.sped_up = speed_up_uncompiled([self.model], settings)
            self.sped_up.__enter__()
        for block in self.model.encoder.blocks if "compiled" in way else ():
            block.compile(dynamic=False)

    def losses(self) -> torch.Tensor:
        with self.autocast:
            _, terms = self.model(*self.inputs, *self.targets)
        return sum(terms.values())

    def step(self) -> None:
        self.losses().sum().backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def blocks(self) -> None:
        """Forward and backward with no stem, head, loss or optimizer."""
        with (
            patch.object(self.model.encoder.stem, "forward", lambda *_, **__: self.stemmed),
            self.autocast,
        ):
            states, _ = self.model.encoder(*self.inputs)
        states.sum().backward()
        for optimizer in self.optimizers:
            optimizer.zero_grad()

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


@cache
def contender(name: str, precision: str, way: str, preset: str, folder: str) -> Contender:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # NeMo logs to the standard output
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=folder)  # a cold start
    made = Contender(name, precision, way, preset)
    made.resident_before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return made


def call(who: tuple, method: str, *arguments: object) -> object:
    return getattr(contender(*who), method)(*arguments)


def compare(
    processes: dict[tuple, ProcessPoolExecutor], rows: int, steps: int, at_once: int
) -> None:
    def ask(who: tuple, method: str, *arguments: object) -> object:
        return processes[who].submit(call, who, method, *arguments).result()

    def start(who: tuple) -> object:
        try:
            return ask(who, "start", rows)
        except Exception as error:  # a peer that does not compile, or does not fit
            if who == next(iter(processes)):
                raise
            print(f"Left out {who[:3]}: {str(error).strip()[:200]!r}")
            processes.pop(who).shutdown()  # which gives its memory back

    with ThreadPoolExecutor(at_once) as threads:
        everyone = list(processes)
        starts = dict(zip(everyone, threads.map(start, everyone), strict=True))
    turns: dict[tuple, list] = {who: [] for who in processes}
    peaks: dict[str, list] = {precision: [] for precision in PRECISIONS}
    for _ in range(steps):
        for precision in PRECISIONS:
            peaks[precision].append(matrix_peak(precision))
        for who in turns:
            turns[who].append(ask(who, "turn"))
    peak, lines = {name: statistics.median(each) for name, each in peaks.items()}, []
    for who, times in turns.items():
        (step, blocks), found = map(statistics.median, zip(*times, strict=True)), starts[who]
        lines.append(
            [
                ", ".join(filter(None, [who[0], who[2]])),
                who[1],
                f"{found['parameters'] / 1e6:.1f}",
                f"{found['audio'] / step:,.0f}",
                f"{found['audio'] / blocks:,.0f}",
                f"{found['peak'] / 2**20:,.0f}",
                f"{found['first']:.1f}",
                f"{found['operations'] / step / peak[who[1]]:.0%}",
            ]
        )
    ours = next(iter(processes))
    shown = ", ".join(f"{each / 1e9:,.0f} in {name}" for name, each in peak.items())
    print(f"\n{ours[3]}, {rows} utterances of 12 s. The matrix peak in GFLOP/s is {shown}.")
    header = "Model|Precision|Parameters, M|Audio seconds a second|Blocks alone|Peak MiB"
    table([*header.split("|"), "First step, s", "Share of the peak"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="small", choices=PRESETS)
    parser.add_argument("--batch-seconds", type=float, nargs="+", default=[146])
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--at-once", type=int, default=1, help="how many start and compile")
    parser.add_argument("--only", nargs="+", choices=peers.ENCODERS, default=peers.ENCODERS)
    args = parser.parse_args()
    print(f"{torch.get_num_threads()} threads; {machine()}")
    if peers.MISSING:
        print("Not installed:", ", ".join(peers.MISSING))
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        processes = {
            (name, precision, way, args.preset, folder): ProcessPoolExecutor(1, spawn)
            for name in dict.fromkeys(["plainasr", *args.only])
            for precision in PRECISIONS
            for way in ([""] if args.no_compile else ["", "compiled"])
        }
        for batch_seconds in sorted(args.batch_seconds):
            compare(processes, max(1, round(batch_seconds / 12)), args.steps, args.at_once)
        for process in processes.values():
            process.shutdown()


if __name__ == "__main__":
    main()
