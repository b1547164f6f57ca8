"""Each effect against something independent of it."""

import numpy as np
import pytest
import soundfile
import torch
from helpers import tone, write_tone

import augment
from console import UserError


def applied(text, x, seed=0):
    (entry,), x = augment.parse([text]), torch.as_tensor(x).float()[None].clone()
    draws = augment.draw([entry], augment.hash_keys(seed, 0, 0), 0)
    y, lengths = augment.apply(entry.domain, x, torch.tensor([x.shape[1]]), draws)
    return y[0, : lengths[0]].numpy()


def level(wave, hz):
    return 2 * abs(np.fft.rfft(wave)[round(hz * len(wave) / 16000)]) / len(wave)


@pytest.mark.parametrize("factor", [0.5, 0.9, 0.95, 1.07, 2])
def test_speed_under_1_is_slower_and_lower(factor):
    wave = applied(f"speed[factor={factor}]", tone())
    assert len(wave) == pytest.approx(16000 / factor, abs=1)
    assert np.abs(wave - tone(1000 * factor, 3)[: len(wave)])[100:-100].max() < 2e-3


def test_speed_does_not_alias():
    assert np.abs(applied("speed[factor=1.5]", tone(7000))[100:-100]).max() < 2e-3


@pytest.mark.parametrize("rate", [8000, 7919])
def test_resample_is_a_band_limit(rate):
    wave = applied(f"resample[rate={rate}]", tone(3000) + tone(5000))
    assert (
        len(wave) == 16000
        and level(wave, 3000) == pytest.approx(0.5, abs=0.01)
        and level(wave, 5000) < 0.002
    )


@pytest.mark.parametrize("snr", [-3, 20])
def test_overlay_has_its_ratio_and_the_original_peak(tmp_path, snr):
    write_tone(tmp_path / "hum.wav", 0.5, 3000)
    wave = applied(
        f"overlay[source={tmp_path},snr={snr},layers=3]", tone(500, 25)
    )  # the source goes round
    assert 20 * np.log10(level(wave, 500) / level(wave, 3000)) == pytest.approx(snr, abs=0.3)
    assert np.abs(wave).max() == pytest.approx(0.5, abs=1e-4)


def test_a_source_names_what_it_cannot_use(tmp_path, capsys):
    (tmp_path / "broken.wav").write_bytes(b"")
    with pytest.raises(UserError, match="broken.wav is empty"):
        applied(f"overlay[source={tmp_path}]", tone())
    write_tone(tmp_path / "hum.wav")
    (tmp_path / "list.csv").write_text("ID,duration,wav\na,1,hum.wav\nb,1,broken.wav\n")
    applied(f"overlay[source={tmp_path / 'list.csv'}]", tone())
    assert "list.csv:3" in capsys.readouterr().err


def test_reverb_is_five_feedback_combs():
    dry = np.random.default_rng(0).uniform(-0.3, 0.3, 4000)
    wet = dry.copy()
    for prime in 17, 19, 23, 29, 31:
        comb, delay = dry.copy(), 16 * prime
        for sample in range(delay, len(comb)):
            comb[sample] += 10 ** (-3 / 20) * comb[sample - delay]
        wet += comb
    np.testing.assert_allclose(
        applied("reverb[delay=17,decay=3]", dry), wet * abs(dry).max() / abs(wet).max(), atol=1e-4
    )


def test_rir_is_a_convolution_aligned_on_the_direct_path(tmp_path):
    response, dry = np.zeros(2000), np.random.default_rng(0).uniform(-0.3, 0.3, 4001)
    response[[500, 900]] = 0.5, -0.25
    soundfile.write(tmp_path / "room.wav", np.stack([0 * response, response], 1), 16000)
    wet = np.convolve(dry, response)[500:4501]
    np.testing.assert_allclose(
        applied(f"rir[source={tmp_path}]", dry), wet * abs(dry).max() / abs(wet).max(), atol=1e-4
    )


def test_codec_keeps_length_and_time_and_loses_more_at_a_low_rate():
    wave = tone(300) * tone(7, level=1) + tone(2100, level=0.1)
    low, high = (
        np.std(applied(f"codec[bitrate={bits}]", wave) - wave) / wave.std()
        for bits in (3200, 96_000)
    )
    assert 0 < high < 0.1 and 2 * high < low < 1


@pytest.mark.parametrize(
    ("text", "peak"), [("volume", 1), ("volume[dbfs=-10]", 0.2236), ("volume[dbfs=20]", 1)]
)
def test_volume(text, peak):
    wave = applied(text, tone(level=0.01))
    assert np.abs(wave).max() == pytest.approx(peak, abs=1e-3)
    assert (np.mean(np.abs(wave) == 1) > 0.5) == ("20" in text)


@pytest.mark.parametrize(
    ("text", "zeros"),
    [("gaps", 800), ("gaps[size=900]", 1600), ("time_mask[domain=signal,n=1,size=900]", 14_400)],
)
def test_zeroed_samples(text, zeros):
    for seed in range(5):
        places = np.flatnonzero(applied(text, np.ones(16000), seed) == 0)
        assert len(places) == zeros == places[-1] - places[0] + 1


@pytest.mark.parametrize(
    ("text", "frames", "bins"),
    [
        ("time_mask[n=1,size=70]", 7, 0),
        ("time_mask[domain=features,n=1,size=70]", 7, 0),
        ("frequency_mask[n=1,size=9]", 0, 9),
        ("time_mask[n=0]", 0, 0),
    ],
)
def test_masks_have_exactly_their_size_on_the_right_axis(text, frames, bins):
    for seed in range(5):
        zero = applied(text, np.ones((100, 80)), seed) == 0
        assert (zero.all(1).sum(), zero.all(0).sum(), zero.sum()) == (
            frames,
            bins,
            80 * frames + 100 * bins,
        )


def test_specaugment_masks_time_in_proportion_to_length():
    text = "specaugment[bands=1,band_size=20,rate=1,size=100]"
    for frames in 300, 3000:
        zeros = np.array([applied(text, np.ones((frames, 80)), seed) == 0 for seed in range(60)])
        assert zeros.all(2).mean() == pytest.approx(0.05, abs=0.01)
        assert zeros.all(1).sum(1).max() <= 20 and zeros.all(1).sum(1).mean() == pytest.approx(
            10, abs=2.5
        )


@pytest.mark.parametrize(("pitch", "peak"), [(2, 80), (0.5, 20), (1.1, 44)])
def test_pitch_moves_a_line_along_the_frequency_axis(pitch, peak):
    power = np.zeros((10, 257))
    power[:, 40] = 1
    assert applied(f"pitch[pitch={pitch}]", power).argmax(1).tolist() == [peak] * 10


@pytest.mark.parametrize("factor", [0.8, 2])
def test_tempo_reads_the_frames_at_its_pace(factor):
    result = applied(f"tempo[factor={factor}]", np.arange(100.0)[:, None] * np.ones(257))
    np.testing.assert_allclose(
        result[:, 7], np.minimum(np.arange(100 / factor) * factor, 99), atol=1e-4
    )


@pytest.mark.parametrize(("text", "axis"), [("warp", 0), ("warp[num_t=1,warp_t=0,warp_f=0.1]", 1)])
def test_warp_moves_the_middle_by_its_sigma_and_not_the_borders(text, axis):
    ramp = np.indices((101, 257))[axis].astype(float)
    moves = np.array([applied(text, ramp, seed) - ramp for seed in range(150)])
    assert moves[:, 50, 128].std() == pytest.approx(0.1 * ramp.shape[axis] / 4, rel=0.2)
    assert max(abs(moves[:, [0, -1]]).max(), abs(moves[:, :, [0, -1]]).max()) < 0.01
    assert abs(np.diff(moves, axis=1 + axis)).max() < 0.4


@pytest.mark.parametrize("domain", ["signal", "spectrogram", "features"])
def test_dropout_drops_its_rate_and_does_not_rescale(domain):
    result = applied(
        f"dropout[domain={domain},rate=0.05]", np.ones(40_000 if domain == "signal" else (500, 80))
    )
    assert np.mean(result == 0) == pytest.approx(0.05, abs=0.005) and result.max() == 1


@pytest.mark.parametrize(
    ("text", "deviation"),
    [("add[stddev=0.5]", 0.5), ("add[stddev=-0.5]", 0.5), ("multiply[stddev=0.1]", 0.3)],
)
def test_noise_has_its_deviation(text, deviation):
    result = applied(text, np.full((500, 80), 3))
    assert (result.mean(), result.std()) == pytest.approx((3, deviation), abs=0.01)


@pytest.mark.parametrize("glide", [0, 1, -1])
def test_a_burst_has_its_level_and_glide_and_hides_no_frame(glide):
    power, levels, octaves = np.linspace(0.5, 1, 121, dtype="f4")[:, None].repeat(257, 1), [], []
    power[70] = 1e-9
    for seed in range(60):
        output = applied(f"burst[factor=0.8,level=10,glide={glide}]", power, seed)
        assert len(output) == 152 and (output[:70] == power[:70]).all()
        assert (output[101:] == power[70:]).all()
        levels.append(10 * np.log10(output[70].sum() / 257))
        first, last = (np.average(np.arange(257), weights=output[frame]) for frame in (70, 100))
        octaves.append(np.log2(last / first))
    assert np.median(levels) == pytest.approx(10, abs=1)
    assert np.median(octaves) == pytest.approx(0.7 * glide, abs=0.35)


def test_a_pause_surrounds_the_row_and_sounds_like_its_quietest_frame():
    power, starts = np.arange(200.0, 100, -1)[:, None].repeat(257, 1), set()
    for seed in range(8):
        output = applied("pause[factor=0.5,level=-20]", power, seed)
        starts.add(start := (output[:, 0] == 200).argmax())
        assert len(output) == 200 and (output[start : start + 100] == power).all()
        assert (output.sum() - power.sum()) / power.size == pytest.approx(1.01, rel=0.05)
    assert len(starts) > 4


@pytest.mark.parametrize("longest", [1, 3.9, 4, 4.1, 6, 30])
def test_only_a_short_row_gets_a_pause_and_the_buckets_allow_for_it(longest):
    entries, seconds = augment.parse(["speed", "pause"]), np.linspace(0.1, longest, 2000)
    draws = augment.draw(entries, augment.hash_keys(0, 0, np.arange(2000)), 0, seconds=seconds)
    assert ((draws.speeds[entries[1].slot] < 100) == (seconds <= 4)).all()
    most = augment.final_frames(draws, np.rint(seconds * 16000).astype(int)).max()
    assert most <= augment.most_frames(entries, round(longest * 16000)) < 1.1 * most + 15


def test_a_rooms_echoes_have_their_level_and_fall_by_60_db_in_their_time():
    click = np.zeros((100, 257))
    click[10] = 1
    output = np.mean(
        [applied("room[decay=300,level=10]", click, seed) for seed in range(9)], (0, 2)
    )
    assert not output[:10].any() and output[10] == 1
    assert output[11:].sum() == pytest.approx(0.1, rel=0.15)
    assert 10 * np.log10(output[15] / output[45]) == pytest.approx(60, abs=1)


def test_noise_lies_its_ratio_under_the_speech_at_each_frequency():
    power = np.geomspace(1, 1e-4, 257)[None].repeat(1000, 0)
    ratios = [
        10 * np.log10((power / (applied(f"noise[snr=20,{key}]", power) - power).mean(0))[0])
        for key in ("colour=0", "colour=15")
    ]
    assert ratios[0] == pytest.approx(20, abs=1)
    assert 3 < np.ptp(ratios[1]) < 60 and np.abs(np.diff(ratios[1]))[5:].max() < 3


def test_a_line_passes_its_band_and_no_other():
    gains = 10 * np.log10(applied("line[low=300,high=3400]", np.ones((3, 257)))[0] + 1e-30)
    at = {hertz: gains[round(hertz / 31.25)] for hertz in (100, 300, 1000, 3400, 6000)}
    assert at[1000] > -0.1 and at[100] < -25 and at[6000] < -24
    assert [at[300], at[3400]] == pytest.approx([-3, -3], abs=1)


def test_overload_cuts_off_at_its_share_of_the_peak():
    wave = 0.5 * np.sin(np.arange(1000) / 10)
    for offset in 0, 2:
        found = applied("overload[level=0.2]", wave + offset)
        assert found == pytest.approx(wave.clip(-0.1, 0.1), abs=0.002)


def test_a_fade_drifts_slowly_by_its_depth_each_way():
    gains = 10 * np.log10(applied("fade[depth=10]", np.ones((1300, 3))))
    assert [gains.min(), gains.max()] == pytest.approx([-10, 10], abs=0.01)
    assert np.abs(np.diff(gains, axis=0)).max() < 0.25 and not np.ptp(gains, axis=1).any()


def test_music_keeps_nothing_of_the_speech():
    speech = np.random.default_rng(0).random((2, 300, 257))
    assert (applied("music", speech[0]) == applied("music", speech[1])).all()
    loudness = applied("music[voices=4]", speech[0]).sum(1)
    assert loudness.max() > 3 * loudness.min() > 0
