"""The memory trial: how many utterances a device holds at once, found before step 1.

It tries the worst batch of each bucket. Accumulation makes up the rest of a step, so memory never
changes what is learnt.
"""

import functools
import math
import platform
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import augment
from augment import Draws
from augment_syntax import Entry, Value
from console import UserError, say
from data import Batch, BucketSampler, Utterance, accumulation, collate
from harness import ranks
from model import FRAME_RATE, HOP_SAMPLES, Framing, Model
from processes import WORLD_SIZE

# cuBLAS, cuDNN and cuFFT have their own ways to say it, some of which have other causes too.
_SIGNS_OF_NO_MEMORY = "out of memory", "ALLOC"
_SIGNS_ON_A_FULL_CARD = "INTERNAL_ERROR", "NOT_INITIALIZED", "unable to find an engine"


def _heaviest_draws(entries: list[Entry], count: int, frames: int) -> tuple[Draws, int]:
    """The draws that take the most memory, and the most samples that they leave within `frames`."""

    def top(name: str, value: Value) -> Value:
        highest = 1 if name == "p" else max(value.range(0) + value.range(1))
        return value._replace(start=highest, end=highest, radius=0)

    entries = [
        replace(entry, values={name: top(name, value) for name, value in entry.values.items()})
        for entry in entries
    ]
    draws = augment.draw(entries, augment.hash_keys(0, 0, np.arange(count)), 0, seconds=math.inf)
    factor = math.prod(percent[0] / 100 for percent in draws.speeds.values())
    return draws, int(max(frames - 4 * len(draws.speeds) - 1, 1) * HOP_SAMPLES * factor)


def worst_batch(entries: list[Entry], count: int, boundary: int, framing: Framing) -> Batch:
    """Full utterances, the heaviest draws, and as many tokens as CTC can take."""
    draws, samples = _heaviest_draws(entries, count, boundary)
    tokens = [1 + place % 2 for place in range(max(framing.frames(boundary * HOP_SAMPLES) - 3, 1))]
    utterance = Utterance(torch.rand(samples) - 0.5, tokens, {"decoder_tokens": tokens})
    return replace(collate([utterance] * count), draws=draws, boundary=boundary)


def is_out_of_memory(error: RuntimeError) -> bool:
    """Ask while the error is being handled, as its traceback still holds the memory."""
    if torch.cuda.is_available() and any(sign in str(error) for sign in _SIGNS_ON_A_FULL_CARD):
        free, total = torch.cuda.mem_get_info()
        return free < 0.1 * total
    return any(sign in str(error) for sign in _SIGNS_OF_NO_MEMORY)


def search_limits(
    boundaries: np.ndarray, batch_sizes: np.ndarray, limits: list[int],
    fits: Callable[[int, int], bool], least_frames: int = 0, world_size: int = WORLD_SIZE,
) -> list[int]:  # fmt: skip
    """For each bucket, the most utterances that are needed, are within `limits`, and fit.

    Longer utterances cost more for each second, so a batch that fits vouches for all the shorter
    buckets up to its seconds, and those need no trial. Where not one utterance fits, it gives 0.
    """
    found, proven_frames = [], 0
    for bucket in reversed(range(len(boundaries))):
        boundary, batch_size = int(boundaries[bucket]), int(batch_sizes[bucket])
        _, wanted = accumulation(batch_size, world_size, limits[bucket])
        # Only these sizes cut a rank's share into equal micro-batches.
        sizes = sorted(
            {accumulation(batch_size, world_size, count)[1] for count in range(1, wanted + 1)}
        )
        frames = max(boundary, least_frames)
        good, bad = sum(count * frames <= proven_frames for count in sizes) - 1, len(sizes)
        while bad - good > 1:
            middle = bad - 1 if bad == len(sizes) else (good + bad) // 2  # all, as a rule, fit
            good, bad = (middle, bad) if fits(sizes[middle], boundary) else (good, middle)
        found.append(sizes[good] if good >= 0 else 0)
        proven_frames = max(proven_frames, found[-1] * frames)
    return found[::-1]


def fits_in_memory(model: nn.Module, backward: Callable[[], None]) -> bool:
    """Whether `backward` runs beside everything else that training will hold on the device."""
    device = next(model.parameters()).device
    # Accumulated gradients, DDP's buckets, the optimizers' moments and Muon's work space.
    ballast_bytes = 6 * sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    if device.type == "cuda":  # and a tenth for fragments, the compiler and the driver
        allowed = torch.cuda.get_per_process_memory_fraction(device)
        ballast_bytes += math.ceil(0.1 * allowed * torch.cuda.mem_get_info(device)[1])
    try:
        ballast = torch.empty(ballast_bytes, dtype=torch.uint8, device=device)
        backward()
        del ballast
        return True
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return False
    finally:
        model.zero_grad()
        torch.cuda.empty_cache()


def limit_memory(device: torch.device) -> None:
    """To this rank's part of a card. Ranks that share one must not each count on all of it."""
    card = str(torch.cuda.get_device_properties(device).uuid)
    sharers = ranks.gather(card).count(card)
    part = 0.9 / sharers if sharers > 1 else 1.0  # each has the driver's overhead too
    # On Windows and WSL a full card spills into main memory: no error, but many times slower.
    if platform.system() == "Windows" or "microsoft" in platform.release().lower():
        free, total = torch.cuda.mem_get_info(device)
        part = min(part, 0.95 * (free + torch.cuda.memory_reserved(device)) / total)
    if part < torch.cuda.get_per_process_memory_fraction(device):
        torch.cuda.set_per_process_memory_fraction(part, device)


def find_micro_batch_limits(
    model: Model, sampler: BucketSampler, compute_losses: Callable[[Batch], dict[str, Tensor]],
    micro_seconds: float | None, earlier: list[int],
) -> list[int]:  # fmt: skip
    """For each bucket, the most utterances for which every rank can run a backward pass.

    A resumed run keeps to its `earlier` limits, as the same micro-batches draw the same dropout.
    """
    boundaries, batch_sizes = sampler.boundaries, sampler.batch_sizes

    def backward(count: int, boundary: int) -> None:
        batch = worst_batch(sampler.entries, count, boundary, model.encoder.framing)
        torch.stack([*compute_losses(batch).values()]).sum().backward()

    earlier = earlier if len(earlier) == len(boundaries) else []
    device, limits = model.device, earlier or batch_sizes.tolist()
    if device.type == "cuda":
        limit_memory(device)
    elif not earlier:  # a CPU that runs out is killed, so there is no trial. More is no faster
        micro_seconds = micro_seconds or 120
    if micro_seconds:
        limits = [max(1, int(micro_seconds * FRAME_RATE // boundary)) for boundary in boundaries]

    def fits(count: int, boundary: int) -> bool:
        return device.type != "cuda" or fits_in_memory(model, lambda: backward(count, boundary))

    found = search_limits(boundaries, batch_sizes, limits, fits, model.encoder.least_frames)
    if not all(found):  # keep only each block's input (activation checkpointing)
        say("one utterance does not fit, so the blocks will run twice in a step, to save memory.")
        for module in model.encoder.heavy_modules():
            module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)
        found = search_limits(boundaries, batch_sizes, limits, fits, model.encoder.least_frames)
    found = [min(count) for count in zip(*ranks.gather(found), strict=True)]
    if not all(found):
        raise UserError(
            f"one utterance of {boundaries[found.index(0)] / FRAME_RATE:.0f} s does not fit in the "
            "device's memory. Lower --max-seconds, or choose a smaller model."
        )
    return found
