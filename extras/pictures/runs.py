"""compare.py's picture: each run's validations, and its best beside the others."""

import textwrap
from pathlib import Path

from console import printable
from extras.pictures.drawing import drawing
from extras.reports.runs import Group


def draw(groups: list[Group], path: Path) -> None:
    rate = groups[0].runs[0].rate
    with drawing(path, (11, max(4.5, 0.5 * len(groups)))) as figure:
        curves, scores = figure.subplots(1, 2, width_ratios=[3, 2])
        labels = []
        for place, group in enumerate(groups):
            colour, errors = f"C{place}", group.errors
            for run in group.runs:
                points = [(line["step"], 100 * line[rate]) for line in run.validations]
                curves.plot(*zip(*points, strict=True), ".-", color=colour, alpha=0.7)
            scores.plot(errors, [place] * len(errors), "o", color=colour, alpha=0.7)
            scores.plot(errors.mean(), place, "|", color=colour, markersize=24)
            settings = " ".join(map(" ".join, group.settings.items())) or group.runs[0].name
            labels.append(textwrap.fill(printable(settings), 36, max_lines=3))
        curves.set(title=f"validation {rate.upper()}, %", xlabel="step")
        curves.set_ylim(bottom=0)
        scores.set(title="each seed's best, and their mean", xlabel=f"{rate.upper()}, %")
        scores.set_yticks(range(len(groups)), labels)
        scores.set_ylim(len(groups) - 0.5, -0.5)
