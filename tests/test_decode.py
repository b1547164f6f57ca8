import itertools
import json
import math
import shutil
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from helpers import decoded, metric, read_lines, rows_of, run, train, write_lines
from hypothesis import given
from hypothesis import strategies as st

import lm
from console import UserError
from decode import beam_search, count_errors, greedy
from extras import search_options as options
from extras import synth
from extras.heads.rescoring import text_score
from extras.ngrams import fast_search as fast
from extras.ngrams import fusion as lm_fusion
from extras.ngrams import tuning
from extras.ngrams.fusion import Fusion, Weights
from harness import decode_command
from harness.loading import load
from model import Model
from text import Normalizer


def test_a_blank_keeps_double_letters_and_padding_says_nothing():
    paths = torch.tensor([[2, 0, 2, 1], [2, 2, 1, 1]])
    assert greedy(torch.nn.functional.one_hot(paths).float(), torch.tensor([3, 2])) == [[2, 2], [2]]


def test_a_frame_that_is_not_a_number_is_passed_over():
    log_probs = np.log([[0.1, 0.8, 0.1], [np.nan] * 3, [0.1, 0.1, 0.8]])
    assert beam_search(log_probs, ["", "a", "b"], 4)[0].text == "ab"


def test_an_empty_reference_counts_insertions():
    assert count_errors(["", "a b"], ["x", "a b"]).wer == 0.5
    assert count_errors([""], ["x y"]).insertions == 2
    assert count_errors([""], [""]).wer == 0


def test_counts_are_summed_not_rates_averaged():
    total = count_errors(["a"], ["b"]) + count_errors(["a b c d", "e f g"], ["a b d", "e f g h"])
    assert (total.substitutions, total.deletions, total.insertions) == (1, 1, 1)
    assert (total.wer, total.cer) == (3 / 8, 5 / 13)


def test_normalised_references_score_no_errors():
    references = [Normalizer()(text) for text in ("Hi, Bob.", "a\u00a0b")]
    assert count_errors(references, ["hi bob", "a b"]).wer == 0


def test_it_needs_only_a_checkpoint_and_agrees_with_validation(trained, speech, tmp_path, capsys):
    (tmp_path / "alone.pt").write_bytes((trained / "last.pt").read_bytes())
    result, _ = decoded(
        capsys, tmp_path / "alone.pt", speech[1], "--output", tmp_path / "said.jsonl"
    )
    last = read_lines(trained / "metrics.jsonl")[-1]
    assert (result["wer"], result["cer"], result["utterances"]) == (last["wer"], last["cer"], 11)
    assert 0 < result["cer"] < 0.7
    said = read_lines(tmp_path / "said.jsonl")
    assert [row["text"] for row in said] == [row["text"] for row in read_lines(speech[1])]
    assert (
        count_errors([r["text"] for r in said], [r["pred_text"] for r in said]).wer == result["wer"]
    )


def test_every_row_is_scored_however_short_or_broken(trained, speech, tmp_path, capsys):
    rows = rows_of(speech[1])[:2]
    rows[1]["duration"] = 0.5  # wrong, so it is named, but all of it is heard
    for samples in 0, 1, 399, 800:
        soundfile.write(tmp_path / f"{samples}.wav", np.zeros(samples), 16000)
        rows.append({"audio_filepath": f"{samples}.wav", "text": "go"})
    rows.append({"audio_filepath": "gone.wav", "duration": 1, "text": "one two ñ"})
    result, err = decoded(
        capsys, trained, write_lines(tmp_path / "m.jsonl", rows), "--output", tmp_path / "o"
    )
    said = read_lines(tmp_path / "o")
    assert result["utterances"] == len(said) == 7
    assert result["words"] == sum(len(row["text"].split()) for row in rows)
    assert (
        said[-1]["pred_text"] == "" and len(said[1]["pred_text"]) > 5 and result["deletions"] >= 3
    )
    assert "m.jsonl:7" in err and "gone.wav is missing" in err and "m.jsonl:2" in err
    assert "has ñ, which the model cannot write" in err


def test_a_batch_that_does_not_fit_is_halved(trained, small, speech, tmp_path, capsys, monkeypatch):
    roomy, infer, most = decoded(capsys, trained, speech[1])[0], Model.infer, 2

    def tight(model, waves, *rest):
        if len(waves) > most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return infer(model, waves, *rest)

    monkeypatch.setattr(Model, "infer", tight)
    assert decoded(capsys, trained, speech[1])[0] == roomy
    train(*small, "--out", tmp_path, "--max-steps", 1)
    assert len(metric(tmp_path, "wer")) == 1
    most = 0
    with pytest.raises(UserError, match="valid.jsonl:.* does not fit in memory"):
        decoded(capsys, trained, speech[1])


def test_the_output_cannot_erase_the_manifest(trained, speech):
    with pytest.raises(UserError, match="also an input"):
        decode_command.main([str(trained), str(speech[1]), "--output", str(speech[1])])


def test_a_mistake_is_one_paragraph_and_status_2(speech, tmp_path):
    out, err = run("decode.py", tmp_path / "nowhere", speech[1], status=2)
    assert out == "" and err.startswith("error: there is no checkpoint") and err.count("\n") == 1


CHARACTERS, PIECES = ["", " ", "a", "b"], ["", " a", "b", " ab", "a"]
SEARCHES = fast.best_text, beam_search


def arpa_of(folder, *sentences):
    (folder / "text.txt").write_text("\n".join(sentences), "utf-8")
    lm.main(["train", str(folder / "text.txt"), str(folder / "lm.arpa")])
    return folder / "lm.arpa"


@pytest.fixture(scope="module")
def small_lm(tmp_path_factory):
    return lm_fusion.load(
        arpa_of(tmp_path_factory.mktemp("lm"), "a b", "ab a", "b b ab", "ba a b", "a")
    )


def fused(model, text, weight, bonus):
    """By the LM's own sentence scores, where it knows every word."""
    if not set(text.split()) <= {"a", "b", "ab", "ba"}:
        return text_score(Fusion(model, Weights(weight, bonus)), text)
    return weight * math.log(10) * model.score(text) + bonus * len(text.split())


@pytest.mark.parametrize("spellings", [CHARACTERS, PIECES], ids=["characters", "pieces"])
@pytest.mark.parametrize("weight", [None, 0.8])
@given(seed=st.integers(0, 10**6), frames=st.integers(0, 5), sharpness=st.sampled_from([0.5, 3]))
def test_a_wide_beam_equals_brute_force(small_lm, spellings, weight, seed, frames, sharpness):
    logits = sharpness * np.random.default_rng(seed).normal(size=(frames, len(spellings)))
    log_probs, totals = torch.tensor(logits).log_softmax(-1).numpy(), defaultdict(float)
    for path in itertools.product(range(len(spellings)), repeat=frames):
        text = " ".join("".join(spellings[token] for token, _ in itertools.groupby(path)).split())
        totals[text] += math.exp(sum(log_probs[frame, token] for frame, token in enumerate(path)))
    scores = {
        text: math.log(total) + (fused(small_lm, text, weight, 1) if weight else 0)
        for text, total in totals.items()
    }
    found = beam_search(
        log_probs, spellings, 10**30, weight and Fusion(small_lm, Weights(weight, 1))
    )
    assert dict(found) == pytest.approx(scores, abs=1e-5)
    assert found[0].text == max(scores, key=scores.get)


@pytest.mark.parametrize("spellings", [CHARACTERS, PIECES], ids=["characters", "pieces"])
@given(seed=st.integers(0, 10**6), frames=st.integers(0, 5), penalty=st.sampled_from([0, 2]))
def test_the_fast_search_is_exact_if_the_scorer_forgets_nothing(spellings, seed, frames, penalty):
    class Remembering(Fusion):
        def after(self, state, spelling):
            text = state[1] + (spelling.lstrip(" ") if state[1][-1] == " " else spelling)
            return ((), text), text.count("ab") - state[1].count("ab")

    fusion = Remembering(SimpleNamespace(start=()), Weights(0, 0, blank_penalty=penalty))
    fusion.start, fusion.ending = ((), " "), lambda state: -len(state[1].split())
    log_probs = np.log(np.random.default_rng(seed).dirichlet([1] * len(spellings), frames))
    quick, plain = (search(log_probs, spellings, 10**30, fusion) for search in SEARCHES)
    assert dict(quick) == pytest.approx(dict(plain), abs=1e-6)


@pytest.mark.parametrize("spellings", [CHARACTERS, PIECES], ids=["characters", "pieces"])
@pytest.mark.parametrize("weights", [(0.5, 1), (1, 0, True, 2), (100, -100)])
def test_the_fast_search_is_as_often_right_as_the_plain_one(small_lm, spellings, weights):
    fusion, rng = Fusion(small_lm, Weights(*weights)), np.random.default_rng(0)
    right = np.zeros(2)
    for _ in range(100):
        log_probs = np.log(rng.dirichlet([0.3] * len(spellings), 8) + 1e-9)
        best = beam_search(log_probs, spellings, 1000, fusion)[0].text
        right += [search(log_probs, spellings, 16, fusion)[0].text == best for search in SEARCHES]
    assert right[0] >= right[1] - 5 > 10


def test_only_an_lm_gets_the_fast_search_as_hotwords_remember_too_little(trained, tmp_path):
    (tmp_path / "names").write_text("one")
    arpa, names = arpa_of(tmp_path, "one two"), tmp_path / "names"
    assert load(trained, lm=arpa, blank_penalty=1).recogniser.searching is fast.best_text
    assert load(trained, hotwords=names).recogniser.searching is beam_search


def test_a_blank_penalty_writes_what_the_model_doubts(small_lm):
    output = spelt({2: 1}, {0: 0.8, 3: 0.2})
    for search in SEARCHES:
        scorers = (Fusion(small_lm, Weights(0, 0, blank_penalty=x)) for x in (0, 1, 2))
        assert [search(output, CHARACTERS, 4, x)[0].text for x in scorers] == ["a", "a", "ab"]


def test_an_early_doubt_does_not_fill_the_beam(tmp_path):
    """Both first words stay in a beam of two, and leave no room for a later doubt."""
    fusion = Fusion(
        lm_fusion.load(arpa_of(tmp_path, *["a a a ba", "b a a ba"] * 9, "bb")), Weights(1, 0)
    )
    space, a, b, blank = {1: 1}, {2: 1}, {3: 1}, {0: 1}
    doubts = {2: 0.5, 3: 0.5}, {2: 0.12, 3: 0.88}
    output = spelt(doubts[0], space, a, space, a, space, b, blank, doubts[1])
    merged, crowded = (search(output, CHARACTERS, 2, fusion) for search in SEARCHES)
    assert {each.text[2:] for each in crowded} != {each.text[2:] for each in merged}
    assert {each.text[2:] for each in merged} == {"a a ba", "a a bb"}


def spelt(*frames):
    """Log-probabilities from each frame's probabilities by token."""
    table = np.full((len(frames), 5), 1e-12)
    for row, frame in zip(table, frames, strict=True):
        row[list(frame)] = list(frame.values())
    return np.log(table)


def test_the_beam_keeps_double_letters_and_sums_what_greedy_search_misses():
    a, blank = {2: 1}, {0: 1}
    assert beam_search(spelt(a, a, blank, blank, a, a), CHARACTERS, 4)[0].text == "aa"
    assert beam_search(spelt(a, a), CHARACTERS, 4)[0].text == "a"
    best = beam_search(spelt(*[{0: 0.6, 2: 0.4}] * 2), CHARACTERS, 4)[0]
    assert best == ("a", pytest.approx(math.log(0.64)))


def test_a_long_uncertain_row_does_not_underflow():
    log_probs = np.log(np.random.default_rng(0).dirichlet([1] * 4, 3000))
    assert -3000 < beam_search(log_probs, CHARACTERS, 2)[0].score < -750


def test_an_lm_decides_between_characters_where_there_are_no_spaces(tmp_path):
    model = lm_fusion.load(arpa_of(tmp_path, "他们好", "它好", "他们来"))
    log_probs, spellings = spelt({1: 1}, {2: 0.4, 3: 0.6}, {4: 1}), ["", " ", "他", "它", "们好"]
    assert beam_search(log_probs, spellings, 4)[0].text == "它们好"
    assert beam_search(log_probs, spellings, 4, Fusion(model, Weights(1, 0)))[0].text == "他们好"


def test_an_lm_helps_in_any_case_and_weight_0_is_no_lm(trained, speech, tmp_path, capsys):
    arpa = arpa_of(tmp_path, *(row["text"] for row in read_lines(speech[0])))
    (tmp_path / "upper.arpa").write_text(arpa.read_text().upper())
    _, pending = synth.make_corpus(tmp_path / "more", train_rows=60, valid_rows=50)

    def rows(*flags):
        result, err = decoded(capsys, trained, pending, "--output", tmp_path / "o", *flags)
        return result["wer"], [row["nbest"] for row in read_lines(tmp_path / "o")], err

    plain, with_lm = rows("--nbest", 3), rows("--nbest", 3, "--lm", arpa, "--lm-weight", 0.5)
    assert with_lm[0] < plain[0] and "0.0% of the words" in with_lm[2]
    assert (
        rows("--nbest", 3, "--lm", tmp_path / "upper.arpa", "--lm-weight", 0.5)[:2] == with_lm[:2]
    )
    assert rows("--nbest", 3, "--lm", arpa, "--lm-weight", 0)[:2] == plain[:2]
    for nbest in plain[1]:
        scores = [each["score"] for each in nbest]
        assert (
            len({each["text"] for each in nbest}) == len(nbest) and scores == sorted(scores)[::-1]
        )
    assert max(map(len, plain[1])) == 3


def test_an_lm_of_other_words_is_reported(trained, speech, tmp_path, capsys):
    _, err = decoded(capsys, trained, speech[1], "--lm", arpa_of(tmp_path, "hola mundo"))
    assert "warning: 100.0% of the words" in err


@pytest.fixture
def passes(monkeypatch):
    """It grows by one whenever a model hears a batch."""
    calls, infer = [], Model.infer
    monkeypatch.setattr(Model, "infer", lambda *a: calls.append(1) or infer(*a))
    return calls


@pytest.fixture
def own_lm(speech, tmp_path):
    return arpa_of(tmp_path, *(row["text"] for row in read_lines(speech[0])))


def flags_of(figures):
    return str(Weights(*(figures[name] for name in Weights._fields))).split()


def test_tuning_takes_one_pass_and_its_flags_repeat_its_result(
    trained, speech, own_lm, capsys, passes
):
    flags = trained, speech[1], "--lm", own_lm
    usual, one_pass = decoded(capsys, *flags, "--lm-weight", 0.5)[0], len(passes)
    tuned, _ = decoded(capsys, *flags, "--tune")
    assert len(passes) == 2 * one_pass and tuned["wer"] <= usual["wer"]
    assert decoded(capsys, *flags, *flags_of(tuned))[0] == tuned


def test_a_run_finds_its_weights_once_for_each_lm(trained, speech, own_lm, capsys, passes):
    tuned, _ = decoded(capsys, trained, speech[1], "--lm", own_lm, "--tune")
    unasked, err = decoded(capsys, trained, speech[0], "--lm", own_lm, "--row", 1)
    assert (
        flags_of(unasked) == flags_of(tuned) and "on 11 of the run's validation utterances" in err
    )
    passes.clear()
    assert str(load(trained, lm=own_lm).recogniser.scorer.weights).split() == flags_of(tuned)
    assert not passes
    arpa_of(own_lm.parent, "hola mundo")  # in the same file
    assert not load(trained, lm=own_lm).recogniser.scorer.weights.lexicon and passes


def test_two_ranks_find_the_same_weights(trained, speech, own_lm, capsys):
    printed, _ = run("decode.py", trained, speech[1], "--lm", own_lm, ranks=2)
    tuned, _ = decoded(capsys, trained, speech[1], "--lm", own_lm, "--tune")
    assert flags_of(json.loads(printed.splitlines()[-1])) == flags_of(tuned)


@pytest.mark.parametrize("reason", ["has seen most", "cannot be read", None])
def test_rows_that_cannot_judge_an_lm_do_not(trained, speech, own_lm, tmp_path, capsys, reason):
    copy, rows = shutil.copytree(trained, tmp_path / "run"), rows_of(speech[1])
    if reason == "has seen most":
        arpa_of(tmp_path, *(row["text"] for each in speech for row in read_lines(each)))
    elif reason:
        gone = [row | {"audio_filepath": f"{n}.wav"} for n, row in enumerate(rows)]
        write_lines(copy / "valid.jsonl", gone)
    else:
        (copy / "valid.jsonl").unlink()
    assert load(copy, lm=own_lm).recogniser.scorer.weights == options.weights(None, None, None)
    assert (reason or "the LM has --lm-weight") in capsys.readouterr().err


@given(st.integers(0, 10**6))
def test_a_lexicon_gives_only_its_words_where_the_model_leaves_any_room(small_lm, seed):
    log_probs = np.log(np.random.default_rng(seed).dirichlet([20] * 4, 30))
    found = beam_search(log_probs, CHARACTERS, 16, Fusion(small_lm, Weights(0, 0, True)))
    assert set(found[0].text.split()) <= {"a", "b", "ab", "ba"}


def test_a_lexicon_mends_a_word_that_the_lm_alone_lets_by_but_keeps_a_hotword(small_lm):
    output = spelt({2: 1}, {3: 1}, {2: 0.99, 0: 0.01})

    def said(lexicon, **more):
        fusion = Fusion(small_lm, Weights(0.1, 0, lexicon), **more)
        return beam_search(output, CHARACTERS, 64, fusion)[0].text

    assert [said(False), said(True), said(True, hotwords={"aba"})] == ["aba", "ab", "aba"]


def test_tuning_finds_the_bottom_of_a_bowl():
    def bowl(weights):
        others = abs(weights.blank_penalty - 2) - weights.lexicon
        return (weights.lm_weight - 1) ** 2 + 0.01 * (weights.word_bonus + 1) ** 2 + others

    assert tuning.lowest(bowl, None) == (1, -1, True, 2)
    assert tuning.lowest(bowl, "off") == (1, -1, False, 2)
    assert tuning.lowest(lambda _: 0, None) == (0.15, 0.45, False, 0)


def test_a_frames_work_does_not_grow_with_the_vocabulary():
    class Spellings(list):
        looked_up = 0

        def __getitem__(self, token):
            self.looked_up += 1
            return super().__getitem__(token)

    flat = torch.randn(5, 5000, generator=torch.manual_seed(0)).mul(0.1).log_softmax(-1).numpy()
    spellings = Spellings(["", *(f" {n}" for n in range(4999))])
    assert len(beam_search(flat, spellings, 1000)) == 1000
    assert 1000 < spellings.looked_up < 5 * 40 * 1000


def test_spaces_beside_a_script_with_none_are_no_errors():
    counts = count_errors(
        ["我 用 iPhone 打 电话", "go 你 好 now then"], ["我用iPhone打电话", "go你好nowthen"]
    )
    assert (counts.character_errors, counts.characters) == (1, 11 + 12)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tune", "--lm"),
        ("--beam 0", "from 1"),
        ("--lm-weight nan", "from 0"),
        ("--lm-weight 1", "--lm"),
        ("--nbest 3", "--output"),
        ("--nbest 3 --beam 2 --output o", "Raise"),
        ("--lm gone", "no file gone"),
        ("--row 12", "are 11 utterances"),
    ],
)
def test_flags_that_make_no_sense_are_refused(trained, speech, flags, message):
    with pytest.raises(UserError, match=message):
        decode_command.main([str(trained), str(speech[1]), *flags.split()])
