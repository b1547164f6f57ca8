"""Writing that survives a kill, a full disk and a rival process."""

import errno
import hashlib
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

import filelock

from console import UserError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def expanded(path: str | Path) -> Path:
    """With ~ as the home folder, which a shell does not do inside quotes or a config file."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise UserError(f"{path} starts in the home of no known user. Write it out.") from None


@contextmanager
def filling(path: Path) -> Iterator[None]:
    """Within this, a full disk is an error that names `path`, which the system's does not."""
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch.save raises the latter, after the former
        cause = error if isinstance(error, OSError) else error.__context__
        if not (isinstance(cause, OSError) and cause.errno in _NO_ROOM):
            raise
        raise UserError(
            f"{path} could not be written, as its disk is full ({cause.strerror}). What was "
            "there is whole. Free some space, and run the same command again."
        ) from None


def append(path: Path, lines: Iterable[bytes]) -> None:
    with filling(path), path.open("ab") as file:
        file.writelines(lines)


def _is_standard_output(path: Path) -> bool:
    with suppress(OSError):
        return os.path.samestat(path.stat(), os.fstat(1))
    return False


def is_stream(path: Path) -> bool:
    """A device or a pipe, such as /dev/stdout, which can be written to but not replaced."""
    return _is_standard_output(path) or (path.exists() and not (path.is_file() or path.is_dir()))


@contextmanager
def replacing(path: Path, keep_as: Path | None = None) -> Iterator[BinaryIO]:
    """Write beside `path`, and put the result in its place only once it is whole on the disk.

    What was there becomes `keep_as`. Without that, a link or a device is written through.
    """
    if is_stream(path):
        sys.stdout.flush()
        with filling(path), open(os.dup(1) if _is_standard_output(path) else path, "wb") as file:
            yield file
        return
    target = path if keep_as else Path(os.path.realpath(path))
    partial = target.with_name(target.name + ".partial")
    try:
        with filling(path), partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if keep_as and path.exists():
            path.replace(keep_as)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def unused_name(path: Path) -> Path:
    """`path`, or failing that the first of NAME-2, NAME-3... that is free."""
    names = (path.with_stem(f"{path.stem}-{n}") if n > 1 else path for n in count(1))
    return next(name for name in names if not os.path.lexists(name))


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
            with filling(cache):
                versions.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(versions.with_suffix(".lock")))
        except OSError as error:
            raise UserError(
                f"{error}. Set PLAINASR_CACHE to a folder that you can write."
            ) from None
        folder = versions / stamp
        if not ((folder / "meta.json").exists() and is_current(folder)):
            shutil.rmtree(versions, ignore_errors=True)  # older ones, and builds that were killed
            with filling(folder):
                folder.mkdir(parents=True, exist_ok=True)
                build(folder)
    return folder
