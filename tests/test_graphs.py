"""All but the recording itself: here, a replay runs the recorded function again."""

import contextlib
import copy
import random

import pytest
import torch
from helpers import metric, train

from model import ConformerBlock, Encoder
from runtime.ranks import Halt
from training import graphs, memory


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    done = []

    def recorded(pool, *works):
        return [torch.enable_grad()(lambda work=work: done.append(work())) for work in works]

    monkeypatch.setattr(graphs, "_aside", contextlib.nullcontext)
    monkeypatch.setattr(graphs, "_recorded", recorded)
    monkeypatch.setattr(memory, "is_half_empty", lambda _: True)
    return done


def example(rows, frames):
    return torch.randn(rows, frames, 80), torch.randint(1, frames + 1, (rows,))


@pytest.fixture
def pair():
    torch.manual_seed(0)
    plain = Encoder("conformer", 2, 16, 4)
    graphs.record(replayed := copy.deepcopy(plain), [example(3, 40), example(2, 64)], None)
    return plain, replayed


@pytest.mark.parametrize("kind", [[], ["--streaming"], ["--head", "attention"]])
def test_every_micro_batch_is_replayed_and_the_losses_are_the_same(small, tmp_path, replays, kind):
    flags = [*small, *kind, "--max-steps", 6, "--micro-seconds", 3, "--dropout", 0]
    train(*flags, "--compile", "off", "--out", tmp_path / "plain")
    assert not replays
    train(*flags, "--out", tmp_path / "replayed")
    assert len(replays) > 2 * 6
    expected = metric(tmp_path / "plain", "loss")
    assert metric(tmp_path / "replayed", "loss") == pytest.approx(expected, rel=1e-4)


def test_a_second_view_and_a_new_shape_run_as_usual(pair, replays):
    views = [example(3, 40), example(3, 40), example(5, 16)]
    for encoder in pair:
        sum(encoder(*view)[0].pow(3).sum() for view in views).backward()
    assert len(replays) == 2
    for expected, found in zip(*(each.parameters() for each in pair), strict=True):
        torch.testing.assert_close(found.grad, expected.grad, atol=1e-3, rtol=1e-3)


def test_a_second_backward_pass_is_refused(pair):
    loss = pair[1](*example(2, 64))[0].sum()
    loss.backward(retain_graph=True)
    with pytest.raises(AssertionError, match="--compile off"):
        loss.backward()


@pytest.mark.parametrize("draw", [random.random, lambda: torch.rand(())])
def test_a_block_that_skips_itself_by_chance_is_not_recorded(monkeypatch, replays, capsys, draw):
    forward = ConformerBlock.forward
    monkeypatch.setattr(ConformerBlock, "forward", lambda *all: forward(*all) * (draw() < 2))
    graphs.record(encoder := Encoder("conformer", 1, 16, 4), [example(2, 40)], None)
    encoder(*example(2, 40))
    assert not replays and "without CUDA graphs" in capsys.readouterr().err


def test_a_recording_that_fails_names_the_way_round(monkeypatch):
    def fail(*_):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(graphs, "_recorded", fail)
    with pytest.raises(Halt, match="not permitted.*--compile off"):
        graphs.record(Encoder("conformer", 1, 16, 4), [example(2, 40)], None)
