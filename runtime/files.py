"""Writing that survives a kill, a full disk and a rival process."""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import filelock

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


@contextmanager
def locked(path: Path, busy: str = "") -> Iterator[None]:
    """Hold a lock, which ends with its process. If another has it: wait, or raise `busy`."""
    lock = filelock.FileLock(path, blocking=not busy)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(busy) from None
    except OSError as error:  # a disk with no locks at all, as some clusters have, counts as free
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    try:
        yield
    finally:
        lock.release()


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
    name: object,
    stamp: str,
    build: Callable[[Path], None],
    is_current: Callable[[Path], bool] = lambda folder: True,
) -> Path:
    """A folder that one process has filled while others waited. `build` writes meta.json last.

    The cache is `PLAINASR_CACHE` or `~/.cache/plainasr`, and is always safe to delete.
    """
    cache = Path(os.environ.get("PLAINASR_CACHE") or Path.home() / ".cache" / "plainasr")
    versions = cache / hashlib.sha256(json.dumps(name).encode()).hexdigest()[:20]
    with ExitStack() as stack:
        try:
            versions.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(versions.with_suffix(".lock")))
        except OSError as error:
            raise UserError(
                f"{error}. Set PLAINASR_CACHE to a folder that you can write."
            ) from None
        folder = versions / stamp
        if not ((folder / "meta.json").exists() and is_current(folder)):
            shutil.rmtree(versions, ignore_errors=True)  # older ones, and builds that were killed
            folder.mkdir(parents=True, exist_ok=True)
            build(folder)
    return folder
