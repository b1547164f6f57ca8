"""Other toolkits' columns, under our names and in seconds.

Every manifest is the same few columns under other names, so a format is a few more words in
`NAMES`. What comes out is a record of our own form, for `manifest.to_row`.
"""

import math
import os
import re
from functools import lru_cache
from typing import Any

import audio
import manifest

Record = dict[str, Any] | str  # a row's columns, or what is wrong with its line

AUDIO_NAME = re.compile(
    r"\.(wav|flac|mp3|ogg|oga|opus|sph|aiff?|aifc|caf|au|w64|m4a|m4b|aac|amr|3gpp?|wma|wv|ape|ac3"
    r"|mp2|spx|gsm|mka|webm|mp4|m4v|mov|mkv|avi|wmv|flv|ogv|mpe?g|mts)$",
    re.I,
)
SPLIT_NAME = re.compile(
    r"(?:.*[-_.])?(train|dev|val|eval|test)(?:ing|id|idation|uation)?(?![a-z])", re.I
)
# For each role, the names that it goes by. Where a file has several, the earliest here wins.
NAMES = {
    "path": "audio_filepath wav_filename wav path file_name audio audio_path audio_file wav_path "
    "wav_file audio_filename file_path filepath filename file recording",
    "text": "text sentence transcript transcription wrd words normalized_text "
    "normalized_transcription annotation label txt",
    "duration": "duration length dur",
    "start": "offset start start_time begin begin_time onset tmin from",
    "end": "end stop end_time stop_time tmax to",
    "speaker": "speaker speaker_id spk_id client_id spk",
    "channel": "channel",
    "split": "split subset partition set",
}
_ALIKE = "text sentence transcript transcription".split()  # none is surer than another
_UNIT = re.compile(r"(_in)?_(?:(ms|msec|milliseconds)|s|secs?|seconds|(hh_mm_)?ss_ms(ec)?)$")
_MISSING = (None, "", "NaN", "nan", "NA", "N/A", "n/a", "#N/A", "null", "None")
_TICKS_A_SECOND = (1, 1000, 8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000, 96000)


@lru_cache(maxsize=256)
def roles(names: tuple[str, ...]) -> dict[str, str]:
    """Which of these columns plays each role. A time in milliseconds plays `start_ms` and so on."""
    plain: dict[str, tuple[str, str]] = {}
    for name in names:
        word = re.sub(r"[\W_]+", "_", name.lower()).strip("_")
        word = re.sub(r"^(transcript(ion)?)_text$", r"\1", word)
        unit = _UNIT.search(word)
        plain.setdefault(_UNIT.sub("", word), (name, "_ms" if unit and unit[2] else ""))
    if "onset" in plain and "offset" in plain:  # to an annotator, an offset is where speech ends
        plain.setdefault("end", plain.pop("offset"))
    found = {}
    for role, words in NAMES.items():
        for name, unit_name in [plain[word] for word in words.split() if word in plain][:1]:
            found[role + unit_name] = name
    return found


def by_role(record: dict[str, Any]) -> dict[str, Any]:
    return {role: record[name] for role, name in roles(tuple(record)).items()}


@lru_cache(maxsize=256)
def _others(names: tuple[str, ...]) -> list[str]:
    """The user's own columns. The speaker's and the split's are too, for a report to go by."""
    taken = {name for role, name in roles(names).items() if role not in ("speaker", "split")}
    return [name for name in names if name.strip() and name not in taken]


@lru_cache(maxsize=256)
def _transcripts(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if name.strip().lower() in _ALIKE]


def _letters(text: Any) -> str:
    return "".join(filter(str.isalpha, str(text or "").casefold()))


def _text_problem(record: dict[str, Any]) -> str:
    """Why the column that plays `text` may not be the transcript."""
    if not (name := roles(tuple(record)).get("text")):
        return ""
    for other in _transcripts(tuple(record)):
        words = "" if other == name or record[other] in _MISSING else _letters(record[other])
        if words and words != _letters(record[name]):
            return f"has two transcripts, in `{name}` and `{other}`. Rename the one not wanted"
    if name.lower() == "label" and re.fullmatch(r"-?\d+", str(record[name]).strip()):
        return f"has a class's number in `{name}`. Give its words in a column `text`"
    return ""


def number(value: Any) -> float:
    """Plain, with a decimal comma, or as a clock's 1:02.5. Anything else is NaN."""
    try:
        return float(value)
    except (ValueError, TypeError, OverflowError):
        # A mark between thousands is sure only where a decimal mark follows it.
        text = re.sub(r"(?<=\d)[,.\s](?=\d{3}[.,]\d+$)", "", str(value).strip())
    if not (clock := re.fullmatch(r"(?:(?:(\d+):)?(\d+):)?(\d+(?:[.,]\d+)?) ?s?", text)):
        return math.nan
    hours, minutes, seconds = (float(part.replace(",", ".")) for part in clock.groups("0"))
    return 3600 * hours + 60 * minutes + seconds


def _time(values: dict[str, Any], role: str) -> float | None:
    value, unit = (values[role], 1) if role in values else (values.get(role + "_ms"), 1000)
    if value in _MISSING or value != value:  # the latter is NaN, as pandas writes a gap
        return None
    if not 0 <= (found := number(value)) < 1e15:
        raise ValueError(f"has the {role} {value!r:.40}. Write a number from 0 up, such as 2.5")
    return found / unit


def _times(values: dict[str, Any], sampled_file: str) -> dict[str, float | None]:
    """The offset and the duration. With a `sampled_file`, the start and end count its samples."""
    duration = _time(values, "duration")
    if values.keys().isdisjoint(("start", "end", "start_ms", "end_ms")):
        return {"duration": duration}
    start, end = _time(values, "start"), _time(values, "end")
    if end is None:
        return {"offset": start, "duration": duration}
    if start is None and values.keys() & {"start", "start_ms"}:
        raise ValueError("has an end but no start. Fill it in")
    start = start or 0.0
    if end <= start:
        raise ValueError(f"ends at {end:g}, which is not after its start at {start:g}. Correct it")
    span, ticks = end - start, 1
    if duration:  # SpeechBrain counts samples, at a rate that the duration gives away
        ticks = min(_TICKS_A_SECOND, key=lambda rate: abs(math.log(span / duration / rate)))
    elif sampled_file:
        with audio.open_audio(audio.Clip(sampled_file)) as file:
            ticks = file.samplerate
    if span / ticks > audio.LONGEST_SECONDS:
        raise ValueError(
            f"lasts over {audio.LONGEST_SECONDS} s. Cut it up, or if its times are not seconds, "
            "call their columns start_ms and end_ms"
        )
    return {"offset": start / ticks, "duration": round(span / ticks, 6)}


def our_form(record: dict[str, Any], root: str = "", is_cut: bool = False) -> dict[str, Any]:
    """Columns with no role stay, as the user's own. `root` is where relative paths start.

    Where the audio `is_cut` out already, its times only say where it came from.
    """
    values = by_role(record)
    ours = {name: record[name] for name in _others(tuple(record))}
    # SpeechBrain's {file, start, stop}, or Hugging Face's {path}.
    if is_nested := isinstance(values.get("path"), dict):
        values |= by_role(values["path"])
    path, text = values.get("path"), values.get("text")
    if isinstance(path, str) and "data_root" in path:
        path = re.sub(r"^\s*(\$data_root|\$?\{data_root\})[/\\]?", "", path)
    ours |= {role: values[role] for role in ("speaker", "channel", "split") if role in values}
    ours["audio_filepath"] = path
    ours["text"] = str(text) if type(text) in (int, float) and text == text else text
    if problem := _text_problem(record):
        ours["plainasr_problem"] = ours.get("plainasr_problem") or problem
    if is_cut:
        return ours
    try:
        return ours | _times(values, os.path.join(root, str(path)) if is_nested else "")
    except (ValueError, audio.BadAudio) as error:
        return ours | {"plainasr_problem": ours.get("plainasr_problem") or str(error)}


def to_row(source: str, line: int, record: Record, root: str = "") -> manifest.Row:
    if isinstance(record, str):
        return manifest.Row(source, line, problem=record)
    return manifest.to_row(source, line, our_form(record, root), root)
