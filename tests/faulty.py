"""train.py with a fault put in: FAULT="KIND STEP RANK" strikes that rank during that step, once.

The kind `counted` is no fault: it prints how often each step exchanges its gradients.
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
import train
from harness import ranks
from processes import RANK

if __name__ == "__main__":
    kind, step, rank = os.environ["FAULT"].split()
    real_step, real_loop, run_state = train.train_step, train.train_loop, []
    shortcuts.for_a_script()
    if kind == "worker":
        shortcuts.notice_deaths_soon()

    def loop(state, *rest):
        run_state.append(state)
        real_loop(state, *rest)

    def faulty_step(*arguments):
        [state] = run_state
        hook, struck = None, Path(state.settings.out, f"struck-{step}")
        if (state.progress.step + 1, RANK) == (int(step), int(rank)) and not struck.exists():
            struck.touch()
            if kind == "inf":
                hook = state.model.head.weight.register_hook(lambda grad: grad + float("inf"))
            elif kind == "worker":
                multiprocessing.active_children()[0].kill()
            elif kind == "group":  # as torchrun and Slurm do it: the workers get it too
                os.killpg(0, signal.SIGTERM)
            else:
                os.kill(os.getpid(), getattr(signal, kind))
        metrics = real_step(*arguments)
        if hook:
            hook.remove()
        return metrics

    exchanges = []

    def counting(group, bucket):
        exchanges.append(bucket.is_last())
        return allreduce_hook(group, bucket)

    def counted_step(model, micro_batches, *rest):
        if run_state[0].progress.step == 0:
            model.register_comm_hook(None, counting)
        exchanges.clear()
        metrics = real_step(model, micro_batches, *rest)
        if RANK == 0:
            print(json.dumps({"micro_batches": len(micro_batches), "exchanges": sum(exchanges)}))
        return metrics

    def drifting_step(model, *rest):
        sums = ranks.gather([weight.sum().item() for weight in model.parameters()])
        if RANK == 0:
            print(sums[0] == sums[1])
        metrics = real_step(model, *rest)
        for weight in model.parameters():
            weight.data += 1e-5 * (int(rank) == RANK)
        return metrics

    train.train_loop = loop
    train.train_step = {"counted": counted_step, "drift": drifting_step}.get(kind, faulty_step)
    console.command(train.main)
