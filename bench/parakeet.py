"""Parakeet here and in transformers, a row at a time on one thread.

python bench/parakeet.py [--rows 200]
"""

import argparse
import json
import time

import torch
from common import child, corpus_file, machine, sample, table

import audio
import decode
from text import Normalizer

NAME = "nvidia/parakeet-ctc-0.6b"


def ours(rows):
    recogniser, waves = decode.load(NAME, device="cpu"), (audio.read(row.clip) for row in rows)
    heard = (recogniser.model.hear(wave[None], torch.tensor([len(wave)])) for wave in waves)
    return [next(recogniser.search(each))[0].text for each in heard]


def reference(rows):
    import transformers

    model = transformers.ParakeetForCTC.from_pretrained(NAME, dtype=torch.float32).eval()
    processor, said = transformers.AutoProcessor.from_pretrained(NAME), []
    for row in rows:
        inputs = processor(audio.read(row.clip).numpy(), sampling_rate=16000, return_tensors="pt")
        said += processor.batch_decode(model.generate(**inputs))
    return said


WAYS = {"plainasr": ours, "transformers": reference}


def measured(way, count):
    torch.set_num_threads(1)
    rows, began = sample(corpus_file("librispeech/dev-clean-2.jsonl"), count), time.process_time()
    said = list(map(Normalizer(), WAYS[way](rows)))
    speed = sum(row.duration for row in rows) / (time.process_time() - began)
    texts = [Normalizer()(row.text) for row in rows]
    errors = decode.count_errors(texts, said)
    return [way, errors.words, f"{100 * errors.wer:.2f}", f"{speed:.2f}"]


def lines(count):
    for way in WAYS:
        output, _, peak = child(__file__, "--rows", count, "--way", way)
        yield [*json.loads(output.splitlines()[-1]), f"{peak:,.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--way", choices=WAYS, help="only this one, in this process")
    args = parser.parse_args()
    if args.way:
        print(json.dumps(measured(args.way, args.rows)))
    else:
        print(machine())
        table(
            ["", "Words", "WER, %", "Times real time, with loading", "Peak MiB"], lines(args.rows)
        )
