"""The installed command: `plainasr train ...` is `python train.py ...`, and so on."""

import importlib
import sys
from pathlib import Path

VERSION = "0.4.0"
COMMANDS = ("train", "decode", "transcribe", "export", "compare", "prepare", "lm", "augment")
MODULES = {"decode": "harness.decode_command", "augment": "commands.preview"}  # where not its name


def main() -> None:
    here = Path(__file__).resolve().parent
    is_package = (here / "__init__.py").exists()
    if not is_package:  # `pip install -e` runs the checkout itself, whose imports are plain
        sys.path.insert(0, str(here))
    import console
    from commands.flags import choose
    from harness import flags

    def run(argv: list[str]) -> None:
        if argv == ["--version"]:
            return print(f"plainasr {VERSION}")
        about = "Speech recognition. --version shows the version."
        name = choose(argv, "plainasr", COMMANDS, about)
        if parse := {"train": flags.parse, "decode": flags.decode_flags}.get(name):
            parse(argv[1:])  # help and mistakes end here, as importing these two imports torch
        module = MODULES.get(name, name)
        importlib.import_module(f"plainasr.{module}" if is_package else module).main(argv[1:])

    console.installed = True
    console.command(run)


if __name__ == "__main__":
    main()
