"""From the command line and --config to settings. No torch is imported, so --help is quick."""

import argparse
import json
import math
import os
import tomllib
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import outputs
from config import BONUS_PER_WEIGHT, HEADS, USUAL_BEAM, USUAL_LM_WEIGHT, Config
from config_checks import check_value, flag, value_type
from console import Parser, UserError, expanded, nearest, read_text, within


def override(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`base` with `changes`. A new length or preset replaces the old, however that was given."""
    replaced: list[str] = []
    if changes.get("epochs") or changes.get("max_steps"):
        replaced += "epochs", "max_steps"
    if changes.get("preset") not in (None, base.get("preset")):
        replaced += "layers", "width", "subsampling"
        if "format" in base:  # a run's own config.json, in which these followed from the size
            replaced += "lr", "dropout"
    if base.get("splice") and (changes.get("streaming") or "none" in changes.get("augment", ())):
        replaced.append("splice")
    return {name: value for name, value in base.items() if name not in replaced} | changes


def _from_file(path: Path) -> dict[str, Any]:
    """Settings from TOML, or from JSON such as a run's own config.json."""
    try:
        text = read_text(path, 1_000_000)
        found = json.loads(text) if text.lstrip().startswith("{") else tomllib.loads(text)
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: {error}. --config takes a TOML or JSON file.") from None
    found = {key.replace("-", "_"): value for key, value in found.items()}
    known = {each.name: each for each in fields(Config)}
    try:
        for key in found.keys() - {"format", "code"}:
            if key not in known:
                raise UserError(f"there is no setting {key}. {nearest(key, known)}")
            check_value(known[key], found[key])
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return found


def _from_flags(argv: list[str]) -> dict[str, Any]:
    about = "Train a recogniser."
    parser = Parser("train.py", description=about, argument_default=argparse.SUPPRESS)
    about = "Read settings from TOML or JSON. Flags override them."
    parser.add_argument("--config", metavar="FILE", type=Path, help=about)
    for each in fields(Config):
        shown = " ".join(each.default) if isinstance(each.default, tuple) else each.default
        about = each.metadata["help"] + (f" Default: {shown}." if shown else "")
        choices = "|".join(map(str, each.metadata.get("choices", ())))
        options: dict[str, Any] = {
            "metavar": choices or {int: "N", float: "X"}.get(value_type(each))
        }
        if isinstance(each.default, tuple):
            options = {"nargs": "+", "action": "extend"}
        elif isinstance(each.default, bool):
            options = {"action": "store_true"}
        parser.add_argument(flag(each.name), help=about, **options)
    flags = vars(parser.read(argv))
    return override(_from_file(flags.pop("config")), flags) if "config" in flags else flags


def parse(command: list[str] | Config) -> dict[str, Any]:
    """Only the settings that were asked for: by flags, or by name in a `Config`."""
    if isinstance(command, Config):
        named = vars(command)["named"]
        if len(named) == len(fields(Config)):  # by `dataclasses.replace`, which names them all
            named = {}
        given = {
            name: value
            for name, value in asdict(command).items()
            if value != getattr(Config, name) or named.get(name) not in (None, (), [])
        }
    else:
        given = _from_flags(command)
    config = Config(**{name: x for name, x in given.items() if name not in ("format", "code")})
    asked = {name: x for name, x in asdict(config).items() if name in given and x is not None}
    for name in asked.keys() & {"train", "valid"}:  # a run's config then serves from any folder
        asked[name] = tuple(os.path.abspath(expanded(path)) for path in asked[name])
    for name in filter(asked.get, ["data_root", "text_rules"]):
        asked[name] = os.path.abspath(expanded(asked[name]))
    return asked


def recognising_flags(script: str, about: str) -> Parser:
    """What every command that turns speech into text takes. `load` has the same options."""
    parser = Parser(script, description=about)
    add = parser.add_argument
    add("run", help="a run folder, a checkpoint, or a published model's hub name or folder")
    about = "the head to use (default: the one that did better in validation)"
    add("--mode", choices=HEADS, help=about)
    about = "of the speech, such as fr, for a published decoder and for reading numbers as words "
    about += "(default: the model's, or Whisper detects it). A manifest's `language` overrides it"
    add("--language", metavar="CODE", help=about)
    about = f"hypotheses to keep (default: greedy search, or {USUAL_BEAM} where a beam is needed)"
    add("--beam", type=within(int, 1, 10_000), metavar="N", help=about)
    add("--lm", type=Path, metavar="ARPA", help="an n-gram language model: plain, .gz or .xz")
    about = f"of its log-probability (default: tuned on the run's utterances, or {USUAL_LM_WEIGHT})"
    add("--lm-weight", type=within(float, 0, 100), metavar="X", help=about)
    about = f"added for each word (default: tuned too, or {BONUS_PER_WEIGHT:g} times the weight)"
    add("--word-bonus", type=within(float, -100, 100), metavar="X", help=about)
    about = "taken from each blank, so that fewer sounds are passed over (default: tuned too, or 0)"
    add("--blank-penalty", type=within(float, 0, 100), metavar="X", help=about)
    add("--lexicon", choices=("on", "off"), help="keep to its words (default: tuned too, or off)")
    add("--hotwords", type=Path, metavar="FILE", help="words or phrases to favour, one on a line")
    about = "for a --streaming model: take this much at a time, as for live speech"
    add("--chunk-ms", type=within(int, 20, 10_000), metavar="N", help=about)
    about = "whether a voice detector keeps from the model what is not speech (default: on)"
    add("--vad", choices=("on", "off"), help=about)
    add("--device", choices=("cpu", "cuda", "mps"), help="cuda if there is one")
    about = "the tiers of ELAN and Praat files that hold the speech"
    add("--tier", nargs="+", action="extend", default=[], metavar="NAME", help=about)
    add("--overwrite", action="store_true", help="replace outputs that someone has changed")
    return parser


def decode_flags(argv: list[str]) -> argparse.Namespace:
    parser = recognising_flags("decode.py", "Score a model on a manifest.")
    add = parser.add_argument
    add("manifest", nargs="+", help="a manifest, a corpus folder, or several")
    add("--data-root", metavar="DIR", help="audio paths start here, not at the manifest")
    about = "write the utterances with their results"
    add("--output", type=outputs.of_format(".jsonl"), metavar="FILE.jsonl", help=about)
    add("--against", type=Path, metavar="FILE.jsonl", help="compare with another system's --output")
    about = "replacements to make in both texts before scoring, written as for train.py"
    add("--text-rules", metavar="FILE", help=about)
    add("--by", metavar="COLUMN", help="give the rates for each value of this column")
    add("--nbest", type=within(int, 1, 10_000), metavar="N", help="add the N best to --output")
    add("--tune", action="store_true", help="find the LM's weights on these utterances instead")
    add("--row", type=within(int, 1, 2**31), metavar="N", help="score only the Nth utterance")
    about = "draw the first utterance's CTC peaks and beam"
    add("--plot", type=outputs.of_format(".png"), metavar="FILE.png", help=about)
    args = parser.read(argv)
    if args.tune and not args.lm:
        raise UserError("--tune finds the weights of a language model. Give one with --lm.")
    if args.tune:
        args.lm_weight = USUAL_LM_WEIGHT  # any value, so that `load` does not tune it too
    if args.against and args.row:
        raise UserError("--against compares whole manifests. Leave --row out.")
    if args.nbest and not args.output:
        raise UserError("--nbest writes its texts into the rows of --output. Give that file.")
    if (args.nbest or 0) > (args.beam or math.inf):
        raise UserError(f"--nbest {args.nbest} needs a --beam at least as wide. Raise it.")
    if args.plot:
        args.mode = args.mode or "ctc"
    if args.nbest:
        args.beam = args.beam or max(args.nbest, USUAL_BEAM)
    return args
