"""Drawing into a PNG file."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import console


@contextmanager
def drawing(path: Path, size: tuple[float, float]) -> Iterator[Any]:
    """A figure that becomes this file. Its text may be in any script, and a `$` is a dollar."""
    from matplotlib import figure, font_manager, rc_context  # which are slow to import

    # matplotlib takes each character from the first font that has it. TeX's map theirs wrongly.
    fonts = {font.name for font in font_manager.fontManager.ttflist if font.weight == 400}
    usable = sorted(name for name in fonts if not name.startswith(("cm", "Last Resort")))
    style: Any = {"font.family": ["DejaVu Sans", *usable], "text.parse_math": False}
    style |= {"text.usetex": False, "axes.formatter.use_mathtext": False}
    with rc_context(style), warnings.catch_warnings(action="ignore"):  # of a character in none
        yield (drawn := figure.Figure(figsize=size, layout="constrained"))
        with console.output(path) as file:
            drawn.savefig(file, format="png")
