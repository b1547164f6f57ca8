"""--train-weights: how many times an epoch passes over each of several corpora."""

from collections.abc import Sequence

import numpy as np

from manifest import Selection

_GOLDEN_RATIO = (1 + 5**0.5) / 2


class WeightedIds:
    """From an epoch's number to its ids, for a `data.BucketSampler`.

    Each utterance has a count that rises by its weight in an epoch, and gets a pass for each whole
    number that the count reaches. The counts start apart, so at a weight of 0.5 they take turns. A
    further pass adds the index's size to an id.
    """

    def __init__(self, train: Selection, weights: Sequence[float]) -> None:
        self._ids, self._index_size = train.ids, len(train.index)
        self._weights = np.array(weights, np.float32)[train.manifests]  # one for each of the ids

    def __call__(self, epoch: int) -> np.ndarray:
        counts = np.arange(len(self._ids)) * _GOLDEN_RATIO  # which spreads the fractions evenly
        counts += np.float64(epoch) * self._weights
        passes = (counts % 1 + self._weights).astype(np.int16)
        by_pass = (self._ids[passes > n] + n * self._index_size for n in range(passes.max()))
        return np.concatenate([*by_pass])
