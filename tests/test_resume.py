import json
import os
import re
import shlex
import shutil
import signal
import subprocess
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from helpers import (
    SEED,
    SMALL,
    SOURCES,
    after_step,
    copy_source,
    metric,
    read_lines,
    rows_of,
    run,
    step_of,
    train,
    write_lines,
)

import console
import data
from console import UserError
from extras import synth
from harness import checkpoint, decode_command
from harness import code as harness_code
from harness.code import this_code
from harness.loading import load
from harness.migrations import FORMAT


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return synth.make_corpus(tmp_path_factory.mktemp("corpus"), train_rows=17, valid_rows=3)


@pytest.fixture(scope="module")
def flags(corpus):
    size = ["--layers", 1, "--batch-seconds", 4, "--epochs", 2, "--valid-every", 8]
    entries = ["speed", "specaugment", "add[stddev=0:1]"]
    return ["--train", corpus[0], "--valid", corpus[1], *SMALL, *size, "--augment", *entries]


@pytest.fixture(scope="module")
def alone(flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    train(*flags, "--out", out)
    return out


def figures(out):
    untimed = {"audio_per_second": 0, "seconds": 0}
    return [line | untimed for line in read_lines(out / "metrics.jsonl")]


def stopped_at(number, *flags):
    with pytest.MonkeyPatch.context() as patch:
        after_step(patch, number, lambda _: signal.raise_signal(signal.SIGINT))
        train(*flags)


@pytest.mark.parametrize("number", [7, 8])  # at 8, the signal also cuts a validation short
def test_a_stopped_run_goes_on_with_the_same_losses(flags, alone, tmp_path, number):
    stopped_at(number, *flags, "--out", tmp_path, "--workers", 2)
    assert step_of(tmp_path / "last.pt") == number and metric(tmp_path, "wer") == []
    train(*flags, "--out", tmp_path, "--workers", 1)
    assert figures(tmp_path) == figures(alone)


def test_it_goes_on_exactly_in_bfloat16_too(small, tmp_path):
    flags = [*small, "--precision", "bf16", "--max-steps", 5, "--dropout", 0.1]
    train(*flags, "--out", tmp_path / "alone")
    stopped_at(2, *flags, "--out", tmp_path / "stopped")
    train(*flags, "--out", tmp_path / "stopped")
    assert figures(tmp_path / "stopped") == figures(tmp_path / "alone")


def test_it_goes_on_with_the_same_partners(flags, tmp_path):
    flags = [*flags, "--augment", "join[p=0.3:1]", "--augment-ramp", 1]
    train(*flags, "--out", tmp_path / "whole")
    stopped_at(20, *flags, "--out", tmp_path / "resumed")
    train(*flags, "--out", tmp_path / "resumed")
    assert figures(tmp_path / "resumed") == figures(tmp_path / "whole")


def test_skipped_audio_is_not_read(flags, alone, tmp_path, monkeypatch):
    stopped_at(20, *flags, "--out", tmp_path)
    opened, real = [], data.load_utterance
    monkeypatch.setattr(
        data, "load_utterance", lambda row, x: opened.append(row.path) or real(row, x)
    )
    train(*flags, "--out", tmp_path)
    from_training = [path for path in opened if os.path.basename(os.path.dirname(path)) == "train"]
    assert len(from_training) == sum(map(sum, metric(alone, "rows_by_rank")[20:]))


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_run_killed_twice_ends_exactly_as_one_left_alone(flags, alone, tmp_path):
    more = ["--out", tmp_path, "--save-every", 5, "--workers", 1]
    for step in 9, 23:
        run("tests/faulty.py", *flags, *more, status=-signal.SIGKILL, FAULT=f"SIGKILL {step} 0")
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2')
    run("train.py", *flags, *more)  # the dead have left no lock in the way
    assert figures(tmp_path) == figures(alone)
    ours, theirs = (checkpoint.load(out).weights for out in (tmp_path, alone))
    assert all(ours[name].equal(theirs[name]) for name in theirs)


def test_a_damaged_checkpoint_falls_back_to_the_one_before(flags, alone, tmp_path, capsys):
    stopped_at(12, *flags, "--out", tmp_path, "--save-every", 5)
    whole = (tmp_path / "last.pt").read_bytes()
    for damaged in whole[: len(whole) // 2], b"", whole[:60_000] + bytes(300) + whole[60_300:]:
        (tmp_path / "last.pt").write_bytes(damaged)
        assert checkpoint.load_if_whole(tmp_path / "last.pt") is None
    train(*flags, "--out", tmp_path)
    assert "last.pt is damaged" in capsys.readouterr().err
    assert figures(tmp_path) == figures(alone) and step_of(tmp_path / "previous.pt") == 10


def test_a_full_disk_leaves_the_last_good_checkpoint_whole(flags, tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    after_step(
        monkeypatch, 4, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    )
    try:
        with pytest.raises(UserError, match="last.pt could not be written"):
            train(*flags, "--out", tmp_path, "--save-every", 3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert step_of(tmp_path / "last.pt") == 3 and not list(tmp_path.glob("*.partial"))


def test_too_little_disk_is_refused_and_the_estimate_is_enough(flags, alone, tmp_path, monkeypatch):
    sizes = [(alone / name).stat().st_size for name in ("last.pt", "best.pt")]
    taken = 3 * sizes[0] + sizes[1]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=taken))
    with pytest.raises(UserError, match="checkpoints need"):
        train(*flags, "--out", tmp_path)


def test_by_default_it_saves_by_the_clock(flags, tmp_path, monkeypatch):
    now = [0]
    monkeypatch.setattr("harness.run.time", SimpleNamespace(monotonic=lambda: now[0]))
    after_step(monkeypatch, 3, lambda _: now.insert(0, 301))
    stopped_at(6, *flags, "--out", tmp_path)
    assert step_of(tmp_path / "previous.pt") == 3


@pytest.fixture
def finished(alone, tmp_path):
    return shutil.copytree(alone, tmp_path / "run")


def test_a_finished_run_trains_nothing_until_it_is_extended(flags, alone, finished, capsys):
    train(*flags, "--out", finished)
    assert "trained nothing" in capsys.readouterr().err and figures(finished) == figures(alone)
    train(*flags, "--out", finished, "--epochs", 3)
    assert figures(finished)[: len(figures(alone))] == figures(alone)
    assert metric(finished, "epoch")[-1] == 3
    assert len({checkpoint.load(x / "last.pt").config.augment_ramp for x in (alone, finished)}) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--lr", 0.5], "--lr was 0.007 and is now 0.5"),
        (["--seed", 1], "--seed was 0"),
        (["--epochs", 1], "--epochs was 2"),
        (["--augment", "warp"], "--augment was"),
        (["--batch-seconds", 9], "--batch-seconds was 4.0"),
    ],
)
def test_a_changed_setting_is_refused_and_named(flags, finished, change, message):
    with pytest.raises(UserError, match=f"{message}.*--resume-from"):
        train(*flags, "--out", finished, *change)


@pytest.mark.parametrize(
    "change, ending", [(["--streaming"], "another --out.$"), (["--head", "attention"], "--init")]
)
def test_a_refusal_names_only_a_way_that_works(flags, finished, change, ending):
    with pytest.raises(UserError, match=ending):
        train(*flags, "--out", finished, *change)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda rows: rows[1:], "it was 17 utterances.* is now 16 utterances"),
        (lambda rows: [rows[0] | {"text": "no"}, *rows[1:]], "its transcripts differ"),
        (lambda rows: rows[::-1], "its durations differ"),
    ],
)
def test_a_changed_corpus_is_refused_and_named(flags, corpus, finished, tmp_path, edit, message):
    path = write_lines(tmp_path / "m.jsonl", edit(rows_of(corpus[0])))
    with pytest.raises(UserError, match=message):
        train("--train", path, *flags[2:], "--out", finished)


def test_a_fresh_copy_of_the_corpus_resumes(flags, corpus, alone, tmp_path):
    stopped_at(5, *flags, "--out", tmp_path / "run")
    moved = shutil.copytree(corpus[0].parent, tmp_path / "moved", copy_function=shutil.copyfile)
    train("--train", moved / "train.jsonl", *flags[2:], "--out", tmp_path / "run")
    assert figures(tmp_path / "run") == figures(alone)


def test_two_live_runs_cannot_share_a_folder(flags, tmp_path):
    with console.locked(tmp_path / ".lock"):
        assert "another live run" in run("train.py", *flags, "--out", tmp_path, status=2)[1]


@pytest.mark.parametrize("poison", [float("nan"), 1e30])
def test_a_run_that_diverges_prints_a_command_that_works(flags, alone, tmp_path, poison):
    out, more = tmp_path / "run", ["--save-every", 4, "--epochs", 3]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match="diverged") as error:
        after_step(patch, 5, lambda model: model.encoder.stem.project.weight.data.mul_(poison))
        train(*flags, "--out", out, *more)
    assert step_of(out / "last.pt") == 4
    command = shlex.split(str(error.value).rpartition(": ")[2])
    assert command[0] == "python"
    train(*command[2:])
    retry = tmp_path / "run-retry"
    assert metric(retry, "step")[0] > 4 and metric(retry, "epoch")[-1] == 3
    assert None not in metric(retry, "loss") and max(metric(retry, "lr")) == 0.0018


def test_non_finite_weights_never_replace_a_checkpoint(finished):
    saved, before = checkpoint.load(finished / "last.pt"), (finished / "last.pt").read_bytes()
    saved.training["weights"]["head.bias"][0] = torch.inf
    checkpoint.save(saved, finished / "last.pt")
    assert (finished / "last.pt").read_bytes() == before


def test_resume_from_keeps_the_optimizer_and_the_place(flags, corpus, alone, tmp_path, capsys):
    first, place = (
        tmp_path / "first",
        ["--log-every", 1, "--resume-from", tmp_path / "first" / "last.pt"],
    )
    stopped_at(22, *flags, "--out", first)
    train(*place, "--out", tmp_path / "same")
    assert metric(tmp_path / "same", "loss") == metric(alone, "loss")[22:]
    half = write_lines(tmp_path / "half.jsonl", rows_of(corpus[0])[:9])
    train(
        *place, "--out", tmp_path / "half", "--train", half, "--valid", corpus[1],
        "--precision", "bf16",
    )  # fmt: skip
    assert metric(tmp_path / "half", "step")[0] == 23 and set(
        metric(tmp_path / "half", "epoch")
    ) == {2}
    with pytest.raises(UserError, match="would be lost"):
        train(*place, "--out", alone)
    with pytest.raises(UserError, match="has --width 16"):
        train(*place, "--out", tmp_path / "wide", "--width", 32)
    for _ in range(2):  # in its own folder; the second time it is the same command again
        train(*place, "--out", first, "--lr", 0.0007)
    assert metric(first, "lr")[22:] == pytest.approx([lr / 10 for lr in metric(alone, "lr")[22:]])
    assert "trained nothing" in capsys.readouterr().err


def test_patience_stops_early_and_more_of_it_goes_on(small, tmp_path, capsys):
    flags = [*small, "--out", tmp_path, "--epochs", 100_000, "--lr", 1e-9, "--valid-every", 2]
    for patience, last in (2, 6), (2, 6), (3, 8):
        train(*flags, "--patience", patience)
        assert metric(tmp_path, "step")[-1] == last
    assert "A larger --patience" in capsys.readouterr().err
    train(
        "--resume-from", tmp_path, "--out", tmp_path / "retry", "--lr", 1e-10
    )  # it keeps patience
    assert metric(tmp_path / "retry", "step")[-1] < 20


def test_init_fine_tunes_also_with_a_new_alphabet(trained, speech, tmp_path):
    greek = [row | {"text": row["text"].replace("o", "ω")} for row in rows_of(speech[0])]
    new = write_lines(tmp_path / "greek.jsonl", greek)
    for name, path in ("same", speech[0]), ("new", new):
        train(
            *SMALL[4:], *SEED, "--init", trained, "--train", path, "--valid", path,
            "--out", tmp_path / name, "--max-steps", 40, "--augment", "none",
        )  # fmt: skip
        assert metric(tmp_path / name, "loss")[0] < metric(trained, "loss")[0] / 2
    decode_command.main([str(tmp_path / "new"), str(new), "--output", str(tmp_path / "said")])
    assert any("ω" in row["pred_text"] for row in read_lines(tmp_path / "said"))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_a_strangers_pickle_is_never_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"format": 1, "tokenizer": Trap()}, "theirs.pt")
    with pytest.raises(UserError, match="not a plainasr checkpoint"):
        checkpoint.load("theirs.pt")
    assert not os.path.exists("sprung")


def test_a_later_format_is_refused(alone, tmp_path):
    torch.save(torch.load(alone / "best.pt") | {"format": FORMAT + 1}, tmp_path / "later.pt")
    with pytest.raises(UserError, match="later plainasr"):
        checkpoint.load(tmp_path / "later.pt")


def test_a_run_records_its_code_and_says_when_other_code_resumes_it(
    flags, finished, capsys, monkeypatch
):
    code = json.loads((finished / "config.json").read_text())["code"]
    assert (
        code
        == checkpoint.load(finished / "best.pt").code
        == checkpoint.load(finished / "last.pt").code
    )
    assert code["torch"] == torch.__version__ and re.fullmatch("[0-9a-f]{12}", code["source"])
    train(*flags, "--out", finished)
    assert "was saved by" not in capsys.readouterr().err
    monkeypatch.setattr("harness.start.this_code", lambda: code | {"source": "other"})
    train(*flags, "--out", finished)
    assert re.search(
        f"saved by source {code['source']}.*This is source other", capsys.readouterr().err
    )


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_code_is_known_by_its_commit_and_its_source(tmp_path, monkeypatch):
    def git(*words):
        words = ["git", "-c", "user.name=a", "-c", "user.email=a@b", "-C", tmp_path, *words]
        return subprocess.run(words, check=True, capture_output=True, text=True).stdout

    (tmp_path / "train.py").write_text("one")
    this_code = partial(harness_code.this_code.__wrapped__, tmp_path)
    unpacked = this_code()
    for words in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "one"]:
        git(*words)
    clean = this_code()
    (tmp_path / "train.py").write_text("two")
    edited = this_code()
    assert [each["changed"] for each in (unpacked, clean, edited)] == [None, False, True]
    assert unpacked["commit"] is None and clean["commit"] == edited["commit"]
    assert git("rev-parse", "HEAD").startswith(clean["commit"])
    assert unpacked["source"] == clean["source"] != edited["source"]


def test_a_change_to_any_file_of_the_code_is_noticed(tmp_path):
    fork, digests = copy_source(tmp_path / "fork"), set()
    for name in SOURCES:
        with (fork / name).open("a") as file:
            file.write("#")
        digests.add(this_code.__wrapped__(fork)["source"])
    assert len(digests) == len(SOURCES)


def test_a_forks_checkpoint_loads_if_its_weights_fit_and_its_flag_is_named(flags, finished, capsys):
    contents = torch.load(finished / "last.pt")
    contents["config"]["view_weight"] = contents["training"]["given"]["view_weight"] = 0.2
    torch.save(contents, finished / "last.pt")
    assert load(finished / "last.pt").model.head.weight.equal(contents["weights"]["head.weight"])
    assert "fork with the flag --view-weight" in capsys.readouterr().err
    train(*flags, "--out", finished)
    assert "trained nothing" in capsys.readouterr().err
    contents["weights"]["projection.weight"] = torch.ones(2)
    torch.save(contents, finished / "last.pt")
    with pytest.raises(UserError, match="(?s)do not fit.*Use the code that trained.*projection"):
        load(finished / "last.pt")
