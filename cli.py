"""The installed command: `plainasr train ...` is `python train.py ...`, and so on."""

import importlib
import sys
from pathlib import Path


def main() -> None:
    # Our modules import each other by bare names, which must not find the user's own config.py.
    # Workers that are started by spawn inherit this path.
    sys.path.insert(0, str(Path(__file__).resolve().parent))
    import console
    import flags

    def run(argv: list[str]) -> None:
        name = flags.choose(argv, "plainasr", tuple(flags.COMMANDS), "Speech recognition.")
        flags.COMMANDS[name](argv[1:])  # help and mistakes end here, before torch is imported
        importlib.import_module(name).main(argv[1:])

    console.installed = True
    console.command(run)


if __name__ == "__main__":
    main()
