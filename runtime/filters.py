"""The windowed sinc filter, which both reading and the `speed` effect resample with."""

import math

import torch
from torch import Tensor

_ZERO_CROSSINGS = 12  # on each side
_ROLLOFF = 0.97


def filter_margin(band: float) -> int:
    """How many samples to each side it takes to keep only this lowest share of the spectrum."""
    return math.ceil(_ZERO_CROSSINGS / band)


def sinc_filters(steps: Tensor, bands: Tensor, give: int, margin: int, size: int) -> Tensor:
    """(B, size, give): matrices that read `give` samples, `steps` apart, from one block."""
    steps, bands = steps[:, None, None], bands[:, None, None]
    inputs = torch.arange(size, device=steps.device)[:, None] - margin
    crossings = (inputs - torch.arange(give, device=steps.device) * steps) * bands
    window = (
        (crossings * (torch.pi / 2 / _ZERO_CROSSINGS))
        .clamp_(-torch.pi / 2, torch.pi / 2)
        .cos_()
        .square_()
    )
    angles = crossings.mul_(_ROLLOFF * torch.pi).abs_().clamp_(min=1e-6)
    return angles.sin().div_(angles).mul_(window).mul_(_ROLLOFF * bands)  # torch.sinc is far slower
