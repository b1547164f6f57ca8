"""The machine's choices, made anew at each start: its device, precision, threads and compiler."""

import functools
import os
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import threads
from config import Config, Settings
from console import UserError, say, warn
from data import BucketSampler
from harness import ranks, workers
from harness.casts import cast_together
from harness.heap import keep_freed_memory
from harness.progress import estimate_steps
from model import Model
from processes import LAUNCHED, LOCAL_RANK, LOCAL_WORLD_SIZE, WORLD_SIZE

CPU = torch.device("cpu")


def find_device(device: str | torch.device | None) -> torch.device:
    name, _, index = str(device or ("cuda" if torch.cuda.is_available() else "cpu")).partition(":")
    if name not in ("cpu", "cuda", "mps") or not (index or "0").isdecimal():
        raise UserError(f"there is no device {device}. Give cpu, cuda, cuda:1 or mps.")
    if not getattr(torch, name).is_available():
        raise UserError(
            f"this torch ({torch.__version__}) finds no {name} device. Use --device cpu."
        )
    if LAUNCHED and "MASTER_PORT" not in os.environ:
        raise UserError("RANK and MASTER_ADDR are set, but not MASTER_PORT. Start it by torchrun.")
    if name == "mps" and LAUNCHED:
        raise UserError("DDP cannot use --device mps. Run with python, not with torchrun.")
    if name != "cuda":
        return torch.device(name)
    # cuDNN's attention takes about a second to plan each new shape, and speech has hundreds.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if int(index or 0) >= (count := torch.cuda.device_count()):
        raise UserError(f"there is no device {device}. The last is cuda:{count - 1}.")
    return torch.device("cuda", int(index or LOCAL_RANK) % count)


def find_training_device(name: str | None) -> torch.device:
    """Never the CPU just because this build of torch does not suit the machine's GPU."""
    device = find_device(name)
    if device.type == "cuda":
        try:
            torch.ones(1, device=device).item()
        except RuntimeError as error:
            if "no kernel image" in str(error):
                raise _unsuited(torch.cuda.get_device_name(device)) from None
            raise
    elif not name and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        with suppress(OSError, subprocess.SubprocessError):  # as on a machine with no such GPU
            if cards := subprocess.check_output(command, text=True, timeout=30).splitlines():
                raise _unsuited(cards[0])
    return device


def _unsuited(card: str) -> UserError:
    return UserError(
        f"this torch ({torch.__version__}) cannot use the GPU ({card}). For a card older than a "
        "T4 or a driver older than 580: pip install --force-reinstall torch torchaudio --index-url "
        "https://download.pytorch.org/whl/cu126. For others, end that with cu130, and check any "
        "CUDA_VISIBLE_DEVICES. To train without it, give --device cpu, or set that variable to -1."
    )


@contextmanager
def restore_state(device: torch.device) -> Iterator[None]:
    """Within this, a run may seed torch and change its rounding. A notebook gets both back."""
    torch.ones(1 << 20).sum()  # torch's threads start now, or they would keep the change
    was_flushing, thread_count = sys.float_info.min / 2 == 0, torch.get_num_threads()
    gpus = range(torch.cuda.device_count() if device.type == "cuda" else 0)
    with torch.random.fork_rng(gpus), warnings.catch_warnings():
        # A scheduler takes a first step that was skipped, as is usual in float16, for a mistake.
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")
        torch.set_flush_denormal(True)  # numbers very near 0 make a CPU many times slower
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"{str(error)[:200]}. Choose a smaller model, or free the GPU."
            ) from None
        finally:
            torch.set_flush_denormal(was_flushing)
            torch.set_num_threads(thread_count)


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. An old GPU (V100, T4) and most CPUs only imitate it, many times more slowly."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def has_own_gpu(device: torch.device) -> bool:
    """NCCL, the fast way between GPUs, needs a GPU for each rank."""
    if device.type != "cuda" or not dist.is_nccl_available():  # Windows has none
        return False
    if torch.cuda.device_count() < LOCAL_WORLD_SIZE:
        warn("ranks are sharing a GPU, through Gloo, which is slow. Use --nproc-per-node gpu.")
        return False
    return True


def choose_threads(device: torch.device, width: int, earlier: str | None) -> str:
    """Gives the machine's description. A run that resumes keeps its `earlier` one's threads.

    A very narrow model's operations are too brief to share with threads that must be woken.
    """
    machine = f"{WORLD_SIZE} x {device.type}"
    one_thread = f"{machine} (one thread)"
    is_ours_to_choose = torch.get_num_threads() > 1 and "OMP_NUM_THREADS" not in os.environ
    if not (device.type == "cpu" and width < 128 and is_ours_to_choose):
        return machine
    if earlier == one_thread or (not earlier and threads.is_half_busy()):
        torch.set_num_threads(1)
        return one_thread
    return machine


def choose_precision(settings: Config, device: torch.device) -> str:
    """bfloat16 has the range of float32, so it is preferred to float16 where a device has it."""
    asked, has_bf16 = settings.precision, all(ranks.gather(has_bfloat16(device)))
    if asked == "bf16" and device.type == "cuda" and not has_bf16:
        raise UserError("this GPU has no bfloat16. Use --precision fp16, or leave the flag out.")
    if asked != "auto":
        return asked
    if device.type == "cuda":
        return "bf16" if has_bf16 else "fp16"
    # On a CPU, a pretrained encoder's many frozen weights would be converted anew in every step.
    return "bf16" if has_bf16 and not settings.pretrained else "fp32"


def choose_precision_and_workers(settings: Settings, device: torch.device) -> Settings:
    usual = workers.default_count(device, settings.batch_seconds / WORLD_SIZE)
    count = usual if settings.workers is None else settings.workers
    return replace(settings, precision=choose_precision(settings, device), workers=count)


def should_compile(settings: Config, device_type: str, steps: int, shapes: int) -> bool:
    """The compiler works once for each bucket's shape, which pays only in a long run on a GPU."""
    pays = steps > 1000 * shapes and device_type == "cuda" and not settings.pretrained
    return settings.compile == "on" or (settings.compile == "auto" and pays)


@contextmanager
def speed_up(
    model: Model, ema: Model, settings: Settings, sampler: BucketSampler
) -> Iterator[None]:
    """Within this, steps give the same results in less time."""
    steps, shapes = estimate_steps(settings, sampler), len(sampler.boundaries)
    compiles = should_compile(settings, model.device.type, steps, shapes)
    with (
        _compile(model.encoder.blocks, shapes) if compiles else nullcontext(),
        speed_up_uncompiled([ema] if compiles else [model, ema], settings),
    ):
        yield


def speed_up_uncompiled(models: list[Model], settings: Config) -> AbstractContextManager[None]:
    if settings.pretrained:  # whose memory may be short
        return nullcontext()
    for each in models if settings.precision != "fp32" else ():
        cast_together(each.encoder.blocks)
    return keep_freed_memory() if models[0].device.type == "cpu" else nullcontext()


@contextmanager
def _compile(blocks: nn.ModuleList, shapes: int) -> Iterator[None]:
    """Within this, the blocks are compiled, until the compiler first fails on any of them."""
    say(f"compiling the blocks: the first step of each of {shapes} shapes will be slow.")
    failed = threading.Event()

    def guarded(
        forward: Callable[..., Any], fast: Callable[..., Any], *args: Any, **named: Any
    ) -> Any:
        try:
            if not failed.is_set():
                return fast(*args, **named)
        except Exception as error:  # no C compiler, no Triton, too old a card, a bug in it...
            failed.set()
            reason = str(error).strip().partition("\n")[0][:120]
            say(f"the compiler cannot run here ({reason}), so training goes on without it.")
        return forward(*args, **named)

    for block in blocks:  # they share their code, so the work does not grow with the depth
        fast = torch.compile(block.forward, dynamic=False)
        block.forward = functools.partial(guarded, block.forward, fast)
    with (
        # Past this limit shapes run uncompiled. Gradients already overlap from block to block.
        torch._dynamo.config.patch(recompile_limit=2 * shapes + 8, optimize_ddp=False),
        # Compile each backward pass with its forward pass, where a failure can still be undone.
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
    ):
        yield
