"""The speed of a real run, as a share of the speed of its bare steps.

    python bench/whole_run.py --train MANIFEST [other flags of train.py]

`train.py` reads, augments and trains as usual. After every few updates the same ones are repeated
bare: forward, backward and the optimizers, on features that are already on the device.
Validation is left out of both.
"""

import sys
import tempfile
import time
from functools import partial
from unittest.mock import patch

import torch
from common import machine, table

import train

ROUNDS, UPDATES = 6, 60 if torch.cuda.is_available() else 10  # the first round warms up


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def main() -> None:
    step, features, updates, rounds = train._step, {}, [], []
    began = now()

    def keeping(make_features, waves, lengths, *augment):
        features[id(lengths)] = make_features(waves, lengths, *augment)
        return features[id(lengths)]

    def bare(state, parts) -> None:
        with patch.object(state.model.encoder, "features", lambda _, n, __: features[id(n)]):
            for part in parts:
                (train._loss(part, state) / 1000).backward()
        for optimizer in state.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def step_and_repeat(settings, state, update, parts, monitor) -> None:
        nonlocal began
        encoder = state.model.encoder
        with patch.object(encoder, "features", partial(keeping, encoder.features)):
            step(settings, state, update, parts, monitor)
        updates.append((update.seconds, parts))
        if len(updates) == UPDATES:
            ended = now()
            for _, parts in updates:
                bare(state, parts)
            rounds.append([sum(seconds for seconds, _ in updates), ended - began, now() - ended])
            features.clear(), updates.clear()
            began = now()

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(train, "_step", step_and_repeat),
    ):
        length = ["--max-steps", str(ROUNDS * UPDATES), "--valid-every", "1000000"]
        train.main([*sys.argv[1:], *length, "--out", folder])
    audio, whole, alone = torch.tensor(rounds[1:]).sum(0).tolist()
    print(f"{torch.get_num_threads()} threads; {machine()}")
    table(
        ["Whole run, audio seconds a second", "Bare steps", "Share"],
        [[f"{audio / whole:,.0f}", f"{audio / alone:,.0f}", f"{alone / whole:.0%}"]],
    )


if __name__ == "__main__":
    main()
