"""What a run consists of, and how that goes into its folder and comes back out."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

import checkpoint
import files
import manifest
import ranks
from checkpoint import BEST, LAST, PREVIOUS, Checkpoint
from config import FORMAT, Config
from corpus import Corpus
from data import Plan
from model import Model
from resume import Progress
from text import Tokenizer


@dataclass
class State:
    """What the loop works with on this rank's device."""

    model: Model
    average: Model  # of the weights: what is validated and decoded
    optimizers: list[Any]
    scaler: torch.GradScaler
    device: torch.device
    precision: str
    workers: int
    most_rows: list[int] = field(default_factory=list)  # that fit at once, for each bucket
    ddp: DistributedDataParallel | None = None


@dataclass
class Run:
    """What is the same on every rank and every machine."""

    config: Config  # with every derived default filled in
    given: dict[str, Any]  # what the user set
    out: Path
    corpus: Corpus
    tokenizer: Tokenizer
    plan: Plan
    model: Model  # with the saved average's weights, if there is one
    progress: Progress
    training: dict[str, Any] | None  # what `save` wrote, until `begin` has restored it
    continuing: bool  # the same command again, as opposed to a first start or --resume-from
    updates: int  # in the whole run, to about 1%

    def machine(self) -> str:
        return f"{ranks.COUNT} x {next(self.model.parameters()).device.type}"

    def save(self, state: State, name: str) -> None:
        layout = getattr(self.model.encoder, "layout", None)
        weights, usual_seconds = state.average.state_dict(), self.corpus.train.usual_seconds
        saved = Checkpoint(self.config, self.tokenizer, weights, layout, usual_seconds)
        if name == LAST:
            saved.training = {
                "weights": state.model.state_dict(),
                "optimizers": [optimizer.state_dict() for optimizer in state.optimizers],
                "scaler": state.scaler.state_dict(),
                "progress": asdict(self.progress),
                "given": self.given,
                "train": self.corpus.train.identity(),
                "valid": self.corpus.valid.identity(),
                "machine": self.machine(),
                "most_rows": state.most_rows,
            }
        ranks.first(lambda: checkpoint.save(saved, self.out / name))

    def begin(self, state: State) -> None:
        """Restore what was saved, and set up the folder. Nothing in it is lost before this."""
        if self.training:
            state.model.load_state_dict(self.training["weights"])
            for optimizer, saved in zip(state.optimizers, self.training["optimizers"], strict=True):
                optimizer.load_state_dict(saved)
            if self.training["scaler"]:
                state.scaler.load_state_dict(self.training["scaler"])
            self.training = None
        ranks.first(self._write_folder)
        if not self.continuing:  # there is always a healthy checkpoint to go back to
            self.save(state, LAST)

    def _write_folder(self) -> None:
        if self.progress.step == 0:
            for name in BEST, LAST, PREVIOUS:
                (self.out / name).unlink(missing_ok=True)
        with files.replacing(self.out / "config.json") as file:
            settings = {"format": FORMAT} | asdict(self.config)
            file.write(json.dumps(settings, indent=2).encode() + b"\n")
        if not self.config.valid:
            valid = self.corpus.valid
            manifest.write(
                self.out / "valid.jsonl", (valid.index[row].fields() for row in valid.rows)
            )
