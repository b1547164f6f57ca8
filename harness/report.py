"""What `decode.py` prints: the error rates, how sure they are, and the worst utterances."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from itertools import zip_longest
from operator import attrgetter
from typing import Any

import jiwer
import numpy as np

from console import printable
from harness.fingerprints import FingerprintSet
from harness.hold_out import History
from harness.scoring import Result, total
from text import scored_characters


def interval(
    errors: np.ndarray, sizes: np.ndarray, speakers: list[str], tail: float = 0.025
) -> list[float]:
    """Where 95% of the rates lie when the test set is drawn again at random: the bootstrap.

    One speaker's errors go together, so it is drawn by speakers too, and the wider bounds hold.
    """
    _, owners = np.unique(
        [name or f"\n{n}" for n, name in enumerate(speakers)], return_inverse=True
    )
    bounds = []
    for units in [errors, sizes], [np.bincount(owners, errors), np.bincount(owners, sizes)]:
        # Equal pairs of errors and size are drawn together, which is faster.
        kinds, counts = np.unique(units, axis=1, return_counts=True)
        draws = np.random.default_rng(0).multinomial(counts.sum(), counts / counts.sum(), 1000)
        bounds += np.quantile(
            draws @ kinds[0] / (draws @ kinds[1]).clip(1), [tail, 1 - tail]
        ).tolist()
    return [min(bounds), max(bounds)]


def _error_lines(results: list[Result], by_character: bool) -> Iterator[str]:
    """The commonest errors, and the three worst utterances with an S, D or I under each error."""
    wrong = [each for each in results if each.errors.tally(by_character)[0]]
    wrong.sort(key=lambda each: each.errors.tally(by_character)[0], reverse=True)
    confusions: Counter[str] = Counter()
    worst = []
    for place, each in enumerate(wrong):
        texts = [each.reference, each.hypothesis]
        if by_character:
            texts = [" ".join(scored_characters(text).replace(" ", "␣")) for text in texts]
        aligned = jiwer.process_words(texts[0], texts[1])
        for chunk in aligned.alignments[0]:
            expected = aligned.references[0][chunk.ref_start_idx : chunk.ref_end_idx]
            found = aligned.hypotheses[0][chunk.hyp_start_idx : chunk.hyp_end_idx]
            pairs = zip_longest(expected, found, fillvalue="*")
            confusions.update(f"{old} > {new}" for old, new in pairs if old != new)
        if place < 3:
            worst.append(
                each.row.named("has {} of {} wrong".format(*each.errors.tally(by_character)))
            )
            picture = jiwer.visualize_alignment(aligned, show_measures=False, line_width=94)
            stretches = [stretch.splitlines() for stretch in picture.split("\n\n")[1:]]
            with_errors = [lines for lines in stretches if lines and lines[-1].strip()]
            worst += (f"  {line}" for lines in with_errors[:2] for line in lines)
    if confusions:
        yield "commonest errors: " + ", ".join(f"{x} ({n})" for x, n in confusions.most_common(8))
    yield from worst


def print_report(results: list[Result], history: History, by_character: bool) -> dict[str, Any]:
    """Print the rates, how sure they are, and the worst utterances. Return the figures."""
    errors = total(results)
    counts, sizes = np.array([each.errors.tally(by_character) for each in results]).T
    low, high = interval(counts, sizes, speakers=[each.row.speaker for each in results])
    lines = [
        f"{errors.shown(by_character)}  ({errors.substitutions} substitutions, {errors.deletions} "
        f"deletions and {errors.insertions} insertions in {errors.words} words)",
        f"95% interval: {low:.2%} to {high:.2%} of the {'characters' if by_character else 'words'}",
        *_error_lines(results, by_character),
    ]
    missed = (Counter(x.reference.split()) - Counter(x.hypothesis.split()) for x in results)
    if numbers := sum(any(map(str.isdecimal, word)) for each in missed for word in each.elements()):
        lines.append(
            f"{numbers:,} of the missed words have digits. Write numbers as they are said."
        )
    known = FingerprintSet(history.trained_on)
    if trained_on := sum(each.fingerprint in known for each in results):
        count = f"{trained_on:,} of these {len(results):,} utterances"
        lines.append(f"the model trained on {count}. Their rates say nothing of new speech.")

    # A wrong transcript is unlikely even to a model that has trained on it.
    by_loss = sorted(
        (x for x in results if x.loss is not None), key=attrgetter("loss"), reverse=True
    )
    if unlikely := by_loss[: min(len(by_loss) // 10, 200 if 2 * trained_on > len(results) else 10)]:
        lines.append("least likely transcripts, by their loss for a second (--output has all):")
    for each in unlikely:
        texts = f"{each.reference[:50]!r}, recognised as {each.hypothesis[:50]!r}"
        lines.append(f"  {each.loss:6.2f}  {each.row.named(texts)}")
    print("\n".join(printable(line.rstrip()) for line in lines))
    figures = {"wer": errors.wer, "cer": errors.cer, **asdict(errors), "interval": [low, high]}
    bad_rows = sum(bool(each.row.problem) for each in results)
    is_known = trained_on or history.is_complete
    return figures | {"trained_on": trained_on if is_known else None, "bad_rows": bad_rows}
