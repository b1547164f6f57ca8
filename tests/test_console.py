"""Text files in, and the one rule for outputs. test_outputs.py holds each command to that rule."""

import gzip
import lzma
import os
import sys
import threading
from pathlib import Path

import pytest

import cache
import console
import outputs
from console import UserError

needs_unix = pytest.mark.skipif(os.name != "posix", reason="needs links and pipes")


def write(path, content=b"ours\n", overwrite=False):
    outputs.check([path], overwrite)
    with outputs.write(path) as file:
        file.write(content)
    return path


def test_an_output_replaces_only_what_we_wrote_there_byte_for_byte(tmp_path):
    path = write(write(tmp_path / "out"), b"again\n")
    assert path.read_bytes() == b"again\n"
    (tmp_path / "copy").write_bytes(b"again\n")
    path.write_bytes(b"agaiN\n")
    for theirs in path, tmp_path / "copy":
        with pytest.raises(UserError, match=f"would overwrite .*{theirs.name}.*--overwrite"):
            write(theirs)
    assert path.read_bytes() == b"agaiN\n"
    assert write(write(path, overwrite=True), b"last\n").read_bytes() == b"last\n"


def test_an_empty_file_is_nothing_to_lose(tmp_path):
    (tmp_path / "out").touch()
    assert write(tmp_path / "out").read_bytes() == b"ours\n"


def test_with_no_receipt_our_own_file_is_spared(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PLAINASR_CACHE", str(tmp_path / "file" / "cache"))
    path = write(tmp_path / "out")
    with pytest.raises(UserError, match="would overwrite"):
        write(path)


def test_a_receipt_has_its_source_from_any_folder(tmp_path, monkeypatch):
    with outputs.write(tmp_path / "out", "day1/A.wav") as file:
        file.write(b"ours")
    monkeypatch.chdir(tmp_path)
    assert outputs.receipt(Path("out"))["source"] == "day1/A.wav"
    assert outputs.is_replaceable(Path("out")) and outputs.receipt(Path("other")) == {}


def test_overwrite_spares_an_input_and_needs_a_folder(tmp_path):
    path = write(tmp_path / "out")
    for paths, inputs in ([path], [None, str(path)]), ([path, None, path], []):
        with pytest.raises(UserError, match="also an input, or another output"):
            outputs.check(paths, True, inputs)
    for wrong in tmp_path, tmp_path / "absent" / "out":
        with pytest.raises(UserError, match="must name a file, in a folder that exists"):
            outputs.check([wrong], True)


def test_a_write_that_fails_leaves_the_old_file_and_its_receipt(tmp_path):
    path = write(tmp_path / "out")
    with pytest.raises(KeyboardInterrupt), outputs.write(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"ours\n" and outputs.is_replaceable(path)
    assert list(tmp_path.iterdir()) == [path]


@needs_unix
def test_a_link_is_written_through_and_judged_by_its_target(tmp_path):
    link, real = tmp_path / "link", tmp_path / "real"
    link.symlink_to("real")
    assert write(link).is_symlink() and real.read_bytes() == b"ours\n"
    write(real, b"again\n")
    assert write(link, b"last\n").is_symlink() and real.read_bytes() == b"last\n"
    with pytest.raises(UserError, match="also an input"):
        outputs.check([link], True, [real])
    real.write_bytes(b"theirs")
    with pytest.raises(UserError, match="would overwrite"):
        write(link)


@needs_unix
def test_a_pipe_and_standard_output_are_written_to_and_never_replaced(tmp_path, capfd):
    os.mkfifo(pipe := tmp_path / "pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()), daemon=True)
    reader.start()
    write(pipe)
    reader.join(30)
    assert pipe.is_fifo() and received == [b"ours\n"]
    print("before")
    write(Path("/dev/stdout"))
    assert capfd.readouterr().out == "before\nours\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize(
    ("name", "pack"), [("a", bytes), ("a.GZ", gzip.compress), ("a.xz", lzma.compress)]
)
def test_a_byte_order_mark_is_honoured(tmp_path, encoding, name, pack):
    (tmp_path / name).write_bytes(pack("\ufeffcafé\r\n好\u2028\rc".encode(encoding)))
    assert list(console.lines(tmp_path / name)) == [(1, "café\n"), (2, "好\u2028\n"), (3, "c")]


@pytest.mark.parametrize(
    ("word", "encoding"),
    [("café", "cp1252"), ("привет", "cp1251"), ("你好", "gbk"), ("こんにちは", "shift_jis")],
)
@pytest.mark.parametrize("line", [1, 3, 5000])
def test_a_legacy_code_page_is_refused_by_name_with_its_line(tmp_path, word, encoding, line):
    (tmp_path / "a").write_bytes(("plain text\n" * (line - 1) + word + "\n").encode(encoding))
    with pytest.raises(UserError, match=f"a:{line}: .*legacy code page.*UTF-8"):
        list(console.lines(tmp_path / "a"))


def test_a_cut_archive_is_named(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"one\n" * 99)[:-9])
    with pytest.raises(UserError, match="a.gz:.* the archive is damaged"):
        list(console.lines(tmp_path / "a.gz"))


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (UserError("a \x1b[2J mistake."), 2, "error: a \ufffd[2J mistake.\n"),
        (PermissionError(13, "Denied", "a"), 2, "error: [Errno 13] Denied: 'a'\n"),
        (
            ModuleNotFoundError(name="av.audio"),
            2,
            "error: this needs the package av. Install it with pip.\n",
        ),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_what_is_no_bug_ends_a_command_with_no_traceback(
    capsys, monkeypatch, error, status, message
):
    def main(argv):
        raise error

    monkeypatch.setattr(sys, "argv", ["train.py"])
    with pytest.raises(SystemExit) as ending:
        console.command(main)
    assert (ending.value.code, capsys.readouterr().err) == (status, message)


def test_a_rival_that_is_rebuilding_a_cache_does_not_make_it_seem_unwritable(tmp_path, monkeypatch):
    def access(path, mode, real=os.access):
        for folder in filter(Path.is_dir, tmp_path.iterdir()):  # as the rival does, under its lock
            folder.rmdir()
        return real(path, mode)

    monkeypatch.setenv("PLAINASR_CACHE", str(tmp_path))
    monkeypatch.setattr(os, "access", access)
    folder = cache.stored("name", [], lambda folder, notes: (folder / "stamp").touch())
    assert (folder / "stamp").exists()
