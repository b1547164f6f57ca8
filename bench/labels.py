"""Are wrong labels found? Swap a twentieth of AN4's transcripts, train on that, and decode it.

python bench/labels.py FOLDER
"""

import json
import random
import sys
from pathlib import Path

from common import child, corpus_file, machine, table


def swapped_corpus(path: Path) -> set[str]:
    """Write the manifest, and give the audio files whose transcripts are now another row's."""
    source = corpus_file("an4/train.jsonl")
    rows = [json.loads(line) for line in source.read_text().splitlines()]
    for row in rows:
        row["audio_filepath"] = str(source.parent / row["audio_filepath"])
    chosen = random.Random(0).sample(rows, len(rows) // 20)
    texts = [row["text"] for row in chosen]
    wrong = set()
    for row, text in zip(chosen, texts[1:] + texts[:1], strict=True):
        if text != row["text"]:
            wrong.add(row["audio_filepath"])
        row["text"] = text
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return wrong


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    corpus, run = folder / "swapped.jsonl", folder / "run"
    wrong = swapped_corpus(corpus)
    child("train.py", "--train", corpus, "--valid", corpus_file("an4/test.jsonl"), "--out", run)
    report, _, _ = child("decode.py", run, corpus)
    listed = report.partition("least likely")[2].splitlines()[1:-1]
    print(machine())
    lines = []
    for name, shown in ("twentieth", listed[: len(listed) // 2]), ("tenth", listed):
        found = sum(any(path in line for line in shown) for path in wrong)
        lines.append([f"{name}, {len(shown)} rows", f"{found} of {len(wrong)}"])
    table(["Listed as least likely", "Swapped rows among them"], lines)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
