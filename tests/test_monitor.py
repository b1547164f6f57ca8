import math
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import SEED, settings_of, train

import data
import manifest
from decode import Errors, Hypothesis
from harness import monitor
from harness.health import Health
from harness.progress import Progress
from harness.scoring import Result
from harness.summary import warn_of_waste


@pytest.fixture
def watch(speech, tmp_path):
    settings = replace(settings_of(lr=0.1, log_every=1, max_steps=5000), workers=2)
    sampler = data.BucketSampler(manifest.load(speech[0]), 8)
    return monitor.Monitor(settings, tmp_path, sampler, Progress())


@pytest.fixture
def eight_ranks(monkeypatch):
    """Enough of them for a dry run."""
    monkeypatch.setattr("train.WORLD_SIZE", 8)


def stepped(watch, step, loss):
    watch.progress.step = step
    batch = data.collate([data.Utterance(torch.zeros(9), [])])
    batch.ids = [0]
    batch.global_batch = data.GlobalBatch(0, 0, 9, 0, np.zeros(1, int), 1.0)
    metrics = {"loss": torch.tensor(float(loss)), "grad_norm": torch.tensor(1.0)}
    watch.log_step([batch], metrics, [torch.optim.SGD([torch.ones(1)], lr=0.1)])


def validated(watch, step, loss, error, said, valid_loss=1.0):
    """`said` is the length of what the model wrote, over that of the reference."""
    stepped(watch, step, loss)
    errors = Errors(1, words=100, deletions=round(100 * error), characters=100)
    wrote = [Hypothesis("a" * round(100 * said))]
    results = [Result(None, None, 1.0, valid_loss, "a", wrote, errors)] * 3
    watch.log_validation(results, False)


def test_a_starved_warm_up_and_a_short_run_are_named_before_step_1(small, tmp_path, capsys):
    train(*small, "--out", tmp_path, "--max-steps", 50, "--warmup-steps", 500, "--dry-run")
    err = capsys.readouterr().err
    assert "Use --warmup-steps 5" in err and "50 steps are too few" in err


def test_the_batch_named_for_too_much_filler_cures_it(speech, tmp_path, capsys, eight_ranks):
    flags = ["--train", *[speech[0]] * 40, "--out", tmp_path, "--layers", 1, "--dry-run"]
    train(*flags, "--batch-seconds", 8)
    better = re.search(r"padding utterances.*--batch-seconds (\d+)", capsys.readouterr().err)[1]
    train(*flags, "--batch-seconds", better)
    assert "padding utterances" not in capsys.readouterr().err


@pytest.mark.parametrize(("batch_seconds", "warns"), [(200, True), (1000, False)])
def test_idle_gpus(speech, capsys, batch_seconds, warns):
    sampler = data.BucketSampler(manifest.load(speech[0]), batch_seconds)
    dataset = data.TrainingSet(sampler, None, None, world_size=8)
    warn_of_waste(settings_of(batch_seconds=batch_seconds), dataset, 0.0, "cuda")
    assert ("--batch-seconds 960" in capsys.readouterr().err) == warns


@pytest.mark.learning
def test_a_hundredfold_rate_is_named_as_the_cause(small, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(monitor, "plateau_steps", lambda config: 80)
    monkeypatch.setattr(monitor, "FEW_STEPS", 80)
    flags = ["--max-steps", 120, "--valid-every", 20, "--batch-seconds", 4, "--augment", "none"]
    train(*small, *SEED, *flags, "--out", tmp_path, "--lr", 0.7)
    assert re.search(r"warning: .*too high: try --lr 0.07.*belong", capsys.readouterr().err)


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
    watch.settings = replace(watch.settings, max_steps=120)
    validated(watch, 120, 20, 1.0, 0.0)
    err = capsys.readouterr().err
    assert "may just be too short" in err and "--lr 0.01" in err


def test_the_scalers_back_off_is_routine_until_it_has_nowhere_to_go(tmp_path, capsys):
    health = Health(settings_of(), tmp_path, None)

    def overflowed(loss, scale):
        metrics = {"loss": torch.tensor(loss), "grad_norm": torch.tensor(math.inf)}
        health.check_gradient(1, metrics, SimpleNamespace(get_scale=lambda: scale))

    for _ in range(30):
        overflowed(5.0, scale=1024)
    assert health.may_save and capsys.readouterr().err == ""
    overflowed(math.nan, scale=1024)
    overflowed(5.0, scale=1)
    assert health.may_save
    overflowed(5.0, scale=1)
    assert not health.may_save and capsys.readouterr().err.count("warning") == 1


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
        watch.check_speed(30, 900 if window < 4 else audio, waited)
    err = capsys.readouterr().err
    assert err.count("warning") == bool(message) and (message or "") in err
