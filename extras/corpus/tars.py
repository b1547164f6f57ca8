"""Where each member lies in other toolkits' tars. After this one scan, a row is a byte range."""

import os
import tarfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from console import ProgressBar, say
from runtime import workers

_MOST_TEXT_BYTES = 1 << 20


class Member(NamedTuple):
    name: str
    offset: int
    size: int
    content: bytes  # of a transcript; audio is never read here


class Listing(NamedTuple):
    path: str
    members: list[Member]
    problem: str


def _scan(path: str) -> Listing:
    members = []
    try:
        with tarfile.open(path, "r:") as tar:
            for member in tar:
                if member.isfile() and not os.path.basename(member.name).startswith("."):
                    is_text = (
                        member.name.endswith((".txt", ".json")) and member.size < _MOST_TEXT_BYTES
                    )
                    file = tar.extractfile(member) if is_text else None
                    content = file.read() if file else b""
                    members.append(Member(member.name, member.offset_data, member.size, content))
            whole = os.path.getsize(path) >= tar.offset + tarfile.BLOCKSIZE  # its closing block
    except (tarfile.TarError, OSError):
        whole = False
    remedy = "Copy it again, or if it is compressed, undo that: gunzip"
    return Listing(path, members, "" if whole else f"is cut short, or is not a plain tar. {remedy}")


def scan(paths: list[Path]) -> Iterator[Listing]:
    """The members of each tar in order. Each process has one tar open, however many there are."""
    began = time.monotonic()
    processes = min(len(paths), max(4, os.cpu_count() or 1), 32)
    with (
        workers.mapping(processes, "scanning tars", "Free some, and run this again.") as mapping,
        ProgressBar(len(paths), name="scanning", unit=" tars") as bar,
    ):
        for listing in mapping(_scan, map(str, paths)):
            yield listing
            bar.update()
    say(f"scanned {len(paths):,} tars in {time.monotonic() - began:.1f} s, which is done only once")


def _key(name: str) -> int:
    return hash(os.path.splitext(os.path.basename(name))[0])  # as NeMo matches them


class Directory:
    """Finds a member by its name in any of the tars. Arrays, as there may be millions."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths = [str(path) for path in paths]
        parts = [
            np.array([(_key(m.name), tar, m.offset, m.size) for m in listing.members], np.int64)
            for tar, listing in enumerate(scan(paths))
        ]
        self._table = np.concatenate([part.reshape(-1, 4) for part in parts])
        self._order = np.argsort(self._table[:, 0])
        self._keys = self._table[self._order, 0]

    def find(self, name: str) -> list[tuple[str, int, int]]:
        """The tar, offset and size of each member that has this name."""
        first, last = (self._keys.searchsorted(_key(name), side) for side in ("left", "right"))
        found = self._table[self._order[first:last]].tolist()
        return [(self._paths[tar], offset, size) for _, tar, offset, size in found]
