"""`decode.py --tune`: a short search for the LM's weight and the word bonus."""

from collections.abc import Callable
from functools import cache

from config import BONUS_PER_WEIGHT
from console import say

_WEIGHTS = (0, 0.15, 0.3, 0.5, 0.75, 1, 1.5, 2)
_BONUSES = (-2, -1, 0, 1, 2, 3, 4.5, 6)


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
