"""The account of every row that a run leaves out or finds bad, which is `skipped.jsonl`."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from console import say, warn
from corpus import manifest, selection
from corpus.manifest import Row
from corpus.selection import Corpus
from runtime import ranks
from training.meter import Step
from training.run import Run

SKIPPED = "skipped.jsonl"
_JUDGED_ROWS, _JUDGED_STEPS = 200, 20  # too many are bad when half of so many in a row are
_NAMED_ROWS = 10  # on the screen; the file lists them all


class BadRows:
    """Each is listed once, with its file, line and reason. Only the first rank writes."""

    def __init__(self, run: Run) -> None:
        self._path, self._is_windowed = run.out / SKIPPED, bool(run.settings.shard_window)
        self._indexes = {"train": run.corpus.train.index, "valid": run.corpus.valid.index}
        self._listed = {split: np.zeros(len(index), bool) for split, index in self._indexes.items()}
        self._named, self._recent_steps, self._recent_rows = 0, 0, 0
        self._recent_bad: list[tuple[Row, str]] = []
        ranks.first(lambda: self._open(run))

    def _open(self, run: Run) -> None:
        if not (run.continuing and self._path.exists()):
            return manifest.write(self._path, self._left_out(run.corpus))
        with self._path.open("r+b") as file:
            for line in iter(file.readline, b""):
                if not line.endswith(b"\n"):  # a kill cut it short
                    file.truncate(file.tell() - len(line))
                    break
                entry = json.loads(line)
                self._listed[entry["split"]][entry["row"] : entry["row"] + 1] = True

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
        with self._path.open("ab") as file:
            file.writelines(manifest.line(self._entry(split, *item)) for item in new.items())
        for row, problem in list(new.items())[: max(_NAMED_ROWS - self._named, 0)]:
            named = self._indexes[split][row].named(problem)
            warn(f"{named}. {outcome} {SKIPPED} lists all such rows.")
        self._named += len(new)

    def trained(self, step: Step) -> None:
        self._list("train", step.problems, "It is set aside.")
        self._recent_steps += 1
        self._recent_rows += step.rows
        index = self._indexes["train"]
        self._recent_bad += [(index[row], problem) for row, problem in step.problems.items()]

    def validated(self, problems: dict[int, str]) -> None:
        self._list("valid", problems, "What cannot be read counts as deletions.")

    def too_many(self) -> str:
        """What is wrong, if most of the latest rows were bad. All ranks must ask together."""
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
