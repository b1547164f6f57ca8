"""Whether a run's weights may be saved: not once it has diverged, or has lost its audio."""

import shlex
import sys
from collections import deque
from pathlib import Path

import torch
from torch import Tensor

import console
import manifest
from config import Settings
from config_checks import flag
from console import UserError, warn
from harness import ranks
from harness.layout import LAST
from harness.progress import Progress
from manifest import Index
from processes import LAUNCHED, LOCAL_WORLD_SIZE

# So many steps in a row with gradients that are not finite:
_UNSAFE_STREAK = 3  # the weights are suspect, and must not replace a healthy checkpoint
_HOPELESS_STREAK = 20  # the run has diverged

_RECENT_STEPS = 20  # over which the bad utterances are counted


class Health:
    """Every rank has one and calls it alike."""

    def __init__(self, settings: Settings, folder: Path, index: Index) -> None:
        self._settings, self._folder, self._index = settings, folder, index
        self._non_finite_streak, self._has_warned = 0, False
        # For each step: how many utterances it read, and the problems of the bad ones by id.
        self._recent: deque[tuple[int, dict[int, str]]] = deque(maxlen=_RECENT_STEPS)

    @property
    def may_save(self) -> bool:
        return self._non_finite_streak < _UNSAFE_STREAK

    def check_gradient(
        self, step: int, metrics: dict[str, Tensor], scaler: torch.GradScaler
    ) -> None:
        if metrics["grad_norm"].isfinite():  # which all ranks have alike
            self._non_finite_streak = 0
            return
        [has_bad_loss] = ranks.any_rank(not metrics["loss"].isfinite())
        if not has_bad_loss and scaler.get_scale() > 1:  # float16 is finding its scale
            return
        self._non_finite_streak += 1
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"the gradient of step {step:,} was not finite, so all ranks skipped that step. A "
                "few do no harm. If they go on, lower --lr or raise --precision."
            )
        if self._non_finite_streak >= _HOPELESS_STREAK:
            raise UserError(
                f"training has diverged: the {self._non_finite_streak} steps up to step {step:,} "
                "had non-finite gradients. The last healthy checkpoint is kept. Resume it at a "
                f"lower learning rate: {self._retry_command()}"
            )

    def count_utterances(self, count: int, problems: dict[int, str]) -> None:
        """For one step, over all ranks."""
        self._recent.append((count, problems))

    def check_utterances(self, progress: Progress) -> None:
        is_last = progress.fraction_done(self._settings) >= 1
        if len(self._recent) < _RECENT_STEPS and not (
            is_last and len(self._recent) == progress.step
        ):
            return
        bad = [(self._index[x], why) for _, each in self._recent for x, why in each.items()]
        tried = sum(count for count, _ in self._recent)
        if 2 * len(bad) > tried and self._settings.shard_window:  # it may be just one bad tar
            self._recent.clear()
            manifest.probe(self._index)
        elif 2 * len(bad) > tried:
            message = manifest.too_many_bad(bad, tried)
            raise UserError(f"{message}\nThe steps since the last checkpoint are not saved.")

    def _retry_command(self) -> str:
        words = ["plainasr", "train"] if console.installed else ["python", sys.argv[0]]
        if LAUNCHED:
            script = ["-m", *words] if console.installed else words[1:]
            words = ["torchrun", "--nproc-per-node", str(LOCAL_WORLD_SIZE), *script]
        words += ["--resume-from", str(self._folder / LAST), "--out", f"{self._folder}-retry"]
        for name in "lr", "encoder_lr":
            if lr := getattr(self._settings, name):
                words += [flag(name), f"{lr / 4:.2g}"]
        return shlex.join(words + ["--precision", "fp32"] * (self._settings.precision == "fp16"))
