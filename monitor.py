"""What a run shows: its summary, the bar, metrics.jsonl, the curves, bad rows and warnings.

Reading a loss after every step would make the loop wait for the GPU each time. So the figures stay
there, and are fetched every few steps. Each warning names a remedy and comes once. A healthy run
gets none.
"""

import json
import math
import shlex
import statistics
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

import console
import manifest
import ranks
from checkpoint import BEST, CURVES, LAST, METRICS, SKIPPED, Progress
from config import PRESETS, Settings, flag, plateau_steps, splicing_step
from console import ProgressBar, UserError, say, warn
from data import Batch, Corpus, Training, Update
from decode import Result, mean_loss, total
from manifest import Index
from model import FRAME_RATE, SAMPLE_RATE, Model
from text import Tokenizer, is_unspaced

_T = TypeVar("_T")
_FEW_UPDATES = 300
_BUSY_SECONDS = 60  # of audio for one GPU in an update; with less, launching kernels takes the time
# So many updates in a row with gradients that are not finite:
_UNSAFE_STREAK = 3  # the weights are suspect, and must not replace a healthy checkpoint
_HOPELESS_STREAK = 20  # the run has diverged


# Before step 1: what the run is about to do, with warnings while they are cheap to heed.


def _say_corpus(corpus: Corpus, tokenizer: Tokenizer, kind: str) -> None:
    train, valid, normalize = corpus.train, corpus.valid, tokenizer.normalize
    say(f"train    {train}")
    for reason, rows in corpus.left_out.items():
        say(f"dropped  {rows}: {reason}, such as {rows.index[rows.rows[0]].named('')}".rstrip())
    how = ""
    if len(corpus.split.valid) and np.isin(valid.column("speaker"), corpus.history.speakers).all():
        how = f", held out of --train ({len(set(valid.column('speaker')))} whole speakers)"
    elif np.isin(corpus.split.valid[:1], corpus.split.held).any():
        how = ", held out of --train (not by speaker, so expect a higher WER on new voices)"
    say(f"valid    {valid}{how}")
    removed = normalize.removed(train.index.characters)
    removal = f"; normalisation removes {removed} (see --keep-chars)" if removed else ""
    say(f"text     {len(tokenizer)} {kind} tokens{removal}")
    if (tags := train.index.meta["tags"]) and normalize.is_tag("["):
        say(f"tags     {tags:,} in brackets, such as [noise] or <unk>, are left out of the text")
    for remark, is_common in normalize.remarks([row.text for row in train.sample(2000)]):
        say(f"warning: {remark}" if is_common else f"text     {remark}")
    for name, rows in ("--train", train), ("--valid", valid):
        tokenizer.warn_of_unknown(rows.index.characters, name)


def waste(dataset: Training, number: int = 0) -> tuple[float, float]:
    """The share of an epoch's computed rows that is filler, and of its frames that is padding."""
    plan, epoch = dataset.plan, dataset.plan.epoch(number)
    computed = ranks.COUNT * np.prod([dataset.split(n) for n in range(len(plan.edges))], axis=1)
    sample = plan.rows[:: 1 + len(plan.rows) // 1_000_000]
    real_frames = plan.frames(sample, number, plan.clock(number)).mean() * len(plan.rows)
    filler = 1 - epoch.sizes.sum() / computed[epoch.buckets].sum()
    return filler, 1 - real_frames / (computed * plan.edges)[epoch.buckets].sum()


def summarise(
    settings: Settings, corpus: Corpus, dataset: Training, model: Model, updates: int,
    progress: Progress, machine: str,
) -> None:  # fmt: skip
    _say_corpus(corpus, dataset.tokenizer, settings.tokens)
    if progress.step:
        say(f"resuming after step {progress.step:,}")
    kind = settings.pretrained or settings.encoder
    if settings.preset and PRESETS[settings.preset][:2] == (settings.layers, settings.width):
        kind = f"{settings.preset} {kind}"
    millions = sum(weight.numel() for weight in model.parameters()) / 1e6
    frame_ms = 1000 * model.encoder.framing.hop_samples / SAMPLE_RATE
    length = f"{settings.epochs} epochs, about " if settings.epochs else ""
    edges, (filler, padding) = dataset.plan.edges, waste(dataset, (settings.epochs or 0) // 2)
    counts, sizes = np.array([dataset.split(bucket) for bucket in range(len(edges))]).T
    say(
        f"model    {kind}: {settings.layers} layers of width {settings.width}, frames of "
        f"{frame_ms:g} ms, {settings.head} head, {millions:.2f} M parameters, "
        f"dropout {settings.dropout:g}\n"
        f"length   {length}{updates:,} updates of {settings.batch_seconds:g} s; "
        f"validation every {settings.valid_every:,}\n"
        f"rate     {settings.optimizer} at {settings.lr:g}, after {settings.warmup_steps:,} "
        "updates of warm-up\n"
        f"batches  {len(edges)} buckets, {padding:.1%} padding; "
        f"{max(sizes * edges) / FRAME_RATE:.0f} s on a device at once; "
        f"accumulation up to {max(counts)}\n"
        f"machine  {machine}, {settings.precision}, {settings.workers} workers each"
    )
    if updates > (first := splicing_step(settings)):
        say(f"splice   {settings.splice:g}, from step {first:,}, when the loss will rise a little")

    if settings.warmup_steps > updates / 2:
        warn(
            f"the warm-up takes {settings.warmup_steps:,} of the run's {updates:,} updates, so the "
            f"rate stays low. Use --warmup-steps {updates // 10}, or train longer."
        )
    if settings.freeze_steps >= updates:
        warn("the run ends before --freeze-steps, so only the head will learn. Lower it.")
    if updates < _FEW_UPDATES and not (settings.init or settings.pretrained):
        warn(
            f"{updates:,} updates are too few to learn real speech from nothing. Raise --epochs or "
            "--max-steps, or lower --batch-seconds."
        )
    if filler > 0.1:  # with five rows for each rank, about a tenth is left over
        enough = math.ceil(5 * ranks.COUNT * np.median(edges) / FRAME_RATE)
        remedy = f"Try --batch-seconds {enough}" if ranks.COUNT > 1 else "Use more data"
        warn(f"{filler:.0%} of the rows computed are filler, which teaches nothing. {remedy}.")
    each_seconds = settings.batch_seconds / ranks.COUNT
    if ranks.COUNT > 1 and machine.endswith("cuda") and each_seconds < _BUSY_SECONDS:
        warn(
            f"each GPU gets {each_seconds:.0f} s of an update, too little to keep it busy. Use "
            f"fewer, or --batch-seconds {2 * _BUSY_SECONDS * ranks.COUNT} if the corpus is large."
        )


def say_dry_run(batch: Batch, index: Index) -> None:
    for row, problem in batch.problems.items():
        warn(index[row].named(problem) + ".")
    say(f"dry run: read one batch of {len(batch.rows)} rows, and trained nothing.")


def say_nothing_to_do(settings: Settings, progress: Progress) -> None:
    limit = "epochs" if settings.epochs else "max_steps"
    remedy = f"A larger {flag(limit if progress.share_done(settings) >= 1 else 'patience')}"
    say(
        f"the run finished at step {progress.step:,}, so this trained nothing. {remedy} extends it."
    )


# During the run.


class Score(NamedTuple):
    """Of a validation. Lower is better, and the loss breaks a tie in the errors."""

    error: float
    loss: float


class _Share(NamedTuple):
    """What one rank did in one update."""

    figures: dict[str, Any]
    rows: np.ndarray
    marks: dict[int, np.ndarray]  # of all that it learnt from, by row
    problems: dict[int, str]


class Monitor:
    """Every rank has one and calls it alike. Only the first rank's writes."""

    def __init__(
        self, settings: Settings, out: Path, corpus: Corpus, progress: Progress,
        scaler: torch.GradScaler, updates: int, is_same_run: bool,
    ) -> None:  # fmt: skip
        self.settings, self.out, self.corpus, self.progress = settings, out, corpus, progress
        self._scaler = scaler
        self._by_character = is_unspaced(corpus.train.index.characters)  # no words to count
        self._bar = ProgressBar(updates, progress.step)
        self._warned: set[str] = set()
        self._pending: list[tuple[dict[str, Any], float, _Share]] = []  # a line, seconds, our share
        self._began = self._drawn = time.monotonic()
        self._waited = 0.0
        self._timings: list[tuple[float, float, float]] = []  # seconds, of audio, and of waiting
        self._speeds: list[float] = []
        self._losses: list[list[float]] = [[]]  # in training, between validations
        self._valid_losses: deque[float] = deque(maxlen=4)
        self._non_finite_streak = 0
        self._recent: deque[tuple[int, dict[int, str]]] = deque(maxlen=20)  # rows, and bad ones
        self._indexes = {"train": corpus.train.index, "valid": corpus.valid.index}
        self._listed = {name: np.zeros(len(index), bool) for name, index in self._indexes.items()}
        self._named = 0
        self._board: Any = None
        ranks.first(lambda: self._open(is_same_run))

    def _open(self, is_same_run: bool) -> None:
        """A killed run wrote lines beyond its checkpoint, and perhaps half of one."""
        saved = self.progress.step, not self.progress.validation_due
        lines = read_lines(self.out / METRICS, "step")
        manifest.write(self.out / METRICS, (x for x in lines if (x["step"], "wer" in x) <= saved))

        listed = read_lines(self.out / SKIPPED, "row") if is_same_run else []
        manifest.write(self.out / SKIPPED, listed)
        for entry in listed:
            with suppress(LookupError):
                self._listed[entry["split"]][entry["row"]] = True
        for reason, rows in self.corpus.left_out.items():
            self._list("train", ((row, f"is {reason}") for row in rows.rows.tolist()))
        if self.settings.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(self.out / "tensorboard", purge_step=saved[0] + 1)

    def close(self) -> None:
        self._bar.close()
        if self._board:
            self._board.close()

    def _append(self, name: str, lines: Iterable[dict[str, Any]]) -> None:
        with console.filling(self.out / name), (self.out / name).open("ab") as file:
            file.writelines(map(manifest.line, lines))

    def _log(self, line: dict[str, Any]) -> None:
        if ranks.RANK != 0:
            return
        for name, value in line.items():
            if isinstance(value, float) and not math.isfinite(value):
                line[name] = None  # JSON has no infinity
            elif self._board and name != "step" and isinstance(value, int | float):
                self._board.add_scalar(name, value, line["step"])
        self._append(METRICS, [line])

    def _list(self, split: str, problems: Iterable[tuple[int, str]], outcome: str = "") -> None:
        """Each row goes into skipped.jsonl once. With an `outcome`, the first ten are shown too."""

        def entries() -> Iterator[dict[str, Any]]:
            for number, problem in problems:
                if not self._listed[split][number]:
                    self._listed[split][number], row = True, self._indexes[split][number]
                    self._named += bool(outcome)
                    if outcome and self._named <= 10:
                        warn(f"{row.named(problem)}. {outcome} {SKIPPED} lists all such rows.")
                    where = {"file": row.source, "line": row.line, "audio_filepath": row.path}
                    yield where | {"reason": row.problem or problem, "split": split, "row": number}

        if ranks.RANK == 0:
            self._append(SKIPPED, entries())

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warn(message)

    def timed(self, batches: Iterator[_T]) -> Iterator[_T]:
        """The same batches, with the wait for each one timed."""
        while True:
            asked = time.monotonic()
            if not self._pending:  # so validating and saving are left out of the speed
                self._began, self._waited = asked, 0.0
            batch = ranks.each(lambda: next(batches))  # no rank begins a step that another cannot
            self._waited += time.monotonic() - asked
            yield batch

    def _logs(self, step: int) -> bool:
        is_last = step == self.progress.step and self.progress.share_done(self.settings) >= 1
        return step == 1 or step % self.settings.log_every == 0 or is_last

    def stepped(
        self, update: Update, batches: list[Batch], lr: float, figures: dict[str, Tensor]
    ) -> None:
        rows = np.concatenate([batch.rows for batch in batches])
        own = zip(rows.tolist(), np.concatenate([batch.marks for batch in batches]), strict=False)
        marks = {row: mark for row, mark in own if mark[0]} | batches[0].partner_marks
        problems = {row: problem for batch in batches for row, problem in batch.problems.items()}
        step, done = self.progress.step, self.progress.share_done(self.settings)
        line = {"step": step, "epoch": update.epoch + 1, "lr": lr}
        self._pending.append((line, update.seconds, _Share(figures, rows, marks, problems)))
        if done > 0.5:  # epochs differ by an update or two
            self._bar.total = round(step / done)
        self._bar.update()
        if len(self._pending) >= 10 or self._logs(step) or self.progress.validation_due:
            self._catch_up()

    def _catch_up(self) -> None:
        """Fetch the figures of the latest steps from all ranks, and end a run that is past help."""
        if not self._pending:
            return
        lines, seconds, mine = zip(*self._pending, strict=True)
        self._pending = []
        values = torch.stack([value for share in mine for value in share.figures.values()])
        fetched = iter(values.tolist())  # the one wait
        for share in mine:
            share.figures.update({name: next(fetched) for name in share.figures})
        by_rank, waits = zip(*ranks.gather((mine, self._waited)), strict=True)
        elapsed = time.monotonic() - self._began
        speed, step = sum(seconds) / elapsed, self.progress.step

        for line, *shares in zip(lines, *by_rank, strict=True):
            for share in shares:
                line |= {name: line.get(name, 0) + value for name, value in share.figures.items()}
            line["grad_norm"] = shares[0].figures["grad_norm"]  # which all ranks have alike
            line["rows_by_rank"] = [len(share.rows) - len(share.problems) for share in shares]
            self._account(line, shares)
            shown = f"epoch {line['epoch']}, loss {line['loss']:.3f}, {speed:,.0f}x real time"
            if self._logs(line["step"]):
                self._log(line | {"audio_per_second": round(speed, 1)})
        self._bar.set_postfix_str(shown, refresh=False)
        self._watch_speed(elapsed, sum(seconds), max(waits))
        if time.monotonic() > self._drawn + 30:
            self._draw()
        if self._non_finite_streak >= _HOPELESS_STREAK:
            raise UserError(
                f"training has diverged: the {self._non_finite_streak} updates up to step "
                f"{step:,} had non-finite gradients. The last healthy checkpoint is "
                f"kept. Go on from it at a lower rate: {self._retry_command()}"
            )
        is_whole_run = self.progress.share_done(self.settings) >= 1 and len(self._recent) == step
        if len(self._recent) == self._recent.maxlen or is_whole_run:
            index = self.corpus.train.index
            bad = [(index[row], why) for _, each in self._recent for row, why in each.items()]
            tried = sum(count for count, _ in self._recent)
            if 2 * len(bad) > tried and self.settings.shard_window:  # it may be just one bad tar
                self._recent.clear()
                manifest.probe(index)
            elif 2 * len(bad) > tried:
                message = manifest.too_many_bad(bad, tried)
                raise UserError(f"{message}\nThe updates since the last checkpoint are not saved.")

    def _account(self, line: dict[str, Any], shares: list[_Share]) -> None:
        """For one update: the rows that were heard, those that were bad, and its health."""
        history = self.corpus.history
        for share in shares:
            for row, mark in share.marks.items():
                history.heard[row - history.slots] = mark
        problems = {row: problem for share in shares for row, problem in share.problems.items()}
        self._recent.append((sum(len(share.rows) for share in shares), problems))
        if problems:
            self._list("train", problems.items(), "It is set aside.")
        if line["step"] == splicing_step(self.settings):
            self._losses = [[]]  # spliced rows are harder, which is no sign of being stuck
        if is_finite := math.isfinite(line["loss"]):
            self._losses[-1].append(line["loss"])
        if math.isfinite(line["grad_norm"]):
            self._non_finite_streak = 0
        elif not (is_finite and self._scaler.get_scale() > 1):  # else float16 is finding its scale
            self._non_finite_streak += 1
            self._warn_once(
                "non-finite",
                f"the gradient of step {line['step']:,} was not finite, so all ranks skipped that "
                "update. A few do no harm. If they go on, lower --lr or raise --precision.",
            )

    def _watch_speed(self, *timing: float) -> None:
        self._timings.append(timing)  # type: ignore[arg-type]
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

    def _retry_command(self) -> str:
        words = ["plainasr", "train"] if console.installed else ["python", sys.argv[0]]
        if ranks.LAUNCHED:
            script = ["-m", *words] if console.installed else words[1:]
            words = ["torchrun", "--nproc-per-node", str(ranks.LOCAL_COUNT), *script]
        words += ["--resume-from", str(self.out / LAST), "--out", f"{self.out}-retry"]
        for name in "lr", "encoder_lr":
            if rate := getattr(self.settings, name):
                words += [flag(name), f"{rate / 4:.2g}"]
        return shlex.join(words + ["--precision", "fp32"] * (self.settings.precision == "fp16"))

    def is_healthy(self) -> bool:
        """May the weights replace the last checkpoint?"""
        self._catch_up()
        return self._non_finite_streak < _UNSAFE_STREAK

    def score(self, results: list[Result]) -> Score:
        bad = [(each.row, each.row.problem) for each in results if not each.seconds]
        if 2 * len(bad) > len(results):
            raise ranks.Halt(f"validation has failed. {manifest.too_many_bad(bad, len(results))}")
        return Score(total(results).rate(self._by_character), mean_loss(results))

    def validated(self, results: list[Result], is_best: bool, is_last: bool) -> None:
        settings, step = self.settings, self.progress.step
        errors, loss = total(results), mean_loss(results)
        self._log({"step": step, "valid_loss": loss, "wer": errors.wer, "cer": errors.cer})
        numbered = zip(self.corpus.valid.rows.tolist(), results, strict=True)
        problems = ((number, each.row.problem) for number, each in numbered if each.row.problem)
        self._list("valid", problems, "What cannot be read counts as deletions.")
        mark = "  (best)" if is_best else ""
        say(f"step {step:,}  {errors.shown(self._by_character)}  loss {loss:.3f}{mark}")
        for place in sorted({len(results) // 3, 2 * len(results) // 3}):
            say(f"    ref: {results[place].reference[:90]}")
            say(f"    hyp: {results[place].hypothesis[:90]}")

        # Is it learning?
        means = [statistics.fmean(each or [math.nan]) for each in self._losses[-4:]]
        self._losses = [*self._losses[-3:], []]
        on_plateau = step < plateau_steps(settings)
        is_blank = sum(len(each.hypothesis) for each in results) < 0.05 * errors.characters
        self._valid_losses.append(loss)  # it may still fall, as the augmentation makes rows harder
        is_level = (len(x) > 3 and x[-1] > 0.98 * x[0] for x in (means, self._valid_losses))
        is_stuck = all(is_level)
        name = "encoder_lr" if settings.train_layers else "lr"
        lower = f"{flag(name)} {getattr(settings, name) / 10:.2g}"
        remedy = f"The likely cause is too high a rate: try {lower}."
        if step < _FEW_UPDATES:
            remedy = f"The run may just be too short. If a longer one is no better, try {lower}."
        has_new_head = settings.pretrained and "published" not in (settings.tokens, settings.head)
        if on_plateau and has_new_head:  # which may be silent for a long time
            if is_blank and is_last:
                say("the run ended on fine-tuning's opening plateau. Extend it: raise its length.")
        elif is_blank and (is_last or not on_plateau):
            message = f"the output is still all blank after {step:,} updates. {remedy}"
            self._warn_once("blank", message)
        elif is_stuck and not on_plateau and errors.rate(self._by_character) > 0.8:
            self._warn_once(
                "stalled",
                f"the loss has stopped falling, with most words wrong. {remedy} If that does not "
                "help, see that the transcripts belong to their audio, and try --augment none.",
            )

    def _draw(self) -> None:
        if ranks.RANK == 0:
            began, leading = time.monotonic(), "cer" if self._by_character else "wer"
            curves(read_lines(self.out / METRICS, "step"), self.out / CURVES, leading)
            self._drawn = began + 50 * (time.monotonic() - began)  # a long run's take longer

    def conclude(self, is_finished: bool, best: Score) -> None:
        """A run's last words."""
        progress = self.progress
        if count := sum(map(np.count_nonzero, self._listed.values())):
            say(f"{count:,} rows were left out or set aside: see {self.out / SKIPPED}")
        self._draw()
        if not self.is_healthy():
            say("the last updates were not finite, so the checkpoint from before them stays.")
        elif not is_finished:
            say(f"stopped and saved after step {progress.step:,}. The same command goes on.")
        elif ranks.RANK == 0:
            if progress.share_done(self.settings) < 1:
                say(f"stopped early, after {progress.stale_validations} validations with no gain.")
            rate = f"{'CER' if self._by_character else 'WER'} {best.error:.2%}"
            print(f"finished {progress.step:,} updates. Best validation {rate}: {self.out / BEST}")


def read_lines(path: Path, number: str) -> list[dict[str, Any]]:
    """Those that have this whole `number`. No model is at stake in one that is damaged."""
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError, TypeError, LookupError):
            if type((line := json.loads(text))[number]) is int:
                lines.append(line)
    return lines


def curves(lines: list[dict[str, Any]], picture: Path, leading: str = "wer") -> None:
    """From the lines of metrics.jsonl, with every named loss. `leading` chooses the best point."""
    from matplotlib.figure import Figure  # slow to import, and not needed before step 1

    def series(name: str) -> np.ndarray:
        pairs = [(x["step"], x[name]) for x in lines if isinstance(x.get(name), int | float)]
        return np.array(pairs, float).reshape(-1, 2).T

    figure = Figure(figsize=(10, 6.5))  # fitting a layout would double the time
    margins = {"left": 0.07, "right": 0.98, "top": 0.94, "bottom": 0.08, "hspace": 0.25}
    loss, error, rate, speed = figure.subplots(2, 2, sharex=True, gridspec_kw=margins).flat
    for name in dict.fromkeys(name for x in lines for name in x if name.endswith("loss")):
        steps, values = series(name)
        if name == "valid_loss":
            loss.plot(steps, values, "k.-", label="validation")
        elif len(values):  # smoothed, by the mean over a 40th of the run
            window = np.ones(len(values) // 40 + 1) / (len(values) // 40 + 1)
            smooth = np.convolve(steps, window, "valid"), np.convolve(values, window, "valid")
            loss.plot(*smooth, label=name, linewidth=2 if name == "loss" else 0.8)
    for name in "wer", "cer":
        steps, rates = series(name)
        error.plot(steps, 100 * rates, ".-", label=name.upper())
        if name == leading and len(rates):
            step, lowest = steps[rates == rates.min()][-1], rates.min()
            error.plot(step, 100 * lowest, "k*", ms=11, label=f"best: {lowest:.1%}", clip_on=False)
    rate.plot(*series("lr"))
    speed.plot(*series("audio_per_second"))
    loss.set_title("loss for a second of audio")
    error.set_title("validation errors, %")
    rate.set(title="learning rate", xlabel="step")
    speed.set(title="seconds of audio a second", xlabel="step")
    for axes in error, rate, speed:
        axes.set_ylim(bottom=0)
    for axes in (loss, error) if lines else ():
        axes.legend(loc="best")
    with console.output(picture) as file:
        figure.savefig(file, format="png")
