"""Bad utterances, as a run meets them."""

import multiprocessing
import os
import shutil
import signal

import pytest
import shortcuts
from helpers import (
    SMALL,
    after_step,
    metric,
    read_lines,
    rows_of,
    run,
    step_of,
    train,
    write_lines,
    write_tone,
)

import audio
from console import UserError
from harness import decode_command
from harness.corpus import open_corpus
from model import Model


def test_bad_rows_get_no_weight_are_listed_once_and_do_not_move_the_batches(
    speech, tmp_path, capsys
):
    rows, flags = rows_of(speech[0])[:24], [*SMALL, "--valid", speech[1], "--epochs", 2]
    train(
        *flags, "--train", write_lines(tmp_path / "clean.jsonl", rows), "--out", tmp_path / "clean"
    )
    with open(rows[3]["audio_filepath"], "rb") as file:
        whole = file.read()
    for number, content in enumerate(
        [whole[:44], b"", whole[: len(whole) // 2], None, b"not audio"]
    ):
        rows[number]["audio_filepath"] = f"bad{number}.wav"
        if content is not None:
            (tmp_path / f"bad{number}.wav").write_bytes(content)
    rows[5]["audio_filepath"] = str(write_tone(tmp_path / "long.wav", 9))
    path = write_lines(tmp_path / "m.jsonl", rows)
    path.write_text(path.read_text() + '{"audio_filepath": "cut off\n')
    train(*flags, "--train", path, "--out", tmp_path / "run")
    listed = read_lines(tmp_path / "run" / "skipped.jsonl")
    assert sorted(entry["line"] for entry in listed) == [1, 2, 3, 4, 5, 6, 25]
    assert all(entry["file"] == str(path) and entry["reason"] for entry in listed)
    clean, broken = (metric(tmp_path / name, "rows_by_rank") for name in ("clean", "run"))
    assert metric(tmp_path / "run", "lr") == metric(tmp_path / "clean", "lr")
    assert all(a >= b for a, b in zip(clean, broken, strict=True))
    assert sum(map(sum, clean)) - sum(map(sum, broken)) == 2 * 6
    assert None not in metric(tmp_path / "run", "grad_norm")
    err = capsys.readouterr().err
    assert (
        f"m.jsonl:4: {tmp_path / 'bad3.wav'} is missing" in err
        and "7 utterances were left out" in err
    )
    train(*flags, "--train", path, "--out", tmp_path / "run", "--epochs", 3)
    assert read_lines(tmp_path / "run" / "skipped.jsonl") == listed


def test_a_wrong_data_root_stops_the_run_before_it_starts(speech, tmp_path):
    path = write_lines(tmp_path / "m.jsonl", read_lines(speech[0]))
    with pytest.raises(UserError, match=r"(?s)60 of 60 .*m.jsonl:1: .* is missing.*--data-root"):
        train(*SMALL, "--train", path, "--out", tmp_path)
    train(
        *SMALL, "--train", path, "--out", tmp_path, "--data-root", speech[0].parent,
        "--max-steps", 1,
    )  # fmt: skip
    with pytest.raises(UserError, match="is missing"):  # on resuming too
        train(*SMALL, "--train", path, "--out", tmp_path, "--max-steps", 500)
    assert max(metric(tmp_path, "step")) == 1


@pytest.mark.parametrize(
    ("factor", "cause"), [(1000, "milliseconds"), (2, "as long as its row says")]
)
def test_durations_that_are_all_wrong_are_reported_and_measured(
    speech, tmp_path, capsys, factor, cause
):
    rows = [row | {"duration": factor * row["duration"]} for row in rows_of(speech[0])]
    path = write_lines(tmp_path / "m.jsonl", rows)
    for _ in range(2):  # also from the cache
        index = open_corpus([path])
        assert (
            index.digests == open_corpus([speech[0]]).digests and cause in capsys.readouterr().err
        )


def test_length_limits_filter_training_only_and_say_what_went(tmp_path, capsys):
    lengths = [0.05, 1, 60, 72, 108]
    rows = [
        {"audio_filepath": str(write_tone(tmp_path / f"{s}.wav", s)), "text": "a"} for s in lengths
    ]
    flags = [
        *SMALL,
        "--train",
        write_lines(tmp_path / "m.jsonl", rows),
        "--out",
        tmp_path,
        "--dry-run",
    ]
    train(*flags, "--valid", tmp_path / "m.jsonl")
    err = capsys.readouterr().err
    assert "train    2 utterances, 0.02 h" in err and "valid    5 utterances" in err
    assert (
        "2 utterances, 0.05 h: over --max-seconds 60" in err
        and "1 utterances, 0.00 h: under --min-seconds" in err
    )
    assert "Give each sentence a row" in err
    with pytest.raises(UserError, match="0 utterances to train on.*Give each sentence a row"):
        train(*flags, "--max-seconds", 0.5)


def test_transcripts_that_are_all_empty(speech, tmp_path):
    rows = [row | {"text": " "} for row in rows_of(speech[0])]
    flags = ["--train", write_lines(tmp_path / "m.jsonl", rows), "--valid", speech[1]]
    with pytest.raises(UserError, match="transcripts .* are empty"):
        train(*SMALL, *flags, "--out", tmp_path)


@pytest.fixture
def movable(speech, tmp_path):
    """A corpus of its own, and the flags of a run on it."""
    corpus = shutil.copytree(speech[0].parent, tmp_path / "corpus")
    flags = ["--train", corpus / "train.jsonl", "--valid", corpus / "valid.jsonl", *SMALL]
    return corpus, [*flags, "--out", tmp_path / "run", "--log-every", 10, "--workers", 0]


@pytest.mark.parametrize(("steps", "lost_at", "saved_at"), [(100, 11, 18), (14, 3, 12)])
def test_a_run_stops_unsaved_when_most_rows_of_its_last_steps_are_bad(
    movable, tmp_path, monkeypatch, steps, lost_at, saved_at
):
    (corpus, flags), out = movable, tmp_path / "run"
    flags += ["--max-steps", steps, "--save-every", 6]
    with monkeypatch.context() as patch, pytest.raises(UserError, match="(?s)missing.* not saved"):
        after_step(patch, lost_at, lambda _: (corpus / "train").rename(corpus / "away"))
        train(*flags)
    assert step_of(out / "last.pt") == saved_at and not (out / "best.pt").exists()


def test_a_validation_of_nothing_is_no_result(movable, tmp_path, monkeypatch):
    (corpus, flags), out = movable, tmp_path / "run"
    with monkeypatch.context() as patch, pytest.raises(UserError, match="validation has failed"):
        after_step(patch, 1, lambda _: (corpus / "valid").rename(corpus / "away"))
        train(*flags, "--max-steps", 3)
    assert step_of(out / "last.pt") == 3 and not (out / "best.pt").exists()
    (corpus / "away").rename(corpus / "valid")
    train(*flags, "--max-steps", 3)
    assert metric(out, "valid_loss")[0] > 0


def test_a_short_run_that_learns_from_no_row_does_not_finish(speech, tmp_path):
    rows = [row | {"text": "far too long " * 30} for row in rows_of(speech[0])]
    flags = [*SMALL, "--train", write_lines(tmp_path / "m.jsonl", rows), "--out", tmp_path / "run"]
    with pytest.raises(UserError, match="too short for its transcript"):
        train(*flags, "--max-steps", 15)
    assert step_of(tmp_path / "run" / "last.pt") == 0


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_dead_worker_on_one_rank_ends_all_after_a_save(small, tmp_path):
    flags = [*small, "--out", tmp_path, "--max-steps", 50, "--workers", 1]
    _, err = run("tests/faulty.py", *flags, ranks=2, status=2, FAULT="worker 3 1")
    assert "has died" in err and "The run is saved" in err and "Traceback" not in err
    assert 3 <= step_of(tmp_path / "last.pt") < 10


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_dead_search_process_is_an_error(trained, speech, monkeypatch, readers):
    def killing(*args, real=Model.infer):
        children = multiprocessing.active_children()
        for child in [each for each in children if not each.daemon][:1]:  # readers are daemons
            os.kill(child.pid, signal.SIGKILL)
            child.join()
        return real(*args)

    monkeypatch.setattr(decode_command, "cores", lambda: 2)
    monkeypatch.setattr(Model, "infer", killing)
    with pytest.raises(UserError, match="searching has died.*memory"):
        decode_command.main([str(trained), str(speech[0]), "--beam", "4"])


@pytest.mark.parametrize("text", ["...", "[inaudible]", "<unk> ?"])
def test_a_corpus_whose_texts_mostly_have_no_words_is_refused(speech, tmp_path, text):
    rows = rows_of(speech[0])
    rows[20:] = [row | {"text": text} for row in rows[20:]]
    with pytest.raises(UserError, match="40 of 60 utterances.*\n.*m.jsonl:21: .* has no words"):
        train(*SMALL, "--train", write_lines(tmp_path / "m.jsonl", rows), "--out", tmp_path)


def test_a_text_with_no_words_is_set_aside_and_an_empty_one_is_silence(speech, tmp_path, capsys):
    rows = rows_of(speech[0])[:10]
    rows[2]["text"], rows[5]["text"] = "[inaudible]", ""
    path = write_lines(tmp_path / "m.jsonl", rows)
    train(*SMALL, "--train", path, "--valid", speech[1], "--out", tmp_path, "--epochs", 1)
    [listed] = read_lines(tmp_path / "skipped.jsonl")
    assert listed["line"] == 3 and "has no words in '[inaudible]'" in listed["reason"]
    assert sum(map(sum, metric(tmp_path, "rows_by_rank"))) == 9
    assert "m.jsonl:3: " in capsys.readouterr().err


def test_a_copy_of_the_training_rows_cannot_validate(speech, tmp_path):
    copy = write_lines(tmp_path / "copy.jsonl", rows_of(speech[1]))
    with pytest.raises(
        UserError, match="every utterance .* is a validation utterance.*very same path"
    ):
        train(*SMALL, "--train", speech[1], "--valid", copy, "--out", tmp_path)


def crashing_on(patch, name, crash):
    """The decoder ends its process on the file of this name. Workers inherit that."""
    if multiprocessing.get_start_method() != "fork":
        pytest.skip("the worker must inherit the fault")
    trainer, real = os.getpid(), audio.decode

    def decoding(clip, *rest, **named):
        if clip.path.endswith(name):
            assert os.getpid() != trainer
            crash()
        return real(clip, *rest, **named)

    patch.setattr(audio, "decode", decoding)
    shortcuts.notice_deaths_soon(patch.setattr)


CRASHES = [lambda: os._exit(1), lambda: os.kill(os.getpid(), signal.SIGKILL)]


@pytest.mark.usefixtures("readers")
@pytest.mark.parametrize("crash", CRASHES)
def test_a_decoder_that_crashes_in_validation_is_an_error_after_a_save(small, tmp_path, crash):
    flags = [*small, "--out", tmp_path, "--max-steps", 3]
    with pytest.MonkeyPatch.context() as patch:
        after_step(patch, 1, lambda _: crashing_on(patch, "valid/0004.wav", crash))
        with pytest.raises(UserError, match="has died.*crashes its decoder.*The run is saved"):
            train(*flags)
    assert step_of(tmp_path / "last.pt") == 3 and not (tmp_path / "best.pt").exists()
    train(*flags)
    assert metric(tmp_path, "step") == [1, 2, 3, 3]


def test_a_decoder_that_crashes_at_the_start_is_an_error(small, tmp_path, monkeypatch, readers):
    crashing_on(monkeypatch, "valid/0004.wav", CRASHES[0])
    with pytest.raises(UserError, match="has died.*crashes its decoder: prepare.py check.$"):
        train(*small, "--out", tmp_path)
    assert not list(tmp_path.glob("*.pt"))
