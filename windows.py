"""A recording of any length through a model, in windows about as long as its training utterances.

Each window is kept up to its longest pause, and the next one overlaps it from there. So no word is
cut at a seam, and every stretch begins and ends much as an utterance does. Silence is passed over:
a model that normalises its input would hear words in it.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from audio import SAMPLE_RATE
from checkpoint import Trained
from model import Heard

_BLOCK_SAMPLES, _SPAN_BLOCKS = 800, 21
_STILL_DB = 3  # speech varies by more than this within a second, and hiss or hum does not
import os

_CONTEXT_SECONDS = float(os.environ.get("CTX", 1))
_W = float(os.environ.get("W", 1))


def _still(wave: Tensor) -> np.ndarray:
    """For each block of 50 ms, whether nothing happens in the second that it begins."""
    blocks = len(wave) // _BLOCK_SAMPLES
    if blocks < _SPAN_BLOCKS // 3:  # a word's middle can be level for this long
        return np.array([not wave.any()])
    # Differences weigh rumble down, whose level wanders.
    power = wave[: blocks * _BLOCK_SAMPLES].view(blocks, -1).diff().square().mean(1)
    levels = 10 * (power + 1e-11).log10().unfold(0, min(blocks, _SPAN_BLOCKS), 1)
    return (levels.amax(1) - levels.amin(1) < _STILL_DB).numpy()


def _pause(log_probs: Tensor, spellings: list[str]) -> int:
    """The frame in the middle of the longest pause, between words if possible, and not too early."""
    best = [spellings[token] for token in log_probs.argmax(-1).tolist()]
    earliest, latest = len(best) // 3, len(best) * 9 // 10  # the last frames lack their context
    said = [frame for frame, spelling in enumerate(best) if spelling.strip()]
    pauses = [(False, 0, latest)]
    for before, after in zip([-1, *said], [*said, len(best)], strict=True):
        if after > earliest and before < latest:
            parts_words = after == len(best) or " " in "".join(best[before + 1 : after + 1])
            middle = min(max((before + after + 1) // 2, earliest), latest)
            pauses.append((parts_words, min(after, latest) - before, middle))
    return max(pauses)[2]


def stretches(trained: Trained, pieces: Iterator[Tensor]) -> Iterator[tuple[float, Heard]]:
    """From the audio, piece by piece, to each stretch's start in seconds and the model's output."""
    hop = trained.model.encoder.framing.hop_samples
    window = round(min(max(trained.usual_seconds, 3), 20) * SAMPLE_RATE * _W)
    held, start, done = torch.zeros(0), 0, 0  # `held` begins at `start`; `done` of it is context
    while True:
        while len(held) <= 2 * window and (piece := next(pieces, None)) is not None:
            held = torch.cat([held, piece])
        ends = len(held) <= 2 * window  # so one utterance is heard whole, as in decode.py
        still = _still(held[: 2 * window])
        if still.all() and ends:
            return
        if still[0]:  # go on to half a second before the next sound
            blocks = len(still) - 1 if still.all() else still.argmin() + _SPAN_BLOCKS // 2
            passed, done = int(blocks) * _BLOCK_SAMPLES, 0
        else:
            silence = int(still.argmax()) * _BLOCK_SAMPLES
            stops = silence > 0 and (ends or silence < window)
            length = silence + SAMPLE_RATE // 2 if stops else len(held) if ends else window + done
            log_probs, _, encoded = trained.model.hear(held[None, :length], torch.tensor([length]))
            first, last = done // hop, log_probs.shape[1]
            if not (stops or ends):
                last = first + _pause(log_probs[0, first:], trained.tokenizer.spellings)
            if first < last:
                kept = (
                    log_probs[:, first:last],
                    torch.tensor([last - first]),
                    encoded[:, first:last],
                )
                yield (start + done) / SAMPLE_RATE, Heard(*kept)
            if ends and not stops:
                return
            done = 0 if stops else min(round(_CONTEXT_SECONDS * SAMPLE_RATE / hop), last) * hop
            passed = silence if stops else last * hop - done
        held, start = held[passed:], start + passed
