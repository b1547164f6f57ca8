import pickle

import pytest
from helpers import decoded, read_lines, rows_of
from hypothesis import given
from hypothesis import strategies as st
from test_decode import CHARACTERS, arpa_of, spelt

import transcribe
from console import UserError
from decode import beam_search
from extras.heads.rescoring import text_score
from extras.ngrams import hotwords
from extras.ngrams.fast_search import best_text
from extras.ngrams.fusion import Fusion, Weights, load
from extras.ngrams.hotwords import Boosted, read_hotwords
from text import Normalizer, train_tokenizer

TEXTS = st.lists(st.text("ab", min_size=1, max_size=3), min_size=1, max_size=3).map(" ".join)


@given(
    st.frozensets(TEXTS, min_size=1, max_size=4), st.lists(TEXTS).map(" ".join), st.integers(1, 5)
)
def test_only_whole_phrases_keep_their_bonus_however_a_text_is_spelt(phrases, text, size):
    boosted, padded = pickle.loads(pickle.dumps(Boosted(phrases))), f" {text} "
    ending = (
        [hotwords._bonus(each) for each in phrases if padded[:end].endswith(f" {each} ")]
        for end in range(len(padded) + 1)
    )
    state, total = boosted.start, 0
    for start in range(0, len(text), size):
        state, change = boosted.after(state, text[start : start + size])
        total += change
    expected = sum(max(each, default=0) for each in ending)
    assert total + boosted.ending(state) == pytest.approx(expected) == text_score(boosted, text)


def test_a_name_wins_where_it_was_nearly_recognised_though_the_lm_lacks_it(tmp_path):
    model, names = load(arpa_of(tmp_path, "aba", "aba b", "b aba")), frozenset(["abab"])
    for chance, expected in (0.02, "abab"), (1e-6, "aba"):
        output = spelt({2: 1}, {3: 1}, {2: 1}, {0: 1 - chance, 3: chance})
        for fusion in None, Fusion(model, Weights(0.01, 0), hotwords=names):
            assert beam_search(output, CHARACTERS, 4, fusion)[0].text == "aba"
            for search in beam_search, best_text:
                assert search(output, CHARACTERS, 4, Boosted(names, fusion))[0].text == expected
    listed, unlisted = (
        Fusion(model, Weights(1, 0), hotwords=each) for each in (names, frozenset())
    )
    assert text_score(listed, "abab") > text_score(unlisted, "abab")
    assert text_score(listed, "abb") == text_score(unlisted, "abb")


def test_a_script_with_no_spaces_needs_none_around_a_name():
    assert text_score(Boosted(frozenset(["北京"])), "我在北京住") == 2


def test_the_file_is_normalised_and_what_cannot_be_written_is_named(tmp_path, capsys):
    tokenizer, path = train_tokenizer(["new york ann"], "", "char", 0, Normalizer()), tmp_path / "h"
    path.write_bytes("New  York!\r\n\r\nZoë\r\n Ann".encode("utf-16"))
    assert read_hotwords(path, tokenizer) == {"new york", "ann"}
    assert "cannot write 1 of the hotwords, such as" in (err := capsys.readouterr().err)
    assert "h:3: Zoë" in err
    for text, message in ("\n", "no hotword"), ("ann\n" + "ann " * 50, "h:2: this is over"):
        path.write_text(text)
        with pytest.raises(UserError, match=message):
            read_hotwords(path, tokenizer)
    with pytest.raises(UserError, match="there is no file"):
        read_hotwords(tmp_path / "gone", tokenizer)


def test_commas_part_phrases_and_a_weight_is_named(tmp_path):
    tokenizer = train_tokenizer(["ann bob 1,000 10:30 你好"], "", "char", 0, Normalizer())
    path = tmp_path / "h"
    path.write_text("Ann, Bob,\n你、好；1,000\n10:30", "utf-8")
    assert read_hotwords(path, tokenizer) == {"ann", "bob", "你", "好", "1,000", "10:30"}
    weights = {"Ann :2.0": ":2.0", "Bob, Ann:5": ":5", "Ann\t-1.5": "-1.5", "你好：20": "：20"}
    for line, weight in weights.items():
        path.write_text(line)
        with pytest.raises(UserError, match=f"h:1: {weight} is a weight"):
            read_hotwords(path, tokenizer)


def test_the_commands_and_load_take_them(trained, speech, tmp_path, capsys):
    rows, path = rows_of(speech[1]), tmp_path / "words.txt"
    path.write_text("\n".join(row["text"] for row in rows))
    plain, _ = decoded(capsys, trained, speech[1], "--beam", 16)
    boosted, _ = decoded(capsys, trained, speech[1], "--hotwords", path, "--output", tmp_path / "o")
    assert boosted["wer"] < plain["wer"] or boosted["wer"] == 0
    arpa = arpa_of(tmp_path, "one two")
    assert (
        "best here"
        in decoded(
            capsys, trained, speech[1], "--hotwords", path, "--lm", arpa, "--tune", "--row", 1
        )[1]
    )
    said = transcribe.load(trained, hotwords=path)(rows[0]["audio_filepath"]).text
    assert said == read_lines(tmp_path / "o")[0]["pred_text"]
