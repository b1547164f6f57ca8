"""WebDataset's and NeMo's tars. After one scan of their members, a row is a byte range."""

import json
import os
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import manifest
from console import ProgressBar
from extras.corpus import columns
from extras.corpus.columns import AUDIO_NAME
from manifest import Row
from processes import process_map

_MOST_TEXT_BYTES = 1 << 20


class Member(NamedTuple):
    name: str
    offset: int
    size: int
    content: bytes  # of a transcript; audio is never read here


def _scan(path: str) -> tuple[list[Member], bool]:
    """Its members, and whether it is whole."""
    members = []
    try:
        with tarfile.open(path, "r:") as tar:
            for each in tar:
                if each.isfile() and not os.path.basename(each.name).startswith("."):
                    is_text = each.name.endswith((".txt", ".json")) and each.size < _MOST_TEXT_BYTES
                    file = tar.extractfile(each) if is_text else None
                    content = file.read() if file else b""
                    members.append(Member(each.name, each.offset_data, each.size, content))
            return members, os.path.getsize(path) >= tar.offset + tarfile.BLOCKSIZE  # its last
    except (tarfile.TarError, OSError):
        return members, False


def _scans(paths: list[Path]) -> Iterator[tuple[list[Member], bool]]:
    """In order. Each process has one tar open, however many there are."""
    processes = min(len(paths), max(4, os.cpu_count() or 1), 32)
    with (
        process_map(processes, "scanning tars", "Free some, and run this again.") as mapping,
        ProgressBar(len(paths), name="scanning", unit=" tars") as bar,
    ):
        for scan in mapping(_scan, map(str, paths)):
            yield scan
            bar.update()


def _sample(name: str, members: list[Member]) -> dict[str, Any]:
    """A record of our own form."""
    record: dict[str, Any] = {}
    text, problem = None, ""
    try:
        for member in sorted(members, key=lambda member: member.name.endswith(".txt")):
            content = member.content.decode(json.detect_encoding(member.content))
            if member.name.endswith(".txt"):
                text = content.strip()
            elif content and isinstance(fields := manifest.parsed(content), dict):
                record |= fields
    except UnicodeDecodeError:
        problem = f"has {name}'s text in a legacy code page. Save it as UTF-8"
    if record or problem or text is not None:
        duration = columns.by_role(record).get("duration")
        if "audio_filepath" not in record or (text is None and "text" not in record):
            record = columns.our_form(record, is_cut=True)
        if text is not None:
            record |= {"text": text, "plainasr_problem": ""}
        record |= {"offset": None, "channel": None, "duration": duration}
        record["plainasr_problem"] = problem or record.get("plainasr_problem")
    if sound := next((member for member in members if AUDIO_NAME.search(member.name)), None):
        return record | {"byte_offset": sound.offset, "byte_size": sound.size or 1}
    return record and record | {"plainasr_problem": f"has no audio for {name}. Add it"}


def webdataset(paths: list[Path]) -> Iterator[Row]:
    """A sample is the members that share a name. Its line is its place in the tar."""
    for tar, (members, is_whole) in zip(map(str, paths), _scans(paths), strict=True):
        samples = defaultdict(list)
        for member in members:
            stem = AUDIO_NAME.sub("", re.sub(r"\.(txt|json)$", "", member.name))
            samples[re.sub(r"\.(audio|text|transcript|meta|metadata)$", "", stem)].append(member)
        for number, (name, sample) in enumerate(samples.items(), 1):
            if record := _sample(name, sample):
                yield manifest.to_row(tar, number, record | {"audio_filepath": tar}, "")
        if not is_whole:
            problem = "is cut short, or is not a plain tar. Copy it again, or decompress it"
            yield Row(tar, len(samples) + 1, tar, problem=problem)


def _key(name: str) -> int:
    return hash(os.path.splitext(os.path.basename(name))[0])  # as NeMo matches them


def located(rows: Iterable[Row], paths: list[Path]) -> Iterator[Row]:
    """NeMo's rows name a member, and leave it to be found. Arrays, as there may be millions."""
    parts = [
        np.array([(_key(m.name), tar, m.offset, m.size) for m in members], np.int64).reshape(-1, 4)
        for tar, (members, _) in enumerate(_scans(paths))
    ]
    table = np.concatenate(parts)
    table = table[np.argsort(table[:, 0])]
    keys = table[:, 0].copy()

    def find(name: str) -> list[list[int]]:
        return table[keys.searchsorted(_key(name)) : keys.searchsorted(_key(name) + 1)].tolist()

    for row in rows:
        # A second stretch of one member is called NAME-sub1.
        found = find(row.path) or find(re.sub(r"-sub\d+(?=\.\w+$)", "", row.path))
        if row.problem:
            yield row
        elif len(found) == 1:
            _, tar, offset, size = found[0]
            yield row._replace(path=str(paths[tar]), byte_offset=offset, byte_size=size or 1)
        else:
            name = os.path.basename(row.path)
            problem = f"has {len(found)} tar members called {name}. Each tar must be there, whole"
            yield row._replace(path=str(paths[0].parent), problem=problem)
