"""Processes that work beside the main one, and the signals that end a run.

torchrun and Slurm signal every process of a job. Only the main one may act on that, as it must
still be fed until it has saved.
"""

import multiprocessing
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, get_worker_info

from console import UserError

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
        return UserError(
            f"a worker could not share its batch ({error}). Enlarge /dev/shm (in Docker, "
            "--shm-size 8g), or lower --workers, to 0 if need be."
        )
    return item


def _raising(item: Any) -> Any:
    if isinstance(item, UserError):
        raise item
    return item


@contextmanager
def supervised(loader: DataLoader) -> Iterator[Iterator[Any]]:
    """The loader's items. Its workers outlive a stop signal, but never this `with`."""
    others = set(multiprocessing.active_children())
    with ExitStack() as starting:
        if sys.platform != "win32":  # workers inherit this, until they ignore the signals
            before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
            starting.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        items: Any = iter(loader)
    ours = set(multiprocessing.active_children()) - others
    try:
        yield map(_raising, items)
    finally:
        if loader.num_workers:
            items._shutdown_workers()
        for worker in ours:  # one that is stuck in a read ignores the loader's SIGTERM
            worker.kill()
            worker.join()


@contextmanager
def mapping(count: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """A `map` over so many processes, which starts its work at once."""
    if count < 2:
        yield map
        return
    with multiprocessing.Pool(count, signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:
        yield pool.imap
