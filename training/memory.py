"""How many rows one device holds at once, found before step 1 by trying the worst batches.

Accumulation makes up the rest of an update, so memory never changes what is learnt.
"""

import math
import platform
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import augment
from audio import FRAME_RATE, HOP_SAMPLES, Framing
from console import UserError, say
from data import Batch, Plan, Utterance, collate, split
from model import Model
from runtime import ranks
from training import saving
from training.resume import Start
from training.run import Run, State

_CPU_MICRO_SECONDS = 120  # a few GB for the largest preset, and more is no faster on a CPU
_HEADROOM = 0.1  # of the device's memory, for fragments, the compiler and the driver
# Copies of the weights that training adds to the trial: accumulated gradients, DDP's buckets,
# the optimizers' two moments, and Muon's work space.
_WEIGHT_COPIES = 6
_SIGNS_OF_NO_MEMORY = ("out of memory", "ALLOC", "INTERNAL_ERROR", "unable to find an engine")


class _DoesNotFit(UserError):
    pass


def _limited(plan: Plan, micro_seconds: float) -> list[int]:
    """The rows of each bucket that are within `micro_seconds`."""
    return [max(1, int(micro_seconds * FRAME_RATE // edge)) for edge in plan.edges]


def _search(
    plan: Plan, rank_count: int, fits: Callable[[int, int], bool], limits: list[int] | None,
    least_frames: int = 0,
) -> list[int]:  # fmt: skip
    """For each bucket, the most rows that are needed, are within `limits`, and `fits(rows, edge)`.

    Longer rows cost more for each second, so a batch that fits vouches for all the shorter
    buckets up to its seconds, and those need no trial.
    """
    most_rows, proven_frames = [], 0
    for bucket in reversed(range(len(plan.edges))):
        edge, batch_size = int(plan.edges[bucket]), int(plan.batch_sizes[bucket])
        wanted = split(batch_size, rank_count, limits[bucket] if limits else batch_size)[1]
        # Only these sizes cut a rank's share into equal micro-batches.
        sizes = sorted({split(batch_size, rank_count, rows)[1] for rows in range(1, wanted + 1)})
        frames = max(edge, least_frames)
        good, bad = sum(rows * frames <= proven_frames for rows in sizes) - 1, len(sizes)
        while bad - good > 1:
            middle = bad - 1 if bad == len(sizes) else (good + bad) // 2  # all, as a rule, fit
            good, bad = (middle, bad) if fits(sizes[middle], edge) else (good, middle)
        if good < 0:
            raise _DoesNotFit(
                f"one utterance of {edge / FRAME_RATE:.0f} s does not fit in the device's memory. "
                "Lower --max-seconds, or choose a smaller --preset or fewer --train-layers."
            )
        most_rows.append(sizes[good])
        proven_frames = max(proven_frames, sizes[good] * frames)
    return most_rows[::-1]


def _heaviest(entries: list[augment.Entry], rows: int, frames: int) -> tuple[augment.Draws, int]:
    """The draws that take the most memory, and the most samples that they leave within `frames`."""

    def top(name: str, value: Any) -> Any:
        highest = 1 if name == "p" else max(value.range(0) + value.range(1))
        return value._replace(start=highest, end=highest, radius=0)

    entries = [
        replace(e, values={name: top(name, v) for name, v in e.values.items()}) for e in entries
    ]
    draws = augment.draw(entries, augment.row_keys(0, 0, np.arange(rows)), 0, seconds=math.inf)
    factor = math.prod(percent[0] / 100 for percent in draws.speeds.values())
    return draws, int(max(frames - 4 * len(draws.speeds) - 1, 1) * HOP_SAMPLES * factor)


def _worst_batch(plan: Plan, rows: int, edge: int, framing: Framing) -> Batch:
    """Full rows, with the heaviest augmentation and about as many tokens as CTC can take."""
    draws, samples = _heaviest(plan.entries, rows, edge)
    tokens = [1 + place % 2 for place in range(max(framing.frames(edge * HOP_SAMPLES) - 3, 1))]
    utterances = [Utterance(torch.rand(samples) - 0.5, tokens)] * rows
    return collate(utterances, plan.rows[:0])._replace(draws=draws, edge=edge)


def _trial(model: nn.Module, backward: Callable[[], None]) -> bool:
    """Whether `backward` runs beside everything else that training will hold on the device."""
    device = next(model.parameters()).device
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    ballast_bytes = _WEIGHT_COPIES * sum(4 * weight.numel() for weight in trained)
    if device.type == "cuda":
        allowed = torch.cuda.get_per_process_memory_fraction(device)
        ballast_bytes += math.ceil(_HEADROOM * allowed * torch.cuda.mem_get_info(device)[1])
    try:
        ballast = torch.empty(ballast_bytes, dtype=torch.uint8, device=device)
        backward()
        del ballast
        return True
    except RuntimeError as error:  # cuBLAS, cuDNN and cuFFT have their own ways to run out
        if not any(sign in str(error) for sign in _SIGNS_OF_NO_MEMORY):
            raise
        return False
    finally:
        model.zero_grad()
        torch.cuda.empty_cache()


def _recompute(model: Model) -> None:
    """Activation checkpointing: keep only each block's input, and run it again for its gradient."""
    for module in model.encoder.heavy_modules():
        module.forward = partial(checkpoint, module.forward, use_reentrant=False)


def _forbid_spilling(device: torch.device) -> None:
    """On Windows and WSL a full card spills into main memory: no error, but many times slower."""
    if platform.system() == "Windows" or "microsoft" in platform.release().lower():
        free, total = torch.cuda.mem_get_info(device)
        ours = (free + torch.cuda.memory_reserved(device)) / total
        allowed = torch.cuda.get_per_process_memory_fraction(device)
        torch.cuda.set_per_process_memory_fraction(min(0.95 * ours, allowed), device)


def most_rows(run: Run, state: State, start: Start, loss: Callable[[Batch], Tensor]) -> list[int]:
    """For each bucket, the rows that every rank can hold while it differentiates `loss`."""
    plan, model, micro_seconds = run.plan, state.model, run.settings.micro_seconds
    can_try = state.device.type == "cuda"  # a CPU that runs out is killed or starts to swap
    if can_try:
        _forbid_spilling(state.device)

    def fits(rows: int, edge: int) -> bool:
        return not can_try or _trial(
            model, lambda: loss(_worst_batch(plan, rows, edge, model.encoder.framing)).backward()
        )

    limits = None if can_try else _limited(plan, _CPU_MICRO_SECONDS)
    if micro_seconds:
        limits = _limited(plan, micro_seconds)
    elif run.continuing and start.training and start.training["machine"] == saving.machine(state):
        limits = start.training["most_rows"]  # the same micro-batches draw the same dropout

    def searched() -> list[int]:
        with suppress(_DoesNotFit):
            return _search(plan, ranks.COUNT, fits, limits, model.encoder.least_frames)
        say("one row does not fit, so the blocks will run twice in a step, to save memory.")
        _recompute(model)
        return _search(plan, ranks.COUNT, fits, limits, model.encoder.least_frames)

    found = ranks.together(searched)
    return [min(rows) for rows in zip(*found, strict=True)]
