"""A step on a CPU frees all its memory, and the next asks for the same again.

glibc hands large blocks back to Linux at once, and Linux then has to clear and map each page anew,
which is slow, above all in a virtual machine. So they are kept, in training and in transcribing.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # their numbers in malloc.h


@contextmanager
def keep_freed_memory() -> Iterator[None]:
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1), libc.mallopt(_MMAP_MAX, 0)
    try:
        yield
    finally:
        # Once any is set, glibc no longer adapts these two. So they get the most that it would
        # give.
        libc.mallopt(_TRIM_THRESHOLD, 2**26), libc.mallopt(_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_MMAP_MAX, 2**16)
        libc.malloc_trim(0)
