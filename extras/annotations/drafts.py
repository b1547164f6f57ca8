"""A transcript as an ELAN or Praat file, with a tier of phrases and one of words, to correct."""

import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from console import printable
from extras.recordings.align import Word


class Phrase(NamedTuple):
    start: float  # seconds
    end: float
    text: str
    words: list[Word]
    channel: int | None = None


_Tier = list[tuple[int, int, str]]


def _clean(text: str) -> str:
    return re.sub("[\ud800-\udfff\ufffe\uffff]", "\ufffd", printable(text))  # XML cannot hold these


def _tiers(phrases: list[Phrase]) -> dict[str, tuple[_Tier, _Tier]]:
    """By the end of their names. Times are in ms. Neither program allows overlap or no length."""
    tiers: dict[str, tuple[_Tier, _Tier]] = {}
    for start, end, text, words, channel in phrases:
        wholes, parts = tiers.setdefault("" if channel is None else f" channel {channel}", ([], []))
        now = max(round(1000 * start), wholes[-1][1] if wholes else 0)
        wholes.append((now, limit := max(round(1000 * end), now + 1), _clean(text)))
        for word, word_start, word_end, _ in words:
            first, last = max(round(1000 * word_start), now), min(round(1000 * word_end), limit)
            if first < last:  # a word that was not found is only in its phrase
                parts.append((first, now := last, _clean(word)))
    return tiers or {"": ([], [])}


def elan(phrases: list[Phrase], recording: Path, folder: Path) -> str:
    """`folder` is where it will be saved."""
    from pympi import Elan

    eaf = Elan.Eaf(author="plainasr")
    eaf.remove_tier("default")
    eaf.add_linguistic_type("words", "Included_In")
    relative = Path(os.path.relpath(recording, folder)).as_posix()
    kind = "audio/x-wav" if recording.suffix.lower() == ".wav" else "audio/*"
    eaf.add_linked_file(recording.absolute().as_uri(), quote(os.fsencode(f"./{relative}")), kind)
    for ending, (wholes, words) in _tiers(phrases).items():
        eaf.add_tier(f"phrases{ending}")
        eaf.add_tier(f"words{ending}", "words", parent=f"phrases{ending}")
        for name, tier in (f"phrases{ending}", wholes), (f"words{ending}", words):
            for annotation in tier:
                eaf.add_annotation(name, *annotation)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{Elan.to_string(eaf)}\n'


def praat(phrases: list[Phrase], seconds: float) -> str:
    from pympi import Praat

    tiers = _tiers(phrases)
    ends = (wholes[-1][1] / 1000 for wholes, _ in tiers.values() if wholes)
    grid = Praat.TextGrid(xmax=max(round(seconds, 6), 0.001, *ends))
    for ending, both in tiers.items():
        for name, intervals in zip(("phrases", "words"), both, strict=True):
            tier = grid.add_tier(name + ending)
            for start, end, text in intervals:
                tier.add_interval(start / 1000, end / 1000, text, check=False)
    with tempfile.TemporaryDirectory() as folder:  # pympi writes only to a path
        grid.to_file(str(path := Path(folder, "draft")))
        return path.read_text("utf-8")
