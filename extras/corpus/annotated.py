"""Annotation files as rows: each stretch of speech, in the recording that it belongs to."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import audio
from console import UserError, escaped
from extras.annotations import reading, tiers
from extras.corpus import columns
from extras.corpus.columns import AUDIO_NAME
from manifest import Row

ANNOTATION_NAME = re.compile(r"\.(eaf|textgrid|srt|vtt|stm)$", re.I)


def by_stem(names: Iterable[str]) -> dict[str, list[str]]:
    """The audio files among these, by name without suffix. A WAV comes before its video."""
    found = defaultdict(list)
    for name in filter(AUDIO_NAME.search, names):
        found[os.path.splitext(name)[0]].append(name)
    for alike in found.values():
        alike.sort(key=lambda name: AUDIO_NAME.pattern.find(name.rpartition(".")[2].lower()))
    return found


@lru_cache(maxsize=16)
def _listing(folder: Path, _: int) -> dict[str, list[str]]:
    return by_stem(os.listdir(folder))


def _called(stem: str, folders: list[Path]) -> Path | None:
    for folder in filter(Path.is_dir, folders):
        if names := _listing(folder, folder.stat().st_mtime_ns).get(stem):
            return folder / names[0]
    return None


def rivalry(recording: str, one: str, other: str) -> UserError:
    return UserError(
        f"{escaped(one)} and {escaped(other)} are both transcripts of {escaped(recording)}. Move "
        "one away, or give the annotation files that you mean."
    )


def _recording(
    path: Path, name: str, media: Sequence[tuple[str, float]], data_root: str | None
) -> tuple[str, float]:
    """The audio, and where in it the annotation's time 0 is. STM gives a `name`, and ELAN paths."""
    folders = [Path(data_root)] if data_root else []
    folders += [path.parent, path.parent.parent / "sph"] if name else [path.parent]  # TED-LIUM's
    # Subtitles are often called NAME.en.srt.
    stems = [name, AUDIO_NAME.sub("", name)] if name else [path.stem, Path(path.stem).stem]
    namesake = next(filter(None, (_called(stem, folders) for stem in stems)), None)
    linked = [Path(re.split(r"[/\\]", stored)[-1]) for stored, _ in media]
    for (stored, origin), link in zip(media, linked, strict=True):  # often from another computer
        places = [folder / link for folder in folders] + [path.parent / stored]
        found = next(filter(os.path.isfile, places), None) if "://" not in stored else None
        if found := found or _called(link.stem, folders):
            if namesake and namesake.stem not in (each.stem for each in linked):
                raise UserError(
                    f"{path} links {link}, but {namesake.name} has its name. Link the right one in "
                    "ELAN, or rename the file."
                )
            return os.path.normpath(found), origin
    return str(namesake or folders[0] / f"{stems[0]}.wav"), media[0][1] if media else 0.0


def _records(
    path: Path, annotation: reading.Annotation, data_root: str | None, names: Sequence[str]
) -> Iterator[tuple[int, dict[str, Any]]]:
    stretches = tiers.chosen(path, annotation, names)
    channels = defaultdict(set)  # by recording
    for place, stretch in enumerate(stretches):
        if match := re.search(r"\bchannel (\d\d?)$", stretch.tier):  # as our drafts name them
            stretches[place] = stretch._replace(channel=int(match[1]))
        channels[stretch.recording].add(stretch.channel)
    named = set(channels) or {""}
    recordings = {name: _recording(path, name, annotation.media, data_root) for name in named}
    if len(named) == 1 and not os.path.exists(recordings[name := named.pop()][0]):
        recordings[name] = _recording(path, "", annotation.media, data_root)
    if annotation.stretches and not stretches:
        problem = f"has none of the tiers of --tier. Its own are:{tiers.listed(annotation)}"
        yield 1, {"path": recordings[""][0], "plainasr_problem": problem}

    overlapped = tiers.overlapped(stretches)
    channel_count = lru_cache(audio.channel_count)
    for stretch in stretches:
        sound, origin = recordings[stretch.recording]
        record: dict[str, Any] = {"path": sound, "text": stretch.text, "speaker": stretch.tier}
        if stretch.start is None or stretch.end is None:
            record["plainasr_problem"] = "has a stretch with no times. Align it"
        else:
            record |= {"start": round(origin + stretch.start, 6), "end": origin + stretch.end}
        if stretch.channel is not None:  # in STM, a call's side B may be a file of its own
            is_alone = stretch.recording and len(channels[stretch.recording]) == 1
            is_own_file = stretch.channel and is_alone and channel_count(audio.Clip(sound)) == 1
            record["channel"] = 0 if is_own_file else stretch.channel
        yield stretch.line, record | ({"overlapped": True} if stretch in overlapped else {})


def rows(
    paths: list[Path], data_root: str | None, names: Sequence[str], notes: list[str]
) -> Iterator[Row]:
    """Of several files, which must not be two accounts of one recording. `names` are of tiers."""
    unseen, overlapped = set(names), 0
    sources: dict[str, str] = {}
    removed: list[tuple[Path, str]] = []
    kept: list[tuple[Path, str]] = []
    for path in paths:
        annotation = reading.read(path)
        removed += ((path, each) for each in annotation.removed)
        kept += ((path, each) for each in annotation.kept)
        for tier in {each.tier for each in annotation.stretches}:
            unseen -= {x for x in unseen if not annotation.tiers or tiers.is_named(tier, x)}
        for line, record in _records(path, annotation, data_root, names):
            row = columns.to_row(str(path), line, record)
            if row.path and (other := sources.setdefault(row.path, row.source)) != row.source:
                raise rivalry(row.path, other, row.source)
            overlapped += "overlapped" in record
            yield row
    # One of several corpora may well lack a speaker, so only names that are all wrong are refused.
    if paths and names and unseen == set(names):
        raise UserError(
            f"no file has text on a tier called {' or '.join(names)}. Correct --tier. Those of "
            f"{paths[0]} are:{tiers.listed(reading.read(paths[0]))}"
        )
    if paths and unseen:
        notes.append(f"warning: no file with {paths[0]} has text on a tier called {min(unseen)}.")
    for found, what in (
        (removed, "sounds and speakers' names are left out of the text"),
        (kept, "brackets and names within a sentence are taken as speech"),
    ):
        for path, example in found[:1]:
            notes.append(
                f"subtitles: {len(found):,} {what}, such as {example[:40]!r} in {escaped(path)}."
            )
    if overlapped:
        notes.append(
            f"overlap: in {overlapped:,} utterances another speaker talks too. They are kept."
        )
