"""Every way to start on a folder, against every state of its checkpoints. No model is lost."""

import functools
import io
import itertools
import shutil

import pytest
import torch
from helpers import SMALL, metric, read_lines, rows_of, step_of, train, write_lines

import console
import outputs
from console import UserError
from harness import checkpoint

STATES = ("absent", "damaged", "step 0", "trained")
COMMANDS = {
    "the same": [],
    "other settings": ["--lr", 0.5],
    "init from itself": ["--init", "{out}"],
    "init from another": ["--init", "{other}"],
    "resume from last": ["--resume-from", "{out}/last.pt", "--lr", 0.5],
    "resume from previous": ["--resume-from", "{out}/previous.pt", "--lr", 0.5],
    "resume from the folder": ["--resume-from", "{out}", "--lr", 0.5],
    "resume from best": ["--resume-from", "{out}/best.pt"],
    "resume from another": ["--resume-from", "{other}"],
}


@pytest.fixture(scope="module")
def flags(speech, tmp_path_factory):
    rows = write_lines(tmp_path_factory.mktemp("rows") / "m.jsonl", rows_of(speech[0])[:4])
    tiny = ["--layers", 1, "--width", 8, "--augment", "none", "--max-steps", 6]
    return ["--train", rows, "--valid", rows, *SMALL, *tiny]


@pytest.fixture(scope="module")
def made(flags, tmp_path_factory):
    """A finished run, with a copy of its checkpoints at each save."""
    out, copies = tmp_path_factory.mktemp("made"), tmp_path_factory.mktemp("copies")

    def copying(saved, path, save=checkpoint.save):
        save(saved, path)
        shutil.copy(path, copies / f"{saved.progress.step}-{path.name}")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint, "save", copying)
        train(*flags, "--out", out, "--save-every", 2)
    return out, copies


@functools.cache
def _head_bias(content):
    try:
        return torch.load(io.BytesIO(content))["weights"]["head.bias"].sum().item()
    except (RuntimeError, OSError):
        return content


def fingerprint(path):
    return _head_bias(path.read_bytes())


class Begun(Exception):
    """All that a start does to the folder has been done."""


def started(monkeypatch, copies, *flags):
    """The step from which the command trains, or None if it is refused."""

    def begin(settings, out, sampler, progress):
        for _ in range(2):  # and what its first two saves would do
            with console.replacing(out / "last.pt", out / "previous.pt") as file:
                file.write((copies / f"{progress.step}-last.pt").read_bytes())
        raise Begun(progress.step)

    monkeypatch.setattr("train.Monitor", begin)
    with pytest.raises((Begun, UserError)) as ending:
        train(*flags)
    return ending.value.args[0] if ending.type is Begun else None


@pytest.mark.parametrize("command", COMMANDS)
def test_no_start_loses_a_trained_model(command, flags, made, tmp_path, monkeypatch):
    other, copies = made
    outcomes = {}
    for cell in itertools.product(STATES, STATES, ("absent", "trained")):
        out = tmp_path / "-".join(cell)
        out.mkdir()
        with outputs.write(out / "config.json") as file:
            file.write((other / "config.json").read_bytes())
        sources = {"last.pt": "4-last.pt", "previous.pt": "2-last.pt", "best.pt": "0-best.pt"}
        precious = {}
        for (name, source), state in zip(sources.items(), cell, strict=True):
            if state == "damaged":
                (out / name).write_bytes((copies / source).read_bytes()[:-99])
            elif state != "absent":
                shutil.copy(copies / (source if state == "trained" else "0-last.pt"), out / name)
            if state == "trained" or (state == "damaged" and cell[0] != "trained"):
                precious[name] = fingerprint(out / name)
        before = {path.name: path.read_bytes() for path in out.glob("*.pt")}
        words = [
            str(word).format(out=out, other=copies / "4-last.pt") for word in COMMANDS[command]
        ]
        step = outcomes[cell] = started(monkeypatch, copies, *flags, "--out", out, *words)

        if step is None:
            assert {path.name: path.read_bytes() for path in out.glob("*.pt")} == before, cell
        if step == 4:  # it goes on from last.pt, of which previous.pt is only an earlier stage
            precious.pop("previous.pt", None)
        assert set(precious.values()) <= set(map(fingerprint, out.glob("*.pt"))), cell
        if "best.pt" in before:
            assert (out / "best.pt").read_bytes() == before["best.pt"], cell

    expected = {
        "the same": [4, 2, 0, None, 0],
        "other settings": [None, None, None, None, 0],
        "init from itself": [None] * 5,
        "init from another": [None, None, None, None, 0],
        "resume from last": [4, None, 0, None, None],
        "resume from previous": [0, 2, None, None, None],
        "resume from the folder": [4, 2, 0, None, None],
        "resume from best": [None] * 5,
        "resume from another": [None, None, None, None, 4],
    }
    usual = [
        ("trained", "step 0", "trained"),
        ("damaged", "trained", "trained"),
        ("step 0", "absent", "trained"),
        ("absent", "absent", "trained"),
        ("absent", "absent", "absent"),
    ]
    assert [outcomes[cell] for cell in usual] == expected[command]


def test_going_back_to_step_0_never_makes_best_worse(trained, tmp_path, capsys):
    out = shutil.copytree(trained, tmp_path / "run")
    best, wer = (out / "best.pt").read_bytes(), min(metric(out, "wer"))
    assert step_of(out / "previous.pt") == 0
    train("--resume-from", out / "previous.pt", "--out", out, "--max-steps", 2)
    assert (out / "best.pt").read_bytes() == best and step_of(out / "step-200.pt") == 200
    assert f"Best validation WER {wer:.2%}" in capsys.readouterr().out


def test_best_is_kept_when_other_rows_choose_the_next(flags, made, speech, tmp_path):
    out = shutil.copytree(made[0], tmp_path / "run")
    best = (out / "best.pt").read_bytes()
    train(*flags, "--out", out, "--valid", speech[1], "--max-steps", 8)
    assert (out / "earlier-best.pt").read_bytes() == best


def test_a_damaged_or_deleted_best_comes_back(flags, made, tmp_path):
    out = shutil.copytree(made[0], tmp_path / "run")
    (out / "best.pt").write_bytes(b"half")
    train(*flags, "--out", out, "--max-steps", 7)
    assert checkpoint.load(out / "best.pt") and (out / "damaged.pt").read_bytes() == b"half"


def test_the_bare_demo_spares_a_model_of_other_data(made, tmp_path, monkeypatch):
    monkeypatch.setattr("harness.folder.DEMO_OUT", str(tmp_path))
    shutil.copy(made[0] / "best.pt", tmp_path)
    with pytest.raises(UserError, match="holds a run on other data"):
        train()


def test_init_beside_resume_from_is_refused(made, tmp_path):
    with pytest.raises(UserError, match="Give only one"):
        train("--resume-from", made[0], "--init", made[0], "--out", tmp_path)


def test_damaged_lines_stop_nothing(flags, made, tmp_path):
    out = shutil.copytree(made[0], tmp_path / "run")
    lines = (
        b'{"step": }\n[1]\n{"loss": 1}\n{"step": "x"}\n\xff\n{"split": "train", "utterance": 99}\n'
    )
    for name in "metrics.jsonl", "skipped.jsonl":
        (out / name).write_bytes(lines + (out / name).read_bytes())
    train(*flags, "--out", out, "--max-steps", 7)
    assert [line["step"] for line in read_lines(out / "metrics.jsonl")][:3] == [1, 2, 3]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--out", "~nobody2/x"], "no known user"),
        (["--layers", 250, "--width", 8184], "this model needs over .* GB"),
    ],
)
def test_what_cannot_work_is_an_error_line(flags, tmp_path, more, message):
    with pytest.raises(UserError, match=message):
        train(*flags, "--out", tmp_path, *more)
