"""Timed words as text, JSON, subtitles, rows of a manifest or a draft to correct."""

import html
import json
import re
import textwrap
from collections.abc import Iterator
from itertools import groupby, pairwise, starmap
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from console import printable
from extras.annotations import drafts
from extras.recordings.align import SENTENCE_END, Word
from text import Normalizer, join_words, split_words

_LINE_CHARACTERS, _CUE_SECONDS, _CUE_PAUSE_SECONDS = 42, 7, 1.0
_ROW_SECONDS, _ROW_PAUSE_SECONDS = 15, 1.5
_TURN_PAUSE_SECONDS = 0.7
_SRT_MARKS = re.compile(r"(<|{|--(?=>)|&(?=#?\w+;))")
_MARGIN_SECONDS = 0.4  # CTC's peaks are narrower than the words, so cuts reach into the pauses


class Transcript(NamedTuple):
    text: str
    words: list[Word]
    duration: float  # of the recording, in seconds


# A recording's transcripts by channel. One that was mixed has a single one, under None.
Channels = dict[int | None, Transcript]


class _Phrase(NamedTuple):
    start: float
    end: float
    text: str
    words: list[Word]
    channel: int | None = None


def _pause(before: Word, after: Word) -> float:
    """No cut may part an untimed word from the one that it was put beside."""
    is_timed = before.end > before.start and after.end > after.start
    return after.start - before.end if is_timed or after.start > before.end else -9


def _phrases(
    transcript: Transcript, most_seconds: float, most_characters: int, longest_pause: float
) -> Iterator[_Phrase]:
    """Cut at the longest pauses and at full stops."""
    text, words, duration = transcript
    ends = [0]  # of each word in the text
    for word in words:
        ends.append(text.index(word.word, ends[-1]) + len(word.word))
    pauses = [0.0, *starmap(_pause, pairwise(words))]  # before each word
    stops = [False, *(bool(SENTENCE_END.search(word.word)) for word in words)]
    first = 0
    while first < len(words):
        last = first + 1
        while last < len(words) and pauses[last] < longest_pause:
            too_long = words[last].end - words[first].start > most_seconds
            if too_long or ends[last + 1] - ends[first] > most_characters:
                cuts = range(first + 1 + (last - first) // 3, last + 1)
                last = max(cuts, key=lambda i: (pauses[i] + stops[i], i))
                break
            last += 1
        before = max(pauses[first], 0) / 2 if first else words[0].start
        after = max(pauses[last], 0) / 2 if last < len(words) else duration - words[-1].end
        start = words[first].start - min(before, _MARGIN_SECONDS)
        end = words[last - 1].end + min(after, _MARGIN_SECONDS)
        yield _Phrase(start, end, text[ends[first] : ends[last]].strip(), words[first:last])
        first = last


def _in_time_order(channels: Channels, *limits: Any) -> list[_Phrase]:
    phrases = [
        phrase._replace(channel=channel)
        for channel, transcript in channels.items()
        for phrase in _phrases(transcript, *limits)
    ]
    return sorted(phrases, key=lambda phrase: phrase.words[0].start)


def _clock(seconds: float, mark: str) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}".replace(".", mark)


def _cues(channels: Channels, is_vtt: bool) -> Iterator[str]:
    said = " ".join(transcript.text for transcript in channels.values())
    unspaced = len(split_words(said)) > 2 * len(said.split())
    width = _LINE_CHARACTERS // (1 + unspaced)  # such characters are twice as wide
    phrases = _in_time_order(channels, _CUE_SECONDS, 2 * width - 8, _CUE_PAUSE_SECONDS)
    for number, (start, end, text, _, channel) in enumerate(sorted(phrases, key=itemgetter(0)), 1):
        lines = printable("\n".join(textwrap.wrap(text, width, break_on_hyphens=False)))
        # SRT has no escapes. An invisible joiner keeps a player from seeing a tag or a time.
        lines = html.escape(lines, False) if is_vtt else _SRT_MARKS.sub("\\1\u2060", lines)
        if channel is not None:
            lines = (f"<v channel {channel}>" if is_vtt else f"[channel {channel}] ") + lines
        times = (_clock(x, "." if is_vtt else ",") for x in (start, max(end, start + 0.001)))
        yield f"{number}\n{' --> '.join(times)}\n{lines}\n\n"


def _sentences(channels: Channels) -> list[_Phrase]:
    return _in_time_order(channels, _ROW_SECONDS, 10_000, _ROW_PAUSE_SECONDS)


def _labelled(record: dict[str, Any], channel: int | None) -> dict[str, Any]:
    return record if channel is None else record | {"channel": channel}


def manifest_rows(channels: Channels, path: Path) -> Iterator[dict[str, Any]]:
    for start, end, text, words, channel in _sentences(channels):
        spoken = [word.confidence for word in words if Normalizer()(word.word)]  # a dash is not
        if end > start:
            row = {
                "audio_filepath": str(path.absolute()), "offset": round(start, 3),
                "duration": round(end - start, 3), "text": text,
                "confidence": min(spoken, default=0.0),
            }  # fmt: skip
            yield _labelled(row, channel)


def _turns(channels: Channels) -> Iterator[str]:
    phrases = _in_time_order(channels, _ROW_SECONDS, 10_000, _TURN_PAUSE_SECONDS)
    for channel, turn in groupby(phrases, attrgetter("channel")):
        yield f"channel {channel}: {join_words(phrase.text for phrase in turn)}"


def _whole(channels: Channels, path: Path, seconds: float) -> dict[str, Any]:
    words = [
        _labelled(w._asdict(), channel) for channel in channels for w in channels[channel].words
    ]
    words.sort(key=itemgetter("start"))
    text = channels[None].text if None in channels else join_words(each["word"] for each in words)
    return {"audio_filepath": str(path), "text": text, "words": words, "duration": seconds}


def formatted(
    channels: Channels, path: Path, kind: str, folder: Path = Path(), min_confidence: float = 0.0
) -> str:
    """`path` is the recording's, and `folder` is where the result will be saved."""
    seconds = max(transcript.duration for transcript in channels.values())
    if kind == "txt":
        lines = [channels[None].text] if None in channels else _turns(channels)
        return printable("\n".join(lines)) + "\n"
    if kind in ("srt", "vtt"):
        return ("WEBVTT\n\n" if kind == "vtt" else "") + "".join(_cues(channels, kind == "vtt"))
    if kind in ("eaf", "textgrid"):
        phrases = [
            drafts.Phrase(each[:3], [(w.start, w.end, w.word) for w in each.words], each.channel)
            for each in _sentences(channels)
        ]
        return (
            drafts.elan(phrases, path, folder) if kind == "eaf" else drafts.praat(phrases, seconds)
        )
    records = [_whole(channels, path, seconds)]
    if kind == "manifest":
        records = [x for x in manifest_rows(channels, path) if x["confidence"] >= min_confidence]
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
