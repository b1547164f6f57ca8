import math
import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import SEED, settings_of, train

import data
import manifest
import monitor
import ranks
from checkpoint import Progress
from config import Config
from decode import Errors, Hypothesis, Result


@pytest.fixture(scope="module")
def corpus(speech):
    index = manifest.open_index([speech[0]])
    return data.hold_out(index, Config(train=speech[0], valid=speech[1]), data.History())


@pytest.fixture
def watch(corpus, tmp_path):
    settings = replace(settings_of(lr=0.1, log_every=1), workers=2)
    scaler = torch.GradScaler("cpu")
    return monitor.Monitor(settings, tmp_path, corpus, Progress(), scaler, 5000, False)


@pytest.fixture
def eight_ranks(monkeypatch):
    """Enough of them for a dry run."""
    monkeypatch.setattr(ranks, "COUNT", 8)
    monkeypatch.setattr(data, "Training", partial(data.Training, rank_count=8))


def stepped(watch, step, loss, grad_norm=1.0):
    watch.progress.step = step
    batch = data.collate([data.Utterance(torch.zeros(9), [])], np.zeros(1, int))
    figures = {"loss": torch.tensor(float(loss)), "grad_norm": torch.tensor(grad_norm)}
    watch.stepped(data.Update(0, 0, 9, 0, batch.rows, 1.0), [batch], 0.1, figures)


def validated(watch, step, loss, error, said, is_last=False, valid_loss=1.0):
    """`said` is the length of what the model wrote, over that of the reference."""
    stepped(watch, step, loss)
    errors = Errors(1, words=100, deletions=round(100 * error), characters=100)
    wrote = [Hypothesis("a" * round(100 * said))]
    results = [Result(row, None, 1.0, valid_loss, "a", wrote, errors) for row in watch.corpus.valid]
    watch.validated(results, False, is_last)


def test_a_starved_warm_up_and_a_short_run_are_named_before_step_1(small, tmp_path, capsys):
    train(*small, "--out", tmp_path, "--max-steps", 50, "--warmup-steps", 500, "--dry-run")
    err = capsys.readouterr().err
    assert "Use --warmup-steps 5" in err and "50 updates are too few" in err


def test_the_batch_named_for_too_much_filler_cures_it(speech, tmp_path, capsys, eight_ranks):
    flags = ["--train", *[speech[0]] * 40, "--out", tmp_path, "--layers", 1, "--dry-run"]
    train(*flags, "--batch-seconds", 8)
    better = re.search(r"are filler.*--batch-seconds (\d+)", capsys.readouterr().err)[1]
    train(*flags, "--batch-seconds", better)
    assert "filler" not in capsys.readouterr().err


@pytest.mark.parametrize(("batch_seconds", "warns"), [(200, True), (1000, False)])
def test_idle_gpus(small, eight_ranks, tmp_path, capsys, monkeypatch, batch_seconds, warns):
    def on_gpus(*args, real=monitor.summarise):
        real(*args[:-1], "8 x cuda")

    monkeypatch.setattr(monitor, "summarise", on_gpus)
    train(*small, "--out", tmp_path, "--batch-seconds", batch_seconds, "--dry-run")
    assert ("--batch-seconds 960" in capsys.readouterr().err) == warns


@pytest.mark.learning
def test_a_hundredfold_rate_is_named_as_the_cause(small, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(monitor, "plateau_steps", lambda config: 80)
    monkeypatch.setattr(monitor, "_FEW_UPDATES", 80)
    flags = ["--max-steps", 120, "--valid-every", 20, "--batch-seconds", 4, "--augment", "none"]
    train(*small, *SEED, *flags, "--out", tmp_path, "--lr", 0.7)
    assert re.search(r"warning: .*too high a rate.*--lr 0.07", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("losses", "error", "said", "message"),
    [
        ([9, 8, 7, 6], 1.0, 0.0, "all blank"),
        ([5, 5, 5, 5], 0.96, 0.5, "stopped falling"),
        ([9, 8, 7, 6], 0.96, 0.5, None),
        ([1, 1, 1, 1], 0.1, 1, None),
    ],
)
def test_learning_is_watched(watch, capsys, losses, error, said, message):
    validated(watch, 100, 20, 1.0, 0.0)  # a blank start is healthy
    assert "warning" not in capsys.readouterr().err
    for number, loss in enumerate(losses, 1):
        validated(watch, 1000 * number, loss, error, said)
    err = capsys.readouterr().err
    assert err.count("warning") == bool(message) and (message or "") in err


def test_a_level_loss_is_no_stall_while_validation_gains(watch, capsys):
    for number in range(1, 6):
        validated(watch, 1000 * number, 5, 0.96, 0.5, valid_loss=10 - number)
    assert "warning" not in capsys.readouterr().err


def test_a_short_run_that_ends_blank_is_first_told_to_train_longer(watch, capsys):
    validated(watch, 120, 20, 1.0, 0.0, is_last=True)
    err = capsys.readouterr().err
    assert "may just be too short" in err and "--lr 0.01" in err


def test_the_scalers_back_off_is_routine_until_it_has_nowhere_to_go(watch, capsys):
    for step in range(1, 30):
        stepped(watch, step, 5.0, math.inf)
    assert watch.is_healthy() and capsys.readouterr().err == ""
    stepped(watch, 30, math.nan, math.nan)
    watch._scaler = SimpleNamespace(get_scale=lambda: 1)
    stepped(watch, 31, 5.0, math.inf)
    assert watch.is_healthy()
    stepped(watch, 32, 5.0, math.inf)
    assert not watch.is_healthy() and capsys.readouterr().err.count("warning") == 1


@pytest.mark.parametrize(
    ("audio", "waited", "message"),
    [
        (900, 2, None),
        (900, 20, "waiting for data. It needs about --workers 6"),
        (400, 0, "fallen from 30 to 13"),
    ],
)
def test_speed_is_watched(watch, capsys, audio, waited, message):
    for window in range(8):
        watch._watch_speed(30, 900 if window < 4 else audio, waited)
    err = capsys.readouterr().err
    assert err.count("warning") == bool(message) and (message or "") in err
