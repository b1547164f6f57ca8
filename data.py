"""Buckets, the plan of batches, and the loader.

The plan is a pure function of the corpus, the seed, `batch_seconds` and the augmentations that
change length. Every rank plans the same epoch and takes its slice, so ranks, workers and memory
change only the speed, and a position in a run is two integers: the epoch and the update in it.

An update is a fixed number of rows from one bucket, padded to that bucket's edge. With so few
shapes, peak memory is known before step 1 and the compiler has little to compile.

Shapes: B rows, S samples, U tokens. Lengths and edges are in frames of 10 ms.
"""

import itertools
import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

import audio
import augment
from audio import FRAME_RATE, HOP_SAMPLES, SAMPLE_RATE
from index import Index
from manifest import Row
from ranks import COUNT, RANK
from text import Tokenizer, frames_needed

_MOST_BUCKETS = 32
_ENOUGH_PADDING = 0.03  # add no bucket once padding is this low: each is a shape to compile
_READS_IN_FLIGHT = 16


def choose_edges(frames: np.ndarray, longest: int, most: int) -> np.ndarray:
    """The edges of at most `most` buckets that leave the least padding, by dynamic programming."""
    grid = 8 * math.ceil(longest / 8 / 1000)  # edges suit any subsampling, and bins stay few
    tops, counts = np.unique(-(-np.append(frames, longest) // grid) * grid, return_counts=True)
    below = np.append(0, counts.cumsum())
    # cost[i, j]: the padded frames of one bucket that holds bins i to j.
    cost = (below[None, 1:] - below[:-1, None]) * tops.astype(float)
    cost[cost <= 0] = np.inf
    best = cost[0]  # best[j]: the least for bins 0 to j, with the buckets so far
    starts: list[np.ndarray] = []
    good_enough = frames.sum() / (1 - _ENOUGH_PADDING)
    while len(starts) + 1 < min(most, len(tops)) and best[-1] > good_enough:
        choices = best[:-1, None] + cost[1:]
        best = choices.min(0)
        starts.append(choices.argmin(0))
    ends = [len(tops) - 1]
    for previous_end in reversed(starts):
        ends.append(previous_end[ends[-1]])
    return tops[ends[::-1]]


class Update(NamedTuple):
    epoch: int
    number: int  # within the epoch
    epoch_updates: int
    bucket: int
    rows: np.ndarray  # at most the bucket's height; filler makes up the rest
    seconds: float  # planned, over all ranks: what the loss is divided by
    window: int  # of tars, under `shard_window`

    @property
    def epochs_done(self) -> float:
        return self.epoch + self.number / self.epoch_updates


class Epoch(NamedTuple):
    """Update `i` takes `sizes[i]` rows of `order`, from `starts[i]` on, padded for `buckets[i]`."""

    order: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    buckets: np.ndarray
    windows: np.ndarray


class Plan:
    def __init__(
        self, index: Index, rows: np.ndarray, entries: list[augment.Entry], seed: int,
        batch_seconds: float, shard_window: int | None = None,
    ) -> None:  # fmt: skip
        self.index, self.rows, self.entries, self.seed = index, rows, entries, seed
        self.shard_window = shard_window
        self.ramp_epochs = math.inf  # known once the run's length is, which needs the first epoch
        self._latest: tuple[int, Epoch] | None = None
        sample = rows[:: 1 + len(rows) // 100_000]
        frames = np.concatenate([self.frames(sample, end, clock=end) for end in (0, 1)])
        durations = index.records["duration"][rows]
        longest = augment.most_frames(entries, round(durations.max() * SAMPLE_RATE))
        most = min(_MOST_BUCKETS, int(durations.sum() / batch_seconds / 4))
        self.edges = choose_edges(frames, longest, most)
        heights = np.clip(batch_seconds * FRAME_RATE // self.edges, 1, len(rows))
        # A multiple of 8 divides evenly among the usual numbers of GPUs.
        self.heights = np.where(heights < 16, heights, np.rint(heights / 8) * 8).astype(int)
        if len(self.edges) == 1:  # share a tiny corpus evenly, or its last update is mostly filler
            self.heights[0] = math.ceil(len(rows) / math.ceil(len(rows) / self.heights[0]))

    def clock(self, epochs_done: float) -> float:
        return min(1.0, epochs_done / self.ramp_epochs)

    def draws(self, rows: np.ndarray, epoch: int, clock: float) -> augment.Draws:
        records = self.index.records
        keys = augment.row_keys(self.seed, epoch, rows)
        pace = records["characters"][rows] / records["duration"][rows]
        return augment.draw(self.entries, keys, clock, pace)

    def frames(self, rows: np.ndarray, epoch: int, clock: float) -> np.ndarray:
        """Each row's length in this epoch, after any change of speed."""
        samples = np.rint(self.index.records["duration"][rows] * SAMPLE_RATE).astype(int)
        return augment.final_frames(self.draws(rows, epoch, clock), samples)

    def epoch(self, epoch: int) -> Epoch:
        if self._latest is None or self._latest[0] != epoch:
            self._latest = None  # free it before making the next
            self._latest = epoch, self._planned(epoch)
        return self._latest[1]

    def _planned(self, epoch: int) -> Epoch:
        rng = np.random.default_rng([self.seed, epoch])
        chunks = np.array_split(self.rows, 1 + len(self.rows) // 32_768)  # each stays in the cache
        lengths = (self.frames(rows, epoch, self.clock(epoch)) for rows in chunks)
        homes = np.concatenate([self.edges.searchsorted(each).astype(np.uint8) for each in lengths])
        members, starts, sizes, buckets = [], [], [], []
        start = end = 0
        for bucket, (edge, height) in enumerate(zip(self.edges, self.heights, strict=True)):
            rows = rng.permutation(self.rows[homes == bucket])
            if self.shard_window:
                rows = rows[np.argsort(self._windows(rows, epoch), kind="stable")]
            members.append(rows)
            end += len(rows)
            # Leftovers spill into the next bucket, unless filler here is less padding than that.
            left = (end - start) % height
            spills = bucket + 1 < len(self.edges) and left * self.edges[bucket + 1] < height * edge
            stop = end - left if spills else end
            starts.append(np.arange(start, stop, height))
            sizes.append(np.minimum(height, stop - starts[-1]))
            buckets.append(np.full(len(starts[-1]), bucket))
            start = stop
        updates = np.stack([np.concatenate(column) for column in (starts, sizes, buckets)])
        order, updates = np.concatenate(members), rng.permutation(updates, axis=1)
        windows = self._windows(order[updates[0] + updates[1] - 1], epoch)  # of each last row
        in_turn = np.argsort(windows, kind="stable")
        return Epoch._make([order, *updates[:, in_turn], windows[in_turn]])

    def _tar_order(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self.seed, epoch, 1]).permutation(len(self.index.tars))

    def _windows(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        """With `shard_window`, an epoch goes through the shuffled tars that many at a time."""
        if not self.shard_window:
            return np.zeros(len(rows), int)
        places = np.argsort(self._tar_order(epoch))
        return places[self.index.records["tar"][rows]] // self.shard_window

    def tars_from(self, update: Update) -> list[str]:
        """The tars of this update's window and of the next."""
        count = self.shard_window or 0
        order = np.append(self._tar_order(update.epoch), self._tar_order(update.epoch + 1))
        return [self.index.tars[tar] for tar in order[update.window * count :][: 2 * count]]

    def updates(self, first_epoch: int, first_number: int) -> Iterator[Update]:
        """Every update from this position on, without end."""
        for epoch in itertools.count(first_epoch):
            order, starts, sizes, buckets, windows = self.epoch(epoch)
            for number in range(first_number if epoch == first_epoch else 0, len(starts)):
                rows = order[starts[number] :][: sizes[number]].copy()
                seconds = float(self.frames(rows, epoch, self.clock(epoch)).sum()) / FRAME_RATE
                bucket, window = int(buckets[number]), int(windows[number])
                yield Update(epoch, number, len(starts), bucket, rows, seconds, window)


def split(height: int, ranks: int, most_rows: int) -> tuple[int, int]:
    """The parts that each rank runs in an update, and their rows: the fewest that fit, equal."""
    parts = math.ceil(height / (ranks * most_rows))
    return parts, math.ceil(height / (ranks * parts))


class Batch(NamedTuple):
    waves: Tensor  # (B, S)
    sample_lengths: Tensor  # (B,)
    tokens: Tensor  # (B, U)
    token_lengths: Tensor  # (B,)
    weights: Tensor  # (B,): 0 for filler, and for a row that was set aside
    rows: np.ndarray  # those of the index, which come before the filler
    problems: dict[int, str]
    draws: augment.Draws | None = None
    edge: int = 0
    codec_seconds: float = 0.0

    def parts(self, height: int) -> list["Batch"]:
        """Equal parts, as views. Cut late, since each tensor from a worker holds a file open."""
        assert self.draws
        parts = []
        for start in range(0, len(self.waves), height):
            share = slice(start, start + height)
            *tensors, rows = (field[share] for field in self[:6])
            problems = {row: self.problems[row] for row in rows.tolist() if row in self.problems}
            draws, seconds = self.draws.part(share), self.codec_seconds * (start == 0)
            parts.append(Batch._make([*tensors, rows, problems, draws, self.edge, seconds]))
        return parts


class _Utterance(NamedTuple):
    wave: Tensor
    tokens: list[int]
    weight: float = 1.0
    problem: str = ""


_FILLER = _Utterance(torch.zeros(HOP_SAMPLES), [], weight=0.0)


def _collate(utterances: list[_Utterance], rows: np.ndarray) -> Batch:
    waves, tokens, weights, problems = zip(*utterances, strict=True)
    return Batch(
        pad_sequence(list(waves), batch_first=True),
        torch.tensor([len(wave) for wave in waves]),
        pad_sequence([torch.tensor([*row, 0]) for row in tokens], batch_first=True),
        torch.tensor([len(row) for row in tokens]),
        torch.tensor(weights),
        rows,
        {int(row): problem for row, problem in zip(rows, problems, strict=False) if problem},
    )


def _decode(row: Row, strict: bool) -> tuple[tuple[np.ndarray, int] | None, str]:
    """A row's samples and rate, and its problem. Unless strict, a wrong duration is only noted."""
    if row.problem:
        return None, row.problem
    try:
        try:
            return audio.decode(row.clip), ""
        except audio.WrongDuration as error:
            return None if strict else audio.decode(row.clip, strict=False), str(error)
    except audio.BadAudio as error:
        return None, str(error)


def _read(
    index: Index, rows: np.ndarray, tokenizer: Tokenizer, strict: bool
) -> Iterator[_Utterance]:
    """Several reads at a time, as a network disk answers each one slowly."""
    listed = [index[row] for row in rows]
    with ThreadPoolExecutor(_READS_IN_FLIGHT) as pool:
        decoded = pool.map(_decode, listed, itertools.repeat(strict))
        for row, (sound, problem) in zip(listed, decoded, strict=True):
            if sound is None:
                yield _FILLER._replace(problem=problem)
            else:
                yield _Utterance(audio.convert(*sound), tokenizer.encode(row.text), 1.0, problem)


@dataclass
class Scoring(Dataset):
    """Reads the batches of `scoring_batches`: whole rows, with no augmentation."""

    index: Index
    tokenizer: Tokenizer

    def __getitem__(self, rows: np.ndarray) -> Batch:
        return _collate(list(_read(self.index, rows, self.tokenizer, strict=False)), rows)


def scoring_batches(index: Index, rows: np.ndarray, seconds: float) -> Iterator[np.ndarray]:
    """Every row once, longest first, in batches of at most `seconds` with their padding."""
    durations = index.records["duration"]
    rows = rows[np.argsort(-durations[rows], kind="stable")]
    while len(rows):
        count = max(1, int(seconds / max(durations[rows[0]], 0.5)))
        yield rows[:count]
        rows = rows[count:]


@dataclass
class Training(Dataset):
    """Reads one rank's share of an update, filled up to equal parts of the bucket's fixed shape."""

    plan: Plan
    tokenizer: Tokenizer
    framing: audio.Framing  # the encoder's
    most_rows: list[int]  # that fit in memory at once, for each bucket
    rank: int = RANK
    ranks: int = COUNT

    def _split(self, update: Update) -> tuple[int, int]:
        return split(self.plan.heights[update.bucket], self.ranks, self.most_rows[update.bucket])

    def in_parts(self, loaded: tuple[Update, Batch]) -> tuple[Update, list[Batch]]:
        update, batch = loaded
        return update, batch.parts(self._split(update)[1])

    def __getitem__(self, update: Update) -> tuple[Update, Batch]:
        edge, rows = int(self.plan.edges[update.bucket]), update.rows[self.rank :: self.ranks]
        filler = math.prod(self._split(update)) - len(rows)
        utterances = list(_read(self.plan.index, rows, self.tokenizer, strict=True))
        utterances += [_FILLER] * filler
        stand_ins = np.append(rows, np.full(filler, update.rows[0]))
        # Speeds read the clock at the epoch's start, as the plan did, and the rest read it now.
        draws = self.plan.draws(stand_ins, update.epoch, self.plan.clock(update.epoch))
        draws = draws._replace(clock=self.plan.clock(update.epochs_done))
        frames = augment.final_frames(draws, np.array([len(each.wave) for each in utterances]))
        fitted = [
            self._fitted(*pair, edge) for pair in zip(utterances, frames.tolist(), strict=True)
        ]
        batch, began = _collate(fitted, rows), time.perf_counter()
        waves, _ = augment.apply("workers", batch.waves, batch.sample_lengths, draws)
        return update, batch._replace(
            waves=waves, draws=draws, edge=edge, codec_seconds=time.perf_counter() - began
        )

    def _fitted(self, utterance: _Utterance, frames: int, edge: int) -> _Utterance:
        if frames > edge:  # its duration was rounded down: play it a little faster, never cut it
            percent = math.ceil(100 * frames / (edge - 4))
            utterance = utterance._replace(wave=audio.resample(utterance.wave, percent, 100))
            frames = (frames - 1) * 100 // percent
        # Its loss would be infinite, and a weight of 0 would not help: NaN times 0 is NaN.
        output_frames = max(self.framing.frames((frames - 1) * HOP_SAMPLES), 1)
        if frames_needed(utterance.tokens) > output_frames:
            problem = "is too short for its transcript. Check the text, or lower --subsampling"
            return _FILLER._replace(problem=problem)
        return utterance
