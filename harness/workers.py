"""A `DataLoader` whose workers outlive a stop signal, and whose failures end a run cleanly."""

import math
import multiprocessing
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from config import Settings
from data import Batch, TrainingSet
from harness import ranks, signals
from harness.progress import Progress
from processes import Halt, cores, death_of

_SECONDS_A_WORKER = 35  # of Opus, that a core decodes in the 50 ms of a GPU's step


def default_count(device: torch.device, step_seconds: float = 0) -> int:
    """Reading processes for a rank that takes so much audio in each step.

    On a CPU they would take cores from the model.
    """
    needed = max(8, math.ceil(step_seconds / _SECONDS_A_WORKER))
    return cores() // 8 if device.type == "cpu" else max(1, min(cores() - 1, needed))


def _share(item: Any) -> Any:
    """Move a worker's batch to shared memory now. A failure on the way out would hang the loop."""
    if not get_worker_info():
        return item
    batches = [each for each in (item if isinstance(item, list) else [item]) if type(each) is Batch]
    try:
        for batch in batches:
            for value in vars(batch).values():
                if isinstance(value, Tensor):
                    value.share_memory_()
    except RuntimeError as error:
        return Halt(
            f"a worker could not share its batch ({error}). Enlarge /dev/shm (in Docker, "
            "--shm-size 8g), or lower --workers, to 0 if need be."
        )
    return item


def _report_deaths(items: Iterator[Any], workers: list[BaseProcess]) -> Iterator[Any]:
    try:
        for item in items:
            if isinstance(item, Halt):
                raise item
            yield item
    except (RuntimeError, OSError, EOFError):
        for worker in workers:
            worker.join(0.2)  # its end of the connection closes a moment before it has ended
        if all(worker.is_alive() for worker in workers):
            raise
        remedy = "Lower --workers, or look for a file that crashes its decoder: prepare.py check."
        raise death_of("reading audio", remedy) from None


@contextmanager
def load(
    dataset: Dataset, keys: Iterable[Any], worker_count: int, device: torch.device
) -> Iterator[Iterator[Any]]:
    """Gives `dataset[key]` for each key, read ahead by workers that end with the `with`."""
    loader = DataLoader(
        dataset,
        sampler=keys,
        batch_size=None,  # each item is a whole batch already
        num_workers=0 if multiprocessing.current_process().daemon else worker_count,  # as in a Pool
        pin_memory=device.type == "cuda",
        collate_fn=_share,
        worker_init_fn=signals.ignore_signals,
    )
    with signals.starting_workers():
        items: Any = iter(loader)
    # These two names are private, as torch has no public way to see its workers or to end them.
    workers = items._workers if loader.num_workers else []
    try:
        yield _report_deaths(items, workers)
    finally:
        if workers:
            items._shutdown_workers()
        for worker in workers:  # one that is stuck in a read ignores the loader's SIGTERM
            worker.kill()
            worker.join()


@contextmanager
def training_loader(
    dataset: TrainingSet, progress: Progress, settings: Settings, device: torch.device
) -> Iterator[Iterator[list[Batch]]]:
    """Gives each step's micro-batches, from the run's position on."""

    def steps(batches: Iterator[Batch]) -> Iterator[list[Batch]]:
        while True:  # no rank begins a step that another cannot
            yield dataset.micro_batches(ranks.on_every_rank(lambda: next(batches)))

    global_batches = dataset.sampler.batches(progress.epoch, progress.number)
    with load(dataset, global_batches, settings.workers or 0, device) as batches:
        yield steps(batches)
