"""What a path on the command line holds, told by its content, and the corpora that are folders."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from console import UserError, nearest
from corpus import manifest, tables, tars
from corpus.manifest import NO_TRANSCRIPT, Row, to_row
from corpus.tables import AUDIO_NAME
from runtime import outputs

SHARD_FORMAT = 1  # of what `prepare.py shard` writes
SHARD_INFO = "shards.json"
_OWN_NAMES = ("manifest.jsonl", "tarred_audio_manifest.json", "metadata.csv", "metadata.jsonl")
_KALDI_NAMES = ("wav.scp", "text", "segments", "utt2dur", "utt2spk")
_TEXT_SUFFIXES = (".txt", ".TXT", ".lab", ".normalized.txt")
_RUN_FILES = ("config.json", "metrics.jsonl", "skipped.jsonl", "valid.jsonl", "held_out.jsonl")
_SPLIT = re.compile(r"(?:.*[-_.])?(train|dev|val|test)(?:ing|id|idation)?(?![a-z])")

_Reader = Callable[[str | None], Iterable[Row]]


def _keyed(path: Path | str) -> Iterator[tuple[int, str, str]]:
    """The line number, first word and rest of each line, if the file is there."""
    for number, line in tables.lines(path) if os.path.exists(path) else ():
        if words := line.split(maxsplit=1):
            yield number, words[0], "".join(words[1:]).strip()


class _Lookup:
    """A Kaldi file, read only as far as it must be. Files in the same order take no memory."""

    def __init__(self, path: Path) -> None:
        self._lines = _keyed(path)
        self._passed: dict[str, list[tuple[int, str, str]]] = defaultdict(list)

    def take(self, key: str) -> str | None:
        if self._passed.get(key):
            return self._passed[key].pop(0)[2]
        for line in self._lines:
            if line[1] == key:
                return line[2]
            self._passed[line[1]].append(line)
        return None

    def rest(self) -> Iterator[tuple[int, str, str]]:
        return chain(*self._passed.values(), self._lines)


def _kaldi(folder: Path, data_root: str | None) -> Iterator[Row]:
    if not (folder / "text").is_file():
        raise UserError(
            f"{folder} has a wav.scp but no file called text. Add it: `ID words` on each line."
        )
    root = os.path.join(data_root or folder, "")
    texts, durations, speakers = (_Lookup(folder / name) for name in ("text", "utt2dur", "utt2spk"))
    has_segments = (folder / "segments").exists()
    recordings = {key: path for _, key, path in _keyed(folder / "wav.scp")} if has_segments else {}
    source = str(folder / ("segments" if has_segments else "wav.scp"))
    for number, key, value in _keyed(source):
        record: dict[str, Any] = {
            "path": value,
            "text": texts.take(key),
            "speaker": speakers.take(key),
        }
        if has_segments:
            recording, start, end, *_ = *value.split(), "?", "?", "?"
            record |= {"path": recordings.get(recording, recording), "start": start}
            record["end"] = None if re.fullmatch(r"-1(\.0*)?", end) else end
            record["problem"] = "is not in wav.scp. Add it" * (recording not in recordings)
        else:
            record["duration"] = durations.take(key)
        if record["path"].endswith("|"):
            problem = (
                f"is a command ({record['path']:.60}), and commands are never run. Put the audio "
                "file's own path in wav.scp: FLAC, MP3 and SPHERE are read as they are, at any rate"
            )
            yield Row(source, number, text=record["text"] or "", problem=problem)
        else:
            yield to_row(source, number, record, root)
    for number, key, text in texts.rest():
        problem = (
            f"is for {key}, which has no line of its own in {os.path.basename(source)}. Add one"
        )
        yield Row(str(folder / "text"), number, text=text, problem=problem)


def is_run(folder: Path) -> bool:
    return outputs.holds(folder / "config.json", outputs.RUN_CONFIG)


def _walk(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Each folder below this one with its files, in one order, but for what is hidden."""
    seen = set()
    for parent, children, names in os.walk(folder, followlinks=True):
        children[:] = sorted(name for name in children if not name.startswith((".", "__MACOSX")))
        if os.path.realpath(parent) in seen:
            children.clear()
        else:
            seen.add(os.path.realpath(parent))
            yield parent, sorted(name for name in names if not name.startswith("."))


def _beside(folder: Path, _: str | None = None) -> Iterator[Row]:
    """Audio with a .txt beside each file, or as in LibriSpeech, a .trans.txt in each folder."""
    for parent, names in _walk(folder):
        present, root = set(names), os.path.join(parent, "")
        sounds = [name for name in names if AUDIO_NAME.search(name)]
        by_stem, listed = {os.path.splitext(name)[0]: name for name in sounds}, set()
        for source in (root + name for name in names if name.endswith(".trans.txt")):
            for number, key, text in _keyed(source):
                listed.add(name := by_stem.get(key, key + ".flac"))
                yield Row(source, number, root + name, text, speaker=key.partition("-")[0])
        for name in (name for name in sounds if name not in listed):
            options = [
                stem + end for stem in (os.path.splitext(name)[0], name) for end in _TEXT_SUFFIXES
            ]
            source = root + next((option for option in options if option in present), options[0])
            try:
                text = " ".join(line.strip() for _, line in tables.lines(source)).strip()
                yield to_row(source, 1, {"path": name, "text": text}, root)
            except (UserError, OSError):
                problem = f"{NO_TRANSCRIPT} in UTF-8 beside it. Save one under this name"
                yield Row(source, 1, root + name, problem=problem)


def _webdataset(paths: list[Path], _: str | None) -> Iterator[Row]:
    """A sample is the members that share a name up to its first dot. Its line is its place."""
    for tar, members, problem in tars.scan(paths):
        samples: dict[str, list[tars.Member]] = defaultdict(list)
        for member in members:
            stem = AUDIO_NAME.sub("", re.sub(r"\.(txt|json)$", "", member.name))
            samples[re.sub(r"\.(audio|text|transcript|meta|metadata)$", "", stem)].append(member)
        for number, (name, sample) in enumerate(samples.items(), 1):
            record: dict[str, Any] = {}
            try:
                for member in sorted(sample, key=lambda member: member.name.endswith(".txt")):
                    content = member.content.decode(json.detect_encoding(member.content))
                    if member.name.endswith(".txt"):
                        record["text"] = content.strip()
                    elif content and isinstance(said := tables.json_record(content), dict):
                        record |= {k: said[k] for k in ("text", "duration", "speaker") if k in said}
            except UnicodeDecodeError:
                record["problem"] = (
                    f"has a transcript for {name} that is not UTF-8. Save it as UTF-8"
                )
            if sound := next((member for member in sample if AUDIO_NAME.search(member.name)), None):
                record |= {"byte_offset": sound.offset, "byte_size": sound.size or 1}
            elif record:
                record["problem"] = f"has no audio for {name}. Add it"
            if record:
                yield to_row(tar, number, record | {"path": tar}, "")
        if problem:
            yield Row(tar, len(samples) + 1, tar, problem=problem)


def _in_number_order(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda run: run[0].zfill(20), str(path)))


def shard_info(folder: Path) -> dict[str, Any]:
    with suppress(ValueError, TypeError, LookupError):
        info = json.loads((folder / SHARD_INFO).read_bytes())
        if info["format"] > 0:
            return info
    raise UserError(
        f"{folder / SHARD_INFO} is damaged. Copy it again, or delete it: shards that have their "
        "manifest.jsonl are read without it."
    )


def _file(path: Path) -> tuple[_Reader, Iterable[Any]]:
    with path.open("rb") as file:
        head = file.read(512)
    if head[257:262] == b"ustar" or path.name.endswith((".tar", ".tar.gz", ".tgz")):
        return partial(_webdataset, [path]), [path]
    if head.startswith((b"PK\3\4", b"PAR1", b"\xd0\xcf\x11\xe0")):
        raise UserError(
            f"{path} is a spreadsheet, a Parquet file or a zip. Save it as CSV, or unpack it."
        )
    if AUDIO_NAME.search(path.name):
        raise UserError(
            f"{path} is audio. Give a manifest, or a folder with a .txt beside each file."
        )
    is_sharded = path.name == _OWN_NAMES[0] and path.with_name(SHARD_INFO).exists()
    if is_sharded and shard_info(path.parent)["format"] > SHARD_FORMAT:
        raise UserError(f"{path.parent} was written by a later plainasr. Update this one.")
    return partial(manifest.rows, [path]), [path]


def _folder(path: Path) -> tuple[_Reader, Iterable[Any]]:
    if (path / "wav.scp").exists():
        return partial(_kaldi, path), [path / name for name in _KALDI_NAMES]
    for name in _OWN_NAMES:
        if (path / name).exists():
            return _file(path / name)
    if (path / SHARD_INFO).exists():
        raise UserError(f"{path} is not complete. Run the same `prepare.py shard` command again.")
    if shards := _in_number_order(
        [*path.glob("manifest_[0-9]*.json"), *path.glob("sharded_manifests/manifest_[0-9]*.json")]
    ):
        return partial(manifest.rows, shards), shards
    if buckets := [
        _folder(each) for each in _in_number_order(path.glob("bucket[0-9]*")) if each.is_dir()
    ]:
        readers, files = zip(*buckets, strict=True)
        return lambda _: chain.from_iterable(read(None) for read in readers), chain(*files)
    # A run may have its --out here, and what it writes is no part of the corpus.
    ours = _RUN_FILES if is_run(path) else ()
    entries = (
        entry
        for entry in os.scandir(path)
        if entry.name.endswith((".tar", ".jsonl"))
        and entry.name not in ours
        or entry.is_dir()
        and not is_run(Path(entry))
    )
    splits = {match[1]: entry.name for entry in entries if (match := _SPLIT.match(entry.name))}
    if "train" in splits and len(splits) > 1:
        raise UserError(
            f"{path} holds several splits: {', '.join(sorted(splits.values()))}. Give the one that "
            "you mean."
        )
    if archives := _in_number_order(path.glob("*.tar")):
        return partial(_webdataset, archives), archives
    patterns = [
        "*.[ct]sv",
        "*.json",
        "*.jsonl",
        "*.jsonl.gz",
        "*/wav.scp",
        "*/metadata.csv",
        "*/metadata.jsonl",
    ]
    found = sorted(each for pattern in patterns for each in path.glob(pattern))
    found = [each for each in found if each.name not in ours]
    first = next(_beside(path), None)
    if first and not (first.problem and found):
        walked = (os.path.join(parent, name) for parent, names in _walk(path) for name in names)
        return partial(_beside, path), (
            f for f in walked if AUDIO_NAME.search(f) or f.endswith(_TEXT_SUFFIXES)
        )
    if len(found) == 1:
        return _recognise(found[0])
    if found:  # to take them all might be to train on a test set
        choices = ", ".join(str(each.relative_to(path)) for each in found[:12])
        raise UserError(f"{path} has several manifests: {choices}. Give the one that you mean.")
    raise UserError(f"{path} has no manifest and no audio. docs/data.md lists what can be read.")


def _recognise(path: Path) -> tuple[_Reader, Iterable[Any]]:
    """How to read a corpus, and the files that its rows come from."""
    if path.is_dir() or path.name == "wav.scp" and path.exists():
        return _folder(path if path.is_dir() else path.parent)
    if path.is_file():
        return _file(path)
    if path.exists():
        raise UserError(f"{path} is a pipe or a device. Save the manifest as a file.")
    names = os.listdir(path.parent)[:1000] if path.parent.is_dir() else []
    hint = nearest(path.name, names)
    raise UserError(f"{path} does not exist. {hint if hint.endswith('?') else 'Check the path.'}")


def sources(path: Path) -> Iterable[Any]:
    """The files whose change makes an index of `path` out of date."""
    return _recognise(path)[1]


def read(path: Path, data_root: str | None = None) -> Iterator[Row]:
    rows = iter(_recognise(path)[0](data_root))
    first = next(rows, None)
    if first is None:
        raise UserError(f"{path} has no rows. docs/data.md shows what a manifest looks like.")
    return chain([first], rows)
