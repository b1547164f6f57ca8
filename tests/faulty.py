"""train.py with a fault put in: FAULT="KIND STEP RANK" strikes that rank during that step, once.

The kind `counted` is no fault: it prints how often each update exchanges its gradients.
"""

import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import console
import train
from runtime import ranks
from training import health

if __name__ == "__main__":
    kind, step, rank = os.environ["FAULT"].split()
    real_step = train._step

    def faulty_step(settings, state, *rest):
        hook, struck = None, Path(settings.out, f"struck-{step}")
        if kind == "slow" and int(rank) == ranks.RANK:
            time.sleep(0.3)
        elif (state.progress.step + 1, ranks.RANK) == (
            int(step),
            int(rank),
        ) and not struck.exists():
            struck.touch()
            if kind == "inf":
                hook = state.model.head.weight.register_hook(lambda grad: grad + float("inf"))
            elif kind == "worker":
                multiprocessing.active_children()[0].kill()
            elif kind == "group":  # as torchrun and Slurm do it: the workers get it too
                os.killpg(0, signal.SIGTERM)
            else:
                os.kill(os.getpid(), getattr(signal, kind))
        real_step(settings, state, *rest)
        if hook:
            hook.remove()

    exchanges = []

    def counting(group, bucket):
        exchanges.append(bucket.is_last())
        return allreduce_hook(group, bucket)

    def counted_step(settings, state, update, micro_batches, monitor):
        if state.progress.step == 0:
            state.ddp.register_comm_hook(None, counting)
        exchanges.clear()
        real_step(settings, state, update, micro_batches, monitor)
        if ranks.RANK == 0:
            print(json.dumps({"micro_batches": len(micro_batches), "exchanges": sum(exchanges)}))

    if kind == "slow":
        health._WINDOW_SECONDS = 1
    train._step = counted_step if kind == "counted" else faulty_step
    console.command(train.main)
