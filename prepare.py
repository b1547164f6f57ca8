"""Check a corpus, pack it into shards, or download a public one. Training needs none of these.

Try: python prepare.py check train.jsonl
"""

import flags

if __name__ == "__main__":
    flags.answer_early("prepare")

import corpus
import manifest
import shards
from check import check
from console import command
from download import CORPORA, download
from index import open_index


def main(argv: list[str]) -> None:
    args = flags.prepare(argv)
    if args.job in CORPORA:
        return download(args.job, args.folder, args.parts, args.url, args.archives)
    index = open_index([args.manifest], args.data_root)
    if args.job == "check":
        if args.output:
            manifest.check_output(args.output, [args.manifest, *(args.valid or ()), *index.sources])
        return check(index, args.valid and open_index(args.valid, args.data_root), args.output)
    corpus.probe(index)
    shards.write(index, args.folder)
    print(args.folder / "manifest.jsonl")


if __name__ == "__main__":
    command(main)
