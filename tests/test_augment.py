"""The language, and what holds for every effect. Each effect's own test is in test_effects.py."""

from functools import partial

import numpy as np
import pytest
import soundfile
import torch
from helpers import EFFECTS, metric, peak_hz, train, write_tone
from hypothesis import given
from hypothesis import strategies as st

import augment
from augment_syntax import Parameter
from commands import preview
from console import UserError
from harness.corpus import announce
from model import Encoder

CPU = torch.device("cpu")
PEOPLES_LINES = """
reverb[p=0.1,delay=50.0~30.0,decay=10.0:2.0~1.0] gaps[p=0.05,n=1:3~2,size=10:100]
resample[p=0.1,rate=12000:8000~4000] codec[p=0.1,bitrate=48000:16000] volume[p=0.1,dbfs=-10:-40]
pitch[p=0.1,pitch=1.1~0.95] tempo[p=0.1,factor=1.25~0.75] dropout[p=0.1,rate=0.05]
add[p=0.1,domain=signal,stddev=0~0.5] multiply[p=0.1,domain=features,stddev=0~0.5]
frequency_mask[p=0.1,n=1:3,size=1:5] time_mask[p=0.1,domain=signal,n=3:10~2,size=50:100~40]
overlay[p=0.5,source=noise.csv,layers=1,snr=50:20~10]
""".split()

BEFORE_THE_MODEL = [
    name
    for name, effect in EFFECTS.items()
    if effect.domain not in ("utterances", "encoder", "context")
]


def drawn(text, clock=0.0, rows=4000):
    return augment.draw_entry(
        augment.parse([text])[0], augment.hash_keys(0, 0, np.arange(rows)), clock
    )


def features(waves, lengths, draws):
    waves, lengths = augment.apply("workers", waves.clone(), torch.tensor(lengths), draws)
    return Encoder.features(waves, lengths, partial(augment.apply, draws=draws))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("source") / "noise.wav"
    soundfile.write(path, np.random.default_rng(0).uniform(-0.5, 0.5, 3000), 16000)
    return path


numbers = st.floats(-50, 50).map(lambda x: round(x, 3))


@given(numbers, numbers, numbers.map(abs), st.floats(0, 1), st.sampled_from(["", " "]))
def test_a_value_is_uniform_around_a_centre_that_follows_the_clock(a, b, radius, clock, gap):
    values = drawn(f"add[{gap}stddev{gap}={gap}{a}{gap}:{b}~{gap}{radius}{gap}]", clock)[1][
        "stddev"
    ]
    centre = a + clock * (b - a)
    expected = [centre + radius * share for share in (-1, -0.5, 0, 1)]
    assert np.quantile(values, [0, 0.25, 0.5, 1]) == pytest.approx(
        expected, abs=0.08 * radius + 1e-9
    )


def test_whole_values_are_rounded_and_all_are_clamped():
    counts = np.bincount(drawn("gaps[n=1~2]")[1]["n"]) / 4000
    assert counts == pytest.approx([3 / 8, 1 / 4, 1 / 4, 1 / 8], abs=0.03)
    assert drawn("resample[rate=99999]")[1]["rate"].max() == 16000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gaps[n=1.5]", "whole"),
        ("gaps[n=1:2:3]", "not a value"),
        ("gaps[n=1~2~3]", "not a value"),
        ("gaps[n=4-6~2]", "not a value"),
        ("gaps[p=2]", "from 0 to 1"),
        ("revreb", "Did you mean reverb"),
        ("reverb[dealy=3]", "Did you mean delay"),
        ("add[domain=feature]", "Did you mean features"),
        ("overlay", "needs source"),
        ("gaps[n=1", "write name"),
        ("speed pitch", "argument of its own"),
        ("warp[nt=1,num_t=2]", "twice"),
        ("add[stddev=1e999]", "finite"),
    ],
)
def test_mistakes(text, message):
    with pytest.raises(UserError, match=message):
        augment.parse([text])


@given(
    st.lists(
        st.sampled_from(
            ["gaps", "add", "[", "]", "n", "p", "=", ",", "1", ".5", "-", ":", "~", " ", "e"]
        ),
        max_size=12,
    )
)
def test_any_text_parses_or_is_refused_by_name(pieces):
    text = "".join(pieces)
    try:
        assert augment.parse([text])[0].name in text
    except UserError as error:
        assert text in str(error)


def test_domains_apply_in_order_and_codec_first():
    entries = augment.parse(["add", "pitch", "volume", "gaps", "codec", "add[domain=signal]"])
    assert [entry.name for entry in entries] == ["codec", "volume", "gaps", "add", "pitch", "add"]


def test_entries_do_not_share_their_draws():
    keys = augment.hash_keys(0, 0, np.arange(20_000))
    chosen = [augment.draw_entry(entry, keys, 0)[0] for entry in augment.parse(["gaps[p=0.1]"] * 5)]
    assert np.mean(chosen) == pytest.approx(0.1, abs=0.005)
    assert np.any(chosen, 0).mean() == pytest.approx(1 - 0.9**5, abs=0.015)


def test_real_ranges_are_announced(capsys):
    announce(
        augment.parse(
            ["pitch[pitch=1.1~0.95]", "reverb[decay=10:2~1]", "codec[bitrate=3200]", "add"]
        ),
        CPU,
    )
    err = capsys.readouterr().err
    assert "pitch 0.15 to 2.05" in err
    assert "p 1, delay 20, decay 9 to 11 at first and 1 to 3 at last" in err
    assert "bitrate 6000" in err


@pytest.mark.parametrize("name", BEFORE_THE_MODEL)
def test_a_row_fares_the_same_in_any_batch_and_padding(name, source):
    keys = "".join(
        f",{key}={k.default.partition('~')[0]}~{0.3 * float(k.default.partition('~')[0]):f}"
        for key, k in EFFECTS[name].parameters.items()
    )
    entries = augment.parse(
        [f"{name}[p=0.8{keys}{f',source={source}' * bool(EFFECTS[name].source)}]"]
    )
    torch.manual_seed(0)
    lengths, waves = (
        [8000, 8001, 30_000, 1, 12_345],
        torch.rand(5, 32_000) - 0.5,
    )  # noise in the padding
    keys = augment.hash_keys(3, 1, np.arange(5))
    draws = augment.draw(entries, keys, 0.5)
    together, frames = features(waves, lengths, draws)
    assert frames.tolist() == augment.final_frames(draws, np.array(lengths)).tolist()
    for row, length in enumerate(lengths):
        alone, _ = features(
            waves[row : row + 1, :length],
            [length],
            augment.draw(entries, keys[row : row + 1], 0.5),
        )
        assert (together[row, : frames[row]] - alone[0, : frames[row]]).abs().mean() < 1e-3
        assert not together[row, frames[row] :].any()
    plain, _ = features(waves, lengths, augment.draw([], keys, 0))
    assert (
        name == "volume" or together.shape != plain.shape or (together - plain).abs().max() > 0.01
    )


@pytest.mark.parametrize("name", BEFORE_THE_MODEL)
@pytest.mark.parametrize("value", ["-1e9", "0", "1e9", "0~1e9"])
def test_any_draw_is_finite_and_bounded(name, value, source):
    keys = "".join(f",{key}={value}" for key in EFFECTS[name].parameters)
    entries = augment.parse(
        [f"{name}[p=1{keys}{f',source={source}' * bool(EFFECTS[name].source)}]"] * 2
    )
    waves = torch.cat([torch.rand(2, 8000) - 0.5, torch.zeros(1, 8000)])
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        result, frames = features(
            waves,
            [8000, 100, 8000],
            augment.draw(entries, augment.hash_keys(0, 0, np.arange(3)), 1),
        )
    assert (
        result.isfinite().all()
        and frames[0] >= 25
        and frames.max() <= augment.most_frames(entries, 8000)
    )
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 20 * waves.nbytes


def test_a_new_effect_is_one_function(monkeypatch):
    monkeypatch.setitem(EFFECTS, "lift", None)

    @augment.effect("signal", by=Parameter("1", 0, 9))
    def lift(x, rows, by):
        return x + augment.on(x, by)[:, None]

    draws = augment.draw(augment.parse(["lift[by=2]"]), augment.hash_keys(0, 0, 0), 0)
    assert augment.apply("signal", torch.zeros(1, 3), torch.tensor([2]), draws)[0].tolist() == [
        [2, 2, 0]
    ]


def test_peoples_lines_train_and_validation_is_not_augmented(small, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "noise.csv").write_text(f"wav_filename,wav_filesize,transcript\n{source},1,\n")
    for name, entries in ("theirs", PEOPLES_LINES), ("plain", ["none"]):
        train(*small, "--out", name, "--max-steps", 6, "--lr", 1e-12, "--augment", *entries)
    assert None not in metric(tmp_path / "theirs", "grad_norm")
    assert metric(tmp_path / "theirs", "valid_loss") == pytest.approx(
        metric(tmp_path / "plain", "valid_loss")
    )


@pytest.mark.parametrize(
    ("entry", "hz", "seconds"),
    [
        ("pitch[pitch=1.5]", 1500, 1),
        ("tempo[factor=2]", 1000, 0.5),
        ("speed[factor=1:0.5]", 500, 2),
    ],
)
def test_the_preview_can_be_heard_and_seen(tmp_path, entry, hz, seconds):
    paths = [
        str(path)
        for path in (write_tone(tmp_path / "in.wav"), tmp_path / "out.wav", tmp_path / "seen.png")
    ]
    preview.main([*paths[:2], "--augment", entry, "--clock", "1", "--plot", paths[2]])
    wave, rate = soundfile.read(paths[1])
    assert peak_hz(wave) == pytest.approx(hz, abs=40) and len(wave) / rate == pytest.approx(
        seconds, abs=0.02
    )
    assert (tmp_path / "seen.png").read_bytes().startswith(b"\x89PNG")


def test_encoder_mask_hides_its_share_of_frames_and_channels_within_each_row():
    entries = augment.parse(["encoder_mask[rate=1,size=200,bands=1,band_size=16]"])
    draws, lengths = (
        augment.draw(entries, augment.hash_keys(0, 0, np.arange(200)), 0),
        torch.full((200,), 500),
    )
    kept = augment.apply("encoder", torch.ones(200, 600, 128), lengths, draws)[0][:, :500].bool()
    assert (~kept.any(2)).float().mean() == pytest.approx(
        0.095, abs=0.01
    )  # 100 ms a second, less overlaps
    assert (~kept.any(1)).sum(1).float().mean() == pytest.approx(8, abs=1)
