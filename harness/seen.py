"""What a score was measured on: which of its utterances the system had seen before.

Every report of a score asks here. `hold_out.py` keeps a run's own validation clear of them.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from harness.fingerprints import FingerprintSet
from harness.hold_out import History
from harness.scoring import Result

_COMMON_WORDS = 5  # any LM of the language may know a shorter sentence


class Seen(NamedTuple):
    """Counts of utterances."""

    scored: int
    by_model: int  # in training
    by_lm: int
    by_tuning: int  # of the LM's weights

    @property
    def is_flattering(self) -> bool:
        """So many that a gain over another system says nothing."""
        return 10 * max(self.by_model, self.by_lm, self.by_tuning) > self.scored

    def caveats(self) -> Iterator[str]:
        for count, what in (
            (self.by_model, "the model trained on"),
            (self.by_lm, "the LM was made from, or knows by heart,"),
            (self.by_tuning, "the LM's weights were tuned on"),
        ):
            if count:
                yield (
                    f"{what} {count:,} of these {self.scored:,} utterances. Their rates say "
                    "nothing of new speech."
                )


def is_trained_on(results: list[Result], history: History) -> list[bool]:
    known = FingerprintSet(history.trained_on)
    return [each.fingerprint in known for each in results]


def seen(
    results: list[Result], history: History, lm: Any = None, tuned_on: str | None = None
) -> Seen:
    """`tuned_on` is "these" utterances, the run's "validation" ones, or None."""
    known = [x.reference for x in results if lm and x.reference and lm.has_seen(x.reference)]
    if 2 * len(known) <= len(results):
        known = [sentence for sentence in known if len(lm.split(sentence)) >= _COMMON_WORDS]
    by_tuning = len(results) if tuned_on == "these" else 0
    if tuned_on == "validation":
        held_out = FingerprintSet(history.held_out_fingerprints)
        by_tuning = sum(each.fingerprint in held_out for each in results)
    return Seen(len(results), sum(is_trained_on(results, history)), len(known), by_tuning)
