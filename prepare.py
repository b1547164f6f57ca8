"""Check a corpus, pack it into shards, or download a public one. Training needs none of these.

Try: python prepare.py check train.jsonl
"""

from argparse import Namespace
from pathlib import Path

import console
import outputs
from commands.flags import add_overwrite, add_text, add_tier, job_parser, normalizer
from text import Normalizer

_CORPORA = ("an4", "mini-librispeech", "librispeech")


def flags(argv: list[str]) -> Namespace:
    about = "Check a corpus, pack it into shards, or download a public one."
    parser = job_parser(argv, "prepare.py", ("check", "shard", *_CORPORA), about)
    add = parser.add_argument
    if argv[0] in _CORPORA:
        parser.description = f"Download {argv[0]}, and write its manifests."
        add("folder", type=Path, help="for the archives, the audio and the manifests")
        add("--parts", nargs="+", help="only these, such as dev-clean")
        add("--archives", type=Path, help="a folder that already has the archives")
        add("--url", help="a mirror of the folder that the archives are in")
        add_overwrite(parser)
        return parser.read(argv[1:])
    add("manifest", nargs="+", help="a manifest, a corpus folder, or several")
    add("--data-root", metavar="DIR", help="audio paths start here, not at the manifest")
    add_tier(parser)
    if argv[0] == "shard":
        parser.description = "Pack a corpus into tars, and write FOLDER/manifest.jsonl."
        add("folder", type=Path, help="a new or empty one")
    else:
        parser.description = "Read every utterance, and report on the corpus."
        add("--split", metavar="NAME", help="only the rows with this in their column `split`")
        add("--valid", nargs="+", help="also report the utterances shared with these")
        about = "write the usable utterances"
        add("--output", type=outputs.of_format(".jsonl"), metavar="FILE.jsonl", help=about)
        add_overwrite(parser)
        add_text(parser)
    return parser.read(argv[1:])


def main(argv: list[str]) -> None:
    args = flags(argv)  # --help and mistakes end here, before torch takes seconds to load
    import manifest
    from commands import check, download, shards
    from harness.corpus import open_corpus

    if args.job in _CORPORA:
        where = args.url, args.archives
        return download.download(args.job, args.folder, args.parts, *where, args.overwrite)
    index = open_corpus(args.manifest, args.data_root, args.tier)
    if args.job == "shard":
        manifest.probe(index)
        shards.write(index, args.folder)
        return print(args.folder / "manifest.jsonl")
    inputs = [*args.manifest, args.text_rules, *(args.valid or ()), *index.sources]
    outputs.check([args.output], args.overwrite, inputs)
    valid = args.valid and open_corpus(args.valid, args.data_root, args.tier)
    usable = check.check(check.of_split(index, args.split), valid, normalizer(args, Normalizer()))
    if args.output:
        manifest.write(args.output, (row.fields() for row in usable))


if __name__ == "__main__":
    console.command(main)
