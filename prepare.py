"""Check a corpus, pack it into shards, or download a public one. Training needs none of these.

Try: python prepare.py check train.jsonl
"""

from pathlib import Path

import corpus
import manifest
import shards
from check import check
from config import Parser
from console import UserError, command, nearest
from download import CORPORA, download
from index import open_index

_JOBS = ("check", "shard", *CORPORA)


def _parser(job: str) -> Parser:
    parser = Parser(prog=f"prepare.py {job}")
    if job in CORPORA:
        parser.description = f"Download {job}, and write its manifests."
        parser.add_argument("folder", type=Path)
        parser.add_argument(
            "--parts", nargs="+", help=f"some of: {' '.join(CORPORA[job].checksums)}"
        )
        parser.add_argument("--archives", type=Path, help="a folder that already has the archives")
        parser.add_argument("--url", help="a mirror of the folder that the archives are in")
        return parser
    parser.add_argument("manifest", help="a manifest or a corpus folder")
    parser.add_argument("--data-root", help="audio paths start here, not at the manifest")
    if job == "shard":
        parser.description = "Pack a corpus into tars, and write FOLDER/manifest.jsonl."
        parser.add_argument("folder", type=Path)
    else:
        parser.description = "Read every row, and report on the corpus."
        parser.add_argument("--valid", nargs="+", help="also report the rows shared with these")
        parser.add_argument("--output", type=Path, help="write the usable rows as JSON lines")
    return parser


def main(argv: list[str]) -> None:
    job = argv[0] if argv else ""
    if job in ("-h", "--help"):
        return print(
            f"usage: prepare.py {'|'.join(_JOBS)} ...\nEach has its own --help.\n\n{__doc__}"
        )
    if job not in _JOBS:
        raise UserError(f"say what to prepare{f', not {job}' * bool(job)}. {nearest(job, _JOBS)}")
    args = _parser(job).read(argv[1:])
    if job in CORPORA:
        return download(job, args.folder, args.parts, args.url, args.archives)
    index = open_index([args.manifest], args.data_root)
    if job == "check":
        if args.output:
            manifest.check_output(args.output, [args.manifest, *(args.valid or ()), *index.sources])
        return check(index, args.valid and open_index(args.valid, args.data_root), args.output)
    corpus.probe(index)
    shards.write(index, args.folder)
    print(args.folder / "manifest.jsonl")


if __name__ == "__main__":
    command(main)
