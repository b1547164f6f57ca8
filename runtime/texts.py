"""People's text files, as lines."""

import gzip
import json
import lzma
import zlib
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from console import UserError

_BLOCK_CHARACTERS = 60_000
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"\xfd7": lzma.open}  # by the first bytes


def _read(path: Path | str, in_blocks: bool) -> Iterator[tuple[int, str]]:
    number = 0  # of the lines so far
    try:
        with open(path, "rb") as file:
            opener = _OPENERS.get(file.read(2), open)
        with opener(path, "rb") as file:
            encoding = json.detect_encoding(file.read(4))
        with opener(path, "rt", encoding=encoding) as file:
            while in_blocks and (block := file.read(_BLOCK_CHARACTERS) + file.readline()):
                yield number + 1, block
                number += block.count("\n")
            for number, line in enumerate(file, 1):
                yield number, line
    except UnicodeDecodeError as error:
        if in_blocks:  # which line it was is lost, so find it
            deque(lines(path), maxlen=0)
        number += 1 + error.object[: error.start].count(b"\n")
        raise UserError(
            f"{path}:{number}: this is not UTF-8 text. Save the file as UTF-8."
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError):
        raise UserError(f"{path}:{number + 1}: the archive is damaged. Copy it again.") from None


def lines(path: Path | str) -> Iterator[tuple[int, str]]:
    """The numbered lines of a text file, plain, .gz or .xz, in UTF-8 or UTF-16."""
    return _read(path, in_blocks=False)


def blocks(path: Path | str) -> Iterator[tuple[int, str]]:
    """The same, many whole lines at a time, with the number of the first."""
    return _read(path, in_blocks=True)


def whole(path: Path | str, most_bytes: int) -> str:
    if Path(path).stat().st_size > most_bytes:
        raise UserError(f"{path} is over {most_bytes:,} bytes, the most that is read. Split it.")
    return "".join(line for _, line in lines(path))
