from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import rows_of, write_lines, write_tone
from hypothesis import given
from hypothesis import strategies as st

import augment
from console import UserError
from corpus.index import open_index
from data import Plan, Training, split
from extras.heads.transducer import Transducer
from model import Encoder, Model
from text import Normalizer, train_tokenizer
from train import _loss
from training import memory


def cost(rows, edge):
    return rows * (edge + edge**2 / 2000)


@given(
    st.lists(st.integers(8, 6000), min_size=1, max_size=12, unique=True),
    st.integers(10, 3000),
    st.integers(1, 8),
    st.integers(24_000, 400_000),
)
def test_the_search_finds_the_fewest_parts_that_fit(edges, batch_seconds, ranks, limit):
    edges = np.sort(edges)
    plan = SimpleNamespace(edges=edges, batch_sizes=np.maximum(1, 100 * batch_seconds // edges))
    found = memory._search(plan, ranks, lambda rows, edge: cost(rows, edge) <= limit, None)
    for most, edge, height in zip(found, edges, plan.batch_sizes, strict=True):
        assert split(height, ranks, most) == split(height, ranks, int(limit // cost(1, edge)))


def test_an_utterance_that_cannot_fit_names_the_setting():
    plan = SimpleNamespace(edges=np.array([200, 6000]), batch_sizes=np.array([8, 1]))
    with pytest.raises(UserError, match="60 s does not fit.*--max-seconds"):
        memory._search(plan, 1, lambda rows, edge: rows * edge < 5000, None)


@pytest.mark.parametrize(
    ("long_seconds", "limit", "head"), [(120, 1e9, False), (3, 12e6, False), (3, 12e6, True)]
)
def test_no_step_needs_more_than_the_trial_under_an_injected_limit(
    speech, tmp_path, long_seconds, limit, head
):
    """One long clip among short ones, at the slowest tempo. Memory is what autograd keeps."""
    long = write_tone(tmp_path / "long.wav", long_seconds)
    rows = [*rows_of(speech[0]) * 3, {"audio_filepath": str(long), "text": "no"}]
    index = open_index([write_lines(tmp_path / "m.jsonl", rows)])
    plan = Plan(index, np.arange(len(index)), augment.parse(["tempo[factor=0.75~0.25]"]), 0, 32)
    tokenizer = train_tokenizer([row["text"] for row in rows], "", "char", 0, Normalizer())
    decoder = Transducer(len(tokenizer), 8, 0) if head else None
    model = Model(Encoder("conformer", 1, 8, 8), len(tokenizer), decoder)
    state = SimpleNamespace(model=model, ddp=None, device=torch.device("cpu"), precision="fp32")
    framing = model.encoder.framing

    def kept_bytes(batch, limit=np.inf):
        total = [0]

        def keep(tensor):
            total[0] += tensor.nbytes
            if total[0] > limit:
                raise torch.OutOfMemoryError("out of memory")

        with torch.autograd.graph.saved_tensors_hooks(keep, bool):
            _loss(batch, state)
        return total[0]

    def fits(rows, edge):
        return memory._trial(
            model, lambda: kept_bytes(memory._worst_batch(plan, rows, edge, framing), limit)
        )

    most_rows = memory._search(plan, 1, fits, None)
    assert (most_rows[0] < plan.batch_sizes[0]) == (limit < 1e9)
    assert plan.edges[-1] >= 200 * long_seconds
    tried = [
        kept_bytes(memory._worst_batch(plan, *shape, framing))
        for shape in zip(most_rows, plan.edges.tolist(), strict=True)
    ]
    dataset = Training(plan, tokenizer, framing, most_rows)
    for update in plan.updates(0, 0):
        if update.epoch:
            break
        assert all(
            kept_bytes(part) <= tried[update.bucket]
            for part in dataset.in_parts(dataset[update])[1]
        )


def test_a_trial_does_not_mistake_a_bug_for_a_lack_of_memory():
    with pytest.raises(RuntimeError, match="shapes"):
        memory._trial(torch.nn.Linear(2, 2), lambda: torch.ones(2, 3) @ torch.ones(2, 3))
