"""Corpora whose columns lie in several files: Kaldi's folders, and fairseq's pairs."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import audio
import console
import manifest
from console import UserError
from extras.corpus import columns
from manifest import Row

_COLUMN_FILE = re.compile(r"(utt|spk)2(?!(?:utt|spk|dur|num_frames)$)([a-z_]+)")  # as spk2gender


def files(folder: Path) -> list[Path]:
    names = ["wav.scp", "text", "segments", "utt2dur", "utt2spk"]
    return [
        folder / x for x in [*names, *sorted(filter(_COLUMN_FILE.fullmatch, os.listdir(folder)))]
    ]


def keyed(path: Path | str) -> Iterator[tuple[int, str, str]]:
    """The line number, first word and rest of each line, if the file is there."""
    for number, line in console.lines(path) if os.path.exists(path) else ():
        if words := line.split(maxsplit=1):
            yield number, words[0], "".join(words[1:]).strip()


class _Lookup:
    """A Kaldi file, read only as far as it must be. Files in the same order take no memory."""

    def __init__(self, path: Path) -> None:
        self._lines = keyed(path)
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


def _segments(folder: Path, root: str) -> Iterator[tuple[int, str, dict[str, Any]]]:
    """Each line has an ID, a recording, a start, an end, and perhaps a channel."""
    paths = {key: path for _, key, path in keyed(folder / "wav.scp")}
    channels, channel_count = defaultdict(set), lru_cache(audio.channel_count)
    for words in (value.split() for _, _, value in keyed(folder / "segments")):
        if len(words) > 3 and words[3].isdecimal():
            channels[words[0]].add(int(words[3]))
    for number, key, value in keyed(folder / "segments"):
        recording, start, end, channel, *_ = *value.split(), "?", "?", "?", "?"
        record: dict[str, Any] = {"path": paths.get(recording, recording), "start": start}
        record["end"] = None if re.fullmatch(r"-1(\.0*)?", end) else end
        record["plainasr_problem"] = "" if recording in paths else "is not in wav.scp. Add it"
        if channel.isdecimal():  # from 0 in Kaldi, but many recipes count from 1
            count = channel_count(audio.Clip(os.path.join(root, record["path"])))
            is_from_one = min(channels[recording]) > 0 and max(channels[recording]) == count
            record["channel"] = int(channel) - is_from_one
        elif channel != "?":
            record["channel"] = channel
        yield number, key, record


def rows(folder: Path, data_root: str | None) -> Iterator[Row]:
    if not (folder / "text").is_file():
        raise UserError(f"{folder} has a wav.scp but no file `text`. Add it: `ID words` on a line.")
    root = os.path.join(data_root or folder, "")
    texts, durations, speakers = (_Lookup(folder / name) for name in ("text", "utt2dur", "utt2spk"))
    if (source := folder / "segments").exists():
        records = _segments(folder, root)
    else:
        lines = keyed(source := folder / "wav.scp")
        records = ((n, key, {"path": x, "duration": durations.take(key)}) for n, key, x in lines)
    of_utterances, of_speakers = {}, {}
    for path in files(folder):
        if (found := _COLUMN_FILE.fullmatch(path.name)) and found[1] == "utt":
            of_utterances[found[2]] = _Lookup(path)
        elif found:
            of_speakers[found[2]] = {speaker: value for _, speaker, value in keyed(path)}
    for number, key, record in records:
        speaker = speakers.take(key)
        more = {name: values.get(speaker or "") for name, values in of_speakers.items()}
        more |= {name: values.take(key) for name, values in of_utterances.items()}
        record = {name: value for name, value in more.items() if value} | record
        record |= {"text": texts.take(key) or None, "speaker": speaker}
        if record["path"].endswith("|"):
            problem = (
                f"is a command ({record['path']:.60}), and commands are never run. Put the audio "
                "file's own path in wav.scp: FLAC, MP3 and SPHERE are read as they are, at any rate"
            )
            yield Row(str(source), number, text=record["text"] or "", problem=problem)
        else:
            yield columns.to_row(str(source), number, record, root)
    for number, key, text in texts.rest():
        problem = f"is for {key}, which has no line of its own in {source.name}. Add one"
        yield Row(str(folder / "text"), number, text=text, problem=problem)


def fairseq(path: Path, data_root: str | None) -> Iterator[Row]:
    """A folder, then lines of a file and its samples. The words are in a .wrd, line for line."""
    listed = [(number, line.strip()) for number, line in console.lines(path) if line.strip()]
    texts = [line.strip() for _, line in console.lines(path.with_suffix(".wrd"))]
    while texts and len(texts) >= len(listed) and not texts[-1]:
        texts.pop()
    if len(texts) != len(listed) - 1:
        raise UserError(
            f"{path} lists {len(listed) - 1:,} files, and its .wrd has {len(texts):,} lines. Give "
            "each file one line."
        )
    root = os.path.join(path.parent, data_root or listed[0][1])
    root = os.path.join(root if os.path.isdir(root) else path.parent, "")
    for (number, line), text in zip(listed[1:], texts, strict=True):
        record = {"audio_filepath": line.partition("\t")[0], "text": text or None}
        yield manifest.to_row(str(path), number, record, root)
