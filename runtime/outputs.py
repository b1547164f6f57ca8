"""The one rule for all that a command writes: it may replace only an earlier output of its kind.

A kind is known by how its files begin, never by their names. Where a format has no sign of its
own, the writer adds one. Every command asks here before any long work.
"""

import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from console import UserError
from runtime import files

_HEAD_BYTES = 1 << 20


class Kind(NamedTuple):
    name: str
    beginning: bytes  # a regular expression


def picture(subject: str) -> Kind:
    """`plots.drawing` names the subject in the PNG's Software field."""
    return Kind(f"a picture of {subject}", rb"\x89PNG(?s:.{,200})plainasr: " + subject.encode())


SCORED_ROWS = Kind("an --output of decode.py", rb'\{"audio_filepath": .*"pred_text": ')
# Nothing else tells these rows from a user's own manifest, so their first line ends in a tab.
CHECKED_ROWS = Kind("an --output of prepare.py check", rb'\{"audio_filepath": .*\}\t\n')
PUBLIC_ROWS = Kind("this corpus's manifest", rb'\{"audio_filepath": "(an4/wav|LibriSpeech)/')
SYNTHETIC_ROWS = Kind("a synthetic manifest", rb'.*"speaker": "(train|valid)-voice-0"')
LANGUAGE_MODEL = Kind(
    "a model from lm.py train", rb"\\data\\\n(ngram .*\n)+\n\\1-grams:\n-99\.000000\t<s>"
)
AUGMENTED_SOUND = Kind("a sound from augment.py", rb"RIFF(?s:.{,200})plainasr")
ONNX_MODEL = Kind("a model from export.py", rb"\x08(?s:.)\x12\x08plainasr")
# Other toolkits' lists begin alike, so this counts only beside such a model.
TOKEN_LIST = Kind("a token list from export.py", rb"<blank> 0\n")
RUN_CONFIG = Kind("a run's config", rb'\{\r?\n  "format": \d+,\r?\n  "train": ')
# A run folder of format 1 has curves with only the plotting library's name in them.
RUN_CURVES = Kind("a run's curves", rb"\x89PNG(?s:.{,200})(plainasr: the curves|Matplotlib)")
HELD_OUT_ROWS = Kind("a run's held-out rows", rb'.*, "validates": true\}\n')
RUN_LINES = Kind("a file of the run", b"")  # which its folder vouches for, damaged or not
# For a file that has no sign, such as a transcript, which somebody may have typed or corrected.
UNMARKED = Kind("one of this command's own files", rb"(?!)")


def holds(path: Path, kind: Kind) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    with suppress(zlib.error):  # unless it is gzipped, it stays as it is
        head = zlib.decompressobj(wbits=31).decompress(head, _HEAD_BYTES)
    return bool(re.match(kind.beginning, head))


def is_free(path: Path, kind: Kind) -> bool:
    """Would writing here lose nothing but an earlier output of this kind?"""
    if not path.exists() or files.is_stream(path):
        return True
    return path.is_file() and (path.stat().st_size == 0 or holds(path, kind))


def check(path: Path, kind: Kind, inputs: Iterable[str | Path] = ()) -> None:
    """Refuse an output that cannot be written, or would replace an input or another kind."""
    if path.is_dir() or not path.parent.is_dir():
        raise UserError(f"the output {path} must name a file, in a folder that exists.")
    if path.is_file() and any(Path(each).is_file() and path.samefile(each) for each in inputs):
        raise UserError(f"the output {path} would overwrite an input. Choose another name.")
    if not is_free(path, kind):
        raise UserError(
            f"this would overwrite {path}, which is not {kind.name}. Move or delete that file, or "
            "write somewhere else."
        )


def check_apart(*paths: Path | None) -> None:
    """Refuse two outputs of one command that are the same file."""
    real = [path.resolve() for path in paths if path and not files.is_stream(path)]
    if len(set(real)) < len(real):
        raise UserError(f"two outputs would both be {real[0]}. Give each a name of its own.")
