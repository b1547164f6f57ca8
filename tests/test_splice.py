"""New sentences from an utterance's own words."""

import signal
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import after_step, metric, settings_of, train
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torchaudio.functional import forced_align

import augment
import config
from config import Config, choose_model_size
from console import UserError
from data import GlobalBatch, Utterance, collate
from harness.flags import override
from model import Encoder, Framing, Model, Output
from splice import make_aligner, splice_batch, token_frames

SPELLINGS = np.array(["", " ", " a", " b", "c", "d", "\u0d3f"])  # the last is a vowel sign
HOP = 8


def spoken(tokens):
    """Each token is 8 frames of samples that hold its number, with a peak in their middle."""
    tokens = torch.tensor(tokens)
    path = torch.zeros(8 * len(tokens), dtype=torch.long)
    path[4::8] = path[5::8] = tokens
    log_probs = (20.0 * F.one_hot(path, len(SPELLINGS))).log_softmax(1)
    return tokens.repeat_interleave(8 * HOP), tokens, SPELLINGS[tokens.tolist()], log_probs


class Knowing:
    """An aligner that finds each utterance's output in its metadata."""

    encoder = SimpleNamespace(framing=Framing(HOP))

    def infer(self, waves, lengths, metadata):
        log_probs = pad_sequence([each["log_probs"] for each in metadata], batch_first=True)
        return Output(log_probs, lengths // HOP, None)


def spliced_together(rows, keys, chance=0.9, clock=1, step=0):
    batch = collate([Utterance(x[0], x[1].tolist(), {"log_probs": x[3]}) for x in rows])
    batch.draws, batch.boundary = augment.draw([], keys, clock), 8
    batch.global_batch = GlobalBatch(0, step, 1000, 0, None, 0)
    new = splice_batch(batch, Knowing(), SimpleNamespace(spellings=SPELLINGS), chance)
    return [(new.waves[n, : len(x[0])], new.tokens[n, : len(x[1])]) for n, x in enumerate(rows)]


def spliced(row, seed=0, **options):
    return spliced_together([row], augment.hash_keys(seed, 0, 0), **options)[0]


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


@given(st.lists(st.lists(st.integers(1, 6), min_size=1, max_size=20), min_size=2, max_size=5))
def test_an_utterance_fares_the_same_in_any_batch(texts):
    rows, keys = list(map(spoken, texts)), augment.hash_keys(0, 0, np.arange(len(texts)))
    for place, (wave, tokens) in enumerate(spliced_together(rows, keys)):
        [alone] = spliced_together([rows[place]], keys[place, None])
        assert wave.equal(alone[0]) and tokens.equal(alone[1])


def test_tokens_lie_where_forced_alignment_puts_them():
    torch.manual_seed(0)
    _, tokens, _, clean = spoken([2, 4, 4, 3, 5, 2, 2, 6])
    log_probs = (clean / 2 + torch.randn_like(clean)).log_softmax(1)[None]
    path = forced_align(log_probs, tokens[None])[0][0].numpy()
    edges = np.flatnonzero(np.diff(path)).reshape(-1, 2) + 1
    lengths = torch.tensor([len(clean)]), torch.tensor([len(tokens)])
    starts, ends, is_trusted = token_frames(log_probs, lengths[0], tokens[None], lengths[1])
    assert is_trusted[0] and np.abs(np.stack([starts[0], ends[0]], 1) - edges).max() < 0.2


def test_an_utterance_with_more_tokens_than_frames_is_left_alone():
    wave, tokens, spellings, log_probs = spoken([2, 3] * 6)
    assert spliced((wave[: 8 * HOP], tokens, spellings, log_probs[:8]))[1].equal(tokens)


@pytest.mark.parametrize("clock", [0, 0.3, 1])
def test_the_share_of_spliced_steps_is_the_clock(clock):
    row = spoken([2, 4, 3, 5, 2, 5, 3, 4] * 3)
    changed = [not spliced(row, clock=clock, step=n)[1].equal(row[1]) for n in range(200)]
    assert np.mean(changed) == pytest.approx(clock, abs=0.1)


def test_the_aligner_is_the_middle_blocks_head_and_follows_the_model():
    model = Model(Encoder("conformer", 3, 32, 4), 9).eval()
    aligner, waves = make_aligner(model, Config(splice=0.5)), torch.randn(1, 8000)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
        expected = model.head(model.encode(waves, torch.tensor([8000]))[0][1]).log_softmax(-1)
    assert aligner.infer(waves, torch.tensor([8000])).log_probs.allclose(expected, atol=1e-5)
    assert (len(aligner.encoder.blocks), len(model.encoder.blocks)) == (2, 3)
    assert make_aligner(model, Config(splice=0.5, intermediate_weight=0)) is model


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
        flags += ["--augment-ramp", 0.001]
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
