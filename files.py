"""Writing that survives a kill, a full disk and a rival process."""

import errno
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path, keep_as: Path | None = None) -> Iterator[BinaryIO]:
    """Write beside `path`, and put the result in its place only once it is whole on the disk."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if keep_as and path.exists():
            path.replace(keep_as)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _try_lock(file: BinaryIO) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            # Not flock, which forked workers would inherit and hold after their parent's death.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # a disk with no locks at all, as some clusters have, counts as free
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True


def lock(path: Path, wait: bool) -> BinaryIO | None:
    """Lock until the returned file is closed or the process dies. None: another holds it."""
    file = path.open("ab")
    while not _try_lock(file):
        if not wait:
            file.close()
            return None
        time.sleep(0.1)
    return file
