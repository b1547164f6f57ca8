"""What a run is about to do, printed before step 1, with warnings while they are cheap to heed."""

import math

import numpy as np

import checkpoint
from audio import FRAME_RATE, SAMPLE_RATE
from config import PRESETS, Settings, flag
from console import say, warn
from data import Batch, Plan, split
from runtime import ranks
from training import health
from training.run import Progress, Run, State


def _waste(plan: Plan, most_rows: list[int]) -> tuple[float, float]:
    """The share of an epoch's computed rows that is filler, and of its frames that is padding."""
    _, _, sizes, buckets, _ = plan.epoch(0)
    shapes = zip(plan.batch_sizes, most_rows, strict=True)
    computed = np.array(
        [ranks.COUNT * math.prod(split(size, ranks.COUNT, most)) for size, most in shapes]
    )
    sample = plan.rows[:: 1 + len(plan.rows) // 1_000_000]
    real_frames = plan.frames(sample, 0, 0).mean() * len(plan.rows)
    computed_frames = (computed * plan.edges)[buckets].sum()
    return 1 - sizes.sum() / computed[buckets].sum(), 1 - real_frames / computed_frames


def _even_batch(run: Run) -> int:
    """A larger --batch-seconds that leaves little filler, judged on a sample, or 0 if none does."""
    plan, sample = run.plan, run.plan.rows[:: 1 + len(run.plan.rows) // 200_000]
    for factor in 1.25, 1.5, 2, 3, 4, 6, 8, 12, 16, 32, 64:
        seconds = math.ceil(factor * run.settings.batch_seconds)
        other = Plan(plan.index, sample, plan.entries, plan.seed, seconds)
        if _waste(other, other.batch_sizes.tolist())[0] < 0.08:
            return seconds
    return 0


def _rates(settings: Settings) -> str:
    shown = f"{settings.optimizer} at {settings.lr:g}, "
    shown += f"after {settings.warmup_steps:,} updates of warm-up"
    if settings.pretrained and settings.train_layers != 0:
        shown += f"; the encoder at {settings.encoder_lr:g}, "
        shown += f"from update {settings.freeze_steps:,} on"
    if settings.decay_epochs:
        shown += f"; lowest from epoch {settings.decay_epochs:g} on"
    return shown


def summarise(run: Run, state: State) -> None:
    settings, plan, most_rows, device = run.settings, run.plan, state.most_rows, state.device
    if state.progress.step:
        say(f"resuming after step {state.progress.step:,}")
    parameters = sum(weight.numel() for weight in state.model.parameters())
    frozen = parameters - sum(weight.numel() for weight in state.model.trained_weights())
    length = f"{settings.epochs} epochs, about " if settings.epochs else ""
    filler, padding = _waste(plan, most_rows)
    splits = [
        split(size, ranks.COUNT, most)
        for size, most in zip(plan.batch_sizes, most_rows, strict=True)
    ]
    micro_seconds = (
        max(rows * edge for (_, rows), edge in zip(splits, plan.edges, strict=True)) / FRAME_RATE
    )
    kind = settings.pretrained or settings.encoder
    if settings.preset and PRESETS[settings.preset][:2] == (settings.layers, settings.width):
        kind = f"{settings.preset} {kind}"
    if settings.streaming:
        kind += ", streaming"
    frame_ms = 1000 * state.model.encoder.framing.hop_samples / SAMPLE_RATE
    say(
        f"model    {kind}: {settings.layers} layers of width {settings.width}, frames of "
        f"{frame_ms:g} ms, {settings.head} head, {parameters / 1e6:.2f} M parameters, "
        f"dropout {settings.dropout:g}\n"
        f"length   {length}{run.updates:,} updates of {settings.batch_seconds:g} s; "
        f"validation every {settings.valid_every:,}\n"
        f"rate     {_rates(settings)}\n"
        f"batches  {len(plan.edges)} buckets, {padding:.1%} padding; {micro_seconds:.0f} s on a "
        f"device at once; accumulation up to {max(parts for parts, _ in splits)}\n"
        f"machine  {ranks.COUNT} x {device.type}, {state.precision}, {state.workers} workers each"
    )
    if run.layout and settings.train_layers is not None:
        say(
            f"trains   {(parameters - frozen) / 1e6:.2f} M parameters, with the top "
            f"{settings.train_layers} of {run.layout['num_hidden_layers']} pretrained layers "
            "(--train-layers)"
        )
    needed = ranks.first(lambda: checkpoint.reserve_space(run.out, parameters, frozen))
    say(f"disk     up to {needed / 1e6:,.0f} MB of checkpoints in {run.out}")
    even_batch = _even_batch(run) if filler > 0.1 else 0
    health.check_plan(
        settings, run.updates, filler, even_batch, ranks.COUNT * (device.type == "cuda")
    )


def describe_batch(run: Run, batch: Batch) -> None:
    for row, problem in batch.problems.items():
        warn(run.plan.index[row].named(problem) + ".")
    say(f"dry run: read one batch of {len(batch.rows)} rows, and trained nothing.")


def say_nothing_to_do(settings: Settings, progress: Progress) -> None:
    limit = "epochs" if settings.epochs else "max_steps"
    if progress.share_done(settings) < 1:
        limit = "patience"
    say(
        f"the run finished at step {progress.step:,}, so this command trained nothing. "
        f"A larger {flag(limit)} extends it."
    )
