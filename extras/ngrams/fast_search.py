"""The best text with an LM, sooner than `decode.beam_search` finds it. Read that first.

Two prefixes that differ only further back than the scorer can see have the same future, and the
worse will stay behind. So here a place in the beam goes to a state, which is what the scorer
remembers and the last token, and it holds the best text with that state. A new prefix that could
not enter the beam is never made.
"""

from collections.abc import Iterable
from math import exp, inf, log, log1p
from operator import itemgetter
from typing import Any

import numpy as np

from decode import Frame, Hypothesis, Scorer, likely_tokens, rank_hypotheses
from model import BLANK

# A score, the share of its probability that ends in a blank, a text, the scorer's state, and the
# last token. A tuple is made five times as fast as an object.
_Prefix = tuple[float, float, str, Any, int]


def best_text(
    log_probs: np.ndarray, spellings: list[str], beam: int, fusion: Scorer
) -> list[Hypothesis]:
    """As `decode.beam_search` gives, but only the first is to be relied on."""
    log_probs = fusion.adjusted(log_probs)
    prefixes: list[_Prefix] = [(float(np.nansum(log_probs.max(1))), 1.0, " ", fusion.start, BLANK)]
    margin = 3 + log(beam)
    for frame in likely_tokens(log_probs, beam, fusion.reach):
        score_to_beat = prefixes[-1][0] if len(prefixes) == beam else prefixes[0][0] - margin
        grown = _grown(prefixes, frame, score_to_beat, spellings, fusion)
        prefixes = sorted(grown, key=itemgetter(0), reverse=True)[:beam]
        while prefixes[-1][0] < prefixes[0][0] - margin:
            prefixes.pop()
    return rank_hypotheses(
        (text, score + fusion.ending(state)) for score, _, text, state, _ in prefixes
    )


def _grown(
    prefixes: list[_Prefix], frame: Frame, score_to_beat: float, spellings: list[str],
    fusion: Scorer,
) -> Iterable[_Prefix]:  # fmt: skip
    blank, grown = frame.get(BLANK, 0.0), {}
    for score, blank_share, text, state, last in prefixes:
        if stays := blank + (1 - blank_share) * frame.get(last, 0.0):
            grown[state, last] = score + log(stays), blank / stays, text, state, last

    tokens = [(token, spellings[token], log(p)) for token, p in frame.items() if token != BLANK]
    least_acoustic = score_to_beat - fusion.reach  # before the scorer has its say
    least_score = score_to_beat + log(blank) if blank else -inf  # what the beam has by staying
    for score, blank_share, text, state, last in prefixes if tokens else ():
        for token, spelling, log_probability in tokens:
            added = score + log_probability
            if added < least_acoustic:
                break
            if token == last:  # which is a new letter only after a blank
                added += log(blank_share) if blank_share else -inf
            following, change = fusion.after(state, spelling)
            added += change
            rival = grown.get((following, token))
            if added <= least_score and not rival:
                continue
            longer = text + (spelling.lstrip(" ") if text[-1] == " " else spelling)
            share = 0.0
            if rival and rival[2] == longer:  # other paths to the same text
                added = max(added, rival[0]) + log1p(exp(-abs(added - rival[0])))
                share = rival[1] * exp(rival[0] - added)
            elif rival and rival[0] >= added:
                continue
            grown[following, token] = added, share, longer, following, token
    return grown.values()
