"""The training loop, with DDP, mixed precision, accumulation and the schedule written out.

Try: torchrun train.py
 or: torchrun --nproc-per-node gpu train.py --train train.jsonl --out runs/mine

Shapes: B rows, S samples, T frames, F frequency bins.
"""

import flags

if __name__ == "__main__":
    flags.answer_early("train")

import copy
import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import augment
import compiling
import data
import memory
import ranks
import shards
import startup
import workers
from audio import HOP_SAMPLES, frame_count
from checkpoint import BEST, LAST, Trained
from config import Config, parse
from console import UserError, command, say
from decode import evaluate
from model import Encoder, Model, log_mels, spectrogram
from monitor import Monitor
from muon import Muon
from preview import announce
from resume import Progress
from run import Run, State
from summary import describe_batch, summarise

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MAX_GRAD_NORM = 5.0
_WEIGHT_DECAY = 0.1
_DECAY_SHARE, _LOWEST_RATE = 0.5, 0.02


def _precision(config: Config, device: torch.device) -> str:
    # A V100 or a T4 only emulates bfloat16, slowly.
    has_bf16 = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    if config.precision == "bf16" and not has_bf16:
        raise UserError("this GPU has no bfloat16. Use --precision fp16, or leave the flag out.")
    if config.precision != "auto":
        return config.precision
    return "fp32" if device.type != "cuda" else "bf16" if has_bf16 else "fp16"


def _optimizers(model: Model, config: Config) -> list[Any]:
    """Muon for the blocks' matrices, and AdamW for the rest. The loop sets each group's rate."""
    groups = defaultdict(list)
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            is_matrix = weight.ndim == 2 and (".blocks." in name or ".layers." in name)
            pretrained = bool(config.pretrained) and name.startswith("encoder.")
            decay = _WEIGHT_DECAY if weight.ndim > 1 else 0.0  # none for biases and norms
            groups[is_matrix and config.optimizer == "muon", pretrained, decay].append(weight)
    adamw: list[dict[str, Any]] = []
    muon: list[dict[str, Any]] = []
    for (for_muon, pretrained, decay), weights in groups.items():
        group = {"params": weights, "pretrained": pretrained, "weight_decay": decay}
        (muon if for_muon else adamw).append(group)
    optimizer = torch.optim.AdamW(adamw, betas=(0.9, 0.98), fused=True)
    return [optimizer, Muon(muon)] if muon else [optimizer]


def _learning_rate(config: Config, progress: Progress, pretrained: bool = False) -> float:
    """Rise over the warm-up, hold, then fall in a straight line over the second half."""
    peak, first = (config.encoder_lr, config.freeze_steps) if pretrained else (config.lr, 0)
    done = progress.share_done(config)
    if config.decay_epochs:
        done = progress.epochs_done / config.decay_epochs
    rising = max(progress.step + 1 - (first or 0), 0) / max(config.warmup_steps or 0, 1)
    falling = max((1 - done) / _DECAY_SHARE, _LOWEST_RATE)
    return (peak or 0) * min(rising, 1, falling)


def _inputs(batch: data.Batch, device: torch.device, pretrained: bool) -> tuple[Any, ...]:
    """Waveforms to augmented log-mels of the bucket's shape, on the device, in float32."""
    assert batch.draws
    waves = batch.waves.to(device, non_blocking=True)  # (B, S)
    waves, lengths = augment.apply("signal", waves, batch.sample_lengths, batch.draws)
    if pretrained:  # it hears the waveforms, and masks its own frames
        masking = partial(augment.apply, "encoder", draws=batch.draws)
        return augment.resized(waves, batch.edge * HOP_SAMPLES), lengths, masking
    # Until `tempo` has run, a row may be longer than its bucket. Few sizes mean few FFT plans.
    frames = batch.edge * max(1, math.ceil(2 * frame_count(int(lengths.max())) / batch.edge) / 2)
    power, lengths = spectrogram(augment.resized(waves, int(frames) * HOP_SAMPLES - 1), lengths)
    power, lengths = augment.apply("spectrogram", power, lengths, batch.draws)  # (B, T, F)
    features = log_mels(augment.resized(power, batch.edge), lengths)
    return augment.apply("features", features, lengths, batch.draws)


def _loss(batch: data.Batch, state: State) -> Tensor:
    """The sum over one part's real rows."""
    device, dtype = state.device, _DTYPES[state.precision]
    inputs = _inputs(batch, device, pretrained=not isinstance(state.model.encoder, Encoder))
    tokens, weights = (x.to(device, non_blocking=True) for x in (batch.tokens, batch.weights))
    with nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype):
        losses = (state.ddp or state.model)(inputs, tokens, batch.token_lengths)  # (B,)
    return (losses * weights).sum()


def _step(
    run: Run, state: State, update: data.Update, parts: list[data.Batch], monitor: Monitor
) -> None:
    """One update: accumulate over the parts, clip, step, average."""
    config, progress, model, scaler = run.config, run.progress, state.model, state.scaler
    # Dropout is reseeded for each update, so no generator's state has to be saved.
    torch.manual_seed(augment.row_keys(config.seed, progress.step, ranks.RANK)[0])
    model.encoder.frozen = progress.step < (config.freeze_steps or 0)
    loss = torch.zeros((), device=state.device)
    for part in parts:
        # Gradients are exchanged once, in the last part's backward pass.
        with state.ddp.no_sync() if state.ddp and part is not parts[-1] else nullcontext():
            # Divided by the whole update's audio, so that no split of it changes the gradient.
            part_loss = _loss(part, state) / update.seconds
            monitor.worked_alone()
            scaler.scale(part_loss * ranks.COUNT).backward()  # DDP averages, and we want the sum
        loss += part_loss.detach()

    for optimizer in state.optimizers:
        scaler.unscale_(optimizer)
    grad_norm = nn.utils.clip_grad_norm_(model.parameters(), _MAX_GRAD_NORM)
    lr = _learning_rate(config, progress)
    for optimizer in state.optimizers:
        for group in optimizer.param_groups:
            group["lr"] = _learning_rate(config, progress, group["pretrained"])
        # The optimizer skips a non-finite update itself, as an `if` here would wait for the GPU.
        # All ranks have the same gradients by now, so they skip together.
        optimizer.found_inf = (~grad_norm.isfinite()).float()
        optimizer.step()
    scaler.update()
    model.zero_grad()

    progress.advance(config, update.epoch_updates)
    with torch.no_grad():  # an average over about the last tenth of the steps so far
        weight = 10 / (progress.step + 9)
        torch._foreach_lerp_([*state.average.parameters()], [*model.parameters()], weight)
    monitor.record(update, parts, lr, loss, grad_norm)


def _loop(
    run: Run, state: State, batches: Iterator[Any], monitor: Monitor, stop: threading.Event
) -> None:
    """Step, validate and save, until the run has finished or any rank is told to stop."""
    config, progress, valid = run.config, run.progress, run.corpus.valid
    saved_at, ending = time.monotonic(), False
    while not ending:
        if not progress.validation_due:  # a resumed run may still owe one
            update, parts = next(batches)
            _step(run, state, update, parts, monitor)
        if progress.validation_due:
            with monitor.paused():
                averaged = Trained(state.average, run.tokenizer)
                scores = evaluate(averaged, valid, state.workers, stop.is_set)
                if len(scores.hypotheses) == len(valid.rows) and monitor.validated(scores):
                    run.save(state, BEST)
        overdue = time.monotonic() > saved_at + 60 * config.save_minutes
        stopping, overdue = ranks.anyone(stop.is_set(), overdue)
        ending = stopping or progress.finished(config)
        if ending or overdue or (config.save_every and progress.step % config.save_every == 0):
            with monitor.paused():
                if not monitor.health.diverging:
                    run.save(state, LAST)
            saved_at = time.monotonic()


def _train(run: Run, device: torch.device) -> None:
    config, progress, model = run.config, run.progress, run.model.to(device)
    precision = _precision(config, device)
    state = State(
        model=model,
        average=copy.deepcopy(model).eval(),
        optimizers=_optimizers(model, config),
        # Small float16 gradients would round to 0, so the loss is scaled up and they back down.
        scaler=torch.GradScaler(device.type, enabled=precision == "fp16"),
        device=device,
        precision=precision,
        workers=ranks.default_workers(device) if config.workers is None else config.workers,
    )
    announce(run.plan.entries, device)
    state.most_rows = memory.most_rows(run, lambda batch: _loss(batch, state))
    summarise(run, state)
    dataset = data.Training(run.plan, run.tokenizer, model.encoder.framing, state.most_rows)
    updates = run.plan.updates(progress.epoch, progress.number)
    if config.dry_run:
        return describe_batch(run, dataset[next(updates)][1])

    run.begin(state)
    if config.shard_window:
        updates = shards.reading_ahead(run.plan, updates)
    if ranks.LAUNCHED:  # with no `device_ids`, DDP leaves the lengths on the CPU
        state.ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
    with (
        workers.catching_signals() as stop,
        workers.loading(dataset, updates, state.workers, pin=device.type == "cuda") as batches,
        Monitor(run, state) as monitor,
    ):
        timed = monitor.timing(map(dataset.in_parts, batches))
        _loop(run, state, compiling.when_it_pays(timed, run, device), monitor, stop)


def main(argv: list[str]) -> None:
    given = parse(argv)
    torch.set_flush_denormal(True)  # numbers very near 0 make a CPU many times slower
    with ranks.joined(given.get("device")) as device, startup.opened(given) as run:
        if run.progress.finished(run.config):
            say(run.progress.nothing_to_do(run.config))
        else:
            _train(run, device)


if __name__ == "__main__":
    command(main)
