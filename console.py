"""How the commands speak: results on standard output, everything else on standard error.

A mistake of the user's is a `UserError`, which ends a command with one paragraph and status 2.
"""

import argparse
import difflib
import io
import os
import re
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from tqdm import tqdm

installed = False  # is this the `plainasr` command, and not a script of a checkout?


class UserError(Exception):
    """Something that the user can put right. The message says what, where and how."""


def printable(text: str) -> str:
    """With no control character, by which a transcript could take over a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def escaped(name: object) -> str:
    """A file's name on one line, with what cannot be shown spelt out, such as \\n or \\x1b."""
    unfit = r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]"
    return re.sub(unfit, lambda match: ascii(match[0])[1:-1], str(name))


def _as_typed(message: str) -> str:
    """With any script that it names spelt as this user would run it."""
    script = r"(?<![\w/\\.-])(?:python )?(train|decode|transcribe|export|prepare|lm|augment)\.py\b"
    return re.sub(script, r"plainasr \1", message) if installed else message


def say(message: str) -> None:
    """Print a note above any progress bar, once however many ranks are running."""
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(printable(_as_typed(message)), file=sys.stderr)


def warn(message: str) -> None:
    say(f"warning: {message}")


class ProgressBar(tqdm):
    """A bar with the time left on a terminal, and a plain line twice a minute in a log file."""

    def __init__(
        self, total: int | None, done: int = 0, name: str = "", unit: str = "step"
    ) -> None:
        self._shown = time.monotonic()
        super().__init__(
            desc=name, total=total, initial=done, unit=unit, unit_scale=bool(name), smoothing=0.02,
            delay=2 if name else 0, leave=False, dynamic_ncols=True,
            disable=os.environ.get("RANK", "0") != "0",
            file=sys.stderr if sys.stderr.isatty() else io.StringIO(),
        )  # fmt: skip

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if sys.stderr.isatty():
            return super().display(msg, pos)
        if msg is None and time.monotonic() > self._shown + 30:
            self._shown = time.monotonic()
            print(self.format_meter(**self.format_dict | {"ncols": 0}), file=sys.stderr)
        return False


def nearest(word: str, known: Iterable[str]) -> str:
    """A hint for a misspelt word: the nearest right one, or failing that all of them."""
    known = list(known)
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(known)}."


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


def command(main: Callable[[list[str]], object]) -> None:
    """Run a script's `main`, and turn what is not a bug into a message with no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # any script, on any terminal
    try:
        main(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # what read our output, such as `head`, has had enough
        for stream in sys.stdout, sys.stderr:  # or Python would complain as it flushes them
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        sys.exit(141)  # as for any command that the pipe ends
    except (UserError, OSError) as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(3)  # if the first rank fails too, torchrun ends this one: one message
        print(printable(_as_typed(f"error: {error}")), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
