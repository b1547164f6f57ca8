"""Compiling the encoder's blocks, where the run is long enough to win the time back.

The compiler works once for each bucket's shape, which can take longer than a short run. So
`--compile auto` first times some updates, and works out how much training is left.
"""

import functools
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TypeVar

import torch

from console import say
from runtime import ranks
from training.run import Run, State

_T = TypeVar("_T")
_TIMED_UPDATES = 60
# Of training left, for each shape. An estimate: 20 s to compile it, and a fifth of the time saved.
_PAYING_SECONDS = 100


def _with_fallback(forward: Callable[..., _T], failed: threading.Event) -> Callable[..., _T]:
    """`forward`, compiled until the compiler first fails, on this block or on another."""
    compiled = functools.cache(lambda: torch.compile(forward, dynamic=False))

    def guarded(*inputs: object, **named: object) -> _T:
        if not failed.is_set():
            try:
                return compiled()(*inputs, **named)
            except Exception as error:  # no C compiler, no Triton, too old a card, a bug in it...
                failed.set()
                reason = str(error).strip().partition("\n")[0][:120]
                say(f"the compiler cannot run here ({reason}), so training goes on without it.")
        return forward(*inputs, **named)

    return guarded


def _compile(run: Run, state: State) -> None:
    """The blocks share their code, so the compiler's work does not grow with the depth."""
    shapes = len(run.plan.edges)
    say(f"compiling the blocks: the first update of each of {shapes} shapes will be slow.")
    torch._dynamo.config.recompile_limit = 2 * shapes + 8  # past this, shapes run uncompiled
    torch._dynamo.config.optimize_ddp = False  # gradients already overlap from block to block
    # Compile each backward pass with its forward pass, where a failure can still be undone.
    torch._functorch.config.force_non_lazy_backward_lowering = True
    failed = threading.Event()
    for block in state.model.encoder.blocks:
        block.forward = _with_fallback(block.forward, failed)


def when_it_pays(batches: Iterator[_T], run: Run, state: State) -> Iterator[_T]:
    """The same batches. Between two of them, the model may be compiled."""
    wanted = run.settings.compile == "on"
    # A pretrained encoder's time is in large products, which the compiler leaves as they are.
    if (
        run.settings.compile == "auto"
        and state.device.type == "cuda"
        and not run.settings.pretrained
    ):
        seconds = []
        for batch in islice(batches, _TIMED_UPDATES):
            began = time.perf_counter()
            yield batch
            seconds.append(time.perf_counter() - began)
        # The median ignores each shape's slow first step, and a validation.
        left = statistics.median(seconds) * (run.updates - state.progress.step)
        [wanted] = ranks.anyone(left > _PAYING_SECONDS * len(run.plan.edges))
    if wanted:
        _compile(run, state)
    yield from batches
