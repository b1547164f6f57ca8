"""How a command meets its user: flags and text files in, messages and written files out.

Results go to standard output, and all else to standard error. A mistake of the user's is a
`UserError`, which ends a command with one paragraph and status 2. A written file appears whole or
not at all.

Nothing here imports torch, so that --help and mistakes come at once.
"""

import argparse
import difflib
import errno
import gzip
import io
import json
import lzma
import os
import re
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import filelock
from tqdm import tqdm

from threads import sharing_cores

installed = False  # is this the `plainasr` command, and not a script of a checkout?

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".xz": lzma.open}
_DAMAGED = EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError


class UserError(Exception):
    """Something that the user can put right. The message says what, where and how."""


# Messages.


def printable(text: str) -> str:
    """With no control character, by which a transcript could take over a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def escaped(name: object) -> str:
    """A file's name on one line, with what cannot be shown spelt out, such as \\n or \\x1b."""
    unfit = r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]"
    return re.sub(unfit, lambda match: ascii(match[0])[1:-1], str(name))


def _as_typed(message: str) -> str:
    """With any script that it names spelt as this user would run it."""
    names = "train|decode|transcribe|export|compare|prepare|lm|augment"
    script = rf"(?<![\w/\\.-])(?:python )?({names})\.py\b"
    return re.sub(script, r"plainasr \1", message) if installed else message


def _is_first_rank() -> bool:
    return "MASTER_ADDR" not in os.environ or os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Print a note above any progress bar, once however many ranks are running."""
    if _is_first_rank():
        tqdm.write(printable(_as_typed(message)), file=sys.stderr)


def warn(message: str) -> None:
    say(f"warning: {message}")


def nearest(word: str, known: Iterable[str]) -> str:
    """A hint for a misspelt word: the nearest right one, or failing that all of them."""
    known = list(known)
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(known)}."


def needs(error: ModuleNotFoundError) -> str:
    """What to say of an import that failed: a fork may have left a folder behind."""
    package = (error.name or "").partition(".")[0]
    if package not in ("extras", "commands"):
        return f"needs the package {package}. Install it with pip"
    return f"needs {package}/, which is not here. Copy it from the whole checkout"


class ProgressBar(tqdm):
    """A bar with the time left on a terminal, and a plain line twice a minute in a log file."""

    def __init__(
        self, total: int | None, done: int = 0, name: str = "", unit: str = "step"
    ) -> None:
        self._shown = time.monotonic()
        super().__init__(
            desc=name, total=total, initial=done, unit=unit, unit_scale=bool(name), smoothing=0.02,
            delay=2 if name else 0, leave=False, dynamic_ncols=True,
            disable=not _is_first_rank(),
            file=sys.stderr if sys.stderr.isatty() else io.StringIO(),
        )  # fmt: skip

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if sys.stderr.isatty():
            return super().display(msg, pos)
        if msg is None and time.monotonic() > self._shown + 30:
            self._shown = time.monotonic()
            print(self.format_meter(**self.format_dict | {"ncols": 0}), file=sys.stderr)
        return False


# Flags, and a command's end.


class Parser(argparse.ArgumentParser):
    """Flags with dashes or underscores, whose mistakes are `UserError`s with the nearest flag."""

    def __init__(self, script: str, **options: Any) -> None:
        super().__init__(_as_typed(script), allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")

    def read(self, argv: list[str]) -> argparse.Namespace:
        words = []
        for word in argv:
            name, equals, value = word.partition("=")
            if name.startswith("--"):
                name = name.replace("_", "-")
                if name not in self._option_string_actions:
                    hint = nearest(name, self._option_string_actions)
                    raise UserError(f"there is no flag {name}. {hint}")
            words.append(name + equals + value)
        return self.parse_args(words)


def within(kind: type, least: float, most: float) -> Callable[[str], Any]:
    """A flag's `type`, for a number with limits."""

    def number(text: str) -> Any:
        if not least <= kind(text) <= most:
            raise argparse.ArgumentTypeError(f"give a number from {least:g} to {most:g}")
        return kind(text)

    return number


def command(main: Callable[[list[str]], object]) -> None:
    """Run a script's `main`, and turn what is not a bug into a message with no traceback."""
    for number, name in (1, "stdout"), (2, "stderr"):
        if getattr(sys, name) is None:  # it is closed, and the next file would take its number
            os.dup2(os.open(os.devnull, os.O_WRONLY), number)
            setattr(sys, name, os.fdopen(number, "w"))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # any script, on any terminal
    try:
        with sharing_cores():
            main(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # what read our output, such as `head`, has had enough
        for stream in sys.stdout, sys.stderr:  # or Python would complain as it flushes them
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        sys.exit(141)  # as for any command that the pipe ends
    except (UserError, OSError, ModuleNotFoundError) as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(3)  # if the first rank fails too, torchrun ends this one: one message
        message = f"this {needs(error)}." if isinstance(error, ModuleNotFoundError) else error
        print(printable(_as_typed(f"error: {message}")), file=sys.stderr)
        if os.environ.get("WORLD_SIZE", "1") != "1" and "MASTER_ADDR" in os.environ:
            for stream in sys.stdout, sys.stderr:
                stream.flush()
            os._exit(2)  # Python's own ending would abort, in the threads that talk to other ranks
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


# Reading people's text files.


def expanded(path: str | Path) -> Path:
    """With ~ as the home folder, which a shell does not do inside quotes or a config file."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise UserError(f"{path} starts in the home of no known user. Write it out.") from None


def lines(path: str | Path) -> Iterator[tuple[int, str]]:
    """The numbered lines of a file in UTF-8 or UTF-16, which may end in .gz or .xz."""
    number = 0
    try:
        with _OPENERS.get(Path(path).suffix.lower(), open)(path, "rb") as file:
            encoding = json.detect_encoding(file.peek(4))  # by its byte-order mark
            for number, line in enumerate(io.TextIOWrapper(file, encoding), 1):
                yield number, line
    except UnicodeDecodeError as error:
        number += 1 + error.object[: error.start].count(b"\n")
        raise UserError(
            f"{path}:{number}: this is not UTF-8 text. The usual cause is a legacy code page, such "
            "as Windows-1252 or GBK. Save the file as UTF-8."
        ) from None
    except _DAMAGED:
        raise UserError(f"{path}:{number + 1}: the archive is damaged. Copy it again.") from None


def read_text(path: str | Path, most_bytes: int) -> str:
    size = os.path.getsize(path)
    if opener := _OPENERS.get(Path(path).suffix.lower()):
        with suppress(*_DAMAGED), opener(path, "rb") as file:  # `lines` names the damage
            size = file.seek(most_bytes + 1)  # which stops at the end
    if size > most_bytes:
        raise UserError(f"{path} is over {most_bytes:,} bytes, the most that is read. Split it.")
    return "".join(line for _, line in lines(path))


# Writing that survives a kill, a full disk and a rival process.


@contextmanager
def filling(path: Path) -> Iterator[None]:
    """Within this, a full disk is an error that names `path`, which the system's does not."""
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch.save raises the latter, after the former
        cause = error if isinstance(error, OSError) else error.__context__
        if getattr(cause, "errno", 0) not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UserError(
            f"{path} could not be written, as its disk is full. What was there is whole. Free "
            "some space, and run the same command again."
        ) from None


@contextmanager
def durable(draft: Path, meant_for: Path) -> Iterator[BinaryIO]:
    """A new file, which at the end is whole on the disk."""
    with filling(meant_for), draft.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def put_in_place(draft: Path, path: Path) -> None:
    """In one step. A link is written through, and a private file stays private."""
    with suppress(OSError):
        shutil.copymode(path, draft)
    draft.replace(os.path.realpath(path))


@contextmanager
def replacing(path: Path, keep_as: Path | None = None) -> Iterator[BinaryIO]:
    """For a file of our own, in a folder that we have locked. What was there becomes `keep_as`.

    The draft's name is always the same, so that one which a kill has left is used again.
    """
    beside = path if keep_as else Path(os.path.realpath(path))
    draft = beside.with_name(f".plainasr-{path.name}.partial")
    try:
        with durable(draft, path) as file:
            yield file
        if keep_as and os.path.lexists(path):
            path.replace(keep_as)
        put_in_place(draft, path)
    finally:
        draft.unlink(missing_ok=True)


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
