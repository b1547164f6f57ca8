"""Several heads, corpora and machines, and what an experiment needs."""

import contextlib
import json
import os
import re
import shutil
import signal
from collections import Counter

import numpy as np
import pytest
from helpers import (
    ROOT,
    SMALL,
    decoded,
    free_port,
    metric,
    on_each_step,
    read_lines,
    rows_of,
    run,
    train,
    write_lines,
)
from hypothesis import given
from hypothesis import strategies as st
from launch import forked

import augment
import compare
import data
import manifest
import transcribe
from augment_syntax import DOMAINS, parse_entries
from config import Config
from console import UserError
from decode import Errors
from extras.corpus.weights import WeightedIds
from harness import checkpoint, scoring
from harness.corpus import open_corpus
from harness.costs import Costs

QUICK = [*SMALL, "--layers", 1, "--width", 8]


def scripted(monkeypatch, head, errors):
    """Each validation in turn gives CTC and the second head so many errors in each utterance."""
    errors = iter(errors)

    def evaluate(*args, real=scoring.evaluate, **options):
        ctc, second = (Errors(1, 100, n, 0, 0, 100, n) for n in next(errors))
        scores = {"errors": min(ctc, second, key=lambda x: x.wer), "loss": 1.0}
        scores["by_head"] = {"ctc": ctc, head: second}
        return [each._replace(**scores) for each in real(*args, **options)]

    monkeypatch.setattr(scoring, "evaluate", evaluate)


@pytest.mark.parametrize("head", ["attention", "transducer"])
def test_a_new_head_counts_for_best_and_patience_and_decodes_once_it_is_better(
    trained, speech, tmp_path, monkeypatch, capsys, head
):
    scripted(monkeypatch, head, [(18, 97), (20, 60), (20, 24), (21, 15), (17, 16)])
    flags = ["--train", speech[0], "--valid", speech[1], "--init", trained, "--head", head]
    flags += ["--max-steps", 9, "--valid-every", 1, "--patience", 1, "--batch-seconds", 4]
    train(*flags, "--augment", "none", "--out", tmp_path)
    assert metric(tmp_path, "wer") == [0.18, 0.2, 0.2, 0.15, 0.16]
    assert metric(tmp_path, "by_head")[0][head] == {"wer": 0.97, "cer": 0.97}
    best = {"step": 4, "wer": 0.15, "cer": 0.15}
    assert read_lines(tmp_path / "result.json") == [{"status": "finished", "step": 5, "best": best}]
    assert transcribe.load(tmp_path).recogniser.mode == head
    assert transcribe.load(tmp_path, mode="ctc").recogniser.mode == "ctc"
    capsys.readouterr()
    compare.main([str(tmp_path), "--json"])
    assert json.loads(capsys.readouterr().out)["groups"][0]["mean"] == 0.15


@pytest.mark.parametrize("head", ["attention", "transducer"])
def test_a_head_that_has_not_learnt_is_named_and_not_used(trained, speech, tmp_path, capsys, head):
    flags = ["--train", speech[0], "--valid", speech[1], "--init", trained, "--head", head]
    train(*flags, "--max-steps", 1, "--lr", 1e-9, "--out", tmp_path)
    [scores] = metric(tmp_path, "by_head")
    assert scores["ctc"]["wer"] == metric(tmp_path, "wer")[0] == min(metric(trained, "wer"))
    assert (
        scores[head]["wer"] > 0.9 and f"the {head} head has not learnt" in capsys.readouterr().err
    )
    assert transcribe.load(tmp_path).recogniser.mode == "ctc"


def test_a_released_checkpoint_keeps_its_default_head():
    assert transcribe.load(ROOT / "tests/kept/3/run").recogniser.mode == "ctc"
    for name in "tdt-decoder.pt", "tdt-exported":
        assert checkpoint.load(ROOT / "tests/kept/3" / name).by_head["published"]["wer"] == 0


def test_the_usual_settings_act(small, tmp_path):
    def losses(*flags):
        out = tmp_path / "-".join(map(str, ["run", *flags]))
        train(*small, *QUICK, "--head", "attention", "--max-steps", 2, "--out", out, *flags)
        return [metric(out, name) for name in ("ctc_loss", "decoder_loss")]

    ctc, decoder = losses()
    first = [each[0] for each in losses("--ctc-weight", 0.3)]
    assert first == pytest.approx([0.6 * ctc[0], 1.4 * decoder[0]])
    assert losses("--label-smoothing", 0)[1][0] != decoder[0]
    for flags in ["--weight-decay", 20], ["--max-grad-norm", 1e-9]:
        found = losses(*flags)[0]
        assert found[0] == ctc[0] and found[1] != ctc[1]
    with pytest.raises(UserError, match="--ctc-weight is for a second --head"):
        train(*small, "--ctc-weight", 0.3, "--out", tmp_path / "plain")


@pytest.fixture(scope="module")
def two(speech, tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("two"), rows_of(speech[0])
    return write_lines(folder / "a.jsonl", rows[:20]), write_lines(folder / "b.jsonl", rows[20:])


@given(st.lists(st.sampled_from([0.25, 0.5, 1, 1.5, 3]), min_size=2, max_size=2))
def test_epochs_pass_over_each_utterance_as_often_as_its_weight(two, weights):
    rows = manifest.everything(open_corpus(two))
    sampler = data.BucketSampler(rows, 8, augment.parse(["speed"]), 0, WeightedIds(rows, weights))
    orders = [sampler.epoch(epoch).order for epoch in range(4)]
    assert all(len(set(order)) == len(order) for order in orders)  # so each pass has its own draws
    counts = np.bincount(np.concatenate(orders) % 60)
    assert counts.tolist() == [4 * weights[0]] * 20 + [4 * weights[1]] * 40
    assert all(abs(len(order) - 20 * weights[0] - 40 * weights[1]) <= 3 for order in orders)


def test_with_weights_ranks_and_resuming_change_nothing_and_the_held_out_stay_out(
    two, tmp_path, capsys
):
    flags = [*QUICK, "--train", *two, "--train-weights", 3, 0.5, "--batch-seconds", 30]
    flags += ["--epochs", 1, "--save-every", 2, "--augment", "speed", "join[p=0.5]"]
    whole, paths = tmp_path / "whole", Counter()
    with pytest.MonkeyPatch.context() as patch:
        on_each_step(patch, lambda _, some: paths.update(
            x["audio_filepath"] for batch in some for x in batch.metadata if x
        ))  # fmt: skip
        train(*flags, "--out", whole)
    assert re.search(r"7\d.\d% of an epoch: a.jsonl", capsys.readouterr().err)
    valid = read_lines(whole / "valid.jsonl")
    assert set(paths.values()) == {1, 3} and not any(paths[x["audio_filepath"]] for x in valid)
    assert {row["manifest"] for row in valid} == {"a.jsonl", "b.jsonl"}
    again = shutil.copytree(whole, tmp_path / "again", ignore=shutil.ignore_patterns("last.pt"))
    train(*flags, "--out", again)
    for name in "loss", "audio_hours":
        assert metric(again, name) == metric(whole, name)
    assert metric(again, "seconds")[0] > 0 and metric(again, "seconds") == sorted(
        metric(again, "seconds")
    )
    run("train.py", *flags, "--out", tmp_path / "two", ranks=2)
    assert metric(tmp_path / "two", "loss") == pytest.approx(metric(whole, "loss"), rel=1e-3)
    with pytest.raises(UserError, match="has 1 numbers, and --train 2 paths"):
        train(*QUICK, "--train", *two, "--train-weights", 3, "--out", tmp_path / "wrong")


def test_defaults_follow_the_distinct_audio(speech, tmp_path, capsys):
    def summary(times):
        train("--train", *[speech[0]] * times, "--out", tmp_path, "--dry-run", "--max-steps", 9)
        return re.findall(r"^(?:model|text|length) .*", capsys.readouterr().err, re.M)

    assert summary(200) == summary(1)


def test_each_validation_set_has_its_score(trained, small, speech, tmp_path, capsys):
    rows = rows_of(speech[1])
    sets = [write_lines(tmp_path / "right.jsonl", rows[:6])]
    sets += [write_lines(tmp_path / "wrong.jsonl", [x | {"text": "zebra"} for x in rows[6:]])]
    result, out = decoded(capsys, trained, *sets)
    alone = {path.name: decoded(capsys, trained, path)[0]["wer"] for path in sets}
    assert {name: x["wer"] for name, x in result["by_manifest"].items()} == alone
    assert alone["right.jsonl"] < result["wer"] < alone["wrong.jsonl"] and "wrong.jsonl\n" in out
    flags = [*small[:2], "--valid", *sets, "--init", trained, "--max-steps", 1]
    train(*flags, "--out", tmp_path / "run")
    assert metric(tmp_path / "run", "by_manifest")[0] == result["by_manifest"]


def on_two_machines(tmp_path, flags, own):
    """Each rank's status, and all their errors. `own` has each one's further flags."""
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    for name in "out", "err":
        (tmp_path / name).touch()
    processes = [
        forked(
            str(ROOT / "train.py"), list(map(str, [*flags, *more])), tmp_path,
            environment | {"WORLD_SIZE": "2", "RANK": str(rank)}, tmp_path,
        )
        for rank, more in enumerate(own)
    ]  # fmt: skip
    for process in processes:
        process.join(120)
        process.kill()
    return [process.exitcode for process in processes], (tmp_path / "err").read_text()


@pytest.mark.skipif(os.name != "posix", reason="it forks")
@pytest.mark.parametrize("difference", ["", "--lr", "the size", "the transcripts", "--out"])
def test_machines_that_differ_are_refused_and_others_need_no_local_rank(
    speech, tmp_path, difference
):
    rows = rows_of(speech[1])
    rows = {"the size": rows[1:], "the transcripts": [rows[0] | {"text": "go"}, *rows[1:]]}.get(
        difference, rows
    )
    second = ["--train", write_lines(tmp_path / "copy.jsonl", rows)]
    second += {"--lr": ["--lr", 0.1], "--out": ["--out", "elsewhere"]}.get(difference, [])
    flags = [*QUICK, "--max-steps", 1, "--out", "run"]
    statuses, err = on_two_machines(tmp_path, flags, [["--train", speech[1]], second])
    if not difference:
        assert statuses == [0, 0] and len(metric(tmp_path / "run", "rows_by_rank")[0]) == 2
    else:
        message = (
            "not every machine" if difference == "--out" else f"differ in {difference}.*rank 1 on"
        )
        assert statuses == [2, 2] and re.search(message, err) and not list(tmp_path.rglob("*.pt"))


@given(st.permutations([*Config.augment, "volume[p=0]", "noise[snr=5~5]"]), st.integers(0, 11))
def test_an_entrys_draws_do_not_depend_on_the_others(texts, left_out):
    def draws(texts):
        keys, entries = augment.hash_keys(0, 0, np.arange(20)), augment.parse(texts)
        return {x.name: str(augment.draw_entry(x, keys, 1)) for x in entries if x.name != "noise"}

    fewer = texts[:left_out] + texts[left_out + 1 :]
    assert draws(fewer).items() <= draws([*Config.augment, "volume[p=0]"]).items()
    slots = [entry.slot for entry in augment.parse(texts)]
    assert len(set(slots)) == len(slots)
    reordered = parse_entries(texts, dict(reversed(augment.EFFECTS.items())), DOMAINS)
    assert [entry.slot for entry in reordered] == slots  # so a fork may add an effect anywhere


def test_a_run_gives_each_effects_cost_and_the_measuring_changes_no_loss(small, tmp_path, capsys):
    flags = [*small, *QUICK, "--batch-seconds", 4, "--max-steps", 51, "--augment"]
    flags += ["speed", "dropout", "room[p=0]", "join"]
    train(*flags, "--out", tmp_path / "a")
    line, joins = re.findall("^cost .*", capsys.readouterr().err, re.M)
    assert (
        set(re.findall(r"(\w+) [\d.]+%", line)) == {"speed", "dropout", "room"} and "join" in joins
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Costs, "end_step", lambda *_: None)
        train(*flags, "--out", tmp_path / "b")
    assert metric(tmp_path / "a", "loss") == metric(tmp_path / "b", "loss")


def test_compare_names_the_entry_that_differs(small, tmp_path, capsys):
    for name, entries in ("all", Config.augment), ("less", Config.augment[1:]):
        train(*small, *QUICK, "--max-steps", 1, "--augment", *entries, "--out", tmp_path / name)
    capsys.readouterr()
    runs = [str(tmp_path / name) for name in ("all", "less")]
    compare.main(runs)
    out = capsys.readouterr().out
    assert "without speed" in out and "specaugment" not in out
    compare.main([*runs, "--json"])
    _, less = json.loads(capsys.readouterr().out)["groups"]
    assert less["settings"] == {"--augment": "without speed"} and less["interval"] is None


def test_result_json_says_how_a_run_ended_and_spares_a_users_own(small, tmp_path):
    def result_after(action):
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(ZeroDivisionError):
            on_each_step(patch, lambda *_: action())
            train(*small, *QUICK, "--max-steps", 3, "--out", tmp_path)
        return read_lines(tmp_path / "result.json")[0]

    (tmp_path / "result.json").write_text("mine")
    stopped = result_after(lambda: signal.raise_signal(signal.SIGTERM))
    assert stopped == {"status": "stopped", "step": 1, "best": None}
    assert result_after(lambda: 1 / 0)["status"] == "failed"
    seen = []
    last = result_after(lambda: seen.append(read_lines(tmp_path / "result.json")[0]["status"]))
    assert seen == ["running"] * 2 and (last["status"], last["best"]["step"]) == ("finished", 3)
    assert (tmp_path / "result-earlier.json").read_text() == "mine"
