"""Numbers and titles are scored and timed as they are said."""

import itertools
import json

import numpy as np
import pytest
import torch
from helpers import decoded, read_lines, rows_of, write_lines
from hypothesis import given
from hypothesis import strategies as st

import numerals
from decode import count_errors
from extras.recordings.align import Word, align
from extras.recordings.subtitles import Transcript, formatted
from text import Normalizer, train_tokenizer

normalize = Normalizer()


def errors(reference, hypothesis, language):
    both = numerals.as_said(normalize(reference), normalize(hypothesis), language, normalize)
    return count_errors([both[0]], [both[1]])


@pytest.mark.parametrize(
    ("language", "said", "written"),
    [
        ("en", "one five two three six", "1 5 2 3 6"),
        ("en", "one five two three six", "15236"),
        ("en", "in nineteen eighty four", "in 1984"),
        ("en", "one hundred and five or two thousand", "105 or 2,000"),
        ("en", "room four oh seven", "room 407"),
        ("en", "three point five zero", "3.50"),
        ("en", "the twenty first at ten thirty", "the 21st at 10:30"),
        ("en", "five dollars or fifty percent", "$5 or 50%"),
        ("en", "mister smith and doctor jones", "Mr. Smith and Dr. Jones"),
        ("en", "one thousand two hundred thirty four point five six", "1,234.56"),
        ("en", "ten o'clock, fifty percent", "10:00, 50 %"),
        ("en", "twenty five degrees c", "25°C"),
        ("en", "123 456", "123456"),
        ("fr", "quatre-vingt-une pages", "81 pages"),
        ("fr", "un cinq deux trois six", "1 5 2 3 6"),
        ("fr", "le deuxième fait trois virgule vingt-cinq", "le 2e fait 3,25"),
        ("ru", "двадцать одна книга", "21 книга"),
        ("ru", "один пять два три шесть", "15236"),
        ("hi", "पैंतालीस दिन", "४५ दिन"),
        ("zh", "我有二十三个", "我有23个"),
    ],
)
def test_a_number_and_its_words_are_no_error_either_way(language, said, written):
    for found in errors(said, written, language), errors(written, said, language):
        assert found.word_errors == found.character_errors == 0
    assert errors(said, written, "").word_errors > 0


@pytest.mark.parametrize(
    ("language", "reference", "hypothesis"),
    [
        ("en", "fifteen", "50"),
        ("en", "15", "50"),
        ("en", "take 1.5 mg", "take 15 mg"),
        ("en", "$2.50", "$250"),
        ("en", "1/2", "12"),
        ("en", "20.1", "21"),
        ("en", "$5k", "£5k"),
        ("de", "1,5 Liter", "15 Liter"),
        ("en", "five", "$5"),
        ("en", "five", "-5"),
        ("en", "fifth", "5km"),
        ("fr", "cinquante", "50%"),
        ("ru", "двадцать две", "21"),
        ("ml", "അഞ്ച്", "5"),
    ],
)
def test_another_number_is_still_an_error(language, reference, hypothesis):
    assert errors(reference, hypothesis, language).word_errors > 0


WORDS = st.lists(
    st.sampled_from("1 12 21 105 one two twenty twelve a mr mister".split()), max_size=3
)


@given(WORDS, WORDS)
def test_the_chosen_readings_are_real_and_near_the_best_of_all(reference, hypothesis):
    ours, theirs = (
        [numerals.readings(x, "en", normalize) for x in y] for y in (reference, hypothesis)
    )
    chosen = numerals.choose(ours, theirs)
    assert all(x in options for x, options in zip(sum(chosen, []), ours + theirs, strict=True))

    def count(first, second):
        return count_errors([" ".join(first)], [" ".join(second)]).word_errors

    pairs = itertools.product(itertools.product(*ours), itertools.product(*theirs))
    assert count(*chosen) <= min(itertools.starmap(count, itertools.islice(pairs, 300))) + 1


@given(
    st.text("0123456789٣.,:/$%-ast", max_size=40), st.sampled_from(["en", "fr", "ar", "ja", "xx"])
)
def test_any_word_has_a_reading(word, language):
    assert numerals.readings(word, language, normalize)


def test_a_long_text_is_read_between_its_agreeing_parts():
    said = " ".join(f"w{chr(97 + n % 26)} b c d e f nineteen eighty four" for n in range(2000))
    assert errors(said, said.replace("nineteen eighty four", "1984"), "en").word_errors == 0


@pytest.fixture
def with_digits(trained, speech, tmp_path, capsys):
    """Rows whose text is what the model writes, so that it makes no error."""
    decoded(capsys, trained, speech[0], "--output", tmp_path / "said.jsonl")
    rows = [row | {"text": row.pop("pred_text")} for row in read_lines(tmp_path / "said.jsonl")]
    digits = dict(
        zip("zero one two three four five six seven eight nine".split(), "0123456789", strict=True)
    )
    for row in rows:
        row["text"] = " ".join(digits.get(word, word) for word in row["text"].split())
    count = sum(char.isdecimal() for row in rows for char in row["text"])
    assert count
    return rows, count


def test_decoding_reads_numbers_by_the_column_or_the_flag(trained, with_digits, tmp_path, capsys):
    (rows, count), path = with_digits, tmp_path / "m.jsonl"
    scores, printed = decoded(capsys, trained, write_lines(path, rows))
    assert scores["substitutions"] == count
    assert f"{count} of the errors involve digits, on one side or both. Give --language" in printed
    assert decoded(capsys, trained, path, "--language", "en")[0]["wer"] == 0
    assert "no rules to read them in ml" in decoded(capsys, trained, path, "--language", "ml")[1]
    write_lines(path, [row | {"language": "en-GB"} for row in rows])
    assert decoded(capsys, trained, path, "--language", "fr")[0]["wer"] == 0


def test_text_rules_apply_to_both_sides(trained, speech, tmp_path, capsys):
    (rules := tmp_path / "rules.tsv").write_text("".join(f"{x}\ta\n" for x in "eiou"))
    decoded(capsys, trained, speech[1], "--output", tmp_path / "said.jsonl")
    rows = read_lines(tmp_path / "said.jsonl")
    path = write_lines(
        tmp_path / "m", [x | {"text": x["pred_text"].replace("e", "o")} for x in rows]
    )
    assert decoded(capsys, trained, path)[0]["wer"] > 0
    assert decoded(capsys, trained, path, "--text-rules", rules)[0]["wer"] == 0


def test_each_group_has_its_own_difference(trained, speech, tmp_path, capsys):
    rows = [
        row | {"age": "child" if n % 2 else "adult"} for n, row in enumerate(rows_of(speech[1]))
    ]
    path, other = write_lines(tmp_path / "m.jsonl", rows), tmp_path / "other.jsonl"
    decoded(capsys, trained, path, "--output", other)
    theirs = read_lines(other)
    write_lines(other, [x | {"pred_text": x["text"]} if x["age"] == "child" else x for x in theirs])
    scores, printed = decoded(capsys, trained, path, "--by", "age", "--against", other)
    adult, child = scores["by"]["adult"], scores["by"]["child"]
    assert adult["difference"] == 0 and child["difference"] == pytest.approx(child["wer"])
    assert child["difference_interval"][0] < child["difference"] < child["difference_interval"][1]
    assert "difference, and its interval" in printed and json.dumps(scores)


@pytest.mark.parametrize("is_given", [True, False])
@pytest.mark.parametrize(
    ("language", "written", "said"),
    [
        ("en", "Call 655 8740. Now", ["call", "six five five", "eight seven four zero", "now"]),
        ("fr", "En 1984, à 3", ["en", "mille neuf cent quatre vingt quatre", "à", "trois"]),
        ("ru", "Вот 21 книга", ["вот", "двадцать одна", "книга"]),
    ],
)
def test_a_number_is_timed_where_it_is_spoken(language, written, said, is_given):
    tokenizer = train_tokenizer(said, "".join(said), "char", 0, normalize)
    stretches = []
    for second, words in enumerate(said):
        path = [each for token in tokenizer.encode(words) for each in (token, 0)]
        stretches.append(
            (10.0 * second, (12 * torch.eye(len(tokenizer))[path]).log_softmax(1).numpy())
        )
    words = align(stretches, 0.1, written, tokenizer, language * is_given)
    assert [word.word for word in words] == written.split()
    assert [word.start for word in words] == pytest.approx(10 * np.arange(len(said)) + 0.2)
    assert [word.end for word in words] == pytest.approx(
        [at + len(x) / 10 - 0.1 for at, x in stretches]
    )


@pytest.mark.parametrize(
    ("title", "name"), [("Mr.", "Vladimir"), ("M.", "Dupont"), ("проф.", "Иванова")]
)
def test_a_title_stays_with_its_name(title, name, tmp_path):
    for before in range(8, 20):
        text = " ".join(["word"] * before + [title, name] + ["more"] * 9)
        words = [Word(x, 0.3 * n, 0.3 * n + 0.3, 1) for n, x in enumerate(text.split())]
        assert f"{title} {name}" in formatted({None: Transcript(text, words, 99)}, tmp_path, "srt")
