"""A streaming model live, on one thread: its errors, speed and delay, beside sherpa-onnx's.

    python bench/streaming.py RUN MANIFEST [--chunk-ms 320 640] [--rows 200] [--hours 1]

Each utterance is fed in blocks of 40 ms, with silence after it. The delay runs from the end of its
speech, found by loudness, until its last letter appears, and includes the time to compute that.
Only utterances whose last word is right count. Speed is in times real time.
"""

import argparse
import contextlib
import itertools
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import sherpa_onnx
import torch
from common import machine, sample, table

import audio
import decode
import export
from extras.recordings import live
from harness.loading import load

BLOCK = 640


def end_of_speech(wave):
    """In seconds: the last 30 ms that is louder than half-way, in dB, from quiet to loud."""
    levels = (wave.diff().unfold(0, 480, 160).square().mean(1) + 1e-12).log()
    middle = (levels.quantile(0.1) + levels.quantile(0.9)) / 2
    return (160 * int((levels > middle).nonzero().max()) + 480) / 16000


def ours(recogniser):
    return lambda blocks: itertools.accumulate(live.texts(recogniser, blocks))


def sherpa(folder, name):
    files = {"model": str(folder / name), "tokens": str(folder / "tokens.txt")}
    recognizer = sherpa_onnx.OnlineRecognizer.from_zipformer2_ctc(**files, num_threads=1)

    def texts(blocks):
        stream = recognizer.create_stream()
        for block in blocks:
            stream.accept_waveform(16000, block.numpy())
            while recognizer.is_ready(stream):
                recognizer.decode_stream(stream)
                yield recognizer.get_result(stream)

    return texts


def output(listen, wave):
    """What was said, and the second at which the last of it appeared."""
    fed, fed_at, said, shown_at = 0, 0.0, "", 0.0

    def blocks():
        nonlocal fed, fed_at
        for block in wave.split(BLOCK):
            fed, fed_at = fed + len(block), time.process_time()
            yield block

    for text in listen(blocks()):
        if text.split() != said.split():
            said, shown_at = " ".join(text.split()), fed / 16000 + time.process_time() - fed_at
    return said, shown_at


def measured(listen, waves, texts):
    padded = [torch.nn.functional.pad(wave, (0, 14_400)) for wave in waves]
    began = time.process_time()
    said, times = zip(*(output(listen, wave) for wave in padded), strict=True)
    speed = sum(map(len, padded)) / 16000 / (time.process_time() - began)
    delays = [
        1000 * (shown_at - end_of_speech(wave))
        for wave, text, ours, shown_at in zip(waves, texts, said, times, strict=True)
        if ours.split()[-1:] == text.split()[-1:]
    ]
    wer = decode.count_errors(texts, list(said)).wer
    percentiles = np.percentile(delays or [np.nan], [50, 90])
    return f"{100 * wer:.2f}", f"{speed:.0f}", *(f"{x:.0f}" for x in percentiles)


def lines(run, sizes, waves, texts):
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            with contextlib.redirect_stdout(sys.stderr):
                export.main([run, folder, "--chunk-ms", str(size)])
            listeners = {
                "transcribe.py RUN -": ours(load(run, device="cpu", chunk_ms=size).recogniser),
                "sherpa-onnx, float32": sherpa(Path(folder), "model.onnx"),
                "sherpa-onnx, int8": sherpa(Path(folder), "model.int8.onnx"),
            }
        for name, listen in listeners.items():
            yield size, name, *measured(listen, waves, texts)


def endurance(recogniser, waves, hours):
    """The same utterances over and over, with no pause added between them."""
    blocks, peaks = itertools.cycle(torch.cat(waves).split(BLOCK)), []

    def watched():
        for share in 0.1, 0.9:
            yield from itertools.islice(blocks, round(share * hours * 3600 * 16000 / BLOCK))
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)

    for _ in live.texts(recogniser, watched()):
        pass
    table([f"Peak MiB after {6 * hours:g} min", f"After {60 * hours:g} min"], [peaks])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--chunk-ms", type=int, nargs="+", default=[320, 640])
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--hours", type=float, default=1, help="of listening, for the memory")
    args = parser.parse_args()
    torch.set_num_threads(1)
    rows, recogniser = sample(args.manifest, args.rows), load(args.run, device="cpu").recogniser
    waves = [audio.read(row.clip) for row in rows]
    texts = [recogniser.tokenizer.normalize(row.text) for row in rows]
    print(machine())
    if args.hours:
        endurance(recogniser, waves, args.hours)
    header = ["Chunk, ms", "Run by", "WER, %", "Speed", "Median delay, ms", "90th percentile"]
    table(header, list(lines(args.run, args.chunk_ms, waves, texts)))


if __name__ == "__main__":
    main()
