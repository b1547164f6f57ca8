"""The voice detector: speech stays, and other sounds give no words."""

import subprocess
import sys

import numpy as np
import pytest
import soundfile
import torch
from helpers import SEED, rows_of, train
from hypothesis import given, settings
from hypothesis import strategies as st

import audio
import transcribe
from decode import count_errors
from extras.recordings import transcripts, windows
from extras.recordings.align import Word
from extras.recordings.voice import FRAME_SAMPLES, Detector, level_speech, network


def other_sounds():
    torch.manual_seed(0)
    times = torch.arange(160_000) / 16000

    def sine(hertz):
        return torch.sin(2 * torch.pi * hertz * times)

    notes = 220 * 2 ** (torch.randint(12, (40,))[(4 * times).long()] / 12)
    return {
        "key clicks": 0.3 * torch.randn(160_000) * torch.exp(-300 * (times % 0.23)),
        "a tune": 0.2
        * sum(sine(n * notes) / n for n in (1, 2, 3))
        * torch.exp(-6 * (times % 0.25)),
        "a ringing tone": 0.2 * (sine(440) + sine(480)) * (times % 3 < 1),
        "a little hiss": 0.05 * torch.randn(4800),
    }


def whispered(wave):
    """The same resonances, on noise in place of the voice."""
    window = torch.hann_window(512)
    spectra = torch.stft(wave.diff(), 512, 128, window=window, return_complex=True)
    cepstra = torch.fft.irfft((spectra.abs() + 1e-6).log(), dim=0)
    cepstra[24:-23] = 0
    envelope = torch.fft.rfft(cepstra, dim=0).real.exp()
    return torch.istft(envelope * torch.randn_like(spectra), 512, 128, window=window)


@pytest.fixture(scope="module")
def spoken(speech):
    return torch.cat([audio.read(row["audio_filepath"]) for row in rows_of(speech[1])[:3]])


def test_it_gives_the_probabilities_of_sileros_own_code(spoken, tmp_path):
    wave = spoken[: 60 * FRAME_SAMPLES]
    torch.save(wave, tmp_path / "wave")
    script = (  # in another process, as importing it sets the number of threads
        "import sys, torch, silero_vad; model = silero_vad.load_silero_vad(); "
        "print(*model.audio_forward(torch.load(sys.argv[1])[None], 16000)[0].tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "wave"])
    frames = torch.nn.functional.pad(wave, (64, 0)).unfold(0, 576, FRAME_SAMPLES)
    found, _ = network()(network().features(frames), None)
    assert found.tolist() == pytest.approx(list(map(float, printed.split())), abs=0.01)


@settings(max_examples=8)
@given(st.integers(300, 20_000), st.sampled_from([1e-4, 1, 2**15]))
def test_neither_the_pieces_nor_the_level_matter(spoken, size, level):
    wave, detect = torch.cat([torch.zeros(20_000), spoken]), Detector()
    in_pieces = np.concatenate([detect(piece) for piece in (level * wave).split(size)])
    assert in_pieces == pytest.approx(Detector()(wave), abs=0.02) and not in_pieces[:39].any()


def test_the_demos_voice_is_speech(speech):
    for row in rows_of(speech[0]):
        assert (Detector()(audio.read(row["audio_filepath"])) > 0).mean() > 0.5


@pytest.mark.parametrize("kind", ["quiet", "whispered", "over a tune", "in noise"])
def test_speech_is_not_lost(real, kind):
    tune = other_sounds()["a tune"]
    for row in rows_of(real("librispeech/dev-clean-2.jsonl"))[::120]:
        wave = audio.read(row["audio_filepath"])[:160_000]
        changed = {
            "quiet": wave / 100,
            "whispered": whispered(wave),
            "over a tune": wave + tune[: len(wave)] * wave.std() / tune.std(),
            "in noise": wave + wave.std() * torch.randn_like(wave),
        }[kind]
        voiced = torch.from_numpy(Detector()(changed)) > 0
        energy = wave[: len(voiced) * FRAME_SAMPLES].view(len(voiced), -1).square().sum(1)
        is_kept = torch.nn.functional.pad(voiced, (16, 16)).unfold(0, 33, 1).any(1)  # with margins
        assert energy[~is_kept].sum() < 0.02 * energy.sum()


def test_only_a_much_quieter_voice_is_raised(spoken):
    wave = torch.cat([spoken, spoken / 2, spoken / 20])
    loud, softer, quiet = level_speech(wave, Detector()(wave) > 0).chunk(3)
    assert loud.std() < 1.05 * spoken.std()
    assert softer.std() < 0.6 * loud.std() and quiet.std() > 0.2 * loud.std()


@pytest.mark.parametrize("name", ["key clicks", "a ringing tone", "a little hiss"])
def test_other_sounds_give_no_words(trained, name):
    assert transcribe.load(trained)(other_sounds()[name], 16000).text == ""


@pytest.mark.learning
def test_a_model_that_trained_with_bursts_is_not_put_off_by_a_beep(
    trained, small, speech, tmp_path
):
    flags = [*small, *SEED, "--init", trained, "--width", 48, "--max-steps", 150, "--lr", 0.005]
    train(*flags, "--augment", "burst[p=0.7]", "--out", tmp_path)
    rows, beep = rows_of(speech[1]), torch.sin(2 * torch.pi * 1000 * torch.arange(4800) / 16000)

    def added_errors(run):
        recognise, waves = transcribe.load(run), [audio.read(x["audio_filepath"]) for x in rows]
        beeped = [torch.cat([beep * wave.abs().max(), wave]) for wave in waves]
        return count_errors(
            *([recognise(x, 16000).text for x in each] for each in (waves, beeped))
        ).cer

    assert added_errors(tmp_path / "last.pt") < added_errors(trained) / 2


@pytest.mark.parametrize(
    ("detected", "frames", "confidence", "is_kept"),
    [(0.9, 12, 0.05, False), (0.9, 12, 0.3, True), (1, 12, 0.05, True), (0.9, 40, 0.05, True)],
)
def test_words_are_dropped_only_where_the_detector_and_the_model_both_doubt(
    trained, spoken, monkeypatch, detected, frames, confidence, is_kept
):
    def detect(piece):
        return detected * (np.arange(len(piece) // FRAME_SAMPLES) < frames)

    monkeypatch.setattr(windows, "detector_for", lambda _: detect)
    monkeypatch.setattr(transcripts, "align", lambda *_: [Word("a", 0, 1, confidence)])
    found = transcribe.load(trained)(spoken[:48_000], 16000)
    assert bool(found.text) == is_kept
    assert (found.passed_over[0][0] > 0) == is_kept


def test_what_is_passed_over_is_counted_and_can_be_kept(trained, spoken, tmp_path, capsys):
    wave = torch.cat([spoken, other_sounds()["key clicks"], spoken])
    [(start, end)] = transcribe.load(trained)(wave, 16000).passed_over
    assert start == pytest.approx(len(spoken) / 16000 + 0.5, abs=0.5) and 8 < end - start < 10
    soundfile.write(tmp_path / "a.wav", wave.numpy(), 16000)
    transcribe.main([str(trained), str(tmp_path / "a.wav")])
    assert "a.wav: passed over 1 stretch" in capsys.readouterr().err
    assert Detector(is_on=False)(wave).all() and not Detector(is_on=False)(0 * wave).any()
    trained = transcribe.load(trained, vad="off").recogniser.trained
    frames = sum(int(output.lengths) for _, output, _ in windows.stretches(trained, iter([wave])))
    assert frames * trained.frame_seconds > len(wave) / 16000 - 0.1
