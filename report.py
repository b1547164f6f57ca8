"""What lies behind an error rate: how sure it is, what gets confused, and the LM's best weights."""

from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import jiwer
import numpy as np

from console import printable, say
from flags import BONUS_PER_WEIGHT
from manifest import Row
from text import split_words

_WEIGHTS = (0, 0.15, 0.3, 0.5, 0.75, 1, 1.5, 2)
_BONUSES = (-2, -1, 0, 1, 2, 3, 4.5, 6)
_RESAMPLINGS, _CONFUSIONS, _WORST, _COLUMNS = 1000, 8, 3, 94
_NOTHING = "*"


class Said(NamedTuple):
    row: Row
    reference: str
    hypothesis: str


def tune(error_rate: Callable[[float, float], float]) -> tuple[float, float]:
    """The weight and bonus with the least error, moving one at a time. Ties go to the smaller."""

    @cache
    def error(pair: tuple[float, float]) -> float:
        rate = error_rate(*pair)
        say(f"--lm-weight {pair[0]:<4g} --word-bonus {pair[1]:<4g} {rate:.2%}")
        return rate

    best = min(((weight, round(BONUS_PER_WEIGHT * weight, 2)) for weight in _WEIGHTS), key=error)
    best = min([best, *((best[0], bonus) for bonus in _BONUSES)], key=error)
    return min([best, *((weight, best[1]) for weight in _WEIGHTS)], key=error)


def interval(errors: list[int], sizes: list[int]) -> list[float]:
    """Where 95% of the rates lie when the utterances are drawn again (Bisani and Ney, 2004)."""
    kinds, counts = np.unique([errors, sizes], axis=1, return_counts=True)
    draws = np.random.default_rng(0).multinomial(len(errors), counts / len(errors), _RESAMPLINGS)
    return np.quantile(draws @ kinds[0] / (draws @ kinds[1]).clip(1), [0.025, 0.975]).tolist()


def _aligned(reference: list[str], hypothesis: list[str]) -> list[tuple[str, str]]:
    """Pairs of what was said and what was written. One of them may be empty."""
    pairs: list[tuple[str, str]] = []
    for chunk in jiwer.process_words(" ".join(reference), " ".join(hypothesis)).alignments[0]:
        said = reference[chunk.ref_start_idx : chunk.ref_end_idx]
        written = hypothesis[chunk.hyp_start_idx : chunk.hyp_end_idx]
        pairs += zip(said or [""] * len(written), written or [""] * len(said), strict=True)
    return pairs


def _side_by_side(pairs: list[tuple[str, str]]) -> list[str]:
    """Two lines, from a little before the first error, with a third that marks the errors."""
    first = next(place for place, (said, written) in enumerate(pairs) if said != written)
    lines = ["  ref:", "  hyp:", "      "]
    for said, written in pairs[max(first - 3, 0) :]:
        width = max(len(said), len(written))
        if len(lines[0]) + width > _COLUMNS and len(lines[0]) > 6:
            return [line + " ..." for line in lines[:2]] + lines[2:]
        cells = said or _NOTHING, written or _NOTHING, "^" * width * (said != written)
        lines = [f"{line} {cell:{width}}" for line, cell in zip(lines, cells, strict=True)]
    return lines


def describe(utterances: list[Said], by_character: bool) -> list[float]:
    """Print the report, and return the interval of the rate that it counts."""
    split = split_words if by_character else str.split
    confusions: Counter[tuple[str, str]] = Counter()
    errors, sizes = [], []
    for _, reference, hypothesis in utterances:
        wrong = [(a, b) for a, b in _aligned(split(reference), split(hypothesis)) if a != b]
        confusions.update(wrong)
        errors.append(len(wrong))
        sizes.append(len(split(reference)))
    low, high = interval(errors, sizes)
    lines = [
        f"95% interval: {low:.2%} to {high:.2%} of the {'characters' * by_character or 'words'}"
    ]
    if confusions:
        common = confusions.most_common(_CONFUSIONS)
        listed = (f"{a or _NOTHING} > {b or _NOTHING} ({count})" for (a, b), count in common)
        lines.append(f"commonest errors: {', '.join(listed)}")
    for place in np.argsort(-np.array(errors), kind="stable")[:_WORST]:
        row, reference, hypothesis = utterances[place]
        if errors[place]:
            lines.append(row.named(f"has {errors[place]} of {sizes[place]} wrong"))
            lines += _side_by_side(_aligned(split(reference), split(hypothesis)))
    print("\n".join(printable(line.rstrip()) for line in lines))
    return [low, high]
