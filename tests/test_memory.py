from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import rows_of, settings_of, write_lines, write_tone
from hypothesis import given
from hypothesis import strategies as st

import augment
from console import UserError
from data import BucketSampler, TrainingSet, accumulation
from extras.heads.transducer import Transducer
from harness import memory, ranks
from harness.corpus import open_corpus
from harness.memory import limit_memory, worst_batch
from manifest import everything
from model import Encoder, Model
from text import Normalizer, train_tokenizer
from train import summed_losses


def cost(rows, boundary):
    return rows * (boundary + boundary**2 / 2000)


@given(
    st.lists(st.integers(8, 6000), min_size=1, max_size=12, unique=True),
    st.integers(10, 3000),
    st.integers(1, 8),
    st.integers(24_000, 400_000),
)
def test_the_search_finds_the_fewest_parts_that_fit(boundaries, batch_seconds, count, limit):
    boundaries = np.sort(boundaries)
    sizes = np.maximum(1, 100 * batch_seconds // boundaries)
    found = memory.search_limits(
        boundaries, sizes, sizes, lambda *shape: cost(*shape) <= limit, world_size=count
    )
    for most, boundary, size in zip(found, boundaries, sizes, strict=True):
        fitting = int(limit // cost(1, boundary))
        assert accumulation(size, count, most) == accumulation(size, count, fitting)


@given(st.integers(1, 300), st.integers(1, 16), st.integers(1, 64))
def test_parts_are_the_fewest_that_fit(size, count, most):
    parts, rows = accumulation(size, count, most)
    assert rows <= most and (parts - 1) * most * count < size <= parts * rows * count


def test_an_utterance_that_cannot_fit_names_the_setting(monkeypatch, capsys):
    def search(boundaries, sizes, limits, fits, least_frames, real=memory.search_limits):
        return real(boundaries, sizes, limits, lambda rows, boundary: rows * boundary < 5000)

    monkeypatch.setattr(memory, "search_limits", search)
    model = Model(Encoder("conformer", 1, 8, 8), 5)
    with pytest.raises(UserError, match="60 s does not fit.*--max-seconds"):
        sampler = SimpleNamespace(boundaries=np.array([200, 6000]), batch_sizes=np.array([8, 1]))
        memory.find_micro_batch_limits(model, sampler, None, None, [])
    assert "the blocks will run twice" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("long_seconds", "limit", "head"), [(15, 1e9, False), (3, 12e6, False), (3, 12e6, True)]
)
def test_no_step_needs_more_than_the_trial_under_an_injected_limit(
    speech, tmp_path, long_seconds, limit, head
):
    """One long clip among short ones, at the slowest tempo. Memory is what autograd keeps."""
    long = write_tone(tmp_path / "long.wav", long_seconds)
    rows = [*rows_of(speech[0]), {"audio_filepath": str(long), "text": "no"}]
    index = open_corpus([write_lines(tmp_path / "m.jsonl", rows)])
    sampler = BucketSampler(everything(index), 32, augment.parse(["tempo[factor=0.75~0.25]"]), 0)
    tokenizer = train_tokenizer([row["text"] for row in rows], "", "char", 0, Normalizer())
    decoder = Transducer(len(tokenizer), 8, 0) if head else None
    model = Model(Encoder("conformer", 1, 8, 8), len(tokenizer), decoder)
    settings = settings_of(precision="fp32")
    framing = model.encoder.framing

    def kept_bytes(batch, limit=np.inf):
        total = [0]

        def keep(tensor):
            total[0] += tensor.nbytes
            if total[0] > limit:
                raise torch.OutOfMemoryError("out of memory")

        with torch.autograd.graph.saved_tensors_hooks(keep, bool):
            summed_losses(model, batch, settings)
        return total[0]

    def fits(rows, boundary):
        return memory.fits_in_memory(
            model, lambda: kept_bytes(worst_batch(sampler.entries, rows, boundary, framing), limit)
        )

    most_rows = memory.search_limits(
        sampler.boundaries, sampler.batch_sizes, sampler.batch_sizes, fits
    )
    assert (most_rows[0] < sampler.batch_sizes[0]) == (limit < 1e9)
    assert sampler.boundaries[-1] >= 200 * long_seconds
    tried = [
        kept_bytes(worst_batch(sampler.entries, *shape, framing))
        for shape in zip(most_rows, sampler.boundaries.tolist(), strict=True)
    ]
    dataset = TrainingSet(sampler, tokenizer, framing, most_rows)
    for global_batch in sampler.batches(0, 0):
        if global_batch.epoch:
            break
        assert all(
            kept_bytes(part) <= tried[global_batch.bucket]
            for part in dataset.micro_batches(dataset[global_batch])
        )


def test_a_trial_does_not_mistake_a_bug_for_a_lack_of_memory():
    with pytest.raises(RuntimeError, match="shapes"):
        memory.fits_in_memory(torch.nn.Linear(2, 2), lambda: torch.ones(2, 3) @ torch.ones(2, 3))


@pytest.mark.parametrize(("cards", "parts"), [("a", []), ("ab", []), ("aba", [0.45])])
def test_ranks_on_one_card_each_try_only_their_part(monkeypatch, cards, parts):
    found = []
    monkeypatch.setattr(ranks, "gather", lambda _: list(cards))
    monkeypatch.setattr("platform.system", lambda: "Linux")
    monkeypatch.setattr("platform.release", lambda: "6.1")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="a"))
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda x, _: found.append(x))
    limit_memory(torch.device("cuda", 0))
    assert found == parts
