"""train.py with a fault put in: FAULT="KIND STEP RANK" strikes that rank during that step, once.

The kind `counted` is no fault: it prints how often each update exchanges its gradients.
With `drift`, that rank's weights stray in every step, and it prints whether the ranks agree.
"""

import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import shortcuts
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import console
import ranks
import train

if __name__ == "__main__":
    kind, step, rank = os.environ["FAULT"].split()
    real_step = train._step
    shortcuts.for_a_script()
    if kind == "worker":
        shortcuts.notice_deaths_soon()

    def faulty_step(model, *rest):
        settings, progress = rest[-2:]
        hook, struck = None, Path(settings.out, f"struck-{step}")
        if (progress.step + 1, ranks.RANK) == (int(step), int(rank)) and not struck.exists():
            struck.touch()
            if kind == "inf":
                weight = getattr(model, "module", model).head.weight
                hook = weight.register_hook(lambda grad: grad + float("inf"))
            elif kind == "worker":
                multiprocessing.active_children()[0].kill()
            elif kind == "group":  # as torchrun and Slurm do it: the workers get it too
                os.killpg(0, signal.SIGTERM)
            else:
                os.kill(os.getpid(), getattr(signal, kind))
        figures = real_step(model, *rest)
        if hook:
            hook.remove()
        return figures

    exchanges = []

    def counting(group, bucket):
        exchanges.append(bucket.is_last())
        return allreduce_hook(group, bucket)

    def counted_step(model, *rest):
        micro_batches, _, progress = rest[-3:]
        if progress.step == 0:
            model.register_comm_hook(None, counting)
        exchanges.clear()
        figures = real_step(model, *rest)
        if ranks.RANK == 0:
            print(json.dumps({"micro_batches": len(micro_batches), "exchanges": sum(exchanges)}))
        return figures

    def drifting_step(model, weights, *rest):
        sums = ranks.gather([weight.sum().item() for weight in weights])
        if ranks.RANK == 0:
            print(sums[0] == sums[1])
        figures = real_step(model, weights, *rest)
        for weight in weights:
            weight.data += 1e-5 * (int(rank) == ranks.RANK)
        return figures

    train._step = {"counted": counted_step, "drift": drifting_step}.get(kind, faulty_step)
    console.command(train.main)
