"""The transducer loss's peak memory and time, beside torchaudio's on the whole table.

    python bench/transducer.py [--rows 8] [--subsampling 8]

Utterances are 16 seconds with 80 tokens, of 1,024, at the `medium` preset's width. Each method has
a process of its own, and is measured over the joiner, the loss and their backward pass.
"""

import argparse
import json
import resource
import sys
import time

import torch
import torchaudio
from common import child, machine, table

from extras.heads.transducer import Transducer

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def whole(transducer, encoded, lengths, tokens, counts):
    logits = transducer._join(*transducer._sides(encoded, tokens))
    lengths, tokens, counts = (x.int().to(DEVICE) for x in (lengths, tokens, counts))
    return torchaudio.functional.rnnt_loss(logits, tokens, lengths, counts, 0, reduction="none")


METHODS = {"plainasr": Transducer.losses, "torchaudio's `rnnt_loss`": whole}


def peak_mib() -> float:
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(method, rows: int, frames: int) -> list[float]:
    torch.manual_seed(0)
    transducer = Transducer(1024, 320, 0.0).to(DEVICE)

    def step(rows: int, frames: int, count: int) -> float:
        encoded = torch.randn(rows, frames, 320).to(DEVICE).requires_grad_()
        tokens = torch.randint(1, 1024, (rows, count)).to(DEVICE)
        loss = method(
            transducer, encoded, torch.full((rows,), frames), tokens, torch.full((rows,), count)
        ).mean()
        loss.backward()
        return loss.item()

    step(1, 2, 2)  # loads the libraries
    before, seconds = peak_mib(), []
    for _ in range(3):
        began = time.perf_counter()
        loss = step(rows, frames, 80)
        seconds.append(time.perf_counter() - began)
    return [peak_mib() - before, min(seconds), loss]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--subsampling", type=int, default=8)
    parser.add_argument("--only", choices=METHODS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        return print(measure(METHODS[args.only], args.rows, 1600 // args.subsampling))
    print(f"{args.rows} utterances, {torch.get_num_threads()} threads; {machine()}")
    found = {
        name: json.loads(child(__file__, *sys.argv[1:], "--only", name)[0]) for name in METHODS
    }
    table(
        ["Method", "Peak MiB added", "Seconds", "Loss"],
        (
            [name, f"{mib:,.0f}", f"{s:.2f}", f"{loss:.2f}"]
            for name, (mib, s, loss) in found.items()
        ),
    )


if __name__ == "__main__":
    main()
