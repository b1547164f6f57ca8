"""Draw the tour's pictures from a run: python docs/draw.py runs/demo [FOLDER]"""

import shutil
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import numpy as np
import torch

import audio
import augment
import checkpoint
import decode
import plots
from audio import FRAME_RATE, SAMPLE_RATE
from data import Plan
from index import open_index
from model import log_mels, spectrogram


def _utterance(wave: torch.Tensor, text: str, entries: list[augment.Entry], folder: Path) -> None:
    with plots.drawing(folder / "waveform.png", (10, 2)) as figure:
        axes, seconds = figure.subplots(), np.arange(len(wave)) / SAMPLE_RATE
        axes.plot(seconds, wave.numpy(), linewidth=0.3)
        axes.set(title=text, xlabel="seconds", xlim=(0, seconds[-1]))
    lengths, augmented = torch.tensor([len(wave)]), {}
    plots.features(
        folder / "mels.png", {"log-mels": log_mels(*spectrogram(wave[None], lengths))[0]}
    )
    for epoch in 0, 1:
        draws = augment.draw(entries, augment.row_keys(0, epoch, 0), 0)
        power, frames = spectrogram(*augment.apply("signal", wave[None].clone(), lengths, draws))
        mels, _ = augment.apply("features", log_mels(power, frames), frames, draws)
        augmented[f"in epoch {epoch + 1}"] = mels[0, : frames[0]]
    plots.features(folder / "augmented.png", augmented)


def _buckets(plan: Plan, path: Path) -> None:
    with plots.drawing(path, (10, 3)) as figure:
        corpus, batches = figure.subplots(1, 2)
        corpus.hist(plan.frames(plan.rows, 0, 0) / FRAME_RATE, 60)
        corpus.vlines(plan.edges / FRAME_RATE, 0, corpus.get_ylim()[1], "black", linewidth=0.7)
        corpus.set(title="the corpus and its bucket edges", xlabel="seconds", ylabel="rows")
        top = 0
        for update, _ in zip(plan.updates(0, 0), range(4), strict=False):
            places = top + np.arange(plan.heights[update.bucket])
            batches.barh(places, plan.edges[update.bucket] / FRAME_RATE, color="tab:orange")
            batches.barh(
                places[: len(update.rows)],
                plan.frames(update.rows, 0, 0) / FRAME_RATE,
                color="tab:blue",
            )
            top = places[-1] + 3
        batches.set(
            title="four updates: speech, then padding", xlabel="seconds", yticks=[], ylim=(top, -2)
        )


def main(run: Path, folder: Path) -> None:
    config = checkpoint.load(run).config
    valid = str(config.valid[0] if config.valid else run / "valid.jsonl")
    train = open_index(config.train or [run / "synthetic-speech" / "train.jsonl"])
    number, row = next(
        (n, row) for n, row in enumerate(open_index([valid]), 1) if len(row.text) > 14
    )
    entries = augment.parse(config.augment)
    folder.mkdir(exist_ok=True)
    _utterance(audio.read(row.clip), row.text, entries, folder)
    _buckets(
        Plan(train, np.arange(len(train)), entries, config.seed, config.batch_seconds),
        folder / "buckets.png",
    )
    decode.main([str(run), valid, "--row", str(number), "--plot", str(folder / "search.png")])
    shutil.copy(run / "curves.png", folder)


if __name__ == "__main__":
    main(
        Path(sys.argv[1]), Path(sys.argv[2]) if sys.argv[2:] else Path(__file__).parent / "pictures"
    )
