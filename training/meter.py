"""Each step's figures and times, kept on the device until several can be fetched at once.

Reading a loss after every step would make the loop wait for the GPU each time.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from data import Batch, Update
from runtime import ranks

_T = TypeVar("_T")
_Mark = float | torch.cuda.Event


class Step(NamedTuple):
    """One update, over all ranks."""

    number: int
    epoch: int
    lr: float
    loss: float
    grad_norm: float
    rows: int  # that were read, or tried
    rows_by_rank: list[int]  # that were learnt from
    problems: dict[int, str]


class Timing(NamedTuple):
    """Of several steps together."""

    seconds: float
    audio_seconds: float
    waits: np.ndarray  # each rank's seconds of waiting for data
    works: np.ndarray  # each rank's seconds of work in which it waits for no other
    codec_seconds: float = 0.0


class _Pending(NamedTuple):
    number: int
    update: Update
    lr: float
    figures: Tensor  # this rank's part of the loss, and the gradient's norm
    rows: int
    problems: dict[int, str]
    marks: tuple[_Mark, _Mark]  # around the work that waits for no other rank


def _seconds_between(start: _Mark, end: _Mark) -> float:
    if isinstance(start, float) and isinstance(end, float):
        return end - start
    assert not isinstance(start, float) and not isinstance(end, float)
    return start.elapsed_time(end) / 1000


class Meter:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pending: list[_Pending] = []
        self._waited, self._in_codec = 0.0, 0.0
        self._began = self._worked = self._mark()
        self._clock = time.perf_counter()

    def __len__(self) -> int:
        return len(self._pending)

    def _mark(self) -> _Mark:
        """The moment at which the device gets this far, taken without waiting for it."""
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave this time out of the throughput."""
        began = time.perf_counter()
        yield
        self._clock += time.perf_counter() - began

    def timing(self, batches: Iterator[_T]) -> Iterator[_T]:
        """The same batches, with the wait for each one timed."""

        def fetched() -> _T:
            asked = time.perf_counter()
            batch = next(batches)
            self._waited += time.perf_counter() - asked
            return batch

        while True:
            batch = ranks.each(fetched)  # no rank begins a step that another has no batch for
            self._began = self._mark()
            yield batch

    def worked_alone(self) -> None:
        """From here to the end of the step, this rank's time is also that of the slowest."""
        self._worked = self._mark()

    def add(
        self, number: int, update: Update, batches: list[Batch], lr: float, figures: Tensor
    ) -> None:
        problems = {row: problem for batch in batches for row, problem in batch.problems.items()}
        rows, marks = sum(len(batch.rows) for batch in batches), (self._began, self._worked)
        self._pending.append(_Pending(number, update, lr, figures, rows, problems, marks))
        self._in_codec += sum(batch.codec_seconds for batch in batches)

    def fetch(self) -> tuple[list[Step], Timing]:
        """The steps since the last call. All ranks must call it together."""
        pending, self._pending = self._pending, []
        figures = torch.stack([each.figures for each in pending]).tolist()  # the one wait
        worked = sum(_seconds_between(*each.marks) for each in pending)
        mine = [(*pair, e.rows, e.problems) for pair, e in zip(figures, pending, strict=True)]
        by_rank, waits, works = zip(*ranks.gather((mine, self._waited, worked)), strict=True)
        seconds = time.perf_counter() - self._clock
        audio_seconds = sum(each.update.seconds for each in pending)
        timing = Timing(seconds, audio_seconds, np.array(waits), np.array(works), self._in_codec)
        self._waited, self._in_codec, self._clock = 0.0, 0.0, time.perf_counter()

        steps = []
        for each, *shares in zip(pending, *by_rank, strict=True):
            losses, grad_norms, rows, problems = zip(*shares, strict=True)
            steps.append(
                Step(
                    each.number,
                    each.update.epoch,
                    each.lr,
                    loss=sum(losses),
                    grad_norm=grad_norms[0],
                    rows=sum(rows),
                    rows_by_rank=[n - len(bad) for n, bad in zip(rows, problems, strict=True)],
                    problems={row: problem for bad in problems for row, problem in bad.items()},
                )
            )
        return steps, timing
