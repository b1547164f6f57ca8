"""Muon: momentum, with each matrix's update made orthogonal (Jordan and others, 2024).

A gradient is large in a few directions and small in the rest. Made orthogonal, it is equally large
in all of them, and a model learns in fewer steps. That suits the matrices inside the blocks, and
`train.py` gives every other weight to AdamW.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class Muon(Optimizer):
    """Matrices of one shape are stacked, so on a GPU a step is a few batched products, and not a
    loop over tensors as in `torch.optim.Muon`."""

    def __init__(self, groups: list[dict[str, Any]], in_bfloat16: bool = False) -> None:
        self._dtype = torch.bfloat16 if in_bfloat16 else torch.float32
        by_shape = [
            group | {"params": [each for each in group["params"] if each.shape == shape]}
            for group in groups
            for shape in dict.fromkeys(matrix.shape for matrix in group["params"])
        ]
        super().__init__(by_shape, {"lr": 0.02, "weight_decay": 0.0, "momentum": 0.95})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices = group["params"]
            direction = self._direction(matrices, group["momentum"])
            changes = orthogonalise(direction).contiguous().float().unbind()
            # This size matches AdamW's, so one learning rate serves both (Liu and others, 2025).
            size = 0.18 * max(matrices[0].shape) ** 0.5
            torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_sub_(matrices, changes, alpha=group["lr"] * size)

    def _direction(self, matrices: list[Any], momentum: float) -> Tensor:
        grads = torch.stack([matrix.grad for matrix in matrices])
        state = self.state[matrices[0]]
        if not state:
            state["momentum"] = torch.zeros_like(grads)
        state["momentum"].lerp_(grads, 1 - momentum)
        return grads.lerp_(state["momentum"], momentum).to(self._dtype)  # Nesterov's look ahead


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


def orthogonalise(x: Tensor) -> Tensor:
    """Push the singular values of each matrix in (N, height, width) to about 1 (Newton-Schulz)."""
    if x.is_cpu and x.dtype == torch.float32:
        return _orthogonalise_by_inverse(x)
    if x.shape[1] > x.shape[2]:
        return orthogonalise(x.mT).mT  # the Gram matrix of the short side is the cheap one
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    # Two steps are made on the small Gram matrix, and reach the wide one together. With more at a
    # time, the rounding errors of 16 bits, or of a GPU's TF32, would grow.
    for first, second in _PAIRS_OF_STEPS:
        gram = x @ x.mT
        factor = _factor(gram, *first)
        x = (_factor(factor @ gram @ factor, *second) @ factor) @ x
    return x


def _orthogonalise_by_inverse(x: Tensor) -> Tensor:
    """The same in less time, where there is so little rounding that a matrix can be inverted.

    With r = 1 / (1 + c s^2), the factor a + b r takes whatever s is from 0.003 to 1 to between 0.35
    and 1 (Nakatsukasa and others, 2010). One step of Newton-Schulz then does the rest.
    """
    a, b, c = 0.9678, 120.19, 3729.6
    is_tall = x.shape[1] > x.shape[2]
    gram = x.mT @ x if is_tall else x @ x.mT
    squared_norms = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-24
    gram, identity = gram.div_(squared_norms), torch.eye(gram.shape[1])
    inverse = torch.cholesky_inverse(torch.linalg.cholesky_ex(identity.add(gram, alpha=c)).L)
    factor = (a * identity).add(inverse, alpha=b)
    # That is factor @ gram @ factor, in one product, since c * gram @ inverse = identity - inverse.
    gram = gram.mul_(a).add_(identity - inverse, alpha=b / c) @ factor
    factor = torch.baddbmm(factor, factor, gram, beta=2.56, alpha=-1.74).mul_(squared_norms.rsqrt())
    return x @ factor if is_tall else factor @ x
