"""The training loop, with its processes, mixed precision, accumulation and schedule written out.

torchrun starts one process, a rank, for each GPU. Every rank runs this file with its own copy of
the model, and reads its own share of each update. Distributed data parallel (DDP) makes their
gradients equal, so the copies stay equal. A share that does not fit in memory is cut into
micro-batches, whose gradients add up (accumulation).

Read from the top: `main` joins the ranks, `_train` builds what is needed, `_loop` decides when to
validate, save and stop, and `_step` is one update. `training/` has what surrounds them.

Try: torchrun train.py
 or: torchrun --nproc-per-node gpu train.py --train train.jsonl --out runs/mine

Shapes: B rows, S samples, U tokens.
"""

from config import Settings, parse, plateau_steps
from console import UserError, command

if __name__ == "__main__":
    command(parse)  # --help and mistakes end here, before torch takes seconds to load

import copy
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import augment
import data
from checkpoint import BEST, LAST, Trained
from data import Batch, Update
from decode import evaluate
from model import Model
from runtime import ranks, workers
from runtime.kernels import has_bfloat16, moved
from training import compiling, memory, resume, saving, startup, summary
from training.monitor import Monitor
from training.muon import Muon
from training.run import Progress, Run, State

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_MAX_GRAD_NORM = 5.0
_WEIGHT_DECAY = 0.1
_DECAY_SHARE = 0.5  # of the run, at its end, over which the learning rate falls
_LOWEST_RATE = 0.02  # of the peak
# So many updates in a row with gradients that are not finite:
_UNSAFE_STREAK = 3  # the weights are suspect, and must not replace a healthy checkpoint
_HOPELESS_STREAK = 20  # the run has diverged


def main(argv: list[str]) -> None:
    asked = parse(argv)
    torch.set_flush_denormal(True)  # numbers very near 0 make a CPU many times slower
    device = ranks.device_named(asked.get("device"))  # this rank's own GPU, if there are any
    if ranks.LAUNCHED:
        # torchrun has put in the environment how many ranks there are, which this one is, and
        # where they meet. NCCL carries tensors between GPUs, and Gloo between CPUs.
        dist.init_process_group("nccl" if ranks.has_own_gpu(device) else "gloo")
    # `startup` reads the corpus, trains the tokenizer, fills in the settings and makes the plan.
    with ranks.connected(), startup.opened(asked, device) as (run, start):
        if _finished(run.settings, start.progress):
            summary.say_nothing_to_do(run.settings, start.progress)
        else:
            _train(run, start, device)


def _train(run: Run, start: resume.Start, device: torch.device) -> None:
    settings, progress = run.settings, start.progress
    model = startup.first_model(run, start, device)
    precision = _precision(settings, device)
    frozen = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
    state = State(
        model=model,
        # An exponential moving average (EMA) of the weights is less noisy than the latest ones,
        # and makes fewer errors. It is what is validated, and what decoding uses.
        ema=copy.deepcopy(model, frozen).eval(),  # which shares the frozen weights
        optimizers=_optimizers(model, settings.optimizer, precision),
        # Small float16 gradients would round to 0. So the scaler multiplies the loss by a large
        # number, and divides the gradients by it again. In other precisions it does nothing.
        scaler=torch.GradScaler(device.type, enabled=precision == "fp16"),
        progress=progress,
        device=device,
        precision=precision,
        workers=ranks.default_workers(device) if settings.workers is None else settings.workers,
    )
    augment.announce(run.plan.entries, device)
    # Try the largest batches now, so that no later step can run out of memory.
    state.most_rows = memory.most_rows(run, state, start, lambda batch: _loss(batch, state))
    summary.summarise(run, state)

    dataset = data.Training(run.plan, run.tokenizer, model.encoder.framing, state.most_rows)
    updates = run.plan.updates(progress.epoch, progress.number)
    if settings.dry_run:
        _, batch = dataset[next(updates)]
        summary.describe_batch(run, batch)
        return
    if settings.shard_window:
        from extras.corpus_tools import shards

        updates = shards.reading_ahead(run.plan, updates)

    saving.begin(run, state, start)  # a resumed run gets its weights and its optimizers back
    if ranks.LAUNCHED:
        # With `device_ids`, DDP would move the lengths to the GPU too, so it is not given.
        state.ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
    with (
        workers.catching_signals() as stop,  # Ctrl-C, or a cluster's signal, only sets `stop`
        data.loading(dataset, updates, state.workers, device) as loaded,
        Monitor(run, state) as monitor,  # the progress bar, metrics.jsonl and warnings
    ):
        batches = monitor.meter.timing(map(dataset.in_parts, loaded))
        batches = compiling.when_it_pays(batches, run, state)
        try:
            saved = _loop(run, state, batches, monitor, stop)
        except ranks.Halt as halt:  # such as a worker's death, which does the model no harm
            if _save(run, state, monitor):
                raise UserError(f"{halt} The run is saved, and the same command goes on.") from None
            raise
    monitor.conclude(saved, _finished(settings, progress), state.best)


def _precision(settings: Settings, device: torch.device) -> str:
    """bfloat16 has the range of float32, so it is preferred to float16 where a device has it."""
    asked, has_bf16 = settings.precision, all(ranks.gather(has_bfloat16(device)))
    if asked == "bf16" and device.type == "cuda" and not has_bf16:
        raise UserError("this GPU has no bfloat16. Use --precision fp16, or leave the flag out.")
    if asked != "auto":
        return asked
    if device.type == "cuda":
        return "bf16" if has_bf16 else "fp16"
    # On a CPU, a pretrained encoder's many frozen weights would be converted anew in every step.
    return "bf16" if has_bf16 and not settings.pretrained else "fp32"


def _optimizers(model: Model, kind: str, precision: str) -> list[Optimizer]:
    """AdamW, and for the blocks' matrices perhaps Muon, which needs fewer updates to learn.

    Muon is momentum, with each matrix's update made orthogonal: equally large in all directions.
    """
    for_muon = set(model.block_matrices() if kind == "muon" else [])
    pretrained = set(model.encoder.pretrained_weights())
    alike = defaultdict(list)  # weights that share an optimizer, a rate and a decay
    for weight in model.trained_weights():
        decay = _WEIGHT_DECAY if weight.ndim > 1 else 0.0  # none for biases and norms
        alike[weight in for_muon, weight in pretrained, decay].append(weight)

    adamw_groups: list[dict[str, Any]] = []
    muon_groups: list[dict[str, Any]] = []
    for (is_for_muon, is_pretrained, decay), weights in alike.items():
        groups = muon_groups if is_for_muon else adamw_groups
        groups.append({"params": weights, "pretrained": is_pretrained, "weight_decay": decay})
    adamw = torch.optim.AdamW(adamw_groups, betas=(0.9, 0.98), fused=True)  # `_step` sets rates
    return [adamw, Muon(muon_groups, precision == "bf16")] if muon_groups else [adamw]


def _loop(
    run: Run, state: State, batches: Iterator[tuple[Update, list[Batch]]], monitor: Monitor,
    stop: threading.Event,
) -> bool:  # fmt: skip
    """Step, validate and save until the run has finished or is stopped. Was its end saved?"""
    settings, progress = run.settings, state.progress
    saved_at = time.monotonic()
    while True:
        if not progress.validation_due:  # a run that was stopped in a validation does that first
            update, micro_batches = next(batches)
            _step(settings, state, update, micro_batches, monitor)
        # Losses stay on the GPU, and are fetched only every few steps.
        if monitor.is_behind or progress.validation_due:
            _review(run, state, monitor, about_to_save=progress.validation_due)
        if progress.validation_due:
            with monitor.meter.paused():
                _validate(run, state, monitor, stop)

        # Clocks and signals differ between ranks, and a rank that acted alone would leave the
        # others waiting for it. So they vote.
        overdue = time.monotonic() > saved_at + 60 * settings.save_minutes
        stopping, overdue = ranks.anyone(stop.is_set(), overdue)
        ending = stopping or _finished(settings, progress)
        if ending or overdue or (settings.save_every and progress.step % settings.save_every == 0):
            saved = _save(run, state, monitor)
            if ending:
                return saved
            saved_at = time.monotonic()


def _step(
    settings: Settings, state: State, update: Update, micro_batches: list[Batch], monitor: Monitor
) -> None:
    """One update: accumulate the gradient, clip it, step, count, and average the weights."""
    model, scaler, progress = state.model, state.scaler, state.progress
    # Dropout is reseeded for each update, so no generator's state has to be saved.
    torch.manual_seed(augment.row_keys(settings.seed, progress.step, ranks.RANK)[0])  # their hash
    model.encoder.frozen = progress.step < settings.freeze_steps

    loss = torch.zeros((), device=state.device)
    for batch in micro_batches:
        # DDP exchanges gradients during backward(). That is slow, so do it only in the last one.
        is_last = batch is micro_batches[-1]
        with state.ddp.no_sync() if state.ddp and not is_last else nullcontext():
            # Divide by the audio of the whole update, and not of this micro-batch. The pieces then
            # add up to the same gradient however the update is cut, on any number of ranks.
            batch_loss = _loss(batch, state) / update.seconds
            monitor.meter.worked_alone()  # a time mark, by which a slow rank is found
            scaler.scale(batch_loss * ranks.COUNT).backward()  # DDP averages, and we want the sum
        loss += batch_loss.detach()

    for optimizer in state.optimizers:
        scaler.unscale_(optimizer)
    grad_norm = nn.utils.clip_grad_norm_(state.weights, _MAX_GRAD_NORM)
    # An update whose gradient is not finite must be skipped, but an `if` here would wait for the
    # GPU. Fused AdamW and our Muon skip it themselves when their `found_inf` is 1. `scaler.step`
    # would set that only in float16, so we do.
    # All ranks have the same gradients by now, so they skip together.
    found_inf = (~grad_norm.isfinite()).float()
    for optimizer in state.optimizers:
        for group in optimizer.param_groups:
            group["lr"] = _learning_rate(settings, progress, group["pretrained"])
        optimizer.found_inf = found_inf  # type: ignore[attr-defined]
        optimizer.step()
        optimizer.zero_grad()
    scaler.update()

    lr = _learning_rate(settings, progress)
    _count_step(settings, progress, update)
    with torch.no_grad():
        # ema += share * (weights - ema), for all weights at once. As the share falls, the average
        # keeps to about the last tenth of the steps so far.
        share = 10 / (progress.step + 9)
        torch._foreach_lerp_(state.ema_weights, state.weights, share)
    monitor.stepped(update, micro_batches, lr, loss, grad_norm)


def _loss(batch: Batch, state: State) -> Tensor:
    """The sum over one micro-batch."""
    waves = moved(batch.waves, state.device)  # (B, S)
    tokens = moved(batch.tokens, state.device)  # (B, U)
    weights = moved(batch.weights, state.device)  # (B,), 0 for filler
    # The features are made outside autocast: the powers of a spectrum need all of float32.
    inputs = state.model.encoder.features(waves, batch.sample_lengths, batch.augmented)
    # Automatic mixed precision (AMP) runs the large products in 16 bits, and the rest in 32.
    dtype = _DTYPES.get(state.precision)
    with torch.autocast(state.device.type, dtype) if dtype else nullcontext():
        model = state.ddp or state.model  # the wrapper must see the call, to exchange gradients
        losses = model(inputs, tokens, batch.token_lengths)  # (B,)
    return (losses * weights).sum()


def _learning_rate(settings: Settings, progress: Progress, pretrained: bool = False) -> float:
    """Rise over the warm-up, hold, then fall in a straight line over the second half."""
    peak, steps = settings.lr, progress.step + 1
    if pretrained:  # these weights begin later, and at a rate of their own
        assert settings.encoder_lr
        peak, steps = settings.encoder_lr, max(steps - settings.freeze_steps, 0)
    done = progress.share_done(settings)
    if settings.decay_epochs:
        done = progress.epochs_done / settings.decay_epochs
    rising = steps / max(settings.warmup_steps, 1)
    falling = max((1 - done) / _DECAY_SHARE, _LOWEST_RATE)
    return peak * min(rising, 1, falling)


def _count_step(settings: Settings, progress: Progress, update: Update) -> None:
    progress.step += 1
    progress.epoch_updates = update.epoch_updates
    progress.epoch, progress.number = update.epoch, update.number + 1
    if progress.number == update.epoch_updates:
        progress.epoch, progress.number = update.epoch + 1, 0
    is_last = progress.share_done(settings) >= 1
    progress.validation_due = is_last or progress.step % settings.valid_every == 0


def _review(run: Run, state: State, monitor: Monitor, about_to_save: bool) -> None:
    """Fetch the figures of the latest steps from the GPUs, and end a run that is past help."""
    monitor.catch_up()
    streak = monitor.health.non_finite_streak
    if streak >= _HOPELESS_STREAK:
        retry = resume.retry_command(run.settings, state.precision)
        raise UserError(
            f"training has diverged: the {streak} updates up to step "
            f"{state.progress.step:,} had non-finite gradients. The last healthy checkpoint is "
            f"kept. Go on from it at a lower rate: {retry}"
        )
    if problem := monitor.bad_rows.too_many(about_to_save):
        raise UserError(f"{problem} The updates that lacked their audio are not saved.")


def _save(run: Run, state: State, monitor: Monitor) -> bool:
    """Write last.pt, unless the weights are suspect."""
    _review(run, state, monitor, about_to_save=True)
    is_safe = monitor.health.non_finite_streak < _UNSAFE_STREAK
    if is_safe:
        with monitor.meter.paused():
            saving.save(run, state, LAST)
    return is_safe


def _validate(run: Run, state: State, monitor: Monitor, stop: threading.Event) -> None:
    """Score the averaged weights, and save them if they beat best.pt."""
    settings, progress, valid = run.settings, state.progress, run.corpus.valid
    scores = evaluate(Trained(state.ema, run.tokenizer), valid, interrupted=stop.is_set)
    if problem := monitor.bad_rows.too_few_scored(scores):
        raise ranks.Halt(f"validation has failed: {problem}")
    state.best = state.best or saving.score_of_best(run, state, stop.is_set)
    if len(scores.hypotheses) < len(valid.rows) or not state.best:
        return  # it was stopped half-way, and is still due
    progress.validation_due = False

    error, loss = run.judged(scores)
    _count_patience(settings, progress, error, loss)
    is_best = (error, loss) < state.best
    monitor.validated(scores, error, is_best, _finished(settings, progress))
    if is_best:
        state.best = error, loss
        saving.save(run, state, BEST)


def _count_patience(settings: Settings, progress: Progress, error: float, loss: float) -> None:
    # Until the first words come out right, only the loss can show a gain, and under a pretrained
    # encoder a new head may show none for a long time.
    no_words_yet = progress.best_error > 0.9
    gained = error < progress.best_error or (no_words_yet and loss < 0.99 * progress.best_loss)
    excused = no_words_yet and settings.pretrained and progress.step < plateau_steps(settings)
    progress.stale_validations = 0 if gained or excused else progress.stale_validations + 1
    if gained:
        progress.best_error, progress.best_loss = min(error, progress.best_error), loss


def _finished(settings: Settings, progress: Progress) -> bool:
    if progress.validation_due:
        return False
    if settings.patience and progress.stale_validations >= settings.patience:
        return True
    return progress.share_done(settings) >= 1


if __name__ == "__main__":
    command(main)
