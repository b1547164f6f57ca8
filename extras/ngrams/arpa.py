"""ARPA files into a few flat arrays, which are cached and memory-mapped.

An n-gram is 16 bytes: a 64-bit hash of its words, its log10 probability and its back-off, sorted
by the hash. As in KenLM, two n-grams may share a hash, about once in 10^12 lookups.
"""

import hashlib
import json
import re
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from console import ProgressBar, UserError, warn
from runtime import files, texts
from text import Normalizer, split_words

START, END, UNKNOWN = "<s>", "</s>", "<unk>"
_VERSION = 3  # of the cache
_MOST_NGRAMS, _HIGHEST_ORDER = 500_000_000, 20
_MULTIPLIER, _MASK = 0x9E3779B97F4A7C15, 2**64 - 1
_COUNT = re.compile(r"\s*ngram\s+(\d{1,9})\s*=\s*(\d{1,18})\s*", re.I)
_SECTION = re.compile(rb"\\(\d{1,9})-grams:", re.I)


def word_hash(word: str) -> int:
    marker = word.lower() if word.lower() in (START, END, UNKNOWN) else word
    digest = hashlib.blake2b(marker.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def ngram_hash(word_hashes: Iterable[int]) -> int:
    key = 0
    for each in word_hashes:
        key = (key * _MULTIPLIER + each) & _MASK
    return key


def head(spelling: bytes) -> int:
    """The first eight bytes, as a number that sorts as they do."""
    return int.from_bytes(spelling[:8].ljust(8, b"\0"))


class _Hashes(dict[bytes, int]):
    def __missing__(self, word: bytes) -> int:
        self[word] = word_hash(word.decode())
        return self[word]


def _header(path: Path, lines: Iterator[tuple[int, str]]) -> dict[int, int]:
    """The promised counts by order. It reads past any prose, up to the first section."""
    counts: dict[int, int] = {}
    for number, line in lines:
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
            return counts
        elif number > 10_000:
            break
    raise UserError(
        f"{path} is not an ARPA file: it has no `ngram 1=` line with `\\1-grams:` after it. To "
        "make one from text: lm.py train TEXT OUT.arpa"
    )


def _ngrams(path: Path) -> Iterator[tuple[list[bytes], float, float]]:
    """Each one's words, log10 probability and back-off."""
    lines = texts.lines(path)
    promised, order, ended = _header(path, lines), 1, False
    found = dict.fromkeys(promised, 0) | {1: 0}
    with ProgressBar(sum(promised.values()), name="reading the LM", unit=" n-grams") as bar:
        for number, line in lines:
            fields = line.encode().split()  # as bytes, where a no-break space is part of a word
            if len(fields) == 1 and (section := _SECTION.fullmatch(fields[0])):
                order = int(section[1])
            elif len(fields) == 1 and (ended := fields[0].lower() == b"\\end\\"):
                break
            elif fields:
                try:
                    log10 = float(fields[0])
                    backoff = float(fields.pop()) if len(fields) == order + 2 else 0.0
                    if len(fields) != order + 1 or not (log10 < 1 and backoff < 1000):
                        raise ValueError
                    found[order] += 1
                except (ValueError, KeyError):
                    raise UserError(
                        f"{path}:{number}: this is not a log10 probability, {order} words and "
                        "perhaps a back-off, in a section that the header counts. Mend the line, "
                        "or copy the file again."
                    ) from None
                yield fields[1:], log10, backoff
                if number % 65_536 == 0:
                    bar.update(65_536)
    if not found[1] or (not ended and found != promised):
        raise UserError(f"{path} ends before its last n-grams. Copy it again.")
    if found != promised:
        warn(f"{path} has {sum(found.values()):,} n-grams, which is not what its header says.")


def _build(path: Path, folder: Path) -> None:
    keys, values, hashes, order = array("Q"), array("f"), _Hashes(), 1
    lexicon: dict[bytes, tuple[float, int]] = {}  # the likeliest word for each normalised spelling
    normalize = Normalizer()
    for words, log10, backoff in _ngrams(path):
        keys.append(ngram_hash(map(hashes.__getitem__, words)))
        values.append(log10)
        values.append(backoff)
        order = max(order, len(words))
        if len(words) == 1 and not re.fullmatch(rb"<.+>", words[0]):
            spelling = normalize(words[0].decode()).encode()
            if spelling and b" " not in spelling:
                entry = max(log10, -99), keys[-1]
                lexicon[spelling] = max(lexicon.get(spelling, entry), entry)
    spellings = sorted(lexicon)
    ranks = np.argsort(keys, kind="stable")
    pairs = np.frombuffer(values, "f4").reshape(-1, 2)
    arrays = {
        "keys": np.frombuffer(keys, "u8")[ranks],
        "log10s": pairs[ranks, 0].clip(min=-1000),
        "backoffs": pairs[ranks, 1].clip(min=-1000),
        "letters": np.frombuffer(b"".join(spellings), "u1"),
        "starts": np.cumsum([0, *map(len, spellings)], dtype="u4"),
        "heads": np.array([head(each) for each in spellings], "u8"),
        "word_log10s": np.array([lexicon[each][0] for each in spellings], "f4"),
        "word_hashes": np.array([lexicon[each][1] for each in spellings], "u8"),
    }
    for name, each in arrays.items():
        with files.replacing(folder / f"{name}.npy") as file:
            np.save(file, each)
    # A model of Chinese words can only be used where the spaces between them are written.
    several = sum(len(split_words(each.decode())) > 1 for each in spellings if not each.isascii())
    meta = {"order": order, "by_character": several <= len(spellings) / 20}
    with files.replacing(folder / "meta.json") as file:
        file.write(json.dumps(meta).encode())


def cached(path: Path) -> Path:
    """The folder of this file's arrays, which are made on first use."""
    if not path.is_file():
        raise UserError(f"there is no file {path}. Give an ARPA file, or make one: lm.py train")
    with path.open("rb") as file:
        if file.read(24).startswith((b"mmap lm ", b"Trie Language Model")):
            raise UserError(
                f"{path} is a binary of KenLM or Sphinx, which only they can read. Bring the ARPA "
                "file that it was built from, or make one from text: lm.py train TEXT OUT.arpa"
            )
    name = ["arpa", _VERSION, str(path.resolve())]
    return files.cached(name, files.stamp([path]), lambda folder: _build(path, folder))
