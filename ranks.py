"""The processes of a torchrun job, and how they agree. Without torchrun there is one, alone.

Gradients travel by DDP. Everything else goes through a Gloo group on the CPUs, so agreeing never
waits for a GPU, and never times out while one rank builds an index or writes a checkpoint.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from console import UserError, warn

LAUNCHED = "LOCAL_RANK" in os.environ and "MASTER_ADDR" in os.environ
RANK = int(os.environ["RANK"]) if LAUNCHED else 0
COUNT = int(os.environ["WORLD_SIZE"]) if LAUNCHED else 1
LOCAL_COUNT = int(os.environ.get("LOCAL_WORLD_SIZE", 1))

_T = TypeVar("_T")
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
    torch.cuda.set_device(number)
    return torch.device("cuda", number)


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


def layout() -> list[str]:
    """The torchrun flags for as many ranks on this machine."""
    return ["--nproc-per-node", str(LOCAL_COUNT)]


def cores() -> int:
    """This rank's share of those that the process may use."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (usable or 1) // LOCAL_COUNT


def default_workers(device: torch.device) -> int:
    """Reading processes for this rank. On a CPU they would take cores from the model."""
    return cores() // 8 if device.type == "cpu" else max(1, min(cores() - 1, 8))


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


def together(function: Callable[[], _T]) -> list[_T]:
    """Run on every rank and gather. If the user must mend something on one, all end with that."""
    result, problem = None, None
    try:
        result = function()
    except (UserError, OSError) as error:
        problem = str(error)
    outcomes: list[tuple[Any, str | None]] = gather((result, problem))
    for _, problem in outcomes:
        if problem:
            raise UserError(problem)
    return [result for result, _ in outcomes]


def first(function: Callable[[], _T]) -> _T:
    """Run on the first rank alone, and give all of them its result or its error."""
    results: list[Any] = together(lambda: function() if RANK == 0 else None)
    return results[0]
