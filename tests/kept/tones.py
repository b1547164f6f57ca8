"""The corpus of the kept runs that chose their own validation set. It is made, and not stored."""

import json

import numpy as np
import soundfile

WORDS = ["go", "$3.50", "no", "up", "red"]
FLAGS = ["--layers", 1, "--width", 8, "--batch-seconds", 3, "--max-steps", 4, "--log-every", 1]
FLAGS += ["--save-every", 2, "--device", "cpu", "--precision", "fp32", "--augment", "none"]
FLAGS += ["--dropout", 0, "--optimizer", "adamw"]


def corpus(folder):
    folder.mkdir(parents=True)
    with (folder / "tones.jsonl").open("w") as file:
        for n in range(24):
            times = np.arange(8000 + 320 * n) / 16000
            soundfile.write(
                folder / f"{n}.wav", np.sin(2e3 * times * (1 + n / 4 + times)) / 2, 16000
            )
            row = {"audio_filepath": f"{n}.wav", "duration": len(times) / 16000}
            print(json.dumps(row | {"text": WORDS[n % 5], "speaker": str(n % 12)}), file=file)
    return folder / "tones.jsonl"
