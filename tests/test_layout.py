"""The rules that keep the project readable, and easy to fork."""

import ast
import graphlib
import json
import re
import shutil

import pytest
from helpers import ROOT, SOURCES, copy_source, metric, run, train

from extras import synth

GROUND = "audio media text numerals manifest console cache outputs processes threads".split()
PARTS = "config data augment model decode muon buckets splice heads".split()
PARTS += "augment_syntax", "config_checks"
FLOORS = ["ground", "parts", "extras", "harness", "commands"]


def floor(path):
    """A new file at the top counts as a command, until it is listed above."""
    name = path.split("/")[0].removesuffix(".py")
    known = "ground" if name in GROUND else "parts" if name in PARTS else name
    return FLOORS.index(known if known in FLOORS else "commands")


def imports(path):
    """The project's files that this one imports, and whether each is at its top."""
    tree = ast.parse((ROOT / path).read_bytes())
    if path in ("decode.py", "augment.py"):  # as scripts, they hand over to their commands
        tree.body = [x for x in tree.body if not ast.unparse(x).startswith("if __name__")]
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            names = [node.module, *(f"{node.module}.{each.name}" for each in node.names)]
        else:
            names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
        files = (name.replace(".", "/") + ".py" for name in names)
        yield from ((file, node in tree.body) for file in files if file in SOURCES)


def test_imports_run_one_way():
    edges = [(path, *each) for path in SOURCES for each in imports(path)]
    assert ("harness/corpus.py", "extras/corpus/convert.py", False) in edges  # lazy ones count
    assert [(a, b) for a, b, _ in edges if floor(a) < floor(b)] == []
    at_top = [(a, b) for a, b, is_top in edges if is_top and b.startswith("extras/")]
    assert [(a, b) for a, b in at_top if a.startswith(("harness/", "train.py"))] == []
    graph = {path: {b for a, b, _ in edges if a == path} for path in SOURCES}
    graphlib.TopologicalSorter(graph).prepare()  # raises on a circle
    assert not graph["model.py"]


def test_no_function_of_train_py_needs_more_than_a_screen():
    functions = [x for x in ast.parse((ROOT / "train.py").read_bytes()).body if hasattr(x, "args")]
    assert max(each.end_lineno - each.lineno + 1 for each in functions) <= 60


@pytest.mark.learning
def test_the_minimal_trainer_learns_from_the_parts_alone(tmp_path):
    for name in GROUND + PARTS:
        shutil.copy(ROOT / f"{name}.py", tmp_path)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    manifests = synth.make_corpus(tmp_path / "speech", train_rows=250, valid_rows=10)
    out, _ = run(tmp_path / "examples/minimal.py", *manifests, cwd=tmp_path)
    assert float(re.search(r"WER (.*)%", out)[1]) < 50


@pytest.fixture
def alone(tmp_path):
    return copy_source(tmp_path / "alone", "extras", "commands")


def test_without_extras_or_commands_it_trains_resumes_and_decodes(alone, small, speech, tmp_path):
    flags = [*small[:2], *small[4:], "--warmup-steps", 1, "--decay-epochs", 9, "--augment-ramp", 1]
    for steps in 2, 4:
        more = ["--out", "a", "--max-steps", steps]
        _, err = run(alone / "train.py", *flags, *more, ranks=2, cwd=alone, AS_IT_IS="1")
    assert "resuming after step 2" in err
    train(*flags, "--out", tmp_path / "whole", "--max-steps", 4)
    assert metric(alone / "a", "loss") == pytest.approx(metric(tmp_path / "whole", "loss"), 1e-4)
    printed, _ = run(alone / "decode.py", "a", speech[1], "--beam", 4, cwd=alone)
    assert json.loads(printed.splitlines()[-1])["utterances"] == 11


@pytest.mark.parametrize("more", [["--augment", "reverb"], ["--head", "attention"], None])
def test_a_flag_that_needs_a_missing_extra_says_so_in_one_line(alone, small, more):
    flags = [*small, "--out", "x", *more] if more else []
    _, err = run(alone / "train.py", *flags, status=2, cwd=alone)
    assert err.splitlines()[-1].startswith("error: this needs extras/") and "Traceback" not in err


def test_the_model_alone_imports_and_runs(tmp_path):
    out, _ = run(shutil.copy(ROOT / "model.py", tmp_path), cwd=tmp_path)
    assert out == "torch.Size([1, 51, 30])\n"
