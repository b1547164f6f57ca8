"""Which tiers hold the speech, and where speakers talk at once."""

from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from console import UserError
from extras.annotations.reading import Annotation, Stretch

_LISTED_TIERS = 30


def _by_tier(stretches: list[Stretch]) -> dict[str, list[Stretch]]:
    tiers = defaultdict(list)
    for stretch in stretches:
        tiers[stretch.tier].append(stretch)
    return tiers


def _times(stretches: list[Stretch]) -> np.ndarray:
    """(2, N): the starts and the ends. One with no times has no length."""
    return np.nan_to_num(np.array([each[1:3] for each in stretches], float).reshape(-1, 2).T)


def _shared_seconds(ours: list[Stretch], theirs: list[Stretch]) -> np.ndarray:
    """For each of ours, how long some of theirs go on during it."""
    starts, ends = np.sort(_times(theirs))

    def spoken_before(moments: np.ndarray) -> np.ndarray:
        begun, ended = starts.searchsorted(moments), ends.searchsorted(moments)
        sums = np.append(0, ends.cumsum())[ended] - np.append(0, starts.cumsum())[begun]
        return sums + (begun - ended) * moments

    first, last = _times(ours)
    return spoken_before(last) - spoken_before(first)


def listed(annotation: Annotation) -> str:
    tiers = list(_by_tier(annotation.stretches).items())
    lines = (
        f"\n  {name!r}: {len(each):,} stretches, such as {each[len(each) // 2].text[:60]!r}"
        for name, each in tiers[:_LISTED_TIERS]
    )
    return "".join(lines) + ("\n  ..." if len(tiers) > _LISTED_TIERS else "")


def is_named(tier: str, name: str) -> bool:
    return tier == name or fnmatchcase(tier, name)


def chosen(path: Path, annotation: Annotation, names: Sequence[str]) -> list[Stretch]:
    """Tiers must be named, unless there is just one, or each has a participant of its own."""
    stretches, participants = annotation.stretches, annotation.tiers
    if participants and names:
        return [each for each in stretches if any(is_named(each.tier, name) for name in names)]
    if stretches and len(participants) > max(1, len(set(participants) - {""})):
        raise UserError(
            f"{path} has {len(participants)} tiers, and some may not be speech. Name those that "
            f"hold what was said with --tier NAME..., or all with --tier '*':{listed(annotation)}"
        )
    return stretches


def overlapped(stretches: list[Stretch]) -> set[Stretch]:
    """Those during which another tier has speech, in the same channel of the same recording."""
    together = defaultdict(list)
    for stretch in stretches:
        together[stretch.recording, stretch.channel].append(stretch)
    found: set[Stretch] = set()
    for group in together.values():
        for ours in _by_tier(group).values():
            by_others = _shared_seconds(ours, group) - _shared_seconds(ours, ours)
            found.update(ours[place] for place in np.flatnonzero(by_others > 0.01))
    return found
