"""Writing that survives a kill, a full disk and a rival process."""

import errno
import hashlib
import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from console import UserError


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


def stamp(paths: Iterable[str | Path]) -> str:
    """Changes whenever one of these files does, appears or goes."""
    digest = hashlib.sha256()
    for path in paths:
        try:
            status = os.stat(path)
            digest.update(
                f"{path!a} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode()
            )
        except (OSError, ValueError):
            digest.update(b"missing")
    return digest.hexdigest()[:20]


def cached(
    name: Any, stamp: str, build: Callable[[Path], None], is_current: Callable[[Path], bool] = bool
) -> Path:
    """A folder that one process has filled while others waited. `build` writes meta.json last.

    The cache is `PLAINASR_CACHE` or `~/.cache/plainasr`, and is always safe to delete.
    """
    cache = Path(os.environ.get("PLAINASR_CACHE") or Path.home() / ".cache" / "plainasr")
    versions = cache / hashlib.sha256(json.dumps(name).encode()).hexdigest()[:20]
    try:
        versions.mkdir(parents=True, exist_ok=True)
        held = lock(versions.with_suffix(".lock"), wait=True)
    except OSError as error:
        raise UserError(f"{error}. Set PLAINASR_CACHE to a folder that you can write.") from None
    assert held
    with held:
        folder = versions / stamp
        if not ((folder / "meta.json").exists() and is_current(folder)):
            shutil.rmtree(versions, ignore_errors=True)  # older ones, and builds that were killed
            folder.mkdir(parents=True, exist_ok=True)
            build(folder)
    return folder
