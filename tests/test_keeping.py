"""Fine-tuning with the published decoder, the run folder that it leaves, and the export of that."""

import json
import shutil

import pytest
import soundfile
import torch
import transformers
from helpers import (
    SEED,
    decoded,
    metric,
    read_lines,
    rows_of,
    run,
    saved_with_mels,
    train,
    write_lines,
    write_tone,
)  # fmt: skip
from stand_ins import WHISPER_SECONDS, saved_with_decoder, transformers_tokens
from tokenizers import Tokenizer

import audio
import export
import lm
import transcribe
from console import UserError
from extras.decoders import keeping
from harness import checkpoint
from harness.loading import load

FAMILIES = ["tdt", "whisper"]
SIZE = ["--layers", 1, "--width", 16, "--batch-seconds", 8, "--log-every", 1, "--device", "cpu"]


@pytest.fixture(scope="module")
def corpus(once, speech):
    """Three short utterances with a capital and a full stop, to train on and to validate on."""
    rows = sorted(rows_of(speech[0]), key=lambda row: (" " not in row["text"], row["duration"]))
    rows = [row | {"text": f"R{row['text']}."} for row in rows[:3]]
    return once("cased", lambda out: write_lines(out / "m.jsonl", rows)) / "m.jsonl"


@pytest.fixture(params=FAMILIES)
def source(request, once):
    return once(request.param, lambda out: saved_with_decoder(out, request.param))


@pytest.fixture
def flags(source, corpus):
    return ["--train", corpus, "--valid", corpus, "--pretrained", source, *SIZE]


@pytest.fixture
def tuned(once, flags, source, request):
    """A run that knows its utterances by heart. Tests must not change it."""
    request.node.add_marker("learning")
    more = ["--head", "published", "--max-steps", 150, "--encoder-lr", 0.02, "--lr", 0.01, *SEED]
    more += ["--augment", "none", "--dropout", 0, "--valid-every", 150, "--train-layers", 1]
    return once(f"{source.name}-tuned", lambda out: train(*flags, *more, "--out", out))


def test_step_0_is_the_published_model_and_capitals_survive(tuned, source, corpus, capsys):
    language = checkpoint.load(tuned).config.language
    before, _ = decoded(capsys, source, corpus, *(["--language", language] if language else []))
    first = read_lines(tuned / "metrics.jsonl")[0]
    assert first["step"] == 0 and first["wer"] <= before["wer"]
    after, _ = decoded(capsys, tuned, corpus, "--mode", "published")
    assert after["raw_wer"] == 0 < before["raw_wer"]
    row = rows_of(corpus)[0]
    text, words, duration = transcribe.load(tuned, mode="published")(row["audio_filepath"])
    assert text == row["text"] == " ".join(each.word for each in words)
    assert 0 <= words[0].start < words[-1].end <= duration
    assert decoded(capsys, tuned, corpus, "--mode", "ctc", "--beam", 4)[0]["cer"] < 0.5


@pytest.mark.learning
@pytest.mark.parametrize("source", ["whisper"], indirect=True)
def test_decoding_takes_the_head_that_was_better_in_validation(flags, corpus, tmp_path, capsys):
    more = ["--head", "published", "--encoder-lr", 1e-9, "--lr", 0.02, "--augment", "none", *SEED]
    train(*flags, *more, "--max-steps", 120, "--valid-every", 120, "--out", tmp_path)
    by_mode = {x: decoded(capsys, tmp_path, corpus, "--mode", x)[0] for x in ("ctc", "published")}
    assert by_mode["ctc"]["wer"] < by_mode["published"]["wer"]
    assert decoded(capsys, tmp_path, corpus)[0] == by_mode["ctc"]
    assert metric(tmp_path, "wer")[-1] == by_mode["ctc"]["wer"]


def test_a_ctc_head_that_has_not_learnt_is_used_only_by_name(flags, corpus, tmp_path, capsys):
    train(*flags, "--head", "published", "--max-steps", 1, "--out", tmp_path)
    with pytest.raises(UserError, match="ONNX file needs a CTC head that has learnt.*% CER"):
        export.main([str(tmp_path), str(tmp_path / "x")])
    with pytest.raises(UserError, match="that has learnt.* with a larger --epochs"):
        load(tmp_path, lm="absent")
    assert decoded(capsys, tmp_path, corpus, "--mode", "ctc")[0]["cer"] > 0.5


def test_a_decoder_stays_only_if_it_knows_the_speech(flags, tmp_path, monkeypatch, capsys):
    train(*flags, "--max-steps", 1, "--out", tmp_path / "new")
    assert "a new head replaces it" in capsys.readouterr().err
    monkeypatch.setattr(keeping, "_MOST_CER", 99)
    train(*flags, "--max-steps", 1, "--out", tmp_path / "kept")
    train(*flags, "--max-steps", 1, "--out", tmp_path / "asked", "--head", "ctc")
    heads = [checkpoint.load(tmp_path / name).config.head for name in ("new", "kept", "asked")]
    assert heads == ["ctc", "published", "ctc"]


def test_the_same_losses_when_resumed_and_on_two_ranks(flags, tmp_path):
    flags += ["--head", "published", "--batch-seconds", 3]
    longer = [*flags, "--max-steps", 6]
    train(*longer, "--out", tmp_path / "alone", "--save-every", 4)
    left_out = shutil.ignore_patterns("last.pt")
    train(
        *longer, "--out", shutil.copytree(tmp_path / "alone", tmp_path / "again", ignore=left_out)
    )
    for name in "ctc_loss", "decoder_loss", "valid_loss":
        assert metric(tmp_path / "again", name) == metric(tmp_path / "alone", name)
    flags += ["--max-steps", 3, "--dropout", 0]
    train(*flags, "--out", tmp_path / "one")
    run("train.py", *flags, "--out", tmp_path / "two", ranks=2)
    one, two = (metric(tmp_path / name, "loss") for name in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-3)


@pytest.mark.parametrize(
    "more",
    [["--precision", "bf16"], ["--augment", "speed", "specaugment", "tempo", "--train-layers", 3]],
    ids=["mixed precision", "as on a GPU"],
)
def test_other_ways_to_train(flags, tmp_path, more):
    train(*flags, "--head", "published", "--max-steps", 2, "--out", tmp_path, *more)
    assert all(0 < norm < 1e4 for norm in metric(tmp_path, "grad_norm"))


def test_a_child_begins_where_its_parent_ended(tuned, corpus, tmp_path):
    flags = ["--train", corpus, "--valid", corpus, "--init", tuned, "--max-steps", 1]
    train(*flags, "--out", tmp_path)
    assert read_lines(tmp_path / "metrics.jsonl")[0]["wer"] == 0
    assert checkpoint.load(tmp_path).config.head == "published"
    train(*flags, "--out", tmp_path / "ctc", "--head", "ctc")
    assert load(tmp_path / "ctc").model.decoder is None


@pytest.mark.parametrize("source", ["whisper"], indirect=True)
def test_a_row_too_long_for_whisper_is_named(flags, speech, tmp_path, capsys):
    rows = rows_of(speech[0])[:30]
    rows[0]["text"] = "a b " * 16 + "c"
    rows[1] = {"audio_filepath": str(write_tone(tmp_path / "a.wav", WHISPER_SECONDS + 1))}
    flags[1] = write_lines(tmp_path / "m.jsonl", [{"text": "a"} | row for row in rows])
    train(*flags, "--head", "published", "--epochs", 1, "--out", tmp_path / "run")
    printed = " ".join(capsys.readouterr().err.split())
    assert "m.jsonl:1: " in printed and "has 65 tokens, and Whisper writes 60" in printed
    assert "m.jsonl:2: " in printed and "is over the 5 s that Whisper takes" in printed


def test_a_language_that_it_lacks_is_refused(flags, tmp_path):
    with pytest.raises(UserError, match="does not know --language xx"):
        train(*flags, "--language", "xx", "--out", tmp_path)


@pytest.mark.parametrize("source", ["tdt"], indirect=True)
def test_a_language_of_another_script_is_refused(flags, tmp_path):
    with pytest.raises(UserError, match="ru is written in Cyrillic.* are in Latin"):
        train(*flags, "--language", "ru", "--out", tmp_path)


def test_frozen_weights_are_stored_once(tuned, tmp_path):
    [frozen] = tuned.glob("frozen-*.pt")
    names = torch.load(frozen).keys()
    assert any("layers.0." in name for name in names)
    for path in "best.pt", "last.pt", "previous.pt":
        stored = torch.load(tuned / path)
        assert not names & {*stored["weights"], *(stored["training"] or {}).get("weights", ())}
    alone = shutil.copy(tuned / "best.pt", tmp_path)
    for _ in "missing", "damaged":
        with pytest.raises(UserError, match=f"needs {frozen.name} beside it"):
            load(alone)
        contents = bytearray(frozen.read_bytes())
        middle = contents.index(torch.load(frozen)[max(names)].numpy().tobytes())
        contents[middle] ^= 1
        (tmp_path / frozen.name).write_bytes(contents)


def exported(run, folder):
    export.main([str(run), str(folder), "--format", "safetensors"])
    for path in folder.iterdir():
        assert str(folder.parent.parent).encode() not in path.read_bytes()
    return folder


def test_an_export_opens_here_and_in_transformers(tuned, corpus, tmp_path, capsys):
    folder = exported(tuned, tmp_path / "x")
    card = (folder / "README.md").read_text()
    assert 'license: "cc0-1.0"' in card and "WER" not in card  # as it validated on its training set
    for mode in [], ["--mode", "ctc"], ["--mode", "published"]:
        here, there = (decoded(capsys, each, corpus, *mode)[0] for each in (tuned, folder))
        assert here | {"trained_on": None} == there

    is_whisper = "whisper" in tuned.name
    assert [path.name for path in folder.glob("*.safetensors")] == ["model.safetensors"]  # for vLLM
    kind = transformers.AutoModelForSpeechSeq2Seq if is_whisper else transformers.AutoModelForTDT
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for row in rows_of(corpus):
        tokens = transformers_tokens(model, extractor, audio.read(row["audio_filepath"]))
        assert tokenizer.decode(tokens).strip() == row["text"]


def test_an_export_trains_on_and_keeps_a_changed_card(tuned, corpus, tmp_path):
    folder = exported(tuned, tmp_path / "x")
    flags = ["--train", corpus, "--valid", corpus, "--out", tmp_path / "child", "--max-steps", 1]
    with pytest.raises(UserError, match="Give it to --init"):
        train(*flags, "--pretrained", folder)
    train(*flags, "--init", folder)
    assert read_lines(tmp_path / "child" / "metrics.jsonl")[0]["wer"] == 0
    with pytest.raises(UserError, match="no sentences"):
        lm.main(["train", str(folder), str(tmp_path / "lm.arpa")])
    exported(tuned, folder)
    (folder / "README.md").write_text("my own words")
    with pytest.raises(UserError, match="--overwrite"):
        exported(tuned, folder)
    with pytest.raises(UserError, match="for the export alone"):
        exported(tuned, tuned)


@pytest.mark.parametrize("source", ["whisper"], indirect=True)
def test_an_export_that_transformers_has_saved_again_opens(tuned, corpus, tmp_path, capsys):
    folder, again = exported(tuned, tmp_path / "x"), tmp_path / "again"
    transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder).save_pretrained(again)
    for name in "tokenizer.json", "preprocessor_config.json":
        shutil.copy(folder / name, again)
    assert decoded(capsys, again, corpus)[0]["raw_wer"] == 0
    flags = ["--train", corpus, "--valid", corpus, *SIZE, "--max-steps", 1]
    train(*flags, "--pretrained", again, "--out", tmp_path / "child")
    assert read_lines(tmp_path / "child" / "metrics.jsonl")[0]["wer"] == 0


@pytest.mark.parametrize("source", ["whisper"], indirect=True)
def test_a_base_with_no_generation_config_gives_an_export_that_generates(flags, corpus, tmp_path):
    flags[5] = shutil.copytree(flags[5], tmp_path / "base")
    (flags[5] / "generation_config.json").write_text(
        '{"is_multilingual": true, "begin_suppress_tokens": []}'
    )
    train(
        *flags, "--head", "published", "--language", "fr", "--max-steps", 1, "--out", tmp_path / "r"
    )
    folder = exported(tmp_path / "r", tmp_path / "x")
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    assert model.generation_config.language == "fr" == load(folder).model.decoder.language
    assert transformers_tokens(model, extractor, audio.read(rows_of(corpus)[0]["audio_filepath"]))


def test_a_new_export_in_the_same_folder_transcribes_anew(tuned, trained, corpus, tmp_path):
    sound, said = rows_of(corpus)[0]["audio_filepath"], []
    for source in tuned, trained:
        transcribe.main([str(exported(source, tmp_path / "x")), sound, "--output", str(tmp_path)])
        said += [path.read_text() for path in tmp_path.glob("*.txt")]
    assert said[0] != said[1]


def test_a_model_from_nothing_is_exported_too(trained, speech, tmp_path, capsys):
    folder = exported(trained, tmp_path / "x")
    here, there = (decoded(capsys, each, speech[1])[0] for each in (trained, folder))
    assert here | {"trained_on": None} == there
    assert json.loads((folder / "config.json").read_text())["model_type"] == "plainasr"


def test_parakeet_with_its_ctc_head_opens_in_transformers(speech, tmp_path):
    saved_with_mels(tmp_path / "base", "parakeet")
    rows = [row | {"text": "no one"} for row in rows_of(speech[1])]
    corpus = write_lines(tmp_path / "m.jsonl", rows)
    flags = ["--pretrained", tmp_path / "base", "--max-steps", 2, "--lr", 0.1, "--device", "cpu"]
    train("--train", corpus, "--valid", corpus, *flags, "--out", tmp_path / "run")
    folder = exported(tmp_path / "run" / "last.pt", tmp_path / "x")
    samples = soundfile.read(rows[0]["audio_filepath"], dtype="float32")[0]
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    inputs = extractor(samples, sampling_rate=16000, return_tensors="pt")
    theirs = transformers.AutoModelForCTC.from_pretrained(folder)(**inputs).logits[0]
    for source in tmp_path / "run" / "last.pt", folder:
        model = load(source, device="cpu").model
        output = model.infer(torch.from_numpy(samples)[None], torch.tensor([len(samples)]))
        expected = theirs[: output.lengths[0]].log_softmax(1).roll(1, 1)
        torch.testing.assert_close(
            output.log_probs[0, : len(expected)], expected, atol=1e-3, rtol=0
        )
    shutil.rmtree(tmp_path / "base")
    alone = load(exported(tmp_path / "run" / "last.pt", tmp_path / "y"), device="cpu")
    assert alone.model.head.weight.equal(model.head.weight)
