"""What a path on the command line holds, told by its content, and the corpora that are folders."""

import glob
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from console import UserError, nearest
from corpus import annotated, manifest, tables, tars, transcripts
from corpus.annotated import ANNOTATION_NAME as ANNOTATION_NAME
from corpus.manifest import NO_TRANSCRIPT, Row, to_row
from corpus.tables import AUDIO_NAME
from runtime import outputs
from runtime.texts import lines

SHARD_FORMAT = 1  # of what `prepare.py shard` writes
SHARD_INFO = "shards.json"
_OWN_NAMES = ("manifest.jsonl", "tarred_audio_manifest.json", "metadata.csv", "metadata.jsonl")
_KALDI_NAMES = ("wav.scp", "text", "segments", "utt2dur", "utt2spk")
_PLAIN_AUDIO = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".sph", ".aif", ".aiff")
_TEXT_SUFFIXES = (".txt", ".TXT", ".lab", ".normalized.txt")
_RUN_FILES = re.compile(r"config\.json|(metrics|skipped|held_out|valid(-earlier.*)?)\.jsonl")
_SPLIT = re.compile(r"(?:.*[-_.])?(train|dev|val|test)(?:ing|id|idation)?(?![a-z])", re.I)

_Reader = Callable[[str | None], Iterable[Row]]  # given --data-root
_Tiers = Sequence[str]


def _keyed(path: Path | str) -> Iterator[tuple[int, str, str]]:
    """The line number, first word and rest of each line, if the file is there."""
    for number, line in lines(path) if os.path.exists(path) else ():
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
            record["channel"] = "".join(value.split()[3:4])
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


def _with_text(root: str, name: str, text_name: str) -> Row:
    row = Row(root + text_name, 1, root + name)
    try:
        text = transcripts.read(row.source)
    except (UserError, OSError):
        return row._replace(problem=f"{NO_TRANSCRIPT} in UTF-8 beside it. Save one under this name")
    if text is None:
        return row._replace(problem=transcripts.TIMED)
    return to_row(row.source, 1, {"path": "-", "text": text}, root)._replace(path=row.path)


def _whole_files(parent: str, names: list[str]) -> Iterator[Row]:
    """Audio with a .txt beside each file, or as in LibriSpeech, a .trans.txt in each folder."""
    present, root = set(names), os.path.join(parent, "")
    by_stem, listed = annotated.by_stem(names), set()
    for source in (root + name for name in names if name.endswith(".trans.txt")):
        for number, key, text in _keyed(source):
            listed.add(name := by_stem.get(key, [key + ".flac"])[0])
            yield Row(source, number, root + name, text, speaker=key.partition("-")[0])
    for name in filter(AUDIO_NAME.search, names):
        stem = os.path.splitext(name)[0]
        options = [start + end for start in (stem, name) for end in _TEXT_SUFFIXES]
        is_source = name != by_stem[stem][0] and not name.lower().endswith(_PLAIN_AUDIO)
        if name not in listed and not is_source:  # such as the video that a WAV was taken from
            yield _with_text(root, name, next(filter(present.__contains__, options), options[0]))


def _beside(folder: Path, tiers: _Tiers, data_root: str | None) -> Iterator[Row]:
    """Recordings, each with its words or its annotation beside it. With both, --tier chooses."""
    annotations, unsaid = [], []
    for parent, names in _walk(folder):
        here = [Path(parent, name) for name in filter(ANNOTATION_NAME.search, names)]
        stems = {stem for path in here for stem in (path.stem, Path(path.stem).stem)}
        with_text = set()
        for row in _whole_files(parent, names):
            stem = Path(row.path).stem if here or row.problem else ""
            if here and (row.problem or (tiers and stem in stems)):
                unsaid.append(row)
            else:
                with_text.add(stem)
                yield row
        annotations += [path for path in here if not {path.stem, Path(path.stem).stem} & with_text]
    heard = {os.path.splitext(path)[0] for path in annotations}
    for row in annotated.rows(annotations, data_root, tiers):
        heard.add(os.path.splitext(row.path)[0])
        yield row
    yield from (row for row in unsaid if os.path.splitext(row.path)[0] not in heard)


def _fairseq(path: Path, data_root: str | None) -> Iterator[Row]:
    """A folder, then lines of a file and its samples. The words are in a .wrd, line for line."""
    listed = [(number, line.strip()) for number, line in lines(path) if line.strip()]
    said = [line.strip() for _, line in lines(path.with_suffix(".wrd"))]
    while len(said) >= len(listed) and not said[-1]:
        said.pop()
    if len(said) != len(listed) - 1:
        raise UserError(
            f"{path} lists {len(listed) - 1:,} files, and its .wrd has {len(said):,} lines. Give "
            "each file one line."
        )
    root = os.path.join(path.parent, data_root or listed[0][1])
    root = os.path.join(root if os.path.isdir(root) else path.parent, "")
    for (number, line), text in zip(listed[1:], said, strict=True):
        yield to_row(str(path), number, {"path": line.partition("\t")[0], "text": text}, root)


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


def _is_fairseq(path: Path) -> bool:
    head = "".join(line for _, line in islice(lines(path), 2))
    return bool(re.fullmatch(r"[^\t\n]+\n[^\t]+\t\d+\s*", head))


def _recordings_beside(path: Path) -> list[str]:
    stem = Path(path.stem).stem
    return sorted(str(each) for each in path.parent.glob(glob.escape(stem) + ".*"))


def _file(path: Path, tiers: _Tiers = ()) -> tuple[_Reader, Iterable[Any]]:
    if ANNOTATION_NAME.search(path.name):
        return partial(annotated.rows, [path], tiers=tiers), [path, *_recordings_beside(path)]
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
    if path.suffix == ".tsv" and path.with_suffix(".wrd").exists() and _is_fairseq(path):
        return partial(_fairseq, path), [path, path.with_suffix(".wrd")]
    is_sharded = path.name == _OWN_NAMES[0] and path.with_name(SHARD_INFO).exists()
    if is_sharded and shard_info(path.parent)["format"] > SHARD_FORMAT:
        raise UserError(f"{path.parent} was written by a later plainasr. Update this one.")
    return partial(manifest.rows, [path]), [path]


def _is_read(name: str) -> bool:
    return name.endswith(_TEXT_SUFFIXES) or bool(
        AUDIO_NAME.search(name) or ANNOTATION_NAME.search(name)
    )


def _is_manifest(path: Path) -> bool:
    with suppress(UserError, OSError):
        rows = (record for _, record in islice(tables.records(path), 20))
        return any(
            isinstance(row, dict) and ("text" in row or "supervisions" in row) for row in rows
        )
    return False


def _is_annotated(folder: Path, listed: list[Path]) -> bool:
    """A manifest comes first, but a table of speakers or a video's metadata is none."""
    if any(path.name == "wav.scp" or _is_manifest(path) for path in listed):
        return False
    return any(ANNOTATION_NAME.search(name) for _, names in _walk(folder) for name in names)


def _folder(path: Path, tiers: _Tiers = ()) -> tuple[_Reader, Iterable[Any]]:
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
    ours = set(filter(_RUN_FILES.fullmatch, os.listdir(path))) if is_run(path) else set()
    entries = (
        entry
        for entry in os.scandir(path)
        if entry.name.endswith((".tar", ".jsonl"))
        and entry.name not in ours
        or entry.is_dir()
        and not is_run(Path(entry))
    )
    splits = {
        match[1].lower(): entry.name for entry in entries if (match := _SPLIT.match(entry.name))
    }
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
        "*.list",
        "*.jsonl",
        "*.jsonl.gz",
        "*/wav.scp",
        "*/metadata.csv",
        "*/metadata.jsonl",
    ]
    found = sorted(each for pattern in patterns for each in path.glob(pattern))
    found = [each for each in found if each.name not in ours]
    firsts = (row for parent, names in _walk(path) for row in _whole_files(parent, names))
    first = next(firsts, None)
    walked = (os.path.join(parent, name) for parent, names in _walk(path) for name in names)
    if (first and not first.problem) or (first and not found) or _is_annotated(path, found):
        return partial(_beside, path, tiers), filter(_is_read, walked)
    if len(found) == 1:
        return _recognise(found[0])
    if found:  # to take them all might be to train on a test set
        choices = ", ".join(str(each.relative_to(path)) for each in found[:12])
        raise UserError(
            f"{path} has several manifests: {choices}. Give the one that you mean, or to train on "
            f"them all, {path}/*{found[0].suffix}"
        )
    raise UserError(f"{path} has no manifest and no audio. docs/data.md lists what can be read.")


def _recognise(path: Path, tiers: _Tiers = ()) -> tuple[_Reader, Iterable[Any]]:
    """How to read a corpus, and the files that its rows come from."""
    if path.is_dir() or path.name == "wav.scp" and path.exists():
        return _folder(path if path.is_dir() else path.parent, tiers)
    if path.is_file():
        return _file(path, tiers)
    if path.exists():
        raise UserError(f"{path} is a pipe or a device. Save the manifest as a file.")
    names = os.listdir(path.parent)[:1000] if path.parent.is_dir() else []
    hint = nearest(path.name, names)
    raise UserError(f"{path} does not exist. {hint if hint.endswith('?') else 'Check the path.'}")


def sources(path: Path) -> Iterable[Any]:
    """The files whose change makes an index of `path` out of date."""
    return _recognise(path)[1]


def read(path: Path, data_root: str | None = None, tiers: _Tiers = ()) -> Iterator[Row]:
    rows = iter(_recognise(path, tiers)[0](data_root))
    first = next(rows, None)
    if first is None:
        raise UserError(f"{path} has no rows. docs/data.md shows what a manifest looks like.")
    return chain([first], rows)
