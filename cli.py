"""The installed command: `plainasr train ...` is `python train.py ...`, and so on."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path

VERSION = "0.2.0"


def main() -> None:
    here = Path(__file__).resolve().parent
    is_package = (here / "__init__.py").exists()
    if not is_package:  # `pip install -e` runs the checkout itself, whose imports are plain
        sys.path.insert(0, str(here))
    import config
    import console
    from runtime import flags

    def run(argv: list[str]) -> None:
        if argv == ["--version"]:
            return print(f"plainasr {VERSION}")
        parsers: dict[str, Callable[[list[str]], object]] = {"train": config.parse}
        parsers |= flags.COMMANDS
        about = "Speech recognition. --version shows the version."
        name = flags.choose(argv, "plainasr", tuple(parsers), about)
        parsers[name](argv[1:])  # help and mistakes end here, before torch is imported
        importlib.import_module(f"plainasr.{name}" if is_package else name).main(argv[1:])

    console.installed = True
    console.command(run)


if __name__ == "__main__":
    main()
