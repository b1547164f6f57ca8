import itertools
import multiprocessing
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import metric, train, write_lines, write_tone
from hypothesis import given
from hypothesis import strategies as st

import audio
import augment
import checkpoint
from config import Config
from console import UserError
from data import History, Marks, Plan, Training, choose_edges, loading, mark
from extras.corpus_tools.windows import WindowedPlan
from manifest import everything, open_index
from model import Encoder, Framing, Model
from monitor import waste
from text import Normalizer, train_tokenizer

CPU = torch.device("cpu")
LETTERS = train_tokenizer(["a b"], "ab", "char", 0, Normalizer())


def plan_for(folder, rows, entries=("speed",), batch_seconds=30, seed=0):
    index = open_index([write_lines(Path(folder) / "m.jsonl", rows)])
    return Plan(everything(index), augment.parse(entries), seed, batch_seconds)


def dataset_of(plan, most_rows=None):
    return Training(
        plan, LETTERS, Framing(640), most_rows or plan.batch_sizes, Marks(History().heard)
    )


def silent(durations):
    return [
        {"audio_filepath": "a.wav", "duration": float(seconds), "text": "a"}
        for seconds in durations
    ]


def one_epoch(plan, epoch=0):
    return list(itertools.takewhile(lambda update: update.epoch == epoch, plan.updates(epoch, 0)))


@given(st.lists(st.integers(1, 12), min_size=1, max_size=30), st.integers(1, 4))
def test_edges_leave_the_least_padding(eighths, most):
    frames = 8 * np.array(eighths)

    def padded(edges):
        return np.array(edges)[np.searchsorted(edges, frames)].sum()

    edges = choose_edges(frames, 96, most)
    inner = itertools.combinations(range(8, 96, 8), len(edges) - 1)
    assert len(edges) <= most and edges[-1] == 96
    assert padded(edges) == min(padded([*others, 96]) for others in inner)


@given(
    st.lists(st.floats(0.1, 60), min_size=1, max_size=200),
    st.floats(1, 400),
    st.integers(0, 5),
    st.sampled_from(
        [
            ["none"],
            ["speed"],
            ["join[p=0:1]", "speed", "pause"],
            ["tempo[factor=1:0.3~0.9]", "speed[factor=0.7~0.4]", "tempo"],
        ]
    ),
)
def test_an_epoch_has_every_row_once_within_its_buckets_shape(
    durations, batch_seconds, epoch, entries
):
    with tempfile.TemporaryDirectory() as folder:
        plan = plan_for(folder, silent(durations), entries, batch_seconds)
    plan.ramp_epochs = 5
    updates = one_epoch(plan, epoch)
    assert sorted(np.concatenate([update.rows for update in updates])) == list(
        range(len(durations))
    )
    assert len(plan.edges) <= max(1, sum(durations) / batch_seconds / 4)
    for update in updates:
        assert 0 < len(update.rows) <= plan.batch_sizes[update.bucket]
        assert plan.frames(update.rows, epoch, plan.clock(epoch)).max() <= plan.edges[update.bucket]


def test_epochs_and_seeds_differ_and_a_position_is_two_integers(tmp_path):
    rows = silent(np.random.default_rng(0).uniform(1, 9, 300))
    plan, same, other = (plan_for(tmp_path, rows, seed=seed) for seed in (0, 0, 1))

    def members(updates):
        return [frozenset(update.rows) for update in updates]

    first = members(one_epoch(plan))
    assert len(set(first) & set(members(one_epoch(plan, 1)))) < len(first) / 10
    assert first != members(one_epoch(other))
    assert members(itertools.islice(same.updates(0, 7), 90)) == members(
        itertools.islice(plan.updates(0, 0), 7, 97)
    )
    assert (plan.frames(plan.rows, 0, 0) != plan.frames(plan.rows, 1, 0)).mean() > 0.9


def test_short_clips_do_not_spill_into_the_bucket_of_a_very_long_one(tmp_path):
    plan = plan_for(tmp_path, silent([2] * 333 + [120]))
    assert sum(plan.edges[update.bucket] > 1000 for update in one_epoch(plan)) == 1


def test_padding_on_real_durations(tmp_path, real):
    durations = np.loadtxt(real("librispeech/train-clean-100_durations.txt"))
    plan = plan_for(tmp_path, silent(durations), batch_seconds=320)
    assert waste(dataset_of(plan))[1] <= 0.04
    assert len(one_epoch(plan, 3)) == pytest.approx(len(one_epoch(plan)), rel=0.01)


def tones(folder, texts, seconds=1.0):
    """Rows whose sounds all differ, in one bucket."""
    paths = [write_tone(folder / f"{n}.wav", seconds, 300 + 97 * n) for n in range(len(texts))]
    return [
        {"audio_filepath": str(path), "duration": seconds, "text": text}
        for path, text in zip(paths, texts, strict=True)
    ]


def test_a_joined_row_has_both_sounds_and_both_texts(tmp_path):
    texts = ["a", "b", "ab", "ba a", "", "bb"]
    plan = plan_for(tmp_path, tones(tmp_path, texts), ["join"])
    plan.ramp_epochs = 1
    update, batch = dataset_of(plan)[next(plan.updates(1, 0))]
    partners = plan.partners(batch.rows, 1, 1)
    assert batch.partner_marks.keys() == set(partners.tolist())
    assert update.seconds == pytest.approx(2 * len(batch.rows), abs=0.1)
    for place, pair in enumerate(zip(batch.rows, partners, strict=True)):
        assert batch.waves[place].equal(torch.cat([audio.read(plan.index[n].clip) for n in pair]))
        tokens = batch.tokens[place, : batch.token_lengths[place]].tolist()
        assert tokens == LETTERS.encode(" ".join(texts[n] for n in pair))


def test_only_near_rows_that_train_are_joined_and_only_up_to_the_limit(tmp_path):
    durations = np.random.default_rng(0).uniform(1, 9, 900)
    rows = everything(open_index([write_lines(tmp_path / "m.jsonl", silent(durations))]))
    plan = Plan(rows.where(rows.rows % 3 > 0), augment.parse(["join"]), 0, 30)
    partners = plan.partners(plan.rows, 0, 1)
    firsts, seconds = plan.rows[partners >= 0], partners[partners >= 0]
    assert len(firsts) > 100 and (seconds % 3 > 0).all() and ((seconds - firsts) % 900 <= 12).all()
    assert 7.9 < max(durations[firsts] + durations[seconds]) <= 8
    assert (plan.partners(plan.rows, 1, 1) != partners).mean() > 0.2


def test_the_printed_length_allows_for_joins(small, tmp_path, capsys):
    flags = ["--batch-seconds", 8, "--epochs", 5, "--augment-ramp", 5, "--valid-every", 1000]
    train(*small, *flags, "--augment", Config.augment[-1], "--out", tmp_path)
    printed = int(re.search(r"about (\d+) updates", capsys.readouterr().err)[1])
    epochs = metric(tmp_path, "epoch")
    assert epochs.count(5) > 1.15 * epochs.count(1)
    assert printed == pytest.approx(len(epochs), rel=0.15)


@pytest.mark.parametrize("fault", ["gone", "held out", "too much text"])
def test_a_partner_that_may_not_train_is_not_joined_and_blames_no_other_row(tmp_path, fault):
    rows = tones(tmp_path, ["ab" * 20 if fault == "too much text" else "b", "a", "a", "a"])
    plan = plan_for(tmp_path, rows, ["join"])
    dataset, plan.ramp_epochs = dataset_of(plan), 1
    if fault == "gone":
        (tmp_path / "0.wav").unlink()
    if fault == "held out":
        dataset.held = Marks(mark(plan.index[0], audio.read(plan.index[0].clip))[None])
    updates = list(itertools.islice(plan.updates(1, 0), 8))
    assert any(0 in plan.partners(x.rows[x.rows > 0], x.epoch, 1) for x in updates)
    for _, batch in map(dataset.__getitem__, updates):
        assert batch.problems.keys() == {0} and 0 not in batch.partner_marks
        assert LETTERS.encode("b")[-1] not in batch.tokens


def test_a_row_that_was_only_a_partner_counts_as_heard(small, tmp_path):
    def heard(entry):
        train(*small, "--max-steps", 1, "--augment", entry, "--out", tmp_path / entry)
        (rows,) = metric(tmp_path / entry, "rows_by_rank")[0]
        return checkpoint.load(tmp_path / entry).history.heard.any(1).sum() - rows

    assert heard("speed") == 0 and heard("join") > 0


def only_part(plan):
    return dataset_of(plan)[next(plan.updates(0, 0))][1]


@pytest.mark.parametrize(
    ("frames", "entries", "fits"),
    [
        (7, ["none"], False),
        (8, ["none"], True),
        (8, ["speed[factor=1.5]"], False),
        (12, ["speed[factor=1.5]"], True),
    ],
)
def test_a_transcript_that_cannot_fit_is_set_aside_and_counted(tmp_path, frames, entries, fits):
    """The tokens are a word's start and a a a a, which take 8 frames."""
    seconds = frames * 0.04 - 0.01
    write_tone(tmp_path / "a.wav", seconds)
    part = only_part(
        plan_for(
            tmp_path, [{"audio_filepath": "a.wav", "duration": seconds, "text": "aaaa"}], entries
        )
    )
    assert (part.weights.tolist(), list(part.problems)) == (([1.0], []) if fits else ([0.0], [0]))
    model = Model(Encoder("conformer", 1, 16, 4), len(LETTERS))
    _, losses = model(*part[:4], part.augmented)
    loss = losses["ctc"] @ part.weights
    assert loss.isfinite() and (loss > 0) == fits


@pytest.mark.parametrize("name", ["speed", "tempo"])
def test_fast_speech_is_not_sped_up_out_of_its_frames(tmp_path, name):
    write_tone(tmp_path / "a.wav", 2)
    rows = [{"audio_filepath": "a.wav", "duration": 2, "text": "ab" * 17}, *silent([2])]
    plan = plan_for(tmp_path, rows, [f"{name}[factor=2]"])
    assert plan.frames(plan.rows, 0, 0).tolist() == pytest.approx([171, 101], abs=1)
    assert only_part(plan).problems == {}


def test_a_duration_that_was_rounded_down_loses_no_speech(tmp_path):
    write_tone(tmp_path / "a.wav", 1.24)
    part = only_part(plan_for(tmp_path, silent([1]), ["none"]))
    assert part.weights.tolist() == [1] and part.sample_lengths[0] < part.edge * 160
    crossings = part.waves[0, 20:-20].sign().diff().count_nonzero()
    assert crossings == pytest.approx(2 * 1240, rel=0.01)  # every cycle of the tone is still there


def test_workers_change_nothing_and_shapes_are_fixed(speech):
    index = open_index([speech[0]])
    entries = augment.parse(["speed", "tempo[factor=1~0.5]", "specaugment", "add"])
    plan = Plan(everything(index), entries, 0, 8)
    dataset, seen = dataset_of(plan, [2] * len(plan.edges)), []
    for workers in 0, 2:
        with loading(dataset, one_epoch(plan), workers, CPU) as batches:
            seen.append(
                [
                    Encoder.features(part.waves, part.sample_lengths, part.augmented)[0]
                    for _, parts in map(dataset.in_parts, batches)
                    for part in parts
                ]
            )
    assert all(a.equal(b) for a, b in zip(*seen, strict=True))
    assert len({features.shape for features in seen[0]}) <= len(plan.edges)


def test_a_lack_of_shared_memory_is_an_error_not_a_hang(tmp_path, monkeypatch):
    def full(tensor):
        raise RuntimeError("No space left on device")

    monkeypatch.setattr(torch.Tensor, "share_memory_", full)
    if multiprocessing.get_start_method() != "fork":
        pytest.skip("the worker must inherit the fault")
    plan = plan_for(tmp_path, silent([1]))
    with (
        loading(dataset_of(plan, [1]), plan.updates(0, 0), 1, CPU) as batches,
        pytest.raises(UserError, match="--shm-size"),
    ):
        next(batches)


def test_a_shard_window_keeps_to_a_few_tars_at_a_time(tmp_path):
    durations = np.random.default_rng(0).uniform(1, 5, 6000)
    rows = [
        row | {"audio_filepath": f"{n % 20}.tar", "byte_size": 9}
        for n, row in enumerate(silent(durations))
    ]
    plan = WindowedPlan(plan_for(tmp_path, rows, batch_seconds=12), 4)
    updates = one_epoch(plan)
    assert sorted(np.concatenate([update.rows for update in updates])) == list(range(6000))
    windows = [plan.windows(update.rows[-1:], 0)[0] for update in updates]
    assert windows == sorted(windows) and len(set(windows)) == 5
    inside = [
        plan.index[row].path in tars[:4]
        for update, tars in zip(updates, map(plan.tars_from, updates), strict=True)
        for row in update.rows
    ]
    assert np.mean(inside) > 0.95
    assert plan.tars_from(updates[0]) != plan.tars_from(next(plan.updates(1, 0)))


def test_the_other_view_is_the_same_audio_frame_for_frame_with_other_masks(speech):
    entries = ["speed", "overload[p=0.1]", "room[p=0.3]", "pause[p=0.25]", "noise", "specaugment"]
    plan = Plan(everything(open_index([speech[0]])), augment.parse(entries), 0, 2000)
    batch = only_part(plan)
    assert len(batch.rows) == 60 and (batch.draws.speeds[3] < 100).sum() > 5  # with a pause
    (one, lengths), (other, other_lengths), (again, _) = (
        Encoder.features(view.waves, view.sample_lengths, view.augmented)
        for view in (batch, batch.other_view(), batch)
    )
    assert lengths.equal(other_lengths) and one.equal(again)
    in_both = (one != 0) & (other != 0)
    assert one[in_both].equal(other[in_both]) and in_both.sum() > 0.6 * 80 * lengths.sum()
    assert ((one == 0) != (other == 0)).flatten(1).any(1).float().mean() > 0.9


def test_the_rows_that_become_music_are_those_that_lose_their_text(tmp_path):
    row = {"audio_filepath": str(write_tone(tmp_path / "a.wav", 1)), "text": "a b"}
    plan = plan_for(tmp_path, [row] * 24, ["music[p=0.5]"])
    _, batch = dataset_of(plan)[next(plan.updates(0, 0))]
    power, lengths = torch.ones(len(batch.waves), 101, 257), torch.full((len(batch.waves),), 101)
    is_music = (batch.augmented("spectrogram", power, lengths)[0][:, :101] != 1).any(2).any(1)
    assert 4 < is_music.sum() < 20 and is_music.equal(batch.token_lengths == 0)
