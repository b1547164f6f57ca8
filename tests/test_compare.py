import json
import re
import shutil

import numpy as np
import pytest
from helpers import ROOT, metric, rows_of, train, write_lines

import compare
from commands import compare_runs as runs
from console import UserError
from harness.hold_out import History
from harness.migrations import FORMAT


def printed(capsys, *words):
    capsys.readouterr()
    compare.main([str(word) for word in words])
    return [re.split(r"  +", line) for line in capsys.readouterr().out.splitlines()]


def made_up(error, seed, **settings):
    settings = {"--train": "a", "--lr": "0.1", "--warmup-steps": str(40 + seed)} | settings
    validations = [{"step": 1, "wer": error}]
    return runs.Run(
        f"r{seed}", seed, settings, {"--lr"}, (), 0, History(), validations, "wer", error
    )


def verdict(first, second):
    these = [made_up(error, seed) for seed, error in enumerate(first)]
    these += [made_up(error, seed, **{"--lr": "0.2"}) for seed, error in enumerate(second)]
    header, _, row = runs.table(runs.grouped(these))
    assert "--lr" in header and "--warmup-steps" not in header
    return re.split("  +", row)[-1]


def test_seeds_share_a_row_and_only_what_differs_is_shown(small, tmp_path, capsys):
    folders = {(lr, seed): tmp_path / f"${lr}-{seed}" for lr in (0.01, 0.02) for seed in (0, 1)}
    for (lr, seed), out in folders.items():
        flags = ["--max-steps", 2, "--lr", lr, "--seed", seed, "--log-every", 1 + seed]
        train(*small, *flags, "--out", out)
    header, *rows = printed(capsys, *folders.values(), "--plot", tmp_path / "runs.png")
    assert header[:3] == ["run", "--lr", "WER, %"]
    for row, lr in zip(rows, (0.01, 0.02), strict=True):
        best = [100 * min(metric(folders[lr, seed], "wer")) for seed in (0, 1)]
        assert row[1:4] == [str(lr), f"{np.mean(best):.2f}", f"{np.std(best, ddof=1):.2f}"]
    assert (tmp_path / "runs.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "runs.png").write_text("mine")
    with pytest.raises(UserError, match="--overwrite"):
        printed(capsys, *folders.values(), "--plot", tmp_path / "runs.png")


def test_what_cannot_be_compared_is_refused(small, speech, tmp_path, capsys):
    first, other = tmp_path / "a", tmp_path / "b"
    train(*small, "--max-steps", 1, "--out", first)
    fewer = write_lines(tmp_path / "fewer.jsonl", rows_of(speech[1])[:5])
    train(*small[:2], *small[4:], "--valid", fewer, "--max-steps", 1, "--out", other)
    stopped = ROOT / f"tests/kept/{FORMAT}/stopped"
    for second, cause in (
        (other, "validated on other rows"),
        (shutil.copytree(first, tmp_path / "copy"), "the settings and seed of"),
        (stopped, "has not finished"),
        (first / "best.pt", "is no run's folder"),
        (tmp_path / "none", "is no run's folder"),
    ):
        with pytest.raises(UserError, match=cause):
            printed(capsys, first, second)


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_run_of_any_release_is_read(version, capsys):
    folder = ROOT / f"tests/kept/{version}/run"
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    best = min(line["wer"] for line in lines if "wer" in line)
    assert printed(capsys, folder)[1][1] == f"{100 * best:.2f}"


def test_students_t_is_the_printed_tables():
    found = [runs.student(freedom) for freedom in (1, 2, 4, 10, 120)]
    assert found == pytest.approx([12.706, 4.303, 2.776, 2.228, 1.980], rel=1e-3)


def test_the_verdicts():
    assert verdict([0.10, 0.11, 0.12], [0.05, 0.06, 0.07]) == "-5.00 (-7.27 to -2.73): better"
    assert verdict([0.10, 0.11, 0.12], [0.20]).endswith(": worse")
    assert verdict([0.05, 0.06, 0.085], [0.055, 0.05, 0.06]).endswith(": could be chance")
    for unknown in ([0.5], [0.1]), ([0.1, 0.1, 0.1], [0.2, 0.2]):
        assert verdict(*unknown).endswith("cannot tell without more seeds")


@pytest.mark.parametrize("sizes", [(2, 1), (3, 3)])
def test_chance_passes_for_a_difference_one_time_in_twenty(sizes, monkeypatch):
    monkeypatch.setattr(runs, "student", {x: runs.student(x) for x in (1, 4)}.get)
    rng = np.random.default_rng(0)
    pairs = [[rng.normal(6, 1, size) for size in sizes] for _ in range(2000)]
    share = np.mean([abs(a.mean() - b.mean()) > runs.margin(a, b) for a, b in pairs])
    assert 0.035 < share < 0.065
