"""skipped.jsonl: each utterance that a run leaves out is listed once, with its reason."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

import manifest
from console import say, warn
from harness import ranks
from harness.curves import read_lines
from harness.hold_out import Corpus
from harness.layout import SKIPPED
from processes import RANK


class Skipped:
    """Every rank has one and calls it alike. Only the first rank's writes."""

    def __init__(self, folder: Path, corpus: Corpus, is_same_run: bool) -> None:
        self._path = folder / SKIPPED
        self._indexes = {"train": corpus.train.index, "valid": corpus.valid.index}
        self._listed = {name: np.zeros(len(index), bool) for name, index in self._indexes.items()}
        self._shown = 0
        ranks.on_first_rank(lambda: self._open(corpus, is_same_run))

    def _open(self, corpus: Corpus, is_same_run: bool) -> None:
        listed = read_lines(self._path, "row") if is_same_run else []
        manifest.write(self._path, listed)
        for entry in listed:
            with suppress(LookupError):
                self._listed[entry["split"]][entry["row"]] = True
        for reason, rows in corpus.left_out.items():
            self.add("train", ((number, f"is {reason}") for number in rows.ids.tolist()))

    def add(self, split: str, problems: Iterable[tuple[int, str]], outcome: str = "") -> None:
        """Each is listed once. With an `outcome`, the first ten are shown too."""

        def entries() -> Iterator[dict[str, Any]]:
            for number, problem in problems:
                if not self._listed[split][number]:
                    self._listed[split][number], row = True, self._indexes[split][number]
                    self._shown += bool(outcome)
                    if outcome and self._shown <= 10:
                        warn(
                            f"{row.named(problem)}. {outcome} {SKIPPED} lists all such utterances."
                        )
                    where = {"file": row.source, "line": row.line, "audio_filepath": row.path}
                    yield where | {"reason": row.problem or problem, "split": split, "row": number}

        if RANK == 0:
            manifest.append(self._path, entries())

    def print_count(self) -> None:
        if count := sum(map(np.count_nonzero, self._listed.values())):
            say(f"{count:,} utterances were left out or skipped: see {self._path}")
