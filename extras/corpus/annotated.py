"""Annotation files as rows: each stretch of speech, in the recording that it belongs to."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from console import UserError, escaped, warn
from corpus.manifest import OVERLAPPED, Row, to_row
from corpus.tables import AUDIO_NAME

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


def _recording(
    path: Path, name: str, media: Sequence[tuple[str, float]], data_root: str | None
) -> tuple[str, float]:
    """The audio, and where in it the annotation's time 0 is. STM gives a `name`, and ELAN paths."""
    folders = [Path(data_root)] if data_root else []
    folders += [path.parent, path.parent.parent / "sph"] if name else [path.parent]  # TED-LIUM's
    for stored, origin in media:  # as a rule, from another computer
        last_part = re.split(r"[/\\]", stored)[-1]
        places = [folder / last_part for folder in folders] + [path.parent / stored]
        found = next(filter(os.path.isfile, places), None) if "://" not in stored else None
        if found := found or _called(os.path.splitext(last_part)[0], folders):
            return os.path.normpath(found), origin
    # Subtitles are often called NAME.en.srt.
    stems = [name, AUDIO_NAME.sub("", name)] if name else [path.stem, Path(path.stem).stem]
    found = next(filter(None, (_called(stem, folders) for stem in stems)), None)
    return str(found or folders[0] / f"{stems[0]}.wav"), media[0][1] if media else 0.0


def _rows(path: Path, data_root: str | None, names: Sequence[str], seen: set[str]) -> Iterator[Row]:
    from extras.annotations import reading, tiers

    annotation = reading.read(path)
    stretches = tiers.chosen(path, annotation, names)
    for tier in {each.tier for each in annotation.stretches}:
        seen.update(
            name for name in names if not annotation.has_tiers or tiers.is_named(tier, name)
        )
    for place, stretch in enumerate(stretches):  # as our drafts name them
        if match := re.search(r"\bchannel (\d\d?)$", stretch.tier):
            stretches[place] = stretch._replace(channel=int(match[1]))
    named = {each.recording for each in stretches} or {""}
    recordings = {name: _recording(path, name, annotation.media, data_root) for name in named}
    if len(named) == 1 and not os.path.exists(recordings[name := named.pop()][0]):
        recordings[name] = _recording(path, "", annotation.media, data_root)
    if annotation.stretches and not stretches:
        problem = f"has none of the tiers of --tier. Its own are:{tiers.listed(annotation)}"
        yield Row(str(path), 1, recordings[""][0], problem=problem)

    overlapped = tiers.overlapped(stretches)
    for stretch in stretches:
        sound, origin = recordings[stretch.recording]
        record = {"path": sound, "text": stretch.text, "speaker": stretch.tier}
        if stretch.start is None or stretch.end is None:
            times: dict[str, object] = {"problem": "has a stretch with no times. Align it"}
        else:
            times = {"start": round(origin + stretch.start, 6), "end": origin + stretch.end}
        more = {"channel": stretch.channel, "written": OVERLAPPED if stretch in overlapped else ""}
        yield to_row(str(path), stretch.line, record | times | more, "")


def rows(paths: Iterable[Path], data_root: str | None, tiers: Sequence[str]) -> Iterator[Row]:
    """Of several files, which must not be two accounts of one recording."""
    seen: set[str] = set()
    sources: dict[str, str] = {}
    example = None
    for path in paths:
        example = example or path
        for row in _rows(path, data_root, tiers, seen):
            if (other := sources.setdefault(row.path, row.source)) != row.source:
                raise UserError(
                    f"{escaped(other)} and {escaped(path)} both annotate {escaped(row.path)}. "
                    "Move one away, or give the files that you mean."
                )
            yield row
    # One of several corpora may well lack a speaker, so only a name that is all wrong is refused.
    if example and tiers and not seen:
        from extras.annotations import reading
        from extras.annotations.tiers import listed

        raise UserError(
            f"no file has text on a tier called {' or '.join(tiers)}. Correct --tier. Those of "
            f"{example} are:{listed(reading.read(example))}"
        )
    if seen and (unseen := [name for name in tiers if name not in seen]):
        warn(f"neither {example} nor any file with it has text on a tier called {unseen[0]}.")
