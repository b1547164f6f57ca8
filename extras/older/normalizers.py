"""A checkpoint keeps the normalisation of its time, and so do the runs that resume it."""

import unicodedata
from collections.abc import Iterable

from text import Normalizer


class _Second(Normalizer):
    """It split numbers at their signs, and told a letter's forms apart."""

    def one_form(self, text: str) -> str:
        return text

    def unpunctuated(self, text: str) -> str:
        return self.gapped(text)


class _First(_Second):
    """It also took tags for words, and knew no look-alikes of the apostrophe or the hyphen."""

    def is_tag(self, bracketed: str) -> bool:
        return False

    def alphabet(self, characters: Iterable[str]) -> set[str]:
        return {new for old in characters for new in self.within_word(old)} - {" "}

    def marked(self, text: str) -> str:
        text = unicodedata.normalize("NFC", self.ruled(text)).replace("İ", "i")
        return unicodedata.normalize("NFC", text.lower())


NORMALIZERS = {1: _First, 2: _Second, 3: Normalizer}
