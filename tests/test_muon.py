import pytest
import torch

from muon import Muon, orthogonalise


def stepped(optimizer, weights, grads):
    for weight, grad in zip(weights, grads, strict=True):
        weight.grad = grad.clone()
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
    found = orthogonalise(((left * values) @ right).to(dtype)).float()
    along = (left.mT @ found @ right.mT).diagonal(dim1=1, dim2=2)
    assert along[:, values > 0.01 * values.norm()].min() > 0.7
    assert torch.linalg.svdvals(found).max() < 1.35
