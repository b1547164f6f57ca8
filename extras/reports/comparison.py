"""How sure an error rate is, and whether one system is really better than another.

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

from console import UserError
from corpus.selection import Selection
from runtime.texts import lines
from text import Normalizer

_RESAMPLINGS = 1000
_FEWEST_CHANGES = 6  # with fewer, even all of them falling one way is no rarer than 5% by chance


def interval(errors: np.ndarray, sizes: np.ndarray, tail: float = 0.025) -> list[float]:
    """Where 95% of the rates lie when the utterances are drawn again: the bootstrap."""
    kinds, counts = np.unique([errors, sizes], axis=1, return_counts=True)
    draws = np.random.default_rng(0).multinomial(len(errors), counts / len(errors), _RESAMPLINGS)
    return np.quantile(draws @ kinds[0] / (draws @ kinds[1]).clip(1), [tail, 1 - tail]).tolist()


def paired_interval(changes: np.ndarray, sizes: np.ndarray) -> list[float]:
    """Of a difference in rates, from each utterance's difference in errors."""
    changed = int(np.count_nonzero(changes))
    # From few utterances the bootstrap is too narrow, and is widened by Student's t (Hesterberg,
    # 2015). Only those that differ say anything here.
    freedom = max(changed - 1, 1)
    student = 1.96 + 2.4 / freedom + 3 / freedom**2
    tail = NormalDist().cdf(-student * math.sqrt((freedom + 1) / freedom))
    low, high = interval(changes, sizes, tail)
    return [min(low, 0.0), max(high, 0.0)] if changed < _FEWEST_CHANGES else [low, high]


def verdict(changes: np.ndarray, low: float, high: float) -> str:
    if not changes.any():
        return "Both make as many errors in every utterance."
    if low <= 0 <= high:
        return "That could be chance: these utterances do not show that either is better."
    return f"That is unlikely to be chance: this system is {'better' if high < 0 else 'worse'}."


def _key(fields: dict[str, Any]) -> tuple[str, float, int]:
    """Without the folder, as the other system may have run on another machine."""
    name = fields["audio_filepath"].replace("\\", "/").rpartition("/")[2]
    return name, round(fields.get("offset") or 0, 2), int(fields.get("byte_offset") or 0)


def hypotheses(path: Path, rows: Selection, normalize: Normalizer) -> list[str]:
    """What another system wrote for each of these rows. It must have had the same, in any order."""
    theirs, as_output = defaultdict(list), replace(normalize, rules=())
    for number, line in lines(path):
        try:
            if line.strip():
                fields = json.loads(line)
                key = *_key(fields), normalize(fields["text"])
                theirs[key].append(
                    (fields["audio_filepath"], number, as_output(fields["pred_text"]))
                )
        except (ValueError, LookupError, TypeError, AttributeError):
            raise UserError(
                f"{path}:{number}: this is no row with audio_filepath, text and pred_text. Give "
                "--against the --output of decode.py for the other system."
            ) from None
    remedy = "Both systems must be scored on the same rows, with the same transcripts."
    found = []
    for row in rows:
        alike = theirs[*_key(row.fields()), normalize(row.text)]
        if not alike:
            raise UserError(f"{row.named(f'is not in {path} with this transcript')}. {remedy}")
        same_path = (place for place, each in enumerate(alike) if each[0] == row.path)
        found.append(alike.pop(next(same_path, 0))[2])
    if extra := sorted(number for alike in theirs.values() for _, number, _ in alike):
        raise UserError(
            f"{path}:{extra[0]}: this row is not among those being scored, and {len(extra):,} in "
            f"all are not. {remedy}"
        )
    return found
