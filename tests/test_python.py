"""Python and flags mean the same, and a command copes with the machine that it is on."""

import os
import signal
import subprocess
import sys

import pytest
from helpers import ROOT, after_step, read_lines, step_of, train, write_lines

import lm
import train as train_module
import transcribe
from config import Config
from console import UserError
from extras import synth
from harness import checkpoint


@pytest.fixture
def tiny(speech, tmp_path):
    size = {"layers": 2, "width": 8, "augment": "none", "device": "cpu", "batch_seconds": 4}
    return size | {"train": speech[1], "out": tmp_path / "run", "max_steps": 3}


def test_a_value_at_its_default_overrides_a_checkpoints(tiny, tmp_path):
    train_module.train(Config(**tiny | {"max_steps": 1}, intermediate_weight=0, seed=5))
    on = {"resume_from": tiny["out"], "out": tmp_path / "on", "max_steps": 2}
    train_module.train(Config(**on, intermediate_weight=0.3))
    config = checkpoint.load(tmp_path / "on").config
    assert (config.intermediate_weight, config.seed) == (0.3, 5)


def test_a_dry_run_gives_its_summary(tiny, capsys):
    assert train_module.train(Config(**tiny, valid=None, dry_run=True)) is None
    assert "trained nothing" in capsys.readouterr().err


def test_ctrl_c_saves_and_then_ends_a_script(tiny, monkeypatch):
    after_step(monkeypatch, 1, lambda _: signal.raise_signal(signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            train_module.train(Config(**tiny))
    finally:
        signal.signal(signal.SIGINT, before)
    assert step_of(tiny["out"] / "last.pt") == 1


@pytest.mark.skipif(os.name != "posix", reason="needs SIGHUP")
@pytest.mark.parametrize(("handler", "steps"), [(lambda *_: None, 1), (signal.SIG_IGN, 3)])
def test_a_lost_terminal_saves_unless_under_nohup(tiny, monkeypatch, handler, steps):
    after_step(monkeypatch, 1, lambda _: signal.raise_signal(signal.SIGHUP))
    before = signal.signal(signal.SIGHUP, handler)
    try:
        train_module.main(Config(**tiny))
    finally:
        signal.signal(signal.SIGHUP, before)
    assert step_of(tiny["out"] / "last.pt") == steps


def test_the_demo_refuses_an_edited_corpus_as_any_run_does(tmp_path):
    path, _ = synth.make_corpus(tmp_path / "synthetic-speech", 10, 2)
    train("--out", tmp_path, "--max-steps", 1)
    write_lines(path, [row | {"text": "go"} for row in read_lines(path)])
    with pytest.raises(UserError, match="has changed: its transcripts differ"):
        train("--out", tmp_path, "--max-steps", 2)


@pytest.mark.skipif(not hasattr(os, "sysconf"), reason="needs to know the memory")
def test_a_model_too_large_to_train_here_still_decodes(trained, tiny, monkeypatch):
    def sysconf(name, real=os.sysconf):
        return 1 if name == "SC_PHYS_PAGES" else real(name)

    monkeypatch.setattr(os, "sysconf", sysconf)
    assert transcribe.load(trained).model
    with pytest.raises(UserError, match="this model needs over"):
        train_module.train(Config(**tiny))


def test_an_lm_that_does_not_fit_in_memory_says_what_it_needs(tmp_path, monkeypatch):
    def unique(*_):
        raise MemoryError

    monkeypatch.setattr("numpy.unique", unique)
    (tmp_path / "text").write_text("go left")
    with pytest.raises(UserError, match="At --order 6, the 4 words"):
        lm.main(["train", str(tmp_path / "text"), str(tmp_path / "lm"), "--order", "6"])


@pytest.mark.skipif(os.name != "posix", reason="needs a shell")
def test_a_closed_standard_output_is_no_error(tmp_path):
    (tmp_path / "lm").write_text("\\data\\\nngram 1=1\n\n\\1-grams:\n-1\ta\n\n\\end\\\n")
    words = [sys.executable, ROOT / "lm.py", "score", tmp_path / "lm"]
    done = subprocess.run(["sh", "-c", 'echo a | "$@" >&-', "sh", *words], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
