"""The flags of every command. Nothing here imports torch, so help and mistakes come at once.

Training's are made from the dataclass in `config.py`.
"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from console import Parser, UserError, nearest

FORMATS = ("txt", "json", "srt", "vtt", "manifest", "eaf", "textgrid")
USUAL_BEAM, USUAL_LM_WEIGHT, BONUS_PER_WEIGHT = 16, 0.5, 3.0
LIVE_CHUNK_MS = 320
_CORPORA = ("an4", "mini-librispeech", "librispeech")
_DATA_ROOT = "audio paths start here, not at the manifest"


def _within(kind: type, least: float, most: float) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= kind(text) <= most:
            raise argparse.ArgumentTypeError(f"give a number from {least:g} to {most:g}")
        return kind(text)

    return number


def choose(argv: list[str], command: str, jobs: tuple[str, ...], about: str) -> str:
    """The job that the first word names."""
    job = argv[0] if argv else ""
    if job in ("-h", "--help"):
        usage = f"%(prog)s {'|'.join(jobs)} ..."
        about += " Each job has its own --help."
        Parser(command, usage=usage, description=about).read([job])
    if job not in jobs:
        raise UserError(f"the first word must say what to do. {nearest(job, jobs)}")
    return job


def _job(argv: list[str], script: str, jobs: tuple[str, ...], about: str) -> Parser:
    parser = Parser(f"{script} {choose(argv, script, jobs, about)}")
    parser.set_defaults(job=argv[0])
    return parser


def _add_tier(parser: Parser) -> None:
    about = "the tiers of ELAN and Praat files that hold the speech"
    parser.add_argument("--tier", nargs="+", action="extend", metavar="NAME", help=about)


def _add_text(parser: Parser) -> None:
    parser.add_argument("--normalize", choices=("on", "off"), help="as in training")
    parser.add_argument("--keep-chars", help="as in training")
    parser.add_argument("--text-rules", metavar="FILE", help="as in training")


def _add_chunk(parser: Parser, about: str) -> None:
    about = f"for a --streaming model: {about}"
    parser.add_argument("--chunk-ms", type=_within(int, 20, 10_000), metavar="N", help=about)


def _recognising(script: str, about: str) -> Parser:
    parser = Parser(script, description=about)
    add = parser.add_argument
    add("run", help="a run folder, a checkpoint, or a published CTC model's hub name or folder")
    add("--mode", choices=("ctc", "attention", "transducer"), default="ctc", help="the head to use")
    add(
        "--beam", type=_within(int, 1, 10_000), metavar="N",
        help=f"hypotheses to keep (default: greedy search, or {USUAL_BEAM} where a beam is needed)",
    )  # fmt: skip
    add("--lm", type=Path, metavar="ARPA", help="an n-gram language model: plain, .gz or .xz")
    add(
        "--lm-weight", type=_within(float, 0, 100), metavar="X",
        help=f"of its natural log-probability (default: {USUAL_LM_WEIGHT})",
    )  # fmt: skip
    add(
        "--word-bonus", type=_within(float, -100, 100), metavar="X",
        help=f"added for each word (default: {BONUS_PER_WEIGHT:g} times the weight)",
    )  # fmt: skip
    add(
        "--hotwords", type=Path, metavar="FILE", help="words or phrases to favour, one on each line"
    )
    _add_chunk(parser, "hear this much at a time, as a live listener would")
    add("--device", choices=("cpu", "cuda", "mps"), help="cuda if there is one")
    return parser


def decode(argv: list[str]) -> argparse.Namespace:
    parser = _recognising("decode.py", "Score a model on a manifest.")
    add = parser.add_argument
    add("manifest", help="a manifest or a corpus folder")
    add("--data-root", metavar="DIR", help=_DATA_ROOT)
    _add_tier(parser)
    add("--output", type=Path, metavar="FILE.jsonl", help="write the rows with their results")
    add("--against", type=Path, metavar="FILE.jsonl", help="compare with another system's --output")
    add("--by", metavar="COLUMN", help="give the rates for each value of this column")
    add("--nbest", type=_within(int, 1, 10_000), metavar="N", help="add the N best to --output")
    add("--tune", action="store_true", help="find --lm-weight and --word-bonus on these rows")
    add("--row", type=_within(int, 1, 2**31), metavar="N", help="score only the Nth row")
    add("--plot", type=Path, metavar="FILE.png", help="draw the first row's CTC peaks and beam")
    args = parser.read(argv)
    if args.tune and not args.lm:
        raise UserError("--tune finds the weights of a language model. Give one with --lm.")
    if args.against and args.row:
        raise UserError("--against compares whole manifests. Leave --row out.")
    if args.nbest and not args.output:
        raise UserError("--nbest writes its texts into the rows of --output. Give that file.")
    if (args.nbest or 0) > (args.beam or math.inf):
        raise UserError(f"--nbest {args.nbest} needs a --beam at least as wide. Raise it.")
    if args.nbest:
        args.beam = args.beam or max(args.nbest, USUAL_BEAM)
    return args


def transcribe(argv: list[str]) -> argparse.Namespace:
    parser = _recognising(
        "transcribe.py", "Turn recordings of any length into text, word times or subtitles."
    )
    add = parser.add_argument
    add(
        "audio", nargs="+", type=Path,
        help="audio files, or folders of them. - is live: 16-bit mono samples at 16 kHz on "
        f"standard input, in chunks of {LIVE_CHUNK_MS} ms by default",
    )  # fmt: skip
    add("--format", choices=FORMATS, default="txt", help="what to write (default: txt)")
    add("--align", type=Path, metavar="TEXT_FILE", help="time this transcript of one recording")
    _add_tier(parser)
    add(
        "--channels", choices=("mix", "apart"), default="mix",
        help="apart: hear each by itself, as for a call with a speaker on each (default: mix)",
    )  # fmt: skip
    add(
        "--min-confidence", type=_within(float, 0, 1), default=0.0, metavar="X",
        help="leave out a manifest's rows that have a word less sure than this",
    )  # fmt: skip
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
    if args.align and args.channels == "apart":
        raise UserError("--align has one text for the whole recording. Leave --channels out.")
    if args.min_confidence and args.format != "manifest":
        raise UserError("--min-confidence chooses rows to train on. Add --format manifest.")
    if args.tier and not args.align:
        raise UserError("--tier chooses from the file of --align. Give that, or leave it out.")
    if args.align and (args.beam or args.lm or args.hotwords or args.mode != "ctc"):
        raise UserError("--align searches for no text. Leave out --beam, --lm, --hotwords, --mode.")
    return args


def lm(argv: list[str]) -> argparse.Namespace:
    parser = _job(argv, "lm.py", ("train", "score"), "Make an n-gram model, or score sentences.")
    add = parser.add_argument
    if argv[0] == "score":
        parser.description = "Print the log10 probability of each line of standard input."
        add("arpa", type=Path, help="plain, .gz or .xz")
    else:
        parser.description = "Estimate an interpolated modified Kneser-Ney model."
        add(
            "text",
            type=Path,
            help="a run folder, a manifest or corpus folder, or a sentence on each line",
        )
        add("arpa", type=Path, help="the file to write, gzipped if it ends in .gz")
        add(
            "--order", type=_within(int, 1, 6), default=3, metavar="N",
            help="words in the longest n-gram (default: 3)",
        )  # fmt: skip
        _add_text(parser)
        _add_tier(parser)
    return parser.read(argv[1:])


def prepare(argv: list[str]) -> argparse.Namespace:
    about = "Check a corpus, pack it into shards, or download a public one."
    parser = _job(argv, "prepare.py", ("check", "shard", *_CORPORA), about)
    add = parser.add_argument
    if argv[0] in _CORPORA:
        parser.description = f"Download {argv[0]}, and write its manifests."
        add("folder", type=Path, help="for the archives, the audio and the manifests")
        add("--parts", nargs="+", help="only these, such as dev-clean")
        add("--archives", type=Path, help="a folder that already has the archives")
        add("--url", help="a mirror of the folder that the archives are in")
        return parser.read(argv[1:])
    add("manifest", help="a manifest or a corpus folder")
    add("--data-root", metavar="DIR", help=_DATA_ROOT)
    _add_tier(parser)
    if argv[0] == "shard":
        parser.description = "Pack a corpus into tars, and write FOLDER/manifest.jsonl."
        add("folder", type=Path, help="a new or empty one")
    else:
        parser.description = "Read every row, and report on the corpus."
        add("--valid", nargs="+", help="also report the rows shared with these")
        add("--output", type=Path, metavar="FILE.jsonl", help="write the usable rows")
        _add_text(parser)
    return parser.read(argv[1:])


def augment(argv: list[str]) -> argparse.Namespace:
    parser = Parser("augment.py", description="Hear and see what augmentation does to a recording.")
    add = parser.add_argument
    add("input", metavar="IN", help="a recording")
    add("output", metavar="OUT.wav", type=Path, help="what the model would hear")
    add("--augment", nargs="+", action="extend", metavar="ENTRY", help="as in training")
    add("--seed", type=int, default=0, help="another gives other draws")
    add("--clock", type=_within(float, 0, 1), default=0, help="0 at a run's start, 1 at its end")
    add("--plot", metavar="FILE.png", type=Path, help="the features, before and after")
    return parser.read(argv)


def export(argv: list[str]) -> argparse.Namespace:
    parser = Parser("export.py", description="Write a model as ONNX, for sherpa-onnx.")
    parser.add_argument("run", help="a run folder, a checkpoint, or a published CTC model")
    parser.add_argument("folder", type=Path, help="for model.onnx, model.int8.onnx and tokens.txt")
    _add_chunk(parser, "write the form that hears this much at a time")
    return parser.read(argv)


COMMANDS = {parse.__name__: parse for parse in (decode, transcribe, export, prepare, lm, augment)}
