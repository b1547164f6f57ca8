"""A run's state into its folder, and back out."""

import json
from dataclasses import asdict

import checkpoint
from checkpoint import BEST, LAST, PREVIOUS, Checkpoint, Resumable
from config import FORMAT
from corpus import manifest
from runtime import files, ranks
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
            valid=run.corpus.valid.identity(),
            machine=machine(state),
            most_rows=state.most_rows,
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
    start.saved = None  # frees several copies of the weights
    ranks.first(lambda: _write_folder(run, state))
    if not run.continuing:  # there is always a healthy checkpoint to go back to
        save(run, state, LAST)


def _write_folder(run: Run, state: State) -> None:
    if state.progress.step == 0:
        for name in BEST, LAST, PREVIOUS:
            (run.out / name).unlink(missing_ok=True)
    with files.replacing(run.out / "config.json") as file:
        settings = {"format": FORMAT} | asdict(run.settings)
        file.write(json.dumps(settings, indent=2).encode() + b"\n")
    if not run.settings.valid:
        valid = run.corpus.valid
        manifest.write(run.out / "valid.jsonl", (valid.index[row].fields() for row in valid.rows))
