"""N-gram language models: make one for --lm, or score sentences with one.

Try: python lm.py train runs/demo lm.arpa
     echo "one two three" | python lm.py score lm.arpa
"""

import sys
from argparse import Namespace
from pathlib import Path

import outputs
from commands.flags import add_overwrite, add_text, add_tier, job_parser
from console import UserError, command, within


def flags(argv: list[str]) -> Namespace:
    about = "Make an n-gram model, or score sentences."
    parser = job_parser(argv, "lm.py", ("train", "score"), about)
    add = parser.add_argument
    if argv[0] == "score":
        parser.description = "Print the log10 probability of each line of standard input."
        add("arpa", type=Path, help="plain, .gz or .xz")
        return parser.read(argv[1:])
    parser.description = "Estimate an interpolated modified Kneser-Ney model."
    add("text", type=Path, help="a run folder, a corpus, or a sentence on each line")
    about = "the file to write, compressed if it ends in .gz or .xz"
    add("arpa", type=outputs.of_format(".arpa"), help=about)
    about = "words in the longest n-gram (default: 3)"
    add("--order", type=within(int, 1, 6), default=3, metavar="N", help=about)
    add_text(parser)
    add_tier(parser)
    add_overwrite(parser)
    return parser.read(argv[1:])


def main(argv: list[str]) -> None:
    args = flags(argv)
    if args.job == "train":
        outputs.check([args.arpa], args.overwrite, [args.text, args.text_rules])
        from commands import sentences  # which takes torch, and seconds
        from extras.ngrams import kneser_ney

        return kneser_ney.train(args.text, sentences.of(args), args.arpa, args.order)
    from extras.ngrams import fusion

    if not sys.stdin:
        raise UserError("standard input is closed. Pipe the sentences in.")
    model = fusion.load(args.arpa)
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            print(f"{model.score(line.decode('utf-8-sig')):.6f}")
        except UnicodeDecodeError:
            raise UserError(f"line {number} of the input is not UTF-8. Save it as UTF-8.") from None


if __name__ == "__main__":
    command(main)
