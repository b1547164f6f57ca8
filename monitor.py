"""What a run shows: the progress bar, `metrics.jsonl` and the curves.

Each step's figures stay on the device until several can be fetched at once, so that reporting
does not make the loop wait for the GPU.
"""

import json
import math
import time
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import checkpoint
import corpus
import files
import health
import plots
import ranks
from console import ProgressBar, UserError, say, warn
from data import Batch, Update
from decode import Scores
from resume import retry_command
from run import Run, State
from text import is_unspaced

_FETCH_EVERY = 10  # steps at most
_JUDGED_ROWS, _JUDGED_STEPS = 200, 20  # a run stops when half of so many in a row are bad
_NAMED_ROWS = 10  # on the screen; the run folder lists them all
_PLOT_SECONDS = 20  # at least, and a hundred times as long as drawing takes


def _mark(device: torch.device) -> Any:
    """The moment at which the device gets this far, taken without waiting for it."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _seconds_between(start: Any, end: Any) -> float:
    return end - start if isinstance(start, float) else start.elapsed_time(end) / 1000


class _Step(NamedTuple):
    line: dict[str, Any]  # of metrics.jsonl, so far
    figures: Tensor  # this rank's part of the loss, and the gradient's norm
    seconds: float  # of audio
    rows: int  # that this rank read
    problems: dict[int, str]
    marks: tuple[Any, Any]  # around the work that waits for no other rank


class Monitor:
    def __init__(self, run: Run, state: State) -> None:
        self._run, self._device, self._scaler = run, state.device, state.scaler
        self.health = health.Health(run.config, state.workers)
        self._cer_leads = is_unspaced(run.corpus.train.index.characters)
        self._metrics = run.out / "metrics.jsonl"
        self._pending: list[_Step] = []
        self._losses: list[float] = []  # since the last validation
        self._recent_steps, self._recent_rows, self._named = 0, 0, 0
        self._recent_bad: list[tuple[Any, str]] = []
        self._waited, self._in_codec = 0.0, 0.0
        self._next_plot = time.monotonic() + _PLOT_SECONDS
        self._board: Any = None
        self._began = self._worked = None
        self._ledger: corpus.Ledger | None = None
        ranks.first(self._open_files)
        if run.config.tensorboard:
            ranks.first(self._open_board)
        self._bar = ProgressBar(run.updates, run.progress.step)
        self._clock = time.perf_counter()

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._bar.close()
        if self._board:
            self._board.close()
        if not error:
            self._conclude()

    def _open_files(self) -> None:
        self._ledger = corpus.Ledger(
            self._run.out, self._run.corpus, afresh=not self._run.continuing
        )
        # A killed run wrote lines beyond its checkpoint, and perhaps half of one.
        lines = self._metrics.read_bytes().splitlines(True) if self._metrics.exists() else []
        progress = self._run.progress
        saved = progress.step, not progress.validation_due
        with files.replacing(self._metrics) as file:
            whole = (line for line in lines if line.startswith(b"{") and line.endswith(b"}\n"))
            file.writelines(
                line for line in whole if (json.loads(line)["step"], b'"wer"' in line) <= saved
            )

    def _open_board(self) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise UserError("--tensorboard needs its package: pip install tensorboard") from None
        # Like metrics.jsonl, it forgets what a killed run wrote beyond its checkpoint.
        folder, step = self._run.out / "tensorboard", self._run.progress.step
        self._board = SummaryWriter(str(folder), purge_step=step + 1, flush_secs=20)

    def _write(self, line: dict[str, Any]) -> None:
        if ranks.RANK == 0:
            line = {
                k: None if isinstance(v, float) and not math.isfinite(v) else v
                for k, v in line.items()
            }
            with self._metrics.open("ab") as file:
                file.write(json.dumps(line).encode() + b"\n")
        for name, value in line.items() if self._board else ():
            if name != "step" and isinstance(value, int | float):
                self._board.add_scalar(name, value, line["step"])

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Catch up with the steps so far, and leave what follows out of the throughput."""
        self._flush()
        yield
        self._clock = time.perf_counter()

    def timing(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            asked = time.perf_counter()
            batch = next(batches)
            self._waited += time.perf_counter() - asked
            self._began = _mark(self._device)
            yield batch

    def worked_alone(self) -> None:
        """From here to the end of the step, this rank's time is also that of the slowest."""
        self._worked = _mark(self._device)

    def record(
        self, update: Update, parts: list[Batch], lr: float, loss: Tensor, grad_norm: Tensor
    ) -> None:
        run, step = self._run, self._run.progress.step
        line = {"step": step, "epoch": update.epoch + 1, "lr": lr}
        problems = {row: problem for part in parts for row, problem in part.problems.items()}
        self._in_codec += sum(part.codec_seconds for part in parts)
        rows, marks = sum(len(part.rows) for part in parts), (self._began, self._worked)
        self._pending.append(
            _Step(line, torch.stack([loss, grad_norm]), update.seconds, rows, problems, marks)
        )
        if (done := run.progress.share_done(run.config)) > 0.5:  # epochs differ by an update or two
            self._bar.total = round(step / done)
        self._bar.update()
        if self._logs(step) or len(self._pending) >= _FETCH_EVERY:
            self._flush()

    def _logs(self, step: int) -> bool:
        config, progress = self._run.config, self._run.progress
        is_last = step == progress.step and progress.share_done(config) >= 1
        return step == 1 or step % config.log_every == 0 or is_last

    def _flush(self) -> None:
        """Fetch the figures of the steps so far from all ranks, then write and judge them."""
        steps, self._pending = self._pending, []
        if not steps:
            return
        figures = torch.stack([step.figures for step in steps]).tolist()  # the one wait for the GPU
        worked = sum(_seconds_between(*step.marks) for step in steps)
        mine = [(*pair, s.rows, s.problems) for pair, s in zip(figures, steps, strict=True)]
        by_rank, waits, works = zip(*ranks.gather((mine, self._waited, worked)), strict=True)
        seconds = time.perf_counter() - self._clock
        audio_seconds = sum(step.seconds for step in steps)
        self.health.timed(seconds, audio_seconds, np.array(waits), np.array(works), self._in_codec)
        self._waited, self._in_codec, self._clock = 0.0, 0.0, time.perf_counter()
        for step, *shares in zip(steps, *by_rank, strict=True):
            losses, grad_norms, rows, problems = zip(*shares, strict=True)
            loss, number = sum(losses), step.line["step"]
            self._losses += [loss] * math.isfinite(loss)
            if self._logs(number):
                real = [count - len(bad) for count, bad in zip(rows, problems, strict=True)]
                line = step.line | {"loss": loss, "grad_norm": grad_norms[0], "rows_by_rank": real}
                self._write(line | {"audio_per_second": round(audio_seconds / seconds, 1)})
            self.health.stepped(number, loss, grad_norms[0], self._scaler.get_scale() > 1)
            self._count_bad(sum(rows), dict(ChainMap(*problems)))
        speed = f"{audio_seconds / seconds:,.0f}x real time"
        self._bar.set_postfix_str(
            f"epoch {step.line['epoch']}, loss {loss:.3f}, {speed}", refresh=False
        )
        if time.monotonic() > self._next_plot:
            self._plot()
        if self.health.streak >= health.LONGEST_STREAK:
            retry = retry_command(self._run.config, "fp16" if self._scaler.is_enabled() else "")
            raise UserError(
                f"training has diverged: the {self.health.streak} updates up to step {number:,} "
                "had non-finite gradients. The last healthy checkpoint is kept. Go on from it at "
                f"a lower rate: {retry}"
            )

    def _name(self, split: str, problems: dict[int, str], outcome: str) -> None:
        for problem in self._ledger.add(split, problems) if self._ledger is not None else []:
            self._named += 1
            if self._named <= _NAMED_ROWS:
                warn(f"{problem}. {outcome} {corpus.SKIPPED} lists all such rows.")

    def _count_bad(self, rows: int, problems: dict[int, str]) -> None:
        self._name("train", problems, "It is set aside.")
        self._recent_rows += rows
        self._recent_bad += [
            (self._run.plan.index[row], problem) for row, problem in problems.items()
        ]
        self._recent_steps += 1
        if self._recent_rows < _JUDGED_ROWS or self._recent_steps < _JUDGED_STEPS:
            return
        if 2 * len(self._recent_bad) > self._recent_rows:
            if not self._run.config.shard_window:
                raise corpus.too_many_bad(self._recent_bad, self._recent_rows)
            ranks.first(lambda: corpus.probe(self._run.plan.index))  # it may be just one bad tar
        self._recent_steps, self._recent_rows, self._recent_bad = 0, 0, []

    def validated(self, scores: Scores) -> bool:
        """Report a validation, and say whether it is the best so far."""
        run, progress, valid = self._run, self._run.progress, self._run.corpus.valid
        error = scores.cer if self._cer_leads else scores.wer
        best = progress.validated(run.config, error, scores.loss)
        self._write(
            {"step": progress.step, "valid_loss": scores.loss, "wer": scores.wer, "cer": scores.cer}
        )
        self._name("valid", scores.problems, "What cannot be read counts as deletions.")
        say(
            f"step {progress.step:,}  {scores.rates(self._cer_leads)}  loss {scores.loss:.3f}"
            + "  (best)" * best
        )
        for row in np.unique(valid.rows[[len(valid.rows) // 3, 2 * len(valid.rows) // 3]]):
            say(f"    ref: {run.tokenizer.normalize(valid.index[row].text)[:90]}")
            say(f"    hyp: {scores.hypotheses[row][0].text[:90]}")
        said = sum(len(best.text) for best, *_ in scores.hypotheses.values())
        said_share = said / max(scores.counts["characters"], 1)
        loss, self._losses = sum(self._losses) / len(self._losses) if self._losses else math.nan, []
        self.health.validated(progress.step, loss, error, said_share, progress.finished(run.config))
        if not (run.out / "curves.png").exists():
            self._plot()
        return best

    def _plot(self) -> None:
        began = time.monotonic()
        if ranks.RANK == 0:
            plots.curves(self._metrics, self._run.out / "curves.png")
        self._next_plot = began + max(_PLOT_SECONDS, 100 * (time.monotonic() - began))

    def _conclude(self) -> None:
        """The last words of a run that has saved."""
        run, progress = self._run, self._run.progress
        if self._ledger:
            say(
                f"{len(self._ledger):,} rows were left out or set aside: see "
                f"{run.out / corpus.SKIPPED}"
            )
        if self.health.diverging:
            return say(
                "the last updates were not finite, so the checkpoint from before them stays."
            )
        self._plot()
        if not progress.finished(run.config):
            return say(
                f"stopped and saved after step {progress.step:,}. The same command goes on from "
                "there."
            )
        if progress.out_of_patience(run.config):
            say(f"stopped early, after {progress.stale_validations} validations with no gain.")
        if ranks.RANK == 0:
            rate = f"{'CER' if self._cer_leads else 'WER'} {progress.best_error:.2%}"
            print(
                f"finished {progress.step:,} updates. Best validation {rate}: "
                f"{run.out / checkpoint.BEST}"
            )
