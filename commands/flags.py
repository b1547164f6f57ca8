"""Flags that several commands share. Nothing here imports torch."""

from argparse import Namespace
from dataclasses import replace

from console import Parser, UserError, nearest
from text import Normalizer, read_rules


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


def job_parser(argv: list[str], script: str, jobs: tuple[str, ...], about: str) -> Parser:
    """For the words after the first."""
    parser = Parser(f"{script} {choose(argv, script, jobs, about)}")
    parser.set_defaults(job=argv[0])
    return parser


def add_overwrite(parser: Parser) -> None:
    about = "replace outputs that someone has changed"
    parser.add_argument("--overwrite", action="store_true", help=about)


def add_tier(parser: Parser) -> None:
    about = "the tiers of ELAN and Praat files that hold the speech"
    parser.add_argument(
        "--tier", nargs="+", action="extend", default=[], metavar="NAME", help=about
    )


def add_text(parser: Parser) -> None:
    parser.add_argument("--normalize", choices=("on", "off"), help="as in training")
    parser.add_argument("--keep-chars", help="as in training")
    parser.add_argument("--text-rules", metavar="FILE", help="as in training")


def normalizer(args: Namespace, usual: Normalizer) -> Normalizer:
    """`usual`, but for those of `add_text`'s flags that were given."""
    if args.normalize:
        usual = replace(usual, enabled=args.normalize == "on")
    if args.keep_chars is not None:
        usual = replace(usual, keep=args.keep_chars)
    return replace(usual, rules=read_rules(args.text_rules)) if args.text_rules else usual
