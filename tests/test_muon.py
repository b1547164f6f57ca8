import torch

from training.muon import Muon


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
        assert (mine - expected).norm() < 0.05 * (expected - first).norm()  # theirs is in bfloat16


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
