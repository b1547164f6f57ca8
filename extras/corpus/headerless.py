"""The columns of a table that has no header, where they are certain. A refusal beats a guess."""

import re
from collections import Counter
from difflib import SequenceMatcher

AUDIO_NAME = re.compile(
    r"\.(wav|flac|mp3|ogg|oga|opus|sph|aiff?|aifc|caf|au|w64|m4a|m4b|aac|amr|3gpp?|wma|wv|ape|ac3"
    r"|mp2|spx|gsm|mka|webm|mp4|m4v|mov|mkv|avi|wmv|flv|ogv|mpe?g|mts)$",
    re.I,
)
_NUMBER = re.compile(r"[-+]?\d[\d:.,]*")
_FILE_NAME = re.compile(r"\S+\.(txt|lab|wrd|npy|pt|json|textgrid)", re.I)


def names_audio(cells: list[str]) -> bool:
    return any(AUDIO_NAME.search(cell.strip(' "')) for cell in cells)


def _is_label(cell: str) -> bool:
    """Such as a speaker's name or a number, and not a sentence in a script with no spaces."""
    return bool(re.fullmatch(r"[!-~]{1,40}", cell))


def _shape(cells: list[str], delimiter: str) -> tuple[str, ...]:
    """What one line's columns look like."""
    first, *rest = cells
    is_audio = names_audio([first])
    is_id = delimiter in "|\t" and not re.search(r"\s", first)
    if len(rest) >= 3 and all(map(_NUMBER.fullmatch, rest[:2])) and is_audio:
        return "path", "start", "end", "text"
    # LJ Speech has a name, the text as printed, and the same with its numbers spelt out.
    is_alike = len(rest) == 2 and SequenceMatcher(None, rest[0][:150], rest[1][:150]).ratio() > 0.5
    if is_alike and not re.search(r"[\s|]", first):
        return "path", "as printed", "text"
    if len(rest) == 1 and (delimiter == "|" or is_audio or is_id):
        return "path", "text"
    if len(rest) == 2 and delimiter in "|\t" and (is_audio or is_id):
        return "path", "", ""
    return ()


def _is_speech(column: list[str]) -> bool:
    """Not numbers, times, codes or the names of files."""
    others = [
        _NUMBER.fullmatch(cell) or _FILE_NAME.fullmatch(cell) or names_audio([cell])
        or (_is_label(cell) and re.search(r"\d", cell))
        for cell in filter(None, column)
    ]  # fmt: skip
    return 2 * sum(map(bool, others)) <= len(others)


def _beside_text(column: list[str], delimiter: str) -> str | None:
    """The role of a second column, if it is surely no text."""
    if not all(map(_is_label, filter(None, column))):
        return None
    if not any(column) or all(re.fullmatch(r"\d+\.\d+", cell) for cell in column):
        return "unused"
    repeats = 2 * len(set(column)) <= len(column)
    return "speaker" if repeats or delimiter == "|" or not _is_speech(column) else None


def _seconds(cell: str) -> float:
    parts = reversed(cell.replace(",", ".").split(":"))
    return sum(60**place * float(part) for place, part in enumerate(parts))


def _confirmed(shape: tuple[str, ...], rows: list[list[str]], delimiter: str) -> list[str]:
    """The columns' roles, if all these rows together leave no doubt."""
    columns = [list(column) for column in zip(*rows, strict=False)]
    names = list(shape)
    if shape[-1] == "":
        for text, other in (2, 1), (1, 2):
            has_sentences = not all(map(_is_label, columns[text]))
            if has_sentences and (role := _beside_text(columns[other], delimiter)):
                names[text], names[other] = "text", role
    if "start" in shape:
        try:  # the second might be a duration
            if 10 * sum(_seconds(row[2]) <= _seconds(row[1]) for row in rows) > len(rows):
                return []
        except ValueError:  # marks between thousands, which the rows' own reading understands
            pass
    return names if "text" in names and _is_speech(columns[names.index("text")]) else []


def columns(by_delimiter: dict[str, list[list[str]]]) -> tuple[str, list[str]] | None:
    """The delimiter and the roles, from the first lines as each delimiter would cut them."""
    shapes = {each: [_shape(row, each) for row in rows] for each, rows in by_delimiter.items()}
    votes = Counter((each, shape) for each, found in shapes.items() for shape in found if shape)
    for (delimiter, shape), count in votes.most_common():
        rows = by_delimiter[delimiter]
        if 2 * count >= len(rows):
            # Of three columns, a few may be alike by chance. Any other stray line says nothing.
            fitting = [
                row for row, found in zip(rows, shapes[delimiter], strict=True)
                if found == shape or len(row) == len(shape) == 3
            ]  # fmt: skip
            names = _confirmed(shape, fitting, delimiter)
            return (delimiter, names) if names else None
    return None
