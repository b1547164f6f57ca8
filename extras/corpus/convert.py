"""A corpus that is not JSON lines: what a path holds, and its rows in our form.

A file's suffix says what it is. A folder must have just one reading, and is refused otherwise.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

import manifest
from console import UserError
from extras.corpus import annotated, embedded, folders, kaldi, listed, parts, tars, transcripts
from extras.corpus.columns import AUDIO_NAME
from manifest import Row

SHARD_FORMAT = 1  # of what `prepare.py shard` writes
SHARD_INFO = "shards.json"
# A folder that has a file of one of these names is that file's corpus, whatever else lists rows.
_OWN_NAMES = "wav.scp manifest.jsonl tarred_audio_manifest.json metadata.csv metadata.jsonl".split()
_MANIFESTS = "*.[ct]sv *.json *.list *.jsonl *.jsonl.gz */wav.scp */metadata.csv */metadata.jsonl"
_MANIFESTS += " transcript/*.txt"
_RUN_FILES = re.compile(
    r"(config|result.*)\.json|(metrics|skipped|held_out|valid(-earlier.*)?)\.jsonl"
)


class _Reading(NamedTuple):
    kind: Literal[
        "listed", "mls", "kaldi", "fairseq", "tars", "parquet", "annotation", "recordings"
    ]
    paths: list[Path]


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


def _is_mls(path: Path) -> bool:
    is_named = path.name == "transcripts.txt" and path.exists()
    return is_named and any(path.parent.glob("audio/*/*/*_*_*"))


def _file(path: Path) -> _Reading:
    name = path.name.lower()
    if not path.is_file():
        raise UserError(f"{path} is not a regular file. Save the manifest as one.")
    if name.endswith((".xls", ".xlsx", ".ods", ".zip")):
        raise UserError(f"{path} is a {path.suffix} file. Save it as CSV, or unpack it.")
    if AUDIO_NAME.search(name):
        raise UserError(f"{path} is audio. Give a manifest, or a folder with a .txt beside each.")
    if name.endswith(".parquet"):
        return _Reading("parquet", [path])
    if name.endswith((".tar", ".tar.gz", ".tgz")):
        return _Reading("tars", [path])
    if annotated.ANNOTATION_NAME.search(name) or transcripts.is_labels(path):
        return _Reading("annotation", [path])
    if name.endswith(".tsv") and path.with_suffix(".wrd").exists():
        return _Reading("fairseq", [path])
    if name in ("wav.scp", "text") and path.with_name("wav.scp").exists():
        return _Reading("kaldi", [path])
    return _Reading("mls" if _is_mls(path) else "listed", [path])


def has_transcripts(path: Path) -> bool:
    with suppress(UserError, OSError):
        return _file(path).kind != "listed" or listed.has_transcripts(path)
    return False


def _possible(folder: Path) -> dict[str, _Reading]:
    """Each way to read a folder, under the words by which a user would know it."""
    recordings, found = _Reading("recordings", [folder]), {}
    if transcript := folders.first_transcript(folder):
        found[f"recordings with transcripts such as {Path(transcript).name}"] = recordings
    if named := [name for name in _OWN_NAMES if (folder / name).exists()]:
        return {name: _file(folder / name) for name in named} | found
    if _is_mls(folder / "transcripts.txt"):
        return {"MLS": _file(folder / "transcripts.txt")}
    lists = (each.glob("manifest_[0-9]*.json") for each in (folder, folder / "sharded_manifests"))
    if shards := _in_number_order(chain(*lists)):
        return {"NeMo's shards": _Reading("listed", shards)}

    def is_wanted(path: Path) -> bool:  # a run may have its --out here, or in a folder below
        is_written = _RUN_FILES.fullmatch(path.name) and (folder / "config.json").exists()
        return not (is_written or path.name.startswith(".") or folders.is_run(path))

    inside = (x for x in folder.iterdir() if x.suffix in (".tar", ".jsonl") or x.is_dir())
    folders.refuse_splits(folder, (each.name for each in inside if is_wanted(each)))
    files = sorted(filter(is_wanted, chain(*map(folder.glob, _MANIFESTS.split()))))
    found |= {str(each.relative_to(folder)): _file(each) for each in filter(has_transcripts, files)}
    if archives := _in_number_order(folder.glob("*.tar")):
        parts.refuse_gaps(archives)
        found[f"tars such as {archives[0].name}"] = _Reading("tars", archives)
    parquets = _in_number_order(folders.parquets(folder))
    if any(map(embedded.has_transcripts, parquets)):
        parts.refuse_splits(folder, parquets)
        parts.refuse_gaps(parquets)
        name = f"Parquet such as {parquets[0].relative_to(folder)}"
        return found | {name: _Reading("parquet", parquets)}
    if files and not found:  # a list of noises, or a table that will say what is wrong with it
        found = {str(each.relative_to(folder)): _file(each) for each in files}
    elif not (files or transcript) and any(map(AUDIO_NAME.search, folders.files(folder))):
        found["recordings"] = recordings
    return found or {each.name: _file(each) for each in parquets[:1]}  # to say what it lacks


def _readings(path: Path) -> list[_Reading]:
    is_saved = (path / "dataset_dict.json").exists() or any(path.glob("data-*.arrow"))
    if is_saved or path.suffix == ".arrow":
        raise UserError(
            f"{path} is from save_to_disk, which is not read. Write one split with its "
            'to_parquet("train.parquet"), or give it to train(config, rows).'
        )
    if not path.is_dir():
        return [_file(path)]
    if (path / SHARD_INFO).exists():
        if not (path / "manifest.jsonl").exists():
            raise UserError(f"{path} is not complete. Run the same `prepare.py shard` again.")
        if shard_info(path)["format"] > SHARD_FORMAT:
            raise UserError(f"{path} was written by a later plainasr. Update this one.")
    if buckets := [each for each in path.glob("bucket[0-9]*") if any(each.glob("**/*.tar"))]:
        return [reading for each in _in_number_order(buckets) for reading in _readings(each)]
    found = _possible(path)
    if not found:
        raise UserError(f"{path} has no manifest and no audio. docs/data.md lists what is read.")
    if len(found) > 1:
        raise UserError(
            f"{path} can be read in several ways: {', '.join(list(found)[:12])}. Give the one that "
            "you mean (a pattern such as *.tar gives many), or move the others away."
        )
    return list(found.values())


def sources(path: Path, data_root: str | None = None) -> Iterator[str | Path]:
    """The files whose change makes an index of `path` out of date."""
    if manifest.is_ours(path):
        yield path
        return
    for kind, paths in _readings(path):
        first = paths[0]
        if kind == "recordings":
            yield from folders.files(first)
        elif kind == "parquet":  # what was deleted from the cache comes back here
            yield from map(embedded.unpacked, paths)
        elif kind == "kaldi":
            yield from kaldi.files(first.parent)
        elif kind in ("annotation", "fairseq"):  # and its recording, or its .wrd
            names = sorted(os.listdir(first.parent))
            yield from (first.with_name(x) for x in names if x.startswith(Path(first.stem).stem))
        else:
            yield from paths if kind == "tars" else listed.sources(paths, data_root)


def _read(
    reading: _Reading, data_root: str | None, tiers: Sequence[str], notes: list[str]
) -> Iterator[Row]:
    kind, paths = reading
    if kind == "recordings":
        return folders.rows(paths[0], data_root, tiers, notes)
    if kind == "annotation":
        return annotated.rows(paths, data_root, tiers, notes)
    if kind == "kaldi":
        return kaldi.rows(paths[0].parent, data_root)
    if kind == "fairseq":
        return kaldi.fairseq(paths[0], data_root)
    if kind == "parquet":
        return embedded.rows(paths, data_root)
    if kind == "tars":
        return tars.webdataset(paths)
    if len(paths) == 1 and paths[0].stem != "metadata" and manifest.is_ours(paths[0]):
        return manifest.json_rows(paths[0], data_root)
    found = listed.rows(paths, data_root)
    if kind == "mls":  # whose files are called SPEAKER_BOOK_NUMBER
        return (row._replace(speaker=Path(row.path).name.partition("_")[0]) for row in found)
    return found


def rows(
    path: Path, data_root: str | None = None, tiers: Sequence[str] = (),
    notes: list[str] | None = None,
) -> Iterator[Row]:  # fmt: skip
    """Of any corpus. `notes` gains the lines that are said each time that it is opened."""
    if manifest.is_ours(path):
        yield from manifest.json_rows(path, data_root)
        return
    readings, row, notes = _readings(path), None, [] if notes is None else notes
    for reading in readings:  # each of several buckets has its own root
        for row in _read(reading, data_root if len(readings) == 1 else None, tiers, notes):
            yield row
    if row is None:
        notes.append(f"{path} is empty.")
