"""Several runs in one table and one picture: what differs, and whether it made a difference.

Try: python compare.py runs/base-* runs/wide-* --plot runs.png
"""

import json
from argparse import Namespace

import outputs
from commands.flags import add_overwrite
from console import Parser, command, expanded


def flags(argv: list[str]) -> Namespace:
    about = "Compare runs by their best validation. Those that differ only in --seed share a row."
    parser = Parser("compare.py", description=about)
    add = parser.add_argument
    add("runs", nargs="+", type=expanded, help="run folders. The first is the baseline")
    about = "draw their curves and scores, as a PNG"
    add("--plot", type=outputs.of_format(".png"), metavar="FILE", help=about)
    add("--json", action="store_true", help="print the table as one JSON object")
    add_overwrite(parser)
    return parser.read(argv)


def main(argv: list[str]) -> None:
    args = flags(argv)  # --help and mistakes end here, before torch takes seconds to load
    outputs.check([args.plot], args.overwrite)
    from commands import compare_runs

    groups = compare_runs.grouped([compare_runs.read(folder) for folder in args.runs])
    if args.json:
        print(json.dumps(compare_runs.as_json(groups)))
    else:
        print(*compare_runs.table(groups), sep="\n")
    if args.plot:
        compare_runs.draw(groups, args.plot)


if __name__ == "__main__":
    command(main)
