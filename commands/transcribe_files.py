"""`transcribe.py` on files and folders: what is still to be done, and doing it."""

import json
import re
from argparse import Namespace
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import audio
import cache
import outputs
from console import UserError, escaped, say, warn
from extras.corpus import convert, transcripts
from extras.corpus.annotated import ANNOTATION_NAME
from extras.corpus.columns import AUDIO_NAME
from extras.decoders.search import require_ctc
from extras.recordings.align import LEAST_CONFIDENCE, Word
from extras.recordings.subtitles import Channels, formatted, manifest_rows
from extras.recordings.transcripts import has_times
from harness.layout import BEST
from harness.loading import Transcriber

_SUFFIXES = {"manifest": ".jsonl", "textgrid": ".TextGrid"}
_NEED_WORD_TIMES = "json", "eaf", "textgrid"
_BLOCK_WORDS = 20
_NOT_PLAIN = r'^(?=[-+=@"])'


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
    """Without those that this very command has done, or whose file a person may have changed."""
    recordings = list(_recordings(args.audio))
    if len(recordings) > 1 and args.align:
        raise UserError(f"--align times one recording, not {len(recordings)}. Do each in turn.")
    if not args.output:
        if len(recordings) > 1 and args.format in ("srt", "vtt", "eaf", "textgrid"):
            raise UserError(f"{args.format} needs a file for each recording. Add --output DIR.")
        return [Job(path) for path, _ in recordings]

    flags = {k: x for k, x in vars(args).items() if k not in ("audio", "output", "overwrite")}
    read, run = list(filter(None, [args.lm, args.hotwords, args.align])), Path(args.run)
    read += [run / BEST, *sorted(run.glob("*.safetensors"))] if run.is_dir() else [run]
    jobs, theirs, owners = [], [], dict[Path, str]()
    for path, name in recordings:
        target = args.output / name.with_suffix(_SUFFIXES.get(args.format, f".{args.format}"))
        target.parent.mkdir(parents=True, exist_ok=True)
        recording = escaped(path.resolve())
        source = f"{recording}\n{cache.stamp([path, *read])} {json.dumps(flags, default=str)}"
        is_kept = target.exists() and not args.overwrite
        before = outputs.receipt(target).get("source", "") if is_kept else ""
        if (owner := owners.setdefault(target, before.split("\n")[0] or recording)) != recording:
            raise UserError(f"{owner} and {recording} would share {target}. Give each an --output.")
        if is_kept and not outputs.is_replaceable(target):
            theirs.append(target)
        elif before != source:
            jobs.append(Job(path, target, source))
    inputs = [*read, *(path for path, _ in recordings)]
    outputs.check([job.target for job in jobs], args.overwrite, inputs)
    for target in theirs:
        say(f"{escaped(target)} is left as it is, as it may have been edited: see --overwrite.")
    if done := len(recordings) - len(jobs) - len(theirs):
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
    count = audio.channel_count(audio.Clip(str(path))) or 1  # if it is bad, `recognise` says why
    return {channel: recognise(path, channel=channel) for channel in range(count)}


def _warn_of_unspoken(words: list[Word], source: Path) -> None:
    remedy = "See that it is the text of this recording, and give --language for its numbers."
    doubtful = [word for word in words if word.confidence <= LEAST_CONFIDENCE]
    if 5 * len(doubtful) > len(words):
        warn(
            f"{len(doubtful):,} of the {len(words):,} words of {source} were not found, such as "
            f"{doubtful[0].word!r}, so their times are guesses. {remedy}"
        )
    # A few words of a long stretch may be placed by chance, so it is judged in blocks.
    blocks = [words[start : start + _BLOCK_WORDS] for start in range(0, len(words), _BLOCK_WORDS)]
    for is_lost, some in groupby(blocks, _is_mostly_lost):
        lost = [word for block in some for word in block]
        if is_lost and _BLOCK_WORDS <= len(lost) < len(words):
            first, last = (" ".join(x.word for x in end) for end in (lost[:5], lost[-5:]))
            warn(
                f"about {len(lost):,} words in a row of {source} were not found, from {first!r} to "
                f"{last!r}, at {lost[0].start:,.0f} s. Take out those that nobody says."
            )


def _is_mostly_lost(words: list[Word]) -> bool:
    return 4 * sum(word.confidence <= LEAST_CONFIDENCE for word in words) >= 3 * len(words)


def _say_passed_over(channels: Channels, path: Path, uses_vad: bool) -> None:
    if gaps := [gap for each in channels.values() for gap in getattr(each, "passed_over", ())]:
        seconds, (first, last) = sum(b - a for a, b in gaps), max(gaps, key=lambda x: x[1] - x[0])
        say(
            f"{escaped(path)}: passed over {len(gaps):,} stretch{'es' * (len(gaps) > 1)} with no "
            f"words, {seconds:,.1f} s in all. The longest is from {first:,.1f} to {last:,.1f} s"
            f"{' (see --vad)' if uses_vad else ''}."
        )


def _listed(path: Path, text: str) -> str:
    """Lines of a name, a tab and words. A spreadsheet takes neither for a formula or a quote."""
    name = re.sub(_NOT_PLAIN, "./", escaped(path))
    return "".join(f"{name}\t{re.sub(_NOT_PLAIN, ' ', line)}" for line in text.splitlines(True))


def _do(
    recognise: Transcriber, job: Job, text: str | None, args: Namespace, many: bool
) -> Channels:
    path, target, source = job
    channels = _channels(recognise, path, args.channels == "apart", text)
    _say_passed_over(channels, path, args.vad != "off")
    if text:
        _warn_of_unspoken(channels[None].words, args.align)
    folder = target.parent if target else Path()
    result = formatted(channels, path, args.format, folder, args.min_confidence)
    if target:
        with outputs.write(target, source) as file:
            file.write(result.encode(errors="backslashreplace"))
    else:
        print(
            _listed(path, result) if args.format == "txt" and many else result, end="", flush=True
        )
    return channels


def run(recognise: Transcriber, jobs: list[Job], text: str | None, args: Namespace) -> None:
    if args.format in _NEED_WORD_TIMES and not (text or has_times(recognise.recogniser)):
        what = f"Whisper has no word times. It writes txt, srt, vtt and manifest, but {args.format}"
        require_ctc(recognise.recogniser.trained, what)
    failed, many = 0, len(jobs) > 1
    kept_seconds: dict[bool, list[float]] = {True: [], False: []}
    for number, job in enumerate(jobs, 1):
        if many:
            say(f"{number} of {len(jobs)}: {escaped(job.recording)}")
        try:
            channels = _do(recognise, job, text, args, many)
        except UserError as error:
            if not many:
                raise
            say(f"error: {error}")
            failed += 1
            continue
        for row in manifest_rows(channels, job.recording) if args.min_confidence else ():
            kept_seconds[row["confidence"] >= args.min_confidence].append(row["duration"])
    if args.min_confidence:
        kept, dropped = (
            f"{len(x):,} utterances, {sum(x) / 60:,.1f} min" for x in kept_seconds.values()
        )
        least = f"--min-confidence {args.min_confidence:g}"
        say(f"kept {kept}. Left out {dropped}, with a word under {least}.")
    if failed:
        raise UserError(f"{failed} of the {len(jobs)} recordings had an error: see above.")
