"""Write the current format's kept files, from synthetic speech: python tests/kept/make.py

Run it once for a new format. A released format's folder is never written again.
"""

import shutil
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE.parent.parent), str(HERE.parent)]

import soundfile  # noqa: E402
import tones  # noqa: E402
from helpers import rows_of, saved_by_transformers, saved_with_mels, train, write_lines  # noqa: E402
from stand_ins import saved_with_decoder  # noqa: E402

import export  # noqa: E402
import prepare  # noqa: E402
from extras import synth  # noqa: E402
from harness.migrations import FORMAT  # noqa: E402


def keep(run: Path, target: Path) -> None:
    shutil.copy(run / "best.pt", target)
    for frozen in run.glob("frozen-*.pt"):
        shutil.copy(frozen, target.parent)


def main(work: Path, kept: Path) -> None:
    kept.mkdir()
    rows = rows_of(synth.make_corpus(work / "speech", train_rows=40, valid_rows=1)[0])
    rows = sorted((row for row in rows if " " in row["text"]), key=lambda row: row["duration"])[:3]
    for row in rows:
        flac = Path(row["audio_filepath"]).with_suffix(".flac")
        soundfile.write(flac, *soundfile.read(row["audio_filepath"]))
        row["audio_filepath"] = str(flac)
    shutil.copy(rows[0]["audio_filepath"], kept / "speech.flac")
    prepare.main(["shard", str(write_lines(work / "rows.jsonl", rows)), str(work / "shards")])
    shards = shutil.copytree(work / "shards", kept / "shards", ignore=shutil.ignore_patterns(".*"))
    common = ["--train", work / shards.name, "--valid", work / shards.name, "--device", "cpu"]
    common += ["--augment", "none", "--dropout", 0, "--log-every", 100]

    size = ["--layers", 1, "--width", 16, "--max-steps", 300]
    train(*common, *size, "--head", "attention", "--out", work / "run")
    left_out = shutil.ignore_patterns(".*", "previous.pt", "curves.png")
    shutil.copytree(work / "run", kept / "run", ignore=left_out)

    train("--train", tones.corpus(work / "tones"), "--out", work / "stopped", *tones.FLAGS)
    (work / "stopped" / "previous.pt").replace(work / "stopped" / "last.pt")
    (work / "stopped" / "best.pt").unlink()
    shutil.copytree(work / "stopped", kept / "stopped", ignore=left_out)

    saved_by_transformers(work / "wav2vec2")
    tuning = ["--pretrained", work / "wav2vec2", "--encoder-lr", 0.01, "--lr", 0.02]
    train(*common, *tuning, "--max-steps", 800, "--head", "transducer", "--out", work / "tuned")
    keep(work / "tuned", kept / "pretrained.pt")

    others = {"streaming": ["--streaming", "--layers", 1, "--width", 16]}
    for family, flags in (
        ("whisper", [*size[:4], "--head", "ctc"]),
        ("parakeet", ["--train-layers", 3]),
    ):
        saved_with_mels(work / family, family)
        others[family] = ["--pretrained", work / family, "--encoder-lr", 0.01, "--lr", 0.01, *flags]
    for name, flags in others.items():
        train(*common, *flags, "--max-steps", 500, "--out", work / f"{name}-run")
        keep(work / f"{name}-run", kept / f"{name}.pt")

    tuning = ["--head", "published", "--encoder-lr", 0.02, "--lr", 0.01, "--train-layers", 1]
    for family in "tdt", "whisper":
        saved_with_decoder(source := work / f"with-{family}", family)
        out = work / f"with-{family}-run"
        train(*common, *size, *tuning, "--pretrained", source, "--out", out)
        keep(out, kept / f"{family}-decoder.pt")
        export.main([str(out), str(kept / f"{family}-exported"), "--format", "safetensors"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), HERE / str(FORMAT))
