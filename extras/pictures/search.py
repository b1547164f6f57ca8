"""`decode.py --plot`: CTC's peaks for one utterance, and the beam below them."""

import math
from pathlib import Path

import numpy as np
import torch

import audio
from config import USUAL_BEAM
from console import warn
from decode import Hypothesis, Recogniser, Result, beam_search
from extras.pictures.drawing import drawing
from model import BLANK

_DRAWN_SECONDS = 10
_COLOURS = "blue orange green red purple brown pink teal olive navy gold magenta cyan maroon lime"
_SHOWN_CHARACTERS = 16  # of a hypothesis, from its end


def _draw(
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


def draw(path: Path, result: Result, recogniser: Recogniser) -> None:
    """The row's first seconds, with the beam as it stood at five moments."""
    row, frame_seconds = result.row, recogniser.trained.frame_seconds
    try:
        wave = audio.convert(*audio.decode(row.clip, strict=False))
    except audio.BadAudio as error:
        return warn(f"{row.named(row.problem or str(error))}. Draw another with --row.")
    heard = recogniser.model.hear(wave[None], torch.tensor([len(wave)]))
    log_probs = heard.log_probs[0, : round(_DRAWN_SECONDS / frame_seconds)].cpu().numpy()
    spellings, beam = recogniser.tokenizer.spellings, recogniser.beam or USUAL_BEAM
    moments = [math.ceil(len(log_probs) * fifths / 5) for fifths in range(1, 6)]
    beams = {n: beam_search(log_probs[:n], spellings, beam, recogniser.scorer) for n in moments}
    _draw(path, result.reference, log_probs, frame_seconds, spellings, beams)
