"""What a run shows as it goes. It writes, prints and warns, and decides nothing."""

import math
import statistics

import numpy as np
import torch
from torch import Tensor

from checkpoint import BEST
from console import ProgressBar, say
from data import Batch, Update
from decode import Scores
from runtime import ranks
from training.bad_rows import BadRows
from training.health import Health
from training.meter import Meter
from training.metrics import Metrics
from training.run import Run, State

_FETCH_EVERY = 10  # steps at most


class Monitor:
    def __init__(self, run: Run, state: State) -> None:
        self._run, self._progress, self._scaler = run, state.progress, state.scaler
        self.health = Health(run.settings, state.workers)
        self.bad_rows = BadRows(run)
        self._metrics = Metrics(run, state.progress)
        self._losses: list[float] = []  # since the last validation
        self._bar = ProgressBar(run.updates, state.progress.step)
        self.meter = Meter(state.device)

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        self._metrics.close()

    def stepped(
        self, update: Update, batches: list[Batch], lr: float, loss: Tensor, grad_norm: Tensor
    ) -> None:
        step, done = self._progress.step, self._progress.share_done(self._run.settings)
        self.meter.add(step, update, batches, lr, torch.stack([loss, grad_norm]))
        if done > 0.5:  # epochs differ by an update or two
            self._bar.total = round(step / done)
        self._bar.update()

    def _logs(self, step: int) -> bool:
        settings, progress = self._run.settings, self._progress
        is_last = step == progress.step and progress.share_done(settings) >= 1
        return step == 1 or step % settings.log_every == 0 or is_last

    @property
    def is_behind(self) -> bool:
        """Is it time to catch up?"""
        return len(self.meter) >= _FETCH_EVERY or self._logs(self._progress.step)

    def catch_up(self) -> None:
        """Fetch the figures of the steps so far from all ranks, and write them."""
        if not len(self.meter):
            return
        steps, timing = self.meter.fetch()
        speed = timing.audio_seconds / timing.seconds
        self.health.timed(timing)
        for step in steps:
            if math.isfinite(step.loss):
                self._losses.append(step.loss)
            if self._logs(step.number):
                self._metrics.write(
                    step=step.number, epoch=step.epoch + 1, lr=step.lr, loss=step.loss,
                    grad_norm=step.grad_norm, rows_by_rank=step.rows_by_rank,
                    audio_per_second=round(speed, 1),
                )  # fmt: skip
            scale_can_fall = self._scaler.get_scale() > 1
            self.health.stepped(step.number, step.loss, step.grad_norm, scale_can_fall)
            self.bad_rows.trained(step)
        shown = f"epoch {step.epoch + 1}, loss {step.loss:.3f}, {speed:,.0f}x real time"
        self._bar.set_postfix_str(shown, refresh=False)
        self._metrics.draw(only_if_due=True)

    def validated(self, scores: Scores, error: float, is_best: bool, is_last: bool) -> None:
        run, step, valid = self._run, self._progress.step, self._run.corpus.valid
        self._metrics.write(step=step, valid_loss=scores.loss, wer=scores.wer, cer=scores.cer)
        self.bad_rows.validated(scores.problems)
        mark = "  (best)" if is_best else ""
        say(f"step {step:,}  {scores.rates(run.judged_by_cer)}  loss {scores.loss:.3f}{mark}")
        for row in np.unique(valid.rows[[len(valid.rows) // 3, 2 * len(valid.rows) // 3]]):
            say(f"    ref: {run.tokenizer.normalize(valid.index[row].text)[:90]}")
            say(f"    hyp: {scores.hypotheses[row][0].text[:90]}")
        said = sum(len(best.text) for best, *_ in scores.hypotheses.values())
        said_share = said / max(scores.counts["characters"], 1)
        loss = statistics.fmean(self._losses) if self._losses else math.nan
        self._losses.clear()
        self.health.validated(step, loss, error, said_share, is_last)

    def conclude(self, saved: bool, finished: bool, best: tuple[float, float] | None) -> None:
        """A run's last words."""
        run, progress = self._run, self._progress
        self.bad_rows.summarise()
        self._metrics.draw()
        if not saved:
            say("the last updates were not finite, so the checkpoint from before them stays.")
        elif not finished:
            say(f"stopped and saved after step {progress.step:,}. The same command goes on.")
        else:
            if progress.share_done(run.settings) < 1:
                say(f"stopped early, after {progress.stale_validations} validations with no gain.")
            if ranks.RANK == 0:
                error = best[0] if best else progress.best_error
                rate = f"{'CER' if run.judged_by_cer else 'WER'} {error:.2%}"
                print(
                    f"finished {progress.step:,} updates. Best validation {rate}: {run.out / BEST}"
                )
