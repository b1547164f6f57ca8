"""A run as plain data: what is fixed before step 1, and what the steps change."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from config import Settings
from corpus.split import Corpus, Parent
from data import Plan
from decode import Scores
from model import Model
from text import Tokenizer, is_unspaced


@dataclass(frozen=True)
class Run:
    """What is fixed before step 1, and is the same on every rank and every machine."""

    settings: Settings
    asked: dict[str, Any]  # only what the user set
    out: Path
    corpus: Corpus
    parent: Parent | None  # the run whose held-out rows this one keeps
    tokenizer: Tokenizer
    plan: Plan
    layout: dict[str, Any] | None  # of a pretrained encoder
    updates: int  # in the whole run, to about 1%
    continuing: bool  # the same command again, as opposed to a first start or --resume-from

    @property
    def judged_by_cer(self) -> bool:
        """A script with no spaces has no words to count."""
        return is_unspaced(self.corpus.train.index.characters)

    def judged(self, scores: Scores) -> tuple[float, float]:
        """Lower is better. The loss breaks a tie in the errors."""
        return scores.cer if self.judged_by_cer else scores.wer, scores.loss


@dataclass
class Progress:
    """How far a run has come. Only the loop moves it on."""

    step: int = 0  # updates done
    epoch: int = 0
    number: int = 0  # of the next update, within the epoch
    epoch_updates: int = 1
    validation_due: bool = False
    # For --patience: the lowest error, the loss at the last gain, and the validations since.
    best_error: float = math.inf
    best_loss: float = math.inf
    stale_validations: int = 0

    @property
    def epochs_done(self) -> float:
        return self.epoch + self.number / self.epoch_updates

    def share_done(self, settings: Settings) -> float:
        if settings.max_steps:
            return self.step / settings.max_steps
        assert settings.epochs
        return self.epochs_done / settings.epochs


@dataclass
class State:
    """What this rank trains, and on what."""

    model: Model
    ema: Model  # the moving average of its weights
    optimizers: list[torch.optim.Optimizer]
    scaler: torch.GradScaler
    progress: Progress
    device: torch.device
    precision: str
    workers: int
    most_rows: list[int] = field(default_factory=list)  # that fit at a time, for each bucket
    best: tuple[float, float] | None = None  # the error and the loss of best.pt, once known
    ddp: DistributedDataParallel | None = None  # the model, wrapped, under torchrun

    # Listed once: walking a model's modules takes as long as a fast GPU does for a whole pass.

    @cached_property
    def weights(self) -> list[Tensor]:
        return self.model.trained_weights()

    @cached_property
    def ema_weights(self) -> list[Tensor]:
        return self.ema.trained_weights()
