"""What each effect of --augment costs, as a share of a step's time.

A few of the run's steps are augmented a second time, an entry at a time and by the clock. So the
other steps never wait for a GPU, and no loss changes.
"""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

import augment
from config import Settings, first_splice_step
from data import Batch, BucketSampler
from harness.progress import estimate_steps
from model import Model
from splice import make_aligner, splice_batch
from text import Tokenizer

_MEASURED_STEPS, _LEAST_PERIOD = 40, 50


class Costs:
    """Of this start's steps, on this rank."""

    def __init__(self, settings: Settings, sampler: BucketSampler) -> None:
        self._settings, self._sampler = settings, sampler
        self._period = max(estimate_steps(settings, sampler) // _MEASURED_STEPS, _LEAST_PERIOD)
        self._seconds: Counter[str] = Counter()
        self._steps, self._step_seconds = 0, 0.0
        self._audio_seconds = self._joined_seconds = 0.0
        self.begin_step()

    def begin_step(self) -> None:
        self._began = time.perf_counter()

    def end_step(self, step: int, batches: list[Batch], model: Model, tokenizer: Tokenizer) -> None:
        """`model` is one that is not training, as that would draw on dropout's generator."""
        if step % self._period or not (self._sampler.entries or self._settings.splice):
            return
        self._steps += 1
        self._step_seconds += time.perf_counter() - self._began
        durations = self._sampler.index.records["duration"]
        self._joined_seconds += durations[list(batches[0].partners)].sum()
        aligner = make_aligner(model, self._settings)
        for batch in batches:
            self._audio_seconds += durations[batch.ids].sum()
            if step > first_splice_step(self._settings):
                with self._timing("--splice", model.device):
                    splice_batch(batch, aligner, tokenizer, self._settings.splice)
            self._time_effects(batch, model)

    @contextmanager
    def _timing(self, name: str, device: torch.device) -> Iterator[None]:
        def now() -> float:
            if device.type != "cpu":
                torch.accelerator.synchronize()
            return time.perf_counter()

        began = now()
        yield
        self._seconds[name] += now() - began  # type: ignore[assignment]

    @torch.no_grad()
    def _time_effects(self, batch: Batch, model: Model) -> None:
        draws = batch.draws
        assert draws
        padding_only = replace(batch, draws=draws._replace(entries=[]))

        def timed(domain: str, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
            for entry in (each for each in draws.entries if each.domain == domain):
                with self._timing(entry.name, x.device):
                    x, lengths = augment.apply(domain, x, lengths, draws._replace(entries=[entry]))
            return padding_only.augment(domain, x, lengths)

        timed("workers", batch.waves.clone(), batch.sample_lengths)
        model.encoder.features(batch.waves.to(model.device, copy=True), batch.sample_lengths, timed)

    def report(self) -> Iterator[str]:
        if self._seconds:
            shares = (f"{x} {n / self._step_seconds:.1%}" for x, n in self._seconds.most_common())
            yield f"cost     of the time of {self._steps} steps: {', '.join(shares)}"
        if self._joined_seconds:
            added = self._joined_seconds / self._audio_seconds
            yield f"cost     join made them {added:.0%} longer"
