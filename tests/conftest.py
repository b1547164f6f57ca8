import gc
import os
from pathlib import Path

import pytest
import torch
from helpers import SEED, SMALL, train
from hypothesis import HealthCheck, settings

import data
import monitor
from extras.demo import synth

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


def pytest_collection_finish():
    gc.freeze()  # the libraries' objects stay, so no collection need walk them


def pytest_itemcollected(item):
    if {"trained", "streaming"} & set(item.fixturenames):
        item.add_marker("learning")


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    os.environ["PLAINASR_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def curves():
    """Drawing takes longer than a toy run, so runs in this process only leave an empty file."""
    with pytest.MonkeyPatch.context() as patch:
        real = monitor.curves
        patch.setattr(monitor, "curves", lambda lines, picture, leading: picture.touch())
        yield real


@pytest.fixture(scope="module")
def unforked():
    """Only training has workers. For a module of many toy runs, which spend their time forking."""

    def loading(dataset, jobs, worker_count, device, real=data.loading):
        return real(dataset, jobs, worker_count * hasattr(dataset, "plan"), device)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(data, "loading", loading)
        yield


@pytest.fixture(scope="session")
def speech(tmp_path_factory):
    """A synthetic corpus: its training and validation manifests."""
    return synth.make_corpus(tmp_path_factory.mktemp("speech"), train_rows=60, valid_rows=11)


@pytest.fixture(scope="session")
def small(speech):
    """The flags of a run that takes a second or two."""
    return ["--train", speech[0], "--valid", speech[1], *SMALL]


@pytest.fixture(scope="session")
def trained(tmp_path_factory, small):
    """A run folder whose model has begun to say words. Tests must not change it."""
    out = tmp_path_factory.mktemp("trained")
    train(*small, *SEED, "--out", out, "--width", 48, "--max-steps", 200, "--augment", "none")
    return out


@pytest.fixture(scope="session")
def streaming(tmp_path_factory, small):
    """The same, for live speech."""
    out = tmp_path_factory.mktemp("streaming")
    size = ["--width", 48, "--max-steps", 300, "--valid-every", 300]
    train(*small, *SEED, *size, "--out", out, "--augment", "none", "--streaming")
    return out


@pytest.fixture
def real():
    """Finds a file among the real corpora, or skips the test."""

    def find(name):
        path = Path(os.environ.get("PLAINASR_DATA", "absent")) / name
        if not path.exists():
            pytest.skip(f"needs {name} in PLAINASR_DATA")
        return path.resolve()

    return find
