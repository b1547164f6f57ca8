"""One recording's words, from the file beside it. Times and tier names are never taken for them."""

import re
from pathlib import Path

from runtime import texts

TIMED = (
    "has times in its text. Give the words alone, or the annotation itself: a .eaf, .TextGrid, "
    ".srt, .vtt or .stm file"
)
MOST_BYTES = 20_000_000  # some hundreds of hours
_CLOCK = r"\d+:\d\d(?::\d\d)?(?:[.,]\d+)?"
_SECONDS = rf"(?:{_CLOCK}|\d+(?:[.,]\d+)?)"
# Subtitles and the output of other recognisers, or an export from ELAN, Praat or Audacity.
_START_AND_END = re.compile(
    rf"{_SECONDS}s? *--?> *{_SECONDS}|(?:^|\t){_SECONDS}\t{_SECONDS}(?:\t|$)"
    rf'|(?:^|[ ,;"])(?:\d+\.\d\d+[ ,;"]+\d+\.\d\d+|\d+:\d\d:\d\d\S*[ ,;-]+\d+:\d\d:\d\d)'
    r'|^File type = "ooTextFile|^\s*<\?xml'
)
_STAMPED = re.compile(rf"^\W?{_CLOCK}\b|\b{_CLOCK}\W?$")  # as a meeting's minutes are
_TIMIT = re.compile(r"\A0 \d{4,} (?=\D)")  # its first and last sample


def has_times(text: str) -> bool:
    lines = [line.strip(" ") for line in text.split("\n", 200)[:200] if line.strip()]
    timed = sum(bool(_START_AND_END.search(line[:500])) for line in lines)
    stamped = sum(bool(_STAMPED.search(line[:500])) for line in lines)
    return 8 * timed >= len(lines) > 0 or (stamped > 1 and 4 * stamped >= len(lines))


def read(path: Path | str) -> str | None:
    """On one line. None if it has times."""
    text = texts.whole(path, MOST_BYTES)
    if has_times(text):
        return None
    return _TIMIT.sub("", " ".join(line.strip() for line in text.split("\n")).strip())
