"""Normalisation keeps a language's spelling, or says what it does and how to stop it."""

import pytest
import torch
from helpers import ROOT, SMALL, decoded, rows_of, train, write_lines
from hypothesis import given
from hypothesis import strategies as st

import data
import manifest
import prepare
from console import UserError
from extras.older import NORMALIZERS
from harness import checkpoint
from harness.corpus import open_corpus
from harness.migrations import FORMAT
from text import Normalizer, read_rules, train_tokenizer


@pytest.mark.parametrize(
    ("forms", "clean"),
    [
        (["to‘g‘ri", "toʻgʻri", "to'g'ri", "to`g`ri", "to’g’ri"], "to'g'ri"),
        (["пʼять", "п'ять", "п’ять"], "п'ять"),
        (["hoʻoponopono"], "hoʻoponopono"),
        (["[noise] open <unk> the [door slams] gate", "<s>open the gate</s>"], "open the gate"),
        (["a < b and c > d"], "a b and c d"),
    ],
)
def test_look_alikes_are_one_letter_and_tags_are_no_words(forms, clean):
    assert {Normalizer()(form) for form in forms} == {clean}


def test_what_is_kept_is_kept():
    assert Normalizer(keep="-'")("t\u2011ochtú γι’ bog‘") == "t-ochtú γι' bog'"
    assert Normalizer(keep="[]")("[noise] <unk>") == "[noise]"


@pytest.mark.parametrize(("text", "flag"), [("an t-ochtú lá", '"-"'), ("γι' αυτό", '"\'"')])
def test_a_mark_that_is_lost_from_many_words_is_warned_of(text, flag):
    ((remark, is_common),) = Normalizer().remarks([text, "a b"])
    assert is_common and remark.endswith(f"--keep-chars={flag}") and "50.0%" in remark
    assert not next(Normalizer().remarks([text, *["a b"] * 50]))[1]
    assert not list(Normalizer(keep="-'").remarks([text, "你好，世界"]))


def test_letters_that_only_look_alike_are_warned_of():
    ((remark, _),) = Normalizer().remarks(["şi și"])
    assert "cedilla" in remark and "--text-rules" in remark


rule_lists = st.dictionaries(st.text("aI0ş", min_size=1, max_size=2), st.text("bı 0a", max_size=3))


@given(rule_lists, st.text("aI0ş ʼя!", max_size=20), st.booleans())
def test_the_tokenizer_covers_whatever_the_rules_make(rules, text, enabled):
    normalize = Normalizer(enabled, rules=tuple(rules.items()))
    tokenizer = train_tokenizer(["x"], text + "x", "char", 0, normalize)
    assert tokenizer.decode(tokenizer.encode(text)) == normalize(text)
    assert tokenizer.decode(tokenizer.for_output.encode(normalize(text))) == normalize(text)


@pytest.fixture
def turkish(speech, tmp_path):
    rows = [row | {"text": f"[noise] IRMAK t-é {row['text']}َ"} for row in rows_of(speech[0])[:20]]
    (tmp_path / "rules").write_text("I\tı\r\n\r\n\u064e\t\r\ne\u0301\te\r\n", "utf-8-sig")
    return write_lines(tmp_path / "m.jsonl", rows), ["--text-rules", tmp_path / "rules"]


def test_the_check_shows_the_result_first(turkish, capsys):
    prepare.main(["check", str(turkish[0]), *map(str, turkish[1])])
    out = capsys.readouterr().out
    assert "IRMAK > ırmak" in out and "warning: - splits a word in 100.0%" in out
    prepare.main(["check", str(turkish[0]), "--keep-chars", "-"])
    out = capsys.readouterr().out
    assert "IRMAK > irmak" in out and "warning" not in out


def test_rules_live_in_the_checkpoint(turkish, tmp_path, capsys):
    (corpus, rules), out = turkish, tmp_path / "run"
    flags = [*SMALL, "--train", corpus, *rules, "--out", out]
    train(*flags, "--max-steps", 1)
    err = capsys.readouterr().err
    assert "20 in brackets" in err and '--keep-chars="-"' in err
    rules[1].write_text("I\ti\n")
    with pytest.raises(UserError, match="not those that this model trained with"):
        train(*flags, "--max-steps", 2)
    rules[1].unlink()
    train(*flags, "--max-steps", 2)
    train(*SMALL, "--init", out, "--train", corpus, "--out", tmp_path / "child", "--max-steps", 1)
    for run in out, tmp_path / "child":
        assert checkpoint.load(run).tokenizer.normalize("IRMAK éَ") == "ırmak e"
    assert "cannot write" not in decoded(capsys, out, corpus)[1]


@pytest.mark.parametrize("content", ["I ı", "a\tb\tc", "\tb", "a\tb\na\tc"])
def test_a_wrong_rule_names_its_line(turkish, content):
    turkish[1][1].write_text(f"x\ty\n{content}", "utf-8")
    with pytest.raises(UserError, match="rules:[23]: "):
        prepare.main(["check", str(turkish[0]), *map(str, turkish[1])])


def test_a_released_checkpoint_keeps_its_normalisation(tmp_path):
    saved = checkpoint.load(ROOT / "tests/kept/1/run/last.pt")
    checkpoint.save(saved, tmp_path / "again.pt")
    assert torch.load(tmp_path / "again.pt")["format"] == FORMAT
    for each in saved, checkpoint.load(tmp_path / "again.pt"):
        assert each.tokenizer.normalize("[noise] to‘g‘ri") == "noise to g ri"


@pytest.mark.parametrize(
    ("text", "first", "second"),
    [
        ("$3.50, -5° or 50%", "3 50 5 or 50", "3 50 5 or 50"),
        ("[noise] to‘g‘ri", "noise to g ri", "to'g'ri"),
        ("ＷｉFi 他说'好'了", "ｗｉfi 他说'好'了", "ｗｉfi 他说'好'了"),
        ("ท\u0e4d\u0e32 كت\u0640اب", "ท\u0e4d\u0e32 كت\u0640اب", "ท\u0e4d\u0e32 كت\u0640اب"),
        ("ինչո՞ւ İyi пʼять", "ինչո ւ iyi пʼять", "ինչո ւ iyi п'ять"),
    ],
)
def test_earlier_versions_give_what_they_gave(text, first, second):
    assert [NORMALIZERS[n](version=n)(text) for n in (1, 2)] == [first, second]


@pytest.mark.parametrize(
    ("rule", "clean"),
    [
        ("I\tı ", "ırmak co"),
        ("I\tı \t", "ırmak co"),
        ("&\t and ", "irmak and co"),
        ("&\t ", "irmak co"),
    ],
)
def test_a_space_at_a_rules_end_counts_only_beside_one_at_its_start(tmp_path, rule, clean):
    (tmp_path / "rules").write_text(rule + "\n", "utf-8")
    assert Normalizer(rules=read_rules(str(tmp_path / "rules")))("IRMAK&co") == clean


def test_capitals_that_only_validation_has_are_named_there(speech, tmp_path, capsys):
    rows = [row | {"text": f"Q {row['text']}"} for row in rows_of(speech[1])]
    flags = ["--train", speech[0], "--valid", write_lines(tmp_path / "v.jsonl", rows)]
    train(*SMALL, *flags, "--out", tmp_path / "run", "--normalize", "off", "--dry-run")
    err = capsys.readouterr().err
    assert "--valid has Q, which" in err and "--train has" not in err and "--init" not in err


@pytest.mark.parametrize(
    "numbers", ["$3.50 -5° 50% 1,000 12:30 +1/2 7\u00a0€", "٣٫٥٪ −4", "９．５％ ￥８"]
)
def test_every_sign_of_a_number_has_a_token_even_from_outside_the_sample(speech, tmp_path, numbers):
    rows = rows_of(speech[0])[:2]
    rows[1]["text"] = numbers
    index = open_corpus([write_lines(tmp_path / "m.jsonl", rows)])
    first_row = manifest.everything(index).sample(1)
    tokenizer = data.new_tokenizer(first_row)
    assert tokenizer.decode(tokenizer.encode(numbers)) == Normalizer()(numbers)
