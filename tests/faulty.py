"""train.py with a fault put in: FAULT="KIND STEP RANK" strikes that rank during that step, once."""

import os
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import console
import health
import ranks
import train

if __name__ == "__main__":
    kind, step, rank = os.environ["FAULT"].split()
    real_step = train._step

    def faulty_step(run, state, update, parts, monitor):
        hook, struck = None, run.out / f"struck-{step}"
        if kind == "slow" and int(rank) == ranks.RANK:
            time.sleep(0.3)
        elif (run.progress.step + 1, ranks.RANK) == (int(step), int(rank)) and not struck.exists():
            struck.touch()
            if kind == "inf":
                hook = state.model.head.weight.register_hook(lambda grad: grad + float("inf"))
            elif kind == "group":  # as torchrun and Slurm do it: the workers get it too
                os.killpg(0, signal.SIGTERM)
            else:
                os.kill(os.getpid(), getattr(signal, kind))
        real_step(run, state, update, parts, monitor)
        if hook:
            hook.remove()

    if kind == "slow":
        health._WINDOW_SECONDS = 1
    train._step = faulty_step
    console.command(train.main)
