import os

import numpy as np
import pytest
import soundfile
import torch
from helpers import encode, peak_hz, tone, write_tone

import audio
import media
from audio import BadAudio, Clip
from model import mel_filters, spectrogram


def loudest_mel(wave):
    power, _ = spectrogram(wave[None], torch.tensor([len(wave)]))
    return (power[0] @ mel_filters(wave.device)).mean(0).argmax()


@pytest.mark.parametrize(
    ("rate", "suffix", "subtype"),
    [
        (8000, "wav", "PCM_16"),
        (22050, "flac", "PCM_24"),
        (44100, "wav", "FLOAT"),
        (48000, "wav", "PCM_24"),
        (44100, "mp3", None),
        (48000, "ogg", "OPUS"),
        (44101, "wav", "PCM_16"),
        (11025, "wav", "PCM_U8"),
    ],
)
@pytest.mark.parametrize("right_only", [False, True])
def test_any_rate_depth_and_channels_give_the_same_tone(
    tmp_path, rate, suffix, subtype, right_only
):
    wave = tone(rate=rate)
    soundfile.write(
        tmp_path / f"a.{suffix}",
        np.stack([0 * wave, wave], 1) if right_only else wave,
        rate,
        subtype,
    )
    output = audio.read(Clip(str(tmp_path / f"a.{suffix}")))
    assert abs(len(output) - 16000) <= 1 and peak_hz(output) == pytest.approx(1000, abs=1)
    assert loudest_mel(output) == loudest_mel(torch.from_numpy(tone()))


@pytest.mark.parametrize("rate", [8000, 22050, 44100, 48000])
def test_resampling_keeps_the_wave_and_drops_what_would_alias(rate):
    output = audio.convert(tone(2500, rate=rate)[:, None], rate)
    assert np.abs(output.numpy() - tone(2500))[200:-200].max() < 2e-3
    if rate > 22000:
        assert audio.convert(tone(10_000, rate=rate)[:, None], rate)[200:-200].abs().max() < 2e-3


def test_a_stretch_of_a_file(tmp_path):
    soundfile.write(tmp_path / "a.flac", np.concatenate([tone(500), tone(2000), tone(500)]), 16000)
    output = audio.read(Clip(str(tmp_path / "a.flac"), offset=1.0, duration=0.5))
    assert len(output) == 8000 and peak_hz(output) == 2000
    with pytest.raises(BadAudio, match="is 3.0 s long, and the row starts at 5 s"):
        audio.read(Clip(str(tmp_path / "a.flac"), offset=5.0, duration=1.0))


@pytest.mark.parametrize(
    ("suffix", "subtype"), [("wav", None), ("flac", None), ("mp3", None), ("ogg", "OPUS")]
)
def test_a_file_cut_in_half_is_noticed(tmp_path, suffix, subtype):
    path = tmp_path / f"a.{suffix}"
    soundfile.write(path, np.random.default_rng(0).uniform(-0.5, 0.5, 64000), 16000, subtype)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(BadAudio):
        audio.read(Clip(str(path), duration=4.0))


def test_a_streamed_wav_with_no_size_in_its_header_is_whole(tmp_path):
    data = write_tone(tmp_path / "a.wav").read_bytes()
    (tmp_path / "a.wav").write_bytes(data[:40] + b"\xff\xff\xff\xff" + data[44:])
    assert len(audio.read(Clip(str(tmp_path / "a.wav")))) == 16000


@pytest.mark.parametrize(("stated", "message"), [(2, "9.00 s, not 2 s"), (9000, "milliseconds")])
def test_a_wrong_duration_is_reported_and_never_cuts_the_speech(tmp_path, stated, message):
    clip = Clip(str(write_tone(tmp_path / "a.wav", 9)), duration=stated)
    with pytest.raises(audio.WrongDuration, match=message):
        audio.read(clip)
    assert (
        len(audio.read(clip._replace(duration=8.9)))
        == len(audio.decode(clip, strict=False)[0])
        == 144_000
    )


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "a.wav")
    with pytest.raises(BadAudio, match="not a regular file"):
        audio.read(Clip(str(tmp_path / "a.wav")))


def test_samples_that_are_not_numbers(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.full(1600, np.nan), 16000, "FLOAT")
    with pytest.raises(BadAudio, match="not numbers"):
        audio.read(Clip(str(tmp_path / "a.wav")))


@pytest.mark.parametrize("suffix", ["wav", "mp3", "opus", "sph"])
def test_real_codecs(real, suffix):
    clip = Clip(str(real(f"formats/codecs/stereo.{suffix}")))
    assert len(audio.read(clip)) / 16000 == pytest.approx(audio.measure(clip), abs=0.06)


@pytest.mark.parametrize(
    "kind",
    "WAV WAVEX RF64 W64 AIFF AU CAF NIST FLAC MP3 OGG/VORBIS OGG/OPUS tagged".split(),
)
def test_a_file_that_is_cut_short_is_bad_in_every_format_that_can_tell(kind, tmp_path):
    path, noise = tmp_path / "sound", np.random.default_rng(0).uniform(-0.5, 0.5, 80_000)
    container, _, codec = kind.replace("tagged", "WAV").partition("/")
    with soundfile.SoundFile(path, "w", 16000, 1, codec or None, format=container) as file:
        if kind == "tagged":
            file.title = file.artist = file.comment = "words " * 150
        file.write(noise)
    whole = path.read_bytes()
    assert len(audio.read(path)) == pytest.approx(80_000, abs=2000)
    path.write_bytes(whole[: len(whole) * 6 // 10])
    with pytest.raises(audio.BadAudio):
        audio.read(audio.Clip(str(path), duration=audio.measure(audio.Clip(str(path)))))


@pytest.mark.parametrize("value", [1e30, -1e12, np.inf, np.nan])
def test_one_absurd_sample_makes_a_bad_utterance(value, tmp_path):
    soundfile.write(tmp_path / "a.wav", np.append(tone(), value), 16000, "FLOAT")
    with pytest.raises(audio.BadAudio, match="Export it again"):
        audio.read(tmp_path / "a.wav")


@pytest.mark.parametrize(
    ("codec", "kind"), [("pcm_s16le", "w64"), ("pcm_s16be", "aiff"), ("pcm_s16be", "au")]
)
def test_a_file_that_was_written_to_a_pipe_is_whole(tmp_path, codec, kind):
    assert len(audio.read(encode(tmp_path / "a", tone(), 16000, codec, kind, piped=True))) == 16000


def test_a_file_is_told_from_bare_samples(tmp_path):
    wave = np.random.default_rng(0).uniform(-0.5, 0.5, 16000)
    for kind in "WAV RF64 W64 AIFF AU CAF NIST FLAC MP3 OGG".split():
        soundfile.write(tmp_path / "a", wave, 16000, format=kind)
        assert media.is_a_file((tmp_path / "a").read_bytes()[:5120]), kind
    for codec, kind in ("aac", "adts"), ("ac3", "ac3"), ("mp2", "mp2"), ("aac", "mp4"):
        assert media.is_a_file(encode(tmp_path / "a", wave, 48000, codec, kind).read_bytes()[:5120])
    for first in -1, -1025, -3585, 30475:  # whose bytes are those that begin a frame
        assert not media.is_a_file(np.append(first, 3000 * wave[:2559]).astype("<i2").tobytes())
