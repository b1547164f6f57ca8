"""Check a corpus, pack it into shards, or download a public one. Training needs none of these.

Try: python prepare.py check train.jsonl
"""

from console import UserError, command
from runtime import flags

if __name__ == "__main__":
    command(flags.prepare)  # --help and mistakes end here, before torch takes seconds to load

from corpus import selection, spelling
from corpus.index import open_index
from extras.corpus_tools import shards
from extras.corpus_tools.check import check
from extras.corpus_tools.download import CORPORA, download
from runtime import outputs
from text import Normalizer


def main(argv: list[str]) -> None:
    args = flags.prepare(argv)
    if args.job in CORPORA:
        return download(args.job, args.folder, args.parts, args.url, args.archives)
    index = open_index([args.manifest], args.data_root, args.tier or ())
    if args.job == "check":
        if args.output:
            inputs = [args.manifest, *(args.valid or ()), *index.sources]
            outputs.check(args.output, outputs.CHECKED_ROWS, inputs)
        valid = args.valid and open_index(args.valid, args.data_root, args.tier or ())
        return check(index, valid, args.output, spelling.normalizer_of(args, Normalizer()))
    if problem := selection.probe(index):
        raise UserError(problem)
    shards.write(index, args.folder)
    print(args.folder / "manifest.jsonl")


if __name__ == "__main__":
    command(main)
