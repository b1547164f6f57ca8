"""The operations that the host starts in real steps, and its waits for the device.

    python bench/operations.py [--code FOLDER] [flags of train.py]

It trains a narrow `little` preset in bfloat16 on the demo's corpus, with every effect and splicing
at their last strength, and counts all that reaches torch's dispatcher from one step to the next,
but for reading, which workers do. Views start no kernel, and are counted apart. On a GPU, torch
reports each wait. A CPU has none, so there the count is of the calls that would wait, by torch's
source.

`--code` is a checkout of another commit, to count that.
"""

import argparse
import multiprocessing
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import patch

import torch
from common import ROOT, machine, table
from torch.utils._python_dispatch import TorchDispatchMode

ON_GPU = torch.cuda.is_available()
# CTC's loss copies three arrays of lengths to the device, and so does its backward pass.
WAITS = {"_ctc_loss": 3, "_ctc_loss_backward": 3, "nonzero": 1}
FIRST, STEPS = 3, 2


class Counted(Exception):
    pass


class Counting(TorchDispatchMode):
    """It starts and ends at the call that averages the weights, which every step makes once."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.steps = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if self.steps >= FIRST and not name.startswith(("empty", "_record")):
            self.counts["views" if function.is_view or name == "_unsafe_view" else name] += 1
        self.steps += name == "_foreach_lerp_"
        if self.steps == FIRST + STEPS:
            raise Counted
        return function(*args, **kwargs or {})


def counted(code: Path, flags: list[str]) -> list[int]:
    sys.path.insert(0, str(code))
    multiprocessing.set_start_method("fork", force=True)  # so that its worker has the same code
    import config
    import train

    clip = torch.nn.utils.clip_grad_norm_

    def clip_as_on_a_gpu(*arguments, **options):
        return clip(*arguments, **options | {"foreach": True})

    with (
        tempfile.TemporaryDirectory() as out,
        patch.object(config, "plateau_steps", lambda _: 0),
        patch.object(torch.nn.utils, "clip_grad_norm_", clip_as_on_a_gpu),
        warnings.catch_warnings(record=True) as caught,
        Counting() as mode,
    ):
        warnings.simplefilter("always")
        if ON_GPU:
            torch.cuda.set_sync_debug_mode("warn")
        try:
            train.main([*flags, "--out", out])
        except Counted:
            views = mode.counts.pop("views")
    waits = STEPS + sum(each * mode.counts[name] for name, each in WAITS.items())
    if ON_GPU:
        waits = sum("called a synchronizing" in str(each.message) for each in caught)
        waits = waits * STEPS // mode.steps
    return [round(x / STEPS) for x in (mode.counts.total(), mode.counts["_to_copy"], views, waits)]


def main() -> None:
    from extras import synth

    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--code", type=Path, nargs="+", default=[])
    args, more = parser.parse_known_args()
    lines, spawn = [], multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        corpus, valid = map(str, synth.make_corpus(Path(folder), 200, 2))
        flags = ["--train", corpus, "--valid", valid, "--preset", "little", "--width", "16"]
        flags += ["--precision", "auto" if ON_GPU else "bf16", "--workers", "1"]
        flags += ["--compile", "off", "--augment-ramp", "0.001", *more]
        for code in ROOT, *args.code:
            for seconds in "30", "90":
                with ProcessPoolExecutor(1, spawn) as process:
                    found = process.submit(counted, code, [*flags, "--batch-seconds", seconds])
                    lines.append(["now" if code == ROOT else code.name, seconds, *found.result()])
    print(machine())
    header = "Code|Seconds in a step|Operations|Of them, casts and copies|Views|Waits"
    table(header.split("|"), lines)


if __name__ == "__main__":
    main()
