"""A run's metrics.jsonl, read back and drawn."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

import console


def read_lines(path: Path, number: str) -> list[dict[str, Any]]:
    """Those that have this whole `number`. No model is at stake in one that is damaged."""
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError, TypeError, LookupError):
            if type((line := json.loads(text))[number]) is int:
                lines.append(line)
    return lines


def draw_curves(lines: list[dict[str, Any]], picture: Path) -> None:
    """From the lines of metrics.jsonl, with every named loss."""
    from matplotlib.figure import Figure  # slow to import, and not needed before step 1

    def series(name: str) -> np.ndarray:
        pairs = [(x["step"], x[name]) for x in lines if isinstance(x.get(name), int | float)]
        return np.array(pairs, float).reshape(-1, 2).T

    figure = Figure(figsize=(10, 6.5))  # fitting a layout would double the time
    margins = {"left": 0.07, "right": 0.98, "top": 0.94, "bottom": 0.08, "hspace": 0.25}
    loss, error, lr, speed = figure.subplots(2, 2, sharex=True, gridspec_kw=margins).flat
    for name in dict.fromkeys(name for x in lines for name in x if name.endswith("loss")):
        steps, values = series(name)
        if name == "valid_loss":
            loss.plot(steps, values, "k.-", label="validation")
        elif len(values):  # smoothed, by the mean over a 40th of the run
            window = np.ones(len(values) // 40 + 1) / (len(values) // 40 + 1)
            smooth = np.convolve(steps, window, "valid"), np.convolve(values, window, "valid")
            loss.plot(*smooth, label=name, linewidth=2 if name == "loss" else 0.8)
    for name in "wer", "cer":
        steps, rates = series(name)
        error.plot(steps, 100 * rates, ".-", label=name.upper())
        if name == "wer" and len(rates):
            step, lowest = steps[rates == rates.min()][-1], rates.min()
            error.plot(step, 100 * lowest, "k*", ms=11, label=f"best: {lowest:.1%}", clip_on=False)
    for key in "by_head", "by_manifest":
        for name in list(dict.fromkeys(name for x in lines for name in x.get(key, ())))[:8]:
            points = [(x["step"], x[key][name]["wer"]) for x in lines if name in x.get(key, ())]
            steps, rates = np.array(points, float).T
            label = "WER of " + name[-30:].replace("$", r"\$")
            error.plot(steps, 100 * rates, ":", label=label)
    lr.plot(*series("lr"))
    speed.plot(*series("audio_per_second"))
    loss.set_title("loss for a second of audio")
    error.set_title("validation errors, %")
    lr.set(title="learning rate", xlabel="step")
    speed.set(title="seconds of audio a second", xlabel="step")
    for axes in error, lr, speed:
        axes.set_ylim(bottom=0)
    for axes in (loss, error) if lines else ():
        axes.legend(loc="best")
    with console.replacing(picture) as file:
        figure.savefig(file, format="png")
