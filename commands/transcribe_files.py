"""`transcribe.py` on files and folders: what is still to be done, and doing it."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import console
from console import UserError, escaped, say, warn
from extras.corpus import convert, transcripts
from extras.corpus.annotated import ANNOTATION_NAME
from extras.corpus.columns import AUDIO_NAME, channel_count
from extras.decoders.search import require_ctc
from extras.recordings.align import LEAST_CONFIDENCE, Word
from extras.recordings.subtitles import Channels, formatted, manifest_rows
from extras.recordings.transcripts import has_times
from harness.layout import BEST
from harness.loading import Transcriber

_SUFFIXES = {"manifest": ".jsonl", "textgrid": ".TextGrid"}


class Job(NamedTuple):
    recording: Path
    target: Path | None = None  # else the result is printed
    source: str = ""  # for the target's receipt: a line for the recording, and one for the rest


def _recordings(paths: list[Path]) -> Iterator[tuple[Path, Path]]:
    """Each file, and its name in an output folder."""
    for path in paths:
        if not path.is_dir():
            yield path, Path(path.name)
            continue
        names = (each.relative_to(path) for each in path.rglob("*") if not each.is_dir())
        visible = [name for name in names if not any(part[0] == "." for part in name.parts)]
        found = sorted(name for name in visible if AUDIO_NAME.search(name.name))
        if not found:
            raise UserError(f"{path} has no audio or video files. Name any that lack a suffix.")
        if others := sorted(set(visible) - set(found)):
            say(f"passing over {len(others):,} files with no audio, such as {escaped(others[0])}")
        yield from ((path / name, name) for name in found)


def planned(args: Namespace) -> list[Job]:
    """Without those that this very command has done, so that a stopped one goes on."""
    recordings = list(_recordings(args.audio))
    if len(recordings) > 1 and args.align:
        raise UserError(f"--align times one recording, not {len(recordings)}. Do each in turn.")
    if not args.output:
        if len(recordings) > 1 and args.format in ("srt", "vtt", "eaf", "textgrid"):
            raise UserError(f"{args.format} needs a file for each recording. Add --output DIR.")
        return [Job(path) for path, _ in recordings]

    flags = {name: x for name, x in vars(args).items() if name not in ("audio", "overwrite")}
    read, run = list(filter(None, [args.lm, args.hotwords, args.align])), Path(args.run)
    read += [run / BEST, *sorted(run.glob("*.safetensors"))] if run.is_dir() else [run]
    jobs, owners = [], dict[Path, str]()
    for path, name in recordings:
        target = args.output / name.with_suffix(_SUFFIXES.get(args.format, f".{args.format}"))
        target.parent.mkdir(parents=True, exist_ok=True)
        recording = escaped(path.resolve())
        source = f"{recording}\n{console.stamp([path, *read])} {json.dumps(flags, default=str)}"
        is_kept = target.exists() and not args.overwrite
        before = console.receipt(target).get("source", "") if is_kept else ""
        if (owner := owners.setdefault(target, before.split("\n")[0] or recording)) != recording:
            raise UserError(f"{owner} and {recording} would share {target}. Give each an --output.")
        if before != source:
            jobs.append(Job(path, target, source))
    inputs = [*read, *(path for path, _ in recordings)]
    console.check_outputs([job.target for job in jobs], args.overwrite, inputs)
    if done := len(recordings) - len(jobs):
        say(f"{done:,} of the {len(recordings):,} are done already. --overwrite does them again.")
    return jobs


def known_text(path: Path | None, tiers: list[str]) -> str | None:
    """That of --align."""
    if not path:
        return None
    if ANNOTATION_NAME.search(path.name) or transcripts.is_labels(path):
        rows = sorted(convert.rows(path, None, tiers), key=lambda row: row.offset or 0)
        if len({row.path for row in rows}) > 1:
            raise UserError(f"{path} has several recordings. Give --align the lines of one.")
        text: str | None = " ".join(row.text for row in rows)
    else:
        text = transcripts.read(path)
    if text is None:
        raise UserError(f"{path} {transcripts.TIMED}.")
    if not text.strip():
        raise UserError(f"{path} is empty. Give --align the words of the recording, as plain text.")
    return text


def _channels(recognise: Transcriber, path: Path, apart: bool, text: str | None) -> Channels:
    if not apart:
        return {None: recognise(path, text=text)}
    count = channel_count(str(path)) or 1  # for a file that cannot be read, `recognise` says why
    return {channel: recognise(path, channel=channel) for channel in range(count)}


def _warn_of_unspoken(words: list[Word], source: Path) -> None:
    doubtful = [word for word in words if word.confidence <= LEAST_CONFIDENCE]
    if 5 * len(doubtful) > len(words):
        warn(
            f"{len(doubtful):,} of the {len(words):,} words of {source} were not found, such as "
            f"{doubtful[0].word!r}, so their times are guesses. See that it is the text of this "
            "recording, with its numbers spelt out."
        )


def run(recognise: Transcriber, jobs: list[Job], text: str | None, args: Namespace) -> None:
    if args.format not in ("txt", "manifest") and not (text or has_times(recognise.recogniser)):
        what = f"Whisper has no word times. It can write txt and manifest, but {args.format}"
        require_ctc(recognise.recogniser.trained, what)
    failed = 0
    kept_seconds: dict[bool, list[float]] = {True: [], False: []}
    for number, (path, target, source) in enumerate(jobs, 1):
        if len(jobs) > 1:
            say(f"{number} of {len(jobs)}: {escaped(path)}")
        try:
            channels = _channels(recognise, path, args.channels == "apart", text)
        except UserError as error:
            if len(jobs) == 1:
                raise
            say(f"error: {error}")
            failed += 1
            continue
        if text:
            _warn_of_unspoken(channels[None].words, args.align)
        folder = target.parent if target else Path()
        result = formatted(channels, path, args.format, folder, args.min_confidence)
        for row in manifest_rows(channels, path) if args.min_confidence else ():
            kept_seconds[row["confidence"] >= args.min_confidence].append(row["duration"])
        if target:
            with console.output(target, source) as file:
                file.write(result.encode(errors="backslashreplace"))
        elif args.format == "txt" and len(jobs) > 1:
            print("".join(f"{escaped(path)}\t{line}" for line in result.splitlines(True)), end="")
        else:
            print(result, end="")
        sys.stdout.flush()
    if args.min_confidence:
        kept, dropped = (
            f"{len(x):,} utterances, {sum(x) / 60:,.1f} min" for x in kept_seconds.values()
        )
        least = f"--min-confidence {args.min_confidence:g}"
        say(f"kept {kept}. Left out {dropped}, with a word under {least}.")
    if failed:
        raise UserError(f"{failed} of the {len(jobs)} recordings could not be read: see above.")
