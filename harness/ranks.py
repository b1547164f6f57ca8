"""How the ranks of a torchrun job agree. Every rank must call these functions together.

Gradients travel by DDP. Everything else goes through a Gloo group on the CPUs, so agreeing never
waits for a GPU, and never times out while one rank builds an index or writes a checkpoint.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from console import UserError
from processes import LAUNCHED, RANK, WORLD_SIZE, Halt

_T = TypeVar("_T")
_hosts: Any = None  # the Gloo group


@contextmanager
def connect() -> Iterator[None]:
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


def gather(value: _T) -> list[_T]:
    """Every rank's value, on every rank."""
    values = [value] * WORLD_SIZE
    if LAUNCHED:
        dist.all_gather_object(values, value, group=_hosts)
    return values


def any_rank(*flags: bool) -> list[bool]:
    """For each flag, whether any rank has it set: an all-reduce, cheap enough for every step."""
    votes = torch.tensor(flags, dtype=torch.int32)
    if LAUNCHED:
        dist.all_reduce(votes, group=_hosts)
    return votes.bool().tolist()


@torch.no_grad()
def broadcast(tensors: list[Tensor]) -> None:
    """Give every rank the values of the first."""
    for tensor in tensors if WORLD_SIZE > 1 else ():
        dist.broadcast(packed := tensor.contiguous(), 0)
        tensor.copy_(packed)


def on_every_rank(function: Callable[[], _T]) -> _T:
    """This rank's result. If one rank must halt, they all do, and none is left waiting for it."""
    try:
        result = function()
    except Halt as halt:
        any_rank(True)
        gather(str(halt))
        raise
    if any_rank(False)[0]:
        raise Halt(max(gather("")))
    return result


def on_first_rank(function: Callable[[], _T]) -> _T:
    """Run on the first rank alone, and give all of them its result or its error."""
    result: Any = None
    try:
        result = function() if RANK == 0 else None
    except (UserError, OSError) as error:
        result = UserError(str(error))
    if isinstance(result := gather(result)[0], UserError):
        raise result
    return result
