"""The operations of one real step, and its waits for the device, as accumulation grows.

    python bench/operations.py [flags of train.py]

It runs the demo's corpus through `train.py` with the `small` preset in bfloat16, and counts what
reaches torch's dispatcher in the fifth step: augmentation, features, the model, the loss and
the optimizers. Views are left out, as they start no kernel. On a GPU, torch reports each wait. A
CPU has none, so there the count is of the calls that would wait, by a reading of torch's source.
"""

import itertools
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch
from common import machine, table
from torch.utils._python_dispatch import TorchDispatchMode

import train
from extras import synth

ON_GPU = torch.cuda.is_available()
# CTC's loss copies three arrays of lengths to the device, and so does its backward pass.
WAITS = {"_ctc_loss": 3, "_ctc_loss_backward": 3, "nonzero": 1}


class Counted(Exception):
    pass


class Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if not function.is_view and not name.startswith(("empty", "_unsafe_view", "_record")):
            self.counts[name] += 1
        return function(*args, **kwargs or {})


def counted(flags: list[str]) -> list[int]:
    step, found, steps = train.train_step, [], itertools.count()

    def counting_step(*arguments):
        micro_batches = arguments[1]
        if next(steps) < 4:
            return step(*arguments)
        with warnings.catch_warnings(record=True) as caught, Counting() as mode:
            warnings.simplefilter("always")
            if ON_GPU:
                torch.cuda.set_sync_debug_mode("warn")
            step(*arguments)
            if ON_GPU:
                torch.cuda.set_sync_debug_mode("default")
        waits = 1  # to see whether the gradient is finite
        waits += sum(each * mode.counts[name] for name, each in WAITS.items())
        if ON_GPU:
            waits = sum("called a synchronizing" in str(each.message) for each in caught)
        found.extend([len(micro_batches), mode.counts.total(), mode.counts["_to_copy"], waits])
        raise Counted

    with (
        tempfile.TemporaryDirectory() as out,
        patch.object(train, "train_step", counting_step),
        suppress(Counted),
    ):
        train.main([*flags, "--augment-ramp", "0.001", "--out", out])  # so every effect has begun
    return found


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        corpus, valid = map(str, synth.make_corpus(Path(folder), 40, 2))
        half = "auto" if ON_GPU else "bf16"
        flags = ["--train", corpus, "--valid", valid, "--preset", "small", "--precision", half]
        flags += ["--batch-seconds", "16", "--compile", "off", "--workers", "0", *sys.argv[1:]]
        lines = [counted([*flags, "--micro-seconds", seconds]) for seconds in ("100", "5")]
    print(machine())
    table(["Micro-batches", "Operations", "Of them, casts and copies", "Waits"], lines)


if __name__ == "__main__":
    main()
