"""Interpolated modified Kneser-Ney (Chen and Goodman, 1998), from text to an ARPA file.

An n-gram is a number, with two links to the order below: its context (all but its last word) and
its suffix (all but its first). Counting is then `np.unique`, and smoothing is `np.bincount`.
"""

from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import outputs
from console import ProgressBar, UserError
from extras.ngrams.arpa import END, START, UNKNOWN
from text import split_words

_MARKERS = (START, END, UNKNOWN)  # the first three words
_MOST_WORDS = 100_000_000
_BYTES = 50  # of memory at most for each word, times the order
_FALLBACK_DISCOUNTS = np.array([0, 0.5, 1, 1.5])


class _Order(NamedTuple):
    contexts: np.ndarray
    words: np.ndarray  # the last of each
    suffixes: np.ndarray
    counts: np.ndarray
    opens: np.ndarray  # does it begin with <s>?


def _count(text: np.ndarray, vocabulary: int, highest: int) -> list[_Order]:
    words, none = np.arange(vocabulary), np.zeros(vocabulary, int)
    orders = [_Order(none, words, none, np.bincount(text, minlength=vocabulary), words == 0)]
    ending = text.astype(np.int64)  # the n-gram that ends at each place; -1 for none
    while len(orders) < highest:
        places = 1 + np.flatnonzero((ending[:-1] >= 0) & (text[1:] != 0))  # none crosses an <s>
        if not len(places):
            break
        keys, first, numbers, counts = np.unique(
            ending[places - 1] * vocabulary + text[places], True, True, True
        )
        contexts, last = np.divmod(keys, vocabulary)
        suffixes = ending[places[first]]
        orders.append(_Order(contexts, last, suffixes, counts, orders[-1].opens[contexts]))
        ending = np.full(len(text), -1)
        ending[places] = numbers
    return orders


def _discounts(counts: np.ndarray) -> np.ndarray:
    """What is taken from counts of 0, 1, 2 and more. Little text may give no sound estimate."""
    seen = np.bincount(counts.clip(max=5), minlength=6)[1:5]  # n-grams seen 1 to 4 times
    if not seen[:3].all():
        return _FALLBACK_DISCOUNTS
    sizes = np.arange(1, 4)
    discounts = sizes - (sizes + 1) * seen[0] / (seen[0] + 2 * seen[1]) * seen[1:] / seen[:3]
    return np.append(0, discounts) if (discounts > 0).all() else _FALLBACK_DISCOUNTS


def _smooth(orders: list[_Order]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Each order's probabilities, and the back-off weights of the contexts that it follows."""
    probabilities, backoffs = [np.array([1 / (len(orders[0].words) - 1)])], []  # all but <s> alike
    for number, (contexts, words, suffixes, counts, opens) in enumerate(orders):
        if number + 1 < len(orders):  # below the top, what counts is how many words it follows
            followed = np.bincount(orders[number + 1].suffixes, minlength=len(counts))
            counts = np.where(opens, counts, followed)
        counts = counts * (words != 0)  # <s> is never predicted
        taken, size = _discounts(counts)[counts.clip(max=3)], len(probabilities[-1])
        totals = np.bincount(contexts, counts, size)
        backoffs.append(np.where(totals, np.bincount(contexts, taken, size) / totals.clip(1), 1))
        lower = backoffs[-1][contexts] * probabilities[-1][suffixes]
        probabilities.append((counts - taken) / totals[contexts] + lower)
    probabilities[1][0] = 1e-99
    return probabilities[1:], backoffs[1:]


def _arpa_lines(orders: list[_Order], vocabulary: list[str]) -> Iterator[str]:
    probabilities, backoffs = _smooth(orders)
    counts = [len(order.words) for order in orders] + [0] * (len(orders) == 1)  # as KenLM needs
    yield "\\data\\\n"
    yield from (f"ngram {size}={count}\n" for size, count in enumerate(counts, 1))
    names = np.array(vocabulary, object)
    for number, count in enumerate(counts):
        yield f"\n\\{number + 1}-grams:\n"
        for start in range(0, count, 65_536):
            ngrams = numbers = np.arange(start, min(start + 65_536, count))
            columns = []
            for order in orders[number::-1]:
                columns.append(names[order.words[ngrams]])
                ngrams = order.contexts[ngrams]
            ends = ["\n"] * len(numbers)
            if number < len(backoffs):
                ends = [f"\t{x:.6f}\n" for x in np.log10(backoffs[number][numbers]).tolist()]
            log10s = np.log10(probabilities[number][numbers]).tolist()
            lines = zip(log10s, map(" ".join, zip(*columns[::-1], strict=True)), ends, strict=True)
            yield "".join(f"{log10:.6f}\t{words}{end}" for log10, words, end in lines)
    yield "\n\\end\\\n"


def train(source: Path, sentences: Iterable[str], output: Path, highest: int) -> None:
    """`sentences` are the normalised ones of `source`."""
    text, numbers = array("i"), {marker: number for number, marker in enumerate(_MARKERS)}
    for sentence in sentences:
        if words := split_words(sentence):
            text.extend([0, *(numbers.setdefault(word, len(numbers)) for word in words), 1])
        if len(text) > _MOST_WORDS:
            raise UserError(
                f"{source} has over {_MOST_WORDS:,} words. Use a part of it, or KenLM's lmplz, "
                "which works on disk."
            )
    if not text:
        raise UserError(f"{source} has no words. Give a sentence on each line, or a manifest.")
    try:
        orders = _count(np.frombuffer(text, np.intc), len(numbers), highest)
        with outputs.write(output) as file, ProgressBar(None, name="writing", unit="B") as bar:
            for lines in _arpa_lines(orders, list(numbers)):
                bar.update(file.write(lines.encode()))
    except MemoryError:
        raise UserError(
            f"the memory ran out. At --order {highest}, the {len(text):,} words of {source} take "
            f"up to {len(text) * highest * _BYTES / 1e9:,.1f} GB. Lower it, or use a part."
        ) from None
    sizes = ", ".join(f"{len(order.words):,} {n}-grams" for n, order in enumerate(orders, 1))
    print(f"{output}: {sizes}, from {text.count(0):,} sentences")
