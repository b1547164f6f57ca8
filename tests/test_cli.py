"""The installed command, from a real wheel, in a folder whose files have our modules' names."""

import json
import os
import re
import subprocess
import sys
import zipfile

import pytest
from helpers import ROOT, SOURCES, TIME_LIMIT, copy_source, free_port, metric, rows_of, run

import cli
import lm
from docs import reference

SCRIPTS = "Scripts" if os.name == "nt" else "bin"


def call(*words, status=0, **options):
    done = subprocess.run(
        list(map(str, words)), capture_output=True, text=True, timeout=TIME_LIMIT, **options
    )
    assert done.returncode == status, done.stderr[-4000:]
    return done.stdout, done.stderr


# A third of so short a process goes on looking for garbage, among the imports and at its exit.
SELDOM_COLLECTING = "import atexit, gc\ngc.set_threshold(10**6)\natexit.register(gc.freeze)\n"
USERS_PROGRAM = """
import importlib, pickle, pkgutil, sys
import config, data, plainasr
assert 'torch' not in sys.modules
from plainasr import Config, train, load

for module in pkgutil.walk_packages(plainasr.__path__, "plainasr."):
    importlib.import_module(module.name)
from plainasr.train import main
from plainasr.transcribe import load as the_same

assert the_same is load and plainasr.train.main is main
settings = dict(layers=1, width=16, max_steps=1, workers=0, device="cpu", out="python")
assert train(Config(train=(sys.argv[2],), **settings))(sys.argv[1]).duration > 0
recognise = pickle.loads(pickle.dumps(load("run", lm="lm.arpa", beam=2)))
with open(sys.argv[1], "rb") as file:
    assert recognise(file.read()) == recognise(file) == recognise(sys.argv[1])
print(config.WHOSE, data.WHOSE, plainasr.__version__)
"""


def test_a_wheel_trains_on_two_ranks_decodes_and_can_be_imported(small, speech, tmp_path):
    source, site, home = copy_source(tmp_path / "source"), tmp_path / "site", tmp_path / "home"
    pip = sys.executable, "-m", "pip", "--disable-pip-version-check"
    call(*pip, "wheel", "--no-deps", "--no-index", "--no-build-isolation", "-w", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name).decode() for name in archive.namelist()}
    assert "Requires-Dist: torchaudio" in files[f"plainasr-{cli.VERSION}.dist-info/METADATA"]
    code = {name: text for name, text in files.items() if ".dist-info/" not in name}
    assert set(code) == {f"plainasr/{path}" for path in [*SOURCES, "__init__.py", "__main__.py"]}
    ours = {path.split("/")[0].removesuffix(".py") for path in SOURCES}
    for text in code.values():  # lazy imports too
        assert ours.isdisjoint(re.findall(r"^ *(?:from(?=.* import )|import) (\w+)", text, re.M))

    call(*pip, "install", "--no-deps", "--no-index", "--no-compile", "--target", site, wheel)
    home.mkdir()
    for name in ours:
        (home / f"{name}.py").write_text("raise SystemExit('this is the user’s own file')", "utf-8")
    there = {"cwd": home, "env": os.environ | {"PYTHONPATH": str(site), "OMP_NUM_THREADS": "1"}}
    plainasr = site / SCRIPTS / "plainasr"
    for command in [plainasr], [sys.executable, "-m", "plainasr"]:
        assert call(*command, "--version", **there)[0] == f"plainasr {cli.VERSION}\n"

    (at_start := site / "sitecustomize.py").write_text(SELDOM_COLLECTING)
    launch = ["tests/launch.py", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    launch += ["--master-port", free_port(), "-m", "plainasr", "train", *small]
    run(*launch, "--out", "run", "--max-steps", 3, "--workers", 1, cwd=home, **there["env"])
    assert [len(rows) for rows in metric(home / "run", "rows_by_rank")] == [2] * 3
    lm.main(["train", str(speech[0]), str(home / "lm.arpa")])
    # Only here, as each such worker imports torch again.
    spawning = "import multiprocessing\nmultiprocessing.set_start_method('spawn')"
    at_start.write_text(SELDOM_COLLECTING + spawning)
    out, _ = call(plainasr, "decode", "run", speech[1], **there)
    at_start.write_text(SELDOM_COLLECTING)
    assert json.loads(out.splitlines()[-1])["utterances"] == 11
    _, err = call(plainasr, "lm", "score", "config.py", status=2, **there)
    assert "plainasr lm train TEXT" in err

    for name in "config", "data":
        (home / f"{name}.py").write_text("WHOSE = 'mine'")
    sound = rows_of(speech[1])[0]["audio_filepath"]
    out, _ = call(sys.executable, "-c", USERS_PROGRAM, sound, speech[1], **there)
    assert out.endswith(f"mine mine {cli.VERSION}\n")


def test_the_flag_reference_has_every_command():
    assert tuple(reference.COMMANDS) == cli.COMMANDS


@pytest.mark.skipif(os.name != "posix", reason="needs a shell")
@pytest.mark.parametrize("words", ["transcribe.py run -", "lm.py score lm.arpa"])
def test_a_closed_standard_input_is_an_error_line(words):
    _, err = call("sh", "-c", f'"$0" {words} <&-', sys.executable, status=2, cwd=ROOT)
    assert re.fullmatch("error: .*closed.*\n", err)


@pytest.mark.parametrize("name", [name for name in cli.COMMANDS if name != "augment"])
def test_help_and_mistakes_never_import_torch(name, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    for script, shown in (
        ([ROOT / f"{name}.py"], f"{name}.py"),
        ([ROOT / "cli.py", name], f"plainasr {name}"),
    ):
        assert call(sys.executable, *script, "--help", env=environment)[0].startswith(
            f"usage: {shown}"
        )
        err = call(sys.executable, *script, "--hepl", status=2, env=environment)[1]
        assert err.startswith("error: ") and err.count("\n") == 1
