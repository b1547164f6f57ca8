"""torch's threads on a CPU that other programs are using too.

Between operations, OpenMP's threads spin for a few milliseconds, which is fastest on free cores. On
a busy machine the spinning thread takes the core that the working one needs, and a run slows to a
quarter. So while our threads queue for a core, they are made to sleep instead. Their number never
changes within a run, because it decides the rounding, and a resumed run must give the same losses.

This is for Linux, where torch has GNU OpenMP. Try: python bench/threads.py
"""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_CHECK_SECONDS = 0.25
_BUSY_SHARE = 0.15  # of a core. Measured: 0.01 on free cores, and 0.5 or more beside a busy one
_USERS_CHOICES = "OMP_WAIT_POLICY", "GOMP_SPINCOUNT"
_SOFT_PAUSE = 1  # OpenMP's omp_pause_soft


def is_half_busy() -> bool:
    """Do other programs hold half of the cores, throughout a tenth of a second?"""
    with suppress(OSError):
        for _ in range(5):
            time.sleep(0.02)  # our own threads come to rest
            running = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
            if running - 1 < (os.cpu_count() or 1) / 2:
                return False
        return True
    return False


def _queued_seconds() -> float:
    """How long this process's threads have been ready to run, with no core to run on."""
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError, IndexError):  # the thread has just ended
            nanoseconds += int(path.read_text().split()[1])
    return nanoseconds / 1e9


def _set_sleeping(openmp: ctypes.CDLL, is_sleeping: bool) -> None:
    """GNU OpenMP reads OMP_WAIT_POLICY only as it loads. But it also stops spinning whenever it
    has more threads than there are cores, so this thread keeps an idle team of its own."""
    if is_sleeping:
        too_many = len(os.sched_getaffinity(0)) + 1
        openmp.GOMP_parallel(openmp.omp_get_thread_num, None, too_many, 0)  # any brief function
    else:
        openmp.omp_pause_resource_all(_SOFT_PAUSE)  # ends only the calling thread's team


def _watch(stop: threading.Event) -> None:
    openmp, is_sleeping = ctypes.CDLL(None), False  # it is there once torch has been imported
    queued, checked = _queued_seconds(), time.monotonic()
    while not stop.wait(_CHECK_SECONDS):
        queued_before, checked_before = queued, checked
        queued, checked = _queued_seconds(), time.monotonic()
        is_busy = queued - queued_before > _BUSY_SHARE * (checked - checked_before)
        if is_busy != is_sleeping and hasattr(openmp, "GOMP_parallel"):
            _set_sleeping(openmp, is_sleeping := is_busy)


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Within this, waiting threads spin on free cores and sleep on busy ones."""
    stop = threading.Event()
    is_ours_to_choose = not any(name in os.environ for name in _USERS_CHOICES)
    has_one_thread = os.environ.get("OMP_NUM_THREADS") == "1"
    if is_ours_to_choose and not has_one_thread and os.path.exists("/proc/self/schedstat"):
        threading.Thread(target=_watch, args=[stop], daemon=True).start()
    try:
        yield
    finally:
        stop.set()
