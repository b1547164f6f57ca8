"""Stopping a run. torchrun and Slurm signal every process of a job. Only the main one may act on
that, as its workers must go on feeding it until it has saved."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_STOP_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP", "SIGBREAK")
_STOP_SIGNALS = [getattr(signal, name) for name in _STOP_NAMES if hasattr(signal, name)]
_HANG_UP = getattr(signal, "SIGHUP", None)  # the terminal has gone, as when ssh drops
_caught: list[int] = []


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
def catch_signals() -> Iterator[threading.Event]:
    """A signal only sets this event. The loop ends when it has saved."""
    stop = threading.Event()
    times: list[float] = []

    def note(number: int, frame: object) -> None:
        times.append(time.monotonic())
        if number == signal.SIGINT and times[-1] > times[0] + 30:  # stuck, as on a dead disk
            raise KeyboardInterrupt
        if number == _HANG_UP:
            _leave_terminal()
        _caught.append(number)
        stop.set()

    is_nohup = _HANG_UP and signal.getsignal(_HANG_UP) == signal.SIG_IGN
    with _handling([x for x in _STOP_SIGNALS if not (is_nohup and x == _HANG_UP)], note):
        yield stop


def _leave_terminal() -> None:
    """Or the next message would be an error, before the run is saved."""
    for descriptor in 1, 2:
        try:
            os.write(descriptor, b"")
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


@contextmanager
def passed_on() -> Iterator[None]:
    """A signal that stops a run within this has its usual effect at the end."""
    earlier = len(_caught)
    yield
    for number in _caught[earlier:][:1]:
        signal.raise_signal(number)


def ignore_signals(worker: int) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def starting_workers() -> Iterator[None]:
    """Workers that start within this get no stop signal before they can `ignore_signals`."""
    if sys.platform == "win32":
        yield
        return
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        # This takes away the handler that a `DataLoader` sets, which would report a worker's death
        # from the middle of whatever step, when the run cannot be saved.
        with _handling([signal.SIGCHLD], signal.getsignal(signal.SIGCHLD) or signal.SIG_DFL):
            yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
