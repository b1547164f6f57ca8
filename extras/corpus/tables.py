"""Text files into records: JSON in its usual shapes, and tables as people really save them."""

import csv
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

import console
import manifest
from console import UserError
from extras.corpus import headerless, kaldi
from extras.corpus.columns import AUDIO_NAME, NAMES, Record, roles

_DELIMITERS = "\t|;,"
_HEAD_LINES = 100  # in which a header is looked for, and the style of quoting
_AHEAD_LINES = 1000  # the most that one quoted cell can take
_MOST_JSON_BYTES = 2**30
_JSON = json.JSONDecoder(strict=False)


def _json_document(path: Path) -> Iterator[tuple[int, Record]]:
    """One array of rows, one object of rows by name, or rows that each take several lines."""
    text = console.read_text(path, _MOST_JSON_BYTES)
    name = r'\s*[{,]\s*"((?:[^"\\]|\\.)*)"\s*:\s*'
    by_name = (opening := re.match(name + r"\{", text)) and not roles((opening[1],))
    between = re.compile(name if by_name else r"[\s,\[\]]*(?=[^\s,\[\]])")
    number, start, end = 1, 0, 0
    while gap := between.match(text, end):
        number, start = number + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = _JSON.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            number = getattr(error, "lineno", number)
            raise UserError(f"{path}:{number}: this is not valid JSON ({error}).") from None
        yield number, value if isinstance(value, dict) else "is not a JSON object. Write a {...}"
    if end and not re.fullmatch(r"[\s,]*[\]}]?\s*", text[end:]):
        number += text.count("\n", start, end)
        raise UserError(f"{path}:{number}: the JSON is not valid after this row. Mend it.")


def _parsed(line: str, delimiter: str) -> list[str] | None:
    """The cells, or None if the line's quotes are not those of a CSV writer."""
    if '"' not in line:
        return line.split(delimiter)
    try:
        return next(csv.reader([line], delimiter=delimiter, strict=True, skipinitialspace=True))
    except csv.Error:
        return None


def _cut(line: str, delimiter: str) -> list[str]:
    line = line.rstrip(delimiter + " ")
    return [cell.strip() for cell in _parsed(line, delimiter) or line.split(delimiter)]


def _layout(path: Path, head: list[tuple[int, str]]) -> tuple[str, list[str], int]:
    """The delimiter, the columns' names, and the line of the header, which may be under a title."""
    for needed, lines in ({"path", "text"}, head), ({"path"}, head[:1]):  # noises have no text
        for (number, line), delimiter in product(lines, _DELIMITERS):
            names = [cell.strip() for cell in _parsed(line, delimiter) or []]
            if needed <= roles(tuple(names)).keys() and not any(map(AUDIO_NAME.search, names)):
                lowered = [name.lower() for name in names]
                for name in roles(tuple(names)).values():
                    if lowered.count(name.lower()) > 1:
                        raise UserError(f"{path}:{number}: two columns are {name}. Rename one.")
                return delimiter, names, number
    for delimiter in _DELIMITERS:
        if names := headerless.names([_cut(line, delimiter) for _, line in head], delimiter):
            return delimiter, names, 0
    known = "".join(f"\n  {role}: {', '.join(words.split())}" for role, words in NAMES.items())
    raise UserError(
        f"{path}:{head[0][0]}: found no header that names the audio and the text, in "
        f"{head[0][1][:100]!r}. Start the table with one. These names are known:{known}"
    )


def _over_lines(
    line: str, following: Iterable[str], delimiter: str, width: int
) -> tuple[list[str], int] | None:
    """The cells of a row with line breaks in quotes, and how many more lines it takes."""
    lines = (each + "\n" for each in chain([line], following))
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    try:
        cells = next(reader)
    except csv.Error:
        return None
    for cell in cells:  # a quote that was never closed must not swallow rows
        if "\n" in cell and headerless.names_audio(re.split(f"[\n{delimiter}]", cell)):
            return None
        if "\n" in cell and delimiter in "\t|" and delimiter in cell:
            return None
    return (cells, reader.line_num - 1) if len(cells) == width else None


def _is_filled(line: str) -> bool:
    return bool(line.strip(' \t,;|"'))


def _table(path: Path) -> Iterator[tuple[int, Record]]:
    numbered = ((number, line.rstrip("\n")) for number, line in console.lines(path))
    ahead = deque(islice(numbered, _AHEAD_LINES))
    if not (head := [pair for pair in ahead if _is_filled(pair[1])][:_HEAD_LINES]):
        return
    delimiter, names, header_line = _layout(path, head)
    header = dict(head).get(header_line, "")
    text_name = roles(tuple(names)).get("text", "")
    text_place = names.index(text_name) if text_name else 0
    # Common Voice and LJ Speech leave a sentence's quotes bare, where a CSV writer doubles them.
    may_be_bare = delimiter in "\t|" and not (header or head[0][1]).startswith('"')
    is_bare = delimiter == "|" or "sentence_id" in names
    is_bare |= any(re.search(r'(^|\t)[^"\t]+"|[^"\t]"[^"\t]', line) for _, line in head)

    def cells_of(line: str) -> list[str]:
        raw, cells = line.split(delimiter), _parsed(line, delimiter)
        following = (each for _, each in ahead)
        if cells is None and (whole := _over_lines(line, following, delimiter, len(names))):
            for _ in range(whole[1]):
                ahead.popleft()
            return whole[0]
        if cells and may_be_bare and len(raw) == len(names) != len(cells):
            return raw
        if cells and may_be_bare and len(raw) == len(cells) > text_place:
            sentence = raw[text_place]
            if '""' not in sentence and (is_bare or "," not in sentence):
                cells[text_place] = sentence
        return cells or raw

    while ahead:
        number, line = ahead.popleft()
        ahead.extend(islice(numbered, _AHEAD_LINES - len(ahead)))
        if number <= header_line or line.lstrip("\ufeff") == header:
            continue
        if not _is_filled(line) and line.count('"') % 2 == 0:
            continue
        cells = cells_of(line)
        while len(cells) > len(names) and not cells[-1].strip():
            cells.pop()
        surplus = cells[len(names) :]
        typed_commas = text_place == len(names) - 1 and all(cell[:1] == " " for cell in surplus)
        if surplus and typed_commas and not cells[text_place].strip().isdigit():
            cells[text_place:] = [delimiter.join(cells[text_place:])]
        if names == headerless.LJ_SPEECH and len(cells) == 2:
            cells.append(cells[1])
        if not text_place < len(cells) <= len(names):
            remedy = f"Quote a cell that holds {delimiter!r}" if surplus else "Complete it"
            yield number, f"has {len(cells)} cells for {len(names)} columns. {remedy}"
            continue
        record: dict[str, Any] = dict(zip(names, map(str.strip, cells), strict=False))
        if text_name and re.fullmatch(r"\S+\.(txt|lab)", record[text_name]):
            record["plainasr_problem"] = "has a file's name for its transcript. Put the words"
        if re.match(r"""\[?\{["']\w+["']:""", record.get(text_name, "")):  # as Label Studio's
            record["plainasr_problem"] = "has JSON for its transcript. Put the words"
        yield number, record | ({text_name: record[text_name] or None} if text_name else {})


def _keyed(path: Path) -> Iterator[tuple[int, Record]]:
    for number, key, text in kaldi.keyed(path):
        yield number, {"path": key, "text": text or None}


def is_json(path: Path) -> bool:
    first = next((line for _, line in console.lines(path) if line.strip()), "")
    return bool(re.match(r"\s*(\{|\[\s*([{\]]|$))", first)) and not first.startswith("{data_root")


def records(path: Path) -> Iterator[tuple[int, Record]]:
    """Each row of a manifest with its line number, whatever the file is called."""
    head = [line for _, line in islice(console.lines(path), _HEAD_LINES) if line.strip()]
    if not is_json(path):
        return _keyed(path) if headerless.is_keyed(head) else _table(path)
    whole = (manifest.parsed(line) for line in head if line.startswith("{") or line is head[0])
    is_lines = any(
        isinstance(row, dict) and (roles(tuple(row)) or "supervisions" in row) for row in whole
    )
    if not is_lines or head[0].lstrip().startswith("["):
        return _json_document(path)
    filled = (pair for pair in console.lines(path) if not pair[1].isspace())
    return ((number, manifest.parsed(line)) for number, line in filled)
