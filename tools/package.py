"""Makes the flat checkout into the package `plainasr`, while a wheel is built.

The checkout says `import audio`, which is what a reader wants to see. Installed, that would find
a user's own audio.py. So the copies in the wheel say `from plainasr import audio`, line for line.
"""

import re
from pathlib import Path

from setuptools import find_packages
from setuptools.command.build_py import build_py

_INIT = '''"""Speech recognition training in plain PyTorch."""

from importlib import import_module

__version__ = "{}"


def __getattr__(name):
    """On first use, so that the command's --help need not wait for torch."""
    if name == "train":
        return import_module("plainasr.train")
    if home := dict(Config="config", load="harness.loading").get(name):
        return getattr(import_module("plainasr." + home), name)
    raise AttributeError(name)
'''
# `plainasr.train` has to be both a module and its function, so the module can be called.
_CALLABLE = """
import sys

members = {"__call__": staticmethod(train)}
sys.modules[__name__].__class__ = type("Train", (type(sys),), members)
"""
_MAIN = 'from plainasr.cli import main\n\nif __name__ == "__main__":\n    main()\n'


def _qualified(source: str, names: set[str]) -> str:
    ours = "|".join(sorted(names))
    source = re.sub(rf"(?m)^( *)from ((?:{ours})(?:\.\w+)* import )", r"\1from plainasr.\2", source)
    return re.sub(rf"(?m)^( *)import ({ours})\b(?!\.)", r"\1from plainasr import \2", source)


class BuildPackage(build_py):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.packages = ["plainasr", *(f"plainasr.{name}" for name in find_packages())]

    def run(self) -> None:
        if self.editable_mode:
            return
        # Written anew from the checkout, so that an earlier build leaves nothing behind.
        package = Path(self.build_lib, "plainasr")
        for stale in package.rglob("*.py"):
            stale.unlink()
        super().run()
        names = {path.stem for path in package.iterdir()}
        for path in package.rglob("*.py"):
            path.write_text(_qualified(path.read_text("utf-8"), names), "utf-8")
        with (package / "train.py").open("a") as file:
            file.write(_CALLABLE)
        (package / "__init__.py").write_text(_INIT.format(self.distribution.get_version()))
        (package / "__main__.py").write_text(_MAIN)

    def get_source_files(self) -> list[str]:
        return [*super().get_source_files(), "tools/package.py"]  # a source archive needs it too
