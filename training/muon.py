"""Muon (Jordan and others, 2024): momentum, with each matrix's update made orthogonal.

On small corpora it reaches a given WER in far fewer updates than AdamW. Matrices of one shape are
stacked, so a step is a few batched products, not a loop over tensors as in `torch.optim.Muon`.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from runtime import ranks

_MOMENTUM = 0.95
# Each (a, b, c) takes a singular value s to a s + b s^3 + c s^5. Each is the closest to 1 over all
# that the one before leaves, with 3% to spare for rounding (after Amsel and others, 2025). The four
# take whatever is from 0.003 to 1 to between 0.75 and 1.25.
_PAIRS_OF_STEPS = (
    ((7.176, -19.088, 13.156), (4.02, -3.355, 0.726)),
    ((3.718, -3.004, 0.643), (2.54, -1.791, 0.395)),
)


def _factor(gram: Tensor, a: float, b: float, c: float) -> Tensor:
    """a + b G + c G^2, by which one step multiplies the matrix whose Gram matrix is G."""
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    return factor


def _orthogonalise(x: Tensor) -> Tensor:
    """Push the singular values of each matrix in (N, rows, columns) to about 1 (Newton-Schulz)."""
    if x.shape[1] > x.shape[2]:
        return _orthogonalise(x.mT).mT  # the Gram matrix of the short side is the cheap one
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    # Two steps are made on the small Gram matrix, and reach the wide one together. With more at a
    # time, rounding errors would grow.
    for first, second in _PAIRS_OF_STEPS:
        gram = x @ x.mT
        factor = _factor(gram, *first)
        x = (_factor(factor @ gram @ factor, *second) @ factor) @ x
    return x


def _shared_out(x: Tensor) -> Tensor:
    """The same result, perhaps in place. All ranks have this `x`, so each works out a share."""
    if ranks.COUNT == 1 or not x.is_cpu:  # a GPU is done sooner than the shares could be sent
        return _orthogonalise(x)
    shares = x.tensor_split(ranks.COUNT)
    shares[ranks.RANK].copy_(_orthogonalise(shares[ranks.RANK]))
    for rank, share in enumerate(shares):
        dist.broadcast(share, rank)  # Gloo's all_gather and all_reduce take twice as long
    return x


class Muon(torch.optim.Optimizer):
    """Like fused AdamW, it leaves everything as it was when the tensor `found_inf` is 1."""

    found_inf: Tensor

    def __init__(self, groups: list[dict[str, Any]], in_bfloat16: bool = False) -> None:
        self._dtype = torch.bfloat16 if in_bfloat16 else torch.float32
        by_shape = [
            group | {"params": [each for each in group["params"] if each.shape == shape]}
            for group in groups
            for shape in dict.fromkeys(matrix.shape for matrix in group["params"])
        ]
        super().__init__(by_shape, {"lr": 0.0, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        healthy = 1 - self.found_inf
        for group in self.param_groups:
            matrices = group["params"]
            grads = torch.stack([matrix.grad for matrix in matrices]).nan_to_num_(0, 0, 0)
            state = self.state[matrices[0]]
            if not state:
                state["momentum"] = torch.zeros_like(grads)
            state["momentum"].lerp_(grads, (1 - _MOMENTUM) * healthy)
            grads.lerp_(state["momentum"], _MOMENTUM)  # Nesterov's look ahead
            updates = grads.copy_(_shared_out(grads.to(self._dtype)))
            # This size matches AdamW's update, so one rate serves both (Liu and others, 2025).
            size = 0.18 * max(matrices[0].shape) ** 0.5
            torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"] * healthy)
            torch._foreach_sub_(matrices, updates.mul_(group["lr"] * size * healthy).unbind())
