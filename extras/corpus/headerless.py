"""The few tables that need no header, because what their columns hold leaves no doubt."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher

from extras.corpus.columns import AUDIO_NAME, number

LJ_SPEECH = ["path", "", "text"]  # a name, the text as printed, and with its numbers spelt out
_FLEURS = ["id", "path", "raw_text", "text", "", "", "gender"]
_LABEL = re.compile(r"[!-~]{0,40}")  # such as a name, and not a sentence that has no spaces
_ID = re.compile(r"(?=.*\d)(?=.*[^\d.])[\w./-]{3,}", re.A)  # with a digit, yet no number
_CODE = re.compile(r"(?=.*\d)[!-~]{1,40}|\S+\.(txt|lab|wrd|npy|pt|json|textgrid)", re.I)


def names_audio(cells: Iterable[str]) -> bool:
    return any(AUDIO_NAME.search(cell.strip(' "')) for cell in cells)


def _mostly(answers: Iterable[object], share: float = 0.5) -> bool:
    counts = Counter(map(bool, answers))
    return counts[True] > share * counts.total()


def _is_speech(column: Sequence[str]) -> bool:
    """Not numbers, times, codes or the names of files."""
    return not _mostly(_CODE.fullmatch(cell) or names_audio([cell]) for cell in column if cell)


def is_keyed(lines: list[str]) -> bool:
    """Is each line an ID, a space and words, as in Kaldi's `text`?"""
    rows = [[*line.split(maxsplit=2), ""] for line in lines]
    keys, seconds = [row[0] for row in rows], [row[1] for row in rows]
    return (
        len(set(keys)) == len(keys) > 1
        and all(map(_ID.fullmatch, keys))
        and not _mostly(("\t" in line or "|" in line for line in lines), 0.1)
        and not _mostly(re.match("[,;]", word) for word in seconds)
        and _is_speech(seconds)
    )


def _of_three(columns: list[tuple[str, ...]], delimiter: str) -> list[str]:
    pairs = zip(columns[1], columns[2], strict=True)
    if _mostly(SequenceMatcher(None, a[:150], b[:150]).ratio() > 0.5 for a, b in pairs):
        return LJ_SPEECH
    labels = [place for place in (1, 2) if all(map(_LABEL.fullmatch, columns[place]))]
    if len(labels) != 1 or delimiter not in "\t|":
        return []
    names, column = ["path", "text", "text"], columns[labels[0]]
    is_decimal = all(re.fullmatch(r"\d+\.\d+", cell) for cell in column)
    names[labels[0]] = "" if is_decimal else "speaker"
    return names if 2 * len(set(column)) <= len(column) or not _is_speech(column) else []


def names(rows: list[list[str]], delimiter: str) -> list[str]:
    """The columns' names, from the first lines as `delimiter` cuts them. Empty, if in doubt."""
    rows = [row[:4] if names_audio(row[:1]) else row for row in rows]  # a text may have commas
    width, count = Counter(map(len, rows)).most_common(1)[0]
    if width < 2 or 2 * count < len(rows):
        return []
    columns = list(zip(*(row for row in rows if len(row) == width), strict=True))
    is_audio = [_mostly(names_audio([cell]) for cell in column) for column in columns]
    is_id = not _mostly(re.search(r"[\s|]|^\d+\.\d+$", cell) for cell in columns[0])
    if is_audio[0] and len(rows[0]) == width and not names_audio(rows[0][:1]):
        return []  # it has a header, of unknown names
    found = []
    if width == len(_FLEURS) and is_audio[1] and all(map(str.isdecimal, columns[5])):
        found = _FLEURS
    elif width == 4 and is_audio[0]:
        times = zip(columns[1], columns[2], strict=True)  # the second might be a duration
        if _mostly((number(start) < number(end) for start, end in times), 0.89):
            found = ["path", "start", "end", "text"]
    elif width == 3 and (is_audio[0] or is_id):
        found = _of_three(columns, delimiter)
    elif width == 2 and (is_audio[0] or delimiter == "|" or (is_id and delimiter == "\t")):
        found = ["path", "text"]
    return found if found and _is_speech(columns[found.index("text")]) else []
