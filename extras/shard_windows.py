"""--shard-window: to spare a slow disk, an epoch takes its tars a few at a time, and reads ahead.

The system then has those tars in its cache, and the workers' reads seldom make the disk seek.
"""

import queue
import threading
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from console import UserError
from data import BucketSampler, Epoch, GlobalBatch


def _read_through(paths: "queue.Queue[str]") -> None:
    block = bytearray(1 << 23)
    while path := paths.get():
        with suppress(OSError), open(path, "rb", buffering=0) as file:  # the loader names bad tars
            while file.readinto(block):
                pass


class WindowedSampler(BucketSampler):
    """The same buckets, with each epoch's utterances and steps sorted by their window of tars."""

    def __init__(self, sampler: BucketSampler, window_tars: int) -> None:
        vars(self).update(vars(sampler), latest=None)
        in_tars = np.flatnonzero(self.index.records["byte_size"] > 0)
        if not len(in_tars):
            raise UserError("--shard-window is for a corpus in tars. Make them: prepare.py shard")
        self._hashes, firsts = np.unique(self.index.records["file"][in_tars], return_index=True)
        self._numbers = firsts.argsort().argsort()  # in the order in which they are first named
        self.tars = [self.index[row].path for row in in_tars[np.sort(firsts)]]
        self._window_tars = window_tars

    def _tar_order(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self.seed, epoch, 1]).permutation(len(self.tars))

    def windows(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        places = self._hashes.searchsorted(self.index.records["file"][rows % len(self.index)])
        tars = self._numbers.take(places, mode="clip")
        return np.argsort(self._tar_order(epoch))[tars] // self._window_tars

    def _shuffle(self, epoch: int) -> Epoch:
        order, starts, sizes, buckets = super()._shuffle(epoch)
        bucket_of_place = np.sort(self._assign_buckets(self.epoch_ids(epoch), epoch))
        order = order[np.lexsort((self.windows(order, epoch), bucket_of_place))]
        turns = np.argsort(self.windows(order[starts + sizes - 1], epoch), kind="stable")
        return Epoch(order, starts[turns], sizes[turns], buckets[turns])

    def tars_from(self, global_batch: GlobalBatch) -> list[str]:
        """The tars of this step's window, by its last utterance, and of the next."""
        order = np.append(
            self._tar_order(global_batch.epoch), self._tar_order(global_batch.epoch + 1)
        )
        first = self.windows(global_batch.ids[-1:], global_batch.epoch)[0] * self._window_tars
        return [self.tars[tar] for tar in order[first : first + 2 * self._window_tars]]

    def batches(self, first_epoch: int = 0, first_number: int = 0) -> Iterator[GlobalBatch]:
        paths: queue.Queue[str] = queue.Queue()
        threading.Thread(target=_read_through, args=(paths,), daemon=True).start()
        asked: list[str] = []
        try:
            for global_batch in super().batches(first_epoch, first_number):
                wanted = self.tars_from(global_batch)
                for path in (path for path in wanted if path not in asked):
                    paths.put(path)
                asked = wanted
                yield global_batch
        finally:
            paths.put("")
