import itertools
import multiprocessing
import re
import tempfile
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import metric, train, write_lines, write_tone
from hypothesis import given
from hypothesis import strategies as st

import audio
import augment
from buckets import choose_boundaries
from config import Config
from console import UserError
from data import BucketSampler, TrainingSet
from extras.shard_windows import WindowedSampler
from harness import checkpoint, workers
from harness.corpus import open_corpus
from harness.fingerprints import FingerprintSet, fingerprint
from harness.hold_out import load_unless_held_out
from harness.summary import waste
from manifest import everything
from model import Encoder, Framing, Model
from text import Normalizer, train_tokenizer

CPU = torch.device("cpu")
LETTERS = train_tokenizer(["a b"], "ab", "char", 0, Normalizer())


def sampler_for(folder, rows, entries=("speed",), batch_seconds=30, seed=0):
    index = open_corpus([write_lines(Path(folder) / "m.jsonl", rows)])
    return BucketSampler(everything(index), batch_seconds, augment.parse(entries), seed)


def dataset_of(sampler, limits=(), held_out=np.zeros((0, 6), np.int32)):  # noqa: B008
    load = partial(load_unless_held_out, held_out=FingerprintSet(held_out))
    return TrainingSet(sampler, LETTERS, Framing(640), limits, load)


def silent(durations):
    return [
        {"audio_filepath": "a.wav", "duration": float(seconds), "text": "a"}
        for seconds in durations
    ]


def one_epoch(sampler, epoch=0):
    return list(
        itertools.takewhile(
            lambda global_batch: global_batch.epoch == epoch, sampler.batches(epoch, 0)
        )
    )


@given(st.lists(st.integers(1, 12), min_size=1, max_size=30), st.integers(1, 4))
def test_edges_leave_the_least_padding(eighths, most):
    frames = 8 * np.array(eighths)

    def padded(boundaries):
        return np.array(boundaries)[np.searchsorted(boundaries, frames)].sum()

    boundaries = choose_boundaries(frames, 96, most)
    inner = itertools.combinations(range(8, 96, 8), len(boundaries) - 1)
    assert len(boundaries) <= most and boundaries[-1] == 96
    assert padded(boundaries) == min(padded([*others, 96]) for others in inner)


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
        sampler = sampler_for(folder, silent(durations), entries, batch_seconds)
    sampler.ramp_epochs = 5
    global_batches = one_epoch(sampler, epoch)
    assert sorted(np.concatenate([global_batch.ids for global_batch in global_batches])) == list(
        range(len(durations))
    )
    assert len(sampler.boundaries) <= max(1, sum(durations) / batch_seconds / 4)
    for global_batch in global_batches:
        assert 0 < len(global_batch.ids) <= sampler.batch_sizes[global_batch.bucket]
        assert (
            sampler.frames(global_batch.ids, epoch, sampler.clock(epoch)).max()
            <= sampler.boundaries[global_batch.bucket]
        )


def test_epochs_and_seeds_differ_and_a_position_is_two_integers(tmp_path):
    rows = silent(np.random.default_rng(0).uniform(1, 9, 300))
    sampler, same, other = (sampler_for(tmp_path, rows, seed=seed) for seed in (0, 0, 1))

    def members(global_batches):
        return [frozenset(global_batch.ids) for global_batch in global_batches]

    first = members(one_epoch(sampler))
    assert len(set(first) & set(members(one_epoch(sampler, 1)))) < len(first) / 10
    assert first != members(one_epoch(other))
    assert members(itertools.islice(same.batches(0, 7), 90)) == members(
        itertools.islice(sampler.batches(0, 0), 7, 97)
    )
    assert (sampler.frames(sampler.ids, 0, 0) != sampler.frames(sampler.ids, 1, 0)).mean() > 0.9


def test_short_clips_do_not_spill_into_the_bucket_of_a_very_long_one(tmp_path):
    sampler = sampler_for(tmp_path, silent([2] * 333 + [120]))
    assert (
        sum(sampler.boundaries[global_batch.bucket] > 1000 for global_batch in one_epoch(sampler))
        == 1
    )


def test_padding_on_real_durations(tmp_path, real):
    durations = np.loadtxt(real("librispeech/train-clean-100_durations.txt"))
    sampler = sampler_for(tmp_path, silent(durations), batch_seconds=320)
    assert waste(dataset_of(sampler))[1] <= 0.04
    assert len(one_epoch(sampler, 3)) == pytest.approx(len(one_epoch(sampler)), rel=0.01)


def tones(folder, texts, seconds=1.0):
    """Utterances whose sounds all differ, in one bucket."""
    paths = [write_tone(folder / f"{n}.wav", seconds, 300 + 97 * n) for n in range(len(texts))]
    return [
        {"audio_filepath": str(path), "duration": seconds, "text": text}
        for path, text in zip(paths, texts, strict=True)
    ]


def test_a_joined_row_has_both_sounds_and_both_texts(tmp_path):
    texts = ["a", "b", "ab", "ba a", "", "bb"]
    sampler = sampler_for(tmp_path, tones(tmp_path, texts), ["join"])
    sampler.ramp_epochs = 1
    batch = dataset_of(sampler)[global_batch := next(sampler.batches(1, 0))]
    partners = sampler.partners(global_batch.ids, 1, 1)
    assert batch.partners.keys() == set(partners.tolist())
    assert global_batch.seconds == pytest.approx(2 * len(batch.ids), abs=0.1)
    for place, pair in enumerate(zip(batch.ids, partners, strict=True)):
        assert batch.waves[place].equal(
            torch.cat([audio.read(sampler.index[n].clip) for n in pair])
        )
        tokens = batch.tokens[place, : batch.token_lengths[place]].tolist()
        assert tokens == LETTERS.encode(" ".join(texts[n] for n in pair))


def test_only_near_rows_that_train_are_joined_and_only_up_to_the_limit(tmp_path):
    durations = np.random.default_rng(0).uniform(1, 9, 900)
    rows = everything(open_corpus([write_lines(tmp_path / "m.jsonl", silent(durations))]))
    sampler = BucketSampler(rows.where(rows.ids % 3 > 0), 30, augment.parse(["join"]), 0)
    partners = sampler.partners(sampler.ids, 0, 1)
    firsts, seconds = sampler.ids[partners >= 0], partners[partners >= 0]
    assert len(firsts) > 100 and (seconds % 3 > 0).all() and ((seconds - firsts) % 900 <= 12).all()
    assert 7.9 < max(durations[firsts] + durations[seconds]) <= 8
    assert (sampler.partners(sampler.ids, 1, 1) != partners).mean() > 0.2


def test_the_printed_length_allows_for_joins(small, tmp_path, capsys):
    flags = ["--batch-seconds", 8, "--epochs", 5, "--augment-ramp", 5, "--valid-every", 1000]
    train(*small, *flags, "--augment", Config.augment[-1], "--out", tmp_path)
    printed = int(re.search(r"about (\d+) steps", capsys.readouterr().err)[1])
    epochs = metric(tmp_path, "epoch")
    assert epochs.count(5) > 1.15 * epochs.count(1)
    assert printed == pytest.approx(len(epochs), rel=0.15)


@pytest.mark.parametrize("fault", ["gone", "held out", "too much text"])
def test_a_partner_that_may_not_train_is_not_joined_and_blames_no_other_row(tmp_path, fault):
    rows = tones(tmp_path, ["ab" * 20 if fault == "too much text" else "b", "a", "a", "a"])
    sampler = sampler_for(tmp_path, rows, ["join"])
    dataset, sampler.ramp_epochs = dataset_of(sampler), 1
    if fault == "gone":
        (tmp_path / "0.wav").unlink()
    if fault == "held out":
        dataset = dataset_of(
            sampler, held_out=fingerprint(sampler.index[0], audio.read(sampler.index[0].clip))[None]
        )
    global_batches = list(itertools.islice(sampler.batches(1, 0), 8))
    assert any(0 in sampler.partners(x.ids[x.ids > 0], x.epoch, 1) for x in global_batches)
    for batch in map(dataset.__getitem__, global_batches):
        assert list(compress(batch.ids, batch.problems)) == [0] and 0 not in batch.partners
        assert LETTERS.encode("b")[-1] not in batch.tokens


def test_a_row_that_was_only_a_partner_counts_as_trained_on(small, tmp_path):
    def output(entry):
        train(*small, "--max-steps", 1, "--augment", entry, "--out", tmp_path / entry)
        (rows,) = metric(tmp_path / entry, "rows_by_rank")[0]
        return checkpoint.load(tmp_path / entry).history.trained_on.any(1).sum() - rows

    assert output("speed") == 0 and output("join") > 0


def only_part(sampler):
    return dataset_of(sampler)[next(sampler.batches())]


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
        sampler_for(
            tmp_path, [{"audio_filepath": "a.wav", "duration": seconds, "text": "aaaa"}], entries
        )
    )
    assert (part.weights.tolist(), list(compress(part.ids, part.problems))) == (
        ([1.0], []) if fits else ([0.0], [0])
    )
    model = Model(Encoder("conformer", 1, 16, 4), len(LETTERS))
    _, losses = model(
        part.waves, part.sample_lengths, part.tokens, part.token_lengths, part.augment
    )
    loss = losses["ctc"] @ part.weights
    assert loss.isfinite() and (loss > 0) == fits


@pytest.mark.parametrize("name", ["speed", "tempo"])
def test_fast_speech_is_not_sped_up_out_of_its_frames(tmp_path, name):
    write_tone(tmp_path / "a.wav", 2)
    rows = [{"audio_filepath": "a.wav", "duration": 2, "text": "ab" * 17}, *silent([2])]
    sampler = sampler_for(tmp_path, rows, [f"{name}[factor=2]"])
    assert sampler.frames(sampler.ids, 0, 0).tolist() == pytest.approx([171, 101], abs=1)
    assert not any(only_part(sampler).problems)


def test_a_duration_that_was_rounded_down_loses_no_speech(tmp_path):
    write_tone(tmp_path / "a.wav", 1.24)
    part = only_part(sampler_for(tmp_path, silent([1]), ["none"]))
    assert part.weights.tolist() == [1] and part.sample_lengths[0] < part.boundary * 160
    crossings = part.waves[0, 20:-20].sign().diff().count_nonzero()
    assert crossings == pytest.approx(2 * 1240, rel=0.01)  # every cycle of the tone is still there


def test_workers_change_nothing_and_shapes_are_fixed(speech):
    index = open_corpus([speech[0]])
    entries = augment.parse(["speed", "tempo[factor=1~0.5]", "specaugment", "add"])
    sampler = BucketSampler(everything(index), 8, entries, 0)
    dataset, seen = dataset_of(sampler, [2] * len(sampler.boundaries)), []
    for count in 0, 2:
        with workers.load(dataset, one_epoch(sampler), count, CPU) as batches:
            seen.append(
                [
                    Encoder.features(part.waves, part.sample_lengths, part.augment)[0]
                    for parts in map(dataset.micro_batches, batches)
                    for part in parts
                ]
            )
    assert all(a.equal(b) for a, b in zip(*seen, strict=True))
    assert len({features.shape for features in seen[0]}) <= len(sampler.boundaries)


def test_a_lack_of_shared_memory_is_an_error_not_a_hang(tmp_path, monkeypatch):
    def full(tensor):
        raise RuntimeError("No space left on device")

    monkeypatch.setattr(torch.Tensor, "share_memory_", full)
    if multiprocessing.get_start_method() != "fork":
        pytest.skip("the worker must inherit the fault")
    sampler = sampler_for(tmp_path, silent([1]))
    with (
        workers.load(dataset_of(sampler, [1]), sampler.batches(0, 0), 1, CPU) as batches,
        pytest.raises(UserError, match="--shm-size"),
    ):
        next(batches)


def test_a_shard_window_keeps_to_a_few_tars_at_a_time(tmp_path):
    durations = np.random.default_rng(0).uniform(1, 5, 6000)
    rows = [
        row | {"audio_filepath": f"{n % 20}.tar", "byte_size": 9}
        for n, row in enumerate(silent(durations))
    ]
    sampler = WindowedSampler(sampler_for(tmp_path, rows, batch_seconds=12), 4)
    global_batches = one_epoch(sampler)
    assert sorted(np.concatenate([global_batch.ids for global_batch in global_batches])) == list(
        range(6000)
    )
    windows = [sampler.windows(global_batch.ids[-1:], 0)[0] for global_batch in global_batches]
    assert windows == sorted(windows) and len(set(windows)) == 5
    inside = [
        sampler.index[row].path in tars[:4]
        for global_batch, tars in zip(
            global_batches, map(sampler.tars_from, global_batches), strict=True
        )
        for row in global_batch.ids
    ]
    assert np.mean(inside) > 0.95
    assert sampler.tars_from(global_batches[0]) != sampler.tars_from(next(sampler.batches(1, 0)))


def test_the_other_view_is_the_same_audio_frame_for_frame_with_other_masks(speech):
    entries = ["speed", "overload[p=0.1]", "room[p=0.3]", "pause[p=0.25]", "noise", "specaugment"]
    sampler = BucketSampler(everything(open_corpus([speech[0]])), 2000, augment.parse(entries), 0)
    batch = only_part(sampler)
    [pause] = augment.parse(["pause"])
    assert len(batch.ids) == 60 and (batch.draws.speeds[pause.slot] < 100).sum() > 5
    (one, lengths), (other, other_lengths), (again, _) = (
        Encoder.features(view.waves, view.sample_lengths, view.augment)
        for view in (batch, batch.other_view(), batch)
    )
    assert lengths.equal(other_lengths) and one.equal(again)
    in_both = (one != 0) & (other != 0)
    assert one[in_both].equal(other[in_both]) and in_both.sum() > 0.6 * 80 * lengths.sum()
    assert ((one == 0) != (other == 0)).flatten(1).any(1).float().mean() > 0.9


def test_the_rows_that_become_music_are_those_that_lose_their_text(tmp_path):
    row = {"audio_filepath": str(write_tone(tmp_path / "a.wav", 1)), "text": "a b"}
    sampler = sampler_for(tmp_path, [row] * 24, ["music[p=0.5]"])
    batch = dataset_of(sampler)[next(sampler.batches(0, 0))]
    power, lengths = torch.ones(len(batch.waves), 101, 257), torch.full((len(batch.waves),), 101)
    is_music = (batch.augment("spectrogram", power, lengths)[0][:, :101] != 1).any(2).any(1)
    assert 4 < is_music.sum() < 20 and is_music.equal(batch.token_lengths == 0)
