"""A recording of any length, a few seconds at a time."""

import math
from collections.abc import Iterator
from typing import BinaryIO

import soundfile
import torch
from torch import Tensor

import audio


def stream(path: str | BinaryIO, channel: int | None = None) -> Iterator[Tensor]:
    """What `audio.read` would give, in pieces of ten seconds."""
    with audio.open_audio(audio.Clip(path) if isinstance(path, str) else path) as file:
        take, give = audio.ratio(file.samplerate)
        blocks = math.ceil(audio.filter_margin(min(1, give / take)) / take)  # the filter's reach
        buffered = torch.zeros(blocks * take)
        count = take * math.ceil(10 * file.samplerate / take)
        if channel is not None and not 0 <= channel < file.channels:
            raise audio.BadAudio(f"has no channel {channel}. Its last is {file.channels - 1}")
        if isinstance(file, soundfile.SoundFile):
            file.seekable = bool  # it would seek after each read, which puts a click in an MP3
        while len(samples := audio.next_samples(file, count, channel)) == count:
            buffered = torch.cat([buffered, audio.mono(samples)])
            yield audio.resample(buffered, take, give)[blocks * give : -blocks * give]
            buffered = buffered[-2 * blocks * take :]
        yield audio.resample(torch.cat([buffered, audio.mono(samples)]), take, give)[
            blocks * give :
        ]
