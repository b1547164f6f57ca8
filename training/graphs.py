"""The encoder's forward and backward passes as CUDA graphs, a pair for each bucket's shape.

A fast GPU finishes most of a step's kernels sooner than Python can start them. A graph is a
recording of the kernels, which one call replays. It always reads and writes the same memory, so
inputs are copied in and results out. Only one shape runs at a time, so all share that memory.

Shapes: B rows, T frames, D width.
"""

import gc
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch._utils import _unflatten_dense_tensors

from console import say
from model import Encoder
from runtime.ranks import Halt


class _Shape(NamedTuple):
    """One shape's two recordings, and the memory that they read and write."""

    inputs: Sequence[Tensor]
    states: Tensor  # (2, B, T, D), and for the backward pass, their gradient
    forward: Callable[[], None]
    backward: Callable[[], None]


class _Replayed(torch.autograd.Function):
    """To autograd, and so to DDP, the whole encoder is one operation on its weights."""

    @staticmethod
    def forward(ctx: Any, graphs: "_Graphs", shape: _Shape, *weights: Tensor) -> Tensor:
        ctx.graphs, ctx.shape = graphs, shape
        graphs.owner = ctx
        shape.forward()
        return shape.states.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        graphs, shape = ctx.graphs, ctx.shape
        assert graphs.owner is ctx, "a graph's backward pass runs only once. Use --compile off."
        graphs.owner = None
        shape.states.copy_(gradient)
        shape.backward()
        return None, None, *_unflatten_dense_tensors(graphs.gradient.clone(), graphs.weights)


class _Graphs:
    """It takes the place of `encoder.forward`."""

    def __init__(self, encoder: Encoder, dtype: torch.dtype | None) -> None:
        self.encoder, self.dtype = encoder, dtype
        self.weights = list(encoder.parameters())
        self.gradient = self.weights[0].new_empty(sum(weight.numel() for weight in self.weights))
        self.shapes: dict[torch.Size, _Shape] = {}
        self.owner: object = None  # the forward pass whose activations are in the shared memory

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        features, frame_lengths, *_ = inputs
        shape = self.shapes.get(features.shape)
        if not shape or self.owner or features.requires_grad or not self._is_training():
            return type(self.encoder).forward(self.encoder, *inputs)
        for recorded, given in zip(shape.inputs, inputs, strict=True):
            recorded.copy_(given, non_blocking=True)
        states = _Replayed.apply(self, shape, *self.weights)
        return states, self.encoder.stem.shortened(frame_lengths)

    def _is_training(self) -> bool:
        return self.encoder.training and torch.is_grad_enabled()

    def passes(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Callable[[Tensor], None]]:
        """Run forward. Gives the states, and a function that runs backward from their gradient."""
        # New leaves on the same memory. DDP has tied the real ones to another stream.
        leaves: dict[str, Tensor] = {
            name: nn.Parameter(each) for name, each in self.encoder.named_parameters()
        }
        device_type = self.gradient.device.type
        # Autocast must not keep a weight's cast, or no replay would see the weight change.
        with torch.autocast(device_type, self.dtype, self.dtype is not None, cache_enabled=False):
            states, _ = torch.func.functional_call(self.encoder, leaves, tuple(inputs))

        def backward(gradient: Tensor) -> None:
            found = torch.autograd.grad(states, list(leaves.values()), gradient)
            torch.cat([each.flatten() for each in found], out=self.gradient)

        return states.detach(), backward

    def add(self, inputs: Sequence[Tensor], states: Tensor, pool: Any) -> None:
        waiting = []

        def forward() -> None:
            result, backward = self.passes(inputs)
            states.copy_(result)
            waiting.append(backward)

        replays = _recorded(pool, forward, lambda: waiting.pop()(states))
        self.shapes[inputs[0].shape] = _Shape(inputs, states, *replays)


def _recorded(pool: Any, *works: Callable[[], None]) -> list[Callable[[], None]]:
    """For each function, one that replays its kernels. Recording runs none of them."""
    graphs = [torch.cuda.CUDAGraph() for _ in works]
    for graph, work in zip(graphs, works, strict=True):
        # Meanwhile, the threads of the loader and of NCCL may go on using the GPU.
        with torch.cuda.graph(graph, pool, torch.cuda.current_stream(), "thread_local"):
            work()
    return [graph.replay for graph in graphs]


@contextmanager
def _aside() -> Iterator[Any]:
    """A stream that can be recorded, which the default one cannot. Gives a pool of memory."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield torch.cuda.graph_pool_handle()
    torch.cuda.synchronize()


def _overlaid(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Tensors like these, which all lie in the same memory."""
    shared = tensors[0].new_zeros(max(each.numel() for each in tensors), device=device)
    return [shared[: each.numel()].view(each.shape) for each in tensors]


def _chance() -> tuple[object, ...]:
    """The state of each generator on the CPU."""
    _, keys, place, *_ = np.random.get_state()
    return random.getstate(), tuple(keys), place, torch.get_rng_state().tolist()


def _rehearsed(graphs: _Graphs, example: Sequence[Tensor]) -> list[Tensor]:
    """Run it once, to plan and compile, which no graph can. Gives its inputs and states, empty."""
    inputs = [each.to(graphs.gradient.device) for each in example]
    states, backward = graphs.passes(inputs)
    backward(torch.zeros_like(states))
    return [each.to("meta") for each in (*inputs, states)]


def _draws_on_the_cpu(graphs: _Graphs, example: Sequence[Tensor]) -> bool:
    before = _chance()
    _rehearsed(graphs, example)
    return _chance() != before


def record(
    encoder: Encoder, examples: Iterable[Sequence[Tensor]], dtype: torch.dtype | None
) -> None:
    """From now on, training replays the encoder for inputs of these shapes."""
    forget(encoder)
    gc.collect()  # an old graph that was freed during a recording would spoil it
    graphs, shapes = _Graphs(encoder, dtype), []
    with _aside() as pool:
        for example in examples:
            shapes.append(_rehearsed(graphs, example))
        if _draws_on_the_cpu(graphs, example):  # a graph would repeat one draw for ever
            say("the encoder draws random numbers on the CPU, so it runs without CUDA graphs.")
            return
        # The largest comes first, so that the others fit into the memory that it leaves.
        shapes.sort(key=lambda tensors: tensors[-1].numel(), reverse=True)
        columns = [_overlaid(each, graphs.gradient.device) for each in zip(*shapes, strict=True)]
        try:
            for *inputs, states in zip(*columns, strict=True):
                graphs.add(inputs, states, pool)
        except RuntimeError as error:  # as when a changed block reads a value from the GPU
            reason = str(error).partition("\n")[0]
            raise Halt(f"CUDA graphs have failed ({reason}). Add --compile off.") from None
    encoder.forward = graphs  # type: ignore[method-assign, assignment]


def forget(encoder: Encoder) -> None:
    """Go back to the ordinary passes, and free the graphs' memory."""
    if isinstance(encoder.forward, _Graphs):
        del encoder.forward
