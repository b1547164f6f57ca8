"""This process among others: its rank in a torchrun job, its cores, and pools of helpers.

A rank is one process of a torchrun job. Without torchrun there is one, alone.
"""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any

from console import UserError

LAUNCHED = {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()
RANK = int(os.environ["RANK"]) if LAUNCHED else 0
WORLD_SIZE = int(os.environ["WORLD_SIZE"]) if LAUNCHED else 1
LOCAL_RANK = int(os.environ.get("LOCAL_RANK", RANK))  # which not every launcher sets
LOCAL_WORLD_SIZE = int(os.environ.get("LOCAL_WORLD_SIZE", 1))

# A worker must not collect its parent's garbage, which may wait for threads that it lacks (PyAV's).
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=gc.freeze, after_in_parent=gc.unfreeze)


class Halt(UserError):
    """Reading has failed between two steps. The model is unharmed, so a run can still be saved."""


def cores() -> int:
    """This rank's share of those that the process may use."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max((usable or 1) // LOCAL_WORLD_SIZE, 1)


def death_of(job: str, remedy: str) -> Halt:
    cause = "The usual cause is that the system ran out of memory and killed it"
    return Halt(f"a process that was {job} has died. {cause}. {remedy}")


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end when it does, however that happens."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def end_with(parent: BaseProcess) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=end_with, args=[multiprocessing.parent_process()], daemon=True).start()


@contextmanager
def process_map(count: int, job: str, remedy: str) -> Iterator[Callable[..., Iterator[Any]]]:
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
            raise death_of(job, remedy) from None
        except BaseException:  # do not wait for work that nobody wants any more
            for process in set(multiprocessing.active_children()) - others:
                process.kill()
            raise
