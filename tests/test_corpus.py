"""Bad rows, as a run meets them."""

import multiprocessing
import os
import shutil
import signal

import pytest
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

import decode
from console import UserError
from corpus.index import open_index
from runtime import ranks


def test_bad_rows_get_no_weight_are_listed_once_and_do_not_move_the_plan(speech, tmp_path, capsys):
    rows, flags = rows_of(speech[0]), [*SMALL, "--valid", speech[1], "--epochs", 2]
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
    assert sorted(entry["line"] for entry in listed) == [1, 2, 3, 4, 5, 6, 61]
    assert all(entry["file"] == str(path) and entry["reason"] for entry in listed)
    clean, broken = (metric(tmp_path / name, "rows_by_rank") for name in ("clean", "run"))
    assert metric(tmp_path / "run", "lr") == metric(tmp_path / "clean", "lr")
    assert all(a >= b for a, b in zip(clean, broken, strict=True))
    assert sum(map(sum, clean)) - sum(map(sum, broken)) == 2 * 6
    assert None not in metric(tmp_path / "run", "grad_norm")
    err = capsys.readouterr().err
    assert f"m.jsonl:4: {tmp_path / 'bad3.wav'} is missing" in err and "7 rows were left out" in err
    train(*flags, "--train", path, "--out", tmp_path / "run", "--epochs", 3)
    assert read_lines(tmp_path / "run" / "skipped.jsonl") == listed


def test_a_wrong_data_root_stops_the_run_before_it_starts(speech, tmp_path):
    path = write_lines(tmp_path / "m.jsonl", read_lines(speech[0]))
    with pytest.raises(UserError, match=r"60 of 60 .*m.jsonl:1: .* is missing.*--data-root"):
        train(*SMALL, "--train", path, "--out", tmp_path)
    train(
        *SMALL,
        "--train",
        path,
        "--out",
        tmp_path,
        "--data-root",
        speech[0].parent,
        "--max-steps",
        1,
    )
    with pytest.raises(UserError, match="is missing"):  # found while training, as a lost disk is
        train(*SMALL, "--train", path, "--out", tmp_path, "--max-steps", 500)
    assert max(metric(tmp_path, "step")) < 100


@pytest.mark.parametrize(
    ("factor", "cause"), [(1000, "milliseconds"), (2, "as long as its row says")]
)
def test_durations_that_are_all_wrong_are_reported_and_measured(
    speech, tmp_path, capsys, factor, cause
):
    rows = [row | {"duration": factor * row["duration"]} for row in rows_of(speech[0])]
    path = write_lines(tmp_path / "m.jsonl", rows)
    for _ in range(2):  # also from the cache
        index = open_index([path])
        assert index.digests == open_index([speech[0]]).digests and cause in capsys.readouterr().err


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
    assert "train    2 rows, 0.02 h" in err and "valid    5 rows" in err
    assert (
        "2 rows, 0.05 h: over --max-seconds 60" in err
        and "1 rows, 0.00 h: under --min-seconds" in err
    )
    assert "Cut it up" in err
    with pytest.raises(UserError, match="0 rows to train on.*Cut it up"):
        train(*flags, "--max-seconds", 0.5)


def test_transcripts_that_are_all_empty(speech, tmp_path):
    rows = [row | {"text": "..."} for row in rows_of(speech[0])]
    with pytest.raises(UserError, match="transcripts .* are empty"):
        train(*SMALL, "--train", write_lines(tmp_path / "m.jsonl", rows), "--out", tmp_path)


@pytest.fixture
def movable(speech, tmp_path):
    """A corpus of its own, and the flags of a run on it."""
    corpus = shutil.copytree(speech[0].parent, tmp_path / "corpus")
    flags = ["--train", corpus / "train.jsonl", "--valid", corpus / "valid.jsonl", *SMALL]
    return corpus, [*flags, "--out", tmp_path / "run", "--log-every", 10, "--workers", 0]


@pytest.mark.parametrize(("steps", "back_at"), [(100, 0), (14, 0), (100, 15)])
def test_updates_with_no_audio_are_never_saved(movable, tmp_path, monkeypatch, steps, back_at):
    (corpus, flags), out = movable, tmp_path / "run"
    flags += ["--max-steps", steps, "--save-every", 6]
    with monkeypatch.context() as patch, pytest.raises(UserError, match="missing.* are not saved"):
        after_step(patch, 13, lambda _: (corpus / "train").rename(corpus / "away"))
        after_step(patch, back_at, lambda _: (corpus / "away").rename(corpus / "train"))
        train(*flags)
    assert step_of(out / "last.pt") == 12 and not (out / "best.pt").exists()
    assert read_lines(out / "skipped.jsonl") == []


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
def test_a_dead_search_process_is_an_error(trained, speech, monkeypatch):
    def killing(heard, batch, real=decode._losses):
        for child in multiprocessing.active_children()[:1]:
            os.kill(child.pid, signal.SIGKILL)
            child.join()
        return real(heard, batch)

    monkeypatch.setattr(ranks, "cores", lambda: 2)
    monkeypatch.setattr(decode, "_losses", killing)
    with pytest.raises(UserError, match="searching has died.*memory"):
        decode.main([str(trained), str(speech[0]), "--beam", "4"])
