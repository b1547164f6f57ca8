"""What torch's own functions give, only faster for the few tokens of a search's step.

Such a step does little arithmetic on much memory. torch's products on a CPU first copy their right
side into a layout of their own, so here the large operand is on the left, or has that layout.

Shapes: B windows, H heads, U tokens, T frames, C the size of a head, D width, V vocabulary.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import model


def _has_at_most(tokens: int, x: Tensor) -> bool:
    return x.is_cpu and not torch.is_grad_enabled() and x.shape[:-1].numel() <= tokens


class Linear(model.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if not _has_at_most(8, x):
            return super().forward(x)
        y = (self.weight @ x.reshape(-1, x.shape[-1]).T).T.contiguous().view(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias


def logits(x: Tensor, table: Tensor) -> Tensor:
    """x table^T, as a convolution: the table (V, D) is the image, and the tokens are the kernel."""
    if not _has_at_most(64, x):
        return F.linear(x, table)
    by_token = model.linear_by_convolution(table, x.reshape(-1, x.shape[-1])).T
    return by_token.reshape(*x.shape[:-1], -1).contiguous()


def attention(q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None) -> Tensor:
    """For q (B, H, U, C). A search keeps k and v (B, H, T, C) in memory as (B, H, C, T)."""
    if k.stride(-1) == 1 or attn_mask is not None:
        return F.scaled_dot_product_attention(q, k, v, attn_mask)
    return ((q * q.shape[-1] ** -0.5) @ k.mT).softmax(-1) @ v
