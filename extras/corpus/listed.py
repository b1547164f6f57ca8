"""A manifest of another toolkit into rows: where its audio lies. Nothing in it is ever run."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

import manifest
from extras.corpus import columns, tables, tars
from extras.corpus.columns import AUDIO_NAME, SPLIT_NAME, Record
from manifest import Row


def _from_cut(cut: dict[str, Any], seen: set[int]) -> list[Record]:
    """A Lhotse cut, as a record for each supervision that no earlier cut has listed too."""
    try:
        recording, channel = cut["recording"], cut.get("channel", [])
        sources = recording["sources"]
        source = next((each for each in sources if channel in each["channels"]), sources[0])
        problem = ""
        if source["type"] != "file":
            problem = f"is a Lhotse {source['type']}, never run or fetched. Save it as a file"
        elif any(each["name"] != "Resample" for each in recording.get("transforms") or ()):
            problem = "is a perturbed cut. Use the plain cuts, as training perturbs them itself"
        records: list[Record] = []
        for supervision in cut["supervisions"] or [{"start": 0, "duration": cut["duration"]}]:
            start = float(cut["start"]) + float(supervision["start"])
            duration = float(supervision["duration"])
            whole = start == 0 and abs(duration - float(recording["duration"])) < 0.01
            record = {"path": source["source"][:4096], "duration": duration}
            record |= {"text": supervision.get("text"), "speaker": supervision.get("speaker")}
            record |= {"start": None if whole else round(start, 6), "plainasr_problem": problem}
            channels = np.ravel(supervision.get("channel", channel)).tolist()
            if len(source["channels"]) > 1 and len(channels) == 1:
                record["channel"] = source["channels"].index(channels[0])
            key = hash((record["path"], str(supervision.get("id")), round(start, 2), str(channels)))
            if whole or key not in seen:
                records.append(record)
            if not (whole or problem):
                seen.add(key)
        return records
    except (LookupError, TypeError, ValueError, AttributeError):
        return ["is not a Lhotse cut of one recording. Save its audio as a file"]


def _head(path: Path) -> list[dict[str, Any]]:
    return [record for _, record in islice(tables.records(path), 20) if isinstance(record, dict)]


def has_transcripts(path: Path) -> bool:
    """Does it pair audio with text? A table of speakers does not, nor a video's metadata."""
    head = _head(path)
    return any("supervisions" in x or {"path", "text"} <= columns.by_role(x).keys() for x in head)


def _audio_folders(path: Path, root: str) -> list[str]:
    """Common Voice's, LJ Speech's and FLEURS's."""
    return [os.path.join(root, name, "") for name in ("clips", "wavs", f"audio/{path.stem}")]


def _tars(manifests: list[Path], root: str) -> list[Path]:
    """Those of a NeMo tarred set. One shard's manifest needs only its own."""
    first = manifests[0]
    if "tarred" in first.name or any("shard_id" in record for record in _head(first)):
        for folder in Path(root), Path(root, "audio_tars"), Path(root).parent:
            own = folder / re.sub(r"manifest_(\d+)\.json.*", r"audio_\1.tar", first.name)
            if len(manifests) == 1 and own.suffix == ".tar" and own.exists():
                return [own]
            if found := sorted(folder.glob("*.tar")):
                return found
    return []


def sources(manifests: list[Path], data_root: str | None) -> list[str | Path]:
    root = str(data_root or manifests[0].parent)
    late = [*_audio_folders(manifests[0], root), os.path.join(root, "audio")]  # to be unpacked
    return [*manifests, *late, *_tars(manifests, root)]


def _by_id(rows: Iterator[Row], root: str, below: str) -> Iterator[Row]:
    """A name with no suffix is that of a recording anywhere `below`, such as in SPLIT/SPEAKER/."""
    found = defaultdict(list)
    for parent, _, names in sorted(os.walk(below)):
        for name in sorted(filter(AUDIO_NAME.search, names)):
            found[os.path.splitext(name)[0]].append(os.path.join(parent, name))
    for row in rows:
        path, *others = found.get(row.path.removeprefix(root), [row.path and row.path + ".wav"])
        if others and not os.path.exists(path := row.path + ".wav"):
            problem = f"may be any of {len(others) + 1} files, such as {others[0]}. Give its path"
            row = row._replace(problem=problem)
        folders = Path(path.removeprefix(below)).parts[:-1] if path.startswith(below) else ()
        if folders and (split := SPLIT_NAME.match(folders[0])):
            row = row._replace(
                columns_json=json.dumps({"split": split[1].lower()} | row.columns),
                speaker=row.speaker or (folders[1] if len(folders) == 2 else ""),
            )
        yield row._replace(path=path)


def _id_folder(root: str) -> str:
    """AISHELL keeps its list in transcript/, beside wav/."""
    beside = os.path.join(Path(root).parent, "wav", "")
    return beside if Path(root).name == "transcript" and os.path.isdir(beside) else root


def _rows(path: Path, root: str) -> Iterator[Row]:
    names = {name for record in _head(path) for name in record}
    is_ours = tables.is_json(path) and {"audio_filepath", "text"} <= names
    is_metadata, source = path.name.startswith("metadata."), str(path)
    seen: set[int] = set()
    for line, record in tables.records(path):
        if isinstance(record, str):
            yield Row(source, line, problem=record)
        elif "supervisions" in record:
            yield from (columns.to_row(source, line, x, root) for x in _from_cut(record, seen))
        else:
            record.pop("shard_id", None)
            record = record if is_ours else columns.our_form(record, root)
            if is_metadata:  # Hugging Face's, which may list every split
                written = Path(str(record.get("audio_filepath")).replace("\\", "/"))
                folders = () if written.root else written.parts[:-1]
                for match in filter(None, map(SPLIT_NAME.match, folders)):
                    record.setdefault("split", match[1].lower())
            yield manifest.to_row(source, line, record, root)


def rows(manifests: list[Path], data_root: str | None) -> Iterator[Row]:
    """Of one manifest, or of the shards of one. Its first rows show where the audio is."""
    root = os.path.join(data_root or manifests[0].parent, "")
    names = [row.path for row in islice(_rows(manifests[0], root), 20) if row.path]

    def read(folder: str) -> Iterator[Row]:
        return chain.from_iterable(_rows(path, folder) for path in manifests)

    if not names or any(map(os.path.exists, names)):
        return read(root)
    suffix = "" if any(map(AUDIO_NAME.search, names)) else ".wav"
    for folder in _audio_folders(manifests[0], root):
        if any(os.path.exists(folder + name.removeprefix(root) + suffix) for name in names):
            return _by_id(read(folder), folder, folder) if suffix else read(folder)
    if archives := _tars(manifests, root):
        return tars.located(read(root), archives)
    return _by_id(read(root), root, _id_folder(root)) if suffix else read(root)
