"""`--against`: whether one system is really better than another.

Two systems' intervals can overlap though one is clearly better, since both do badly on the same
hard utterances. Drawing the same utterances for both takes that out (Bisani and Ney, 2004).
"""

import json
import math
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np

from console import UserError, lines
from decode import Hypothesis
from harness.report import interval
from harness.scoring import Result, total
from harness.seen import Seen
from heads import Cased
from manifest import Selection
from text import Normalizer

_FEWEST_CHANGES = 6  # with fewer, even all of them falling one way is no rarer than 5% by chance


def student(freedom: int) -> float:
    """The value that Student's t exceeds, in either direction, one time in twenty."""
    angles = np.linspace(0, math.pi / 2, 100_000)  # t is sqrt(freedom) times their tangent
    shares = np.cumsum(np.cos(angles) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(angles[np.searchsorted(shares, 0.95 * shares[-1])])


def paired_interval(changes: np.ndarray, sizes: np.ndarray, speakers: list[str]) -> list[float]:
    """Of a difference in rates, from each utterance's difference in errors."""
    changed = np.flatnonzero(changes)  # only those that differ say anything here
    units = {speakers[row] or row for row in changed} if len(set(speakers)) > 1 else changed
    # From few speakers or utterances the bootstrap is too narrow, and is widened by Student's t
    # (Hesterberg, 2015).
    freedom = max(len(units) - 1, 1)
    tail = NormalDist().cdf(-student(freedom) * math.sqrt((freedom + 1) / freedom))
    low, high = interval(changes, sizes, speakers, tail)
    return [min(low, 0.0), max(high, 0.0)] if len(changed) < _FEWEST_CHANGES else [low, high]


def _changes(results: list[Result], theirs: list[Result]) -> np.ndarray:
    pairs = zip(results, theirs, strict=True)
    return np.array([ours.errors.word_errors - other.errors.word_errors for ours, other in pairs])


def difference(results: list[Result], theirs: list[Result]) -> dict[str, Any]:
    """Our WER minus theirs, on the same utterances, and its interval."""
    changes, sizes = _changes(results, theirs), np.array([x.errors.words for x in results])
    bounds = paired_interval(changes, sizes, [each.row.speaker for each in results])
    return {"difference": float(changes.sum() / max(sizes.sum(), 1)), "difference_interval": bounds}


def compared(
    results: list[Result], theirs: list[Result], seen: Seen, path: Path
) -> tuple[dict[str, Any], list[str]]:
    """The figures, and the lines to show. `theirs` are the other system's results."""
    changes, figures = _changes(results, theirs), difference(results, theirs)
    low, high = figures["difference_interval"]
    verdict = f"That is unlikely to be chance: this system is {'better' if high < 0 else 'worse'}."
    if not changes.any():
        verdict = "Both make as many errors in every utterance."
    elif low <= 0 <= high:
        verdict = "That could be chance: these utterances do not show that either is better."
    elif high < 0 and seen.is_flattering:
        verdict = "This system has seen these utterances, so compare the two on others."
    shown = [
        f"against {path}, with WER {total(theirs).wer:.2%}: "
        f"{100 * figures['difference']:+.2f} points, with a 95% interval of {100 * low:+.2f} to "
        f"{100 * high:+.2f}. {verdict}"
    ]
    for row in np.argsort(-abs(changes), kind="stable")[: min(3, np.count_nonzero(changes))]:
        each, change = results[row], changes[row]
        shown.append(each.row.named(f"has {abs(change)} {'more' if change > 0 else 'fewer'} wrong"))
        texts = {"ref:": each.reference, "this:": each.hypothesis, "other:": theirs[row].hypothesis}
        shown += (f"  {label:7}{text[:94]}" for label, text in texts.items())
    return figures, shown


def _key(fields: dict[str, Any]) -> tuple[str, float, int]:
    """Without the folder, as the other system may have run on another machine."""
    name = fields["audio_filepath"].replace("\\", "/").rpartition("/")[2]
    size = int(fields.get("byte_size") or 0)  # of a clip in a larger file, from which it may move
    return "" if size else name, round(fields.get("offset") or 0, 2), size


def hypotheses(path: Path, rows: Selection, normalize: Normalizer) -> list[Hypothesis]:
    """Another system's, for these utterances. It must have had the same ones, in any order."""
    theirs, as_output = defaultdict(list), replace(normalize, rules=())
    for number, line in lines(path):
        try:
            if line.strip():
                fields = json.loads(line)
                key = *_key(fields), normalize(fields["text"] or "")
                hypothesis = Cased(as_output(fields["pred_text"]))
                hypothesis.display_text = fields["pred_text"]
                theirs[key].append((fields["audio_filepath"], number, hypothesis))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise UserError(
                f"{path}:{number}: this is no row with audio_filepath, text and pred_text. "
                "Give --against the --output of decode.py for the other system."
            ) from None
    remedy = "Both systems must be scored on the same utterances, with the same transcripts."
    found: list[Hypothesis] = []
    for row in rows:
        alike = theirs[*_key(row.fields()), normalize(row.text)]
        if not alike:
            raise UserError(f"{row.named(f'is not in {path} with this transcript')}. {remedy}")
        same_path = (place for place, each in enumerate(alike) if each[0] == row.path)
        found.append(alike.pop(next(same_path, 0))[2])
    if extra := sorted(number for alike in theirs.values() for _, number, _ in alike):
        raise UserError(
            f"{path}:{extra[0]}: this utterance is not among those being scored, and "
            f"{len(extra):,} in all are not. {remedy}"
        )
    return found
