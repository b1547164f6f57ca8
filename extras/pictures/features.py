"""Log-mels as a picture."""

from pathlib import Path

from torch import Tensor

from extras.pictures.drawing import drawing
from model import FRAME_RATE


def draw(path: Path, by_title: dict[str, Tensor]) -> None:
    """Log-mels (T, 80), one above the other."""
    with drawing(path, (10, 0.4 + 2 * len(by_title))) as figure:
        panels = figure.subplots(len(by_title), sharex=True, squeeze=False)[:, 0]
        for axes, (title, mels) in zip(panels, by_title.items(), strict=True):
            extent = (0, len(mels) / FRAME_RATE, 0, mels.shape[1])
            axes.imshow(
                mels.T.numpy(), origin="lower", aspect="auto", extent=extent, vmin=-3, vmax=3
            )
            axes.set(title=title, ylabel="mel band")
        panels[-1].set(xlabel="seconds", xlim=(0, max(map(len, by_title.values())) / FRAME_RATE))
