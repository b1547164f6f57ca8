"""One long recording against its utterances cut apart, and the memory for ten times its length.

    python bench/long.py RUN MANIFEST [--minutes 10] [--times 10] [--snr 15] [--gapless]

The utterances are spread evenly over the manifest, repeated if they are too few, and joined into a
stereo file at 44.1 kHz. Noise and trimming are the same whether they are apart or joined.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import soundfile
import torch
from common import ROOT, child, machine, table

import audio
import manifest
from decode import count_errors
from harness.corpus import open_corpus
from text import Normalizer


def changed(row: manifest.Row, snr: float | None, gapless: bool) -> torch.Tensor:
    wave = audio.read(row.clip)
    if gapless:  # 40 ms are left on each side
        levels = wave.unfold(0, 160, 160).diff().std(1)
        loud = (levels > 0.08 * levels.max()).nonzero()
        wave = wave[max(int(loud[0]) - 4, 0) * 160 : (int(loud[-1]) + 5) * 160]
    if snr is not None:
        wave = wave + torch.randn_like(wave) * wave.std() * 10 ** (-snr / 20)
    return wave


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("manifest")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--times", type=int, default=10, help="1 leaves the longer one out")
    parser.add_argument("--snr", type=float, help="add white noise, so many dB under the speech")
    parser.add_argument("--gapless", action="store_true", help="trim each utterance's pauses")
    parser.add_argument("--chunk-ms", help="for a streaming model")
    args = parser.parse_args()
    live = ["--chunk-ms", args.chunk_ms] if args.chunk_ms else []
    torch.manual_seed(0)
    corpus = manifest.everything(open_corpus([args.manifest]))
    count = round(len(corpus.ids) * args.minutes / 60 / corpus.hours)
    rows = (list(corpus.sample(count)) * count)[:count]
    reference, lines = " ".join(Normalizer()(row.text) for row in rows), []
    with tempfile.TemporaryDirectory() as folder:
        apart, joined = Path(folder, "apart.jsonl"), Path(folder, "joined.wav")
        paths = [f"{folder}/{number}.wav" for number in range(count)]
        for path, row in zip(paths, rows, strict=True):
            soundfile.write(path, changed(row, args.snr, args.gapless), 16_000, "FLOAT")
        listed = zip(paths, rows, strict=True)
        manifest.write(apart, ({"audio_filepath": path, "text": row.text} for path, row in listed))
        output, seconds, _ = child(ROOT / "decode.py", args.run, apart, *live)
        wer = json.loads(output.splitlines()[-1])["wer"]
        lines.append([f"{count} utterances", f"{100 * wer:.2f}", f"{seconds:.0f}", "", ""])
        for times in sorted({1, args.times}):
            with soundfile.SoundFile(joined, "w", 44_100, 2) as file:
                for path in paths * times:
                    wave = audio.resample(audio.read(path), 160, 441).numpy()
                    file.write(np.outer(wave, [0.9, 0.5]))
            output, seconds, peak = child(
                ROOT / "transcribe.py", args.run, joined, "--format", "json", *live
            )
            result = json.loads(output)
            wer = count_errors([" ".join([reference] * times)], [result["text"]]).wer
            moments = [word[end] for word in result["words"] for end in ("start", "end")]
            name = f"Joined, {result['duration'] / 60:.0f} min"
            is_ordered = moments == sorted(moments)
            lines.append([name, f"{100 * wer:.2f}", f"{seconds:.0f}", f"{peak:,.0f}", is_ordered])
    print(machine())
    table(["Audio", "WER, %", "Seconds", "Peak MiB", "Times in order"], lines)


if __name__ == "__main__":
    main()
