"""A recording of any length through a model, in stretches about as long as those it learnt from.

A stretch ends in a clear pause. In noisy or gapless speech there may be none, and loudness cannot
tell a gap between words from a stop within one. The model then runs on a whole window, and the cut
goes where it writes nothing for longest. What is not speech is passed over (`voice.py`), as a model
would find words in it.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from decode import Trained
from extras.recordings.voice import (
    FRAME_SAMPLES,
    SECOND,
    detector_for,
    is_surely_speech,
    level_speech,
)
from extras.streaming.encoder import Unbroken
from model import HOP_SAMPLES, SAMPLE_RATE, Output

_PAUSE_HOPS, _GAP_HOPS = 50, 5
_PAUSE_SHARE = 0.08  # a pause is at most this far up from the level of the noise to the speech's
# Whisper pads each stretch to 30 s, which is a window and a half, so a short pause stays within
# one. Its decoder does no worse on those for having been tuned on short utterances.
_WHISPER_PAUSE_SECONDS, _WHISPER_WINDOW_SECONDS = 3, 20


class Stretch(NamedTuple):
    start: float  # seconds
    output: Output
    is_surely_speech: bool


def _still_spans(voiced: np.ndarray, frames: int) -> np.ndarray:
    """For each frame, whether there is no speech in so many from there on."""
    so_far, frames = np.append(0, voiced.cumsum()), min(frames, len(voiced))
    return so_far[frames:] == so_far[: len(so_far) - frames]


def _levels(wave: Tensor, hops: int) -> Tensor:
    """For each hop of 10 ms, the loudness of so many from there on."""
    # Differences weigh rumble down, and the hiss of an "s" up.
    return wave.unfold(0, HOP_SAMPLES, HOP_SAMPLES).diff().std(1).unfold(0, hops, 1).mean(1)


def quietest(wave: Tensor, start: int, end: int, hops: int = _PAUSE_HOPS) -> int:
    """The sample in the middle of the quietest so many hops, from `start` to `end`."""
    return start + (int(_levels(wave[start:end], hops).argmin()) + hops // 2) * HOP_SAMPLES


def _first_pause(wave: Tensor, earliest: int) -> int | None:
    """The sample in the middle of the first half second that has little more than the noise."""
    levels = _levels(wave, _GAP_HOPS)
    noise, speech = levels.quantile(0.05), levels.quantile(0.8)
    is_pause = _levels(wave[earliest:], _PAUSE_HOPS) < noise + _PAUSE_SHARE * (speech - noise)
    if not is_pause.any():
        return None
    start = earliest + int(is_pause.int().argmax()) * HOP_SAMPLES
    return quietest(wave, start, start + 2 * _PAUSE_HOPS * HOP_SAMPLES)


def _longest_gap(log_probs: Tensor, spellings: list[str], first: int, last: int) -> tuple[int, int]:
    """Within these frames, the longest run between two words, or failing that two tokens."""
    best = [spellings[token] for token in log_probs.argmax(-1).tolist()]
    token_frames = [frame for frame, spelling in enumerate(best) if spelling.strip()]
    gaps = []
    for before, after in pairwise([-1, *token_frames, len(best)]):
        start, end = max(before + 1, first), min(after, last)
        parts_words = after == len(best) or " " in "".join(best[before + 1 : after + 1])
        if start <= end:
            gaps.append((parts_words or before < 0, end - start, start, end))
    return max(gaps)[2:]


def window_seconds(trained: Trained) -> float:
    most = _WHISPER_WINDOW_SECONDS if trained.head == "published" else 24
    return min(max(1.3 * trained.usual_seconds, 4), most)


def stretches(trained: Trained, pieces: Iterator[Tensor], mode: str = "ctc") -> Iterator[Stretch]:
    """From the audio, piece by piece, to the model's output for each stretch, for this head."""
    model, hop = trained.model, trained.model.encoder.framing.hop_samples
    is_whisper = mode == "published" and model.is_whisper
    seconds = _WHISPER_WINDOW_SECONDS if is_whisper else window_seconds(trained)
    window = round(seconds * SAMPLE_RATE)
    unbroken = None
    if chunk_frames := getattr(model.encoder, "chunk_frames", 0):  # only its output is cut
        unbroken, window = Unbroken(model), max(window, 4 * chunk_frames * HOP_SAMPLES)
        pieces = unbroken.feed(pieces)
    most = window * 3 // 2  # up to this is taken whole, so one utterance fares as in decode.py
    # A model that does best on single utterances is cut at any pause, and never keeps what it made
    # of a longer window.
    takes_fragments = model.encoder.takes_fragments or bool(unbroken)
    earliest = window // 2 if takes_fragments else window // 18
    pause_frames = SECOND * (_WHISPER_PAUSE_SECONDS if is_whisper else 1)
    lead_frames = SECOND // (2 if is_whisper else 4)  # more costs a small model words
    detect, speech = detector_for(model), np.zeros(0)  # from the frame of `start` on
    buffered, start = torch.zeros(0), 0

    def infer(samples: int) -> Output:
        if unbroken:
            return unbroken.output(start, start + samples if samples < len(buffered) else None)
        wave = buffered[:samples]
        if is_whisper:
            wave = level_speech(wave, speech[: samples // FRAME_SAMPLES] > 0)
        return model.infer(wave[None], torch.tensor([len(wave)]))

    def cut_between_words() -> tuple[int, Output]:
        log_probs, _, encoded = infer(window + SAMPLE_RATE)  # its end is recognised badly
        spellings, last = trained.tokenizer.spellings, window // hop
        begin, end = _longest_gap(log_probs[0], spellings, last * 2 // 5, last)
        # A word's sound reaches past its tokens, so the cut is where the gap is quietest.
        room = max((end - begin + 2) * hop, 2 * _GAP_HOPS * HOP_SAMPLES)
        cut = quietest(buffered, (end + 1) * hop - room, (end + 1) * hop, _GAP_HOPS)
        if not takes_fragments:
            return cut, infer(cut)
        frames = min(max(cut // hop, begin), end)
        output = Output(log_probs[:, :frames], torch.tensor([frames]), encoded[:, :frames])
        return frames * hop, output

    while True:
        while len(buffered) <= most and (piece := next(pieces, None)) is not None:
            buffered, speech = torch.cat([buffered, piece]), np.append(speech, detect(piece))
        ends, ahead = len(buffered) <= most, speech[: most // FRAME_SAMPLES] > 0
        if ends and not ahead.any():
            return
        still, output = _still_spans(ahead, pause_frames), None
        if not ahead[:SECOND].any():  # go on to just before the next speech
            passed = (int(np.append(ahead, True).argmax()) - lead_frames) * FRAME_SAMPLES
        elif still.any():
            passed = int(still.argmax()) * FRAME_SAMPLES
            output = infer(passed + SAMPLE_RATE // 2)
        elif ends:
            output = infer(passed := len(buffered))
        elif is_whisper:  # each window costs as much as a whole one
            output = infer(passed := quietest(buffered, most * 2 // 3, most))
        elif not unbroken and (pause := _first_pause(buffered[:window], earliest)):
            output = infer(passed := pause)
        elif trained.head == "published":  # a decoder may have no frames to go by
            output = infer(passed := quietest(buffered, window // 2, most))
        else:
            passed, output = cut_between_words()
        frames = (start + passed) // FRAME_SAMPLES - start // FRAME_SAMPLES
        if output is not None:
            yield Stretch(start / SAMPLE_RATE, output, is_surely_speech(speech[:frames]))
        buffered, speech, start = buffered[passed:], speech[frames:], start + passed
