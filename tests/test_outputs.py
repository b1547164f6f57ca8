"""Every flag that writes, against the one rule: an output replaces only what we wrote there."""

import errno
import os
import shutil
import subprocess
import sys
import threading

import pytest
from helpers import ROOT, SMALL, read_lines, rows_of, run, train, write_lines

import lm
import prepare
import transcribe
from commands import preview
from console import UserError
from extras import synth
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


@pytest.fixture(scope="module")
def write(trained, speech):
    def written(writer, out, *more):
        module, words = WRITERS[writer]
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


def test_a_gzipped_lm_is_replaced_too_and_so_is_an_empty_file(write, tmp_path):
    (tmp_path / "lm.gz").touch()
    for _ in range(2):
        assert write("lm train", tmp_path / "lm.gz").read_bytes().startswith(b"\x1f\x8b")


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


def test_transcribing_a_folder_goes_on_and_keeps_what_is_there(trained, speech, tmp_path, capsys):
    words = [str(trained), str(speech[1].parent / "valid"), "--output", str(tmp_path)]
    theirs = tmp_path / "0003.txt"
    theirs.write_text("typed")
    with pytest.raises(UserError, match="would overwrite .*0003.txt"):
        transcribe.main(words)
    transcribe.main([*words, "--overwrite"])
    theirs.write_text("corrected")
    (tmp_path / "0005.txt").unlink()
    transcribe.main(words)
    assert "10 of the 11 are done already" in capsys.readouterr().err
    with pytest.raises(UserError, match="would overwrite .*0003.txt"):
        transcribe.main([*words, "--beam", "2"])
    assert len(list(tmp_path.iterdir())) == 11 and theirs.read_text() == "corrected"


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
