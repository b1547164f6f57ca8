"""What a toy run spends most of its time on, though few tests are about it, patched away.

A test that is about the readers asks for the fixture `readers`, and one about drawing for `curves`.
A script that `helpers.run` starts with AS_IT_IS="1" has both.
"""

import gc
import os


def collect_seldom():
    gc.set_threshold(50_000)  # importing and tracing make millions of objects, and little garbage


def never_sync(patch=setattr):
    """No test cuts the power, so none need wait for the disk."""
    import soundfile

    patch(os, "fsync", lambda descriptor: None)
    patch(soundfile.SoundFile, "flush", lambda file: None)


def never_draw(patch=setattr):
    """A run only leaves an empty file."""
    from harness import monitor

    patch(monitor, "draw_curves", lambda lines, picture: picture.touch())


def read_in_place(patch=setattr):
    """Only training has workers, and a batch is read by one thread."""
    import data
    from harness import workers

    def load(dataset, keys, worker_count, device, real=workers.load):
        return real(dataset, keys, worker_count * isinstance(dataset, data.TrainingSet), device)

    patch(workers, "load", load)
    patch(data, "READS_IN_FLIGHT", 1)


def seed_only_the_cpu(patch=setattr):
    """For a GPU that has not started, torch formats the whole stack each time a step seeds it."""
    import torch

    def manual_seed(seed):
        return torch.default_generator.manual_seed(int(seed))

    if not torch.accelerator.is_available():
        patch(torch, "manual_seed", manual_seed)


def notice_deaths_soon(patch=setattr):
    """torch looks for a dead worker every 5 s."""
    from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter as Workers

    patch(Workers._try_get_data, "__defaults__", (0.2,))


def for_a_script():
    if not os.environ.get("AS_IT_IS"):
        never_draw()
        read_in_place()
