"""Print the flag reference, from the dataclass and the parsers: python docs/reference.py"""

import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import compare
import export
import lm
import prepare
import transcribe
from commands import preview
from console import Parser
from harness.flags import decode_flags, parse

COMMANDS = {
    "train": parse,
    "decode": decode_flags,
    "transcribe": transcribe.flags,
    "export": export.flags,
    "compare": compare.flags,
    "prepare": prepare.flags,
    "lm": lm.flags,
    "augment": preview.flags,
}
JOBS = {
    "lm": ["train", "score"],
    "prepare": ["check", "shard", "an4", "mini-librispeech", "librispeech"],
}


class _Built(Exception):
    pass


def parsers() -> Iterator[Parser]:
    def caught(parser: Parser, argv: list[str]) -> None:
        raise _Built(parser)

    for name, read in COMMANDS.items():
        for job in JOBS.get(name, [""]):
            try:
                with mock.patch.object(Parser, "read", caught):
                    read([job])
            except _Built as built:
                yield built.args[0]


def page() -> Iterator[str]:
    yield "# Flags\n\n`make docs` writes this page from the commands' own flags."
    yield "Flags take dashes or underscores. Installed, `train.py` is `plainasr train`, and so on."
    for parser in parsers():
        yield f"\n## {parser.prog}\n\n{parser.description}\n\n| Argument | Meaning |\n|---|---|"
        for action in parser._actions[1:]:
            typed = parser._get_formatter()._format_action_invocation(action).replace("|", "\\|")
            yield f"| `{typed}` | {action.help or ''} |"


if __name__ == "__main__":
    print(*page(), sep="\n")
