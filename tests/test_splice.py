"""New sentences from an utterance's own words."""

import signal

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import after_step, metric, settings_of, train
from hypothesis import given
from hypothesis import strategies as st

import augment
import config
from config import Config, choose_model_size
from console import UserError
from harness.flags import override
from splice import splice_utterance

SPELLINGS = np.array(["", " ", " a", " b", "c", "d", "\u0d3f"])  # the last is a vowel sign
HOP = 8


def spoken(tokens):
    """Each token is 8 frames of samples that hold its number, with a peak in their middle."""
    tokens = torch.tensor(tokens)
    path = torch.zeros(8 * len(tokens), dtype=torch.long)
    path[4::8] = path[5::8] = tokens
    log_probs = (20.0 * F.one_hot(path, len(SPELLINGS))).log_softmax(1)
    return tokens.repeat_interleave(8 * HOP), tokens, SPELLINGS[tokens.tolist()], log_probs


def spliced(row, chance=0.9, seed=0):
    return splice_utterance(*row, HOP, chance, augment.hash_keys(seed, 0, 0))


def words(tokens):
    return "".join(SPELLINGS[tokens.tolist()]).split()


@given(st.lists(st.integers(2, 5), min_size=2, max_size=30), st.integers(0, 99))
def test_each_token_takes_its_sound_with_it(tokens, seed):
    wave, new_tokens = spliced(row := spoken(tokens), seed=seed)
    assert wave.sort().values.equal(row[0].sort().values)
    assert wave[4 * HOP :: 8 * HOP].equal(new_tokens)


@pytest.mark.parametrize("tokens", [[2, 4, 3, 5, 2, 3, 4, 4, 5], [1, 4, 1, 5, 5, 1, 4, 5, 1, 5]])
def test_short_words_stay_whole_and_change_places(tokens):
    row = spoken(tokens)
    sentences = {tuple(words(spliced(row, seed=seed)[1])) for seed in range(20)}
    assert len(sentences) > 5 and all(sorted(x) == sorted(words(row[1])) for x in sentences)


def test_a_text_with_no_spaces_is_cut_too():
    row = spoken([2, *[4] * 12, *[5] * 12])
    assert not spliced(row)[1].equal(row[1])


def test_a_vowel_sign_stays_with_its_letter():
    row = spoken([2, *[4, 6] * 6, *[5] * 6])
    for seed in range(20):
        tokens = spliced(row, seed=seed)[1]
        assert tokens[0] != 6 and (tokens[:-1][tokens[1:] == 6] == 4).all()


def test_a_row_that_the_model_does_not_recognise_is_left_alone():
    wave, tokens, spellings, _ = spoken([2, 3] * 6)
    other_speech = spoken([4, 5] * 6)[3]
    on_the_plateau = torch.tensor([0.5, 0.01, 0.2, 0.2, 0.03, 0.03, 0.03]).log().repeat(96, 1)
    for log_probs in other_speech, on_the_plateau:
        found = spliced((wave, tokens, spellings, log_probs))
        assert found[0].equal(wave) and found[1].equal(tokens)


def test_it_is_the_default_only_where_it_was_tried():
    assert settings_of().splice and not choose_model_size(Config(), 100, 10**7).splice
    for other in {"streaming": True}, {"init": "x"}, {"augment": ["none"]}:
        assert not settings_of(**other).splice
    for other in {"pretrained": "x"}, {"streaming": True}:
        with pytest.raises(UserError, match="--splice 0"):
            Config(splice=0.5, **other)
    assert "splice" not in override({"splice": 0.5}, {"augment": ("none",)})


def test_a_spliced_run_is_the_same_in_any_parts_and_when_resumed(
    trained, speech, tmp_path, monkeypatch
):
    def losses(name, *more):
        flags = ["--train", speech[0], "--valid", speech[1], "--init", trained, "--max-steps", 5]
        flags += ["--precision", "fp32", "--log-every", 1, "--device", "cpu", "--augment", "speed"]
        train(*flags, *more, "--out", tmp_path / name)
        return metric(tmp_path / name, "loss")

    monkeypatch.setattr(config, "plateau_steps", lambda _: 1)
    plain, whole = losses("plain"), losses("whole", "--splice", 0.9)
    assert whole[0] == plain[0] and whole[1] != plain[1]
    assert losses("parts", "--splice", 0.9, "--micro-seconds", 3) == pytest.approx(whole, rel=0.01)
    with monkeypatch.context() as patch:
        after_step(patch, 3, lambda _: signal.raise_signal(signal.SIGINT))
        assert len(losses("resumed", "--splice", 0.9)) == 3
    assert losses("resumed", "--splice", 0.9) == whole
