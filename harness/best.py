"""Which validation is the best so far. Two are compared only on the same utterances."""

from dataclasses import dataclass, field
from typing import Any

import manifest
from harness.scoring import Result, head_scores, mean_loss, rates, total
from heads import selection_error
from processes import Halt


def score(results: list[Result], head: str) -> tuple[float, float]:
    """Lower is better. The loss breaks a tie in the errors."""
    return selection_error(total(results).wer, head, head_scores(results)), mean_loss(results)


def refuse_unreadable(results: list[Result]) -> None:
    bad = [(each.row, each.row.problem) for each in results if not each.seconds]
    if 2 * len(bad) > len(results):
        raise Halt(f"validation has failed. {manifest.too_many_bad(bad, len(results))}")


@dataclass
class Best:
    """The validation of best.pt. An utterance that could not be read has no `seconds`."""

    results: list[Result] = field(default_factory=list)
    step: int | None = None

    def is_beaten_by(self, results: list[Result], head: str) -> bool:
        if not self.results:
            return True
        pairs = [
            (a, b) for a, b in zip(results, self.results, strict=True) if a.seconds * b.seconds
        ]
        return score([a for a, _ in pairs], head) < score([b for _, b in pairs], head)

    def has_more_than(self, results: list[Result]) -> bool:
        """Is some audio away now? That counts as deletions, which say nothing of the model."""
        pairs = zip(self.results, results, strict=False)
        return any(then.seconds and not now.seconds for then, now in pairs)

    @property
    def _read(self) -> list[Result]:
        return [each for each in self.results if each.seconds]

    def record(self) -> dict[str, Any] | None:
        return {"step": self.step} | rates(total(self._read)) if self.results else None

    def __str__(self) -> str:
        read = self._read
        shown = f"WER {total(read).wer:.2%}"
        if by_head := [f"{name} {x['wer']:.2%}" for name, x in head_scores(read).items()]:
            shown += f" ({', '.join(by_head)})"
        if len(read) < len(self.results):
            shown += f", on the {len(read):,} of {len(self.results):,} that could be read"
        return shown
