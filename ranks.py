"""The machine: its ranks and how they agree, workers, signals, memory and the compiler.

A rank is one process of a torchrun job. Without torchrun there is one, alone. Gradients travel by
DDP. Everything else goes through a Gloo group on the CPUs, so agreeing never waits for a GPU, and
never times out while one rank builds an index or writes a checkpoint.
"""

import functools
import gc
import math
import multiprocessing
import os
import platform
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data._utils import signal_handling

import threads
from console import UserError, say, warn
from model import FRAME_RATE, Model

LAUNCHED = "LOCAL_RANK" in os.environ and "MASTER_ADDR" in os.environ
RANK = int(os.environ["RANK"]) if LAUNCHED else 0
COUNT = int(os.environ["WORLD_SIZE"]) if LAUNCHED else 1
LOCAL_COUNT = int(os.environ.get("LOCAL_WORLD_SIZE", 1))

CPU = torch.device("cpu")

_T = TypeVar("_T")
_STOP_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGBREAK")
_STOP_SIGNALS = [getattr(signal, name) for name in _STOP_NAMES if hasattr(signal, name)]
# cuBLAS, cuDNN and cuFFT have their own ways to say it.
_SIGNS_OF_NO_MEMORY = (
    "out of memory", "ALLOC", "INTERNAL_ERROR", "NOT_INITIALIZED", "unable to find an engine",
)  # fmt: skip
_hosts: Any = None  # the Gloo group


class Halt(UserError):
    """Reading has failed between two steps. The model is unharmed, so a run can still be saved."""


def device_named(device: str | torch.device | None) -> torch.device:
    name, _, index = str(device or ("cuda" if torch.cuda.is_available() else "cpu")).partition(":")
    if name not in ("cpu", "cuda", "mps") or not (index or "0").isdecimal():
        raise UserError(f"there is no device {device}. Give cpu, cuda, cuda:1 or mps.")
    if not getattr(torch, name).is_available():
        raise UserError(
            f"this torch ({torch.__version__}) finds no {name} device. Use --device cpu."
        )
    if name == "mps" and LAUNCHED:
        raise UserError("DDP cannot use --device mps. Run with python, not with torchrun.")
    if name != "cuda":
        return torch.device(name)
    if int(index or 0) >= (count := torch.cuda.device_count()):
        raise UserError(f"there is no device {device}. The last is cuda:{count - 1}.")
    number = int(index or os.environ.get("LOCAL_RANK", "0")) % count
    if LAUNCHED:  # NCCL works on the current device
        torch.cuda.set_device(number)
    return torch.device("cuda", number)


def device_to_train_on(name: str | None) -> torch.device:
    """Never the CPU just because this build of torch does not suit the machine's GPU."""
    device = device_named(name)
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
def borrowed(device: torch.device) -> Iterator[None]:
    """Within this, a run may seed torch and change its rounding. A notebook gets both back."""
    torch.ones(1 << 20).sum()  # torch's threads start now, or they would keep the change
    was_flushing, thread_count = sys.float_info.min / 2 == 0, torch.get_num_threads()
    with torch.random.fork_rng(range(torch.cuda.device_count() if device.type == "cuda" else 0)):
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
    if torch.cuda.device_count() < LOCAL_COUNT:
        warn("ranks are sharing a GPU, through Gloo, which is slow. Use --nproc-per-node gpu.")
        return False
    return True


@contextmanager
def connected() -> Iterator[None]:
    """Within this, the functions below reach the other ranks. On leaving, all groups are closed."""
    global _hosts
    if not LAUNCHED:
        yield
        return
    if not dist.is_initialized():  # a command that exchanges no gradients has no group yet
        dist.init_process_group("gloo")
    _hosts = dist.new_group(backend="gloo", timeout=timedelta(days=1))
    yield
    dist.barrier(_hosts)  # nobody hangs up on a rank that is still talking
    dist.destroy_process_group()
    _hosts = None  # joins its threads, which abort the process if they outlive the interpreter


def cores() -> int:
    """This rank's share of those that the process may use."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max((usable or 1) // LOCAL_COUNT, 1)


def choose_machine(device: torch.device, width: int, earlier: str | None) -> str:
    """Its description. A resumed run has an `earlier` one, and keeps its number of threads.

    A very narrow model's operations are too brief to share with threads that must be woken.
    """
    machine = f"{COUNT} x {device.type}"
    one_thread = f"{machine} (one thread)"
    is_ours_to_choose = torch.get_num_threads() > 1 and "OMP_NUM_THREADS" not in os.environ
    if not (device.type == "cpu" and width < 128 and is_ours_to_choose):
        return machine
    if earlier == one_thread or (not earlier and threads.is_half_busy()):
        torch.set_num_threads(1)
        return one_thread
    return machine


def default_workers(device: torch.device) -> int:
    """Reading processes for this rank. On a CPU they would take cores from the model."""
    return cores() // 8 if device.type == "cpu" else max(1, min(cores() - 1, 8))


# Agreeing. Every rank must call these together.


def gather(value: _T) -> list[_T]:
    """Every rank's value, on every rank."""
    values = [value] * COUNT
    if LAUNCHED:
        dist.all_gather_object(values, value, group=_hosts)
    return values


def anyone(*flags: bool) -> list[bool]:
    """For each flag, whether any rank has it set. Cheap enough for every step."""
    votes = torch.tensor(flags, dtype=torch.int32)
    if LAUNCHED:
        dist.all_reduce(votes, group=_hosts)
    return votes.bool().tolist()


@torch.no_grad()
def equalise(tensors: list[Tensor]) -> None:
    """Give every rank the values of the first."""
    for tensor in tensors if COUNT > 1 else ():
        dist.broadcast(packed := tensor.contiguous(), 0)
        tensor.copy_(packed)


def each(function: Callable[[], _T]) -> _T:
    """This rank's result. If one rank must halt, they all do, and none is left waiting for it."""
    try:
        result = function()
    except Halt as halt:
        anyone(True)
        gather(str(halt))
        raise
    if anyone(False)[0]:
        raise Halt(max(gather("")))
    return result


def first(function: Callable[[], _T]) -> _T:
    """Run on the first rank alone, and give all of them its result or its error."""
    result: Any = None
    try:
        result = function() if RANK == 0 else None
    except (UserError, OSError) as error:
        result = UserError(str(error))
    if isinstance(result := gather(result)[0], UserError):
        raise result
    return result


# Signals and workers. torchrun and Slurm signal every process of a job. Only the main one may act
# on that, as it must still be fed until it has saved.

# A worker must not collect its parent's garbage, which may wait for threads that it lacks (PyAV's).
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=gc.freeze, after_in_parent=gc.unfreeze)


@contextmanager
def _handling(numbers: list[int], handler: Any) -> Iterator[None]:
    """Only the main thread can have signals. From another, this does nothing."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier or signal.SIG_DFL)


@contextmanager
def catching_signals() -> Iterator[threading.Event]:
    """A signal only sets this event. The loop ends when it has saved."""
    stop = threading.Event()
    times: list[float] = []

    def note(number: int, frame: object) -> None:
        times.append(time.monotonic())
        if number == signal.SIGINT and times[-1] > times[0] + 30:  # stuck, as on a dead disk
            raise KeyboardInterrupt
        stop.set()

    with _handling(_STOP_SIGNALS, note):
        yield stop


def ignore_signals(worker: int) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _share(item: Any) -> None:
    if isinstance(item, Tensor):
        item.share_memory_()
    for part in item if isinstance(item, tuple | list) else ():
        _share(part)


def shared(item: Any) -> Any:
    """Move a worker's batch to shared memory now. A failure on the way out would hang the loop."""
    try:
        _share(get_worker_info() and item)
    except RuntimeError as error:
        return Halt(
            f"a worker could not share its batch ({error}). Enlarge /dev/shm (in Docker, "
            "--shm-size 8g), or lower --workers, to 0 if need be."
        )
    return item


def _died(job: str, remedy: str) -> Halt:
    cause = "The usual cause is that the system ran out of memory and killed it"
    return Halt(f"a process that was {job} has died. {cause}. {remedy}")


def _watched(items: Iterator[Any], workers: list[BaseProcess]) -> Iterator[Any]:
    try:
        for item in items:
            if isinstance(item, Halt):
                raise item
            yield item
    except (RuntimeError, OSError, EOFError):
        for worker in workers:
            worker.join(0.2)  # its end of the connection closes a moment before it has ended
        if all(worker.is_alive() for worker in workers):
            raise
        remedy = "Lower --workers, or look for a file that crashes its decoder: prepare.py check."
        raise _died("reading audio", remedy) from None


@contextmanager
def supervised(loader: DataLoader) -> Iterator[Iterator[Any]]:
    """The loader's items. Its workers outlive a stop signal, but never this `with`."""
    # torch sets a handler that reports a worker's death at once, from the middle of whatever step.
    with ExitStack() as starting:
        starting.enter_context(patch.object(signal_handling, "_SIGCHLD_handler_set", True))
        if sys.platform != "win32":  # workers inherit this, until they ignore the signals
            before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
            starting.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        items: Any = iter(loader)
    workers = items._workers if loader.num_workers else []
    try:
        yield _watched(items, workers)
    finally:
        if workers:
            items._shutdown_workers()
        for worker in workers:  # one that is stuck in a read ignores the loader's SIGTERM
            worker.kill()
            worker.join()


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end when it does, however that happens."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def end_with(parent: BaseProcess) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=end_with, args=[multiprocessing.parent_process()], daemon=True).start()


@contextmanager
def mapping(count: int, job: str, remedy: str) -> Iterator[Callable[..., Iterator[Any]]]:
    """A `map` over so many processes, which starts its work at once. The words are for an error."""
    if count < 2:
        yield map
        return
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(count, initializer=_follow_parent) as pool:
        try:
            pool.submit(int)  # fork now, before there are threads or a loader's workers
            yield pool.map
        except BrokenProcessPool:
            raise _died(job, remedy) from None
        except BaseException:  # do not wait for work that nobody wants any more
            for process in set(multiprocessing.active_children()) - others:
                process.kill()
            raise


# Memory. How many rows a device holds at once is found before step 1, by trying the worst batches.
# Accumulation makes up the rest of an update, so memory never changes what is learnt.


def split(batch_size: int, rank_count: int, most_rows: int) -> tuple[int, int]:
    """The fewest micro-batches that each rank needs for its share, and the rows in each."""
    count = math.ceil(batch_size / (rank_count * most_rows))
    return count, math.ceil(batch_size / (rank_count * count))


def is_out_of_memory(error: RuntimeError) -> bool:
    return any(sign in str(error) for sign in _SIGNS_OF_NO_MEMORY)


def _search(
    edges: np.ndarray, batch_sizes: np.ndarray, limits: list[int],
    fits: Callable[[int, int], bool], least_frames: int = 0,
) -> list[int]:  # fmt: skip
    """For each bucket, the most rows that are needed, are within `limits`, and `fits(rows, edge)`.

    Longer rows cost more for each second, so a batch that fits vouches for all the shorter
    buckets up to its seconds, and those need no trial. Where not one row fits, it gives 0.
    """
    most_rows, proven_frames = [], 0
    for bucket in reversed(range(len(edges))):
        edge, batch_size = int(edges[bucket]), int(batch_sizes[bucket])
        _, wanted = split(batch_size, COUNT, limits[bucket])
        # Only these sizes cut a rank's share into equal micro-batches.
        sizes = sorted({split(batch_size, COUNT, rows)[1] for rows in range(1, wanted + 1)})
        frames = max(edge, least_frames)
        good, bad = sum(rows * frames <= proven_frames for rows in sizes) - 1, len(sizes)
        while bad - good > 1:
            middle = bad - 1 if bad == len(sizes) else (good + bad) // 2  # all, as a rule, fit
            good, bad = (middle, bad) if fits(sizes[middle], edge) else (good, middle)
        most_rows.append(sizes[good] if good >= 0 else 0)
        proven_frames = max(proven_frames, most_rows[-1] * frames)
    return most_rows[::-1]


def _trial(model: nn.Module, backward: Callable[[], None]) -> bool:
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


def _limit_memory(device: torch.device) -> None:
    """To this rank's part of a card. Ranks that share one must not each count on all of it."""
    card = str(torch.cuda.get_device_properties(device).uuid)
    sharers = gather(card).count(card)
    part = 0.9 / sharers if sharers > 1 else 1.0  # each has the driver's overhead too
    # On Windows and WSL a full card spills into main memory: no error, but many times slower.
    if platform.system() == "Windows" or "microsoft" in platform.release().lower():
        free, total = torch.cuda.mem_get_info(device)
        part = min(part, 0.95 * (free + torch.cuda.memory_reserved(device)) / total)
    if part < torch.cuda.get_per_process_memory_fraction(device):
        torch.cuda.set_per_process_memory_fraction(part, device)


def most_rows(
    model: Model, edges: np.ndarray, batch_sizes: np.ndarray, micro_seconds: float | None,
    earlier: list[int], backward: Callable[[int, int], None],
) -> list[int]:  # fmt: skip
    """For each bucket, the rows for which every rank can run `backward(rows, edge)`.

    A resumed run keeps to its `earlier` ones, as the same micro-batches draw the same dropout.
    """
    earlier = earlier if len(earlier) == len(edges) else []
    device, limits = model.head.weight.device, earlier or batch_sizes.tolist()
    if device.type == "cuda":
        _limit_memory(device)
    elif not earlier:  # a CPU that runs out is killed, so there is no trial. More is no faster
        micro_seconds = micro_seconds or 120
    if micro_seconds:
        limits = [max(1, int(micro_seconds * FRAME_RATE // edge)) for edge in edges]

    def fits(rows: int, edge: int) -> bool:
        return device.type != "cuda" or _trial(model, lambda: backward(rows, edge))

    found = _search(edges, batch_sizes, limits, fits, model.encoder.least_frames)
    if not all(found):  # keep only each block's input (activation checkpointing)
        say("one row does not fit, so the blocks will run twice in a step, to save memory.")
        for module in model.encoder.heavy_modules():
            module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)
        found = _search(edges, batch_sizes, limits, fits, model.encoder.least_frames)
    found = [min(rows) for rows in zip(*gather(found), strict=True)]
    if not all(found):
        raise UserError(
            f"one utterance of {edges[found.index(0)] / FRAME_RATE:.0f} s does not fit in the "
            "device's memory. Lower --max-seconds, or choose a smaller model."
        )
    return found


@contextmanager
def compiled(blocks: nn.ModuleList, shapes: int) -> Iterator[None]:
    """Within this, the blocks are compiled, until the compiler first fails on any of them."""
    say(f"compiling the blocks: the first update of each of {shapes} shapes will be slow.")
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
