"""Timed words as text, JSON, subtitles, rows of a manifest or a draft to correct."""

import html
import json
import re
from collections.abc import Iterator
from itertools import groupby, pairwise, repeat, starmap
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pysubs2

from console import printable
from extras.annotations import drafts
from extras.annotations.drafts import Phrase
from extras.recordings.align import CLOSING, OPENING, Word, is_title, sentence_starts, words_of
from text import Normalizer, join_words, split_words

_LINE_CHARACTERS, _CUE_SECONDS, _CUE_PAUSE_SECONDS = 42, 7, 1.0
_ROW_SECONDS, _ROW_PAUSE_SECONDS = 15, 1.5
_TURN_PAUSE_SECONDS = 0.7
_SRT_MARKS = re.compile(r"(<|{|--(?=>)|&(?=#?\w+;))")
_JOINER = "\u2060"  # invisible, and keeps a player from seeing a tag or a time
_MARGIN_SECONDS = 0.4  # CTC's peaks are narrower than the words, so cuts reach into the pauses


class Transcript(NamedTuple):
    text: str
    words: list[Word]
    duration: float  # of the recording, in seconds


class Detailed(Transcript):
    segments: list[Word] | None  # in place of the words, from a model that cannot time those
    passed_over: list[tuple[float, float]]  # from and to, for each stretch that has no words

    def __repr__(self) -> str:
        shown = repr(Transcript(*self))
        return f"{shown[:-1]}, segments={self.segments})" if self.segments else shown


# A recording's transcripts by channel. One that was mixed has a single one, under None.
Channels = dict[int | None, Transcript]


def _may_part(before: Word, after: Word) -> bool:
    is_joined = OPENING.fullmatch(before.word) or is_title(before.word)
    return not (is_joined or CLOSING.fullmatch(after.word))


def _pause(before: Word, after: Word) -> float:
    """No cut may part an untimed word from the one that it was put beside, nor ever a mark."""
    if not _may_part(before, after):
        return -99
    is_timed = before.end > before.start and after.end > after.start
    return after.start - before.end if is_timed or after.start > before.end else -9


def _phrases(
    transcript: Transcript, most_seconds: float, most_characters: int, longest_pause: float
) -> Iterator[Phrase]:
    """Cut at the longest pauses and at full stops."""
    text, words, duration = transcript
    words = getattr(transcript, "segments", None) or words
    ends = [0]  # of each word in the text
    for word in words:
        ends.append(text.index(word.word, ends[-1]) + len(word.word))
    pauses = [0.0, *starmap(_pause, pairwise(words))]  # before each word
    stops = sentence_starts(words)

    def strands_a_word(cut: int) -> bool:
        later = range(cut + 1, cut + 3)
        return any(i >= len(words) or stops[i] or pauses[i] >= longest_pause for i in later)

    first = 0
    while first < len(words):
        last = first + 1
        while last < len(words) and pauses[last] < longest_pause:
            too_long = words[last].end - words[first].start > most_seconds
            too_long |= ends[last + 1] - ends[first] > most_characters
            if too_long and _may_part(words[last - 1], words[last]):
                cuts = range(first + 1 + (last - first) // 3, last + 1)
                last = max(cuts, key=lambda i: (pauses[i] + stops[i], not strands_a_word(i), i))
                break
            last += 1
        before = max(pauses[first], 0) / 2 if first else words[0].start
        after = max(pauses[last], 0) / 2 if last < len(words) else duration - words[-1].end
        start = words[first].start - min(before, _MARGIN_SECONDS)
        end = words[last - 1].end + min(after, _MARGIN_SECONDS)
        yield Phrase(start, end, text[ends[first] : ends[last]].strip(), words[first:last])
        first = last


def _in_time_order(channels: Channels, *limits: Any) -> list[Phrase]:
    phrases = [
        phrase._replace(channel=channel)
        for channel, transcript in channels.items()
        for phrase in _phrases(transcript, *limits)
    ]
    return sorted(phrases, key=lambda phrase: phrase.words[0].start)


def _wrapped(phrase: Phrase, width: int) -> str:
    """In lines that end between words, also where a script has no spaces."""
    lines, rest = [phrase.words[0].word], phrase.text.removeprefix(phrase.words[0].word)
    for before, word in pairwise(phrase.words):
        space, _, rest = rest.partition(word.word)
        if len(lines[-1] + space + word.word) > width and _may_part(before, word):
            lines.append(word.word)
        else:
            lines[-1] += space + word.word
    return "\n".join(lines)


def _spread(transcript: Transcript) -> Transcript:
    """With each segment's time shared among its words by their letters, to cut long cues by."""
    words = list(transcript.words)
    for text, start, end, confidence in getattr(transcript, "segments", None) or ():
        pieces = [word for written in text.split() for word in words_of(written)]
        times = np.cumsum([0, *map(len, pieces)])
        times = start + times / times[-1] * max(end - start - 0.02, 0)  # a gap marks its end
        words += map(Word, pieces, times[:-1].tolist(), times[1:].tolist(), repeat(confidence))
    return Transcript(transcript.text, words, transcript.duration)


def _subtitles(channels: Channels, kind: str) -> str:
    channels = {channel: _spread(transcript) for channel, transcript in channels.items()}
    all_text = " ".join(transcript.text for transcript in channels.values())
    unspaced = len(split_words(all_text)) > 2 * len(all_text.split())
    width = _LINE_CHARACTERS // (1 + unspaced)  # such characters are twice as wide
    phrases = _in_time_order(channels, _CUE_SECONDS, 2 * width - 8, _CUE_PAUSE_SECONDS)
    cues, is_vtt = pysubs2.SSAFile(), kind == "vtt"
    for phrase in sorted(phrases, key=attrgetter("start")):
        text = printable(_wrapped(phrase, width)).replace("\\", "\\" + _JOINER)
        text = html.escape(text, False) if is_vtt else _SRT_MARKS.sub(rf"\1{_JOINER}", text)
        if (channel := phrase.channel) is not None:
            text = (f"<v channel {channel}>" if is_vtt else f"[channel {channel}] ") + text
        start, end = round(1000 * phrase.start), round(1000 * phrase.end)
        cues.append(pysubs2.SSAEvent(start, max(end, start + 1), text))
    return cues.to_string(kind, keep_ssa_tags=True)


def _sentences(channels: Channels) -> list[Phrase]:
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
        return _subtitles(channels, kind)
    if kind == "eaf":
        return drafts.elan(_sentences(channels), path, folder)
    if kind == "textgrid":
        return drafts.praat(_sentences(channels), seconds)
    records = [_whole(channels, path, seconds)]
    if kind == "manifest":
        records = [x for x in manifest_rows(channels, path) if x["confidence"] >= min_confidence]
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
