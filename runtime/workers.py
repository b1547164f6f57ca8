"""Processes that work beside the main one, and the signals that end a run.

torchrun and Slurm signal every process of a job. Only the main one may act on that, as it must
still be fed until it has saved.
"""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing.process import BaseProcess
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, get_worker_info

from runtime.ranks import Halt

_STOP_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGBREAK")
_STOP_SIGNALS = [getattr(signal, name) for name in _STOP_NAMES if hasattr(signal, name)]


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

    before = {number: signal.signal(number, note) for number in _STOP_SIGNALS}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def ignore_signals(worker: int) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _share(item: Any) -> None:
    if isinstance(item, Tensor):
        item.share_memory_()
    for part in item if isinstance(item, tuple) else ():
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
    return Halt(
        f"a process that was {job} has died. The usual cause is that the system ran out of memory "
        f"and killed it. {remedy}"
    )


def _watched(items: Iterator[Any], processes: set[BaseProcess]) -> Iterator[Any]:
    try:
        for item in items:
            if isinstance(item, Halt):
                raise item
            yield item
    except (RuntimeError, OSError, EOFError):
        for process in processes:
            process.join(0.2)  # its end of the connection closes a moment before it has ended
        if all(process.is_alive() for process in processes):
            raise
        remedy = "Lower --workers, or look for a file that crashes its decoder: prepare.py check."
        raise _died("reading audio", remedy) from None


@contextmanager
def supervised(loader: DataLoader) -> Iterator[Iterator[Any]]:
    """The loader's items. Its workers outlive a stop signal, but never this `with`."""
    others = set(multiprocessing.active_children())
    with ExitStack() as starting:
        if sys.platform != "win32":  # workers inherit this, until they ignore the signals
            before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
            starting.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        items: Any = iter(loader)
        if sys.platform != "win32" and threading.current_thread() is threading.main_thread():
            # torch would report a worker's death at once, from the middle of whatever step.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    ours = set(multiprocessing.active_children()) - others
    try:
        yield _watched(items, ours)
    finally:
        if loader.num_workers:
            items._shutdown_workers()
        for worker in ours:  # one that is stuck in a read ignores the loader's SIGTERM
            worker.kill()
            worker.join()


def ahead(items: Iterator[Any]) -> Iterator[Any]:
    """The same items, each fetched by a thread while the one before it is in use."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item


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
