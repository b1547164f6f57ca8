"""Drawing into a PNG file, and a run's curves."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from runtime import files

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_Line = dict[str, Any]  # of metrics.jsonl


@contextmanager
def drawing(
    path: Path, subject: str, size: tuple[float, float], families: Iterable[str] = (),
    layout: Any = "constrained",
) -> Iterator["Figure"]:  # fmt: skip
    """A figure that becomes this PNG file. A `$` in its text is a dollar sign."""
    import matplotlib.figure  # slow to import, and not needed before step 1

    plain: Any = {
        "text.parse_math": False,
        "text.usetex": False,
        "axes.formatter.use_mathtext": False,
    }
    with matplotlib.rc_context(plain | {"font.family": ["DejaVu Sans", *families]}):
        figure = matplotlib.figure.Figure(figsize=size, layout=layout)
        yield figure
        with files.replacing(path) as file:
            figure.savefig(file, format="png", metadata={"Software": f"plainasr: {subject}"})


def _series(lines: list[_Line], name: str) -> tuple[np.ndarray, np.ndarray]:
    """The steps that have this figure, and its values."""
    pairs = [(line["step"], line[name]) for line in lines if line.get(name) is not None]
    steps, values = np.array(pairs, float).reshape(-1, 2).T
    return steps, values


def _smoothed(values: np.ndarray) -> np.ndarray:
    """The mean of each point's neighbours, a 40th of the run to each side, or less at its ends."""
    places = np.arange(len(values))
    reach = np.minimum(len(values) // 40 + 1, np.minimum(places, places[::-1]))
    sums = np.append(0, values.cumsum())
    return (sums[places + reach + 1] - sums[places - reach]) / (2 * reach + 1)


def _losses(axes: "Axes", lines: list[_Line]) -> None:
    steps, losses = _series(lines, "loss")
    axes.plot(steps, losses, color="C0", alpha=0.25, linewidth=0.7)
    axes.plot(steps, _smoothed(losses), color="C0", label="training, smoothed")
    axes.plot(*_series(lines, "valid_loss"), ".-", color="C1", label="validation")


def _errors(axes: "Axes", lines: list[_Line], leading: str) -> None:
    for name in "wer", "cer":
        steps, rates = _series(lines, name)
        axes.plot(steps, 100 * rates, ".-", label=name.upper())
    if validations := [line for line in lines if leading in line]:
        # As for best.pt, the loss decides a tie.
        best = min(validations, key=lambda line: (line[leading], line.get("valid_loss") or np.inf))
        label = f"best: {best[leading]:.1%} at step {best['step']:,}"
        axes.plot(best["step"], 100 * best[leading], "k*", ms=11, label=label, clip_on=False)
    axes.yaxis.set_major_formatter("{x:g}%")


def curves(lines: list[_Line], picture: Path, leading: str = "wer") -> None:
    """From the lines of metrics.jsonl. `leading` is the rate that chooses the best point."""
    # Fitting a layout would double the time.
    with drawing(picture, "the curves", (10, 6.5), layout=None) as figure:
        margins = {"left": 0.07, "right": 0.98, "top": 0.9, "bottom": 0.08, "hspace": 0.25}
        loss, error, rate, speed = figure.subplots(2, 2, sharex=True, gridspec_kw=margins).flat
        _losses(loss, lines)
        _errors(error, lines, leading)
        rate.plot(*_series(lines, "lr"))
        speed.plot(*_series(lines, "audio_per_second"))
        for axes, title in (loss, "loss for a second of audio"), (error, "validation errors"):
            axes.set_title(title, y=1, pad=26)  # the legend goes between it and the data
            axes.legend(loc="lower center", bbox_to_anchor=(0.5, 0.99), ncols=3, frameon=False)
        for axes, title in (rate, "learning rate"), (speed, "seconds of audio a second"):
            axes.set_title(title, y=1)
            axes.set_xlabel("step")
        for axes in figure.axes:
            axes.set_ylim(bottom=0)
