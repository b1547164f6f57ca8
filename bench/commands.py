"""Each command but training, from its start to its end, on a small and a large input.

    python bench/commands.py RUN [--other RUN ...]

RUN was trained on AN4, and the others have a second head. The small inputs are AN4's test set and a
few seconds of it, and the large ones its training set and ten minutes. The time is the processor's.
"""

import argparse
import os
import tempfile
from pathlib import Path

import soundfile
import torch
from common import ROOT, child, corpus_file, machine, sample, table

import audio


def commands(folder, run, others, manifest, count, text):
    rows, recording = sample(manifest, count), folder / "all.wav"
    soundfile.write(recording, torch.cat([audio.read(x.clip) for x in rows]).numpy(), 16000)
    (folder / "all.txt").write_text(" ".join(row.text for row in rows))
    yield "prepare.py check", ["check", manifest]
    yield "prepare.py shard", ["shard", manifest, folder / "shards"]
    yield "lm.py train", ["train", text, folder / "lm.arpa"]
    yield "decode.py", [run, manifest]
    weights = "--lm-weight", 0.5
    yield "decode.py --lm", [run, manifest, "--lm", corpus_file("an4/an4.lm"), *weights]
    for other in others:
        yield f"decode.py {Path(other).name}", [other, manifest]
    yield "transcribe.py", [run, recording, "--format", "srt"]
    yield "transcribe.py --align", [run, recording, "--align", folder / "all.txt"]


def measured(*inputs):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PLAINASR_CACHE"] = str(Path(folder, "cache"))
        for name, words in commands(Path(folder), *inputs):
            before = sum(os.times()[2:4])
            _, _, peak = child(ROOT / name.split()[0], *words)
            yield name, f"{sum(os.times()[2:4]) - before:.1f}", f"{peak:,.0f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--other", nargs="+", default=[])
    args = parser.parse_args()
    test, train = corpus_file("an4/test.jsonl"), corpus_file("an4/train.jsonl")
    small = list(measured(args.run, args.other, test, 2, test))
    sentences = corpus_file("librispeech/lm_sentences.txt")
    large = measured(args.run, args.other, train, 222, sentences)
    print(machine())
    lines = ([*a, *b[1:]] for a, b in zip(small, large, strict=True))
    table(["Command", "Small, s", "Peak MiB", "Large, s", "Peak MiB"], lines)
