"""ARPA files into a few flat arrays, which are cached and memory-mapped.

An n-gram is 16 bytes: a 64-bit hash of its words, its log10 probability and its back-off, sorted
by the hash. As in KenLM, two n-grams may share a hash, about once in 10^12 lookups.
"""

import json
import re
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import cache
import console
from console import ProgressBar, UserError
from extras.ngrams import fields
from extras.ngrams.fields import Fields
from text import Normalizer, split_words

START, END, UNKNOWN = "<s>", "</s>", "<unk>"
_VERSION = 6  # of the cache, whose spellings are normalised
_MOST_NGRAMS, _HIGHEST_ORDER = 500_000_000, 20
_MULTIPLIER, _MASK = 0x9E3779B97F4A7C15, 2**64 - 1
_COUNT = re.compile(r"\s*ngram\s+(\d{1,9})\s*=\s*(\d{1,18})\s*", re.I)
_SECTION = re.compile(rb"\\(\d{1,9})-grams:", re.I)


def _with_usual_markers(text: bytes) -> bytes:
    """Some files have <S> or <UNK>."""
    return re.sub(rb"<(?!/?s>|unk>)(?i:/?s|unk)>", lambda marker: marker[0].lower(), text)


def word_hash(word: str) -> int:
    return fields.hash_of(_with_usual_markers(word.encode(errors="surrogatepass")))


def ngram_hash(word_hashes: Iterable[Any]) -> Any:
    """Of one n-gram, or of an array of them."""
    key = 0
    for each in word_hashes:
        key = (key * _MULTIPLIER + each) & _MASK
    return key


def head(spelling: bytes) -> int:
    """The first eight bytes, as a number that sorts as they do."""
    return int.from_bytes(spelling[:8].ljust(8, b"\0"))


def _header(path: Path) -> tuple[dict[int, int], int]:
    """The promised counts by order, and the line of the first section's heading, past any prose."""
    counts: dict[int, int] = {}
    if path.suffix.lower() in (".bin", ".binary", ".klm", ".trie", ".dmp"):
        raise UserError(f"{path} is a binary of KenLM or Sphinx. Bring the ARPA file behind it.")
    for number, line in console.lines(path):
        if line.strip().lower() == "\\data\\":
            counts = {}
        elif count := _COUNT.fullmatch(line):
            counts[int(count[1])] = int(count[2])
        elif counts and line.strip().lower() == "\\1-grams:":
            if sum(counts.values()) > _MOST_NGRAMS or max(counts) > _HIGHEST_ORDER:
                raise UserError(
                    f"{path} is past the limits of {_MOST_NGRAMS:,} n-grams and order "
                    f"{_HIGHEST_ORDER}. Prune it."
                )
            return counts, number
        elif number > 10_000:
            break
    raise UserError(
        f"{path} is not an ARPA file: it has no `ngram 1=` line with `\\1-grams:` after it. To "
        "make one from text: lm.py train TEXT OUT.arpa"
    )


class _Ngrams(NamedTuple):
    """Some lines of one section."""

    block: Fields
    words: np.ndarray  # (lines, order): the numbers of their fields
    log10s: np.ndarray
    backoffs: np.ndarray


def _parsed(block: Fields, lines: range, order: int) -> _Ngrams:
    firsts = block.firsts[lines.start : lines.stop]
    extra = block.counts[lines.start : lines.stop] - (order + 1)
    log10s, backoffs = block.numbers(firsts), np.zeros(len(firsts))
    backoffs[extra == 1] = block.numbers(firsts[extra == 1] + order + 1)
    if not ((extra >= 0) & (extra <= 1) & (log10s < 1) & (backoffs < 1000)).all():
        raise ValueError
    words = firsts[:, None] + np.arange(1, order + 1)
    return _Ngrams(block, words, log10s.clip(min=-1000), backoffs.clip(min=-1000))


def _first_bad(block: Fields, lines: range, order: int) -> int:
    with suppress(ValueError):
        for line in lines:
            _parsed(block, range(line, line + 1), order)
    return line


def _stretches(path: Path, header_lines: int) -> Iterator[tuple[int, Fields, range]]:
    """The number at which a block of lines begins, the block, and some of its lines in a row.

    A line of one field, such as a section's heading, comes alone. An empty one is left out.
    """
    numbered = islice(console.lines(path), header_lines, None)
    while some := list(islice(numbered, 2000)):
        number, text = some[0][0], "".join([line for _, line in some])
        block = fields.split(_with_usual_markers(text.encode()))
        short = np.flatnonzero(block.counts < 2)
        for start, end in pairwise(sorted({0, len(block.counts), *short, *(short + 1)})):
            if block.counts[start]:
                yield number, block, range(start, end)


def _ngrams(path: Path, notes: list[str]) -> Iterator[_Ngrams]:
    (promised, header_lines), order, ended = _header(path), 1, False
    found = dict.fromkeys(promised, 0) | {1: 0}
    with ProgressBar(sum(promised.values()), name="reading the LM", unit=" n-grams") as bar:
        for number, block, lines in _stretches(path, header_lines):
            heading = block.text(block.firsts[lines[0]]) if block.counts[lines[0]] == 1 else b""
            if section := _SECTION.fullmatch(heading):
                order = int(section[1])
                continue
            if ended := heading.lower() == b"\\end\\":
                break
            try:
                found[order] += len(lines)
                ngrams = _parsed(block, lines, order)
            except (ValueError, KeyError):
                number += _first_bad(block, lines, order) if order in found else lines[0]
                raise UserError(
                    f"{path}:{number}: this is not a log10 probability, {order} words and perhaps "
                    "a back-off, in a section that the header counts. Mend the line, or copy the "
                    "file again."
                ) from None
            yield ngrams
            bar.update(len(lines))
    if not found[1] or (not ended and found != promised):
        raise UserError(f"{path} ends before its last n-grams. Copy it again.")
    if found != promised:
        count = sum(found.values())
        notes.append(f"warning: {path} has {count:,} n-grams, which is not what its header says.")


def _build(path: Path, folder: Path, notes: list[str]) -> None:
    keys, values, order = array("Q"), array("f"), 1
    lexicon: dict[bytes, tuple[float, int]] = {}  # the likeliest word for each normalised spelling
    normalize, has_other_forms = Normalizer(), False  # such as capitals
    for block, words, log10s, backoffs in _ngrams(path, notes):
        keys.frombytes(ngram_hash(block.hashes[words].T).tobytes())
        values.frombytes(np.stack([log10s, backoffs], 1).astype("f4").tobytes())
        order = max(order, words.shape[1])
        if words.shape[1] > 1:
            continue
        for field, log10 in zip(words[:, 0].tolist(), log10s.tolist(), strict=True):
            spelling = normalize((word := block.text(field)).decode()).encode()
            if spelling and b" " not in spelling and not re.fullmatch(rb"<.+>", word):
                entry = max(log10, -99), int(block.hashes[field])
                lexicon[spelling] = max(lexicon.get(spelling, entry), entry)
                has_other_forms |= spelling != word
    spellings = sorted(lexicon)
    ranks = np.argsort(keys)
    pairs = np.frombuffer(values, "f4").reshape(-1, 2)
    sorted_keys = np.frombuffer(keys, "u8")[ranks]
    shift = 64 - max(len(ranks) // 8, 1).bit_length()
    tops = np.arange(2 ** (64 - shift), dtype="u8") << shift
    arrays = {
        "keys": sorted_keys,
        # Where the keys with each value of the top bits begin, so that a search has few left.
        "bins": np.append(sorted_keys.searchsorted(tops), len(ranks)).astype("u4"),
        "log10s": pairs[ranks, 0],
        "backoffs": pairs[ranks, 1],
        "letters": np.frombuffer(b"".join(spellings), "u1"),
        "starts": np.cumsum([0, *map(len, spellings)], dtype="u4"),
        "heads": np.array([head(each) for each in spellings], "u8"),
        "word_log10s": np.array([lexicon[each][0] for each in spellings], "f4"),
        "word_hashes": np.array([lexicon[each][1] for each in spellings], "u8"),
    }
    for name, each in arrays.items():
        with console.replacing(folder / f"{name}.npy") as file:
            np.save(file, each)
    # A model of Chinese words can only be used where the spaces between them are written.
    several = sum(len(split_words(each.decode())) > 1 for each in spellings if not each.isascii())
    meta = {"order": order, "shift": shift, "by_character": several <= len(spellings) / 20}
    (folder / "meta.json").write_text(json.dumps(meta | {"has_other_forms": has_other_forms}))


def cached(path: Path) -> tuple[Path, str]:
    """The folder of this file's arrays, which are made on first use, and the file's stamp."""
    if not path.is_file():
        raise UserError(f"there is no file {path}. Give an ARPA file, or make one: lm.py train")
    real = path.resolve()
    folder = cache.stored(["arpa", _VERSION, str(real)], [real], partial(_build, path))
    return folder, cache.stamp([real])
