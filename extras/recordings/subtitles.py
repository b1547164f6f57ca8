"""Timed words as text, JSON, SRT, WebVTT or rows of a manifest."""

import html
import json
import re
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from console import printable
from extras.recordings.align import Word
from text import Normalizer, split_words

_LINE_CHARACTERS, _CUE_SECONDS, _CUE_PAUSE_SECONDS = 42, 7, 1.0
_ROW_SECONDS, _ROW_PAUSE_SECONDS = 15, 1.5
_MARGIN_SECONDS = 0.4  # CTC's peaks are narrower than the words, so cuts reach into the pauses


class Transcript(NamedTuple):
    text: str
    words: list[Word]
    duration: float  # of the recording, in seconds


def _phrases(
    transcript: Transcript, most_seconds: float, most_characters: int, longest_pause: float
) -> Iterator[tuple[float, float, str, list[Word]]]:
    """The start, end, text and words of each, cut at the longest pauses and at full stops."""
    text, words, duration = transcript
    ends = [0]  # of each word in the text
    for word in words:
        ends.append(text.index(word.word, ends[-1]) + len(word.word))
    # The pause before each word. One that was not timed stays with the word before it.
    pauses = [0.0, *(b.start - a.end if b.end > b.start else -9 for a, b in pairwise(words))]
    first = 0
    while first < len(words):
        last = first + 1
        while last < len(words) and pauses[last] < longest_pause:
            too_long = words[last].end - words[first].start > most_seconds
            if too_long or ends[last + 1] - ends[first] > most_characters:
                cuts = range(first + 1 + (last - first) // 3, last + 1)
                last = max(
                    cuts, key=lambda i: (pauses[i] + (words[i - 1].word[-1] in ".!?。！？"), i)
                )
                break
            last += 1
        before = max(pauses[first], 0) / 2 if first else words[0].start
        after = max(pauses[last], 0) / 2 if last < len(words) else duration - words[-1].end
        start = words[first].start - min(before, _MARGIN_SECONDS)
        end = words[last - 1].end + min(after, _MARGIN_SECONDS)
        yield start, end, text[ends[first] : ends[last]].strip(), words[first:last]
        first = last


def _clock(seconds: float, mark: str) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}".replace(".", mark)


def _cues(transcript: Transcript, is_vtt: bool) -> Iterator[str]:
    unspaced = len(split_words(transcript.text)) > 2 * len(transcript.text.split())
    width = _LINE_CHARACTERS // (1 + unspaced)  # such characters are twice as wide
    phrases = _phrases(transcript, _CUE_SECONDS, 2 * width - 8, _CUE_PAUSE_SECONDS)
    for number, (start, end, text, _) in enumerate(phrases, 1):
        lines = printable("\n".join(textwrap.wrap(text, width, break_on_hyphens=False)))
        # SRT has no escapes. An invisible joiner keeps a player from seeing a tag or a time.
        lines = html.escape(lines, False) if is_vtt else re.sub("(<|{|--(?=>))", "\\1\u2060", lines)
        times = (_clock(x, "." if is_vtt else ",") for x in (start, max(end, start + 0.001)))
        yield f"{number}\n{' --> '.join(times)}\n{lines}\n\n"


def _rows(transcript: Transcript, path: Path) -> Iterator[dict[str, Any]]:
    for start, end, text, words in _phrases(transcript, _ROW_SECONDS, 10_000, _ROW_PAUSE_SECONDS):
        spoken = [word.confidence for word in words if Normalizer()(word.word)]  # a dash is not
        if end > start:
            yield {
                "audio_filepath": str(path.absolute()), "offset": round(start, 3),
                "duration": round(end - start, 3), "text": text,
                "confidence": min(spoken, default=0.0),
            }  # fmt: skip


def formatted(transcript: Transcript, path: Path, kind: str) -> str:
    if kind == "txt":
        return printable(transcript.text) + "\n"
    if kind in ("srt", "vtt"):
        return "WEBVTT\n\n" * (kind == "vtt") + "".join(_cues(transcript, kind == "vtt"))
    whole = {"audio_filepath": str(path), **transcript._asdict()}
    whole["words"] = [word._asdict() for word in transcript.words]
    records = [whole] if kind == "json" else _rows(transcript, path)
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
