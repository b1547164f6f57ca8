"""What decode.py says beyond the rates: intervals, comparisons, groups and doubtful labels."""

import math
import shutil

import numpy as np
import pytest
from helpers import decoded, read_lines, rows_of, write_lines, write_tone

import lm
from console import UserError
from decode import Hypothesis
from harness import comparison, decode_command, scoring
from harness.report import interval
from model import Model


@pytest.fixture
def saying(monkeypatch, trained, tmp_path, capsys):
    """Scores a system that writes what it is told to, from pairs of a reference and that."""
    sound = write_tone(tmp_path / "a.wav", 100)

    def scored(pairs, *flags, **columns):
        rows = [
            {"audio_filepath": str(sound), "offset": n, "duration": 1, "text": text}
            | {name: values[n] for name, values in columns.items()}
            for n, (text, _) in enumerate(pairs)
        ]

        def score(batches, recogniser, nbest, counting):
            found = zip(scoring.score(batches, recogniser), pairs, strict=True)
            results = [each._replace(hypotheses=[Hypothesis(text)]) for each, (_, text) in found]
            return [counting.scored(each, each.hypotheses[0]) for each in results]

        monkeypatch.setattr(decode_command, "score", score)
        return decoded(capsys, trained, write_lines(tmp_path / "m.jsonl", rows), *flags)

    return scored


def test_the_interval_is_the_binomials_for_one_word_utterances():
    spread = 1.96 * math.sqrt(0.2 * 0.8 / 2000)
    found = interval([1] * 400 + [0] * 1600, [1] * 2000, [""] * 2000)
    assert found == pytest.approx([0.2 - spread, 0.2 + spread], abs=0.003)


@pytest.mark.parametrize("utterances", [25, 70])
def test_the_paired_interval_of_equal_systems_covers_zero_95_times_in_100(utterances):
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        sizes, hardness = rng.integers(1, 20, utterances), rng.beta(1, 5, utterances)
        changes = rng.binomial(sizes, hardness) - rng.binomial(sizes, hardness)
        low, high = comparison.paired_interval(changes, sizes, [""] * utterances)
        covered.append(low <= 0 <= high)
    assert 0.925 < np.mean(covered) < 0.98


def test_speakers_are_resampled_where_they_are_named(saying, tmp_path):
    """Two of six speakers account for all the errors, and for all the change."""
    speakers, other = [n // 10 for n in range(60)], tmp_path / "other"
    pairs = [("a", "b" if speaker < 2 else "a") for speaker in speakers]
    saying([("a", "a")] * 60, "--output", other)
    apart, out = saying(pairs, "--against", other)
    assert "this system is worse" in out
    assert "is worse" in saying(pairs, "--against", other, speaker=["one"] * 60)[1]
    named, out = saying(pairs, "--against", other, speaker=speakers)
    assert "could be chance" in out and named["difference_interval"][0] == 0
    assert np.ptp(named["interval"]) > 2 * np.ptp(apart["interval"])


def test_errors_with_digits_are_counted_and_no_tokens_are_advised(saying):
    result, out = saying([("it is $3.50 or 50%", "it is three fifty or"), ("1,000 go", "no")])
    assert "5 of the errors involve digits" in out and result["words"] == 7
    assert "--init" not in out and "cannot write 3" not in out


def test_it_says_how_many_rows_were_trained_on(trained, speech, tmp_path, capsys):
    rows = rows_of(speech[0])[:7] + rows_of(speech[1])[:3]
    rows[0]["audio_filepath"] = shutil.copy(rows[0]["audio_filepath"], str(tmp_path / "copy.wav"))
    result, out = decoded(capsys, trained, write_lines(tmp_path / "m.jsonl", rows))
    assert result["trained_on"] == 7 and "trained on 7 of these 10 utterances" in out
    result, out = decoded(capsys, trained, speech[1])
    assert result["trained_on"] == 0 and "the model trained on" not in out


def test_errors_are_aligned_and_counted(saying):
    pairs = [("the cat sat down", "the hat sat"), ("cat", "hat"), ("", "\x1b[2J"), ("", "")]
    _, out = saying(pairs)
    assert "commonest errors: cat > hat (2), down > * (1)" in out and "\x1b" not in out
    assert "a.wav has 2 of 4 wrong\n  REF: the cat sat down\n" in out
    assert "  HYP: the hat sat ****\n             S        D\n" in out


@pytest.mark.parametrize("reference", ["我 用 iPhone 打 电话 给你", "我用iPhone打电话给你"])
def test_a_han_character_and_a_latin_word_are_one_unit_each_in_any_spacing(saying, reference):
    result, _ = saying([(reference, "我用iphone打电话给你")] * 5)
    assert result["wer"] == result["cer"] == 0
    result, _ = saying([(reference, "我 用iphane打电话给你")] * 5)
    assert result["interval"] == pytest.approx([1 / 8, 1 / 8]) and result["wer"] == 1 / 8
    result, _ = saying([("check the 电话 immediately", "check the 电 花 immediately")])
    assert result["wer"] == 1 / 5  # where most letters are Latin


def test_no_figure_is_given_that_would_mean_nothing(saying):
    result, out = saying([("go left", "go left")])
    assert result["interval"] is None and "95%" not in out
    result, out = saying([("", "go left")] * 3)
    assert result["wer"] is result["cer"] is None and "%" not in out and "wrote 6" in out
    assert "least likely" in saying([("go left", "go lift")] * 20)[1]
    assert "least likely" not in saying([("go left", "xx xxxxxxxxxxxxxxx")] * 20)[1]


def test_an_lm_that_has_the_sentences_is_named_and_wins_no_comparison(saying, tmp_path):
    texts = [f"go left {'up ' * n}and stop" for n in range(1, 13)]
    for name, lines in ("seen", texts), ("other", ["stop and go up", "left and up"]):
        (tmp_path / name).write_text("\n".join(lines))
        lm.main(["train", str(tmp_path / name), str(tmp_path / f"{name}.arpa")])
    saying([(text, "no") for text in texts], "--output", tmp_path / "o.jsonl")
    for name in "seen", "other":
        flags = ["--lm", tmp_path / f"{name}.arpa", "--lm-weight", 1, "--beam", 1]
        _, out = saying([(text, text) for text in texts], *flags, "--against", tmp_path / "o.jsonl")
        assert ("knows by heart, 12 of these 12" in out) == (name == "seen")
        assert ("this system is better" in out) == (name == "other")


def test_a_gain_is_shown_where_the_two_intervals_overlap(saying, tmp_path):
    def system(extra):
        return [("a " * 10, "b " * (wrong + extra) + "a " * (10 - wrong - extra)) for wrong in hard]

    hard, other = [0, 8, 1, 7] * 5, tmp_path / "other.jsonl"
    worse, _ = saying(system(1), "--output", other)
    write_lines(other, read_lines(other)[::-1])
    better, out = saying(system(0), "--against", other)
    assert better["interval"][1] > worse["interval"][0]
    assert better["difference"] == pytest.approx(better["wer"] - worse["wer"]) == -0.1
    assert better["difference_interval"] == pytest.approx([-0.1, -0.1])
    assert "this system is better" in out and "has 1 fewer wrong" in out
    same, out = saying(system(1), "--against", other)
    assert same["difference_interval"] == [0, 0] and "as many errors" in out


def test_a_few_lucky_utterances_are_no_proof(saying, tmp_path):
    saying([("a", "b")] * 4, "--output", tmp_path / "other")
    assert "could be chance" in saying([("a", "a")] * 4, "--against", tmp_path / "other")[1]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda rows: rows[1:], r"m.jsonl:1: .* is not in"),
        (lambda rows: [rows[0] | {"text": "c"}, rows[1]], r"m.jsonl:1: .* with this transcript"),
        (lambda rows: [*rows, rows[0] | {"offset": 7}], r"other:3: this utterance is not among"),
        (lambda rows: [rows[0], rows[1] | {"pred_text": None}], r"other:2: this is no row"),
    ],
)
def test_rows_that_do_not_match_are_an_error(saying, tmp_path, edit, message):
    pairs, other = [("a", "a"), ("b", "a")], tmp_path / "other"
    saying(pairs, "--output", other)
    write_lines(other, edit(read_lines(other)))
    with pytest.raises(UserError, match=message):
        saying(pairs, "--against", other)


def test_rates_by_a_column_and_the_rows_own_columns(saying, tmp_path):
    pairs = [("a b", "a b"), ("a b", "a c"), ("a b c d", "a"), ("a", "a")]
    columns = {"accent": ["north", "north", "south", None], "speaker": [1, 2, 2, 2], "age": [7] * 4}
    result, out = saying(pairs, "--by", "accent", "--output", tmp_path / "o", **columns)
    assert result["by"] == {
        "": {"wer": 0, "cer": 0, "utterances": 1},
        "north": {"wer": 1 / 4, "cer": 1 / 6, "utterances": 2},
        "south": {"wer": 3 / 4, "cer": 6 / 7, "utterances": 1},
    }
    assert out.index("south") < out.index("north")
    written = read_lines(tmp_path / "o")
    assert [(row["accent"], row["age"], row["errors"]) for row in written][1:3] == [
        ("north", 7, 1),
        ("south", 7, 3),
    ]
    assert saying(pairs, "--by", "speaker", **columns)[0]["by"]["2"]["utterances"] == 3
    assert list(saying(pairs, "--by", "age", **columns)[0]["by"]) == ["7"]
    with pytest.raises(UserError, match="a column acent. Did you mean accent"):
        saying(pairs, "--by", "acent", **columns)


def test_swapped_transcripts_are_the_least_likely(trained, speech, tmp_path, capsys):
    rows = rows_of(speech[0])
    rows[4]["text"], rows[9]["text"] = rows[9]["text"], rows[4]["text"]
    rows[20]["text"] *= 30  # which cannot fit
    path = write_lines(tmp_path / "m.jsonl", rows)
    _, out = decoded(capsys, trained, path, "--output", tmp_path / "o")
    listed = out[out.index("least likely") :].splitlines()[1:7]
    assert "inf" in listed[0] and "m.jsonl:21:" in listed[0]
    assert all(any(f"m.jsonl:{line}:" in each for each in listed) for line in (5, 10))
    losses = [row["loss"] for row in read_lines(tmp_path / "o")]
    assert losses[20] == 1e9 and losses[4] > 2 * np.median(losses[:20])


def test_one_wrong_duration_pads_no_other_row(trained, speech, tmp_path, capsys, monkeypatch):
    rows, sizes, infer = rows_of(speech[0])[:30], [], Model.infer
    for place, seconds in (3, 40), (7, 900):
        sound = write_tone(tmp_path / f"{seconds}.wav", seconds)
        rows[place] |= {"audio_filepath": str(sound), "duration": 1.5}

    monkeypatch.setattr(Model, "infer", lambda *a: sizes.append(a[1].numel() / 16000) or infer(*a))
    path = write_lines(tmp_path / "m.jsonl", rows)
    result, out = decoded(capsys, trained, path, "--output", tmp_path / "o")
    assert (result["utterances"], result["bad_rows"]) == (30, 2) and max(sizes) < 100
    assert "m.jsonl:8: " in out and "900.00 s, not 1.5 s" in out
    written = read_lines(tmp_path / "o")
    assert written[3]["loss"] > 0 and written[7]["loss"] is None
