import gc
import os
import shutil
from pathlib import Path

import pytest
import shortcuts
import torch
from filelock import FileLock
from helpers import SEED, SMALL, train
from hypothesis import HealthCheck, settings

import data
from extras import synth
from harness import workers

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
torch.set_num_threads(1)  # the models are so small that more threads only get in the way
shortcuts.collect_seldom()
if not torch.cuda.is_available():  # or a card that this torch cannot use would stop every run
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"


def pytest_collection_finish():
    gc.freeze()  # the libraries' objects stay, so no collection need walk them


def pytest_itemcollected(item):
    if {"trained", "streaming"} & set(item.fixturenames):
        item.add_marker("learning")


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    os.environ["PLAINASR_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def originals():
    """Every test takes the shortcuts. This gives what they replace."""
    found = {}

    def replace(owner, name, value):
        found[name] = getattr(owner, name)
        patch.setattr(owner, name, value)

    with pytest.MonkeyPatch.context() as patch:
        shortcuts.never_sync(replace)
        shortcuts.never_draw(replace)
        shortcuts.read_in_place(replace)
        shortcuts.seed_only_the_cpu(replace)
        yield found


@pytest.fixture
def curves(originals):
    return originals["draw_curves"]


@pytest.fixture
def readers(originals, monkeypatch):
    """Other processes read for the hold-out and for scoring, in many threads, as for a user."""
    for owner, name in (workers, "load"), (data, "READS_IN_FLIGHT"):
        monkeypatch.setattr(owner, name, originals[name])


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """Gives the folder of this name, which the first of pytest's workers to ask for it fills."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def folder(name, fill):
        with FileLock(base / f"{name}.lock"):
            if not (base / f"{name}.done").exists():
                shutil.rmtree(base / name, ignore_errors=True)
                (base / name).mkdir()
                fill(base / name)
                (base / f"{name}.done").touch()
        return base / name

    return folder


@pytest.fixture(scope="session")
def speech(once):
    """A synthetic corpus: its training and validation manifests."""
    folder = once("speech", lambda out: synth.make_corpus(out, train_rows=60, valid_rows=11))
    return folder / "train.jsonl", folder / "valid.jsonl"


@pytest.fixture(scope="session")
def small(speech):
    """The flags of a run that takes a second or two."""
    return ["--train", speech[0], "--valid", speech[1], *SMALL]


@pytest.fixture(scope="session")
def trained(once, small):
    """A run folder whose model has begun to say words. Tests must not change it."""
    flags = [*small, *SEED, "--width", 48, "--max-steps", 200, "--augment", "none"]
    return once("trained", lambda out: train(*flags, "--out", out))


@pytest.fixture(scope="session")
def streaming(once, small):
    """The same, for live speech."""
    flags = [*small, *SEED, "--width", 48, "--max-steps", 300, "--valid-every", 300]
    flags += ["--augment", "none", "--streaming"]
    return once("streaming", lambda out: train(*flags, "--out", out))


@pytest.fixture
def real():
    """Finds a file among the real corpora, or skips the test."""

    def find(name):
        path = Path(os.environ.get("PLAINASR_DATA", "absent")) / name
        if not path.exists():
            pytest.skip(f"needs {name} in PLAINASR_DATA")
        return path.resolve()

    return find
