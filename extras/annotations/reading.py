"""Each annotation format into the same thing: timed stretches of text, each on a tier."""

import html
import io
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import regex

import console
from console import UserError
from extras.corpus.transcripts import LABEL

_MOST_BYTES = 200_000_000
_SCHEMA = "{http://www.w3.org/2001/XMLSchema-instance}noNamespaceSchemaLocation"
_STYLES = re.compile(r"</?(?:[ibus]|font)(?: [^<>]*)?>|\{\\[^{}]*\}", re.I)
_ENTITY = re.compile(r"&(?:amp|lt|gt|quot|apos|nbsp|#\d+);")
_JOINER = "\u2060"  # invisible: our own drafts break up with it what would look like a style
# Such as (a door shuts), with any parentheses inside it, or a whole line between asterisks.
_SOUND = regex.compile(r"[(（](?:[^()（）]|(?R))*+[)）]|(?m:^\*[^*]+\*$)")
_SOUND_WORD = re.compile(
    r"(?i)\b(applau|beep|cheer|chuckl|clears|cough|cries|crying|gasp|giggl|groan|grunt|inaudible"
    r"|indistinct|laugh|music|scream|sigh|sniff|sob|whisper)"
)
# Up to three words and a colon, with any [tag] beside them. Unlike re's, this \w has vowel marks.
_TAG, _NAME = r"(?:\[[^\[\]]*\] *)?", r"\p{L}[\w.'’#-]*(?: [\w.'’#&-]+){0,2}"
_SPEAKER = regex.compile(rf"(?m)^[-–—> ]*{_TAG}({_NAME}) *{_TAG}(?::(?!\S)|：)")
_STM_LINE = re.compile(r"(\S+)\s+(\S+)\s+(\S+)\s+([\d.]+)\s+([\d.]+)(?:\s+<[^<>\s]*>)?(?:\s+(.*))?")


class Stretch(NamedTuple):
    tier: str  # or the speaker
    start: float | None  # seconds; None where the file gives none
    end: float | None
    text: str
    line: int = 0
    recording: str = ""  # for STM
    channel: int | None = None


class Annotation(NamedTuple):
    stretches: list[Stretch]
    tiers: tuple[str, ...] = ()  # the participant of each, filled or not, or "" if it has none
    media: tuple[tuple[str, float], ...] = ()  # each path that it names, and where its time 0 is
    removed: tuple[str, ...] = ()  # from the text, as nobody says it
    kept: tuple[str, ...] = ()  # though it looks like that


def _elan_tier(eaf: Any, name: str) -> Iterator[Stretch]:
    aligned, referring = eaf.tiers[name][:2]
    parts: dict[str, list[str]] = {key: [value[2]] for key, value in aligned.items()}
    for key, (_, text, *_) in referring.items():  # these take the times of what they refer to
        for _ in eaf.tiers:
            if key in (above := eaf.tiers[eaf.annotations[key]][1]):
                key = above[key][0]
        parts.setdefault(key, []).append(text)
    start: float | None = None
    words: list[str] = []
    for key, texts_there in parts.items():
        slots = eaf.tiers[eaf.annotations[key]][0][key][:2]
        first, last = (eaf.timeslots[slot] for slot in slots)
        start = start if first is None else first / 1000
        words += filter(None, texts_there)
        if last is not None:  # the parts of a subdivision that nobody has timed stay together
            yield Stretch(name, start, last / 1000, " ".join(words))
            start, words = last / 1000, []
    yield Stretch(name, start, None, " ".join(words))


def _elan(path: Path) -> Annotation:
    from pympi import Elan

    eaf = Elan.Eaf()
    eaf.tiers.clear()
    eaf.adocument[_SCHEMA] = ""  # pympi needs it, and not every program writes it
    Elan.parse_eaf(str(path), eaf, suppress_version_warning=True)
    stretches = [stretch for name in eaf.tiers for stretch in _elan_tier(eaf, name)]
    traits = (tier[2] for tier in eaf.tiers.values())  # one that depends on another is no one's
    tiers = tuple("" if x.get("PARENT_REF") else x.get("PARTICIPANT") or "" for x in traits)
    linked = sorted(eaf.media_descriptors, key=lambda x: "audio" not in str(x.get("MIME_TYPE")))
    media = [
        (unquote(re.sub(r"^file:(//)?", "", each[key])), int(each.get("TIME_ORIGIN") or 0) / 1000)
        for each in linked
        for key in ("RELATIVE_MEDIA_URL", "MEDIA_URL")
        if each.get(key)
    ]
    return Annotation(stretches, tiers, tuple(media))


def _praat(path: Path) -> Annotation:
    from pympi import Praat

    def plain(number: re.Match[str]) -> str:
        return f"{number[1]}{max(float(number[2]), 0):.9f}"

    content = path.read_bytes()
    if not content.startswith(b"ooBinaryFile"):
        # pympi would read 5e-05 as 5, and -1 as 1.
        odd = r"(?m)^([ \t]*(?:x\w+ = )?)(-[\d.]+(?:e[-+]?\d+)?|[\d.]+e[-+]?\d+)(?=[ \t]*$)"
        content = re.sub(odd, plain, console.read_text(path, _MOST_BYTES).lstrip()).encode()
    grid = Praat.TextGrid(xmax=0)
    grid.from_file(io.BytesIO(content), "utf-8")
    tiers = [tier for tier in grid.tiers if tier.tier_type == "IntervalTier"]
    stretches = [Stretch(tier.name, *each) for tier in tiers for each in tier.intervals]
    return Annotation(stretches, ("",) * len(tiers))


def _spoken(cues: list[Stretch]) -> Annotation:
    """Without sounds in parentheses, and speakers' names before a colon."""
    removed: list[str] = []
    kept: list[str] = []

    def without_sound(found: Any) -> str:
        before, after = found.string[: found.start()], found.string[found.end() :]
        is_within = regex.search(r"[\w,，]\s*$", before) and regex.match(r"\s*[\w,.;?!，。]", after)
        is_sound = found[0].isupper() or found[0][0] == "*"
        is_sound |= len(found[0].split()) <= 3 and bool(_SOUND_WORD.search(found[0]))
        if is_within and not is_sound:
            kept.append(found[0])
            return found[0]
        removed.append(found[0])
        return ""

    texts = [_SOUND.sub(without_sound, cue.text) for cue in cues]
    names = Counter(name[1] for text in texts for name in _SPEAKER.finditer(text))
    is_named = 2 * sum(bool(_SPEAKER.match(text)) for text in texts) > max(len(cues), 2)

    def without_name(found: Any) -> str:
        """It is a speaker's where most cues have one, or if in capitals and not of the sentence."""
        goes_on = regex.fullmatch(r"(?s)\s*\p{Ll}.*[.?!]\W*", found.string[found.end() :])
        if is_named or (found[1].isupper() and (names[found[1]] > 1 or not goes_on)):
            removed.append(found[0])
            return ""
        kept.extend([found[0]] * found[1].isupper())
        return found[0]

    for place, text in enumerate(texts):
        if (text := _SPEAKER.sub(without_name, text)) != cues[place].text:
            words = " ".join(text.split()) if re.search(r"\w", text) else ""
            cues[place] = cues[place]._replace(text=words)
    return Annotation(cues, removed=tuple(removed), kept=tuple(kept))


def _unrolled(cues: list[Stretch]) -> list[Stretch]:
    """Rolling captions, as video sites make them, show each line again above the next."""
    lines = [[line.strip() for line in cue.text.split("\n") if line.strip()] for cue in cues]
    repeats = [False, *(bool(new) and new[:1] == old[-1:] for old, new in pairwise(lines))]
    if 2 * sum(repeats) > len(cues) and any(len(each) > 1 for each in lines):
        for place, is_repeat in enumerate(repeats):
            cues[place] = cues[place]._replace(text="\n".join(lines[place][is_repeat:]))
    return cues


def _subrip(path: Path) -> Annotation:
    import srt

    cues = []
    for cue in srt.parse(console.read_text(path, _MOST_BYTES)):
        if re.search(r"\d *-+ ?> *\d+:", cue.content):
            raise ValueError(f"the cue after number {cue.index} has times that cannot be read")
        text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), _STYLES.sub("", cue.content))
        times = cue.start.total_seconds(), cue.end.total_seconds()
        # Our own drafts may name a channel.
        label = re.match(r"(?:\[(channel \d\d?)\] )?(.*)", text.replace(_JOINER, ""), re.S)
        assert label
        cues.append(Stretch(label[1] or "", *times, label[2]))
    return _spoken(_unrolled(cues))


def _webvtt(path: Path) -> Annotation:
    import webvtt

    def seconds(time: Any) -> float:
        return 3600 * time.hours + 60 * time.minutes + time.seconds + time.milliseconds / 1000

    # A line of one space is within a cue, and webvtt-py would end the cue there.
    content = re.sub(
        r"(?m)(-->.*\n) \n(?=\S)", r"\1", console.read_text(path, _MOST_BYTES).lstrip()
    )
    captions = webvtt.from_string(content).captions
    if len(captions) != (count := len(re.findall(r"(?m)^\s*\d\S* *--?>", content))):
        raise ValueError(f"only {len(captions):,} of its {count:,} cues can be read")
    cues = [
        Stretch(html.unescape(cue.voice or ""), seconds(cue.start_time), seconds(cue.end_time),
                html.unescape(cue.text).replace(_JOINER, ""))
        for cue in captions
    ]  # fmt: skip
    return _spoken(_unrolled(cues))


def _stm(path: Path) -> Annotation:
    """NIST's: recording, channel, speaker, start, end, perhaps <labels>, and the words."""
    found, channels = [], defaultdict(set)
    for number, line in console.lines(path):
        if not line.strip() or line.lstrip().startswith(";;"):
            continue
        if not (match := _STM_LINE.fullmatch(line.strip())):
            raise UserError(
                f"{path}:{number}: write the recording, channel, speaker, start, end and words."
            )
        recording, channel, speaker, start, end, text = match.groups("")
        channels[recording].add(channel)
        text = re.sub(r"\{ *([^{}/]*?) */[^{}]*\}", r"\1", text)  # the first of { um / uh / @ }
        found.append((channel, Stretch(speaker, float(start), float(end), text, number, recording)))

    def counted(channel: str, others: set[str]) -> int | None:
        if channel.isdecimal():
            return int(channel) - (0 if "0" in others else 1)
        return ord(channel.upper()) - ord("A") if re.fullmatch("[A-Ha-h]", channel) else None

    return Annotation(
        [each._replace(channel=counted(name, channels[each.recording])) for name, each in found]
    )


def _audacity(path: Path) -> Annotation:
    labels = []
    for number, line in console.lines(path):
        if label := LABEL.fullmatch(line.strip()):
            start, end = (float(time.replace(",", ".")) for time in label.groups()[:2])
            labels.append(Stretch("", start, end, label[3] or "", number))
        elif line.strip() and not line.startswith("\\"):  # which gives a label's frequencies
            raise UserError(f"{path}:{number}: write a start, a tab, an end, a tab and the words.")
    return Annotation(labels)


_READERS = {".eaf": _elan, ".textgrid": _praat, ".srt": _subrip, ".vtt": _webvtt, ".stm": _stm}


def read(path: Path) -> Annotation:
    """Without its empty stretches. Where lines are not known, the stretches are numbered."""
    if path.stat().st_size > _MOST_BYTES:
        raise UserError(f"{path} is over {_MOST_BYTES:,} bytes, the most that is read. Split it.")
    try:
        annotation = _READERS.get(path.suffix.lower(), _audacity)(path)
    except (UserError, OSError, ImportError):
        raise
    except Exception as error:  # each library has its own, and damage takes many forms
        reason = " ".join(str(error.__context__ or error).split())[:150] or "it ends too soon"
        raise UserError(
            f"{path} cannot be read as {path.suffix} ({reason}). Open it in the program that made "
            "it, and save it again."
        ) from None
    filled = (each for each in annotation.stretches if each.text.strip())
    stretches = [
        each._replace(text=each.text.strip(), line=each.line or number)
        for number, each in enumerate(filled, 1)
    ]
    return annotation._replace(stretches=stretches)
