"""Transcripts into one clean form, and that form into tokens and back.

Normalisation goes by Unicode category, not by a list of letters, so it is right for any script:
letters, marks, digits and tone signs stay, while punctuation and symbols go. It uses NFC, as NFKC
would turn the tones of `ma⁵⁵` into `ma55`. What only one language needs, its user writes as rules.
"""

import io
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise

import sentencepiece

BLANK = 0
_SPECIAL_TOKENS = 3  # the blank, the unknown character and the start of a word
_SILENT = ("<blank>", "<unk>")
_GAP = "\0"  # stands where punctuation was, until its neighbours are known
# Part of the spelling within a word, and punctuation elsewhere: the apostrophe, Catalan's middle
# dot, Hebrew's geresh and gershayim, and the joiners of Persian and the Indic scripts.
_JOINERS = "'·׳״\u200c\u200d"
# Thai, Lao, Myanmar, Khmer, kana and Han, which put no spaces between words.
_UNSPACED_RANGES = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
)
_UNSPACED = f"[{_UNSPACED_RANGES}]"
_WORD = re.compile(rf"{_UNSPACED}|[^\s{_UNSPACED_RANGES}]+")
TAG = re.compile(r"\[[^\[\]]{0,200}\]|<[^\s<>][^<>]{0,200}>")  # such as [noise] or <unk>
# What people type for an apostrophe. Unicode has two as letters, which stay so where they are
# sounds. They are only another way to type it in Ukrainian, and in Uzbek's oʻ and gʻ.
_APOSTROPHES = re.compile(
    r"[‘‛`´′᾽]|(?<=[\u0400-\u04ff])ʼ(?=\w)|(?<=g)ʻ(?=\w)|(?<=o)ʻ(?=[b-df-hj-np-tv-z])"
)
_HYPHENS = re.compile("[\u2010\u2011]")
_GAP_IN_UNSPACED = re.compile(f"(?<={_UNSPACED}){_GAP}+(?={_UNSPACED})")


def _fold(text: str) -> str:
    """Lower case in NFC. Python would give Turkish İ a second dot."""
    text = unicodedata.normalize("NFC", text).replace("İ", "i")
    return unicodedata.normalize("NFC", text.lower())


@cache
def _replacement(char: str, keep: str) -> str:
    category = unicodedata.category(char)
    if char in keep or char in _JOINERS:
        return char
    if char.isspace() or char == "\u200b":
        return " "
    if char == "’":
        return "'"
    if category == "Cf" or "\ufe00" <= char <= "\ufe0f":  # invisible, such as a soft hyphen
        return ""
    is_tone = category == "Sk" and char > "\xff"
    return char if category[0] in "LMN" or category in ("Co", "Cn") or is_tone else _GAP


@dataclass(frozen=True)
class Normalizer:
    enabled: bool = True  # off: case and punctuation stay, and only the spacing is tidied
    keep: str = ""
    rules: tuple[tuple[str, str], ...] = ()  # what to find and what to put, before all else
    version: int = 2  # a checkpoint keeps its own. 1 knew no tags and no look-alikes

    @cached_property
    def _finder(self) -> re.Pattern[str]:
        longest_first = sorted(dict(self.rules), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)))

    def ruled(self, text: str) -> str:
        """After the rules, in one pass: what one has put, no other finds."""
        if not self.rules:
            return text
        puts = dict(self.rules)
        return self._finder.sub(lambda found: puts[found[0]], unicodedata.normalize("NFC", text))

    def is_tag(self, bracketed: str) -> bool:
        return self.enabled and self.version > 1 and bracketed[0] not in self.keep

    def marked(self, text: str) -> str:
        """Half-way: in lower case, with no tags, and with one form of each mark."""
        text = _fold(self.ruled(text))
        if self.version == 1:
            return text
        text = TAG.sub(lambda tag: " " if self.is_tag(tag[0]) else tag[0], text)
        text = _APOSTROPHES.sub(lambda mark: mark[0] if mark[0] in self.keep else "'", text)
        return _HYPHENS.sub(lambda mark: mark[0] if mark[0] in self.keep else "-", text)

    def __call__(self, text: str) -> str:
        text = self.marked(text) if self.enabled else self.ruled(text)
        if self.enabled:
            text = text.translate({ord(char): _replacement(char, self.keep) for char in set(text)})
            text = _GAP_IN_UNSPACED.sub("", text)
        # SentencePiece writes a space as ▁ and an unknown as ▅, so it could not give those back.
        words = text.replace(_GAP, " ").replace("▁", " ").replace("▅", " ").split()
        if self.enabled:
            loose = "".join(char for char in _JOINERS if char not in self.keep)
            words = [word.strip(loose) for word in words]
        return unicodedata.normalize("NFC", " ".join(filter(None, words)))

    def alphabet(self, characters: Iterable[str]) -> set[str]:
        """Every character that text made of these can have once normalised, but for the space."""
        characters = set(characters)
        ruled = {new for old in characters for new in self.ruled(old)}
        ruled.update(*(put for find, put in self.rules if set(find) <= characters))
        if self.enabled and self.version > 1 and ruled & set("ʼʻ"):
            ruled.add("'")
        plain = replace(self, rules=())
        return {new for old in ruled for new in plain(f"0{old}0")[1:-1]} - {" "}

    def removed(self, counts: dict[str, int]) -> str:
        """Those of the counted characters that are removed, commonest first, ready to print."""
        gone = [c for c in counts if self.enabled and not c.isspace() and not self.alphabet(c)]
        gone.sort(key=lambda char: -counts[char])
        return " ".join(f"{c if c.isprintable() else ascii(c)} ({counts[c]:,})" for c in gone)


def is_unspaced(characters: dict[str, int]) -> bool:
    """Are these counts mostly of a script with no spaces, for which CER says more than WER?"""
    letters = {char: count for char, count in characters.items() if char.isalpha()}
    unspaced = sum(count for char, count in letters.items() if re.match(_UNSPACED, char))
    return 2 * unspaced > sum(letters.values())


def split_words(text: str) -> list[str]:
    """At spaces, and into characters where the script has no spaces."""
    return _WORD.findall(text)


def join_words(words: Iterable[str]) -> str:
    return re.sub(f"(?<={_UNSPACED}) (?={_UNSPACED})", "", " ".join(words))


def scored_characters(text: str) -> str:
    """What CER counts. Beside a script with no spaces, a space is only a matter of style."""
    return re.sub(f"(?<={_UNSPACED}) | (?={_UNSPACED})", "", text)


@dataclass
class Tokenizer:
    """A SentencePiece model, with the normalisation that its text must go through first."""

    model: bytes
    normalize: Normalizer

    @cached_property
    def _pieces(self) -> sentencepiece.SentencePieceProcessor:
        return sentencepiece.SentencePieceProcessor(model_proto=self.model)

    def pieces(self) -> list[str]:
        return [self._pieces.id_to_piece(token) for token in range(self._pieces.get_piece_size())]

    @cached_property
    def spellings(self) -> list[str]:
        """What each token adds to the text. A word starts with a space."""
        return ["" if each in _SILENT else each.replace("▁", " ") for each in self.pieces()]

    @cached_property
    def for_output(self) -> "Tokenizer":
        """For text that a model wrote. The rules are for people's, and must not apply twice."""
        return replace(self, normalize=replace(self.normalize, rules=()))

    def __len__(self) -> int:
        return len(self.spellings)

    def encode(self, text: str) -> list[int]:
        return self._pieces.encode(self.normalize(text))

    def decode(self, tokens: list[int]) -> str:
        return " ".join("".join(self.spellings[token] for token in tokens).split())

    def unknown(self, characters: Iterable[str]) -> list[str]:
        """Those of the characters that a model with this tokenizer can never write."""
        return sorted(self.normalize.alphabet(characters) - set(self.pieces()))


def train_tokenizer(
    texts: Iterable[str], characters: Iterable[str], kind: str, size: int, normalize: Normalizer
) -> Tokenizer:
    """Learn pieces from a sample of `texts`, yet cover all the `characters` of the corpus.

    `size` gives way at both ends: every character gets a token, and little text gives few pieces.
    """
    sentences = [sentence for sentence in map(normalize, texts) if sentence]
    alphabet = sorted(normalize.alphabet(characters) | set("".join(sentences)) - {" "})
    smallest = len(alphabet) + _SPECIAL_TOKENS
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences + alphabet),
        model_writer=model,
        model_type=kind,
        vocab_size=smallest if kind == "char" else max(size, smallest),
        hard_vocab_limit=False,
        character_coverage=1.0,
        required_chars="".join(alphabet),
        normalization_rule_name="identity",
        max_sentence_length=1 << 20,
        pad_id=BLANK,
        pad_piece="<blank>",
        unk_id=1,
        unk_surface="",
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    return Tokenizer(model.getvalue(), normalize)


def frames_needed(tokens: list[int]) -> int:
    """CTC takes a frame for each token, and one more for the blank between two that are equal."""
    return len(tokens) + sum(a == b for a, b in pairwise(tokens))
