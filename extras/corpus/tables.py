"""Text files into records: JSON in its usual shapes, and tables as people really save them.

Every toolkit's manifest is the same few columns under other names, so a format is a few more
words in `_COLUMNS`. A record is a dict by role, or a string that says what is wrong with the line.
"""

import csv
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice, product
from operator import itemgetter
from pathlib import Path
from typing import Any

from console import UserError
from corpus import headerless
from corpus.headerless import AUDIO_NAME as AUDIO_NAME
from corpus.headerless import names_audio
from runtime.texts import lines

Record = dict[str, Any] | str

# For each role, the names that it goes by. Where a file has several, the earliest here wins.
_COLUMNS = {
    "path": "audio_filepath wav_filename wav path file_name audio audio_path audio_file wav_path "
    "wav_file audio_filename file_path filepath filename file recording",
    "text": "text sentence transcript transcription wrd words normalized_text "
    "normalized_transcription annotation label txt",
    "duration": "duration length dur",
    "start": "offset start start_time begin begin_time onset tmin from",
    "end": "end stop end_time stop_time tmax to",
    "speaker": "speaker speaker_id spk_id client_id spk",
    "channel": "channel",
    "byte_offset": "byte_offset",
    "byte_size": "byte_size",
    "shard": "shard_id",
    "problem": "plainasr_problem",  # a bad row that `prepare.py shard` kept in its place
}
_UNIT = re.compile(r"(_in)?_(?:(ms|msec|milliseconds)|s|secs?|seconds|(hh_mm_)?ss_ms(ec)?)$")
_DELIMITERS = "\t|;,"
_HEAD_LINES = 100  # in which a header is looked for, and the style of quoting
_AHEAD_LINES = 1000  # the most that one quoted cell can take
_MOST_JSON_CHARACTERS = 2**30
# Numbers stay as they were typed, so that a transcript such as 1.50 is still that text.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, strict=False)


@lru_cache(maxsize=256)
def _roles(names: tuple[str, ...]) -> list[tuple[str, str]]:
    """Which of these columns plays each role. A time in milliseconds plays `start_ms` and so on."""
    plain: dict[str, tuple[str, str]] = {}
    for name in names:
        word = re.sub(r"[\W_]+", "_", name.lower()).strip("_")
        word = re.sub(r"^(transcript(ion)?)_text$", r"\1", word)
        unit = _UNIT.search(word)
        plain.setdefault(
            word[: unit.start()] if unit else word, (name, "_ms" if unit and unit[2] else "")
        )
    if "onset" in plain and "offset" in plain:  # to an annotator, an offset is where speech ends
        plain.setdefault("end", plain.pop("offset"))
    found = {
        role: [plain[w] for w in words.split() if w in plain] for role, words in _COLUMNS.items()
    }
    return [(role + columns[0][1], columns[0][0]) for role, columns in found.items() if columns]


@lru_cache(maxsize=256)
def others(names: tuple[str, ...]) -> list[str]:
    """Those of the columns that are the user's own: all but the audio, its times and the text."""
    taken = {name for role, name in _roles(names) if role in ("path", "text") or name == "speaker"}
    for name in names:
        if any(role not in ("path", "text", "speaker", "channel") for role, _ in _roles((name,))):
            taken.add(name)
    return [name for name in names if name.strip() and name not in taken]


def by_role(value: Any, written: str = "") -> Record:
    """`written` is the object as the file has it, which is kept if it has other columns."""
    if not isinstance(value, dict):
        return "is not a JSON object. Write one {...} for each utterance"
    if "supervisions" in value:  # a Lhotse cut, whose names mean other things
        return value
    record = {role: value[name] for role, name in _roles(tuple(value))}
    if record and written and others(tuple(value)):
        record["written"] = written
    return record


def json_record(line: str) -> Record:
    try:
        value, end = _JSON.raw_decode(line := line.strip().lstrip("\ufeff"))
    except (ValueError, RecursionError) as error:
        return f"is not valid JSON ({getattr(error, 'msg', 'too deep')}). Mend it or delete it"
    return (
        by_role(value, line[:end])
        if line[end:] in ("", ",")
        else "has more after its }. Put one row on a line"
    )


def _json_document(path: Path, numbered: Iterator[tuple[int, str]]) -> Iterator[tuple[int, Record]]:
    """One array of rows, one object of rows by name, or rows that each take several lines."""
    parts, size = [], 0
    for _, line in numbered:
        parts.append(line)
        if (size := size + len(line)) > _MOST_JSON_CHARACTERS:
            raise UserError(f"{path} is one JSON value of over 1 GB. Write it as JSON lines.")
    text = "".join(parts)
    name = r'\s*[{,]\s*"((?:[^"\\]|\\.)*)"\s*:\s*'
    by_name = (opening := re.match(name + r"\{", text)) and not _roles((opening[1],))
    between, ending = (
        re.compile(name if by_name else r"[\s,\[\]]*(?=[^\s,\[\]])"),
        r"[\s,]*[\]}]?\s*",
    )
    number, start, end = 1, 0, 0
    while gap := between.match(text, end):
        number, start = number + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = _JSON.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            number = getattr(error, "lineno", number)
            raise UserError(
                f"{path}:{number}: this is not valid JSON ({error}). Mend it."
            ) from None
        yield number, by_role(value, text[start:end])
    if end and not re.fullmatch(ending, text[end:]):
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
    for needed in {"path", "text"}, {"path"}:  # a list of noises has no text
        for (number, line), delimiter in product(head, _DELIMITERS):
            cells = _parsed(line, delimiter) or []
            roles = dict(_roles(tuple(cells)))
            if (
                needed <= roles.keys()
                and not names_audio(cells)
                and ("text" in roles or number == head[0][0])
            ):
                names = [cell.strip().lower() for cell in cells]
                if twice := [
                    name for name in roles.values() if names.count(name.strip().lower()) > 1
                ]:
                    raise UserError(
                        f"{path}:{number}: two columns are called {twice[0]}. Rename one."
                    )
                return delimiter, cells, number
    if found := headerless.columns({x: [_cut(line, x) for _, line in head] for x in _DELIMITERS}):
        return *found, 0
    number, line = next((pair for pair in head if re.search(r"[\t|;,]", pair[1])), head[0])
    delimiter = max(
        _DELIMITERS, key=lambda each: (each in line and each in "\t|", line.count(each))
    )
    cells = _cut(line, delimiter)
    longest = max(cells[1:] or [""], key=lambda cell: sum(map(str.isalpha, cell)))
    names = [
        "text" if cell == longest and any(map(str.isalpha, cell)) else "other" for cell in cells
    ]
    header = delimiter.join(["path", *names[1:]]) if "text" in names[1:] else "path,text"
    raise UserError(
        f"{path}:{number}: found no header, and cannot be sure which column has the audio and "
        f"which what was said, in {line[:100]!r}. Start the table with a line that names each "
        f"column, such as {header!r}. Others that are read are speaker, duration, start and end."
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
        pieces = re.split(f"[\n{delimiter}]", cell) if "\n" in cell else []
        if names_audio(pieces) or (pieces and delimiter in "\t|" and delimiter in cell):
            return None
    return (cells, reader.line_num - 1) if len(cells) == width else None


def _is_filled(line: str) -> bool:
    return bool(line.strip(' \t,;|"'))


def _table(path: Path, numbered: Iterator[tuple[int, str]]) -> Iterator[tuple[int, Record]]:
    numbered = ((number, line.rstrip("\n")) for number, line in numbered)
    ahead = deque(islice(numbered, _AHEAD_LINES))
    head = [pair for pair in ahead if _is_filled(pair[1])][:_HEAD_LINES] or [(1, "")]
    delimiter, names, header_line = _layout(path, head)
    header = dict(head).get(header_line, "")
    places = [(role, names.index(name)) for role, name in _roles(tuple(names))]
    text_place = dict(places).get("text", 0)
    has_others = header_line and others(tuple(map(str.strip, names)))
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
        if "as printed" in names and len(cells) == 2:
            cells.append(cells[1])
        if not text_place < len(cells) <= len(names):
            remedy = (
                f"Put quotes around a cell that holds {delimiter!r}" if surplus else "Complete it"
            )
            yield number, f"has {len(cells)} cells for {len(names)} columns. {remedy}"
            continue
        record = {role: cells[place].strip() for role, place in places if place < len(cells)}
        if re.fullmatch(r"\S+\.(txt|lab)", record.get("text", "")):
            record["problem"] = "has a file's name for its transcript. Put the words themselves"
        if has_others:
            by_name = zip(map(str.strip, names), map(str.strip, cells), strict=False)
            record["written"] = json.dumps(dict(by_name), ensure_ascii=False)
        yield number, record


def _kind(path: Path) -> str:
    starts = [line for _, line in islice(lines(path), _HEAD_LINES) if line.strip()]
    if not starts or re.match(r"\s*\[\s*([{\]]|$)", starts[0]):
        return "document"
    whole_rows = (json_record(line) for line in starts if line.startswith("{") or line is starts[0])
    if any(isinstance(row, dict) and row for row in whole_rows):
        return "lines"
    return "document" if starts[0].lstrip().startswith("{") else "table"


def records(path: Path) -> Iterator[tuple[int, Record]]:
    """Each row of a manifest with its line number, whatever the file is called."""
    kind = _kind(path)
    if kind == "lines":
        return ((number, json_record(line)) for number, line in lines(path) if not line.isspace())
    return (_json_document if kind == "document" else _table)(path, lines(path))


def _columns(texts: tuple[str, ...]) -> dict[str, list[Any]]:
    """The values of JSON lines by role, if they are all objects with the same names."""
    try:
        values = _JSON.decode(f"[{','.join(texts)}]")
        columns = {name: list(map(itemgetter(name), values)) for name in values[0]}
        if (
            len(values) == len(texts)
            and set(map(len, values)) == {len(columns)}
            and "supervisions" not in columns
        ):
            by_role = {role: columns[name] for role, name in _roles(tuple(columns))}
            return by_role | {"written": list(texts)} if others(tuple(columns)) else by_role
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    return {}


def chunks(
    path: Path,
) -> Iterator[tuple[Iterable[int], dict[str, list[Any]], Iterable[tuple[int, Record]]]]:
    """`records` in stretches: their line numbers and columns where regular, and one by one."""
    if _kind(path) != "lines":
        yield (), {}, records(path)
        return
    filled = (pair for pair in lines(path) if not pair[1].isspace())
    while chunk := list(islice(filled, 256)):
        numbers, texts = zip(*chunk, strict=True)
        yield numbers, _columns(texts), zip(numbers, map(json_record, texts), strict=True)
