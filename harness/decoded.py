"""A small corpus, decoded once: without workers, reading takes up to a tenth of each step."""

from collections.abc import Callable

from torch.utils.data import get_worker_info

import cache
from data import Utterance
from manifest import Row
from text import Tokenizer

_MOST_BYTES = 1 << 28  # a little over an hour of audio


class KeepDecoded:
    """Stands for `load`, and keeps the first utterances that it gives, until their file changes."""

    def __init__(self, load: Callable[[Row, Tokenizer], Utterance]) -> None:
        self._load, self._room = load, _MOST_BYTES
        self._kept: dict[tuple, Utterance] = {}

    def __call__(self, row: Row, tokenizer: Tokenizer) -> Utterance:
        key = row, cache.stamp([row.path])
        if key in self._kept:
            return self._kept[key]
        utterance = self._load(row, tokenizer)
        size = utterance.wave.nbytes
        if size <= self._room and not utterance.problem and not get_worker_info():
            self._kept[key] = utterance._replace(wave=utterance.wave.clone())  # without its buffer
            self._room -= size
        return utterance
