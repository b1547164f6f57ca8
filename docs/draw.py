"""Draw the tour's pictures from a run: python docs/draw.py runs/demo [FOLDER]"""

import shutil
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import numpy as np
import torch

import audio
import augment
import manifest
from augment_syntax import Entry
from data import BucketSampler
from extras.pictures import draw_features, drawing
from harness import checkpoint, decode_command
from harness.corpus import open_corpus
from harness.layout import CURVES, VALID
from model import FRAME_RATE, SAMPLE_RATE, Encoder

WORKED = [(0.3, 0.6, 0.1), (0.5, 0.2, 0.3), (0.5, 0.1, 0.4)]  # by frame: the blank, n and o
_STATES = "_n_o_"


def _sources(state: int) -> list[int]:
    """A path stays, moves on by one, or skips the blank between two letters."""
    return {0: [0], 3: [3, 2, 1]}.get(state, [state, state - 1])


def lattice() -> np.ndarray:
    """(states, frames): the summed probability of the paths that are in each state."""
    sums = np.zeros((len(_STATES), len(WORKED)))
    for frame, probabilities in enumerate(WORKED):
        for state, token in enumerate(_STATES):
            arriving = sums[_sources(state), frame - 1].sum() if frame else state < 2
            sums[state, frame] = arriving * probabilities["_no".index(token)]
    return sums


def _lattice(path: Path) -> None:
    sums = lattice()
    useful = {(len(WORKED) - 1, 3), (len(WORKED) - 1, 4)}  # on a path that finishes the text
    with drawing(path, (6, 4)) as figure:
        axes = figure.subplots()
        for frame in range(len(WORKED) - 1, 0, -1):
            for state in range(len(_STATES)):
                for source in filter(lambda each: sums[each, frame - 1], _sources(state)):
                    colour = "C0" if (frame, state) in useful else "0.85"
                    if (frame, state) in useful:
                        useful.add((frame - 1, source))
                    arrow = {"arrowstyle": "->", "color": colour, "shrinkA": 20, "shrinkB": 20}
                    axes.annotate("", (frame, state), (frame - 1, source), arrowprops=arrow)
        for state, frame in np.argwhere(sums).tolist():
            colour = "C0" if (frame, state) in useful else "0.7"
            box = {"boxstyle": "round", "facecolor": "white", "edgecolor": colour}
            label = f"{sums[state, frame]:.3f}"
            axes.text(frame, state, label, ha="center", va="center", color=colour, bbox=box)
        axes.set_xticks(range(len(WORKED)), [f"frame {n + 1}" for n in range(len(WORKED))])
        axes.set_yticks(range(len(_STATES)), ["blank", "n", "blank", "o", "blank"], fontsize=12)
        axes.set(xlim=(-0.4, len(WORKED) - 0.6), ylim=(len(_STATES) - 0.5, -0.5))
        axes.set_title(f'the paths that spell "no" sum to {sums[-2:, -1].sum():.3f}')


def _utterance(wave: torch.Tensor, text: str, entries: list[Entry], folder: Path) -> None:
    with drawing(folder / "waveform.png", (10, 2)) as figure:
        axes, seconds = figure.subplots(), np.arange(len(wave)) / SAMPLE_RATE
        axes.plot(seconds, wave.numpy(), linewidth=0.3)
        axes.set(title=text, xlabel="seconds", xlim=(0, seconds[-1]))
    lengths, augmented = torch.tensor([len(wave)]), {}
    draw_features(folder / "mels.png", {"log-mels": Encoder.features(wave[None], lengths)[0][0]})
    for epoch in 0, 1:
        draws = augment.draw(entries, augment.hash_keys(0, epoch, 0), clock=1)
        augmenting = partial(augment.apply, draws=draws)
        mels, frames = Encoder.features(wave[None].clone(), lengths, augmenting)
        augmented[f"draw {epoch + 1}"] = mels[0, : frames[0]]
    draw_features(folder / "augmented.png", augmented)


def _buckets(sampler: BucketSampler, path: Path) -> None:
    with drawing(path, (10, 3)) as figure:
        corpus, batches = figure.subplots(1, 2)
        corpus.hist(sampler.frames(sampler.ids, 0, 0) / FRAME_RATE, 60)
        corpus.vlines(
            sampler.boundaries / FRAME_RATE, 0, corpus.get_ylim()[1], "black", linewidth=0.7
        )
        corpus.set(
            title="the corpus and its bucket boundaries", xlabel="seconds", ylabel="utterances"
        )
        top = 0
        for step, _ in zip(sampler.batches(), range(4), strict=False):
            places = top + np.arange(sampler.batch_sizes[step.bucket])
            batches.barh(places, sampler.boundaries[step.bucket] / FRAME_RATE, color="tab:orange")
            batches.barh(
                places[: len(step.ids)],
                sampler.frames(step.ids, 0, 0) / FRAME_RATE,
                color="tab:blue",
            )
            top = places[-1] + 3
        batches.set(
            title="four steps: speech, then padding", xlabel="seconds", yticks=[], ylim=(top, -2)
        )


def main(run: Path, folder: Path) -> None:
    config = checkpoint.load(run).config
    valid = str(config.valid[0] if config.valid else run / VALID)
    train = manifest.everything(open_corpus(config.train))
    rows = manifest.everything(open_corpus([valid]))
    number, row = next((n, row) for n, row in enumerate(rows, 1) if len(row.text) > 14)
    entries = augment.parse(config.augment)
    folder.mkdir(exist_ok=True)
    _lattice(folder / "lattice.png")
    _utterance(audio.read(row.clip), row.text, entries, folder)
    _buckets(
        BucketSampler(train, config.batch_seconds, entries, config.seed), folder / "buckets.png"
    )
    plot = ["--plot", str(folder / "search.png"), "--overwrite"]  # a clone's has no receipt
    decode_command.main([str(run), valid, "--row", str(number), *plot])
    shutil.copy(run / CURVES, folder)


if __name__ == "__main__":
    main(
        Path(sys.argv[1]), Path(sys.argv[2]) if sys.argv[2:] else Path(__file__).parent / "pictures"
    )
