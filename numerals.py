"""Numbers and titles as they are said, so that "1984" and "nineteen eighty four" are no error.

A string of digits has several readings: a number, a year, or one digit after another, by the rules
that Unicode's CLDR has for the language. The one that best fits the other text is taken.
"""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

from text import Normalizer, split_words

Readings = tuple[str, ...]  # of one word, the usual one first and the one by digits last

_MOST_DIGITS, _MOST_READINGS = 15, 200
_MOST_WORDS = 500  # of a stretch in which nothing agrees. A longer one gets the usual readings.
_ENGLISH = {
    "mr": ("mister",), "mrs": ("missus", "misses"), "ms": ("miz", "miss"), "prof": ("professor",),
    "dr": ("doctor", "drive"), "st": ("saint", "street"), "mt": ("mount",), "jr": ("junior",),
    "sr": ("senior",), "capt": ("captain",), "col": ("colonel",), "gen": ("general",),
    "lt": ("lieutenant",), "sgt": ("sergeant",), "rev": ("reverend",), "gov": ("governor",),
}  # fmt: skip
_ENGLISH_SIGNS = {
    "%": ("percent", "per cent"), "°": ("degrees", "degree"), "$": ("dollars", "dollar"),
    "£": ("pounds", "pound"), "€": ("euros", "euro"), "-": ("minus", "negative"), "+": ("plus",),
}  # fmt: skip
# Whose full stop ends no sentence, as a name follows.
TITLES = {*_ENGLISH} - {"jr"} | set("m mme mlle sra srta dra hr sig dott г гр проф д-р ул".split())
_NUMBER = re.compile(r"(?P<before>\D*)(?P<digits>\d+(?:[.,:/٫٬]\d+)*)(?P<after>\D*)")
_SIGN = re.compile(f"([{re.escape(''.join(_ENGLISH_SIGNS))}])")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:([.,٬])\d{3})(?:\1\d{3})*")


def language_code(written: object) -> str:
    """Without any region or script: fr for fr-CA."""
    return re.split("[-_]", str(written or "").strip().lower())[0]


@cache
def _rules(language: str) -> Any:
    """None for a language that CLDR has none for."""
    from unicode_rbnf import RbnfEngine

    language = {"tl": "fil"}.get(language, language)
    is_known = language in RbnfEngine.get_supported_languages()
    return RbnfEngine.for_language(language) if is_known else None


def can_read(language: str) -> bool:
    return bool(language and _rules(language))


def _spelt(number: int | str, language: str, ordinal: bool = False) -> list[str]:
    """In each gender and case, and as a year."""
    rules, found = _rules(language), []
    names = [name for name, each in rules.rulesets.items() if not each.is_private]
    names = [name for name in names if "spellout" in name and ("ordinal" in name) == ordinal]
    for name in sorted(names, key=lambda name: name != "spellout-numbering"):
        with suppress(Exception):  # a rule set need not have a rule for each number
            found.append(rules.format_number(number, ruleset_names=[name]).text)
    return [text for text in found if not any(map(str.isdecimal, text))]


def _whole(digits: str, language: str) -> list[str]:
    names = [(_spelt(int(digit), language) or [digit])[0] for digit in digits]
    found = _spelt(int(digits), language) if len(digits) <= _MOST_DIGITS else []
    if language == "en":
        found.append(" ".join(names).replace("zero", "oh"))
    return [" ".join(names), *found] if digits[0] == "0" else [*found, " ".join(names)]


def _of_digits(digits: str, language: str, is_exact: bool) -> Iterator[str]:
    """1,000 may be a thousand or a decimal, and 10:30 is two numbers."""
    parts = re.split(r"\D", digits)
    if len(parts) > 1 and _GROUPED.fullmatch(digits):
        yield from _whole("".join(parts), language)[:-1]
    whole, _, fraction = re.sub("[,٫](?=\\d+$)", ".", digits).rpartition(".")
    point = (_spelt("1.1", language) or [""])[0].split()[1:-1] or ["."]  # such as virgule
    if fraction.isdecimal() and (whole.isdecimal() or _GROUPED.fullmatch(whole)):
        sides = _whole(re.sub(r"\D", "", whole), language), _whole(fraction, language)[::-1]
        yield from (" ".join([a, *point, b]) for a, b in itertools.product(*sides))
    pieces = re.split(r"(\D)", digits) if is_exact else parts
    options = [_whole(x, language) if x.isdecimal() else [x] for x in pieces]
    if language == "en" and digits.endswith(":00") and not is_exact:
        options[-1] = ["o'clock", "", *options[-1]]
    yield from map(" ".join, itertools.product(*options))


def _of_number(
    before: str, digits: str, after: str, language: str, is_exact: bool
) -> Iterator[str]:
    suffix = unicodedata.normalize("NFKD", after)
    if suffix.isalpha() and digits.isdecimal() and len(digits) <= _MOST_DIGITS:  # 1st, 2e, 3º
        ordinals = _spelt(int(digits), language, ordinal=True)
        yield from (f"{before} {each}" for each in ordinals if each.endswith(suffix))
    signs = _ENGLISH_SIGNS if language == "en" else {}
    first, last = (_SIGN.split(each) for each in (before, after))
    last += [x for x in first if x in signs and x not in "+-"]  # a currency follows its amount
    first = [x for x in first if x not in signs or x in "+-"]
    for number in _of_digits(digits, language, is_exact):
        options = (signs.get(x, (x,)) for x in [*first, number, *last])
        yield from map(" ".join, itertools.product(*options))


@lru_cache(maxsize=2**14)
def readings(word: str, language: str, normalize: Normalizer, is_exact: bool = False) -> Readings:
    """Of a normalised word. One that is no number or title has only itself.

    People leave out the mark within 10:30 or 2.50, but an exact reading never does.
    """
    if language == "en" and (spoken := _ENGLISH.get(word) or _ENGLISH_SIGNS.get(word)):
        return word, *spoken
    if not ((match := _NUMBER.fullmatch(word)) and can_read(language)):
        return (word,)
    before, digits, after = match.groups()
    digits = re.sub(r"\d", lambda digit: str(int(digit[0])), digits)  # of any script
    found = itertools.islice(_of_number(before, digits, after, language, is_exact), _MOST_READINGS)
    # Normalisation keeps a sign only beside a digit, and losing one must still be an error.
    normalised = (" ".join(normalize(part) or part for part in each.split()) for each in found)
    return tuple(dict.fromkeys(normalised))


def _fit(ours: Sequence[Readings], theirs: Sequence[Readings]) -> list[str]:
    """A reading for each word of both: one word after another takes its best, until none gains."""
    from rapidfuzz.distance import Levenshtein

    def errors(chosen: list[str]) -> int:
        sides = chosen[: len(ours)], chosen[len(ours) :]
        return Levenshtein.distance(*(split_words(" ".join(side)) for side in sides))

    def improved(chosen: list[str]) -> list[str]:
        least, last = errors(chosen), -1
        while least not in (0, last):
            last = least
            for place, options in enumerate(words):
                for option in options if len(options) > 1 else ():
                    tried = [*chosen[:place], option, *chosen[place + 1 :]]
                    if (count := errors(tried)) < least:
                        chosen, least = tried, count
        return chosen

    words = [*ours, *theirs]
    if len(words) > _MOST_WORDS or all(len(each) == 1 for each in words):
        return [each[0] for each in words]
    return min((improved([each[first] for each in words]) for first in (0, -1)), key=errors)


def choose(ours: Sequence[Readings], theirs: Sequence[Readings]) -> tuple[list[str], list[str]]:
    """The readings that leave two texts the fewest errors, found between their agreeing parts."""
    from rapidfuzz.distance import Levenshtein

    blocks = Levenshtein.opcodes(ours, theirs).as_matching_blocks()
    chosen = [each[0] for each in ours], [each[0] for each in theirs]
    a = b = 0
    for next_a, next_b, size in blocks:  # the last has no size, and lies at the ends
        if 0 < size < 5:
            continue
        margin = 2 if size else 0
        found = _fit(ours[a : next_a + margin], theirs[b : next_b + margin])
        count = next_a + margin - a
        chosen[0][a : a + count], chosen[1][b : next_b + margin] = found[:count], found[count:]
        a, b = next_a + size - margin, next_b + size - margin
    return chosen


def as_said(
    reference: str, hypothesis: str, language: str, normalize: Normalizer
) -> tuple[str, str]:
    """Both normalised texts, with their numbers and titles in words."""
    if not language:
        return reference, hypothesis
    texts = [split_words(text) for text in (reference, hypothesis)]
    # Where each has digits that the other lacks, 1.5 must not pass for 15, both as "one five".
    a, b = (set(filter(_NUMBER.fullmatch, text)) for text in texts)
    is_exact = bool(a - b and b - a)
    ours, theirs = ([readings(x, language, normalize, is_exact) for x in text] for text in texts)
    if all(each == (word,) for each, word in zip(ours + theirs, sum(texts, []), strict=True)):
        return reference, hypothesis
    first, second = choose(ours, theirs)
    return " ".join(first), " ".join(second)


def likeliest_language(numbers: Sequence[str], heard: set[str], normalize: Normalizer) -> str:
    """That in which the most letters of these numbers' readings are among the words `heard`."""
    from unicode_rbnf import RbnfEngine

    def letters(language: str) -> int:
        said = {
            word for x in numbers for y in readings(x, language, normalize) for word in y.split()
        }
        return sum(map(len, said & heard - set(numbers)))

    known = [code for code in RbnfEngine.get_supported_languages() if code.isalpha()]
    return max(["", "en", *known], key=letters)
