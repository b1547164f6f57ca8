"""The files that a command writes for its user.

The one rule: a command replaces only what plainasr wrote there, byte for byte. For that, the cache
has a receipt for each output. It is checked before the work, and again at the moment of replacing.
"""

import argparse
import gzip
import hashlib
import json
import lzma
import os
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO

import cache
import console
from console import UserError

# A name that ends in one of these promises that format.
_FORMATS = """.png .jpg .jpeg .svg .pdf .gif .wav .flac .mp3 .ogg .opus .m4a .aif .aiff .csv .tsv
.xlsx .parquet .srt .vtt .bin .binary .klm .bz2 .zst .zip .7z .tar""".split()
_checked: dict[str, str] = {}  # by path: the digest of what was there before the work began


def of_format(suffix: str) -> Callable[[str], Path]:
    """A flag's `type`, for an output whose name must not promise another format."""

    def path(text: str) -> Path:
        promised = Path(text.lower().removesuffix(".gz").removesuffix(".xz")).suffix
        if promised != suffix and promised in _FORMATS:
            raise argparse.ArgumentTypeError(
                f"it cannot write {promised}. End the name in {suffix}"
            )
        return console.expanded(text)

    return path


def _is_standard_output(path: Path) -> bool:
    return path.exists() and os.path.samestat(path.stat(), os.fstat(1))


def is_stream(path: Path) -> bool:
    """A device or a pipe, which can be written to but not replaced."""
    return _is_standard_output(path) or (path.exists() and not path.is_file())


def _digest(path: Path) -> str:
    """Empty where there is nothing to lose."""
    if not path.exists() or is_stream(path) or path.stat().st_size == 0:
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _receipt_path(path: Path) -> Path:
    return cache.place(["output", os.path.realpath(path)])


def receipt(path: Path) -> dict[str, str]:
    """The `digest` of what we last wrote at this path, and the `source` that it was made from."""
    with suppress(OSError, ValueError, UserError):
        return json.loads(_receipt_path(path).read_bytes())
    return {}


def is_replaceable(path: Path) -> bool:
    return _digest(path) in ("", receipt(path).get("digest"))


def _draft_of(path: Path) -> Path:
    return Path(os.path.realpath(path)).with_name(f".plainasr-{secrets.token_hex(6)}.partial")


def check(
    paths: Iterable[Path | None], overwrite: bool, inputs: Iterable[str | Path | None] = ()
) -> None:
    """Before any long work, refuse an output that cannot be written, or would lose something."""
    taken = {os.path.realpath(path) for path in inputs if path}
    for path in filter(None, paths):
        if path.is_dir() or not path.parent.is_dir():
            raise UserError(f"the output {path} must name a file, in a folder that exists.")
        if is_stream(path):
            continue
        if (real := os.path.realpath(path)) in taken:
            raise UserError(f"the output {path} is also an input, or another output. Rename it.")
        taken.add(real)
        try:
            (draft := _draft_of(path)).touch()
            draft.unlink()
        except OSError as error:
            raise UserError(
                f"the output {path} cannot be written ({error.strerror}). Write somewhere else."
            ) from None
        _checked[real] = _digest(path)
        if not overwrite and _checked[real] not in ("", receipt(path).get("digest")):
            raise UserError(
                f"this would overwrite {path}, which plainasr did not write, or which has been "
                "changed since. Write somewhere else, or add --overwrite."
            )


def _has_changed(path: Path) -> bool:
    before = _checked.pop(os.path.realpath(path), None)
    return before is not None and _digest(path) not in ("", before)


def _compressing(file: BinaryIO, path: Path) -> Any:
    if path.suffix.lower() == ".gz":
        return gzip.GzipFile("", "wb", 6, file, mtime=0)
    return lzma.open(file, "wb", preset=1) if path.suffix.lower() == ".xz" else nullcontext(file)


@contextmanager
def write_all(paths: Sequence[Path], source: str = "") -> Iterator[list[BinaryIO]]:
    """Files that belong together. None is replaced until all are whole on the disk.

    If one of those that are there has changed since `check`, they all stay, with ours beside them.
    """
    drafts = [_draft_of(path) for path in paths]
    try:
        with ExitStack() as stack:
            files = []
            for path, draft in zip(paths, drafts, strict=True):
                file = stack.enter_context(console.durable(draft, path))
                files.append(stack.enter_context(_compressing(file, path)))
            yield files
        changed = [path for path in paths if _has_changed(path)]
        targets = [console.unused_name(path) if changed else path for path in paths]
        digests = [_digest(draft) for draft in drafts]
        for draft, target in zip(drafts, targets, strict=True):
            console.put_in_place(draft, target)
    finally:
        for draft in drafts:
            draft.unlink(missing_ok=True)
    with suppress(OSError, UserError):  # with no receipt, a file is only treated as someone else's
        for target, digest in zip(targets, digests, strict=True):
            _receipt_path(target).write_text(json.dumps({"digest": digest, "source": source}))
    if changed:
        raise UserError(
            f"{changed[0]} was saved by someone else while this ran, and stays as it is. The "
            f"result is in {', '.join(map(str, targets))}."
        )


@contextmanager
def write(path: Path, source: str = "") -> Iterator[BinaryIO]:
    """One file, compressed if its name ends in .gz or .xz. `source` goes into its receipt."""
    if not is_stream(path):
        with write_all([path], source) as [file]:
            yield file
        return
    sys.stdout.flush()
    with (
        console.filling(path),
        open(os.dup(1) if _is_standard_output(path) else path, "wb") as file,
        _compressing(file, path) as sink,
    ):
        yield sink
