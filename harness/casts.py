"""Mixed precision with fewer operations, so that a fast GPU waits less for Python.

Autocast converts each weight by itself, and each gradient back, which is a quarter of the model's
operations. Here a block's weights are converted in one. The results are the same to the last bit,
and DDP still exchanges one block's gradients while the next one's are computed.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

_NAMES = "weight", "bias"


def _converted(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    copies = [torch.empty_like(each, dtype=dtype) for each in tensors]
    torch._foreach_copy_(copies, list(tensors))
    return copies


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        return tuple(_converted(weights, dtype))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_converted(grads, torch.float32)


def _places(block: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Of the weights that autocast would convert."""
    for layer in block.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            yield from ((layer, name) for name in _NAMES if getattr(layer, name) is not None)


def _before(block: nn.Module, arguments: tuple) -> None:
    kind = arguments[0].device.type
    if torch.is_autocast_enabled(kind) and (places := list(_places(block))):
        weights = (getattr(layer, name) for layer, name in places)
        cast = _Cast.apply(torch.get_autocast_dtype(kind), *weights)
        for (layer, name), weight in zip(places, cast, strict=True):
            vars(layer)[name] = weight  # which hides the parameter of that name


def _after(block: nn.Module, *_: object) -> None:
    for layer, name in _places(block):
        vars(layer).pop(name, None)


def cast_together(blocks: Iterable[nn.Module]) -> None:
    for block in blocks:
        block.register_forward_pre_hook(_before)
        block.register_forward_hook(_after, always_call=True)
