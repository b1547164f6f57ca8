"""Whisper on one long recording, here and in faster-whisper with int8 weights, on one thread.

    python bench/long_whisper.py [openai/whisper-base] [--minutes 10] [--beams 1 5] [--skip 0]

The recording is utterances of dev-clean-2, spread over its speakers, with nothing between them.
Both have their defaults but for the beam, and are told that it is English. The time is the
processor's, without loading the model.
"""

import argparse
import json
import sys
import tempfile
import time
from itertools import accumulate

import torch
from common import child, corpus_file, machine, sample, table

import audio
import decode
import numerals
from harness.loading import load
from text import Normalizer


def ours(name, beam, _):
    recognise = load(name, device="cpu", language="en", beam=beam)
    return lambda wave: recognise(wave, audio.SAMPLE_RATE).text


def faster_whisper(name, beam, folder):
    from faster_whisper import WhisperModel

    model = WhisperModel(folder, device="cpu", compute_type="int8", cpu_threads=1)
    return lambda wave: "".join(x.text for x in model.transcribe(wave, "en", beam_size=beam)[0])


WAYS = {"plainasr": ours, "faster-whisper": faster_whisper}


def measured(args):
    torch.set_num_threads(1)
    rows = sample(corpus_file("librispeech/dev-clean-2.jsonl"), 180)[args.skip :: 2]
    ends = accumulate(row.duration for row in rows)
    rows = [row for row, end in zip(rows, ends, strict=True) if end <= 60 * args.minutes]
    wave = torch.cat([audio.read(row.clip) for row in rows]).numpy()
    transcribe, normalize = WAYS[args.way](args.name, args.beams[0], args.folder), Normalizer()
    began = time.process_time()
    text = normalize(transcribe(wave))
    seconds, reference = time.process_time() - began, normalize(" ".join(x.text for x in rows))
    reference, text = numerals.as_said(reference, text, "en", normalize)
    errors = decode.count_errors([reference], [text])
    counts = errors.substitutions, errors.deletions, errors.insertions
    return [
        round(len(wave) / audio.SAMPLE_RATE),
        f"{100 * errors.wer:.2f}",
        *counts,
        round(seconds),
    ]


def lines(args):
    from ctranslate2.converters import TransformersConverter

    with tempfile.TemporaryDirectory() as folder:
        copied = ["tokenizer.json", "preprocessor_config.json"]
        TransformersConverter(args.name, copy_files=copied).convert(folder, force=True)
        for beam in args.beams:
            for way in args.only:
                output, _, peak = child(
                    *sys.argv, "--way", way, "--beams", beam, "--folder", folder
                )
                yield [way, beam, *json.loads(output.splitlines()[-1]), f"{peak:,.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="openai/whisper-base")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--beams", type=int, nargs="+", default=[1, 5])
    parser.add_argument("--skip", type=int, default=0, choices=(0, 1), help="1 takes other speech")
    parser.add_argument("--only", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--way", choices=WAYS, help="only this one, in this process")
    parser.add_argument("--folder", help="with --way: the converted model")
    args = parser.parse_args()
    if args.way:
        print(json.dumps(measured(args)))
    else:
        print(machine())
        header = "|Beam|Seconds of audio|WER, %|Substitutions|Deletions|Insertions|Seconds|Peak MiB"
        table(header.split("|"), lines(args))
