"""`decode.py --plot`: CTC's peaks for one utterance, and the beam below them."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

import audio
from checkpoint import Trained
from console import warn
from corpus.manifest import Row
from runtime.plots import drawing
from text import BLANK

_Beam = Sequence[tuple[str, float]]  # texts and their scores, best first
_DRAWN_SECONDS = 10
_COLOURS = "blue orange green red purple brown pink teal olive navy gold magenta cyan maroon lime"
_SHOWN_CHARACTERS = 16  # of a hypothesis, from its end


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


def _draw(
    path: Path, reference: str, log_probs: np.ndarray, frame_seconds: float, spellings: list[str],
    beams: dict[int, _Beam],
) -> None:  # fmt: skip
    """CTC's probabilities (T, V) over time, and below them the beam after each of some frames."""
    probabilities, times = np.exp(log_probs), frame_seconds * np.arange(len(log_probs))
    best = probabilities.argmax(1)
    texts = [text for hypotheses in beams.values() for text, _ in hypotheses]
    families, codes = _fonts("".join([reference, *texts, *(spellings[token] for token in best)]))
    with drawing(path, "a search", (12, 5), families) as figure:
        peaks, beam = figure.subplots(2, sharex=True)
        peaks.set_title(f"reference: {reference[:120].translate(codes)}", loc="left")
        peaks.fill_between(times, probabilities[:, BLANK], color="0.88", label="blank")
        peaks.set_prop_cycle(color=[f"xkcd:{name}" for name in _COLOURS.split()])
        for token in np.flatnonzero(probabilities.max(0) > 0.05):
            if token != BLANK:
                peaks.plot(times, probabilities[:, token], linewidth=1)
        for frame in np.flatnonzero((best != BLANK) & (best != np.append(BLANK, best[:-1]))):
            label = spellings[best[frame]].replace(" ", "␣").translate(codes)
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


def draw(path: Path, row: Row, trained: Trained, search: Callable[[np.ndarray], _Beam]) -> None:
    """The row's first seconds, with the beam as it stood at five moments."""
    try:
        wave = audio.convert(*audio.decode(row.clip, strict=False))
    except audio.BadAudio as error:
        return warn(f"{row.named(row.problem or str(error))}. Draw another with --row.")
    log_probs = trained.model.hear(wave[None], torch.tensor([len(wave)])).log_probs[0].cpu().numpy()
    log_probs = log_probs[: round(_DRAWN_SECONDS / trained.frame_seconds)]
    moments = [math.ceil(len(log_probs) * fifths / 5) for fifths in range(1, 6)]
    beams = {frames: search(log_probs[:frames]) for frames in moments}
    reference = trained.tokenizer.normalize(row.text)
    _draw(path, reference, log_probs, trained.frame_seconds, trained.tokenizer.spellings, beams)
