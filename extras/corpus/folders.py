"""Folders of recordings, each with one transcript: a text or an annotation of the same name."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import manifest
from console import UserError
from extras.corpus import annotated, kaldi, transcripts
from extras.corpus.annotated import ANNOTATION_NAME
from extras.corpus.columns import AUDIO_NAME, SPLIT_NAME
from manifest import Row

_PLAIN_AUDIO = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".sph", ".aif", ".aiff")
_TEXT_SUFFIXES = (".txt", ".TXT", ".lab", ".normalized.txt")


def is_run(folder: Path) -> bool:
    return (folder / "last.pt").exists() or (folder / "previous.pt").exists()


def refuse_splits(folder: Path, names: Iterable[str]) -> None:
    """To take them all would be to train on a test set."""
    splits = {match[1].lower(): name for name in names if (match := SPLIT_NAME.match(name))}
    if "train" in splits and len(splits) > 1:
        choices = ", ".join(sorted(splits.values()))
        raise UserError(f"{folder} holds several splits: {choices}. Give the one that you mean.")


def _walk(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Each folder below this one with its files, in one order, but for runs and what is hidden."""
    seen = set()
    for parent, children, names in os.walk(folder, followlinks=True):
        shown = (name for name in children if not name.startswith((".", "__MACOSX")))
        children[:] = sorted(name for name in shown if not is_run(Path(parent, name)))
        if os.path.realpath(parent) in seen:
            children.clear()
        else:
            seen.add(os.path.realpath(parent))
            yield os.path.join(parent, ""), sorted(x for x in names if not x.startswith("."))


def files(folder: Path) -> Iterator[str]:
    """The recordings, and all that may be their transcripts."""
    for root, names in _walk(folder):
        for name in names:
            is_transcript = name.endswith(_TEXT_SUFFIXES) or ANNOTATION_NAME.search(name)
            if is_transcript or AUDIO_NAME.search(name):
                yield root + name


def parquets(folder: Path) -> Iterator[Path]:
    for root, names in _walk(folder):
        yield from (Path(root, name) for name in names if name.lower().endswith(".parquet"))


def _texts_of(name: str, present: set[str]) -> list[str]:
    names = (stem + end for stem in (os.path.splitext(name)[0], name) for end in _TEXT_SUFFIXES)
    return [each for each in names if each in present]


def first_transcript(folder: Path) -> str | None:
    for root, names in _walk(folder):
        present = set(names)
        for name in names:
            if name.endswith(".trans.txt") or ANNOTATION_NAME.search(name):
                return root + name
            if AUDIO_NAME.search(name) and (texts := _texts_of(name, present)):
                return root + texts[0]
    return None


def _row(source: str, line: int, sound: str, text: str, speaker: str = "") -> Row:
    record = {"audio_filepath": sound, "text": text or None, "speaker": speaker}
    return manifest.to_row(source, line, record, "")


def _with_text(sound: str, source: str) -> Row:
    try:
        text = transcripts.read(source)
    except (UserError, OSError) as error:
        return Row(source, 1, sound, problem=f"has an unreadable text: {str(error).rstrip('.')}")
    if text is None:
        return Row(source, 1, sound, problem=transcripts.TIMED)
    return _row(source, 1, sound, text)


def _whole_files(root: str, names: list[str]) -> Iterator[Row]:
    """Each with its .txt, or as in LibriSpeech, with its line of the folder's .trans.txt."""
    present, by_stem, listed = set(names), annotated.by_stem(names), {}
    for source in (root + name for name in names if name.endswith(".trans.txt")):
        for number, key, text in kaldi.keyed(source):
            name = by_stem.get(key, [key + ".flac"])[0]
            listed[name] = _row(source, number, root + name, text, key.partition("-")[0])
            yield listed[name]
    for name in filter(AUDIO_NAME.search, names):
        stem = os.path.splitext(name)[0]
        if name != by_stem[stem][0] and not name.lower().endswith(_PLAIN_AUDIO):
            continue  # such as the video that a WAV was taken from
        found = [listed[name]] if name in listed else []
        found += (_with_text(root + name, root + each) for each in _texts_of(name, present))
        if others := [row for row in found if row.text != found[0].text]:
            raise annotated.rivalry(root + name, found[0].source, others[0].source)
        if not found:
            yield Row(f"{root}{stem}.txt", 1, root + name, problem=manifest.NO_TRANSCRIPT)
        elif name not in listed:
            yield found[0]


def rows(
    folder: Path, data_root: str | None, tiers: Sequence[str], notes: list[str]
) -> Iterator[Row]:
    """Whole files come first, then the stretches of annotations. --tier chooses the latter."""
    paths = [Path(path) for path in files(folder) if ANNOTATION_NAME.search(path)]
    stretches = list(annotated.rows(paths, data_root, tiers, notes))
    annotations = {os.path.splitext(path)[0]: str(path) for path in paths}  # by recording
    annotations |= {os.path.splitext(row.path)[0]: row.source for row in stretches}
    unsaid, walked = [], defaultdict(list)
    for root, names in _walk(folder):
        here = Path(root)
        walked[here.parent].append(here.name)
        if SPLIT_NAME.match(here.name):
            refuse_splits(here.parent, walked[here.parent])
        has_annotations = any(map(ANNOTATION_NAME.search, names))
        for row in _whole_files(root, names):
            if annotation := annotations.get(os.path.splitext(row.path)[0]):
                if os.path.exists(row.source) and not tiers:
                    raise annotated.rivalry(row.path, row.source, annotation)
            elif row.problem and transcripts.is_labels(row.source):
                yield from annotated.rows([Path(row.source)], None, (), notes)
            elif row.problem and has_annotations:
                unsaid.append(row)
            else:
                yield row
    yield from stretches + unsaid
