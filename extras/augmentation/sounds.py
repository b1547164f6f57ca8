"""The noises of `overlay` and the room responses of `rir`, loaded once onto the training device."""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import audio
from audio import SAMPLE_RATE
from console import UserError, expanded, say, warn
from extras.corpus import convert
from extras.corpus.columns import AUDIO_NAME
from manifest import NO_TRANSCRIPT, Row

LEAD_SAMPLES = 16  # of a response, before its direct path
_MOST_CLIPS = 1000
_MOST_NOISE_SAMPLES = 3600 * SAMPLE_RATE  # 230 MB
_MOST_RESPONSE_SAMPLES = SAMPLE_RATE


def _clips(source: str, part: Callable[[Tensor, int], Tensor]) -> Iterator[Tensor]:
    """`part(wave, number of clips)` for each clip of a file, a folder or a manifest."""
    path = expanded(source)
    is_audio = AUDIO_NAME.search(source)
    rows = [Row(source, 1, str(path))] if is_audio else list(convert.rows(path))
    if len(rows) > _MOST_CLIPS:
        say(f"augment  {source} has {len(rows):,} clips: using {_MOST_CLIPS:,}, evenly spaced")
        rows = [rows[place] for place in np.linspace(0, len(rows) - 1, _MOST_CLIPS).astype(int)]
    problems = []
    for row in rows:
        try:
            if row.problem and row.problem != NO_TRANSCRIPT:
                raise audio.BadAudio(row.problem)
            samples, rate = audio.decode(row.clip)
            # One channel, the loudest: a mix of microphones would smear a room's direct path.
            channel = np.abs(samples).max(0).argmax()
            if not samples[:, channel].any():
                raise audio.BadAudio("is silent")
            yield part(audio.convert(samples[:, [channel]], rate), len(rows))
        except audio.BadAudio as error:
            problems.append(row.named(str(error)))
    if len(problems) == len(rows):
        raise UserError(f"no clip of the source {source} can be used: {problems[0]}.")
    for problem in problems:
        warn(f"{problem}. It is left out of the source.")


@cache
def noises(source: str, device: torch.device) -> Tensor:
    """(S,): the clips end to end. Of a large source, the start of each."""
    joined = torch.cat(
        [*_clips(source, lambda wave, count: wave[: _MOST_NOISE_SAMPLES // count].clone())]
    )
    return joined.repeat(1 + 10 * SAMPLE_RATE // len(joined)).to(device)  # so that it seldom wraps


@cache
def responses(source: str, device: torch.device) -> Tensor:
    """(responses, S): up to a second of each, with every direct path at `LEAD_SAMPLES`."""

    def aligned(wave: Tensor, _: int) -> Tensor:
        return F.pad(wave, (LEAD_SAMPLES, 0))[wave.abs().argmax() :][
            :_MOST_RESPONSE_SAMPLES
        ].clone()

    return pad_sequence([*_clips(source, aligned)], batch_first=True).to(device)
