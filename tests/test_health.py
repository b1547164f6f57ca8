import math
import re

import numpy as np
import pytest
from helpers import SEED, settings_of, train

from runtime import ranks
from training import health
from training.health import Health
from training.meter import Timing


def test_a_starved_warm_up_and_a_short_run_are_named_before_step_1(small, tmp_path, capsys):
    train(*small, "--out", tmp_path, "--max-steps", 50, "--warmup-steps", 500, "--dry-run")
    err = capsys.readouterr().err
    assert "Use --warmup-steps 5" in err and "50 updates are too few" in err


def test_the_batch_named_for_too_much_filler_cures_it(speech, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(ranks, "COUNT", 8)
    flags = ["--train", *[speech[0]] * 40, "--out", tmp_path, "--layers", 1, "--dry-run"]
    train(*flags, "--batch-seconds", 8)
    better = re.search(r"are filler.*--batch-seconds (\d+)", capsys.readouterr().err)[1]
    train(*flags, "--batch-seconds", better)
    assert "filler" not in capsys.readouterr().err


@pytest.mark.parametrize(("batch_seconds", "warns"), [(200, True), (1000, False)])
def test_idle_gpus(capsys, batch_seconds, warns):
    health.check_plan(settings_of(batch_seconds=batch_seconds), 10_000, 0, 0, gpus=8)
    assert ("--batch-seconds 960" in capsys.readouterr().err) == warns


@pytest.mark.learning
def test_a_hundredfold_rate_is_named_as_the_cause(small, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(health, "plateau_steps", lambda config: 300)
    train(*small, *SEED, "--out", tmp_path, "--max-steps", 400, "--valid-every", 50, "--lr", 0.7)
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
def test_learning_is_watched(capsys, losses, error, said, message):
    watch = Health(settings_of(lr=0.1), 0)
    watch.validated(100, 20, 1.0, 0.0, last=False)  # a blank start is healthy
    assert capsys.readouterr().err == ""
    for number, loss in enumerate(losses, 1):
        watch.validated(1000 * number, loss, error, said, last=False)
    err = capsys.readouterr().err
    assert err.count("warning") == bool(message) and (message or "") in err


def test_a_short_run_that_ends_blank_is_first_told_to_train_longer(capsys):
    Health(settings_of(lr=0.1), 0).validated(120, 20, 1.0, 0.0, last=True)
    err = capsys.readouterr().err
    assert "may just be too short" in err and "--lr 0.01" in err


def test_the_scalers_back_off_is_routine_until_it_has_nowhere_to_go(capsys):
    watch = Health(settings_of(), 0)
    watch.stepped(1, 5.0, math.inf, scale_can_fall=True)
    assert watch.non_finite_streak == 0 and capsys.readouterr().err == ""
    watch.stepped(2, 5.0, math.inf, scale_can_fall=False)
    watch.stepped(3, math.nan, math.nan, scale_can_fall=True)
    assert watch.non_finite_streak == 2 and capsys.readouterr().err.count("warning") == 1


@pytest.mark.parametrize(
    ("audio", "waits", "works", "in_codec", "message"),
    [
        (900, [1, 2], [10, 11], 0, None),
        (900, [1, 20], [3, 3], 0, "waiting for data. It needs about --workers 6"),
        (900, [24, 24], [2, 2], 55, "`codec` augmentation. It needs about --workers 10"),
        (900, [0, 0, 0], [5, 12, 5], 0, "rank 1 takes 2.4 times"),
        (400, [0], [9], 0, "fallen from 30 to 13"),
    ],
)
def test_speed_is_watched(capsys, audio, waits, works, in_codec, message):
    watch = Health(settings_of(), workers=2)
    for window in range(8):
        heard = 900 if window < 4 else audio
        watch.timed(Timing(30, heard, np.array(waits), np.array(works), in_codec))
    err = capsys.readouterr().err
    assert err.count("warning") == bool(message) and (message or "") in err
