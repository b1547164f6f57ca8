"""Random numbers with no generator: each is a hash of what it is for, so any process agrees."""

import numpy as np


def mix(keys: np.ndarray, salt: int | np.ndarray) -> np.ndarray:
    """New 64-bit keys, unrelated to the old ones and to those of any other salt (SplitMix64)."""
    x = keys + (np.array(salt, np.uint64, ndmin=1) + 1) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def uniform(keys: np.ndarray) -> np.ndarray:
    """A number in [0, 1) for each key."""
    return (keys >> 11) * 2.0**-53


def row_keys(seed: int, epoch: int, rows: int | np.ndarray) -> np.ndarray:
    """A key for each of these rows, which is new in each epoch."""
    return mix(mix(mix(np.zeros(1, np.uint64), seed), epoch), rows)
