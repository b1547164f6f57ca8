"""Every flag that writes, against the one rule: an output replaces only what we wrote there."""

import errno
import os
import shutil
import subprocess
import sys
import threading

import pytest
import torch
from helpers import ROOT, SMALL, after_step, read_lines, rows_of, run, train, write_lines

import compare
import console
import export
import lm
import prepare
import transcribe
from commands import preview
from console import UserError
from extras import synth
from extras.ngrams import fusion
from harness import decode_command
from harness.corpus import open_corpus

WRITERS = {
    "decode --output": (decode_command, "{run} {valid} --row 1 --output {out}"),
    "decode --plot": (decode_command, "{run} {valid} --row 1 --plot {out}"),
    "check --output": (prepare, "check {valid} --output {out}"),
    "lm train": (lm, "train {valid} {out}"),
    "augment": (preview, "{sound} {out}"),
    "augment --plot": (preview, "{sound} {out}.wav --plot {out}"),
}


# These have their own ways with a file that is there. The last is the file to change.
OTHER_WRITERS = {
    "transcribe": (transcribe, "{run} {sound} --format srt --output {out}", "0000.srt"),
    "export": (export, "{run} {out} --format safetensors", "README.md"),
    "export onnx": (export, "{run} {out}", "tokens.txt"),
    "compare": (compare, "{run} --plot {out}", ""),
    "shard": (prepare, "shard {valid} {out}", "manifest.jsonl"),
}


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    """It is slow, and test_export.py has it. In its place, an export is PyTorch's own output."""
    from commands import export_onnx
    from extras import onnx_forms, onnx_writing

    def run_form(form, session, wave, *_):
        output = form.model.infer(wave[None], torch.tensor([len(wave)]))
        repeats = max(form.model.encoder.framing.hop_samples // form.frame_samples, 1)
        return output.log_probs[0, : output.lengths[0]].repeat_interleave(repeats, 0).numpy()

    monkeypatch.setattr(onnx_writing, "write", lambda _, *paths: [x.write_text("x") for x in paths])
    monkeypatch.setattr(export_onnx, "InferenceSession", lambda *_: None)
    monkeypatch.setattr(onnx_forms.Whole, "run", run_form)


@pytest.fixture(scope="module")
def write(trained, speech):
    def written(writer, out, *more):
        module, words, *_ = (WRITERS | OTHER_WRITERS)[writer]
        known = {
            "run": trained,
            "valid": speech[1],
            "sound": rows_of(speech[1])[0]["audio_filepath"],
        }
        module.main([word.format(out=out, **known) for word in [*words.split(), *more]])
        return out

    return written


@pytest.mark.parametrize("writer", WRITERS)
def test_an_output_replaces_only_what_was_written_there(writer, write, tmp_path):
    out = write(writer, write(writer, tmp_path / "out"))
    copy = shutil.copy(out, tmp_path / "copy")
    out.write_bytes(out.read_bytes() + b"\ncorrected\n")
    for path in out, copy:
        before = path.read_bytes()
        with pytest.raises(UserError, match="would overwrite .*--overwrite"):
            write(writer, path)
        assert path.read_bytes() == before
    assert b"corrected" not in write(writer, out, "--overwrite").read_bytes()


@pytest.fixture
def half_way(monkeypatch):
    """`half_way(action)` acts once a command has checked its outputs, and begins to write one."""

    def arrange(action):
        def durable(draft, path, real=console.durable):
            action(path)
            return real(draft, path)

        monkeypatch.setattr(console, "durable", durable)

    return arrange


@pytest.mark.parametrize("writer", [*WRITERS, *OTHER_WRITERS])
def test_a_file_that_is_saved_while_a_command_runs_stays(writer, write, half_way, tmp_path):
    overwrite = [] if writer == "shard" else ["--overwrite"]  # which is for what was there before
    out, name = tmp_path / "out", OTHER_WRITERS[writer][2] if writer in OTHER_WRITERS else ""
    half_way(lambda path: path == out / name and path.write_text("typed meanwhile"))
    with pytest.raises(UserError, match="saved by someone else .* The result is in .*-2"):
        write(writer, out, *overwrite)
    assert (out / name).read_text() == "typed meanwhile" and not list(tmp_path.rglob("*.partial"))


def test_of_two_commands_with_one_output_the_later_to_end_goes_beside(write, half_way, tmp_path):
    out, text = tmp_path / "out", tmp_path / "text"
    text.write_text("go left")
    half_way(lambda path: path == out and run("lm.py", "train", text, out))
    with pytest.raises(UserError, match="saved by someone else"):
        write("check --output", out)
    assert out.read_text().startswith("\\data") and len(read_lines(tmp_path / "out-2")) == 11


def test_a_run_leaves_what_is_changed_in_its_folder_as_it_trains(small, tmp_path, monkeypatch):
    def edit(_):
        for name in names:
            with (tmp_path / name).open("a") as file:
                file.write('{"note": "mine"}\n')

    names = "valid.jsonl", "config.json", "metrics.jsonl", "skipped.jsonl", "last.pt.partial"
    after_step(monkeypatch, 1, edit)
    train(*small, "--out", tmp_path, "--max-steps", 2)
    assert all("mine" in (tmp_path / name).read_text() for name in names)


@pytest.mark.parametrize("writer", ["export", "export onnx"])
def test_a_full_disk_leaves_all_of_the_earlier_export(writer, write, tmp_path, monkeypatch):
    def fsync(_, calls=iter([0, 0, errno.ENOSPC])):  # noqa: B008
        if error := next(calls, 0):
            raise OSError(error, "No space left on device")

    write(writer, tmp_path)
    for path in tmp_path.iterdir():
        path.write_text("earlier")
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(UserError, match="its disk is full"):
        write(writer, tmp_path, "--overwrite")
    assert {path.read_bytes() for path in tmp_path.iterdir()} == {b"earlier"}


def test_an_output_is_what_its_name_says_or_is_refused(write, tmp_path):
    (tmp_path / "lm.gz").touch()
    (tmp_path / "lm.gz.partial").write_text("mine")
    for name, start in [("lm.gz", b"\x1f\x8b"), ("lm.arpa.xz", b"\xfd7zXZ")] * 2:
        assert write("lm train", tmp_path / name).read_bytes().startswith(start)
        assert fusion.load(tmp_path / name).order == 3
    assert (tmp_path / "lm.gz.partial").read_text() == "mine"
    assert len(open_corpus([write("check --output", tmp_path / "m.jsonl.gz")])) == 11
    for writer, name in zip(
        WRITERS, "o.csv o.pdf o.parquet o.bz2 o.flac o.jpg".split(), strict=True
    ):
        with pytest.raises(UserError, match="cannot write"):
            write(writer, tmp_path / name)


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="needs a folder that nobody can write")
def test_an_output_that_cannot_be_written_is_refused_before_the_work(write, monkeypatch):
    monkeypatch.setattr(decode_command, "score", None)
    with pytest.raises(UserError, match="cannot be written"):
        write("decode --output", "/proc/out.jsonl")


@pytest.mark.skipif(os.name != "posix", reason="needs modes")
def test_a_private_output_stays_private(write, tmp_path):
    write("lm train", tmp_path / "out").chmod(0o600)
    assert write("lm train", tmp_path / "out").stat().st_mode & 0o777 == 0o600


def test_names_and_words_stay_text_in_a_spreadsheet(trained, speech, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = ["=1+1.wav", "@b.wav", "c.wav", *(['"d.wav'] if os.name == "posix" else [])]
    for name in names:
        shutil.copy(rows_of(speech[1])[0]["audio_filepath"], name)
    transcribe.main([str(trained), *names])
    listed = [line.split("\t")[0] for line in capsys.readouterr().out.splitlines()]
    assert listed == [name if name == "c.wav" else f"./{name}" for name in names]


def test_two_outputs_cannot_be_one_file(trained, speech, tmp_path):
    with pytest.raises(UserError, match="another output"):
        decode_command.main(
            [str(trained), str(speech[1]), *f"--output {tmp_path}/o --plot {tmp_path}/o".split()]
        )


@pytest.mark.skipif(os.name != "posix", reason="needs links and pipes")
def test_links_pipes_and_devices_are_written_through(write, trained, speech, tmp_path):
    (tmp_path / "link").symlink_to("real")
    assert write("check --output", tmp_path / "link").is_symlink()
    assert len(read_lines(tmp_path / "real")) == 11
    os.mkfifo(pipe := tmp_path / "pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()), daemon=True)
    reader.start()
    write("check --output", pipe)
    reader.join(30)
    assert pipe.is_fifo() and received == [(tmp_path / "real").read_bytes()]
    out, _ = run("decode.py", trained, speech[1], "--output", "/dev/stdout")
    assert out.count('"pred_text"') == 11 and '{"wer"' in out.splitlines()[-1]


@pytest.mark.parametrize(
    "name", ["valid.jsonl", "skipped.jsonl", "config.json", "metrics.jsonl", "curves.png"]
)
def test_a_run_leaves_the_users_files_alone(small, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=f"would overwrite .*{name}"):
        train(*small[:2], *SMALL, "--out", tmp_path)


def test_a_valid_flag_may_name_the_folders_own_valid_jsonl(small, speech, tmp_path):
    mine = write_lines(tmp_path / "valid.jsonl", rows_of(speech[1]))
    for steps in 1, 2:
        train(*small[:2], *SMALL, "--valid", mine, "--out", tmp_path, "--max-steps", steps)
    assert read_lines(mine) == rows_of(speech[1])


@pytest.mark.parametrize("name", ["train.jsonl", "train/0000.wav"])
def test_the_synthetic_corpus_replaces_only_itself(tmp_path, name):
    for _ in range(2):
        synth.make_corpus(tmp_path, 1, 1)
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match="would overwrite"):
        synth.make_corpus(tmp_path, 1, 1)


def test_transcribing_a_folder_goes_on_and_keeps_what_is_there(
    trained, speech, tmp_path, capsys, monkeypatch
):
    words = [str(trained), str(speech[1].parent / "valid"), "--output", str(tmp_path)]
    theirs = tmp_path / "0003.txt"
    theirs.write_text("typed")
    transcribe.main(words)
    assert f"{theirs} is left as it is" in capsys.readouterr().err and theirs.read_text() == "typed"
    transcribe.main([*words, "--overwrite"])
    theirs.write_text("corrected")
    (tmp_path / "0005.txt").unlink()
    monkeypatch.chdir(tmp_path)
    transcribe.main([*words[:-1], "."])
    assert "9 of the 11 are done already" in capsys.readouterr().err
    transcribe.main([*words, "--beam", "2"])
    assert "10 of 10" in capsys.readouterr().err
    monkeypatch.setenv("PLAINASR_CACHE", str(tmp_path / ".cleared"))
    (tmp_path / "0005.txt").unlink()
    transcribe.main(words)
    assert capsys.readouterr().err.count("is left as it is") == 10
    assert len(list(tmp_path.glob("0*"))) == 11 and theirs.read_text() == "corrected"


def test_another_recording_is_never_passed_over_for_its_name(trained, speech, tmp_path):
    def said(day, row, *more):
        (tmp_path / day).mkdir(exist_ok=True)
        sound = shutil.copy(rows_of(speech[1])[row]["audio_filepath"], tmp_path / day / "A.wav")
        flags = [trained, sound, "--format", "json", "--output", tmp_path, *more]
        transcribe.main(list(map(str, flags)))
        return (tmp_path / "A.json").read_text()

    assert said("day1", 0) != said("day1", 1)  # it was recorded again
    with pytest.raises(UserError, match="day1.A.wav and .*day2.A.wav would share"):
        said("day2", 2)
    assert "day2" in said("day2", 2, "--overwrite")


@pytest.mark.parametrize("layout", ["manifest", "beside"])
def test_a_run_in_its_corpus_folder_goes_on(speech, tmp_path, layout):
    rows = rows_of(speech[0])[:20]
    if layout == "manifest":
        write_lines(tmp_path / "train.jsonl", rows)
    for number, row in enumerate(rows if layout == "beside" else []):
        shutil.copy(row["audio_filepath"], tmp_path / f"{number}.wav")
        (tmp_path / f"{number}.txt").write_text(row["text"])
    for steps in 2, 3:
        train(*SMALL, "--train", tmp_path, "--out", tmp_path, "--max-steps", steps)
    assert read_lines(tmp_path / "metrics.jsonl")[-1]["step"] == 3


def test_a_full_disk_under_the_cache_is_named(speech, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setenv("PLAINASR_CACHE", str(tmp_path))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UserError, match=f"{tmp_path}.* its disk is full"):
        open_corpus([speech[0]])


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_device_is_named(write):
    with pytest.raises(UserError, match="/dev/full could not be written.* is full"):
        write("lm train", "/dev/full")


@pytest.mark.skipif(os.name != "posix", reason="needs a pipe that can break")
def test_a_closed_pipe_is_a_quiet_end(write, tmp_path):
    words = [sys.executable, ROOT / "lm.py", "score", write("lm train", tmp_path / "lm")]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(words, **pipes) as process:
        process.stdout.close()
        process.stdin.write(b"one two\n")
        process.stdin.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
