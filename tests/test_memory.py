from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import rows_of, settings_of, write_lines, write_tone
from hypothesis import given
from hypothesis import strategies as st

import augment
import ranks
from console import UserError
from data import History, Marks, Plan, Training, worst_batch
from extras.heads.transducer import Transducer
from manifest import everything, open_index
from model import Encoder, Model
from text import Normalizer, train_tokenizer
from train import _summed_losses


def cost(rows, edge):
    return rows * (edge + edge**2 / 2000)


@given(
    st.lists(st.integers(8, 6000), min_size=1, max_size=12, unique=True),
    st.integers(10, 3000),
    st.integers(1, 8),
    st.integers(24_000, 400_000),
)
def test_the_search_finds_the_fewest_parts_that_fit(edges, batch_seconds, count, limit):
    edges = np.sort(edges)
    sizes = np.maximum(1, 100 * batch_seconds // edges)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranks, "COUNT", count)
        found = ranks._search(edges, sizes, sizes, lambda rows, edge: cost(rows, edge) <= limit)
    for most, edge, size in zip(found, edges, sizes, strict=True):
        fitting = int(limit // cost(1, edge))
        assert ranks.split(size, count, most) == ranks.split(size, count, fitting)


@given(st.integers(1, 300), st.integers(1, 16), st.integers(1, 64))
def test_parts_are_the_fewest_that_fit(size, count, most):
    parts, rows = ranks.split(size, count, most)
    assert rows <= most and (parts - 1) * most * count < size <= parts * rows * count


def test_an_utterance_that_cannot_fit_names_the_setting(monkeypatch, capsys):
    def search(edges, sizes, limits, fits, least_frames, real=ranks._search):
        return real(edges, sizes, limits, lambda rows, edge: rows * edge < 5000)

    monkeypatch.setattr(ranks, "_search", search)
    model = Model(Encoder("conformer", 1, 8, 8), 5)
    with pytest.raises(UserError, match="60 s does not fit.*--max-seconds"):
        ranks.most_rows(model, np.array([200, 6000]), np.array([8, 1]), None, [], None)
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
    index = open_index([write_lines(tmp_path / "m.jsonl", rows)])
    plan = Plan(everything(index), augment.parse(["tempo[factor=0.75~0.25]"]), 0, 32)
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
            _summed_losses(model, batch, settings, ranks.CPU)
        return total[0]

    def fits(rows, edge):
        return ranks._trial(
            model, lambda: kept_bytes(worst_batch(plan.entries, rows, edge, framing), limit)
        )

    most_rows = ranks._search(plan.edges, plan.batch_sizes, plan.batch_sizes, fits)
    assert (most_rows[0] < plan.batch_sizes[0]) == (limit < 1e9)
    assert plan.edges[-1] >= 200 * long_seconds
    tried = [
        kept_bytes(worst_batch(plan.entries, *shape, framing))
        for shape in zip(most_rows, plan.edges.tolist(), strict=True)
    ]
    dataset = Training(plan, tokenizer, framing, most_rows, Marks(History().heard))
    for update in plan.updates(0, 0):
        if update.epoch:
            break
        assert all(
            kept_bytes(part) <= tried[update.bucket]
            for part in dataset.in_parts(dataset[update])[1]
        )


def test_a_trial_does_not_mistake_a_bug_for_a_lack_of_memory():
    with pytest.raises(RuntimeError, match="shapes"):
        ranks._trial(torch.nn.Linear(2, 2), lambda: torch.ones(2, 3) @ torch.ones(2, 3))


@pytest.mark.parametrize(("cards", "parts"), [("a", []), ("ab", []), ("aba", [0.45])])
def test_ranks_on_one_card_each_try_only_their_part(monkeypatch, cards, parts):
    found = []
    monkeypatch.setattr(ranks, "gather", lambda _: list(cards))
    monkeypatch.setattr("platform.system", lambda: "Linux")
    monkeypatch.setattr("platform.release", lambda: "6.1")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="a"))
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda x, _: found.append(x))
    ranks._limit_memory(torch.device("cuda", 0))
    assert found == parts
