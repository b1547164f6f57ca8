"""A run's state into its folder, and back out."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict

import torch

import checkpoint
from checkpoint import BEST, LAST, PREVIOUS, Checkpoint, Resumable
from config import FORMAT
from corpus import lineage
from decode import evaluate
from runtime import files, ranks
from training import folder, resume
from training.resume import Start
from training.run import Run, State


def machine(state: State) -> str:
    return f"{ranks.COUNT} x {state.device.type}"


def save(run: Run, state: State, name: str) -> None:
    usual_seconds = run.corpus.train.usual_seconds
    saved = Checkpoint(
        run.settings, run.tokenizer, state.ema.state_dict(), run.layout, usual_seconds
    )
    if name == LAST:
        saved.training = Resumable(
            weights=state.model.state_dict(),
            optimizers=[optimizer.state_dict() for optimizer in state.optimizers],
            scaler=state.scaler.state_dict(),
            progress=asdict(state.progress),
            given=run.asked,
            train=run.corpus.train.identity(),
            valid={"content": run.corpus.valid.content()},
            machine=machine(state),
            most_rows=state.most_rows,
            split={name: torch.tensor(rows) for name, rows in run.corpus.split._asdict().items()},
        )
    ranks.first(lambda: checkpoint.save(saved, run.out / name))


def begin(run: Run, state: State, start: Start) -> None:
    """Restore what was saved, and set up the folder. Nothing in it is lost before this."""
    if training := start.training:
        state.model.load_state_dict(training["weights"])
        for optimizer, saved in zip(state.optimizers, training["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        if training["scaler"]:
            state.scaler.load_state_dict(training["scaler"])
    ranks.first(lambda: _write_folder(run, start))
    start.saved = None  # frees several copies of the weights
    if not run.continuing:  # there is always a healthy checkpoint to go back to
        save(run, state, LAST)


def _write_folder(run: Run, start: Start) -> None:
    for name in (BEST, LAST, PREVIOUS) if start.afresh else ():
        (run.out / name).unlink(missing_ok=True)
    folder.make_room(run.out, start.in_the_way, resume.is_same_validation(run.corpus, start))
    with files.replacing(run.out / folder.CONFIG) as file:
        settings = {"format": FORMAT} | asdict(run.settings)
        file.write(json.dumps(settings, indent=2).encode() + b"\n")
    lineage.record(run.out, run.corpus, run.parent, with_valid=not run.settings.valid)


def score_of_best(
    run: Run, state: State, interrupted: Callable[[], bool]
) -> tuple[float, float] | None:
    """What a model must beat to replace the best.pt that is there. None, if this was interrupted.

    It is measured, as that file may be from after the checkpoint that the run has gone on from.
    """
    if not ranks.first((run.out / BEST).exists):
        return math.inf, math.inf
    valid = run.corpus.valid
    rival = checkpoint.trained(run.out / BEST, state.device)
    scores = evaluate(rival, valid, interrupted=interrupted)
    return run.judged(scores) if len(scores.hypotheses) == len(valid.rows) else None
