"""Recordings of any length to text, word times and subtitles.

Try: python transcribe.py nvidia/parakeet-ctc-0.6b talk.mp3 --format srt

    from transcribe import load
    recognise = load("runs/mine")
    print(recognise("talk.mp3").text)
"""

from console import command
from runtime import flags

if __name__ == "__main__":
    command(flags.transcribe)  # --help and mistakes end here, before torch takes seconds to load

import io
import os
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from torch import Tensor

import audio
import checkpoint
from audio import SAMPLE_RATE
from console import ProgressBar, UserError, escaped, printable, say, warn
from corpus import folders, tables, transcripts
from corpus.annotated import ANNOTATION_NAME
from decode import Search, searching
from extras.recordings import live, windows
from extras.recordings.align import Word, align
from extras.recordings.subtitles import Channels, Transcript, formatted, manifest_rows
from runtime import files, outputs, ranks
from text import join_words

_SUFFIXES = {"manifest": ".jsonl", "textgrid": ".TextGrid"}


def _from_array(samples: Any, rate: int | None, channel: int | None) -> Tensor:
    samples = np.asarray(samples.detach().cpu() if isinstance(samples, Tensor) else samples)
    if not rate or not 1000 <= rate <= 768_000 or samples.ndim not in (1, 2):
        raise UserError("give samples as (S,) or (S, channels), with their rate: (samples, 16000).")
    if samples.dtype.kind in "iu":  # a wide type may well hold 16-bit values
        middle = np.iinfo(samples.dtype).max // 2 + 1 if samples.dtype.kind == "u" else 0
        samples, narrow = samples.astype("f4") - float(middle), samples.itemsize == 1
        samples /= 128 if narrow else max(32768, np.abs(samples).max(initial=0))
    if not np.isfinite(samples).all():
        raise UserError("some samples are not numbers. Replace them with 0.")
    samples = samples[:, None] if samples.ndim == 1 else samples
    if 0 < len(samples) < samples.shape[1] > 32 or not samples.shape[1]:  # as torchaudio has them
        samples = samples.T
    if channel is not None:
        if not 0 <= channel < samples.shape[1]:
            raise UserError(f"there is no channel {channel}. Count the {samples.shape[1]} from 0.")
        samples = samples[:, [channel]]
    return audio.convert(np.array(samples, "f4"), int(rate))


def _seekable(sound: Any) -> BinaryIO:
    """A decoder goes back and forth in a file, so what cannot do that is read into memory."""
    if isinstance(sound, io.TextIOBase):
        raise UserError('the recording was opened as text. Open it with open(path, "rb").')
    if not hasattr(sound, "read"):
        return io.BytesIO(sound)
    return sound if isinstance(sound, io.IOBase) and sound.seekable() else io.BytesIO(sound.read())  # type: ignore[return-value]


class _Recogniser:
    def __init__(self, search: Search) -> None:
        self._search, self._trained = search, search.trained

    def __call__(
        self,
        sound: Any,
        rate: int | None = None,
        *,
        text: str | None = None,
        channel: int | None = None,
    ) -> Transcript:
        """From a path, a file's bytes, an open file, or an array and its rate.

        With `text`, it times those words, and searches for none. With `channel`, from 0, it hears
        only that one.
        """
        source: str | BinaryIO
        if isinstance(sound, str | os.PathLike):
            name, source = escaped(os.fspath(sound)), os.fspath(sound)
        elif isinstance(sound, bytes | bytearray | memoryview) or hasattr(sound, "read"):
            name, source = "the recording", _seekable(sound)
        else:
            wave = _from_array(sound, rate, channel)
            pieces = iter(wave.split(10 * SAMPLE_RATE))
            return self._transcribe(pieces, len(wave) / SAMPLE_RATE, text)
        try:
            promised = audio.header_seconds(source)
            transcript = self._transcribe(audio.stream(source, channel), promised, text)
        except audio.BadAudio as error:
            raise UserError(f"{name} {error}.") from None
        if transcript.duration < 0.95 * promised - 0.25:
            warn(f"{name} ends at {transcript.duration:.1f} s of {promised:.1f}. Is it cut short?")
        return transcript

    def _transcribe(self, pieces: Iterator[Tensor], seconds: float, text: str | None) -> Transcript:
        samples, tokenizer = 0, self._trained.tokenizer
        frame_seconds = self._trained.frame_seconds

        def counted() -> Iterator[Tensor]:
            nonlocal samples
            for piece in pieces:
                samples += len(piece)
                yield piece
                bar.update(round(samples / SAMPLE_RATE) - bar.n)

        with ProgressBar(round(seconds), name="listening", unit=" s") as bar:
            stretches = windows.stretches(self._trained, counted())
            if text is None:
                texts, words = [], []
                for start, heard in stretches:
                    texts.append(next(self._search(heard))[0].text)
                    stretch = start, heard.log_probs[0].cpu().numpy()
                    words += align([stretch], frame_seconds, texts[-1], tokenizer.for_output)
                text = join_words(filter(None, texts))
            else:
                text = " ".join(text.split())
                arrays = ((start, heard.log_probs[0].cpu().numpy()) for start, heard in stretches)
                words = align(arrays, frame_seconds, text, tokenizer)
        duration, now = samples / SAMPLE_RATE, 0.0
        for place, (word, start, end, confidence) in enumerate(words):  # in order, and in the audio
            start = min(max(start, now), duration)
            words[place] = Word(word, start, now := min(max(end, start), duration), confidence)
        return Transcript(text, words, duration)


def load(
    run: str | Path, *, mode: str = "ctc", beam: int | None = None, lm: str | Path | None = None,
    lm_weight: float | None = None, word_bonus: float | None = None, device: str | None = None,
    chunk_ms: int | None = None, hotwords: str | Path | None = None,
) -> _Recogniser:  # fmt: skip
    """A function from audio to its `text`, `words` and `duration`. The options are the flags'."""
    trained = checkpoint.trained(run, ranks.device_named(device), chunk_ms)
    return _Recogniser(searching(trained, mode, beam, lm, lm_weight, word_bonus, hotwords))


def _recordings(paths: list[Path]) -> Iterator[tuple[Path, Path]]:
    """Each file, and its name in an output folder."""
    for path in paths:
        if not path.is_dir():
            yield path, Path(path.name)
            continue
        names = (each.relative_to(path) for each in path.rglob("*") if not each.is_dir())
        visible = [name for name in names if not any(part[0] == "." for part in name.parts)]
        found = sorted(name for name in visible if tables.AUDIO_NAME.search(name.name))
        if not found:
            raise UserError(f"{path} has no audio or video files. Name any that lack a suffix.")
        if others := sorted(set(visible) - set(found)):
            say(
                f"passing over {len(others):,} files of {path} with no audio, such as "
                f"{escaped(others[0])}"
            )
        yield from ((path / name, name) for name in found)


def _jobs(args: Namespace) -> list[tuple[Path, Path | None]]:
    """Each recording that is still to be done, with its output file if it has one."""
    recordings = list(_recordings(args.audio))
    if len(recordings) > 1 and args.align:
        raise UserError(
            f"--align times one recording, and {len(recordings)} were given. Do each in turn."
        )
    if not args.output:
        if len(recordings) > 1 and args.format in ("srt", "vtt", "eaf", "textgrid"):
            raise UserError(f"{args.format} needs a file for each recording. Add --output DIR.")
        return [(path, None) for path, _ in recordings]

    suffix = _SUFFIXES.get(args.format, f".{args.format}")
    targets = [args.output / name.with_suffix(suffix) for _, name in recordings]
    for target, count in Counter(targets).items():
        if count > 1:
            raise UserError(
                f"{count} recordings would share {target}. Do them into separate folders."
            )
    args.output.mkdir(parents=True, exist_ok=True)
    jobs = {target: path for target, (path, _) in zip(targets, recordings, strict=True)}
    if kept := [target for target in targets if not outputs.is_free(target, outputs.UNMARKED)]:
        warn(
            f"{len(kept):,} of the {len(targets):,} outputs are already there, such as {kept[0]}. "
            "They are kept, and those recordings passed over. To do them again, delete the files "
            "or give another --output."
        )
    for target in kept:
        del jobs[target]
    return [(path, target) for target, path in jobs.items()]


def _known_text(path: Path, tiers: list[str]) -> str:
    if ANNOTATION_NAME.search(path.name):
        rows = sorted(folders.read(path, None, tiers), key=lambda row: row.offset or 0)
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


def _channels(recognise: _Recogniser, path: Path, apart: bool, text: str | None) -> Channels:
    if not apart:
        return {None: recognise(path, text=text)}
    try:
        count = audio.channel_count(str(path))
    except audio.BadAudio as error:
        raise UserError(f"{escaped(path)} {error}.") from None
    return {channel: recognise(path, channel=channel) for channel in range(count)}


def _warn_of_unheard(words: list[Word], source: Path) -> None:
    doubtful = [word for word in words if word.confidence == 0]  # when rounded
    if 5 * len(doubtful) > len(words):
        warn(
            f"{len(doubtful):,} of the {len(words):,} words of {source} were not heard, such as "
            f"{doubtful[0].word!r}, so their times are guesses. See that it is the text of this "
            "recording, with its numbers spelt out."
        )


def main(argv: list[str]) -> None:
    args = flags.transcribe(argv)
    jobs = [] if args.live else _jobs(args)
    text = _known_text(args.align, args.tier or []) if args.align else None
    options = ("mode", "beam", "lm", "lm_weight", "word_bonus", "device", "chunk_ms", "hotwords")
    recognise = load(args.run, **{name: getattr(args, name) for name in options})
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # it goes into a file
    if args.live:
        say("listening")
        for said in live.texts(recognise._search, live.blocks(sys.stdin.buffer)):
            print(printable(said), end="", flush=True)
    failed = 0
    kept_seconds: dict[bool, list[float]] = {True: [], False: []}
    for number, (path, target) in enumerate(jobs):
        if len(jobs) > 1:
            say(f"{number + 1} of {len(jobs)}: {escaped(path)}")
        try:
            channels = _channels(recognise, path, args.channels == "apart", text)
        except UserError as error:
            say(f"error: {error}")
            failed += 1
            continue
        if text:
            _warn_of_unheard(channels[None].words, args.align)
        folder = target.parent if target else Path()
        result = formatted(channels, path, args.format, folder, args.min_confidence)
        for row in manifest_rows(channels, path) if args.min_confidence else ():
            kept_seconds[row["confidence"] >= args.min_confidence].append(row["duration"])
        if target:
            target.parent.mkdir(parents=True, exist_ok=True)
            with files.replacing(target) as file:
                file.write(result.encode(errors="backslashreplace"))
        elif args.format == "txt" and len(jobs) > 1:
            print("".join(f"{escaped(path)}\t{line}" for line in result.splitlines(True)), end="")
        else:
            print(result, end="")
        sys.stdout.flush()
    if args.min_confidence:
        kept, dropped = (f"{len(x):,} rows, {sum(x) / 60:,.1f} min" for x in kept_seconds.values())
        say(f"kept {kept}. Left out {dropped}, with a word under --min-confidence.")
    if failed and len(jobs) > 1:
        raise UserError(f"{failed} of the {len(jobs)} recordings could not be read: see above.")
    if failed:
        sys.exit(2)


if __name__ == "__main__":
    command(main)
