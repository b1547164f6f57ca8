"""The speed of a real run, as a share of the speed of its bare steps.

    python bench/whole_run.py --train MANIFEST [--rounds 5] [--updates 10] [other flags of train.py]

`train.py` reads, augments and trains as usual. After every few steps the same ones are repeated
bare: forward, backward and the optimizers, on features that are already on the device.
Validation and drawing the curves are left out of both.
"""

import argparse
import tempfile
import time
from functools import partial
from unittest.mock import patch

import torch
from common import machine, table

import train
from harness import monitor


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rounds", type=int, default=5, help="after one that warms up")
    usual = 60 if torch.cuda.is_available() else 10
    parser.add_argument("--updates", type=int, default=usual, help="in a round")
    args, flags = parser.parse_known_args()
    step, features, updates, rounds = train.train_step, {}, [], []
    began = now()

    def keeping(make_features, waves, lengths, *augment):
        features[id(lengths)] = make_features(waves, lengths, *augment)
        return features[id(lengths)]

    def bare(model, optimizers, parts, settings) -> None:
        with patch.object(model.encoder, "features", lambda _, n, __: features[id(n)]):
            for part in parts:
                sums = train.summed_losses(model, part, settings)
                (sum(sums.values()) / 1000).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def step_and_repeat(model, parts, optimizers, scaler, settings):
        nonlocal began
        with patch.object(model.encoder, "features", partial(keeping, model.encoder.features)):
            figures = step(model, parts, optimizers, scaler, settings)
        updates.append((parts[0].global_batch.seconds, parts))
        if len(updates) == args.updates:
            ended = now()
            for _, parts in updates:
                bare(model, optimizers, parts, settings)
            rounds.append([sum(seconds for seconds, _ in updates), ended - began, now() - ended])
            features.clear(), updates.clear()
            began = now()
        return figures

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(train, "train_step", step_and_repeat),
        patch.object(monitor, "draw_curves"),
    ):
        length = ["--max-steps", str((1 + args.rounds) * args.updates), "--valid-every", "1000000"]
        train.main(["--augment-ramp", "0.001", *flags, *length, "--out", folder])
    audio, whole, alone = torch.tensor(rounds[1:]).sum(0).tolist()
    print(f"{torch.get_num_threads()} threads; {machine()}")
    table(
        ["Whole run, audio seconds a second", "Bare steps", "Share"],
        [[f"{audio / whole:,.0f}", f"{audio / alone:,.0f}", f"{alone / whole:.0%}"]],
    )


if __name__ == "__main__":
    main()
