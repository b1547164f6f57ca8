"""Buckets of utterances that are alike in length: their boundaries, and the batches in each.

`data.BucketSampler` pads each batch to its bucket's boundary. More buckets leave less padding, but
each is another shape for a GPU to plan and compile. Lengths are in frames of 10 ms.
"""

import itertools
import math
from typing import Any

import numpy as np

from model import FRAME_RATE

_ENOUGH_PADDING = 0.03  # add no bucket once padding is this low


def round_up(x: Any, multiple: int) -> Any:
    return (x + multiple - 1) // multiple * multiple


def choose_boundaries(frames: np.ndarray, longest: int, most: int) -> np.ndarray:
    """The boundaries of at most `most` buckets that leave these lengths the least padding.

    Lengths of 90, 95 and 400 give the boundaries 96 and 400.
    """
    # Count the utterances in about a thousand bins of length. A multiple of 8 suits any
    # subsampling.
    bin_frames = 8 * math.ceil(longest / 8 / 1000)
    tops, counts = np.unique(round_up(np.append(frames, longest), bin_frames), return_counts=True)
    rows_below = np.append(0, counts.cumsum())
    # cost[i, j]: the frames, padding and all, of one bucket that holds bins i to j.
    cost = (rows_below[None, 1:] - rows_below[:-1, None]) * tops.astype(float)
    cost[cost <= 0] = np.inf  # where j is before i

    # Dynamic programming. best[j] is the least cost of bins 0 to j, and each round allows one
    # more bucket: the best of the bins up to some i, and then a new bucket from i + 1 to j.
    best = cost[0]
    previous_ends: list[np.ndarray] = []  # for each round and each j, that i
    good_enough = frames.sum() / (1 - _ENOUGH_PADDING)
    while len(previous_ends) + 1 < min(most, len(tops)) and best[-1] > good_enough:
        choices = best[:-1, None] + cost[1:]
        best = choices.min(0)
        previous_ends.append(choices.argmin(0))

    ends = [len(tops) - 1]  # walk back from the last bin, to find where each bucket ended
    for previous_end in reversed(previous_ends):
        ends.append(previous_end[ends[-1]])
    return tops[ends[::-1]]


def batch_sizes(boundaries: np.ndarray, batch_seconds: float, corpus_size: int) -> np.ndarray:
    """The utterances in a step, for each bucket: many short ones, or a few long ones."""
    sizes = np.clip(batch_seconds * FRAME_RATE // boundaries, 1, corpus_size)
    # A multiple of 8 divides evenly among the usual numbers of GPUs.
    sizes = np.where(sizes < 16, sizes, np.rint(sizes / 8) * 8).astype(int)
    if len(sizes) == 1:  # share a tiny corpus evenly, or its last batch is mostly padding
        steps = math.ceil(corpus_size / sizes[0])
        sizes[0] = math.ceil(corpus_size / steps)
    return sizes


def cut(
    counts: list[int], boundaries: np.ndarray, batch_sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The start, size and bucket of each batch, for buckets of `counts` laid end to end."""
    starts, sizes, buckets = [], [], []
    start = 0
    for bucket, end in enumerate(itertools.accumulate(counts)):
        batch_size = batch_sizes[bucket]
        # The utterances that are left over join the next bucket, if that takes less padding than
        # a last, short batch here would.
        left_over = (end - start) % batch_size
        has_next = bucket + 1 < len(boundaries)
        if has_next and left_over * boundaries[bucket + 1] < batch_size * boundaries[bucket]:
            end -= left_over
        firsts = np.arange(start, end, batch_size)
        starts.append(firsts)
        sizes.append(np.minimum(batch_size, end - firsts))
        buckets.append(np.full(len(firsts), bucket))
        start = end
    return np.concatenate(starts), np.concatenate(sizes), np.concatenate(buckets)
