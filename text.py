"""Transcripts into one clean form, and that form into tokens and back.

Normalisation goes by Unicode category, not by a list of letters, so it is right for any script:
letters, marks, tone signs and whole numbers stay, while punctuation and symbols go. What Unicode
calls the same letter becomes one letter. What only one language needs, its user writes as rules.
"""

import io
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise

import sentencepiece

from console import UserError, expanded, read_text, warn

BLANK = 0  # as in model.py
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
# A number with its signs, such as $3.50, -5°, 50% or 1,000.
_CURRENCIES = "$¢-¥֏؋৳฿៛₠-₿"
NUMBER = re.compile(
    rf"(?=[\d.+−{_CURRENCIES}-])"  # this only makes the search faster
    rf"(?:(?<![\w+−-])[+−-])?(?:[{_CURRENCIES}] ?)?(?:(?<![\w.])\.)?"
    rf"\d+(?:[.,:/٫٬]\d+)*(?:\s?[%٪‰°{_CURRENCIES}](?!\d))?"
)
# What people type for an apostrophe. Unicode has two as letters, which stay so where they are
# sounds. They are only another way to type it in Ukrainian, and in Uzbek's oʻ and gʻ.
APOSTROPHES = re.compile(
    r"[‘‛`´′᾽]|(?<=[\u0400-\u04ff])ʼ(?=\w)|(?<=g)ʻ(?=\w)|(?<=o)ʻ(?=[b-df-hj-np-tv-z])"
)
# Arabic's and N'Ko's strokes that only stretch a word, and Armenian's punctuation within one.
_DECORATIONS = "\u0640\u07fa\u055b\u055c\u055e"
# Letters that can be typed in parts, which Unicode's own composing leaves apart: Thai's and Lao's
# am, around any tone mark, Malayalam's chillus and Bengali's khanda ta.
_IN_PARTS = {
    "\u0e4d([\u0e48-\u0e4b]?)\u0e32": "\\1\u0e33",
    "\u0ecd([\u0ec8-\u0ecb]?)\u0eb2": "\\1\u0eb3",
}
_IN_PARTS |= {f"{part}\u0d4d\u200d": whole for part, whole in zip("ണനരലളക", "ൺൻർൽൾൿ", strict=True)}
_IN_PARTS |= {"ত\u09cd\u200d": "ৎ"}
_LOOK_ALIKES = ["'ʼʻꞌ", "şș", "ţț", "يی", "كک", "əǝә", "ɛε", "ɣγ", "gɡ"]


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


@cache
def _usual_form(char: str) -> str:
    """NFKC for letters and wide signs, but not for raised ones: ma⁵⁵ and pʰ are not ma55 and ph."""
    kind, category = unicodedata.decomposition(char), unicodedata.category(char)
    is_letter = category[0] == "L" or category == "Nd"
    if kind.startswith(("<wide>", "<narrow>")) or (is_letter and not kind.startswith("<su")):
        char = unicodedata.normalize("NFKC", char)
    return "".join(each for each in char if each not in _DECORATIONS and _replacement(each, ""))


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
    version: int = 3  # a checkpoint keeps the normalisation that it was trained with

    def __call__(self, text: str) -> str:
        text = self.unpunctuated(self.marked(text)) if self.enabled else self.ruled(text)
        # SentencePiece writes a space as ▁ and an unknown as ▅, so it could not give those back.
        words = text.replace(_GAP, " ").replace("▁", " ").replace("▅", " ").split()
        if self.enabled:
            loose = "".join(char for char in _JOINERS if char not in self.keep)
            words = [word.strip(loose) for word in words]
        return _composed(" ".join(filter(None, words)))

    @cached_property
    def _finder(self) -> re.Pattern[str]:
        longest_first = sorted(dict(self.rules), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)))

    def ruled(self, text: str) -> str:
        """After the rules, in one pass: what one has put, no other finds."""
        puts = dict(self.rules)
        return self._finder.sub(lambda found: puts[found[0]], _composed(text)) if puts else text

    def is_tag(self, bracketed: str) -> bool:
        return self.enabled and bracketed[0] not in self.keep

    def one_form(self, text: str) -> str:
        """With each character written in one way, and none that is invisible."""
        if text.isascii():
            return text
        return "".join(char if char in self.keep else _usual_form(char) for char in text)

    def marked(self, text: str) -> str:
        """Half-way: in lower case, with no tags, and with one form of each letter and mark."""
        text = _composed(self.one_form(self.ruled(text)))
        text = _composed(text.replace("İ", "i").lower())  # Python would give Turkish İ a second dot
        text = TAG.sub(lambda tag: " " if self.is_tag(tag[0]) else tag[0], text)
        text = APOSTROPHES.sub(lambda mark: mark[0] if mark[0] in self.keep else "'", text)
        return re.sub("[\u2010\u2011]", lambda mark: mark[0] if mark[0] in self.keep else "-", text)

    def gapped(self, text: str) -> str:
        """With a gap for each mark of punctuation, except within a script that has no spaces."""
        text = text.translate({ord(char): _replacement(char, self.keep) for char in set(text)})
        return re.sub(f"(?<={_UNSPACED}){_GAP}+(?={_UNSPACED})", "", text)

    def unpunctuated(self, text: str) -> str:
        """The same, but a number keeps its signs, and there an apostrophe joins nothing."""
        beside_unspaced = f"(?<={_UNSPACED})['’·]|['’·](?={_UNSPACED})"
        text = re.sub(beside_unspaced, lambda mark: mark[0] if mark[0] in self.keep else _GAP, text)
        parts = re.split(f"({NUMBER.pattern})", text)  # every second one is a number
        parts[::2] = map(self.gapped, parts[::2])
        text = "".join(parts).replace("−", "-")
        for typed, whole in () if text.isascii() else _IN_PARTS.items():  # once gaps are closed
            text = re.sub(typed, whole, text)
        return text

    def within_word(self, letters: str) -> str:
        """What these letters become in the middle of a word. No accent composes with a q."""
        return replace(self, rules=())(f"q{letters}q")[1:-1]

    def alphabet(self, characters: Iterable[str]) -> set[str]:
        """Every character that words made of these can have once normalised."""
        characters = set(characters)
        ruled = {new for old in characters for new in self.ruled(old)}
        ruled.update(*(put for find, put in self.rules if set(find) <= characters))
        if self.enabled and ruled & set("ʼʻ"):
            ruled.add("'")
        return {new for old in ruled for new in self.within_word(old)} - {" "}

    def removed(self, counts: dict[str, int]) -> str:
        """Those of the counted characters that are removed, commonest first, ready to print."""
        gone = [c for c in counts if self.enabled and not c.isspace() and not self.alphabet(c)]
        gone.sort(key=lambda char: -counts[char])
        return " ".join(f"{c if c.isprintable() else ascii(c)} ({counts[c]:,})" for c in gone)

    def remarks(self, texts: list[str]) -> Iterator[tuple[str, bool]]:
        """Each way in which a language's spelling may be harmed, and whether that is common."""
        sentences: Counter[str] = Counter()  # by mark, where ' stands for one at a word's edge
        examples: dict[str, str] = {}
        for text in texts if self.enabled else ():
            words = (word for word in self.marked(text).split() if len(split_words(word)) == 1)
            lost = {mark: word for word in words for mark in self._lost_marks(word)}
            sentences.update(lost.keys())
            examples = lost | examples
        for mark, count in sentences.most_common(4):
            word, share = examples[mark][:40], count / len(texts)
            what = "an apostrophe at a word's edge goes" if mark == "'" else f"{mark} splits a word"
            keep = self.keep + mark
            quoted = f'"{keep}"' if set(keep) <= set("'-") else shlex.quote(keep)
            change = f"{what} in {share:.1%} of the sentences: {word} becomes {self(word)}"
            yield (
                f"{change}. If it is part of the spelling, add --keep-chars={quoted}",
                share > 0.05,
            )
        if self.enabled and (example := case_is_spelling(texts)):
            yield f"case seems a part of the spelling, as in {example!r}: see --normalize off", True
        letters = set("".join(map(self, texts))) if self.enabled else set()
        for group in _LOOK_ALIKES:
            if len(both := [char for char in group if char in letters]) > 1:
                names = " and ".join(f"{c} ({unicodedata.name(c).lower()})" for c in both)
                yield f"the text has {names}. If they are one letter, use --text-rules.", True

    def _lost_marks(self, word: str) -> Iterator[str]:
        between_letters = r"(?<=[^\W\d_]|[\u0300-\u036f])[^\w\s](?=[^\W\d_])"
        yield from (x for x in re.findall(between_letters, word) if self.within_word(x) == " ")
        if re.search(r"(?<!\w)['’]\w|\w['’](?!\w)", word) and "'" not in self.keep:
            yield "'"


def case_is_spelling(texts: list[str]) -> str:
    """An example, if these are phones or a transliteration, in which S and s are two letters."""
    sentences = [split_words(TAG.sub(" ", text)) for text in texts]
    words = [word for sentence in sentences for word in sentence]
    mixed = [word for word in words if re.search("[a-z][A-Z]", word)]  # such as sAr
    if 5 * len(mixed) > len(words):
        return mixed[0][:40]
    lower = set(filter(str.islower, words))
    phones = [
        sentence
        for sentence in sentences
        if max(map(len, sentence), default=0) <= 3 and any(map(str.islower, sentence))
        if any(len(x) == 1 and x.isupper() and x.lower() in lower for x in sentence[1:])
    ]
    return " ".join(phones[0])[:40] if 5 * len(phones) > len(sentences) else ""


def read_rules(name: str | None) -> tuple[tuple[str, str], ...]:
    """From the file of --text-rules, if there is one."""
    if name and not expanded(name).is_file():
        raise UserError(f"there is no file {name}. Give --text-rules a text file.")
    rules: dict[str, str] = {}
    text = read_text(expanded(name), 1_000_000) if name else ""
    for number, line in enumerate(_composed(text).split("\n"), 1):
        if not line.strip(" \t"):
            continue
        # An editor may have taken the tab from the end of a line that puts nothing.
        find, _, put = line.rstrip("\t").partition("\t")
        if not put.startswith(" "):  # a space at the line's end cannot be seen, and is a slip
            put = put.rstrip(" ")
        if not find or "\t" in put or ("\t" not in line and " " in find):
            raise UserError(f"{name}:{number}: write what to find, one tab, and what to put.")
        if rules.setdefault(find, put) != put:
            raise UserError(f"{name}:{number}: an earlier line has {find} too. Keep only one.")
    return tuple(rules.items())


def is_unspaced(characters: dict[str, int]) -> bool:
    """Are these counts mostly of a script with no spaces?"""
    letters = {char: count for char, count in characters.items() if char.isalpha()}
    unspaced = sum(count for char, count in letters.items() if re.match(_UNSPACED, char))
    return 2 * unspaced > sum(letters.values())


def split_words(text: str) -> list[str]:
    """At spaces, and into characters where the script has no spaces."""
    return _WORD.findall(text)


def join_words(words: Iterable[str]) -> str:
    return re.sub(f"(?<={_UNSPACED}) (?={_UNSPACED})", "", " ".join(words))


def scored_words(text: str) -> str:
    """What WER counts, with spaces between. So the spacing of Chinese changes nothing."""
    return " ".join(split_words(text))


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

    def decoder_tokens(self, text: str, seconds: float) -> list[int]:
        """For a published decoder, which has tokens of its own. It raises if there are too many."""
        return []

    def decode(self, tokens: list[int]) -> str:
        return " ".join("".join(self.spellings[token] for token in tokens).split())

    def unknown(self, characters: Iterable[str]) -> list[str]:
        """Those of the characters that a model with this tokenizer can never write."""
        return sorted(self.normalize.alphabet(characters) - set(self.pieces()))

    def warn_of_unknown(self, characters: Iterable[str], name: str) -> None:
        if letters := [char for char in self.unknown(characters) if not char.isdecimal()]:
            warn(
                f"{name} has {' '.join(letters[:60])}, which the model cannot write, as its "
                "training text had none. They stay in the references, as errors."
            )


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
