"""A run: its folder and corpus, what is saved there, and when. Nothing here calls the loop."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from tqdm import tqdm

import manifest
from config import Config, Settings
from console import UserError, say, warn
from data import Batch, BucketSampler, TrainingSet
from harness import checkpoint, demo, fine_tuning, ranks, scoring
from harness.agreement import require_same_corpus, require_same_settings
from harness.best import Best, refuse_unreadable, score
from harness.checkpoint import Checkpoint, Resumable
from harness.code import this_code
from harness.corpus import open_corpus, parse_augment
from harness.costs import Costs
from harness.decoded import KeepDecoded
from harness.fingerprints import FingerprintSet, distinct
from harness.folder import lock_folder, set_up
from harness.health import Health
from harness.hold_out import History, hold_out, load_unless_held_out
from harness.layout import BEST, LAST
from harness.loading import load_model
from harness.machine import choose_threads
from harness.progress import Progress
from harness.recall import history_of
from harness.result import Status, write_result
from harness.scoring import Result, head_scores, total
from harness.signals import catch_signals
from harness.skipped import Skipped
from harness.start import (
    corpus_identity,
    kept_split,
    refuse_idle_settings,
    refuse_losing_case,
    refuse_other_sources,
    source_samples,
    starting_point,
)
from model import Model
from processes import RANK, Halt
from text import Tokenizer


@dataclass
class State:
    """All that training changes, and that a checkpoint brings back."""

    settings: Settings
    tokenizer: Tokenizer
    model: Model
    ema: Model
    optimizers: list[Optimizer]
    schedulers: Sequence[LRScheduler]
    scaler: torch.GradScaler
    progress: Progress


class _Read(NamedTuple):
    """What one rank read for one step."""

    utterances: int
    fingerprints: dict[int, np.ndarray]  # of all that it learnt from, by id
    problems: dict[int, str]


@contextmanager
def open_run(given: dict[str, Any]) -> Iterator["Run"]:
    """From the settings that the user gave. Within this, no other run can use the folder."""
    require_same_settings(given)
    with lock_folder(given) as folder:
        yield Run(given, folder)


class Run:
    """Every rank has one and calls it alike, in the order of these methods."""

    def __init__(self, given: dict[str, Any], folder: Path) -> None:
        self.folder, self._asked = folder, given
        self._start = start = starting_point(given, folder)
        config, saved = start.config, start.saved
        self.resumes = bool(saved and saved.training)  # its own checkpoint, or --resume-from's
        self.progress = saved.progress if saved else Progress()
        parse_augment(config.augment)  # a mistake there should not wait for a large corpus
        if not config.train:
            config = ranks.on_first_rank(lambda: demo.prepare(start, given, folder))
        self.config = config

        index = open_corpus(config.train, config.data_root, config.tier)
        require_same_corpus("--train", index)
        if not start.is_same_run:
            manifest.probe(index)
        if not saved and "normalize" not in given:
            refuse_losing_case(index)
        history = history_of(saved, config) if saved else History(is_complete=not config.pretrained)
        self.corpus = hold_out(index, config, history, kept_split(start, index), start.spare)
        require_same_corpus("the validation set", self.corpus.valid.index)
        # The defaults follow these, as listing a clip twice gives the model no more to learn from.
        self.unique_train = self.corpus.train if self.resumes else distinct(self.corpus.train)
        held_out = FingerprintSet(self.corpus.history.held_out_fingerprints)
        self.load_utterance = KeepDecoded(partial(load_unless_held_out, held_out=held_out))
        self._identity = corpus_identity(self.corpus)

        self.stop = threading.Event()
        self.earlier_limits: list[int] = []  # of its micro-batches, on this same machine
        self._best = Best()
        self._pending: list[_Read] = []

    def load_model(self, device: torch.device) -> tuple[Config, Tokenizer, Model] | None:
        """That of a checkpoint or a published model. None for a run from scratch."""
        config, saved = self.config, self._start.saved
        if saved and self.resumes:
            return config, saved.tokenizer, checkpoint.restore_model(saved, config)
        if not (config.init or config.pretrained):
            return None
        config, tokenizer, model = fine_tuning.prepare(
            config, self._asked, saved, self.unique_train, device
        )
        # A model that can already write is validated before step 1, so best.pt is never worse.
        if saved:
            is_whole = (saved.config.head, saved.tokenizer.model) == (config.head, tokenizer.model)
        else:
            is_whole = "published" in (config.tokens, config.head)
        self.progress.validation_due = is_whole
        return config, tokenizer, model

    def prepare(self, model: Model, tokenizer: Tokenizer, sampler: BucketSampler) -> None:
        """Check the transcripts, and fit a checkpoint's position to this corpus and machine."""
        start, progress = self._start, self.progress
        stored = start.saved.training if start.saved else None
        refuse_idle_settings(self._asked, model)
        if not start.is_same_run:  # now that it is known what a word is
            manifest.probe(sampler.index, tokenizer.normalize)
        if progress.number:
            progress.fit_to(sampler.epoch_steps(progress.epoch))
        self._identity["sources"] = source_samples(sampler.entries, model.device)
        if stored and start.is_same_run:
            earlier_sources = stored["corpus"].get("sources", [])
            refuse_other_sources(earlier_sources, self._identity["sources"], self.folder)
        earlier_valid = stored["corpus"]["valid"] if stored else None
        self._is_new_validation = earlier_valid not in (None, self._identity["valid"])
        if self._is_new_validation:
            progress.forget_scores()
        earlier_machine = stored["machine"] if stored and start.is_same_run else None
        self.machine = choose_threads(model.device, model.encoder.width, earlier_machine)
        if stored and earlier_machine == self.machine:
            self.earlier_limits = stored["most_rows"]

    def restore(self, state: State, dataset: TrainingSet) -> None:
        """Load what a checkpoint has of the state, and set up the folder, unchanged until now."""
        start, corpus = self._start, self.corpus
        if start.saved and start.saved.training:
            _load_state(state, start.saved.training)
        first_errors = start.saved and start.saved.first_errors
        first_errors = first_errors if self.resumes and not self._is_new_validation else None
        by_head = start.saved.by_head if start.saved and self.resumes else {}
        if state.model.decoder and not by_head:  # any scores so far are of CTC alone
            state.progress.forget_scores()
        start.saved = None  # frees several copies of the weights
        self._dataset, self._saved_at = dataset, time.monotonic()
        # The precision and the workers are stored as they were asked for, to be chosen anew.
        given = self.config
        self._checkpoint = Checkpoint(
            config=replace(state.settings, precision=given.precision, workers=given.workers),
            tokenizer=state.tokenizer,
            weights=state.ema.state_dict(),  # the EMA's own tensors, so always up to date
            layout=state.model.encoder.layout,
            frozen=[name for name, x in state.model.named_parameters() if not x.requires_grad],
            usual_seconds=float(np.quantile(corpus.train.sample(10_000).column("duration"), 0.9)),
            history=corpus.history,
            code=this_code(),
            first_errors=first_errors or None,
            by_head=by_head,
        )
        arguments = self.folder, start, self._checkpoint, corpus.valid, self._is_new_validation
        ranks.on_first_rank(lambda: set_up(*arguments))
        if not start.is_same_run:  # there is always a healthy checkpoint to go back to
            self._save_last(state)
        self._health = Health(state.settings, self.folder, corpus.train.index)
        self._skipped = Skipped(self.folder, corpus, start.is_same_run)
        self._costs = Costs(state.settings, dataset.sampler)
        self._step_0_at = time.monotonic() - state.progress.seconds

    @contextmanager
    def guard(self, state: State) -> Iterator[None]:
        """Within this, a signal only sets `stop`, and a failure to read is saved before it ends."""
        if ranks.on_first_rank((self.folder / BEST).exists):  # it may be from after the checkpoint
            self._score_best(state.model.device)
        self._write_result("running")
        with catch_signals() as self.stop:
            try:
                yield
            except BaseException as error:
                with suppress(UserError, OSError):  # such as the full disk that has ended the run
                    self._write_result("failed")
                if not (isinstance(error, Halt) and self._may_save()):
                    raise
                self._save_last(state)  # after such as a worker's death, which does no harm
                raise UserError(
                    f"{error} The run is saved, and the same command resumes it."
                ) from None

    def record_step(
        self, state: State, micro_batches: list[Batch], metrics: dict[str, Tensor]
    ) -> None:
        """Note what was trained on and what was skipped, and end a run that is past help."""
        state.progress.seconds = time.monotonic() - self._step_0_at
        if state.progress.step % 100 == 0:  # GPUs of two kinds round differently, and would drift
            ranks.broadcast([*state.model.trained_weights(), *state.ema.trained_weights()])
        self._costs.end_step(state.progress.step, micro_batches, state.ema, state.tokenizer)
        metadata, problems = dict(micro_batches[0].partners), {}
        for batch in micro_batches:
            for number, own, problem in zip(
                batch.ids, batch.metadata, batch.problems, strict=False
            ):
                if problem:
                    problems[number] = problem
                else:
                    metadata[number] = own
        fingerprints = {number: each["fingerprint"] for number, each in metadata.items()}
        count = sum(len(batch.ids) for batch in micro_batches)
        self._pending.append(_Read(count, fingerprints, problems))
        if state.progress.step % 10 == 0 or state.progress.validation_due:
            self._gather_records()
        self._health.check_gradient(state.progress.step, metrics, state.scaler)

    def keep_best(self, state: State, results: list[Result]) -> bool:
        """Count a validation, and save best.pt if it is the best so far."""
        refuse_unreadable(results)
        progress, head = state.progress, state.settings.head
        progress.seconds = time.monotonic() - self._step_0_at
        self._checkpoint.by_head = head_scores(results)
        is_short = self._best.has_more_than(results)
        progress.count_validation(state.settings, *score(results, head), is_short)
        if progress.step == 0:
            self._checkpoint.first_errors = asdict(total(x for x in results if x.seconds))
        numbered = zip(self.corpus.valid.ids.tolist(), results, strict=True)
        problems = ((number, each.row.problem) for number, each in numbered if each.row.problem)
        self._skipped.add("valid", problems, "What cannot be read counts as deletions.")
        if is_best := self._best.is_beaten_by(results, head):
            self._best = Best(results, progress.step)
            self._save(BEST)
        self._write_result("running")
        return is_best

    def save_if_due(self, state: State) -> bool:
        """Gives whether the run has ended: it has finished, or a signal has stopped it."""
        settings, progress = state.settings, state.progress
        # Clocks and signals differ between ranks, and a rank that acted alone would leave the
        # others waiting for it. So they vote.
        is_overdue = time.monotonic() > self._saved_at + 60 * settings.save_minutes
        is_stopped, is_overdue = ranks.any_rank(self.stop.is_set(), is_overdue)
        has_ended = is_stopped or progress.is_finished(settings)
        is_due = settings.save_every and progress.step % settings.save_every == 0
        if (has_ended or is_overdue or is_due) and self._may_save():
            self._save_last(state)
        if has_ended:
            self._conclude(settings)
        self._costs.begin_step()
        return has_ended

    def _gather_records(self) -> None:
        if not self._pending:
            return
        history, by_rank, self._pending = self.corpus.history, ranks.gather(self._pending), []
        for reads in zip(*by_rank, strict=True):  # one step's
            problems: dict[int, str] = {}
            for read in reads:
                problems |= read.problems
                for number, found in read.fingerprints.items():
                    history.trained_on[number - history.slots] = found[:6]
            self._health.count_utterances(sum(read.utterances for read in reads), problems)
            if problems:
                self._skipped.add("train", problems.items(), "It is skipped.")
        self._health.check_utterances(self.progress)

    def _may_save(self) -> bool:
        self._gather_records()
        return self._health.may_save

    def _score_best(self, device: torch.device) -> None:
        best = load_model(self.folder / BEST, device)
        trained, workers = best.recogniser.trained, self.config.workers
        results = scoring.evaluate(trained, self.corpus.valid, worker_count=workers)
        refuse_unreadable(results)
        self._best = Best(results, best.step)

    def _write_result(self, status: Status) -> None:
        write_result(self.folder, status, self.progress.step, self._best.record())

    def _save(self, name: str, training: Resumable | None = None) -> None:
        sampler, epoch = self._dataset.sampler, max(math.ceil(self.progress.epochs_done) - 1, 0)
        sample = sampler.ids[:: 1 + len(sampler.ids) // 10_000]
        joins_often = np.mean(sampler.partners(sample, epoch, sampler.clock(epoch)) >= 0) > 0.1
        contents = replace(self._checkpoint, trained_on_joins=bool(joins_often), training=training)
        contents.step = self.progress.step
        ranks.on_first_rank(lambda: checkpoint.save(contents, self.folder / name))

    def _save_last(self, state: State) -> None:
        training = Resumable(
            weights=state.model.state_dict(),
            optimizers=[optimizer.state_dict() for optimizer in state.optimizers],
            scaler=state.scaler.state_dict(),
            progress=checkpoint.to_stored(state.progress),
            given=self._asked,
            corpus=self._identity,
            split=checkpoint.to_stored(self.corpus.split),
            machine=self.machine,
            most_rows=list(self._dataset.micro_batch_limits),
        )
        self._save(LAST, training)
        self._saved_at = time.monotonic()

    def _conclude(self, settings: Settings) -> None:
        progress = self.progress
        self._skipped.print_count()
        for line in self._costs.report():
            say(line)
        status: Status = "finished" if progress.is_finished(settings) else "stopped"
        self._write_result(status if self._health.may_save else "failed")
        if not self._health.may_save:
            say("the last steps were not finite, so the checkpoint from before them stays.")
        elif not progress.is_finished(settings):
            say(f"stopped and saved after step {progress.step:,}. The same command resumes it.")
        elif RANK == 0:
            if progress.fraction_done(settings) < 1:
                say(f"stopped early, after {progress.stale_validations} validations with no gain.")
            best = f"Best validation {self._best}: {self.folder / BEST}"
            tqdm.write(f"finished {progress.step:,} steps. {best}")
            if self._best.step == 0:
                warn(
                    f"no step did better than step 0, so {BEST} is the model that this run started "
                    "from, unchanged. Give more data, or a lower learning rate."
                )


def _load_state(state: State, stored: Resumable) -> None:
    """The weights and the optimizers' moments are loaded, and the schedulers are run again.

    Learning rates and the like are never loaded. They follow from this start's settings, which may
    have another --lr or a greater length, and so any scheduler resumes with nothing stored for it.
    """
    state.model.load_state_dict(stored["weights"])
    if stored["scaler"]:
        state.scaler.load_state_dict(stored["scaler"])
    fresh = [optimizer.state_dict() for optimizer in state.optimizers]
    ours, theirs = (
        [[group["params"] for group in each["param_groups"]] for each in optimizers]
        for optimizers in (fresh, stored["optimizers"])
    )
    if ours != theirs:
        raise UserError(
            "the checkpoint has other optimizers than this code makes. Resume it with the code "
            "that saved it, or take only its weights: --init, with another --out."
        )
    for optimizer, own, saved in zip(state.optimizers, fresh, stored["optimizers"], strict=True):
        optimizer.load_state_dict(own | {"state": saved["state"]})
    for scheduler in state.schedulers:
        if isinstance(scheduler, LambdaLR):  # which has no memory, so it can leap
            scheduler.last_epoch = state.progress.step - 1
        while scheduler.last_epoch < state.progress.step:
            scheduler.step()
