"""Muon (Jordan and others, 2024): momentum, with each matrix's update made orthogonal.

On small corpora it reaches a given WER in far fewer updates than AdamW. Matrices of one shape are
stacked, so a step is a few batched products, not a loop over tensors as in `torch.optim.Muon`.
"""

from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95


def _orthogonalise(x: Tensor) -> Tensor:
    """Push the singular values of each matrix in (N, rows, columns) to about 1 (Newton-Schulz)."""
    if x.shape[1] > x.shape[2]:
        return _orthogonalise(x.mT).mT  # the Gram matrix of the short side is the cheap one
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()  # ten times slower on most CPUs
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x.float()


class Muon(torch.optim.Optimizer):
    """Like fused AdamW, it leaves everything as it was when the tensor `found_inf` is 1."""

    found_inf: Tensor

    def __init__(self, groups: list[dict[str, Any]]) -> None:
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
            updates = _orthogonalise(grads.lerp_(state["momentum"], _MOMENTUM))  # Nesterov
            # This size matches AdamW's update, so one rate serves both (Liu and others, 2025).
            size = 0.2 * max(matrices[0].shape) ** 0.5
            updates = (updates * (group["lr"] * size * healthy)).contiguous()
            torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"] * healthy)
            torch._foreach_sub_(matrices, updates.unbind())
