"""What a run shows as it goes: the bar, metrics.jsonl, the curves and warnings.

No guarantee depends on this file, so a fork can replace it. The ranks' figures are gathered only
every few steps. Each warning names a remedy and comes once. A healthy run gets none.
"""

import math
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

import manifest
from config import Settings, first_splice_step, plateau_steps
from config_checks import flag
from console import ProgressBar, escaped, say, warn
from data import Batch, BucketSampler
from decode import HeadScores
from harness import ranks
from harness.curves import draw_curves, read_lines
from harness.layout import CURVES, METRICS
from harness.progress import Progress, estimate_steps
from harness.scoring import (
    Result,
    head_scores,
    language_errors,
    manifest_errors,
    mean_loss,
    rates,
    total,
)
from harness.summary import FEW_STEPS
from heads import MOST_CER
from manifest import Selection
from processes import RANK

REDRAW_SECONDS = 30
_T = TypeVar("_T")


class _Share(NamedTuple):
    """What one rank did in one step."""

    metrics: dict[str, Any]
    utterances: int  # that it learnt from


def _count_used(batch: Batch) -> int:
    return len(batch.ids) - sum(map(bool, batch.problems))


class Monitor:
    """Every rank has one and calls it alike. Only the first rank's writes."""

    def __init__(
        self, settings: Settings, out: Path, sampler: BucketSampler, progress: Progress
    ) -> None:
        self.settings, self.out, self.progress = settings, out, progress
        self._bar = ProgressBar(estimate_steps(settings, sampler), progress.step)
        self._warned: set[str] = set()
        self._pending: list[tuple[dict[str, Any], float, _Share]] = []  # a line, seconds, our share
        self._began = self._drawn = time.monotonic()
        self._elapsed = self._waited = 0.0  # in the pending steps
        self._timings: list[tuple[float, float, float]] = []  # seconds, of audio, and of waiting
        self._speeds: list[float] = []
        self._losses: list[list[float]] = [[]]  # in training, between validations
        self._valid_losses: deque[float] = deque(maxlen=4)
        self._head_cers: dict[str, list[float]] = defaultdict(list)
        self._board: Any = None
        ranks.on_first_rank(self._open)

    def _open(self) -> None:
        """A killed run wrote lines beyond its checkpoint, and perhaps half of one."""
        saved = self.progress.step, not self.progress.validation_due
        lines = read_lines(self.out / METRICS, "step")
        manifest.write(self.out / METRICS, (x for x in lines if (x["step"], "wer" in x) <= saved))

        if self.settings.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(self.out / "tensorboard", purge_step=saved[0] + 1)

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._bar.close()
        if self._board:
            self._board.close()
        if not error:
            self._draw()

    def _log(self, line: dict[str, Any]) -> None:
        if RANK != 0:
            return
        for name, value in line.items():
            if isinstance(value, float) and not math.isfinite(value):
                line[name] = None  # JSON has no infinity
            elif self._board and name != "step" and isinstance(value, int | float):
                self._board.add_scalar(name, value, line["step"])
            elif self._board and isinstance(value, dict):
                for part, scores in value.items():
                    self._board.add_scalar(f"wer/{part}", scores["wer"] or 0, line["step"])
        manifest.append(self.out / METRICS, [line])

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warn(message)

    def time_waits(self, batches: Iterator[_T]) -> Iterator[_T]:
        """The same batches, with the wait for each one timed."""
        while True:
            self._began = time.monotonic()
            batch = next(batches)
            self._waited += time.monotonic() - self._began
            yield batch

    def _totals(self) -> dict[str, float]:
        hours = round(self.progress.audio_seconds / 3600, 6)
        return {"seconds": round(self.progress.seconds, 2), "audio_hours": hours}

    def _logs(self, step: int) -> bool:
        is_last = step == self.progress.step and self.progress.fraction_done(self.settings) >= 1
        return step == 1 or step % self.settings.log_every == 0 or is_last

    def log_step(
        self, micro_batches: list[Batch], metrics: dict[str, Tensor], optimizers: list[Optimizer]
    ) -> None:
        """Call it before the schedulers step, as it logs the learning rate that was used."""
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        lr = next(group["lr"] for group in groups if not group.get("pretrained"))
        global_batch = micro_batches[0].global_batch
        share = _Share(dict(metrics), sum(map(_count_used, micro_batches)))
        step, done = self.progress.step, self.progress.fraction_done(self.settings)
        line = {"step": step, "epoch": global_batch.epoch + 1, "lr": lr} | self._totals()
        self._elapsed += time.monotonic() - self._began  # so validating and saving are left out
        self._pending.append((line, global_batch.seconds, share))
        if done > 0.5:  # epochs differ by a step or two
            self._bar.total = round(step / done)
        self._bar.update()
        if len(self._pending) >= 10 or self._logs(step) or self.progress.validation_due:
            self._catch_up()

    def _catch_up(self) -> None:
        """Fetch the figures of the latest steps from all ranks."""
        if not self._pending:
            return
        lines, seconds, mine = zip(*self._pending, strict=True)
        self._pending = []
        values = torch.stack([value for share in mine for value in share.metrics.values()])
        fetched = iter(values.tolist())
        for share in mine:
            share.metrics.update({name: next(fetched) for name in share.metrics})
        by_rank, waits = zip(*ranks.gather((mine, self._waited)), strict=True)
        elapsed, self._elapsed, self._waited = self._elapsed, 0.0, 0.0
        speed = sum(seconds) / elapsed

        for line, *shares in zip(lines, *by_rank, strict=True):
            for share in shares:
                line |= {name: line.get(name, 0) + value for name, value in share.metrics.items()}
            line["grad_norm"] = shares[0].metrics["grad_norm"]  # which all ranks have alike
            line["rows_by_rank"] = [share.utterances for share in shares]
            if line["step"] == first_splice_step(self.settings):
                self._losses = [[]]  # spliced utterances are harder, and that is no stall
            if math.isfinite(line["loss"]):
                self._losses[-1].append(line["loss"])
            shown = f"epoch {line['epoch']}, loss {line['loss']:.3f}, {speed:,.0f}x real time"
            if self._logs(line["step"]):
                self._log(line | {"audio_per_second": round(speed, 1)})
        self._bar.set_postfix_str(shown, refresh=False)
        self.check_speed(elapsed, sum(seconds), max(waits))
        if time.monotonic() > self._drawn + REDRAW_SECONDS:
            self._draw()

    def check_speed(self, seconds: float, audio_seconds: float, waited: float) -> None:
        self._timings.append((seconds, audio_seconds, waited))
        seconds, audio_seconds, waited = np.sum(self._timings, axis=0)
        if seconds < 30:  # speeds are judged over this long, so that one hiccup is no warning
            return
        self._timings.clear()
        self._speeds.append(audio_seconds / seconds)
        if len(self._speeds) > 1 and waited > 0.3 * seconds:  # in the first, workers were starting
            # Reading must fit into the time that the steps alone take.
            workers = self.settings.workers or 0
            needed = max(workers + 1, math.ceil((seconds * workers or waited) / (seconds - waited)))
            self._warn_once(
                "data",
                f"{waited / seconds:.0%} of the time goes in waiting for data. It needs about "
                f"--workers {needed}, with cores for them, or shards from `prepare.py shard`.",
            )
        if len(self._speeds) > 5 and max(self._speeds[-3:]) < 0.6 * min(self._speeds[1:3]):
            self._warn_once(
                "slower",
                f"throughput has fallen from {self._speeds[1]:,.0f} to {self._speeds[-1]:,.0f} s "
                "of audio a second. Look for other jobs, swapping or heat.",
            )

    def log_validation(
        self, results: list[Result], is_best: bool, valid: Selection | None = None
    ) -> None:
        step = self.progress.step
        errors, loss, by_head = total(results), mean_loss(results), head_scores(results)
        parts = manifest_errors(results, valid) if valid else {}
        languages = language_errors(results)
        several = {"by_head": by_head, "by_manifest": {x: rates(y) for x, y in parts.items()}}
        several["by_language"] = {name: rates(part) for name, part in languages.items()}
        line = {"step": step, "valid_loss": loss, "wer": errors.wer, "cer": errors.cer}
        self._log(line | self._totals() | {name: x for name, x in several.items() if x})
        best = "  (best)" if is_best else ""
        say(f"step {step:,}  {errors}  loss {loss:.3f}{best}")
        for name, scores in by_head.items():
            say(f"    WER {scores['wer']:.2%}  CER {scores['cer']:.2%}  {name}")
        for name, part in (parts | languages).items():
            say(f"    {part}  {escaped(name)}")
        for place in sorted({len(results) // 3, 2 * len(results) // 3}):
            say(f"    ref: {results[place].reference[:90]}")
            say(f"    hyp: {results[place].hypothesis[:90]}")
        self._check_learning(results)
        self._check_heads(by_head)

    def _check_heads(self, by_head: HeadScores) -> None:
        """Of one that lags far behind the other: at the end, or once it has stopped gaining."""
        settings, progress = self.settings, self.progress
        on_plateau = progress.step < plateau_steps(settings)
        for name, scores in by_head.items():
            (cers := self._head_cers[name]).append(scores["cer"])
            lags = scores["cer"] > MOST_CER > 2 * min(each["cer"] for each in by_head.values())
            is_stuck = len(cers) > 3 and cers[-1] > 0.98 * cers[-4] and not on_plateau
            is_new_top = name == "ctc" and settings.head == "published" and on_plateau
            if lags and (is_stuck or progress.is_finished(settings)) and not is_new_top:
                change = "raise" if name == "ctc" else "lower"
                self._warn_once(
                    name,
                    f"the {name} head has not learnt: its CER is {scores['cer']:.0%}. Train for "
                    f"longer, or {change} --ctc-weight.",
                )

    def _check_learning(self, results: list[Result]) -> None:
        settings, step, errors = self.settings, self.progress.step, total(results)
        loss, is_last = mean_loss(results), self.progress.is_finished(settings)
        means = [statistics.fmean(each or [math.nan]) for each in self._losses[-4:]]
        self._losses = [*self._losses[-3:], []]
        on_plateau = step < plateau_steps(settings)
        is_blank = sum(len(each.hypothesis) for each in results) < 0.05 * errors.characters
        self._valid_losses.append(loss)  # which may fall while augmentation holds the other up
        is_level = (len(x) > 3 and x[-1] > 0.98 * x[0] for x in (means, self._valid_losses))
        is_stuck = all(is_level)
        name = "encoder_lr" if settings.train_layers else "lr"
        lower = f"{flag(name)} {getattr(settings, name) / 10:.2g}"
        remedy = (
            f"The learning rate may be too high: try {lower}. Or the transcripts may not belong "
            "to their audio: listen to a few."
        )
        if step < FEW_STEPS:
            remedy = f"The run may just be too short. If a longer one is no better, try {lower}."
        has_new_head = settings.pretrained and "published" not in (settings.tokens, settings.head)
        if on_plateau and has_new_head:  # which may be silent for a long time
            if is_blank and is_last:
                say("the run ended on fine-tuning's opening plateau. Extend it: raise its length.")
        elif is_blank and (is_last or not on_plateau):
            message = f"the output is still all blank after {step:,} steps. {remedy}"
            self._warn_once("blank", message)
        elif is_stuck and not on_plateau and errors.wer > 0.8:
            self._warn_once(
                "stalled",
                f"the loss has stopped falling, with most words wrong. {remedy} If neither is "
                "so, try --augment none.",
            )

    def _draw(self) -> None:
        if RANK == 0:
            began = time.monotonic()
            draw_curves(read_lines(self.out / METRICS, "step"), self.out / CURVES)
            self._drawn = began + 50 * (time.monotonic() - began)  # a long run's take longer
