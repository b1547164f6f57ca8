"""What export.py writes, run by the real sherpa-onnx."""

import contextlib
import io
import itertools
import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import sherpa_onnx
import soundfile
import torch
from helpers import ROOT, rows_of, saved_by_transformers, saved_with_mels, train
from onnxruntime import InferenceSession
from stand_ins import saved_with_decoder

import audio
import decode
import export
from commands import export_onnx as exporting
from console import UserError
from extras import onnx_forms as forms
from extras import onnx_writing as writing
from harness.loading import load, load_model

CPU = torch.device("cpu")
FILES = ["model.int8.onnx", "model.onnx", "tokens.txt"]


def exported(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        export.main([str(word) for word in words])
    return out.getvalue()


def whole(model, tokens, waves):
    recognizer = sherpa_onnx.OfflineRecognizer.from_omnilingual_asr_ctc(model=model, tokens=tokens)
    for wave in waves:
        stream = recognizer.create_stream()
        stream.accept_waveform(16000, wave.numpy())
        recognizer.decode_stream(stream)
        yield stream.result.text, stream.result.timestamps


def chunked(model, tokens, waves):
    """All at once, so that the runtime stacks their states."""
    recognizer = sherpa_onnx.OnlineRecognizer.from_zipformer2_ctc(model=model, tokens=tokens)
    streams = [recognizer.create_stream() for _ in waves]
    for stream, wave in zip(streams, waves, strict=True):
        stream.accept_waveform(16000, np.pad(wave.numpy(), (0, 8320)))
    while ready := list(filter(recognizer.is_ready, streams)):
        recognizer.decode_streams(ready)
    return [(recognizer.get_result(each), recognizer.timestamps(each)) for each in streams]


def by_pytorch(model, wave):
    """The text, and when each token begins."""
    best = exporting._log_probs(model, wave).argmax(1).tolist()
    runs = [next(run) for token, run in itertools.groupby(enumerate(best), lambda x: x[1]) if token]
    times = [frame * model.frame_seconds for frame, _ in runs]
    return model.tokenizer.decode([token for _, token in runs]), times


@pytest.mark.parametrize("runtime", [whole, chunked])
def test_sherpa_onnx_says_what_pytorch_says(runtime, request, speech, tmp_path, monkeypatch):
    chunk_ms = 320 if runtime is chunked else None
    run, folder = request.getfixturevalue("streaming" if chunk_ms else "trained"), tmp_path / "x"
    report = exported(run, folder, *(["--chunk-ms", chunk_ms] if chunk_ms else []))
    assert sorted(path.name for path in folder.iterdir()) == FILES
    assert report.count("WER") == 3 and report.count(" MB") == 2 and "11 validation" in report
    for name, place in itertools.product(FILES, [ROOT, sys.prefix, tmp_path.parent]):
        assert str(place).encode() not in (folder / name).read_bytes()

    model, rows = (
        load(run, device="cpu", chunk_ms=chunk_ms).recogniser.trained,
        rows_of(speech[0])[:30],
    )
    waves = [audio.read(row["audio_filepath"]) for row in rows]
    in_silence = [torch.nn.functional.pad(wave + 0.002, (16_000, 24_000)) for wave in waves[:10]]
    waves += [*in_silence, waves[0][5000:5003], waves[0][5000:5500]]
    texts = [row["text"] for row in rows + rows[:10]] + ["", ""]
    expected, tokens = [by_pytorch(model, wave) for wave in waves], str(folder / "tokens.txt")
    found = list(runtime(str(folder / "model.onnx"), tokens, waves))
    same = [(a, b) for a, b in zip(expected, found, strict=True) if a[0].split() == b[0].split()]
    assert len(same) >= len(waves) - 2  # a near tie may fall the other way
    for (_, times), (_, stamps) in same:
        assert len(times) != len(stamps) or times == pytest.approx(stamps, abs=0.081)
    assert sum(len(a[1]) == len(b[1]) > 0 for a, b in same) > 30

    small = runtime(str(folder / "model.int8.onnx"), tokens, waves)
    said = ([" ".join(text.split()) for text, _ in each] for each in (expected, small))
    in_float, in_int8 = (decode.count_errors(texts, each).cer for each in said)
    assert in_float < 0.5 and in_int8 < in_float + 0.02

    # The same model, as if its alphabet ended in a letter that the runtime could take for a byte.
    pieces = [piece.replace("o", "ƙ") for piece in model.tokenizer.pieces()]
    hausa = tmp_path / "hausa.txt"
    hausa.write_text(exporting._token_list(SimpleNamespace(pieces=lambda: pieces)), "utf-8")
    respelt = [text for text, _ in runtime(str(folder / "model.onnx"), str(hausa), waves[:8])]
    assert respelt == [text.replace("o", "ƙ") for text, _ in found[:8]] and "ƙ" in "".join(respelt)

    def by_the_printed_lines(wave):
        soundfile.write("talk.wav", wave.numpy(), 16000, "FLOAT")
        with contextlib.redirect_stdout(io.StringIO()) as out:
            exec(report[report.index("\nimport ") :].replace(".int8", ""), {})
        return " ".join(out.getvalue().split())

    monkeypatch.chdir(tmp_path)
    assert by_the_printed_lines(waves[0]).split() == found[0][0].split()
    kind = sherpa_onnx.OnlineStream if chunk_ms else sherpa_onnx.OfflineStream
    sizes, accept = [], kind.accept_waveform
    monkeypatch.setattr(kind, "accept_waveform", lambda *a: sizes.append(len(a[2])) or accept(*a))
    long = torch.cat(waves[:30])
    said = by_the_printed_lines(long)
    assert max(sizes) <= 8 * 16000 < len(long) / 4 and 0 <= sum(sizes) - len(long) < 16000
    assert decode.count_errors([" ".join(texts[:30])], [said]).cer < in_float + 0.3
    if chunk_ms:  # a near tie may fall the other way
        ours = load(run, chunk_ms=chunk_ms)(long, 16000).text
        assert decode.count_errors([ours], [said]).cer < 0.01


def test_a_released_checkpoint_with_another_head_exports_and_a_wrong_graph_is_not_kept(
    tmp_path, monkeypatch
):
    kept = ROOT / "tests" / "kept" / "1"
    assert "only on noise" in exported(kept / "pretrained.pt", tmp_path)
    model, tokens = str(tmp_path / "model.onnx"), str(tmp_path / "tokens.txt")
    [(text, _)] = whole(model, tokens, [audio.read(str(kept / "speech.flac"))])
    assert text.strip() == "red red"

    def the_other_model(form, *paths):
        for path in paths:
            path.write_bytes(before[path.name])

    before = {name: (tmp_path / name).read_bytes() for name in FILES}
    monkeypatch.setattr(writing, "write", the_other_model)
    with pytest.raises(UserError, match="does not compute what PyTorch does"):
        exported(kept / "run", tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before
    (tmp_path / "tokens.txt").write_text("corrected")
    with pytest.raises(UserError, match="would overwrite"):
        exported(kept / "pretrained.pt", tmp_path)


@pytest.mark.parametrize("family", ["parakeet", "whisper", "streaming"])
def test_other_encoders_export_at_any_length(family, small, tmp_path, monkeypatch):
    source, flags = tmp_path / "source", [*small, "--layers", 1, "--streaming", "--subsampling", 8]
    if family != "streaming":
        is_whisper = family == "whisper"  # with its decoder, and a window of 5 s
        saved_with_decoder(source, family) if is_whisper else saved_with_mels(source, family)
        config = json.loads((source / "config.json").read_text()) | {"encoder_layers": 1}
        config.get("encoder_config", {})["num_hidden_layers"] = 1  # tracing is slow
        (source / "config.json").write_text(json.dumps(config))
        flags = [*small, "--layers", 1, "--pretrained", source]
        flags += ["--head", "published" if is_whisper else "ctc"]
        monkeypatch.setattr("heads.MOST_CER", 99)
    if family != "parakeet":
        train(*flags, "--max-steps", 1, "--out", source := tmp_path / "run")
    exported(source, tmp_path / "x")
    model = load_model(source, CPU).recogniser.trained
    session = InferenceSession(tmp_path / "x" / FILES[1])
    for samples in 1, 700, 32_000, 100_001:
        wave = torch.rand(samples) - 0.3
        expected = exporting._log_probs(model, wave)
        found = forms.Whole(model.model).run(session, wave, False)
        found = found[:: round(model.frame_seconds / 0.02)]
        np.testing.assert_allclose(np.exp(found), expected.exp(), atol=0.01)


def test_what_cannot_be_exported_is_refused_at_once(tmp_path, monkeypatch):
    source, folder = tmp_path / "source", tmp_path / "x"
    saved_by_transformers(source)
    with pytest.raises(UserError, match="trained with --streaming"):
        exported(source, folder, "--chunk-ms", 320)
    with pytest.raises(UserError, match="must be a folder"):
        exported(source, tmp_path / "model.onnx")
    for name in FILES:
        (theirs := tmp_path / f"with-{name}-too").mkdir()
        (theirs / name).write_text("<blank> 0\nmine 1\n")
        with pytest.raises(UserError, match="would overwrite"):
            exported(source, theirs)
    monkeypatch.setattr(exporting, "_MOST_BYTES", 1000)
    with pytest.raises(UserError, match="an ONNX file holds"):
        exported(source, folder)
    monkeypatch.setattr(export, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install onnx onnxscript onnxruntime"):
        exported(source, folder)
