"""A recording of any length through a model, in windows a little longer than it learnt from.

Each window ends a little after a pause and is kept up to it, and the next one overlaps it from
there. So no word is cut at a seam, and every stretch begins and ends much as an utterance does.
Silence is passed over: a model that normalises its input would hear words in it.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from checkpoint import Trained
from model import HOP_SAMPLES, SAMPLE_RATE, Heard

_OVERLAP_SAMPLES, _PAUSE_HOPS, _WORD_FRAMES = 3 * SAMPLE_RATE // 2, 50, 15
_BLOCK_SAMPLES, _SPAN_BLOCKS = 800, 21
STILL_SAMPLES = _BLOCK_SAMPLES * _SPAN_BLOCKS
_SPEECH_BINS = slice(10, 170)  # 200 to 3,400 Hz
_STILL_DEVIATION = 0.7  # of a band's power, against its mean: about 0.3 for hiss, and 0 for a hum


def still_spans(wave: Tensor) -> np.ndarray:
    """For each block of 50 ms, whether nothing happens in the second that it begins."""
    blocks = len(wave) // _BLOCK_SAMPLES
    if blocks < _SPAN_BLOCKS // 3:  # a word's middle can be level for this long
        return np.array([blocks == 0 or not wave.any()])  # and no word fits in under a block
    cut = wave[: blocks * _BLOCK_SAMPLES].view(blocks, -1) * torch.hann_window(_BLOCK_SAMPLES)
    power = torch.fft.rfft(cut).abs().square()
    floor = 1e-7 * power.mean(1, keepdim=True) + 1e-9  # above rounding, and what a hum leaks
    spans = (power[:, _SPEECH_BINS] + floor).unfold(0, min(blocks, _SPAN_BLOCKS), 1)
    # Each bin counts against its own mean, so no steady noise can drown the bins that vary.
    bands = (spans / spans.mean(2, keepdim=True)).unflatten(1, (8, -1)).mean(2)
    return (bands.std(2).amax(1) < _STILL_DEVIATION).numpy()


def pause_in(wave: Tensor, earliest: int) -> int:
    """The sample in the middle of the first pause that is nearly as quiet as any."""
    # Differences weigh rumble down, and the hiss of an "s" up.
    levels = wave.unfold(0, HOP_SAMPLES, HOP_SAMPLES).diff().std(1)
    quiet = levels[earliest // HOP_SAMPLES :].unfold(0, _PAUSE_HOPS, 1).mean(1)
    first = int((quiet <= 2 * quiet.min()).int().argmax())
    quietest = first + int(quiet[first : first + _PAUSE_HOPS].argmin())
    return earliest + (quietest + _PAUSE_HOPS // 2) * HOP_SAMPLES


def _between_words(log_probs: Tensor, spellings: list[str], wanted: int) -> int:
    """The frame nearest to `wanted` that parts two words, or failing that two tokens."""
    best = [spellings[token] for token in log_probs.argmax(-1).tolist()]
    said = [frame for frame, spelling in enumerate(best) if spelling.strip()]
    choices = []
    for before, after in pairwise([-1, *said, len(best)]):
        frame = min(max(wanted, before + 1), after)
        in_word = after < len(best) and " " not in "".join(best[before + 1 : after + 1])
        choices += [(abs(frame - wanted) + _WORD_FRAMES * in_word, frame)] * (frame > 0)
    return min(choices)[1]


def window_seconds(trained: Trained) -> float:
    most = 20 if trained.head == "published" else 24  # half as much again must fit Whisper's 30 s
    return min(max(1.3 * trained.usual_seconds, 4), most)


def stretches(trained: Trained, pieces: Iterator[Tensor]) -> Iterator[tuple[float, Heard]]:
    """From the audio, piece by piece, to each stretch's start in seconds and the model's output."""
    model, hop = trained.model, trained.model.encoder.framing.hop_samples
    window = round(window_seconds(trained) * SAMPLE_RATE)
    most = window * 3 // 2  # up to this is heard whole, so one utterance fares as in decode.py
    # A model that does best on single utterances is cut sooner, and hears each stretch again
    # without the broken-off words of the overlap.
    takes_fragments = model.encoder.takes_fragments
    held, start = torch.zeros(0), 0

    def hear(samples: int) -> Heard:
        return model.hear(held[None, :samples], torch.tensor([samples]))

    while True:
        while len(held) <= most and (piece := next(pieces, None)) is not None:
            held = torch.cat([held, piece])
        ends, still = len(held) <= most, still_spans(held[:most])
        if still.all() and ends:
            return
        if still[0]:  # go on to half a second before the next sound
            blocks = len(still) - 1 if still.all() else still.argmin() + _SPAN_BLOCKS // 2
            passed = int(blocks) * _BLOCK_SAMPLES
        elif still.any():
            passed = int(still.argmax()) * _BLOCK_SAMPLES
            yield start / SAMPLE_RATE, hear(passed + SAMPLE_RATE // 2)
        elif ends:
            yield start / SAMPLE_RATE, hear(passed := len(held))
        elif trained.head == "published":  # a decoder writes all that it hears, so no overlap
            yield start / SAMPLE_RATE, hear(passed := pause_in(held[:most], window // 2))
        else:
            pause = pause_in(held[:window], window // 2 if takes_fragments else window // 18)
            log_probs, _, encoded = hear(pause + _OVERLAP_SAMPLES)
            frames = _between_words(log_probs[0], trained.tokenizer.spellings, pause // hop)
            heard = Heard(log_probs[:, :frames], torch.tensor([frames]), encoded[:, :frames])
            passed = frames * hop
            yield start / SAMPLE_RATE, heard if takes_fragments else hear(passed)
        held, start = held[passed:], start + passed
