import random
import unicodedata
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from text import BLANK, Normalizer, frames_needed, is_unspaced, train_tokenizer

TONES = "ɛ̀ ma˧˥ ma⁵⁵ tʰa kaʼa"


def tokenizer_for(texts, kind="bpe", size=100, normalize=None, characters=None):
    return train_tokenizer(
        texts, characters or "".join(texts), kind, size, normalize or Normalizer()
    )


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("Hi, Bob.", "hi bob"),
        ("a\u00a0b\tc\n", "a b c"),
        ("नमस्ते, दुनिया।", "नमस्ते दुनिया"),
        ("你好，世界。", "你好世界"),
        ("안녕, 세상!", "안녕 세상"),
        ("‘Don’t’ -- well-known", "don't well known"),
        (unicodedata.normalize("NFD", "Café Việt"), "café việt"),
        ("İyi ΟΔΟΣ", "iyi οδος"),
        ("می\u200cروم؟", "می\u200cروم"),
        ("co\u00adop col·legi", "coop col·legi"),
        (TONES, TONES),
    ],
)
def test_normalisation(text, clean):
    assert Normalizer()(text) == clean


@pytest.mark.parametrize(
    "number",
    "$3.50 -5° 50% 1,000 12:30 1/2 +44 .5 €1.000,50 3,5€ -$3 ₹1,00,000 ٣٫٥٪ ५०% 5‰".split(),
)
def test_a_number_stays_whole_with_its_signs(number):
    assert Normalizer()(f"It was ({number}), or {number}.") == f"it was {number} or {number}"


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("1, 2, 3.", "1 2 3"),
        ("COVID-19, pages 3-5", "covid 19 pages 3 5"),
        ("so...5 - 3", "so 5 3"),
        ("a $ sign, a % sign", "a sign a sign"),
    ],
)
def test_what_only_stands_beside_a_number_goes(text, clean):
    assert Normalizer()(text) == clean


@pytest.mark.parametrize(
    ("clean", "other"),
    [
        ("wifi 50%", "ｗｉＦｉ　５０％"),
        ("ガス", "ｶﾞｽ"),
        ("fine", "ﬁne"),
        ("ljubav", "ǈubav"),
        ("bold", "𝐁𝐨𝐥𝐝"),
        ("他说好了", "他说'好'了"),
        ("他说好了", "他说‘好’了"),
        ("ジョンスミス", "ジョン·スミス"),
        ("ท\u0e33", "ท\u0e4d\u0e32"),
        ("น\u0e49\u0e33", "น\u0e4d\u0e49\u0e32"),
        ("น\u0e49\u0e33", "น\u0e49\u0e4d\u0e32"),
        ("ຄ\u0eb3", "ຄ\u0ecd\u0eb2"),
        ("അവൻ", "അവന\u0d4d\u200d"),
        ("হঠাৎ", "হঠাত\u09cd\u200d"),
        ("كتاب", "كت\u0640\u0640اب"),
        ("سلام", "\ufeb3\ufefc\ufee1"),
        ("ש\u05c1לום", "\ufb2aלום"),
        ("ߒߞߏ", "ߒ\u07faߞߏ"),
        ("ինչու", "ինչո՞ւ"),
        ("ահա", "ահա՛"),
        ("-5", "−5"),
        ("٥٠٪", "٥٠\u200f٪"),
    ],
)
def test_what_unicode_calls_the_same_letter_is_one_letter(clean, other):
    assert Normalizer()(other) == Normalizer()(clean) == clean


# Characters that the rules treat specially, so that they often meet.
AWKWARD = (
    "aIgoİ 19.,:-−+$%°'’ʼʻ·[]<>好ｗ５％ท\u0e4d\u0e49\u0e32ന\u0d4d\u200d\u0640\ufe70\u0301\u00adя՞⁵▁"
)


def test_normalising_awkward_text_twice_changes_nothing():
    rng, normalize = random.Random(0), Normalizer()
    texts = ["".join(rng.choices(AWKWARD, k=rng.randint(1, 6))) for _ in range(8000)]
    assert [text for text in texts if normalize(normalize(text)) != normalize(text)] == []


def test_named_characters_are_kept_and_the_removed_are_reported():
    normalize = Normalizer(keep="-'")
    assert normalize("'Tis well-known, OK?!?") == "'tis well-known ok"
    assert normalize.removed(Counter("'Tis well-known, OK?!?")) == "? (2) , (1) ! (1)"


def test_off_keeps_case_and_punctuation():
    tokenizer = tokenizer_for(["Hi, Bob.", "<unk> <blank>"], normalize=Normalizer(enabled=False))
    for text in "Hi, Bob.", "<unk> <blank>":
        assert tokenizer.decode(tokens := tokenizer.encode(text)) == text
        assert BLANK not in tokens


@given(st.text(), st.booleans())
def test_normalising_twice_changes_nothing(text, enabled):
    normalize = Normalizer(enabled)
    assert normalize(normalize(text)) == normalize(text)


@given(st.text(), st.sampled_from(["char", "bpe"]), st.booleans())
def test_any_training_text_survives_a_round_trip(text, kind, enabled):
    tokenizer = tokenizer_for(["a b", text], kind, normalize=Normalizer(enabled))
    assert tokenizer.decode(tokenizer.encode(text)) == tokenizer.normalize(text)


@pytest.mark.parametrize("kind", ["char", "bpe"])
def test_tones_survive_the_tokenizer(kind):
    tokenizer = tokenizer_for([TONES], kind)
    assert tokenizer.decode(tokenizer.encode(TONES)) == TONES


def test_the_size_adapts_at_both_ends():
    han = [chr(0x4E00 + number) for number in range(300)]
    many = tokenizer_for(
        ["".join(random.Random(seed).sample(han, 30)) for seed in range(50)] + han, size=100
    )
    assert len(many) == 303 and not many.unknown(han)
    few = tokenizer_for(["one two", "two three", "three four", "four", "five"], size=5000)
    assert 15 < len(few) < 200 and len(few.encode("two three")) == 2


@pytest.mark.parametrize("kind", ["char", "bpe"])
def test_a_rare_letter_survives_even_from_outside_the_sample(kind):
    tokenizer = tokenizer_for(["the cat sat"] * 3000 + ["ø"], kind, characters="thecasøÞ")
    assert tokenizer.decode(tokenizer.encode("cøÞt")) == "cøþt"
    assert tokenizer.unknown("cat, Ñ") == ["ñ"]


def test_repeats_need_a_frame_between_them():
    assert [frames_needed(tokens) for tokens in ([], [5, 6], [5, 5, 5, 5])] == [0, 2, 7]


def test_cer_leads_only_for_scripts_without_spaces():
    assert [is_unspaced(Counter(text)) for text in ("你好 ok 世界", "สวัสดี", "hello", "안녕")] == [
        True,
        True,
        False,
        False,
    ]


def test_the_tokenizers_own_marks_do_not_break_it():
    texts = ["a ▅ b", "a▁b ⁇"]
    tokenizer = train_tokenizer(texts, "".join(texts), "char", 0, Normalizer(enabled=False))
    assert [tokenizer.decode(tokenizer.encode(text)) for text in texts] == ["a b", "a b ⁇"]
