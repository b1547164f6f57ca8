"""Pictures: a run's curves, an utterance's features, and its way from CTC's peaks to a text."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import files
from audio import FRAME_RATE
from text import BLANK

_PANELS = {
    "loss for a second of audio": ("loss", "valid_loss"),
    "validation error": ("wer", "cer"),
    "learning rate": ("lr",),
    "seconds of audio a second": ("audio_per_second",),
}
_COLOURS = "blue orange green red purple brown pink teal olive navy gold magenta cyan maroon lime"
_SHOWN_CHARACTERS = 16  # of a hypothesis, from its end


@contextmanager
def drawing(path: Path, size: tuple[float, float], families: Iterable[str] = ()) -> Iterator[Any]:
    """A figure that becomes this PNG file. A `$` in its text is a dollar sign."""
    import matplotlib.figure  # slow to import, and not needed before step 1

    plain: Any = {
        "text.parse_math": False,
        "text.usetex": False,
        "axes.formatter.use_mathtext": False,
    }
    with matplotlib.rc_context(plain | {"font.family": ["DejaVu Sans", *families]}):
        figure = matplotlib.figure.Figure(figsize=size, layout="constrained")
        yield figure
        with files.replacing(path) as file:
            figure.savefig(file, format="png")


def _fonts(text: str) -> tuple[list[str], dict[int, str]]:
    """Installed fonts that have its characters, and code points to show for those in none."""
    from matplotlib import font_manager

    missing = set(map(ord, text))
    families: list[str] = []
    names = sorted({font.name for font in font_manager.fontManager.ttflist if font.weight == 400})
    for name in "DejaVu Sans", *(name for name in names if "Last" not in name and name[:2] != "cm"):
        font = font_manager.get_font(
            font_manager.findfont(font_manager.FontProperties(family=[name]))
        )
        if found := missing and missing & font.get_charmap().keys():
            missing, families = missing - found, [*families, name]
        if not missing:
            break
    return families, {code: f"[{code:X}]" for code in missing}


def curves(metrics: Path, picture: Path) -> None:
    lines = [json.loads(line) for line in metrics.read_bytes().splitlines()]
    with drawing(picture, (10, 6)) as figure:
        for axes, (title, names) in zip(figure.subplots(2, 2).flat, _PANELS.items(), strict=True):
            for name in names:
                drawn = [line for line in lines if line.get(name) is not None]
                steps, values = [line["step"] for line in drawn], [line[name] for line in drawn]
                axes.plot(steps, values, ".-" if len(drawn) < 50 else "-", label=name)
            axes.set(title=title, xlabel="step")
            axes.set_ylim(bottom=0)
            axes.legend(loc="upper right")


def features(path: Path, by_title: dict[str, Any]) -> None:
    """Log-mels (T, 80), one above the other."""
    with drawing(path, (10, 0.4 + 2 * len(by_title))) as figure:
        panels = figure.subplots(len(by_title), sharex=True, squeeze=False)[:, 0]
        for axes, (title, mels) in zip(panels, by_title.items(), strict=True):
            extent = (0, len(mels) / FRAME_RATE, 0, mels.shape[1])
            axes.imshow(
                mels.T.numpy(), origin="lower", aspect="auto", extent=extent, vmin=-3, vmax=3
            )
            axes.set(title=title, ylabel="mel band")
        panels[-1].set(xlabel="seconds", xlim=(0, max(map(len, by_title.values())) / FRAME_RATE))


def search(
    path: Path, reference: str, log_probs: np.ndarray, frame_seconds: float, spellings: list[str],
    beams: dict[int, list[Any]],
) -> None:  # fmt: skip
    """CTC's probabilities (T, V) over time, and below them the beam after each of some frames."""
    probabilities, times = np.exp(log_probs), frame_seconds * np.arange(len(log_probs))
    best = probabilities.argmax(1)
    texts = [text for hypotheses in beams.values() for text, _ in hypotheses]
    families, codes = _fonts("".join([reference, *texts, *(spellings[token] for token in best)]))
    with drawing(path, (12, 5), families) as figure:
        peaks, beam = figure.subplots(2, sharex=True)
        peaks.set_title(f"reference: {reference[:120].translate(codes)}", loc="left")
        peaks.fill_between(times, probabilities[:, BLANK], color="0.88", label="blank")
        peaks.set_prop_cycle(color=[f"xkcd:{name}" for name in _COLOURS.split()])
        for token in np.flatnonzero(probabilities.max(0) > 0.05):
            if token != BLANK:
                peaks.plot(times, probabilities[:, token], linewidth=1)
        for frame in np.flatnonzero((best != BLANK) & (best != np.append(BLANK, best[:-1]))):
            label = spellings[best[frame]].replace(" ", "_").translate(codes)
            peaks.text(times[frame], 1.04, label, ha="center")
        peaks.set(ylabel="probability", ylim=(0, 1.15))
        peaks.legend(loc="lower right")
        for frames, hypotheses in beams.items():
            scores = np.array([score for _, score in hypotheses])
            shares = np.exp(scores - np.logaddexp.reduce(scores))
            beam.axvline(frames * frame_seconds, color="0.8")
            for rank, ((text, _), share) in enumerate(zip(hypotheses[:5], shares, strict=False), 1):
                shown = "…" * (len(text) > _SHOWN_CHARACTERS) + text[-_SHOWN_CHARACTERS:]
                label = f"{shown.translate(codes)}  {share:.0%} "
                color = str(0.55 * (1 - share))
                beam.text(frames * frame_seconds, rank, label, ha="right", va="center", color=color)
        beam.set(xlabel="seconds", ylabel="rank in the beam", ylim=(5.6, 0.4), yticks=range(1, 6))
        beam.set_xlim(0, len(log_probs) * frame_seconds * 1.01)
