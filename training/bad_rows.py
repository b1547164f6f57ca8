"""The account of every row that a run leaves out or finds bad, which is `skipped.jsonl`."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from audio import MISSING
from console import say, warn
from corpus import manifest, selection
from corpus.manifest import Row
from corpus.split import Corpus
from decode import Scores
from runtime import files, ranks
from training.folder import SKIPPED
from training.meter import Step
from training.run import Run

_JUDGED_ROWS, _JUDGED_STEPS = 200, 20  # too many are bad when half of so many in a row are
_FEWEST_ROWS = 20  # or when a run would save, and all of at least so many were bad
_NAMED_ROWS = 10  # on the screen; the file lists them all


class BadRows:
    """Each is listed once, with its file, line and reason. Only the first rank writes."""

    def __init__(self, run: Run) -> None:
        self._path, self._is_windowed = run.out / SKIPPED, bool(run.settings.shard_window)
        self._indexes = {"train": run.corpus.train.index, "valid": run.corpus.valid.index}
        self._listed = {split: np.zeros(len(index), bool) for split, index in self._indexes.items()}
        self._named, self._recent_steps, self._recent_rows = 0, 0, 0
        self._recent_bad: list[tuple[Row, str]] = []
        self._unjudged: list[Step] = []  # with bad rows, which may be signs of a lost corpus
        self._has_learnt, self._lately_bad = False, False
        ranks.first(lambda: self._open(run))

    def _open(self, run: Run) -> None:
        if not (run.continuing and self._path.exists()):
            return manifest.write(self._path, self._left_out(run.corpus))
        with self._path.open("r+b") as file:
            for line in iter(file.readline, b""):
                if not line.endswith(b"\n"):  # a kill cut it short
                    file.truncate(file.tell() - len(line))
                    break
                with suppress(ValueError, TypeError, LookupError):  # at worst, it is listed again
                    entry = json.loads(line)
                    self._listed[entry["split"]][entry["row"]] = True

    def _entry(self, split: str, number: int, reason: str) -> dict[str, Any]:
        self._listed[split][number] = True
        row = self._indexes[split][number]
        where = {"file": row.source, "line": row.line, "audio_filepath": row.path}
        return where | {"reason": row.problem or reason, "split": split, "row": number}

    def _left_out(self, corpus: Corpus) -> Iterator[dict[str, Any]]:
        for reason, rows in corpus.left_out.items():
            yield from (self._entry("train", int(row), f"is {reason}") for row in rows.rows)

    def _list(self, split: str, problems: dict[int, str], outcome: str) -> None:
        new = {row: problem for row, problem in problems.items() if not self._listed[split][row]}
        if not new or ranks.RANK != 0:
            return
        files.append(self._path, (manifest.line(self._entry(split, *item)) for item in new.items()))
        for row, problem in list(new.items())[: max(_NAMED_ROWS - self._named, 0)]:
            named = self._indexes[split][row].named(problem)
            warn(f"{named}. {outcome} {SKIPPED} lists all such rows.")
        self._named += len(new)

    def trained(self, step: Step) -> None:
        if step.problems:
            self._unjudged.append(step)
        self._has_learnt |= len(step.problems) < step.rows
        self._recent_steps += 1
        self._recent_rows += step.rows
        index = self._indexes["train"]
        self._recent_bad += [(index[row], problem) for row, problem in step.problems.items()]

    def too_few_scored(self, scores: Scores) -> str:
        """What is wrong, if most of the validation rows could not be read."""
        index = self._indexes["valid"]
        bad = [
            (index[row], why) for row, why in scores.problems.items() if row not in scores.losses
        ]
        tried = len(scores.hypotheses)
        return selection.too_many_bad(bad, tried) if 2 * len(bad) > tried else ""

    def validated(self, problems: dict[int, str]) -> None:
        self._list("valid", problems, "What cannot be read counts as deletions.")

    def _outage(self, steps: list[Step]) -> str:
        """Has the audio gone as a whole, or was it gone for a while?"""
        index = self._indexes["train"]
        if problem := selection.probe(index):
            return problem
        for step in steps:
            missing = [index[row] for row, problem in step.problems.items() if problem == MISSING]
            if 2 * len(missing) > step.rows and not selection.unreadable(missing[:20]):
                return f"{missing[0].named('was missing')} at step {step.number:,}, and is back."
        return ""

    def too_many(self, saving: bool) -> str:
        """Why the latest updates must not be kept, if so. All ranks must ask together."""
        steps, self._unjudged = self._unjudged, []
        self._lately_bad |= bool(steps)
        is_mostly_bad = any(2 * len(step.problems) > step.rows for step in steps)
        if is_mostly_bad or (saving and self._lately_bad):
            self._lately_bad = False
            if problem := ranks.first(lambda: self._outage(steps)):
                return problem
        for step in steps:
            self._list("train", step.problems, "It is set aside.")
        if saving and not self._has_learnt and self._recent_rows >= _FEWEST_ROWS:
            return selection.too_many_bad(self._recent_bad, self._recent_rows)
        if self._recent_rows < _JUDGED_ROWS or self._recent_steps < _JUDGED_STEPS:
            return ""
        bad, rows = self._recent_bad, self._recent_rows
        self._recent_steps, self._recent_rows, self._recent_bad = 0, 0, []
        if 2 * len(bad) <= rows:
            return ""
        if self._is_windowed:  # it may be just one bad tar
            return ranks.first(lambda: selection.probe(self._indexes["train"]))
        return selection.too_many_bad(bad, rows)

    def summarise(self) -> None:
        if count := sum(map(np.count_nonzero, self._listed.values())):
            say(f"{count:,} rows were left out or set aside: see {self._path}")
