"""The run's figures in its folder: `metrics.jsonl`, `curves.png` and TensorBoard's files."""

import json
import math
import time
from contextlib import suppress
from typing import Any

from console import UserError
from runtime import files, plots, ranks
from training.folder import CURVES, METRICS
from training.run import Progress, Run

_PLOT_SECONDS = 20  # between drawings at least, and a hundred times as long as drawing takes


def _parsed(text: bytes) -> dict[str, Any] | None:
    """None for a line that a kill or an editor has damaged: no model is at stake in it."""
    with suppress(ValueError, TypeError, LookupError, AttributeError):
        line = json.loads(text)
        needed = ("step", "wer", "cer") if "wer" in line or "cer" in line else ("step",)
        figures = [value for name, value in line.items() if name != "rows_by_rank"]
        if all(line[name] >= 0 for name in needed) and all(
            isinstance(value, int | float | None) for value in figures
        ):
            return line
    return None


class Metrics:
    """Every rank has one, and only the first rank's writes."""

    def __init__(self, run: Run, progress: Progress) -> None:
        self._path, self._picture = run.out / METRICS, run.out / CURVES
        self._leading = "cer" if run.judged_by_cer else "wer"
        self._next_plot = time.monotonic() + _PLOT_SECONDS
        self._board: Any = None
        ranks.first(lambda: self._go_back_to(progress))
        if run.settings.tensorboard:
            ranks.first(lambda: self._open_board(run, progress))

    def _lines(self) -> list[dict[str, Any]]:
        lines = self._path.read_bytes().splitlines(True) if self._path.exists() else []
        return list(filter(None, map(_parsed, lines)))

    def _go_back_to(self, progress: Progress) -> None:
        """A killed run wrote lines beyond its checkpoint, and perhaps half of one."""
        saved = progress.step, not progress.validation_due
        kept = [line for line in self._lines() if (line["step"], "wer" in line) <= saved]
        with files.replacing(self._path) as file:
            file.writelines(json.dumps(line).encode() + b"\n" for line in kept)

    def _open_board(self, run: Run, progress: Progress) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise UserError("--tensorboard needs its package: pip install tensorboard") from None
        folder = str(run.out / "tensorboard")
        self._board = SummaryWriter(folder, purge_step=progress.step + 1, flush_secs=20)

    def write(self, **line: Any) -> None:
        if ranks.RANK != 0:
            return
        for name, value in line.items():
            if isinstance(value, float) and not math.isfinite(value):
                line[name] = None  # JSON has no infinity
            elif self._board and name != "step" and isinstance(value, int | float):
                self._board.add_scalar(name, value, line["step"])
        files.append(self._path, [json.dumps(line).encode() + b"\n"])

    def draw(self, only_if_due: bool = False) -> None:
        began = time.monotonic()
        if ranks.RANK != 0 or (only_if_due and began < self._next_plot):
            return
        plots.curves(self._lines(), self._picture, self._leading)
        self._next_plot = began + max(_PLOT_SECONDS, 100 * (time.monotonic() - began))

    def close(self) -> None:
        if self._board:
            self._board.close()
