"""What a run is about to do, printed before step 1, with warnings while they are cheap to heed."""

import math

import numpy as np

import checkpoint
import health
import ranks
from audio import FRAME_RATE, SAMPLE_RATE
from console import say, warn
from data import Batch, Plan, split
from run import Run, State


def _waste(plan: Plan, most_rows: list[int]) -> tuple[float, float]:
    """The share of an epoch's computed rows that is filler, and of its frames that is padding."""
    _, _, sizes, buckets, _ = plan.epoch(0)
    shapes = zip(plan.heights, most_rows, strict=True)
    computed = np.array(
        [ranks.COUNT * math.prod(split(height, ranks.COUNT, most)) for height, most in shapes]
    )
    sample = plan.rows[:: 1 + len(plan.rows) // 1_000_000]
    real_frames = plan.frames(sample, 0, 0).mean() * len(plan.rows)
    computed_frames = (computed * plan.edges)[buckets].sum()
    return 1 - sizes.sum() / computed[buckets].sum(), 1 - real_frames / computed_frames


def _even_batch(run: Run) -> int:
    """A larger --batch-seconds that leaves little filler, judged on a sample, or 0 if none does."""
    plan, sample = run.plan, run.plan.rows[:: 1 + len(run.plan.rows) // 200_000]
    for factor in 1.25, 1.5, 2, 3, 4, 6, 8, 12, 16, 32, 64:
        seconds = math.ceil(factor * (run.config.batch_seconds or 0))
        other = Plan(plan.index, sample, plan.entries, plan.seed, seconds)
        if _waste(other, other.heights.tolist())[0] < 0.08:
            return seconds
    return 0


def summarise(run: Run, state: State) -> None:
    config, plan, most_rows, device = run.config, run.plan, state.most_rows, state.device
    parameters = sum(weight.numel() for weight in run.model.parameters())
    length = f"{config.epochs} epochs, about " if config.epochs else ""
    filler, padding = _waste(plan, most_rows)
    splits = [
        split(height, ranks.COUNT, most)
        for height, most in zip(plan.heights, most_rows, strict=True)
    ]
    micro_seconds = (
        max(rows * edge for (_, rows), edge in zip(splits, plan.edges, strict=True)) / FRAME_RATE
    )
    kind = config.pretrained or f"{config.preset} {config.encoder}"
    frame_ms = 1000 * run.model.encoder.framing.hop_samples / SAMPLE_RATE
    rate = f"{config.optimizer} at {config.lr:g}, after {config.warmup_steps:,} updates of warm-up"
    if config.pretrained:
        rate += f"; the encoder at {config.encoder_lr:g}, from update {config.freeze_steps:,} on"
    if config.decay_epochs:
        rate += f"; lowest from epoch {config.decay_epochs:g} on"
    say(
        f"model    {kind}: {config.layers} layers of width {config.width}, frames of {frame_ms:g} "
        f"ms, {config.head} head, {parameters / 1e6:.2f} M parameters\n"
        f"length   {length}{run.updates:,} updates of {config.batch_seconds:g} s; "
        f"validation every {config.valid_every:,}\n"
        f"rate     {rate}\n"
        f"batches  {len(plan.edges)} buckets, {padding:.1%} padding; {micro_seconds:.0f} s on a "
        f"device at once; accumulation up to {max(parts for parts, _ in splits)}\n"
        f"machine  {ranks.COUNT} x {device.type}, {state.precision}, {state.workers} workers each"
    )
    needed = ranks.first(lambda: checkpoint.reserve_space(run.out, parameters))
    say(f"disk     up to {needed / 1e6:,.0f} MB of checkpoints in {run.out}")
    even_batch = _even_batch(run) if filler > 0.1 else 0
    health.check_plan(
        config, run.updates, filler, even_batch, ranks.COUNT * (device.type == "cuda")
    )


def describe_batch(run: Run, batch: Batch) -> None:
    for row, problem in batch.problems.items():
        warn(run.plan.index[row].named(problem) + ".")
    say(f"dry run: read one batch of {len(batch.rows)} rows, and trained nothing.")
