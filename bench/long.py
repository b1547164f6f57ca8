"""One long recording against its utterances cut apart, and the memory for ten times its length.

    python bench/long.py RUN MANIFEST [--minutes 10] [--times 10]

The utterances are spread evenly over the manifest, repeated if they are too few, and joined into a
stereo file at 44.1 kHz.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from common import ROOT, child, machine, table

import audio
import manifest
from decode import count_errors
from text import Normalizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("manifest")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--times", type=int, default=10, help="1 leaves the longer one out")
    args = parser.parse_args()
    corpus = manifest.everything(manifest.open_index([args.manifest]))
    count = round(len(corpus.rows) * args.minutes / 60 / corpus.hours)
    rows = (list(corpus.sample(count)) * count)[:count]
    reference, lines = " ".join(Normalizer()(row.text) for row in rows), []
    with tempfile.TemporaryDirectory() as folder:
        apart, joined = Path(folder, "apart.jsonl"), Path(folder, "joined.wav")
        manifest.write(apart, (row.fields() for row in rows))
        output, seconds, _ = child(ROOT / "decode.py", args.run, apart)
        wer = json.loads(output.splitlines()[-1])["wer"]
        lines.append([f"{count} utterances", f"{100 * wer:.2f}", f"{seconds:.0f}", "", ""])
        for times in sorted({1, args.times}):
            with soundfile.SoundFile(joined, "w", 44_100, 2) as file:
                for row in rows * times:
                    wave = audio.resample(audio.read(row.clip), 160, 441).numpy()
                    file.write(np.outer(wave, [0.9, 0.5]))
            output, seconds, peak = child(
                ROOT / "transcribe.py", args.run, joined, "--format", "json"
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
