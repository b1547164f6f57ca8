"""Before step 1: what the run is about to do, with warnings while they are cheap to heed."""

import math
from collections.abc import Sequence

import numpy as np

from config import PRESETS, Settings, first_splice_step
from config_checks import flag
from console import escaped, say, warn
from data import TrainingSet
from harness import ranks
from harness.corpus import announce, by_manifest
from harness.folder import reserve_space
from harness.progress import Progress, estimate_steps, typical_epoch
from harness.run import Run, State
from manifest import Selection
from model import FRAME_RATE, SAMPLE_RATE
from text import Tokenizer

FEW_STEPS = 300
_BUSY_SECONDS = 60  # of audio for one GPU in a step; with less, launching kernels takes the time


def _print_sources(train: Selection, weights: Sequence[float]) -> None:
    if not (parts := by_manifest(train)):
        return
    seconds = train.column("duration") * (np.array(weights)[train.manifests] if weights else 1)
    for name, places in list(parts.items())[:20]:
        share = seconds[places].sum() / seconds.sum()
        say(f"         {train.where(places)}, {share:.1%} of an epoch: {escaped(name)}")


def _print_corpus(run: Run, tokenizer: Tokenizer, settings: Settings) -> None:
    corpus, kind = run.corpus, settings.tokens
    train, valid, normalize = corpus.train, corpus.valid, tokenizer.normalize
    is_repeated = len(run.unique_train.ids) < len(train.ids)
    say(f"train    {train}" + f", of which {run.unique_train} are distinct" * is_repeated)
    _print_sources(train, settings.train_weights)
    for reason, rows in corpus.left_out.items():
        say(f"dropped  {rows}: {reason}, such as {rows.index[rows.ids[0]].named('')}".rstrip())
    how = ""
    if len(corpus.split.valid) and np.isin(valid.column("speaker"), corpus.history.speakers).all():
        how = f", held out of --train ({len(set(valid.column('speaker')))} whole speakers)"
    elif np.isin(corpus.split.valid[:1], corpus.split.held_out).any():
        how = ", held out of --train (not by speaker, so expect a higher WER on new voices)"
    elif valid.index is not train.index:
        how = f", from {', '.join(map(escaped, valid.index.meta['manifests'][:3]))}"
    say(f"valid    {valid}{how}")
    if silent := np.count_nonzero(train.column("characters") == 0):
        say(f"silence  {silent:,} utterances have an empty transcript, and train as no speech")
    removed = normalize.removed(train.index.characters)
    removal = f"; normalisation removes {removed} (see --keep-chars)" if removed else ""
    say(f"text     {len(tokenizer)} {kind} tokens{removal}")
    if (tags := train.index.meta["tags"]) and normalize.is_tag("["):
        say(f"tags     {tags:,} in brackets, such as [noise] or <unk>, are left out of the text")
    for remark, is_common in normalize.remarks([row.text for row in train.sample(2000)]):
        say(f"warning: {remark}" if is_common else f"text     {remark}")
    for name, rows in ("--train", train), ("--valid", valid):
        tokenizer.warn_of_unknown(rows.index.characters, name)


def waste(dataset: TrainingSet, number: int = 0) -> tuple[float, float]:
    """The share of an epoch's batches that is padding utterances, and that is padding frames."""
    sampler, epoch = dataset.sampler, dataset.sampler.epoch(number)
    computed = dataset.world_size * np.prod(
        [dataset.accumulation(n) for n in range(len(sampler.boundaries))], axis=1
    )
    sample = epoch.order[:: 1 + len(epoch.order) // 1_000_000]
    speech_frames = sampler.frames(sample, number, sampler.clock(number)).mean() * len(epoch.order)
    padding_share = 1 - epoch.sizes.sum() / computed[epoch.buckets].sum()
    return padding_share, 1 - speech_frames / (computed * sampler.boundaries)[epoch.buckets].sum()


def print_summary(run: Run, state: State, dataset: TrainingSet) -> None:
    """It also refuses a run whose checkpoints would not fit on the disk."""
    settings, model, progress, machine = state.settings, state.model, state.progress, run.machine
    steps = estimate_steps(settings, dataset.sampler)
    announce(dataset.sampler.entries, model.device)
    _print_corpus(run, dataset.tokenizer, settings)
    if progress.step:
        say(f"resuming after step {progress.step:,}")
    kind = settings.pretrained or settings.encoder
    if settings.preset and PRESETS[settings.preset][:2] == (settings.layers, settings.width):
        kind = f"{settings.preset} {kind}"
    kind += ", under" if hasattr(model.encoder, "top") else ":"  # our blocks on published ones
    millions = sum(weight.numel() for weight in model.parameters()) / 1e6
    frame_ms = 1000 * model.encoder.framing.hop_samples / SAMPLE_RATE
    length = f"{settings.epochs} epochs, about " if settings.epochs else ""
    boundaries = dataset.sampler.boundaries
    padding_share, padding = waste(dataset, typical_epoch(settings, dataset.sampler))
    counts, sizes = np.array([dataset.accumulation(bucket) for bucket in range(len(boundaries))]).T
    optimizers = " and ".join(type(each).__name__ for each in state.optimizers)
    schedule = f"after {settings.warmup_steps:,} steps of warm-up"
    if others := {type(each).__name__ for each in state.schedulers} - {"LambdaLR"}:  # a fork's
        schedule = f"under {' and '.join(others)}"
    say(
        f"model    {kind} {settings.layers} layers of width {settings.width}, frames of "
        f"{frame_ms:g} ms, {settings.head} head, {millions:.2f} M parameters, "
        f"dropout {settings.dropout:g}\n"
        f"length   {length}{steps:,} steps of {settings.batch_seconds:g} s; "
        f"validation every {settings.valid_every:,}\n"
        f"lr       {settings.lr:g} for {optimizers}, {schedule}\n"
        f"batches  {len(boundaries)} buckets, {padding:.1%} padding; "
        f"{max(sizes * boundaries) / FRAME_RATE:.0f} s on a device at once; "
        f"accumulation up to {max(counts)}\n"
        f"machine  {machine}, {settings.precision}, {settings.workers} workers each"
    )
    if steps > (first := first_splice_step(settings)):
        say(f"splice   {settings.splice:g}, in more and more of the steps from {first:,} on")
    _warn_of_schedule(settings, steps)
    warn_of_waste(settings, dataset, padding_share, model.device.type)
    ranks.on_first_rank(lambda: reserve_space(run.folder, model, run.corpus.history))


def _warn_of_schedule(settings: Settings, steps: int) -> None:
    if settings.warmup_steps > steps / 2:
        warn(
            f"the warm-up takes {settings.warmup_steps:,} of the run's {steps:,} steps, so the "
            f"learning rate stays low. Use --warmup-steps {steps // 10}, or train longer."
        )
    if settings.freeze_steps >= steps:
        warn("the run ends before --freeze-steps, so only the head will learn. Lower it.")
    if steps < FEW_STEPS and not (settings.init or settings.pretrained):
        warn(
            f"{steps:,} steps are too few to learn real speech from scratch. Raise --epochs or "
            "--max-steps, or lower --batch-seconds."
        )


def warn_of_waste(
    settings: Settings, dataset: TrainingSet, padding_share: float, device_type: str
) -> None:
    world_size, boundaries = dataset.world_size, dataset.sampler.boundaries
    if padding_share > 0.1:  # with five utterances for each rank, about a tenth is left over
        enough = math.ceil(5 * world_size * np.median(boundaries) / FRAME_RATE)
        remedy = f"Try --batch-seconds {enough}" if world_size > 1 else "Use more data"
        warn(
            f"{padding_share:.0%} of the batches is padding utterances, which teach nothing. "
            f"{remedy}."
        )
    each_seconds = settings.batch_seconds / world_size
    if world_size > 1 and device_type == "cuda" and each_seconds < _BUSY_SECONDS:
        warn(
            f"each GPU gets {each_seconds:.0f} s of a step, too little to keep it busy. Use "
            f"fewer, or --batch-seconds {2 * _BUSY_SECONDS * world_size} if the corpus is large."
        )


def print_dry_run(dataset: TrainingSet) -> None:
    batch = dataset[next(dataset.sampler.batches())]
    for number, problem in zip(batch.ids, batch.problems, strict=False):
        if problem:
            warn(dataset.sampler.index[number].named(problem) + ".")
    say(f"dry run: read one batch of {len(batch.ids)} utterances, and trained nothing.")


def print_nothing_to_do(settings: Settings, progress: Progress) -> None:
    limit = "epochs" if settings.epochs else "max_steps"
    remedy = f"A larger {flag(limit if progress.fraction_done(settings) >= 1 else 'patience')}"
    say(
        f"the run finished at step {progress.step:,}, so this trained nothing. {remedy} extends it."
    )
