"""A published model, untrained, here and in transformers: an utterance at a time, on one thread.

python bench/published.py nvidia/parakeet-tdt-0.6b-v3 [--manifest FILE] [--language fr] [--rows 200]
"""

import argparse
import json
import sys
import time

import torch
from common import child, corpus_file, machine, sample, table

import audio
import decode
from harness.loading import load
from text import Normalizer


def ours(name, language):
    recogniser = load(name, device="cpu", language=language).recogniser

    def written(wave):
        output = recogniser.model.infer(wave[None], torch.tensor([len(wave)]))
        return next(recogniser.search(output))[0].display_text

    return written


def reference(name, language):
    import transformers

    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    model = kind.from_pretrained(name, dtype=torch.float32).eval()
    processor = transformers.AutoProcessor.from_pretrained(name)
    options = {"language": language} if language else {}

    def written(wave):
        inputs = processor(wave.numpy(), sampling_rate=16000, return_tensors="pt")
        found = model.generate(**inputs, **options)
        [text] = processor.batch_decode(
            getattr(found, "sequences", found), skip_special_tokens=True
        )
        return text

    return written


WAYS = {"plainasr": ours, "transformers": reference}


def measured(way, name, language, rows):
    torch.set_num_threads(1)
    written, waves = WAYS[way](name, language), [audio.read(row.clip) for row in rows]
    began = time.process_time()
    said = [" ".join(written(wave).split()) for wave in waves]
    return said, sum(row.duration for row in rows) / (time.process_time() - began)


def lines(rows):
    normalize, first = Normalizer(), None
    for way in WAYS:
        output, _, peak = child(*sys.argv, "--way", way)
        said, speed = json.loads(output.splitlines()[-1])
        errors = decode.count_errors([normalize(x.text) for x in rows], list(map(normalize, said)))
        first = first or said
        differing = [(a, b) for a, b in zip(first, said, strict=True) if a != b]
        wer = f"{100 * errors.wer:.2f}"
        yield [way, errors.words, wer, len(differing), f"{speed:.2f}", f"{peak:,.0f}"]
    for pair in differing:
        print(*pair, sep="\n", file=sys.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("--manifest", help="by default, dev-clean-2")
    parser.add_argument("--language", help="for Whisper")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--way", choices=WAYS, help="only this one, in this process")
    args = parser.parse_args()
    rows = sample(args.manifest or corpus_file("librispeech/dev-clean-2.jsonl"), args.rows)
    if args.way:
        print(json.dumps(measured(args.way, args.name, args.language, rows)))
    else:
        print(machine())
        table(
            ["", "Words", "WER, %", "Utterances unlike ours", "Times real time", "Peak MiB"],
            lines(rows),
        )
