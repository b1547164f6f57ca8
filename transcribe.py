"""Recordings of any length to text, word times and subtitles.

Try: python transcribe.py nvidia/parakeet-tdt-0.6b-v3 talk.mp3 --format srt

    from transcribe import load
    recognise = load("runs/mine")
    print(recognise("talk.mp3").text)
"""

import io
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from console import UserError, command, within
from harness.flags import recognising_flags

FORMATS = ("txt", "json", "srt", "vtt", "manifest", "eaf", "textgrid")


def __getattr__(name: str) -> Any:
    """`load` is imported only when asked for, so that --help needs no torch."""
    if name != "load":
        raise AttributeError(name)
    from harness.loading import load

    return load


def flags(argv: list[str]) -> Namespace:
    about = "Turn recordings of any length into text, word times or subtitles."
    parser = recognising_flags("transcribe.py", about)
    add = parser.add_argument
    about = "audio files, or folders of them. - is live: 16-bit mono at 16 kHz on standard input"
    add("audio", nargs="+", type=Path, help=about)
    add("--format", choices=FORMATS, default="txt", help="what to write (default: txt)")
    add("--align", type=Path, metavar="TEXT_FILE", help="time this transcript of one recording")
    about = "apart: decode each by itself, as for a call with a speaker on each (default: mix)"
    add("--channels", choices=("mix", "apart"), default="mix", help=about)
    about = "leave out a manifest's rows that have a word less sure than this"
    add("--min-confidence", type=within(float, 0, 1), metavar="X", help=about)
    add("--output", type=Path, metavar="DIR", help="write a file for each recording here")
    args = parser.read(argv)
    is_file_name = args.output and args.output.suffix[1:].lower() in (*FORMATS, "jsonl")
    if is_file_name and not args.output.is_dir():
        raise UserError(f"--output takes a folder. For one file, write > {args.output} instead.")
    args.live = Path("-") in args.audio
    only_text = args.format == "txt" and args.channels == "mix" and not (args.output or args.align)
    if args.live and (len(args.audio) > 1 or not only_text):
        raise UserError(
            "- gives live text, and nothing else. For --format, --output, --align or --channels, "
            "or with other recordings, save the audio to a file first."
        )
    if args.live and not sys.stdin:
        raise UserError("- reads standard input, which is closed. Pipe the samples in.")
    if args.align and args.channels == "apart":
        raise UserError("--align has one text for the whole recording. Leave --channels out.")
    if args.min_confidence and args.format != "manifest":
        raise UserError("--min-confidence chooses utterances to train on. Add --format manifest.")
    if args.min_confidence is None:  # a word that --align does not find has 0.001 or less
        args.min_confidence = 0.002 if args.align and args.format == "manifest" else 0.0
    if args.tier and not args.align:
        raise UserError("--tier chooses from the file of --align. Give that, or leave it out.")
    if args.align and (args.beam or args.lm or args.hotwords or args.mode not in (None, "ctc")):
        raise UserError("--align searches for no text. Leave out --beam, --lm, --hotwords, --mode.")
    return args


def main(argv: list[str]) -> None:
    args = flags(argv)  # --help and mistakes end here, before torch takes seconds to load
    from commands import transcribe_files
    from extras.recordings import live
    from harness.loading import load_by_flags

    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # it goes into a file
    if args.live:
        return live.show(load_by_flags(args).recogniser, sys.stdin.buffer)
    planned = transcribe_files.planned(args)
    text = transcribe_files.known_text(args.align, args.tier)
    transcribe_files.run(load_by_flags(args), planned, text, args)


if __name__ == "__main__":
    command(main)
