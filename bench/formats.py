"""One recording as a WAV, an M4A, an MP4 and a WebM: its WER, and the memory at two lengths.

    python bench/formats.py RUN MANIFEST [--minutes 10] [--times 6]

It needs the ffmpeg command, only to make the files, with that program's default settings.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from common import child, machine, table

import audio
from corpus.index import open_index
from corpus.selection import everything
from decode import Scores, count_errors
from text import Normalizer

VIDEO = "-f lavfi -i color=s=64x64:r=1 -shortest"


def measured(run: str, source: Path, name: str, reference: str, times: int) -> list[str]:
    path = source.with_name(f"{times}.{name}")
    inputs = f"-stream_loop {times - 1} -i {source} {VIDEO if name == 'mp4' else ''}"
    subprocess.run(["ffmpeg", "-v", "error", *inputs.split(), "-ar", "48000", path], check=True)
    text, _, peak = child("transcribe.py", run, path)
    wer = Scores(count_errors([" ".join([reference] * times)], [text.strip()])).wer
    return [name, f"{audio.header_seconds(str(path)) / 60:.0f}", f"{100 * wer:.2f}", f"{peak:,.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("manifest")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--times", type=int, default=6, help="1 leaves the longer one out")
    args = parser.parse_args()
    corpus = everything(open_index([args.manifest]))
    count = round(len(corpus.rows) * args.minutes / 60 / corpus.hours)
    rows = (corpus.sample(count) * count)[:count]
    reference = " ".join(Normalizer()(row.text) for row in rows)
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "source.wav")
        soundfile.write(source, np.concatenate([audio.read(row.clip) for row in rows]), 16000)
        lines = (
            measured(args.run, source, name, reference, times)
            for times in sorted({1, args.times})
            for name in ("wav", "m4a", "mp4", "webm")
        )
        table(["File", "Minutes", "WER, %", "Peak MiB"], lines)


if __name__ == "__main__":
    main()
