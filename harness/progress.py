"""How far a run has come, and whether it is still gaining."""

import math
from dataclasses import dataclass

from config import Settings, plateau_steps
from data import BucketSampler, GlobalBatch

QUICKLY_PLANNED = 100_000  # utterances


@dataclass
class Progress:
    """How far a run has come. Only the loop moves it on."""

    step: int = 0  # steps done
    epoch: int = 0
    number: int = 0  # of the next step, within the epoch
    epoch_steps: int = 1
    validation_due: bool = False
    seconds: float = 0.0  # by the clock, over all starts
    audio_seconds: float = 0.0
    # For --patience: the lowest error, the loss at the last gain, and the validations since.
    best_error: float = math.inf
    best_loss: float = math.inf
    stale_validations: int = 0

    @property
    def epochs_done(self) -> float:
        return self.epoch + self.number / self.epoch_steps

    def fraction_done(self, settings: Settings) -> float:
        if settings.max_steps:
            return self.step / settings.max_steps
        assert settings.epochs
        return self.epochs_done / settings.epochs

    def is_finished(self, settings: Settings) -> bool:
        if self.validation_due:
            return False
        if settings.patience and self.stale_validations >= settings.patience:
            return True
        return self.fraction_done(settings) >= 1

    def advance(self, batch: GlobalBatch, settings: Settings) -> None:
        self.step += 1
        self.audio_seconds += batch.seconds
        self.epoch, self.number = batch.epoch, batch.number + 1
        self.epoch_steps = batch.epoch_steps
        if self.number == batch.epoch_steps:
            self.epoch, self.number = batch.epoch + 1, 0
        is_last = self.fraction_done(settings) >= 1
        self.validation_due = is_last or self.step % settings.valid_every == 0

    def fit_to(self, epoch_steps: int) -> None:
        """Keep the same share of the epoch, should --resume-from have changed its length."""
        self.number = self.number * epoch_steps // self.epoch_steps
        self.epoch_steps = epoch_steps

    def forget_scores(self) -> None:
        self.best_error, self.best_loss, self.stale_validations = math.inf, math.inf, 0

    def count_validation(
        self, settings: Settings, error: float, loss: float, is_short: bool = False
    ) -> None:
        """One that `is_short` of some of its audio can show a gain, but not the lack of one."""
        self.validation_due = False
        # Until the first words come out right, only the loss can show a gain, and under a
        # pretrained encoder a new head may show none for a long time.
        no_words_yet = self.best_error > 0.9
        gained = error < self.best_error or (no_words_yet and loss < 0.99 * self.best_loss)
        excused = no_words_yet and settings.pretrained and self.step < plateau_steps(settings)
        self.stale_validations = 0 if gained or excused else self.stale_validations + (not is_short)
        if gained:
            self.best_error, self.best_loss = min(error, self.best_error), loss


def typical_epoch(settings: Settings, sampler: BucketSampler) -> int:
    """The middle one, as joins make them longer and longer. But planning an epoch of a large corpus
    takes seconds, so there it is the one at hand."""
    is_large = len(sampler.ids) > QUICKLY_PLANNED
    return sampler.latest[0] if is_large and sampler.latest else (settings.epochs or 0) // 2


def estimate_steps(settings: Settings, sampler: BucketSampler) -> int:
    """In the whole run."""
    if not settings.epochs:
        return settings.max_steps or 0
    epochs = typical_epoch(settings, sampler), settings.epochs // 2
    sample = sampler.ids[:: 1 + len(sampler.ids) // 10_000]
    typical, middle = (sampler.frames(sample, x, sampler.clock(x)).sum() for x in epochs)
    return round(settings.epochs * sampler.epoch_steps(epochs[0]) * middle / typical)
