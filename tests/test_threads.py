"""Whether threads spin or sleep is read from the kernel's counts, and never timed."""

import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, train

pytestmark = pytest.mark.skipif(
    not os.path.exists("/proc/self/schedstat") or len(os.sched_getaffinity(0)) < 2,
    reason="needs Linux and two cores",
)
# It prints how often a thread went to sleep for each operation, after a second on crowded cores.
PROGRAM = """
import resource, subprocess, sys, time, torch, threads
x = torch.ones(1 << 17)
spin = "import time\\nwhile time.process_time() < 9: pass"
other = subprocess.Popen([sys.executable, "-c", spin])
with threads.sharing_cores():
    x.sum()
    ending = time.monotonic() + 1.5
    while time.monotonic() < ending:
        x.sum()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for _ in range(100):
        x.sum(), sum(range(3000))
    print((resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before) / 100)
other.kill()
"""


@pytest.mark.parametrize(("chosen", "sleeps"), [({}, True), ({"GOMP_SPINCOUNT": "300000"}, False)])
def test_on_busy_cores_threads_sleep_unless_the_user_has_chosen(chosen, sleeps):
    def on_two_cores():
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

    environment = os.environ | {"OMP_NUM_THREADS": "2"} | chosen
    words = [sys.executable, "-c", PROGRAM]
    out = subprocess.check_output(words, env=environment, cwd=ROOT, preexec_fn=on_two_cores)
    assert (float(out) > 0.6) == sleeps, out


@pytest.mark.parametrize("was_busy", [True, False])
def test_a_narrow_model_keeps_the_threads_of_its_first_start(
    small, tmp_path, monkeypatch, capsys, was_busy
):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    torch.set_num_threads(2)
    try:
        for steps, is_busy in (1, was_busy), (2, not was_busy):
            monkeypatch.setattr("threads.is_half_busy", lambda is_busy=is_busy: is_busy)
            train(*small, "--max-steps", steps, "--out", tmp_path)
            assert ("(one thread)" in capsys.readouterr().err) == was_busy
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
