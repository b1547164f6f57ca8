"""What normalisation does to a corpus's words, told before it can harm a language's spelling."""

import re
import shlex
import unicodedata
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

import checkpoint
from config import Config
from text import TAG, Normalizer, split_words

_MANY_SENTENCES = 0.05
_LOOK_ALIKES = ["'ʼʻꞌ", "şș", "ţț", "يی", "كک", "əǝә", "ɛε", "ɣγ", "gɡ"]
# Between two letters or their accents, in a script that has words.
_INNER_MARK = re.compile(r"(?<=[^\W\d_]|[\u0300-\u036f])[^\w\s](?=[^\W\d_])")
_OUTER_APOSTROPHE = re.compile(r"(?<!\w)['’]\w|\w['’](?!\w)")


def normalizer_of(args: Namespace, usual: Normalizer) -> Normalizer:
    """`usual`, but for those of a command's text flags that were given."""
    if args.normalize:
        usual = replace(usual, enabled=args.normalize == "on")
    if args.keep_chars is not None:
        usual = replace(usual, keep=args.keep_chars)
    if args.text_rules:
        usual = replace(
            usual, rules=checkpoint.normalizer(Config(text_rules=args.text_rules)).rules
        )
    return usual


class Survey:
    """Of some transcripts. Marks are counted by the sentence."""

    def __init__(self, texts: Iterable[str], normalize: Normalizer) -> None:
        self._normalize, self._sentences = normalize, 0
        self._marks: Counter[str] = Counter()  # ' stands for one at a word's start or end
        self._examples: dict[str, str] = {}
        self._words: Counter[str] = Counter()
        for text in texts if normalize.enabled else ():
            self._sentences += 1
            self._words.update(TAG.sub(" ", text).split())
            found = {
                mark: word for word in normalize.marked(text).split() for mark in self._lost(word)
            }
            self._marks.update(found.keys())
            self._examples = found | self._examples

    def _lost(self, word: str) -> Iterator[str]:
        if word.isalpha() or len(split_words(word)) > 1:
            return
        for mark in _INNER_MARK.findall(word):
            if self._normalize(f"a{mark}a") == "a a":
                yield mark
        if _OUTER_APOSTROPHE.search(word) and "'" not in self._normalize.keep:
            yield "'"

    def remarks(self) -> Iterator[tuple[str, bool]]:
        """Each way in which words are changed, and whether it is common enough to warn of."""
        for mark, count in self._marks.most_common(4):
            word, share = self._examples[mark][:40], count / self._sentences
            what = "an apostrophe at a word's edge goes" if mark == "'" else f"{mark} splits a word"
            keeping = self._normalize.keep + mark
            keeping = f'"{keeping}"' if set(keeping) <= set("'-") else shlex.quote(keeping)
            remark = (
                f"{what} in {share:.1%} of the sentences: {word} becomes {self._normalize(word)}. "
                f"If it is part of the spelling, add --keep-chars={keeping}"
            )
            yield remark, share > _MANY_SENTENCES
        letters = set(self._normalize(" ".join(self._words)))
        for group in _LOOK_ALIKES:
            if len(both := [char for char in group if char in letters]) > 1:
                names = " and ".join(f"{c} ({unicodedata.name(c).lower()})" for c in both)
                yield f"the text has {names}. If they are one letter, use --text-rules.", True

    def commonest(self, count: int) -> Iterator[str]:
        """The commonest words, then the commonest of those that lose more than a final stop."""
        changed = (
            word for word, _ in self._words.most_common()
            if self._normalize(word) != word.lower().strip('.,;:!?"“”')
        )  # fmt: skip
        kinds = {"commonest words": (word for word, _ in self._words.most_common(count))}
        kinds["commonest of those that change"] = changed
        for kind, words in kinds.items():
            some = list(islice(words, count))
            shown = (f"{word[:30]} > {self._normalize(word)[:30] or '(nothing)'}" for word in some)
            if some:
                yield f"{kind}, before and after: {' | '.join(shown)}"
