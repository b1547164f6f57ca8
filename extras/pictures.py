"""Pictures of one utterance: its features, and its way from CTC's peaks to a text."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import audio
import outputs
from config import USUAL_BEAM
from console import warn
from decode import Hypothesis, Recogniser, beam_search
from manifest import Row
from model import BLANK, FRAME_RATE

_DRAWN_SECONDS = 10
_COLOURS = "blue orange green red purple brown pink teal olive navy gold magenta cyan maroon lime"
_SHOWN_CHARACTERS = 16  # of a hypothesis, from its end


@contextmanager
def drawing(path: Path, size: tuple[float, float]) -> Iterator[Any]:
    """A figure that becomes this file. Its text may be in any script, and a `$` is a dollar."""
    from matplotlib import figure, font_manager, rc_context  # which are slow to import

    # matplotlib takes each character from the first font that has it. TeX's map theirs wrongly.
    installed = font_manager.fontManager.ttflist
    fonts = {font.name for font in installed if (font.weight, font.style) == (400, "normal")}
    usable = sorted(name for name in fonts if not name.startswith(("cm", "Last Resort")))
    style: Any = {"font.family": ["DejaVu Sans", *usable], "text.parse_math": False}
    style |= {"text.usetex": False, "axes.formatter.use_mathtext": False}
    with rc_context(style), warnings.catch_warnings(action="ignore"):  # of a character in none
        yield (drawn := figure.Figure(figsize=size, layout="constrained"))
        with outputs.write(path) as file:
            drawn.savefig(file, format="png")


def draw_features(path: Path, by_title: dict[str, Tensor]) -> None:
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


def draw_peaks(
    path: Path, reference: str, log_probs: np.ndarray, frame_seconds: float, spellings: list[str],
    beams: dict[int, list[Hypothesis]],
) -> None:  # fmt: skip
    """CTC's probabilities (T, V) over time, and below them the beam after each of some frames."""
    probabilities, times = np.exp(log_probs), frame_seconds * np.arange(len(log_probs))
    best = probabilities.argmax(1)
    with drawing(path, (12, 5)) as figure:
        peaks, beam = figure.subplots(2, sharex=True)
        peaks.set_title(f"reference: {reference[:120]}", loc="left")
        peaks.fill_between(times, probabilities[:, BLANK], color="0.88", label="blank")
        peaks.set_prop_cycle(color=[f"xkcd:{name}" for name in _COLOURS.split()])
        for token in np.flatnonzero(probabilities.max(0) > 0.05):
            if token != BLANK:
                peaks.plot(times, probabilities[:, token], linewidth=1)
        for frame in np.flatnonzero((best != BLANK) & (best != np.append(BLANK, best[:-1]))):
            label = spellings[best[frame]].replace(" ", "␣")
            peaks.text(times[frame], 1.04, label, ha="center")
        peaks.set(ylabel="probability", ylim=(0, 1.15))
        peaks.legend(loc="lower right")
        for frames, hypotheses in beams.items():
            scores = np.array([score for _, score in hypotheses])
            shares = np.exp(scores - np.logaddexp.reduce(scores))
            beam.axvline(frames * frame_seconds, color="0.8")
            for rank, ((text, _), share) in enumerate(zip(hypotheses[:5], shares, strict=False), 1):
                shown = "…" * (len(text) > _SHOWN_CHARACTERS) + text[-_SHOWN_CHARACTERS:]
                label = f"{shown}  {share:.0%} "
                color = str(0.55 * (1 - share))
                beam.text(frames * frame_seconds, rank, label, ha="right", va="center", color=color)
        beam.set(xlabel="seconds", ylabel="rank in the beam", ylim=(5.6, 0.4), yticks=range(1, 6))
        beam.set_xlim(0, len(log_probs) * frame_seconds * 1.01)


def draw_search(path: Path, row: Row, reference: str, recogniser: Recogniser) -> None:
    """The utterance's first seconds, with the beam as it stood at five moments."""
    frame_seconds = recogniser.trained.frame_seconds
    try:
        wave = audio.convert(*audio.decode(row.clip, strict=False))
    except audio.BadAudio as error:
        return warn(f"{row.named(row.problem or str(error))}. Draw another with --row.")
    output = recogniser.model.infer(wave[None], torch.tensor([len(wave)]))
    log_probs = output.log_probs[0, : round(_DRAWN_SECONDS / frame_seconds)].cpu().numpy()
    spellings, beam = recogniser.tokenizer.spellings, recogniser.beam or USUAL_BEAM
    moments = [math.ceil(len(log_probs) * fifths / 5) for fifths in range(1, 6)]
    beams = {n: beam_search(log_probs[:n], spellings, beam, recogniser.scorer) for n in moments}
    draw_peaks(path, reference, log_probs, frame_seconds, spellings, beams)
