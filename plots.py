"""Pictures of a run."""

import json
from pathlib import Path

import files

_PANELS = {
    "loss for a second of audio": ("loss", "valid_loss"),
    "validation error": ("wer", "cer"),
    "learning rate": ("lr",),
    "seconds of audio a second": ("audio_per_second",),
}


def curves(metrics: Path, picture: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and not needed before step 1

    lines = [json.loads(line) for line in metrics.read_bytes().splitlines()]
    figure = Figure(figsize=(10, 6), layout="constrained")
    for axes, (title, names) in zip(figure.subplots(2, 2).flat, _PANELS.items(), strict=True):
        for name in names:
            drawn = [line for line in lines if line.get(name) is not None]
            steps, values = [line["step"] for line in drawn], [line[name] for line in drawn]
            axes.plot(steps, values, ".-" if len(drawn) < 50 else "-", label=name)
        axes.set(title=title, xlabel="step")
        axes.set_ylim(bottom=0)
        axes.legend(loc="upper right")
    with files.replacing(picture) as file:
        figure.savefig(file, format="png")
