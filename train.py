"""Training, with its processes, mixed precision, accumulation and schedule written out.

torchrun starts one process, a rank, for each GPU. Every rank runs this file with its own copy of
the model, and reads its own share of each update. Distributed data parallel (DDP) makes their
gradients equal, so the copies stay equal. A share that does not fit in memory is cut into
micro-batches, whose gradients add up (accumulation).

`main` is the whole run, from top to bottom. Below it are one update, the loss, the schedule and the
optimizers. To add a loss, edit `losses`: it is then trained on, logged and drawn.

Try: torchrun train.py
 or: torchrun --nproc-per-node gpu train.py --train train.jsonl --out runs/mine

Shapes: B rows.
"""

from config import Config, Settings, parse, plateau_steps, scheduled, settled, sized, splicing_step
from console import UserError, command

if __name__ == "__main__":
    command(parse)  # --help and mistakes end here, before torch takes seconds to load

import copy
import math
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, replace
from functools import partial, reduce
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import augment
import checkpoint
import data
import decode
import manifest
import monitor
import ranks
from checkpoint import BEST, LAST, Checkpoint, Progress, Resumable, Trained
from data import Batch, Update
from model import Model, linear
from text import Normalizer, read_rules
from threads import sharing_cores

_MAX_GRAD_NORM = 5.0
_WEIGHT_DECAY = 0.1
_MOMENTUM = 0.95  # Muon's
_DECAY_SHARE = 0.5  # of the run, at its end, over which the learning rate falls
_LOWEST_RATE = 0.02  # of the peak


def main(flags: list[str] | Config) -> None:
    asked = parse(flags)
    with ExitStack() as stack:  # all that is entered below is left when the run ends
        # The ranks. torchrun has put in the environment how many there are, which this one is, and
        # where they meet. NCCL carries tensors between GPUs, and Gloo between CPUs.
        device = ranks.device_to_train_on(asked.get("device"))  # this rank's own GPU, if any
        stack.enter_context(ranks.borrowed(device))  # torch's state is put back at the end
        if ranks.LAUNCHED:
            dist.init_process_group("nccl" if ranks.has_own_gpu(device) else "gloo")
        stack.enter_context(ranks.connected())  # a second group, for small messages

        # The folder. A run starts from nothing, or from a checkpoint (`saved`), whose optimizers
        # and position it may take too (`resumed`). `is_same_run` means that the same command goes
        # on. On a first reading, take all three as false.
        out = stack.enter_context(checkpoint.claimed(asked))
        start = checkpoint.starting_point(asked, out)
        config, saved = start.config, start.saved
        resumed = saved.training if saved else None
        progress = Progress(**resumed["progress"]) if resumed else Progress()
        augment.parse(config.augment)  # a mistake there should not wait for a large corpus
        if not config.train:
            from extras.demo import demo

            config = ranks.first(lambda: demo.prepared(start, asked, out))

        # The corpus: which rows train, and which are held out to validate.
        index = manifest.open_index(config.train, config.data_root, config.tier)
        if not start.is_same_run:
            manifest.probe(index)
        history = data.History(is_whole=not config.pretrained)
        history = saved.history_for(config) if saved else history
        kept = checkpoint.kept_split(start, index)
        corpus = data.hold_out(index, config, history, kept, start.spare)
        identity = checkpoint.identity(corpus)

        # The tokenizer and the model. `ranks.first` runs a function on one rank, for them all.
        if saved and resumed:
            tokenizer = saved.tokenizer
            model = checkpoint.restored(saved, config)
        elif config.init or config.pretrained:
            from extras.starts import fine_tuning

            config, tokenizer, model = fine_tuning.prepared(
                config, asked, saved, corpus.train, device
            )
            # Validate a published model before step 1, so that best.pt is never worse than it.
            progress.validation_due = "published" in (config.tokens, config.head)
        else:
            config = sized(config, corpus.train.hours, sum(index.characters.values()))
            rules = read_rules(config.text_rules)
            normalize = Normalizer(config.normalize == "on", config.keep_chars, rules)
            tokenizer = ranks.first(lambda: data.new_tokenizer(config, corpus.train, normalize))
            subsampling = data.subsampling_for(config, corpus.train, tokenizer)
            config = replace(config, subsampling=subsampling)
            torch.manual_seed(config.seed)
            model = checkpoint.build_model(config, len(tokenizer))
        if not start.is_same_run:  # now that it is known what a word is
            manifest.probe(index, tokenizer.normalize)
        model.to(device)
        # An exponential moving average (EMA) of the weights is less noisy than the latest ones,
        # and makes fewer errors. It is what is validated, and what decoding uses.
        frozen = {name: each for name, each in model.named_parameters() if not each.requires_grad}
        shared = {id(weight): weight for weight in frozen.values()}  # which are then not copied
        ema = copy.deepcopy(model, shared).eval()

        # The plan of batches. Its length decides the schedule, and then no choice is left open.
        assert config.batch_seconds
        entries = augment.parse(config.augment, model.encoder.domains)
        plan = data.Plan(corpus.train, entries, config.seed, config.batch_seconds)
        if config.shard_window:
            from extras.corpus_tools import windows

            plan = windows.WindowedPlan(plan, config.shard_window)
        epoch_updates = len(plan.epoch(0).starts)
        settings = settled(scheduled(config, corpus.train.hours, epoch_updates, bool(resumed)))
        plan.ramp_epochs = settings.augment_ramp
        epochs = settings.epochs or 0  # joins make them longer and longer, so count the middle one
        updates = settings.max_steps or epochs * len(plan.epoch(epochs // 2).starts)
        if progress.number:
            progress.fit_to(len(plan.epoch(progress.epoch).starts))
        is_new_validation = bool(
            resumed and resumed["corpus"]["valid"] not in (None, identity["valid"])
        )
        if is_new_validation:
            progress.forget_scores()
        if progress.is_finished(settings):
            return monitor.say_nothing_to_do(settings, progress)

        # What is saved. Its weights are the EMA's own tensors, so it is always up to date.
        current = Checkpoint(
            config=settings,
            tokenizer=tokenizer,
            weights=ema.state_dict(),
            layout=model.encoder.layout,
            frozen=list(frozen),
            usual_seconds=float(np.quantile(corpus.train.sample(10_000).column("duration"), 0.9)),
            history=corpus.history,
            code=checkpoint.this_code(),
        )

        # The machine's own choices, which are made anew at each start.
        earlier_machine = resumed["machine"] if resumed and start.is_same_run else None
        machine = ranks.choose_machine(device, model.encoder.width, earlier_machine)
        workers = ranks.default_workers(device) if settings.workers is None else settings.workers
        settings = replace(settings, precision=_precision(settings, device), workers=workers)

        # The optimizers. Small float16 gradients would round to 0, so the scaler multiplies the
        # loss by a large number, and divides the gradients again. Otherwise it does nothing.
        optimizers = _optimizers(model, settings)
        scaler = torch.GradScaler(device.type, enabled=settings.precision == "fp16")

        # Try the largest batches now, so that no later step can run out of memory.
        def worst_step(rows: int, edge: int) -> None:
            batch = data.worst_batch(entries, rows, edge, model.encoder.framing)
            torch.stack([*_summed_losses(model, batch, settings, device).values()]).sum().backward()

        augment.announce(entries, device)
        earlier = resumed["most_rows"] if resumed and earlier_machine == machine else []
        most_rows = ranks.most_rows(
            model, plan.edges, plan.batch_sizes, settings.micro_seconds, earlier, worst_step
        )
        held = data.Marks(corpus.history.held_marks)
        dataset = data.Training(plan, tokenizer, model.encoder.framing, most_rows, held)
        monitor.summarise(settings, corpus, dataset, model, updates, progress, machine)
        ranks.first(lambda: checkpoint.reserve_space(out, model, corpus.history))
        if settings.dry_run:
            return monitor.say_dry_run(dataset[next(plan.updates(0, 0))][1], index)

        # Resuming and saving.
        def save(name: str, training: Resumable | None = None) -> None:
            joined = plan.joins_often(epoch=max(math.ceil(progress.epochs_done) - 1, 0))
            contents = replace(current, has_heard_joins=joined, training=training)
            ranks.first(lambda: checkpoint.save(contents, out / name))

        def save_last() -> None:
            training = Resumable(
                weights=model.state_dict(),
                optimizers=[optimizer.state_dict() for optimizer in optimizers],
                scaler=scaler.state_dict(),
                progress=asdict(progress),
                given=asked,
                corpus=identity,
                split={name: torch.tensor(rows) for name, rows in corpus.split._asdict().items()},
                machine=machine,
                most_rows=most_rows,
            )
            save(LAST, training)

        if resumed:
            model.load_state_dict(resumed["weights"])
            for optimizer, state in zip(optimizers, resumed["optimizers"], strict=True):
                optimizer.load_state_dict(state)
            if resumed["scaler"]:
                scaler.load_state_dict(resumed["scaler"])
        start.saved = saved = resumed = None  # frees several copies of the weights
        ranks.first(lambda: checkpoint.set_up(out, start, current, corpus.valid, is_new_validation))
        if not start.is_same_run:  # there is always a healthy checkpoint to go back to
            save_last()

        # DDP. With `device_ids` it would move the lengths to the GPU too, so that is not given.
        wrapped: nn.Module = model
        if ranks.LAUNCHED:
            wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
        # The compiler works once for each bucket's shape, which pays only in a long run on a GPU.
        is_long = updates > 1000 * len(plan.edges)
        pays = is_long and device.type == "cuda" and not settings.pretrained
        if settings.compile == "on" or (settings.compile == "auto" and pays):
            stack.enter_context(ranks.compiled(model.encoder.blocks, len(plan.edges)))

        # Validation. A best.pt that is there may be from after the checkpoint, so it is scored.
        watch = monitor.Monitor(settings, out, corpus, progress, scaler, updates, start.is_same_run)
        stack.callback(watch.close)
        best = monitor.Score(error=math.inf, loss=math.inf)
        if ranks.first((out / BEST).exists):
            rival = checkpoint.trained(out / BEST, device)
            best = watch.score(decode.evaluate(rival, corpus.valid, workers=config.workers))
            del rival

        def validate() -> None:
            nonlocal best
            latest = Trained(ema, tokenizer, settings.head)
            results = decode.evaluate(latest, corpus.valid, stop.is_set, config.workers)
            if len(results) < len(corpus.valid.rows):
                return  # it was stopped half-way, and is still due
            score = watch.score(results)
            progress.validation_due = False
            _count_patience(settings, progress, score.error, score.loss)
            watch.validated(results, is_best=score < best, is_last=progress.is_finished(settings))
            if score < best:
                best = score
                save(BEST)

        # The loop: step, validate and save, until the run has finished or is stopped.
        stop = stack.enter_context(ranks.catching_signals())  # such as Ctrl-C, which only sets it
        jobs = plan.updates(progress.epoch, progress.number)
        loaded = stack.enter_context(data.loading(dataset, jobs, workers, device))
        batches = watch.timed(map(dataset.in_parts, loaded))
        weights, ema_weights = model.trained_weights(), ema.trained_weights()
        step = partial(_step, wrapped, weights, optimizers, scaler)
        saved_at = time.monotonic()
        try:
            while True:
                if not progress.validation_due:  # one that was stopped half-way comes first
                    update, micro_batches = next(batches)
                    if progress.step >= splicing_step(settings):
                        splice = partial(dataset.spliced, model=ema, chance=settings.splice)
                        with _mixed_precision(settings, device):
                            micro_batches = [splice(batch) for batch in micro_batches]
                    model.encoder.frozen = progress.step < settings.freeze_steps
                    lr = _learning_rate(settings, progress)
                    figures = step(update, micro_batches, settings, progress)
                    with torch.no_grad():
                        # ema += share * (weights - ema). As the share falls, the average keeps to
                        # about the last tenth of the steps so far.
                        torch._foreach_lerp_(ema_weights, weights, 10 / (progress.step + 9))
                    if progress.step % 100 == 0:  # GPUs of two kinds round apart, and would drift
                        ranks.equalise([*weights, *ema_weights])
                    watch.stepped(update, micro_batches, lr, figures)
                if progress.validation_due:
                    validate()

                # Clocks and signals differ between ranks, and a rank that acted alone would leave
                # the others waiting for it. So they vote.
                overdue = time.monotonic() > saved_at + 60 * settings.save_minutes
                stopping, overdue = ranks.anyone(stop.is_set(), overdue)
                ending = stopping or progress.is_finished(settings)
                is_due = settings.save_every and progress.step % settings.save_every == 0
                if (ending or overdue or is_due) and watch.is_healthy():
                    save_last()
                    saved_at = time.monotonic()
                if ending:
                    return watch.conclude(progress.is_finished(settings), best)
        except ranks.Halt as halt:  # such as a worker's death, which does the model no harm
            if not watch.is_healthy():
                raise
            save_last()
            raise UserError(f"{halt} The run is saved, and the same command goes on.") from None


def train(config: Config, rows: Iterable[Any] | None = None) -> decode.Recogniser:
    """The same from Python. It gives the trained model, as `decode.load(config.out)` would.

    `rows` are dicts with `text` and `audio`, such as those of a Hugging Face dataset.
    """
    if rows is not None:
        from extras.corpus import embedded

        config = replace(config, train=(*config.train, embedded.stored(rows, config.out)))
    with sharing_cores():
        main(config)
    with ranks.borrowed(ranks.CPU):  # building a model draws random weights
        return decode.load(config.out or checkpoint.DEMO_OUT, device=config.device)


def _step(
    model: nn.Module, weights: list[Tensor], optimizers: list[Optimizer], scaler: torch.GradScaler,
    update: Update, micro_batches: list[Batch], settings: Settings, progress: Progress,
) -> dict[str, Tensor]:  # fmt: skip
    """One update: accumulate the gradient, clip it, step, and count. Gives the figures to log."""
    # Dropout is reseeded for each update, so no generator's state has to be saved.
    torch.manual_seed(augment.row_keys(settings.seed, progress.step, ranks.RANK)[0])  # their hash

    figures: dict[str, Any] = defaultdict(float)
    for batch in micro_batches:
        # DDP exchanges gradients during backward(). That is slow, so do it only in the last one.
        waits = isinstance(model, DistributedDataParallel) and batch is not micro_batches[-1]
        with model.no_sync() if waits else nullcontext():  # type: ignore[operator]
            sums = _summed_losses(model, batch, settings, weights[0].device)
            # Divide by the audio of the whole update, and not of this micro-batch. The pieces then
            # add up to the same gradient however the update is cut, on any number of ranks.
            loss = torch.stack([*sums.values()]).sum() / update.seconds
            scaler.scale(loss * ranks.COUNT).backward()  # DDP averages, and we want the sum
        figures["loss"] += loss.detach()
        for name, value in sums.items():
            figures[f"{name}_loss"] += value.detach() / update.seconds

    for optimizer in optimizers:
        scaler.unscale_(optimizer)
    grad_norm = nn.utils.clip_grad_norm_(weights, _MAX_GRAD_NORM)
    # An update whose gradient is not finite must be skipped, but an `if` here would wait for the
    # GPU. Fused AdamW and our Muon skip it themselves when their `found_inf` is 1. `scaler.step`
    # would set that only in float16, so we do. All ranks have the same gradients, and agree.
    found_inf = (~grad_norm.isfinite()).float()
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = _learning_rate(settings, progress, group["pretrained"])
        optimizer.found_inf = found_inf  # type: ignore[attr-defined]
        optimizer.step()
        optimizer.zero_grad()
    scaler.update()

    progress.advance(update, settings)
    return {**figures, "grad_norm": grad_norm}


def losses(model: nn.Module, batch: Batch, settings: Settings) -> dict[str, Tensor]:
    """Each row's losses (B,) by name, with their weights. Training lowers the sum of them all."""
    targets = batch.tokens, batch.token_lengths
    heard, terms = model(
        batch.waves, batch.sample_lengths, *targets, batch.augmented, batch.written
    )

    # Asking for the text half-way too helps the lower blocks learn (Lee and Watanabe, 2021).
    middle = settings.intermediate_weight if "intermediate" in terms else 0.0
    decoder = 0.5 if "decoder" in terms else 0.0  # a second head, from --head
    named = {"ctc": (1 - decoder) * (1 - middle) * terms["ctc"]}
    if middle:
        named["intermediate"] = (1 - decoder) * middle * terms["intermediate"]
    if decoder:
        named["decoder"] = decoder * terms["decoder"]
    return named


def _summed_losses(
    model: nn.Module, batch: Batch, settings: Settings, device: torch.device
) -> dict[str, Tensor]:
    """Over one micro-batch, in which filler has a weight of 0."""
    batch = batch.to(device)
    with _mixed_precision(settings, device):
        named = losses(model, batch, settings)
    return {name: (by_row * batch.weights).sum() for name, by_row in named.items()}


def _mixed_precision(settings: Settings, device: torch.device) -> torch.autocast:
    """Automatic mixed precision (AMP) runs the large products in 16 bits, and the rest in 32."""
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(settings.precision)
    return torch.autocast(device.type, dtype, enabled=bool(dtype))


def _precision(settings: Settings, device: torch.device) -> str:
    """bfloat16 has the range of float32, so it is preferred to float16 where a device has it."""
    asked, has_bf16 = settings.precision, all(ranks.gather(ranks.has_bfloat16(device)))
    if asked == "bf16" and device.type == "cuda" and not has_bf16:
        raise UserError("this GPU has no bfloat16. Use --precision fp16, or leave the flag out.")
    if asked != "auto":
        return asked
    if device.type == "cuda":
        return "bf16" if has_bf16 else "fp16"
    # On a CPU, a pretrained encoder's many frozen weights would be converted anew in every step.
    return "bf16" if has_bf16 and not settings.pretrained else "fp32"


def _learning_rate(settings: Settings, progress: Progress, pretrained: bool = False) -> float:
    """Rise over the warm-up, hold, then fall in a straight line over the second half, to 2%."""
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


def _count_patience(settings: Settings, progress: Progress, error: float, loss: float) -> None:
    # Until the first words come out right, only the loss can show a gain, and under a pretrained
    # encoder a new head may show none for a long time.
    no_words_yet = progress.best_error > 0.9
    gained = error < progress.best_error or (no_words_yet and loss < 0.99 * progress.best_loss)
    excused = no_words_yet and settings.pretrained and progress.step < plateau_steps(settings)
    progress.stale_validations = 0 if gained or excused else progress.stale_validations + 1
    if gained:
        progress.best_error, progress.best_loss = min(error, progress.best_error), loss


def _optimizers(model: Model, settings: Settings) -> list[Optimizer]:
    """AdamW, and for the blocks' matrices perhaps Muon, which needs fewer updates to learn."""
    for_muon = set(model.block_matrices() if settings.optimizer == "muon" else [])
    pretrained = set(model.pretrained_weights())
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
    return [adamw, Muon(muon_groups, settings.precision == "bf16")] if muon_groups else [adamw]


class Muon(Optimizer):
    """Momentum, with each matrix's update made orthogonal (Jordan and others, 2024).

    It is then equally large in all directions. Matrices of one shape are stacked, so on a GPU a
    step is a few batched products, and not a loop over tensors as in `torch.optim.Muon`.
    """

    found_inf: Tensor  # when it is 1, all stays as it was, as in fused AdamW

    def __init__(self, groups: list[dict[str, Any]], in_bfloat16: bool = False) -> None:
        self._dtype = torch.bfloat16 if in_bfloat16 else torch.float32
        by_shape = [
            group | {"params": [each for each in group["params"] if each.shape == shape]}
            for group in groups
            for shape in dict.fromkeys(matrix.shape for matrix in group["params"])
        ]
        super().__init__(by_shape, {"lr": 0.0, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        healthy = 1 - self.found_inf
        directions = (self._direction(group["params"], healthy) for group in self.param_groups)
        orthogonals = _shared_out(directions, healthy.device)
        for group, orthogonal in zip(self.param_groups, orthogonals, strict=True):
            matrices, updates = group["params"], orthogonal.contiguous().float()
            # This size matches AdamW's update, so one rate serves both (Liu and others, 2025).
            size = 0.18 * max(matrices[0].shape) ** 0.5
            torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"] * healthy)
            torch._foreach_sub_(matrices, updates.mul_(group["lr"] * size * healthy).unbind())

    def _direction(self, matrices: list[Any], healthy: Tensor) -> Tensor:
        grads = torch.stack([matrix.grad for matrix in matrices]).nan_to_num_(0, 0, 0)
        state = self.state[matrices[0]]
        if not state:
            state["momentum"] = torch.zeros_like(grads)
        state["momentum"].lerp_(grads, (1 - _MOMENTUM) * healthy)
        return grads.lerp_(state["momentum"], _MOMENTUM).to(self._dtype)  # Nesterov's look ahead


# Each (a, b, c) takes a singular value s to a s + b s^3 + c s^5. Each is the closest to 1 over all
# that the one before leaves, with 3% to spare for rounding (after Amsel and others, 2025). The four
# take whatever is from 0.003 to 1 to between 0.75 and 1.25.
_PAIRS_OF_STEPS = (
    ((7.176, -19.088, 13.156), (4.02, -3.355, 0.726)),
    ((3.718, -3.004, 0.643), (2.54, -1.791, 0.395)),
)


def _factor(gram: Tensor, a: float, b: float, c: float) -> Tensor:
    """a + b G + c G^2, by which one step multiplies the matrix whose Gram matrix is G."""
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    return factor


def _orthogonalise(x: Tensor) -> Tensor:
    """Push the singular values of each matrix in (N, rows, columns) to about 1 (Newton-Schulz)."""
    if x.is_cpu and x.dtype == torch.float32:
        return torch.stack([_orthogonalise_in_float32(matrix) for matrix in x]) if len(x) else x
    if x.shape[1] > x.shape[2]:
        return _orthogonalise(x.mT).mT  # the Gram matrix of the short side is the cheap one
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    # Two steps are made on the small Gram matrix, and reach the wide one together. With more at a
    # time, the rounding errors of 16 bits, or of a GPU's TF32, would grow.
    for first, second in _PAIRS_OF_STEPS:
        gram = x @ x.mT
        factor = _factor(gram, *first)
        x = (_factor(factor @ gram @ factor, *second) @ factor) @ x
    return x


def _orthogonalise_in_float32(x: Tensor) -> Tensor:
    """The same for one matrix, in less time: with so little rounding, all four steps go together.

    `linear(a, b)` is a @ b.T, and all but `x` are symmetric.
    """
    is_tall = x.shape[0] > x.shape[1]
    x = x / (x.norm() + 1e-12)
    wide = x.T.contiguous() if is_tall else x
    gram = linear(wide, wide)
    factors: list[Tensor] = []
    for a, b, c in chain(*_PAIRS_OF_STEPS):
        if factors:
            gram = linear(linear(factors[-1], gram), factors[-1])
        factors.append(linear(gram, gram).mul_(c).add_(gram, alpha=b))
        factors[-1].diagonal().add_(a)
    product = reduce(linear, reversed(factors))  # this order rounds best
    return linear(x, product) if is_tall else linear(product, x.T)


def _shared_out(directions: Iterable[Tensor], device: torch.device) -> Iterable[Tensor]:
    """Each of them orthogonalised. All ranks have the same ones, so each works out a share."""
    if ranks.COUNT == 1 or device.type != "cpu":  # a GPU is done before the shares could be sent
        return map(_orthogonalise, directions)  # one at a time, which saves memory
    stacks = list(directions)
    by_rank = list(zip(*(x.tensor_split(ranks.COUNT) for x in stacks), strict=True))
    for share in by_rank[ranks.RANK]:
        share.copy_(_orthogonalise(share))
    for rank, shares in enumerate(by_rank):  # in one message, as each makes the ranks wait
        dist.broadcast(message := torch.cat([share.flatten() for share in shares]), rank)
        for share, sent in zip(shares, message.split([x.numel() for x in shares]), strict=True):
            share.copy_(sent.view_as(share))
    return stacks


if __name__ == "__main__":
    command(main)
