"""A figure says what it was measured on, or is not given."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import SMALL, after_step, decoded, metric, read_lines, rows_of, train, write_lines

import compare
import export
import lm
import transcribe
from console import UserError
from decode import Errors
from harness import checkpoint
from harness.run import Run

QUICK = [*SMALL, "--layers", 1, "--width", 8, "--augment", "none", "--batch-seconds", 40]


def card(run, folder):
    export.main([str(run), str(folder), "--format", "safetensors"])
    return (folder / "README.md").read_text()


def copied(rows, folder):
    """With audio of their own, which a test may harm."""
    folder.mkdir()
    return [x | {"audio_filepath": shutil.copy(x["audio_filepath"], folder)} for x in rows]


def into_noise(rows):
    for number, row in enumerate(rows):
        frames = soundfile.info(row["audio_filepath"]).frames
        noise = np.random.default_rng(number).uniform(-0.5, 0.5, frames)
        soundfile.write(row["audio_filepath"], noise, 16000)


def test_a_fine_tuning_that_never_gains_says_so_everywhere(trained, speech, tmp_path, capsys):
    out, data = tmp_path / "run", ["--train", speech[0], "--valid", speech[1]]
    harm = ["--lr", 1, "--warmup-steps", 0, "--max-steps", 2, "--batch-seconds", 8]
    for _ in range(2):  # and when it is extended
        train(*data, "--init", trained, "--out", out, *harm)
        assert "best.pt is the model that this run started from" in capsys.readouterr().err
        harm[-3] += 1
    first, *_, last = metric(out, "wer")
    assert first == min(metric(trained, "wer")) < last
    assert "unchanged" in decoded(capsys, out, speech[1])[1]
    assert "unchanged" not in decoded(capsys, out / "last.pt", speech[1])[1]
    of_best, of_last = card(out, tmp_path / "a"), card(out / "last.pt", tmp_path / "b")
    assert "base model, unchanged" in of_best and "also chose the checkpoint" in of_best
    assert "unchanged" not in of_last and "also chose" not in of_last
    assert f"had a WER of {first:.2%}" in of_last and f"has a WER of {last:.2%}" in of_last


def test_an_export_has_no_score_on_trained_speech_and_no_name_from_a_rule(speech, tmp_path):
    (tmp_path / "rules").write_text("Wilhelmina\tNAME\nI\tı\n", "utf-8")
    flags = ["--train", speech[1], "--valid", speech[1], "--text-rules", tmp_path / "rules"]
    train(*QUICK, *flags, "--max-steps", 1, "--out", tmp_path / "run")
    assert "WER" not in card(tmp_path / "run", tmp_path / "x")
    assert not any(b"Wilhelmina" in path.read_bytes() for path in (tmp_path / "x").iterdir())
    assert checkpoint.load(tmp_path / "x").tokenizer.normalize.rules == (("I", "ı"),)


def test_audio_that_is_briefly_away_costs_no_better_model(
    trained, small, speech, tmp_path, capsys, monkeypatch
):
    rows, out = copied(rows_of(speech[1]), tmp_path / "valid"), tmp_path / "run"
    flags = [*small[:2], "--valid", write_lines(tmp_path / "valid.jsonl", rows), "--out", out]
    flags += ["--init", trained, "--lr", 1e-9, "--batch-seconds", 8]

    def keep_best(run, state, results, real=Run.keep_best):
        """Each step makes the model a little worse."""
        errors = results[-1].errors + Errors(insertions=state.progress.step)
        return real(run, state, [*results[:-1], results[-1]._replace(errors=errors)])

    monkeypatch.setattr(Run, "keep_best", keep_best)
    train(*flags, "--max-steps", 1)
    best, away = (out / "best.pt").read_bytes(), [Path(x["audio_filepath"]) for x in rows[:5]]
    for path in away:
        path.rename(f"{path}.away")
    after_step(monkeypatch, 2, lambda _: [Path(f"{path}.away").rename(path) for path in away])
    train(*flags, "--max-steps", 2)
    assert (out / "best.pt").read_bytes() == best
    assert "on the 6 of 11 that could be read" in capsys.readouterr().out


def test_utterances_with_words_are_held_out(speech, tmp_path):
    rows = rows_of(speech[0])[:10]
    train(
        *QUICK, "--train", write_lines(tmp_path / "m.jsonl", rows), "--out", tmp_path / "a",
        "--max-steps", 1,
    )  # fmt: skip
    [held] = read_lines(tmp_path / "a" / "valid.jsonl")
    rows = [x | {"text": ""} if x["text"] == held["text"] else x for x in rows]
    flags = [*QUICK, "--train", write_lines(tmp_path / "m.jsonl", rows), "--max-steps", 1]
    train(*flags, "--out", tmp_path / "b")
    assert read_lines(tmp_path / "b" / "valid.jsonl")[0]["text"]
    silence = write_lines(tmp_path / "v.jsonl", [x | {"text": ""} for x in rows_of(speech[1])])
    with pytest.raises(UserError, match="have no words"):
        train(*flags, "--valid", silence, "--out", tmp_path / "c")


def test_other_audio_of_the_same_lengths_is_another_corpus(speech, tmp_path, capsys):
    rows = copied(rows_of(speech[0])[:12], tmp_path / "audio")
    flags = [*QUICK, "--train", write_lines(tmp_path / "m.jsonl", rows), "--valid", speech[1]]
    train(*flags, "--max-steps", 1, "--out", tmp_path / "a")
    into_noise(rows)
    with pytest.raises(UserError, match="has changed: its recordings differ"):
        train(*flags, "--max-steps", 2, "--out", tmp_path / "a")
    train(*flags, "--max-steps", 1, "--seed", 1, "--out", tmp_path / "b")
    capsys.readouterr()
    compare.main([str(tmp_path / name) for name in "ab"])
    header, *groups = capsys.readouterr().out.splitlines()
    assert "--train" in header and len(groups) == 2


def test_compare_goes_by_the_settings_in_force(speech, tmp_path, capsys):
    for seed, lr in enumerate([0.01, 0.02]):
        flags = ["--train", speech[1], "--seed", seed, "--lr", lr, "--max-steps", 1]
        train(*QUICK, *flags, "--out", tmp_path / str(seed))
        train(
            "--resume-from", tmp_path / str(seed), "--max-steps", 2, "--out", tmp_path / f"{seed}+"
        )
    capsys.readouterr()
    compare.main([str(tmp_path / name) for name in ("0+", "1+")])
    header, *groups = capsys.readouterr().out.splitlines()
    assert "--lr" in header and len(groups) == 2


@pytest.fixture(scope="module")
def parent(speech, tmp_path_factory):
    """A run that has held out whole speakers, its corpus, and new utterances of all of them."""
    folder = tmp_path_factory.mktemp("parent")
    rows = [x | {"speaker": f"s{n % 10}"} for n, x in enumerate(rows_of(speech[0]))]
    first = write_lines(folder / "first.jsonl", rows[:30])
    train(*QUICK, "--train", first, "--max-steps", 2, "--out", folder / "run")
    [speaker] = {row["speaker"] for row in read_lines(folder / "run" / "valid.jsonl")}
    return folder / "run", rows[:30], rows[30:], speaker


def left_out(out):
    return [x["audio_filepath"] for x in read_lines(out / "skipped.jsonl") if "held" in x["reason"]]


def test_a_held_out_speaker_stays_out_where_their_utterances_validate(parent, tmp_path):
    run, _, new, speaker = parent
    flags = ["--train", write_lines(tmp_path / "m.jsonl", new), "--valid", run / "valid.jsonl"]
    train(*QUICK, *flags, "--init", run, "--max-steps", 1, "--out", tmp_path / "child")
    assert left_out(tmp_path / "child") == [
        x["audio_filepath"] for x in new if x["speaker"] == speaker
    ]


def test_an_export_holds_out_again_what_its_run_did(parent, tmp_path):
    run, old, new, speaker = parent
    card(run, tmp_path / "x")
    grown, out = write_lines(tmp_path / "m.jsonl", new + old), tmp_path / "child"
    train(*QUICK, "--train", grown, "--init", tmp_path / "x", "--max-steps", 1, "--out", out)
    assert read_lines(out / "valid.jsonl") == read_lines(run / "valid.jsonl")
    assert left_out(out) == [x["audio_filepath"] for x in new if x["speaker"] == speaker]


def test_the_summary_names_a_validation_set_from_elsewhere(parent, tmp_path, capsys):
    run, old, _, speaker = parent
    rest = write_lines(tmp_path / "m.jsonl", [row for row in old if row["speaker"] != speaker])
    train(*QUICK, "--train", rest, "--init", run, "--dry-run", "--out", tmp_path / "child")
    assert f"0.00 h, from {run / 'valid.jsonl'}" in capsys.readouterr().err


def test_tuned_weights_are_named_and_follow_the_audio(trained, speech, tmp_path, capsys):
    run = shutil.copytree(trained, tmp_path / "run")
    rows = copied(rows_of(run / "valid.jsonl")[:3], tmp_path / "valid")
    write_lines(run / "valid.jsonl", rows)
    lm.main(["train", str(speech[0]), str(tmp_path / "lm"), "--order", "6"])
    flags = [run, run / "valid.jsonl", "--lm", tmp_path / "lm", "--beam", 1]
    away = Path(rows[0]["audio_filepath"]).rename(tmp_path / "away")
    for is_first in True, False:
        _, out = decoded(capsys, *flags)
        assert "found without 1 of the 3" in out and ("finding the LM's" in out) == is_first
    away.rename(rows[0]["audio_filepath"])
    _, out = decoded(capsys, *flags)
    assert "finding the LM's" in out and "found without" not in out
    assert "weights were tuned on 3 of these 3" in out
    assert "were tuned on" not in decoded(capsys, *flags, "--lm-weight", 1)[1]


def test_align_leaves_out_a_sentence_that_was_not_said_and_names_a_lost_stretch(
    trained, speech, tmp_path, capsys
):
    rows = rows_of(speech[0])[:12]
    waves = [np.pad(soundfile.read(row["audio_filepath"])[0], 16000) for row in rows]
    soundfile.write(tmp_path / "a.wav", np.concatenate(waves), 16000)
    words = sorted({word for row in rows for word in row["text"].split()})

    def aligned(texts):
        (tmp_path / "a.txt").write_text(". ".join(texts))
        flags = [trained, tmp_path / "a.wav", "--align", tmp_path / "a.txt", "--format", "manifest"]
        transcribe.main(list(map(str, flags)))
        out, err = capsys.readouterr()
        return [json.loads(line)["text"].rstrip(".") for line in out.splitlines()], err

    texts = [row["text"] for row in rows]
    wrong = " ".join([word for word in words if word not in texts[5]][:3])
    kept, err = aligned([*texts[:5], wrong, *texts[6:]])
    assert len(kept) >= 4 and not any(wrong in text for text in kept) and "Left out 0" not in err
    assert "words in a row" in aligned([*texts[:10], " ".join(words * 70), *texts[10:]])[1]
