import pytest
import torch
from helpers import metric, run, train

from train import Muon, _orthogonalise


def stepped(optimizer, weights, grads, bad=0.0):
    for weight, grad in zip(weights, grads, strict=True):
        weight.grad = grad.clone()
    optimizer.found_inf = torch.tensor(bad)
    optimizer.step()


def test_it_follows_torchs_muon():
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in [(8, 24), (24, 8), (8, 24)]]
    ours, theirs = ([torch.nn.Parameter(weight.clone()) for weight in start] for _ in range(2))
    optimizers = (
        Muon([{"params": ours, "lr": 0.1, "weight_decay": 0.1}]),
        torch.optim.Muon(theirs, 0.1, 0.1, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(3):
        grads = [torch.randn_like(weight) for weight in start]
        for optimizer, weights in zip(optimizers, (ours, theirs), strict=True):
            stepped(optimizer, weights, grads)
    for mine, expected, first in zip(ours, theirs, start, strict=True):
        moved, expected = (mine - first).flatten(), (expected - first).flatten()
        assert torch.cosine_similarity(moved, expected, 0) > 0.95  # neither is exactly orthogonal
        assert (moved.norm() / expected.norm()).item() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(32, 128), (64, 64), (96, 32)])
@pytest.mark.parametrize("steepness", [0, 1, 3, 20])
def test_singular_values_go_to_about_1_and_their_vectors_stay(dtype, shape, steepness):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(4, *shape), full_matrices=False)
    values = torch.arange(1.0, min(shape) + 1) ** -steepness
    found = _orthogonalise(((left * values) @ right).to(dtype)).float()
    along = (left.mT @ found @ right.mT).diagonal(dim1=1, dim2=2)
    assert along[:, values > 0.01 * values.norm()].min() > 0.7
    assert torch.linalg.svdvals(found).max() < 1.35


def test_a_skipped_step_leaves_no_trace():
    results = []
    for with_bad_step in False, True:
        torch.manual_seed(0)
        weights = [torch.nn.Parameter(torch.randn(4, 6))]
        optimizer = Muon([{"params": weights, "lr": 0.1, "weight_decay": 0.1}])
        stepped(optimizer, weights, [torch.randn(4, 6)])
        if with_bad_step:
            stepped(optimizer, weights, [torch.full((4, 6), torch.nan)], bad=1.0)
        stepped(optimizer, weights, [torch.randn(4, 6)])
        results.append(weights[0])
    assert results[0].equal(results[1])


@pytest.mark.parametrize(("precision", "rounding"), [("fp32", 1e-3), ("bf16", 1e-2)])
def test_ranks_that_share_the_work_take_the_same_steps(small, tmp_path, precision, rounding):
    """Of some shapes there is one matrix, so a rank's share is empty."""
    flags = [*small, "--layers", 1, "--precision", precision, "--dropout", 0, "--max-steps", 3]
    train(*flags, "--out", tmp_path / "one")
    run("train.py", *flags, "--out", tmp_path / "two", ranks=2)
    expected = metric(tmp_path / "one", "loss")
    assert metric(tmp_path / "two", "loss") == pytest.approx(expected, rel=rounding)
