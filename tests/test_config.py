import dataclasses
import json
import os
from dataclasses import asdict, fields

import pytest
from hypothesis import given
from hypothesis import strategies as st

from config import PRESETS, Config, Settings, choose_model_size, choose_schedule
from config_checks import flag
from console import UserError
from harness.flags import parse
from model import Encoder, Model


def test_flags_take_dashes_or_underscores_and_augment_repeats():
    given = parse("--batch_seconds 20 --max-steps=1e3 --augment speed --augment pitch warp".split())
    assert given == {
        "batch_seconds": 20.0,
        "max_steps": 1000,
        "augment": ("speed", "pitch", "warp"),
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--epoch 3", "Did you mean --epochs"),
        ("--preset smal", "Did you mean small"),
        ("--subsampling 3", "2, 4, 8"),
        ("--width 100", "Try 96"),
        ("--layers 0", "The least is 1"),
        ("--layers 2.5", "whole number"),
        ("--lr nan", "takes a number"),
        ("--lr 0", "above 0"),
        ("--dropout 1", "below 1"),
        ("--epochs 2 --max-steps 3", "only one"),
        ("--min-seconds 70", "leaves nothing"),
        ("--seed", "expected one argument"),
    ],
)
def test_mistakes_are_refused_with_the_nearest_right_thing(flags, message):
    with pytest.raises(UserError, match=message):
        parse(flags.split())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    ['{"lr": 0.1, "epochs": 3, "train": "a"}', '# mine\r\nlr = 0.1\r\nepochs = 3\r\ntrain = ["a"]'],
)
def test_flags_override_a_config_file(tmp_path, text, encoding):
    (tmp_path / "c").write_bytes(text.encode(encoding))
    assert parse(["--config", str(tmp_path / "c"), "--max-steps", "5"]) == {
        "lr": 0.1,
        "train": (os.path.abspath("a"),),
        "max_steps": 5,
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batch_secs = 3", "Did you mean batch_seconds"),
        ("layers = true", "whole"),
        ("lr: 3", "line 1"),
    ],
)
def test_a_config_files_mistake_names_the_file(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(UserError, match=f"mine.toml.*{message}"):
        parse(["--config", str(tmp_path / "mine.toml")])


def test_a_written_config_reads_back(tmp_path):
    config = choose_schedule(
        choose_model_size(
            Config(out="a", train=(str(tmp_path / "a"), str(tmp_path / "b"))), 50, 10**6
        ),
        50,
        400,
    )
    (tmp_path / "config.json").write_text(json.dumps({"format": 3, "code": {}} | asdict(config)))
    assert Settings(**parse(["--config", str(tmp_path / "config.json")])) == config


def test_help_has_every_setting(capsys):
    with pytest.raises(SystemExit):
        parse(["--help"])
    shown = capsys.readouterr().out
    assert all(flag(setting.name) in shown for setting in fields(Config))


@given(st.sampled_from(fields(Config)), st.text(max_size=6) | st.floats().map(str))
def test_any_value_is_taken_or_refused_cleanly(setting, value):
    try:
        assert list(parse([f"{flag(setting.name)}={value}"])) == [setting.name]
    except UserError as error:
        assert "--" in str(error)


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("tiny", 1, 3), ("little", 5, 6), ("small", 12, 14), ("medium", 28, 32), ("large", 110, 120)],
)
def test_presets_have_their_stated_sizes(name, low, high):
    import torch

    with torch.device("meta"):
        model = Model(Encoder("conformer", *PRESETS[name][:3]), 256)
    assert low < sum(weight.numel() for weight in model.parameters()) / 1e6 < high


def test_defaults_follow_the_corpus():
    small, large = choose_model_size(Config(), 1, 30_000), choose_model_size(Config(), 200, 10**7)
    assert (small.preset, small.tokens, large.preset, large.tokens) == (
        "tiny",
        "char",
        "medium",
        "bpe",
    )
    assert large.batch_seconds / 8 > 120  # eight GPUs are kept busy
    assert large.lr < small.lr
    assert (
        choose_model_size(Config(), 5, 280_000).preset,
        choose_model_size(Config(), 5, 280_000).dropout,
    ) == (
        "little",
        0,
    )


@pytest.mark.parametrize(
    ("characters", "pieces"),
    [(18_000, None), (280_000, 128), (2_000_000, 256), (5_000_000, 512), (50_000_000, 1024)],
)
def test_more_text_gets_more_pieces(characters, pieces):
    config = choose_model_size(Config(), 5, characters)
    assert (config.tokens, config.vocab_size) == ("bpe" if pieces else "char", pieces)


def test_a_short_trial_can_be_extended_without_meeting_all_the_augmentation_at_once():
    assert (
        choose_schedule(choose_model_size(Config(out="a", max_steps=50), 5, 1), 5, 200).augment_ramp
        == 3
    )
    assert (
        choose_schedule(
            choose_model_size(Config(out="a", max_steps=50, init="run"), 5, 1), 5, 200
        ).augment_ramp
        == 0.25
    )


def test_patience_with_a_huge_length_keeps_the_usual_schedule():
    usual, patient = (
        choose_schedule(
            choose_model_size(
                Config(
                    out="a",
                ),
                5,
                1,
            ),
            5,
            200,
        ),
        choose_schedule(
            choose_model_size(Config(out="a", epochs=100_000, patience=5), 5, 1), 5, 200
        ),
    )
    assert patient.decay_epochs == patient.augment_ramp == usual.epochs
    assert (patient.warmup_steps, patient.valid_every) == (usual.warmup_steps, usual.valid_every)
    assert (
        choose_schedule(
            choose_model_size(Config(out="a", epochs=100_000, patience=5, augment_ramp=3), 5, 1),
            5,
            200,
        ).decay_epochs
        == 32
    )


@pytest.mark.parametrize(
    ("hours", "size", "dropout"),
    [(1, {}, 0), (20, {}, 0.1), (1, {"width": 512}, 0.1), (20, {"layers": 4, "width": 128}, 0)],
)
def test_dropout_follows_the_size_and_not_the_name_of_the_preset(hours, size, dropout):
    assert choose_model_size(Config(**size), hours, 1).dropout == dropout


def test_a_preset_wins_over_the_size_in_a_runs_own_config(trained):
    config = choose_model_size(
        Config(**parse(["--config", str(trained / "config.json"), "--preset", "small"])), 1, 1
    )
    usual = choose_model_size(Config(preset="small"), 1, 1)
    for name in "preset", "layers", "width", "subsampling", "lr", "dropout":
        assert getattr(config, name) == getattr(usual, name)
    assert config.max_steps == 200


def test_a_config_from_python_asks_for_what_it_names(tmp_path):
    asked = parse(Config(train=tmp_path / "a", out=tmp_path, lr=1, seed=0))
    assert asked == {"train": (str(tmp_path / "a"),), "out": str(tmp_path), "lr": 1.0, "seed": 0}
    assert parse(Config(valid=None, augment=None, lr=None)) == {}
    assert parse(dataclasses.replace(Config(lr=1), seed=3)) == {"lr": 1.0, "seed": 3}
