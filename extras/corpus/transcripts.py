"""One recording's words, from the file beside it. Times and tier names are never taken for them."""

import re
from pathlib import Path

import console

TIMED = (
    "has times in its text. Give the words alone, or the annotation itself: Audacity's labels, or "
    "a .eaf, .TextGrid, .srt, .vtt or .stm file"
)
MOST_BYTES = 20_000_000  # some hundreds of hours
_CLOCK = r"\d+:\d\d(?::\d\d)?(?:[.,]\d+)?"
_SECONDS = rf"(?:{_CLOCK}|\d+(?:[.,]\d+)?)"
_EXACT = r"(?:\d+\.\d\d+|\d+:\d\d:\d\d[.,\d]*)"
# A start and an end, set out as no sentence would have them: around an arrow, or as columns.
_START_AND_END = re.compile(
    rf"{_SECONDS}s? *--?> *{_SECONDS}|(?:^|\t){_SECONDS}\t{_SECONDS}(?:\t|$)"
    rf'|^{_EXACT}[ -]+{_EXACT} |(?:^|[,;])"?{_EXACT}"?[,;]"?{_EXACT}"?[,;]'
    r'|^File type = "ooTextFile|^\s*<\?xml'
)
# What a sentence may have too, but not line after line, as a meeting's minutes do.
_STAMPED = re.compile(rf"^\W?{_CLOCK}\b|\b{_CLOCK}\W?$|\b{_EXACT} +(?:- )?{_EXACT}\b")
_TIMIT = re.compile(r"\A0 \d{4,} (?=\D)")  # its first and last sample
LABEL = re.compile(r"(\d+[.,]\d+)\t(\d+[.,]\d+)(?:\t([^\t]*))?")  # a line of Audacity's


def has_times(text: str) -> bool:
    lines = [line.strip(" ") for line in text.split("\n", 200)[:200] if line.strip()]
    timed = sum(bool(_START_AND_END.search(line[:500])) for line in lines)
    stamped = sum(bool(_STAMPED.search(line[:500])) for line in lines)
    return 8 * timed >= len(lines) > 0 or (stamped > 1 and 4 * stamped >= len(lines))


def is_labels(path: Path | str) -> bool:
    try:
        first = next((line for _, line in console.lines(path) if line.strip()), "")
    except (console.UserError, OSError):  # which whoever reads it next will report
        return False
    return bool(LABEL.fullmatch(first.strip()))


def read(path: Path | str) -> str | None:
    """On one line. None if it has times."""
    text = console.read_text(path, MOST_BYTES)
    if has_times(text):
        return None
    return _TIMIT.sub("", " ".join(line.strip() for line in text.split("\n")).strip())
