"""What `decode.py` prints: the error rates, how sure they are, and the worst utterances."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from itertools import groupby, zip_longest
from operator import attrgetter
from typing import Any

import jiwer
import numpy as np

import numerals
from console import printable
from harness.loading import Transcriber
from harness.scoring import Result, rates, total
from harness.seen import Seen
from heads import MOST_CER, has_learnt_ctc
from text import scored_words

_FEWEST_ERRORS = 5  # from fewer, the bootstrap gives far too narrow an interval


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


def _errors_with_digits(aligned: Any) -> int:
    """A number's words are several errors in a row, so each such run counts whole."""
    count = 0
    for is_right, chunks in groupby(aligned.alignments[0], lambda chunk: chunk.type == "equal"):
        sides = [
            (aligned.references[0][x.ref_start_idx : x.ref_end_idx],
             aligned.hypotheses[0][x.hyp_start_idx : x.hyp_end_idx])
            for x in chunks
        ]  # fmt: skip
        if not is_right and any(map(str.isdecimal, "".join(x for a, b in sides for x in a + b))):
            count += sum(max(map(len, pair)) for pair in sides)
    return count


def _error_lines(results: list[Result]) -> Iterator[str]:
    """The commonest errors, and the three worst utterances with an S, D or I under each error."""
    wrong = [each for each in results if each.errors.word_errors]
    wrong.sort(key=lambda each: each.errors.word_errors, reverse=True)
    confusions: Counter[str] = Counter()
    worst, with_digits = [], Counter[str]()  # the second by language
    for place, each in enumerate(wrong):
        aligned = jiwer.process_words(
            scored_words(each.compared[0]), scored_words(each.compared[1])
        )
        for chunk in aligned.alignments[0]:
            expected = aligned.references[0][chunk.ref_start_idx : chunk.ref_end_idx]
            found = aligned.hypotheses[0][chunk.hyp_start_idx : chunk.hyp_end_idx]
            pairs = zip_longest(expected, found, fillvalue="*")
            confusions.update(f"{old} > {new}" for old, new in pairs if old != new)
        with_digits[each.language] += _errors_with_digits(aligned)
        if place < 3:
            count = f"has {each.errors.word_errors} of {each.errors.words} wrong"
            worst.append(each.row.named(count))
            picture = jiwer.visualize_alignment(aligned, show_measures=False, line_width=94)
            stretches = [stretch.splitlines() for stretch in picture.split("\n\n")[1:]]
            with_errors = [lines for lines in stretches if lines and lines[-1].strip()]
            worst += (f"  {line}" for lines in with_errors[:2] for line in lines)
    if confusions:
        yield "commonest errors: " + ", ".join(f"{x} ({n})" for x, n in confusions.most_common(8))
    yield from worst
    for language, errors in with_digits.items():
        if errors and not numerals.can_read(language):
            remedy = "Give --language, and numbers are read as words."
            if language:
                remedy = f"There are no rules to read them in {language}: see --text-rules."
            yield f"{errors:,} of the errors involve digits, on one side or both. {remedy}"


def _unlikely_lines(results: list[Result], most: int) -> Iterator[str]:
    """A wrong transcript is unlikely even to a model that has trained on it."""
    by_loss = sorted(
        (x for x in results if x.loss is not None), key=attrgetter("loss"), reverse=True
    )
    if unlikely := by_loss[: min(len(by_loss) // 10, most)]:
        yield "least likely transcripts, by their loss for a second (--output has all):"
    for each in unlikely:
        texts = f"{each.reference[:50]!r}, recognised as {each.hypothesis[:50]!r}"
        yield f"  {each.loss:6.2f}  {each.row.named(texts)}"


def print_report(results: list[Result], loaded: Transcriber, seen: Seen) -> dict[str, Any]:
    """Print the rates, how sure they are, and the worst utterances. Return the figures."""
    errors, bounds = total(results), None
    lines = [
        f"{errors}  ({errors.substitutions} substitutions, {errors.deletions} deletions and "
        f"{errors.insertions} insertions in {errors.words} words)"
    ]
    if not errors.words:
        lines = [f"no rates, as the transcripts have no words. It wrote {errors.insertions:,}."]
    elif errors.word_errors < _FEWEST_ERRORS or len(results) < 2:
        lines.append("too few errors or utterances for an interval")
    else:
        counts, sizes = np.array([(x.errors.word_errors, x.errors.words) for x in results]).T
        bounds = interval(counts, sizes, speakers=[each.row.speaker for each in results])
        lines.append(f"95% interval: {bounds[0]:.2%} to {bounds[1]:.2%} of the words")
    lines += _error_lines(results)
    lines += seen.caveats()
    if loaded.is_unchanged:
        lines.append("this is the model that its run started from, unchanged: no step did better.")
    # A CTC head that has not learnt finds right transcripts as unlikely as wrong ones.
    has_decoder = loaded.recogniser.mode == "published"
    if has_learnt_ctc(loaded.recogniser.trained) if has_decoder else errors.cer < MOST_CER:
        lines += _unlikely_lines(results, 200 if 2 * seen.by_model > len(results) else 10)
    print("\n".join(printable(line.rstrip()) for line in lines))

    is_known = seen.by_model or loaded.history.is_complete
    return rates(errors) | asdict(errors) | {
        "interval": bounds, "trained_on": seen.by_model if is_known else None,
        "bad_rows": sum(bool(each.row.problem) for each in results),
    }  # fmt: skip
