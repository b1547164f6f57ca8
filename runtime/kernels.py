"""Copies, attention and dropout, with the detours that each kind of device needs.

They give what torch's own do, only faster or more safely.

Shapes: B rows, H heads, T queries, K keys, C channels of a head.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FUSED_MULTIPLE = 8  # a GPU's fused kernels take only such sizes of head


@cache
def has_bfloat16(device: torch.device) -> bool:
    """In hardware. An old GPU (V100, T4) and most CPUs only imitate it, many times more slowly."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def moved(x: Tensor, device: torch.device) -> Tensor:
    """On the device, with no wait for the copy. Only MPS must wait, or `x` may be freed first."""
    return x.to(device, non_blocking=device.type != "mps")


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """softmax(q k^T / sqrt(C)) v, for q (B, H, T, C), and k and v (B, H, K, C).

    A query sees the keys for which `mask` is true. With no mask, it sees itself and those before.
    """
    channels = q.shape[-1]
    scale = channels**-0.5
    if q.is_cpu and q.dtype == torch.bfloat16 and mask is not None:
        # Here the fused kernel's backward pass takes up to four times as long as these lines'.
        hidden = torch.where(mask, 0, -torch.inf).to(q.dtype)
        return ((q * scale) @ k.mT + hidden).softmax(-1) @ v
    if not q.is_cpu and (missing := -channels % _FUSED_MULTIPLE):
        q, k, v = (F.pad(each, (0, missing)) for each in (q, k, v))  # zeros change no product
    x = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale)
    return x if x.shape[-1] == channels else x[..., :channels]


class Dropout(nn.Dropout):
    """On a CPU, torch draws a whole random number for each element. This makes one serve four."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and x.is_cpu) or torch.compiler.is_compiling():
            return super().forward(x)
        numbers = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
        draws = numbers.view(torch.int16)[: x.numel()].view(x.shape)
        is_kept = draws >= int(self.p * 2**16) - 2**15
        return x * is_kept.to(x.dtype).mul_(1 / (1 - self.p))
