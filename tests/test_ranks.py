"""Several ranks, as real processes, each with a time limit."""

import json
import os

import launch
import pytest
from helpers import (
    ROOT,
    SMALL,
    TIME_LIMIT,
    free_port,
    metric,
    rows_of,
    run,
    saved_by_transformers,
    train,
    write_lines,
    write_tone,
)

from console import UserError
from harness import checkpoint, decode_command
from harness.machine import find_training_device

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs Unix signals")


@pytest.fixture(scope="module")
def flags(small):
    entries = [
        "speed",
        "specaugment",
        "add[p=0.5,domain=signal,stddev=0:0.01]",
        "tempo[p=0.5]",
        "warp",
        "join[p=0.5]",
    ]
    return [*small, "--max-steps", 12, "--batch-seconds", 14, "--dropout", 0, "--augment", *entries]


@pytest.fixture(scope="module")
def alone(flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    train(*flags, "--out", out)
    return out


def assert_same_training(out, alone):
    assert metric(out, "loss") == pytest.approx(metric(alone, "loss"), rel=0.002)
    assert metric(out, "grad_norm")[0] == pytest.approx(metric(alone, "grad_norm")[0], rel=0.002)
    assert [[sum(rows)] for rows in metric(out, "rows_by_rank")] == metric(alone, "rows_by_rank")
    assert metric(out, "valid_loss") == pytest.approx(metric(alone, "valid_loss"), rel=0.002)


@pytest.mark.parametrize(("ranks", "micro_seconds", "workers"), [(1, 7, 1), (2, 3, 0), (3, 100, 2)])
def test_any_ranks_train_the_same(flags, alone, tmp_path, ranks, micro_seconds, workers):
    _, err = run(
        "train.py", *flags, "--out", tmp_path, "--micro-seconds", micro_seconds,
        "--workers", workers, ranks=ranks, AS_IT_IS="1",
    )  # fmt: skip
    assert_same_training(tmp_path, alone)
    assert all(
        len(rows) == ranks and max(rows) - min(rows) <= 1
        for rows in metric(tmp_path, "rows_by_rank")
    )
    assert err.count("train    60 utterances") == 1 and "UserWarning" not in err


@pytest.mark.parametrize("head", ["attention", "transducer"])
def test_other_heads_and_encoders_keep_the_same_promises(speech, small, tmp_path, head):
    """Two ranks with accumulation, stopped and resumed on one, against one rank left alone."""
    if head == "attention":
        saved_by_transformers(tmp_path / "wavlm", "wavlm-base", "Model")
        small = [*small[:4], *small[8:], "--pretrained", tmp_path / "wavlm", "--freeze-steps", 2]
    flags = [*small, "--head", head, "--max-steps", 7, "--batch-seconds", 10, "--dropout", 0]
    train(*flags, "--out", tmp_path / "alone")
    more = ["--out", tmp_path / "two", "--micro-seconds", 3]
    _, err = run("tests/faulty.py", *flags, *more, ranks=2, FAULT="SIGTERM 5 0")
    train(*flags, *more)
    assert_same_training(tmp_path / "two", tmp_path / "alone")
    assert "stopped and saved after step 5" in err and "Warning" not in err


def test_one_checkpoint_gets_the_same_counts_on_any_ranks(trained, speech, capsys):
    decode_command.main([str(trained), str(speech[0])])
    out, _ = run("decode.py", trained, speech[0], "--device", "cpu", ranks=3)
    assert json.loads(out.splitlines()[-1]) == json.loads(capsys.readouterr().out.splitlines()[-1])


def test_ranks_with_no_rows_still_take_part(tmp_path):
    rows = [
        {"audio_filepath": str(write_tone(tmp_path / f"{n}.wav", s, 300 + 170 * n)), "text": "a"}
        for n, s in enumerate([1] * 7 + [15, 1.5])
    ]
    paths = (
        write_lines(tmp_path / "m.jsonl", rows[:8]),
        write_lines(tmp_path / "one.jsonl", rows[8:]),
    )
    flags = [
        *SMALL, "--train", paths[0], "--valid", paths[1], "--epochs", 2, "--batch-seconds", 1.5,
    ]  # fmt: skip
    _, err = run("train.py", *flags, "--out", tmp_path, ranks=3)
    assert metric(tmp_path, "rows_by_rank") == [[1, 0, 0]] * 16
    assert "padding utterances" in err


def test_a_signal_to_any_rank_saves_all_and_other_ranks_go_on(flags, alone, tmp_path):
    more = ["--out", tmp_path, "--workers", 1]
    for ranks, fault, step in (2, "SIGUSR1 3 1", 3), (3, "group 7 2", 7):
        _, err = run("tests/faulty.py", *flags, *more, ranks=ranks, FAULT=fault)
        assert checkpoint.load(tmp_path / "last.pt").training["progress"]["step"] == step
        assert "stopped and saved" in err and "Traceback" not in err
    (tmp_path / "last.pt").write_bytes(b"damaged")
    assert "resuming after step 3" in run("train.py", *flags, "--out", tmp_path, ranks=2)[1]
    assert_same_training(tmp_path, alone)


def test_an_infinite_gradient_on_one_rank_is_skipped_by_all(flags, tmp_path):
    _, err = run("tests/faulty.py", *flags, "--out", tmp_path / "two", ranks=2, FAULT="inf 3 1")
    run("tests/faulty.py", *flags, "--out", tmp_path / "one", FAULT="inf 3 0")
    assert "step 3 was not finite" in err and metric(tmp_path / "two", "grad_norm").count(None) == 1
    assert_same_training(tmp_path / "two", tmp_path / "one")


def test_gradients_are_exchanged_once_in_a_step_of_many_micro_batches(flags, tmp_path):
    more = ["--out", tmp_path, "--micro-seconds", 2, "--batch-seconds", 40]
    out, _ = run("tests/faulty.py", *flags, *more, ranks=2, FAULT="counted 0 0")
    counts = [json.loads(line) for line in out.splitlines() if line.startswith("{")]
    assert len(counts) == 12 and min(each["micro_batches"] for each in counts) > 1
    assert {each["exchanges"] for each in counts} == {1}


def torchrun(folder, *words, **environment):
    """The real one, but that it forks its ranks. It writes to `out` and `err` in the folder."""
    folder.mkdir()
    for name in "out", "err":
        (folder / name).touch()
    words = [str(word) for word in ["--start-method", "fork", "--run-path", *words]]
    return launch.forked(
        str(ROOT / "tests/launch.py"), words, ROOT, os.environ | environment, folder
    )


def ended(folder, **agents):
    """Their statuses, and all their errors. Each wrote to the subfolder of its name."""
    try:
        for agent in agents.values():
            agent.join(TIME_LIMIT / len(agents))
    finally:
        for agent in agents.values():
            agent.terminate()
    errors = "".join((folder / name / "err").read_text() for name in agents)
    return [agent.exitcode for agent in agents.values()], errors


def test_a_mistake_found_by_one_rank_ends_all_with_one_message(speech, tmp_path):
    path = write_lines(tmp_path / "m.jsonl", [row | {"text": ""} for row in rows_of(speech[0])])
    words = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    words += [ROOT / "tests/faulty.py", *SMALL, "--train", path, "--valid", speech[1]]
    words += ["--out", tmp_path]
    [status], err = ended(tmp_path, a=torchrun(tmp_path / "a", *words, FAULT="none 0 0"))
    assert status == 1
    assert "error: the transcripts" in err and "Connection" not in err


def test_two_nodes_restart_a_killed_worker_and_finish(flags, alone, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")  # as the manual advises
    words = ["--nnodes", 2, "--max-restarts", 3, "--rdzv-backend", "c10d", "--rdzv-id", "test"]
    words += ["--local-addr", "127.0.0.1", "--rdzv-endpoint", f"127.0.0.1:{free_port()}"]
    words += [ROOT / "tests/faulty.py", *flags, "--out", tmp_path, "--save-every", 4]
    agents = {node: torchrun(tmp_path / node, *words, FAULT="SIGKILL 7 1") for node in "ab"}
    statuses, errors = ended(tmp_path, **agents)
    assert statuses == [0, 0], errors[-4000:]
    assert "resuming after step 4" in errors
    assert_same_training(tmp_path, alone)


def test_ranks_that_round_differently_are_made_equal_again(small, tmp_path):
    flags = [*small, "--max-steps", 101, "--batch-seconds", 4, "--valid-every", 1000]
    flags += ["--layers", 1, "--augment", "none", "--optimizer", "adamw", "--log-every", 100]
    out, _ = run("tests/faulty.py", *flags, "--out", tmp_path, ranks=2, FAULT="drift 0 1")
    is_equal = out.split()
    assert is_equal[99:101] == ["False", "True"]  # before steps 100 and 101


def test_a_gpu_that_torch_cannot_use_stops_training(tmp_path, monkeypatch):
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla V100, 535.1'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(UserError, match=r"V100, 535\.1.*cu126.*--device cpu"):
        find_training_device(None)
    assert find_training_device("cpu").type == "cpu"
    program.write_text("#!/bin/sh\necho 'No devices were found'; exit 6\n")
    assert find_training_device(None).type == "cpu"


def test_a_card_that_torch_has_no_kernels_for_stops_training(monkeypatch):
    def ones(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda _: "Tesla P100")
    monkeypatch.setattr("torch.ones", ones)
    with pytest.raises(UserError, match="P100.*cu126"):
        find_training_device(None)
