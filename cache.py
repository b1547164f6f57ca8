"""Stored work, such as a corpus's index. The cache is always safe to delete.

The one rule: work is used again only while every file that it was made from, and every file that
it made, is as it was. What was said while it was made is said at each use.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from console import UserError, filling, locked, say

Paths = Iterable[str | Path]


def root() -> Path:
    try:
        return Path(os.environ.get("PLAINASR_CACHE") or Path.home() / ".cache/plainasr").absolute()
    except RuntimeError:
        raise UserError("this user has no home folder. Set PLAINASR_CACHE to a folder.") from None


def place(name: object) -> Path:
    """The path in the cache for this name, which is anything that JSON can hold."""
    folder = root()
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise UserError(f"{folder} cannot be written. Set PLAINASR_CACHE to another folder.")
    return folder / hashlib.sha256(json.dumps(name).encode()).hexdigest()[:20]


def stamp(paths: Paths) -> str:
    """Changes whenever one of these files does, appears or goes."""
    digest = hashlib.sha256()
    for path in paths:
        with suppress(OSError, ValueError):
            status = os.stat(path)
            times = status.st_mtime_ns, status.st_ctime_ns
            digest.update(f"{os.fspath(path)!a} {status.st_size} {times}".encode())
    return digest.hexdigest()[:20]


def stored(
    name: object, sources: Paths, build: Callable[[Path, list[str]], None],
    found_sources: Callable[[Path], Paths] = lambda folder: (),
) -> Path:  # fmt: skip
    """A folder that `build(folder, notes)` has filled, in one process while the others waited.

    `found_sources` gives, from the filled folder, the sources that only the building could find.
    """
    folder, of_sources = place(name), stamp(sources)
    record = folder.with_suffix(".json")

    def stamps() -> Iterable[str]:
        yield of_sources + stamp(sorted(folder.iterdir()))
        yield stamp(found_sources(folder))  # asked only of a folder that is whole

    with locked(folder.with_suffix(".lock")), filling(folder):
        notes: list[str] | None = None
        with suppress(OSError, ValueError, LookupError):
            kept = json.loads(record.read_bytes())
            if all(then == now for then, now in zip(kept["stamps"], stamps(), strict=True)):
                notes = kept["notes"]
        if notes is None:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(exist_ok=True)
            build(folder, notes := [])
            record.write_text(json.dumps({"stamps": list(stamps()), "notes": notes}))
    for note in notes:
        say(note)
    return folder
