"""Training, with its processes, mixed precision, accumulation and schedule written out.

torchrun starts one process, a rank, for each GPU. Every rank runs this file with its own copy of
the model, and reads its own share of each step's global batch. Distributed data parallel (DDP)
makes their gradients equal, so the copies stay equal. A share that does not fit in memory is cut
into micro-batches, whose gradients add up (gradient accumulation).

Read `main`, `train_loop` and `train_step` in turn. What they import from `harness/` keeps a long
run safe: it holds out validation speech, logs, saves and resumes. `examples/minimal.py` trains
without it. To add a loss, edit `losses`: it is then trained on, logged and drawn.

Try: torchrun train.py
 or: torchrun --nproc-per-node gpu train.py --train train.jsonl --out runs/mine

Shapes: B utterances.
"""

from console import command
from harness.flags import parse

if __name__ == "__main__":
    command(parse)  # --help and mistakes end here, before torch takes seconds to load

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

import augment
import data
from config import Config, Settings, choose_model_size, choose_schedule, first_splice_step
from data import Batch, TrainingSet
from decode import Trained
from harness import machine, memory, ranks, scoring, signals, summary, workers
from harness.corpus import bucket_sampler, with_python_rows
from harness.loading import Transcriber, load_trained_run
from harness.models import build_model
from harness.monitor import Monitor
from harness.progress import Progress
from harness.run import Run, State, open_run
from manifest import Selection
from model import Model
from muon import Muon
from processes import LAUNCHED, RANK, WORLD_SIZE
from splice import make_aligner, splice_batch
from text import Normalizer, Tokenizer, read_rules
from threads import sharing_cores

DECAY_FRACTION = 0.5  # of the run, at its end, over which the learning rate falls
FINAL_LR_FACTOR = 0.02  # of the peak learning rate


def main(flags: list[str] | Config) -> None:
    given = parse(flags)
    # A run is a folder of checkpoints, and a corpus split into training and validation utterances.
    with process_group(given.get("device")) as device, open_run(given) as run:
        corpus, progress = run.corpus, run.progress  # at step 0, unless the run resumes
        unique = run.unique_train  # each clip counted once, which is what the defaults go by
        # There is a model to load only if the run resumes, or fine-tunes another.
        config, tokenizer, model = run.load_model(device) or new_model(run.config, unique)
        model.to(device)

        # The sampler decides each step's utterances. The length of its epochs decides the schedule.
        sampler = bucket_sampler(corpus.train, config, model)  # a `data.BucketSampler`
        epoch_steps = sampler.epoch_steps(progress.epoch)
        settings = choose_schedule(config, unique.hours, epoch_steps, run.resumes)
        sampler.ramp_epochs = settings.augment_ramp
        run.prepare(model, tokenizer, sampler)
        if progress.is_finished(settings):
            return summary.print_nothing_to_do(settings, progress)
        settings = machine.choose_precision_and_workers(settings, device)

        optimizers = make_optimizers(model, settings)
        schedulers = [make_scheduler(optimizer, settings, progress) for optimizer in optimizers]
        # Small float16 gradients would round to 0, so the scaler multiplies the loss by a large
        # number, and divides the gradients again. In any other precision it does nothing.
        scaler = torch.GradScaler(device.type, enabled=settings.precision == "fp16")
        ema = make_ema(model)
        state = State(settings, tokenizer, model, ema, optimizers, schedulers, scaler, progress)

        # Try the largest batches now, so that no later step can run out of memory.
        compute_losses = partial(summed_losses, model, settings=settings)
        micro_batch_limits = memory.find_micro_batch_limits(
            model, sampler, compute_losses, settings.micro_seconds, run.earlier_limits
        )
        dataset = TrainingSet(
            sampler, tokenizer, model.encoder.framing, micro_batch_limits,
            load=run.load_utterance, rank=RANK, world_size=WORLD_SIZE,
        )  # fmt: skip
        summary.print_summary(run, state, dataset)
        if settings.dry_run:
            return summary.print_dry_run(dataset)

        run.restore(state, dataset)  # loads the weights and optimizers of a run that resumes
        with (
            machine.speed_up(model, ema, settings, sampler),  # torch.compile, where it pays
            Monitor(settings, run.folder, sampler, progress) as monitor,
            # A DataLoader over the dataset. Each item is one step's `dataset.micro_batches(batch)`.
            workers.training_loader(dataset, progress, settings, device) as loader,
            run.guard(state),  # from here on, Ctrl-C or a failed read saves before the run ends
        ):
            train_loop(state, monitor.time_waits(loader), run, monitor)


@contextmanager
def process_group(device_name: str | None) -> Iterator[torch.device]:
    """Meet the other ranks, and give this rank's device.

    torchrun puts in the environment how many ranks there are (WORLD_SIZE), which this one is
    (RANK), which it is on its own machine (LOCAL_RANK), and the address at which they meet.
    """
    device = machine.find_training_device(device_name)  # cuda:LOCAL_RANK, if there are GPUs
    if LAUNCHED:  # by torchrun. Plain `python train.py` is one rank, with nobody to meet.
        if device.type == "cuda":
            torch.cuda.set_device(device)
        # NCCL carries tensors between GPUs, and Gloo between CPUs.
        dist.init_process_group("nccl" if machine.has_own_gpu(device) else "gloo")
    with machine.restore_state(device), ranks.connect():  # which destroys the group at the end
        yield device


def new_model(config: Config, train: Selection) -> tuple[Config, Tokenizer, Model]:
    """A tokenizer and a model to train from scratch, both of a size that suits the corpus."""
    config = choose_model_size(config, train.hours, train.column("characters").sum())
    normalize = Normalizer(
        config.normalize == "on", config.keep_chars, read_rules(config.text_rules)
    )
    learn_tokens = partial(data.new_tokenizer, train, config.tokens, config.vocab_size, normalize)
    tokenizer = ranks.on_first_rank(learn_tokens)  # which sends the result to the others
    config = replace(config, subsampling=data.choose_subsampling(config, train, tokenizer))
    torch.manual_seed(config.seed)
    # Unless a flag asks for a variant, this is Model(Encoder(...), vocab_size), from model.py.
    return config, tokenizer, build_model(config, vocab_size=len(tokenizer))


def train_loop(state: State, loader: Iterable[list[Batch]], run: Run, monitor: Monitor) -> None:
    """Step, validate and save, until the run has finished or a signal stops it."""
    model, settings, progress = state.model, state.settings, state.progress
    # With `device_ids`, DDP would move the lengths to the GPU too, so that is not given.
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True) if LAUNCHED else model
    weights, ema_weights = model.trained_weights(), state.ema.trained_weights()
    aligner = make_aligner(state.ema, settings)  # finds where the words are, for splicing

    if progress.validation_due:  # before a published model's first step, or after a stop
        validate(state, run, monitor)
        if run.save_if_due(state):
            return

    for micro_batches in loader:
        if progress.step >= first_splice_step(settings):
            # A small corpus gets new sentences, by shuffling words with their audio (splice.py).
            with mixed_precision(settings, model.device):
                micro_batches = [
                    splice_batch(batch, aligner, state.tokenizer, settings.splice)
                    for batch in micro_batches
                ]
        model.encoder.frozen = progress.step < settings.freeze_steps  # only pretrained weights wait
        # Dropout is seeded by a hash of the step, so no generator's state has to be saved.
        torch.manual_seed(augment.hash_keys(settings.seed, progress.step, RANK)[0])

        metrics = train_step(ddp, micro_batches, state.optimizers, state.scaler, settings)

        progress.advance(micro_batches[0].global_batch, settings)
        update_ema(ema_weights, weights, progress.step)
        run.record_step(state, micro_batches, metrics)
        monitor.log_step(micro_batches, metrics, state.optimizers)
        for scheduler in state.schedulers:
            scheduler.step()

        if progress.validation_due:
            validate(state, run, monitor)
        if run.save_if_due(state):  # true once the run has finished, or has been told to stop
            return


def train_step(
    model: nn.Module, micro_batches: list[Batch], optimizers: list[Optimizer],
    scaler: torch.GradScaler, settings: Settings,
) -> dict[str, Tensor]:  # fmt: skip
    """Accumulate the gradient, clip it, and step. Gives the losses and the gradient's norm."""
    metrics: dict[str, Any] = defaultdict(float)
    for batch in micro_batches:
        # DDP exchanges gradients during backward(). That is slow, so do it only in the last one.
        accumulates = isinstance(model, DistributedDataParallel) and batch is not micro_batches[-1]
        with model.no_sync() if accumulates else nullcontext():  # type: ignore[operator]
            sums = summed_losses(model, batch, settings)
            # CTC's loss grows with the audio, so take it per second. Those are the seconds of the
            # global batch, so the pieces add up to the same gradient however that batch is cut.
            seconds = batch.global_batch.seconds
            loss = torch.stack([*sums.values()]).sum() / seconds
            scaler.scale(loss * WORLD_SIZE).backward()  # DDP averages, and we want the sum
        metrics["loss"] += loss.detach()
        for name, value in sums.items():
            metrics[f"{name}_loss"] += value.detach() / seconds

    for optimizer in optimizers:
        scaler.unscale_(optimizer)
    grad_norm = nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm)
    if grad_norm.isfinite():  # all ranks have the same gradients, so they all step or all skip
        for optimizer in optimizers:
            scaler.step(optimizer)
    scaler.update()
    model.zero_grad()
    return {**metrics, "grad_norm": grad_norm}


def summed_losses(model: nn.Module, batch: Batch, settings: Settings) -> dict[str, Tensor]:
    """Each loss, summed over one micro-batch. A padding utterance has a weight of 0."""
    device = next(model.parameters()).device
    batch = batch.to(device)
    with mixed_precision(settings, device):
        named = losses(model, batch, settings)
    return {name: (by_utterance * batch.weights).sum() for name, by_utterance in named.items()}


def losses(model: nn.Module, batch: Batch, settings: Settings) -> dict[str, Tensor]:
    """Each utterance's weighted losses (B,) by name. Training lowers the sum of them all."""
    targets = batch.tokens, batch.token_lengths
    output, terms = model(
        batch.waves, batch.sample_lengths, *targets, batch.augment, batch.metadata
    )

    # Asking for the text half-way too helps the lower blocks learn (Lee and Watanabe, 2021).
    middle_share = settings.intermediate_weight if "intermediate" in terms else 0.0
    ctc_share = settings.ctc_weight if "decoder" in terms else 1.0  # --head adds a second head
    named = {"ctc": ctc_share * (1 - middle_share) * terms["ctc"]}
    if middle_share:
        named["intermediate"] = ctc_share * middle_share * terms["intermediate"]
    if "decoder" in terms:
        named["decoder"] = (1 - ctc_share) * terms["decoder"]
    return named


def mixed_precision(settings: Settings, device: torch.device) -> torch.autocast:
    """Automatic mixed precision (AMP) runs the large products in 16 bits, and the rest in 32."""
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(settings.precision)
    return torch.autocast(device.type, dtype, enabled=bool(dtype))


def make_optimizers(model: Model, settings: Settings) -> list[Optimizer]:
    """AdamW, and for the blocks' matrices perhaps Muon, which learns in fewer steps (muon.py)."""
    matrices = set(model.block_matrices() if settings.optimizer == "muon" else [])
    pretrained = set(model.pretrained_weights())

    def parameter_groups(weights: Iterable[Tensor]) -> list[dict[str, Any]]:
        """The weights that share a learning rate and a weight decay."""
        groups: dict[tuple, dict[str, Any]] = {}
        for weight in weights:
            is_pretrained = weight in pretrained
            options = {
                "lr": settings.encoder_lr if is_pretrained else settings.lr,
                "weight_decay": settings.weight_decay if weight.ndim > 1 else 0.0,  # only matrices
                "pretrained": is_pretrained,
            }
            group = groups.setdefault(tuple(options.values()), {"params": [], **options})
            group["params"].append(weight)
        return list(groups.values())

    for_muon = parameter_groups(each for each in model.trained_weights() if each in matrices)
    others = parameter_groups(each for each in model.trained_weights() if each not in matrices)
    optimizers: list[Optimizer] = [torch.optim.AdamW(others, betas=(0.9, 0.98), fused=True)]
    if for_muon:
        optimizers.append(Muon(for_muon, in_bfloat16=settings.precision == "bf16"))
    return optimizers


def make_scheduler(optimizer: Optimizer, settings: Settings, progress: Progress) -> LambdaLR:
    """The learning rate rises over the warm-up, holds, and falls in a line over the second half."""

    def lr_factor(step: int, delay: int) -> float:
        rising = max(step + 1 - delay, 0) / max(settings.warmup_steps, 1)
        done = progress.fraction_done(settings)  # not from `step`, as epochs differ in length
        if settings.decay_epochs:
            done = progress.epochs_done / settings.decay_epochs
        falling = max((1 - done) / DECAY_FRACTION, FINAL_LR_FACTOR)
        return min(rising, 1, falling)

    # Pretrained weights begin their warm-up later, once the new head has learnt a little.
    delays = [
        settings.freeze_steps if group["pretrained"] else 0 for group in optimizer.param_groups
    ]
    return LambdaLR(optimizer, [partial(lr_factor, delay=delay) for delay in delays])


def make_ema(model: Model) -> Model:
    """A copy, to hold an exponential moving average (EMA) of the weights.

    The average is less noisy than the latest weights, and makes fewer errors. So it is what
    validation and decoding use.
    """
    frozen = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
    return copy.deepcopy(model, memo=frozen).eval()  # frozen weights are shared, not copied


@torch.no_grad()
def update_ema(ema_weights: list[Any], weights: list[Any], step: int) -> None:
    """ema += share * (weights - ema). The average keeps to about the last tenth of the steps."""
    share = 10 / (step + 9)  # which is 1 at the first step
    torch._foreach_lerp_(ema_weights, weights, share)  # for all the tensors in one call


def validate(state: State, run: Run, monitor: Monitor) -> None:
    """Transcribe the held-out utterances by greedy search, count the errors, and keep the best."""
    averaged = Trained(state.ema, state.tokenizer, state.settings.head)
    results = scoring.evaluate(averaged, run.corpus.valid, run.stop.is_set, run.config.workers)
    if results:  # there are none if a signal stopped it half-way, and then it is still due
        is_best = run.keep_best(state, results)
        monitor.log_validation(results, is_best, run.corpus.valid)


def train(config: Config, rows: Iterable[Any] | None = None) -> Transcriber:
    """The same from Python. It gives the trained model, as `transcribe.load(config.out)` would.

    `rows` are dicts with `text` and `audio`, such as those of a Hugging Face dataset.
    """
    config = with_python_rows(config, rows)
    with sharing_cores(), signals.passed_on():  # Ctrl-C saves the run, and then ends the script
        main(config)
    return load_trained_run(config)


if __name__ == "__main__":
    command(main)
