"""The streaming encoder against its mask and against Kaldi's features, and live transcription."""

import gc
import io
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, decoded, metric, rows_of, run, train
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torchaudio.compliance import kaldi

import audio
import decode
import transcribe
from console import UserError
from extras.recordings import live
from extras.streaming import encoder, features
from extras.streaming.encoder import StreamingSession
from harness.loading import load_model
from model import Model

CPU = torch.device("cpu")
SHAPES = st.tuples(st.sampled_from(["conformer", "transformer"]), st.sampled_from([2, 4, 8]))


def untrained(block, subsampling, chunk_ms=0):
    torch.manual_seed(0)
    model = Model(encoder.StreamingEncoder(block, 2, 16, subsampling), 5).eval()
    if chunk_ms:
        model.encoder.set_chunk_ms(chunk_ms)
    return model


def noise(samples):
    """Its loudness wanders, so that the level matters."""
    return torch.randn(samples) * torch.arange(samples).div(5000).sin() * 0.1


def output(model, *waves):
    return model.infer(pad_sequence(waves, True, 0.3), torch.tensor(list(map(len, waves))))


def test_the_features_are_kaldis():
    wave = noise(9000)[None]
    expected = kaldi.fbank(wave, num_mel_bins=80, high_freq=7600, snip_edges=False, dither=0)
    found = features.log_mels(features.power(features.begun(wave)))[0]
    torch.testing.assert_close(found, expected[: len(found)], atol=1e-3, rtol=0)


@given(SHAPES, st.integers(1, 12), st.integers(0, 60_000), st.lists(st.integers(0, 60_000)))
def test_chunk_by_chunk_is_the_whole_under_its_mask_however_it_is_cut(shape, chunk, samples, cuts):
    model, wave = untrained(*shape, 80 * chunk), noise(samples)
    session, pieces = StreamingSession(model.encoder), wave.tensor_split(sorted(cuts))
    found = torch.cat([x for piece in pieces for x in session.infer(piece)] + session.end())
    beside_another = output(model, wave, noise(20_000))
    assert beside_another.lengths[0] == len(found)
    torch.testing.assert_close(beside_another.encoded[0, : len(found)], found, atol=1e-4, rtol=0)

    mels, _, _ = model.encoder.features(wave[None], torch.tensor([samples]))
    model.encoder.train().chunk_frames = 0
    frames, drawn = torch.tensor([len(found) * shape[1]]), torch.tensor([[80.0 * chunk, 2560]])
    masked, _ = model.encoder(mels, frames, drawn)
    torch.testing.assert_close(masked[0, 0, : len(found)], found, atol=1e-4, rtol=0)


@settings(max_examples=15)
@given(SHAPES, st.integers(1, 8), st.integers(1, 4))
def test_nothing_depends_on_audio_past_its_chunk(shape, chunk, count):
    """But for the 7.5 ms by which the last frame's window reaches on."""
    model, wave = untrained(*shape, 80 * chunk), noise(50_000)
    end, frames = 1280 * chunk * count, 8 * chunk * count // shape[1]
    before = output(model, wave).encoded[0, :frames]
    wave[end + features.EDGE_SAMPLES :] = 0.5
    assert output(model, wave).encoded[0, :frames].equal(before)
    wave[end - 100 :] = 0.5
    assert not output(model, wave).encoded[0, :frames].equal(before)


@given(SHAPES, st.integers(0, 9000), st.sampled_from([0.3, 1, 5]))
def test_neither_padding_nor_gain_changes_a_whole_utterance(shape, samples, gain):
    model, wave = untrained(*shape), torch.randn(samples)
    alone, together = output(model, wave), output(model, gain * wave, noise(12_000))
    (length,) = alone.lengths
    assert length == together.lengths[0] == model.encoder.framing.frames(samples)
    torch.testing.assert_close(
        together.log_probs[0, :length], alone.log_probs[0, :length], atol=0.02, rtol=0
    )


def test_ranks_micro_batches_and_resuming_change_nothing(small, tmp_path, capsys):
    flags = [*small, "--streaming", "--dropout", 0, "--max-steps", 4, "--head", "attention"]
    train(*flags, "--out", tmp_path / "one", "--save-every", 2)
    assert "augment  chunks (context): p 0.5" in capsys.readouterr().err
    shutil.copytree(tmp_path / "one", tmp_path / "on", ignore=shutil.ignore_patterns("last.pt"))
    train(*flags, "--out", tmp_path / "on")
    run("train.py", *flags, "--out", tmp_path / "two", "--micro-seconds", 1, ranks=2)
    train(*flags, "--out", tmp_path / "whole", "--augment", "speed", "specaugment", "chunks[p=0]")
    one, on, two, whole = (metric(tmp_path / x, "loss") for x in ("one", "on", "two", "whole"))
    assert on == one == pytest.approx(two, rel=0.002) and whole != one
    for name in "loss", "grad_norm":  # before any step, which can magnify a rounding error
        first = metric(tmp_path / "one", name)[0]
        assert metric(tmp_path / "two", name)[0] == pytest.approx(first, rel=1e-4)


def test_chunks_need_a_model_that_streams(small, tmp_path):
    with pytest.raises(UserError, match="chunks.*needs --streaming"):
        train(*small, "--augment", "chunks", "--out", tmp_path)


def test_decode_scores_what_a_listener_gets(streaming, trained, speech, capsys):
    whole, chunked = (
        decoded(capsys, streaming, speech[0], *x)[0] for x in ([], ["--chunk-ms", 320])
    )
    assert whole["cer"] < 0.3 and chunked["cer"] < 0.3
    with pytest.raises(UserError, match="Try --chunk-ms 120"):
        decoded(capsys, streaming, speech[1], "--chunk-ms", 100)
    with pytest.raises(UserError, match="trained with --streaming"):
        decoded(capsys, trained, speech[1], "--chunk-ms", 320)


@pytest.fixture(scope="module")
def talk(speech):
    """Three utterances with their texts, each followed by a pause."""
    rows = [row for row in rows_of(speech[0]) if row["duration"] > 1.5][:3]
    waves = [audio.read(row["audio_filepath"]) for row in rows]
    return [torch.cat([wave, torch.zeros(32_000)]) for wave in waves], [row["text"] for row in rows]


def raw(wave):
    return (wave * 32767).short().numpy().tobytes()


@pytest.mark.parametrize("search", [[], ["--beam", 4]], ids=["greedy", "beam"])
@pytest.mark.parametrize("streams", [True, False])
def test_a_line_for_each_pause(streaming, trained, talk, monkeypatch, capsys, streams, search):
    odd_byte = b"\0"
    samples = io.BytesIO(raw(torch.cat([torch.zeros(40_000), *talk[0]])) + odd_byte)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(samples))
    capsys.readouterr()
    transcribe.main([str(streaming if streams else trained), "-", *map(str, search)])
    *lines, after = capsys.readouterr().out.split("\n")
    assert after == "" and decode.count_errors(talk[1], lines).cer < 0.5


def test_words_come_before_the_input_ends(streaming, talk):
    words = [sys.executable, ROOT / "transcribe.py", streaming, "-"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(raw(talk[0][0][:24_000]))  # it is still speaking
        process.stdin.flush()
        assert process.stdout.read(1).isalpha()
        process.stdin.close()
        assert process.stdout.read().endswith(b"\n") and process.wait() == 0


@pytest.mark.parametrize("streams", [True, False])
def test_speech_that_never_pauses_is_cut_into_lines_and_nothing_piles_up(
    streaming, trained, talk, streams, monkeypatch
):
    monkeypatch.setattr(live, "_LINE_SECONDS", 3)
    wave, held = talk[0][0][:-32_000], []

    def pieces():
        for turn in range(24):
            yield from wave.split(640)
            if turn in (7, 23):
                tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor)
                held.append(sum(x.numel() for x in tensors))

    model = load_model(streaming if streams else trained, CPU).recogniser.trained
    lines = "".join(live.texts(decode.Recogniser(model), pieces())).splitlines()
    assert len(lines) > 4 and held[1] - held[0] < 3 * 16_000


def test_ctrl_c_while_the_model_runs_keeps_the_line_so_far(trained, talk):
    def pieces():
        for number, block in enumerate(live.blocks(io.BytesIO(raw(torch.cat(talk[0]))))):
            yield block
            if number == 35:
                signal.raise_signal(signal.SIGINT)

    said = "".join(
        live.texts(decode.Recogniser(load_model(trained, CPU).recogniser.trained), pieces())
    )
    assert said.count("\n") == 1 and len(said) > 3


@pytest.mark.parametrize(
    "more, start, message",
    [
        ([], b"RIFF....WAVE", "no header"),
        (["--format", "srt"], b"", "gives live text"),
        (["talk.wav"], b"", "gives live text"),
    ],
)
def test_live_mistakes_are_named(trained, monkeypatch, more, start, message):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(start)))
    with pytest.raises(UserError, match=message):
        transcribe.main([str(trained), "-", *more])
