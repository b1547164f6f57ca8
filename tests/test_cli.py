"""The installed command, from a real wheel, in a folder whose files have our modules' names."""

import ast
import graphlib
import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import ROOT, TIME_LIMIT, free_port, metric, rows_of

import flags

SCRIPTS = "Scripts" if os.name == "nt" else "bin"


def call(*words, status=0, **options):
    done = subprocess.run(
        list(map(str, words)), capture_output=True, text=True, timeout=TIME_LIMIT, **options
    )
    assert done.returncode == status, done.stderr[-4000:]
    return done.stdout, done.stderr


def test_a_wheel_trains_on_two_ranks_decodes_and_transcribes(small, speech, tmp_path):
    source, site, home = (tmp_path / name for name in ("source", "site", "home"))
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    )
    pip = sys.executable, "-m", "pip", "--disable-pip-version-check"
    call(*pip, "wheel", "--no-deps", "--no-index", "--no-build-isolation", "-w", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        assert b"Requires-Dist: torchaudio" in archive.read(
            next(n for n in names if n.endswith("METADATA"))
        )
    assert {name for name in names if ".dist-info/" not in name} == {
        f"plainasr/{path.name}" for path in ROOT.glob("*.py")
    }
    call(*pip, "install", "--no-deps", "--no-index", "--target", site, wheel)
    (site / "sitecustomize.py").write_text(
        "import multiprocessing\nmultiprocessing.set_start_method('spawn')"
    )
    home.mkdir()
    for path in ROOT.glob("*.py"):
        (home / path.name).write_text("raise SystemExit('this is the user’s own file')", "utf-8")
    there = {"cwd": home, "env": os.environ | {"PYTHONPATH": str(site), "OMP_NUM_THREADS": "1"}}
    plainasr = site / SCRIPTS / "plainasr"

    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    launch += ["--master-addr", "127.0.0.1", "--master-port", free_port(), "-m", "plainasr.cli"]
    call(*launch, "train", *small, "--out", "run", "--max-steps", 3, "--workers", 1, **there)
    assert [len(rows) for rows in metric(home / "run", "rows_by_rank")] == [2] * 3
    call(plainasr, "lm", "train", speech[0], "lm.arpa", **there)
    out, _ = call(plainasr, "decode", "run", speech[1], "--lm", "lm.arpa", "--beam", 2, **there)
    assert json.loads(out.splitlines()[-1])["utterances"] == 11
    sound = rows_of(speech[1])[0]["audio_filepath"]
    assert (
        json.loads(call(plainasr, "transcribe", "run", sound, "--format", "json", **there)[0])[
            "duration"
        ]
        > 0
    )
    assert (
        "plainasr lm train TEXT" in call(plainasr, "lm", "score", "config.py", status=2, **there)[1]
    )


@pytest.mark.parametrize("name", flags.COMMANDS)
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


def test_imports_run_one_way():
    def imported(path):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                yield from (
                    [node.module]
                    if isinstance(node, ast.ImportFrom)
                    else (each.name for each in node.names)
                )

    graph = {path.stem: set(imported(path)) for path in ROOT.glob("*.py")}
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle
    assert not any("train" in names for names in graph.values()) and "augment" not in graph["model"]
