"""What the narrow stem costs in accuracy: the same run with it, and with FastConformer's.

    python bench/stem.py --train MANIFEST [other flags of train.py]

Both get the same updates, so the wide stem has more time.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import peers
from common import machine, table

import model
import train


def trained(name: str, stem: type) -> list[str]:
    with tempfile.TemporaryDirectory() as folder, patch.object(model, "_Stem", stem):
        began = time.perf_counter()
        train.main([*sys.argv[1:], "--out", folder])
        minutes = (time.perf_counter() - began) / 60
        lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        last = [line for line in lines if "wer" in line][-1]
    return [name, f"{100 * last['wer']:.1f}", f"{100 * last['cer']:.1f}", f"{minutes:.0f}"]


def main() -> None:
    lines = [trained("Ours", model._Stem), trained("FastConformer's", peers.WideStem)]
    print(machine())
    table(["Stem", "WER, %", "CER, %", "Minutes"], lines)


if __name__ == "__main__":
    main()
