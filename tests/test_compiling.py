from types import SimpleNamespace

import pytest
import torch
from helpers import settings_of

from training import compiling


@pytest.mark.parametrize(
    ("settings", "device", "updates", "compiled_at"),
    [
        ({}, "cuda", 100_000, [60]),
        ({}, "cuda", 5_000, []),  # 500 s for 10 shapes, however slow the first steps were
        ({}, "cpu", 100_000, []),
        ({"pretrained": "some/model", "layers": 1, "width": 8}, "cuda", 100_000, []),
        ({"compile": "off"}, "cuda", 100_000, []),
        ({"compile": "on"}, "cpu", 100, [0]),
    ],
)
def test_only_a_long_run_compiles(settings, device, updates, compiled_at, monkeypatch):
    progress, clock, compiled = SimpleNamespace(step=0), [0.0], []
    plan = SimpleNamespace(edges=range(10))
    run = SimpleNamespace(settings=settings_of(**settings), updates=updates, plan=plan)
    state = SimpleNamespace(progress=progress, device=torch.device(device))
    monkeypatch.setattr(compiling, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(compiling, "_compile", lambda *_: compiled.append(progress.step))
    for batch in compiling.when_it_pays(iter(range(100)), run, state):
        assert batch == progress.step
        progress.step += 1
        clock[0] += 5 if batch < 10 else 0.1
    assert progress.step == 100 and compiled == compiled_at
