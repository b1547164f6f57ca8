"""From a corpus to batches: buckets, the plan of each epoch, the dataset and the `DataLoader`.

A row is one utterance with its transcript. `corpus/` reads people's manifests into an `Index`, in
which a row is known by its number. This file decides which rows go together, and reads them.

Utterances differ in length, and a batch is padded to its longest. So rows are sorted into buckets
by length, and an update takes a fixed number of rows from one bucket, padded to that bucket's edge
(its greatest length). With so few shapes, the peak of memory is known before step 1.

The plan depends on the corpus and the settings, and never on the machine. Every rank (one process
of the job, as a rule with a GPU of its own) makes the same plan and reads its own share. It cuts
that share into micro-batches, as many rows as fit in memory at a time. So more ranks or less memory
give the same updates, and a position in a run is two integers: the epoch, and the update within it.

Augmentation (the next file) matters here because it changes a row's speed, and so its length. An
entry is one effect of `--augment`, and draws are its random values for each row. They may depend
on a clock, which runs from 0 at the start of the training to 1 at its end.

Try: python train.py --dry-run

Shapes: B rows, S samples, U tokens. Edges and lengths are in frames of 10 ms.
"""

import itertools
import math
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

import audio
import augment
from audio import FRAME_RATE, HOP_SAMPLES, SAMPLE_RATE, frame_count
from corpus.index import Index
from corpus.manifest import Row
from runtime import workers
from runtime.ranks import COUNT, RANK
from text import BLANK, Tokenizer, frames_needed

_MOST_BUCKETS = 32
_ENOUGH_PADDING = 0.03  # add no bucket once padding is this low: each is a shape to compile
_READS_IN_FLIGHT = 16
_SPARE_SECONDS = 60  # that wrong durations may add to a batch in scoring, with its padding


# The plan: which rows make up each update.


def _rounded_up(x: Any, multiple: int) -> Any:
    return (x + multiple - 1) // multiple * multiple


def choose_edges(frames: np.ndarray, longest: int, most: int) -> np.ndarray:
    """The edges of at most `most` buckets that leave rows of these lengths the least padding.

    Lengths of 90, 95 and 400 give the edges 96 and 400. A first reading can skip how.
    """
    # Count the rows in about a thousand bins of length. A multiple of 8 suits any subsampling.
    bin_frames = 8 * math.ceil(longest / 8 / 1000)
    tops, counts = np.unique(
        _rounded_up(np.append(frames, longest), bin_frames), return_counts=True
    )
    rows_below = np.append(0, counts.cumsum())
    # cost[i, j]: the frames, padding and all, of one bucket that holds bins i to j.
    cost = (rows_below[None, 1:] - rows_below[:-1, None]) * tops.astype(float)
    cost[cost <= 0] = np.inf  # where j is before i

    # Dynamic programming. best[j] is the least cost of bins 0 to j, and each round allows one
    # more bucket: the best of the bins up to some i, and then a new bucket from i + 1 to j.
    best = cost[0]
    previous_ends: list[np.ndarray] = []  # for each round and each j, that i
    good_enough = frames.sum() / (1 - _ENOUGH_PADDING)
    while len(previous_ends) + 1 < min(most, len(tops)) and best[-1] > good_enough:
        choices = best[:-1, None] + cost[1:]
        best = choices.min(0)
        previous_ends.append(choices.argmin(0))

    ends = [len(tops) - 1]  # walk back from the last bin, to find where each bucket ended
    for previous_end in reversed(previous_ends):
        ends.append(previous_end[ends[-1]])
    return tops[ends[::-1]]


class Update(NamedTuple):
    """The rows from which one step learns, over all ranks."""

    epoch: int
    number: int  # within the epoch
    epoch_updates: int  # how many this epoch has
    bucket: int
    rows: np.ndarray  # at most the bucket's batch size; silent filler makes up the rest
    seconds: float  # of audio in these rows: what the loss is divided by
    window: int  # of tars, and 0 without --shard-window

    @property
    def epochs_done(self) -> float:
        return self.epoch + self.number / self.epoch_updates


class Epoch(NamedTuple):
    """Update `i` takes `sizes[i]` rows of `order`, from `starts[i]` on, padded for `buckets[i]`.

    These are arrays, as a list of millions of `Update`s would take gigabytes.
    """

    order: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    buckets: np.ndarray
    windows: np.ndarray


class Plan:
    """The buckets of a run, and the updates of any of its epochs. `entries` are `--augment`'s."""

    def __init__(
        self, index: Index, rows: np.ndarray, entries: list[augment.Entry], seed: int,
        batch_seconds: float, shard_window: int | None = None,
    ) -> None:  # fmt: skip
        self.index, self.rows, self.entries, self.seed = index, rows, entries, seed
        self.shard_window = shard_window
        self.ramp_epochs = math.inf  # --augment-ramp: set later, as its default needs an epoch
        self._latest: tuple[int, Epoch] | None = None
        self.edges = self._edges(batch_seconds)
        self.batch_sizes = self._batch_sizes(batch_seconds)

    def _edges(self, batch_seconds: float) -> np.ndarray:
        # The buckets must suit the lengths at both ends of the run, as augmentation may change.
        sample = self.rows[:: 1 + len(self.rows) // 100_000]
        at_start, at_end = self.frames(sample, 0, clock=0), self.frames(sample, 1, clock=1)
        durations = self.index.records["duration"][self.rows]
        longest = augment.most_frames(self.entries, round(durations.max() * SAMPLE_RATE))
        epoch_updates = durations.sum() / batch_seconds
        most_buckets = min(_MOST_BUCKETS, int(epoch_updates / 4))
        return choose_edges(np.concatenate([at_start, at_end]), longest, most_buckets)

    def _batch_sizes(self, batch_seconds: float) -> np.ndarray:
        """The rows in an update, for each bucket: many short ones, or a few long ones."""
        sizes = np.clip(batch_seconds * FRAME_RATE // self.edges, 1, len(self.rows))
        # A multiple of 8 divides evenly among the usual numbers of GPUs.
        sizes = np.where(sizes < 16, sizes, np.rint(sizes / 8) * 8).astype(int)
        if len(sizes) == 1:  # share a tiny corpus evenly, or its last update is mostly filler
            updates = math.ceil(len(self.rows) / sizes[0])
            sizes[0] = math.ceil(len(self.rows) / updates)
        return sizes

    @property
    def heights(self) -> np.ndarray:
        """The name that `batch_sizes` was released under. Programs may still use it."""
        return self.batch_sizes

    def clock(self, epochs_done: float) -> float:
        """From 0 to 1 over the run, for augmentation that grows or fades."""
        return min(1.0, epochs_done / self.ramp_epochs)

    def draws(self, rows: np.ndarray, epoch: int, clock: float) -> augment.Draws:
        """How these rows will be augmented in this epoch."""
        records = self.index.records
        keys = augment.row_keys(self.seed, epoch, rows)
        seconds = records["duration"][rows]
        return augment.draw(
            self.entries, keys, clock, records["characters"][rows] / seconds, seconds
        )

    def frames(self, rows: np.ndarray, epoch: int, clock: float) -> np.ndarray:
        """Each row's length in this epoch, after any change of speed."""
        samples = np.rint(self.index.records["duration"][rows] * SAMPLE_RATE).astype(int)
        return augment.final_frames(self.draws(rows, epoch, clock), samples)

    def updates(self, first_epoch: int, first_number: int) -> Iterator[Update]:
        """Every update from this position on, without end."""
        for epoch in itertools.count(first_epoch):
            order, starts, sizes, buckets, windows = self.epoch(epoch)
            for number in range(first_number if epoch == first_epoch else 0, len(starts)):
                rows = order[starts[number] : starts[number] + sizes[number]].copy()
                seconds = float(self.frames(rows, epoch, self.clock(epoch)).sum()) / FRAME_RATE
                bucket, window = int(buckets[number]), int(windows[number])
                yield Update(epoch, number, len(starts), bucket, rows, seconds, window)

    def epoch(self, epoch: int) -> Epoch:
        if self._latest is None or self._latest[0] != epoch:
            self._latest = None  # free the last one before making the next
            self._latest = epoch, self._planned(epoch)
        return self._latest[1]

    def _planned(self, epoch: int) -> Epoch:
        """Shuffle the rows within each bucket, cut them into updates, and shuffle the updates."""
        rng = np.random.default_rng([self.seed, epoch])
        bucket_of_row = self._bucket_of_row(epoch)
        by_bucket = []
        for bucket in range(len(self.edges)):
            rows = rng.permutation(self.rows[bucket_of_row == bucket])
            if self.shard_window:
                rows = rows[np.argsort(self._windows(rows, epoch), kind="stable")]
            by_bucket.append(rows)
        order = np.concatenate(by_bucket)

        starts, sizes, buckets = self._cut([len(rows) for rows in by_bucket])
        windows = self._windows(order[starts + sizes - 1], epoch)  # by each update's last row
        turns = rng.permutation(len(starts))
        if self.shard_window:
            turns = turns[np.argsort(windows[turns], kind="stable")]
        return Epoch(order, starts[turns], sizes[turns], buckets[turns], windows[turns])

    def _bucket_of_row(self, epoch: int) -> np.ndarray:
        """The first bucket that is long enough for each row."""
        buckets = []
        for rows in np.array_split(self.rows, 1 + len(self.rows) // 32_768):  # in the CPU's cache
            frames = self.frames(rows, epoch, self.clock(epoch))
            buckets.append(self.edges.searchsorted(frames).astype(np.uint8))
        return np.concatenate(buckets)

    def _cut(self, row_counts: list[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The start, size and bucket of each update, with the buckets' rows laid end to end."""
        starts, sizes, buckets = [], [], []
        start = 0
        for bucket, end in enumerate(itertools.accumulate(row_counts)):
            batch_size = self.batch_sizes[bucket]
            # The rows that are left over join the next bucket, if that pads them less than
            # filler would pad a last, short update here.
            left_over = (end - start) % batch_size
            has_next = bucket + 1 < len(self.edges)
            if has_next and left_over * self.edges[bucket + 1] < batch_size * self.edges[bucket]:
                end -= left_over
            firsts = np.arange(start, end, batch_size)
            starts.append(firsts)
            sizes.append(np.minimum(batch_size, end - firsts))
            buckets.append(np.full(len(firsts), bucket))
            start = end
        return np.concatenate(starts), np.concatenate(sizes), np.concatenate(buckets)

    # The rest of the class is for --shard-window, and a first reading can skip it. A large corpus
    # may be packed into tar files. To spare a slow disk, an epoch then takes the tars in a
    # shuffled order, a window of a few at a time.

    def _tar_order(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self.seed, epoch, 1]).permutation(len(self.index.tars))

    def _windows(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        if not self.shard_window:
            return np.zeros(len(rows), int)
        place_of_tar = np.argsort(self._tar_order(epoch))
        return place_of_tar[self.index.records["tar"][rows]] // self.shard_window

    def tars_from(self, update: Update) -> list[str]:
        """The tars of this update's window and of the next."""
        if not self.shard_window:
            return []
        order = np.append(self._tar_order(update.epoch), self._tar_order(update.epoch + 1))
        first = update.window * self.shard_window
        return [self.index.tars[tar] for tar in order[first : first + 2 * self.shard_window]]


def split(height: int, ranks: int, most_rows: int) -> tuple[int, int]:
    """Share a batch among the ranks, each of which holds `most_rows` at a time.

    A batch's height is its number of rows. Gives how many micro-batches each rank runs, the fewest
    that fit, and the height of each.
    """
    count = math.ceil(height / (ranks * most_rows))
    return count, math.ceil(height / (ranks * count))


# Reading: from the numbers of rows to tensors.


class Utterance(NamedTuple):
    wave: Tensor  # (S,)
    tokens: list[int]
    weight: float = 1.0  # of its loss
    problem: str = ""  # what is wrong with its row, if anything


# It keeps a batch at its fixed shape, and stands in for a row that cannot be used.
_FILLER = Utterance(torch.zeros(HOP_SAMPLES), [], weight=0.0)


class Batch(NamedTuple):
    waves: Tensor  # (B, S), padded with zeros
    sample_lengths: Tensor  # (B,)
    tokens: Tensor  # (B, U), padded with blanks
    token_lengths: Tensor  # (B,)
    weights: Tensor  # (B,): 1, or 0 for filler
    rows: np.ndarray  # their numbers in the index, bad ones too. Added filler has none.
    problems: dict[int, str]  # by row
    draws: augment.Draws | None = None  # only in training, as are the next two
    edge: int = 0
    codec_seconds: float = 0.0  # spent on the `codec` augmentation, for a warning if it is slow

    def parts(self, height: int) -> list["Batch"]:
        """Cut into micro-batches of `height` rows each, which copies nothing."""
        assert self.draws
        micro_batches = []
        for start in range(0, len(self.waves), height):
            share = slice(start, start + height)
            fields: dict[str, Any] = {
                name: value[share]
                for name, value in self._asdict().items()
                if isinstance(value, Tensor | np.ndarray)
            }
            fields["draws"] = self.draws.part(share)
            fields["problems"] = {
                row: problem for row, problem in self.problems.items() if row in fields["rows"]
            }
            fields["codec_seconds"] = self.codec_seconds if start == 0 else 0.0
            micro_batches.append(self._replace(**fields))
        return micro_batches

    def augmented(self, domain: str, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Augment at one stage (or domain), then pad to the bucket's edge.

        The encoder calls this on the GPU, for the waveform ("signal"), its "spectrogram", and the
        "features" made from that.
        """
        assert self.draws
        x, lengths = augment.apply(domain, x, lengths, self.draws)
        if domain == "signal":
            # As a rule this is the edge. But the `tempo` effect shortens a row only at the next
            # stage, so it may still be longer. Then round up, so that the shapes stay few.
            longest = frame_count(int(lengths.max()))
            frames = max(self.edge, _rounded_up(longest, self.edge // 2))
            x = augment.resized(x, frames * HOP_SAMPLES - 1)  # one more would begin a new frame
        elif domain == "spectrogram":
            x = augment.resized(x, self.edge)
        return x, lengths


def collate(utterances: list[Utterance], rows: np.ndarray) -> Batch:
    """Stack them, padded to the longest. `Batch.augmented` pads on to the edge, on the GPU."""
    # One blank more, so that even a batch of empty transcripts has a column of tokens.
    tokens = [torch.tensor([*each.tokens, BLANK]) for each in utterances]
    numbered = zip(rows.tolist(), utterances, strict=False)  # filler has no number
    return Batch(
        waves=pad_sequence([each.wave for each in utterances], batch_first=True),
        sample_lengths=torch.tensor([len(each.wave) for each in utterances]),
        tokens=pad_sequence(tokens, batch_first=True, padding_value=BLANK),
        token_lengths=torch.tensor([len(each.tokens) for each in utterances]),
        weights=torch.tensor([each.weight for each in utterances]),
        rows=rows,
        problems={row: each.problem for row, each in numbered if each.problem},
    )


def _sound(row: Row, room: float) -> tuple[tuple[np.ndarray, int] | None, str]:
    """A row's samples and rate, or None, and its problem.

    Audio that is not as long as its row says is read all the same, if it is under `room` seconds.
    """
    if row.problem:
        return None, row.problem
    try:
        try:
            return audio.decode(row.clip), ""
        except audio.WrongDuration as error:
            sound = audio.decode(row.clip, strict=False) if error.seconds < room else None
            return sound, str(error)
    except audio.BadAudio as error:
        return None, str(error)


def _read(index: Index, numbers: np.ndarray, tokenizer: Tokenizer, room: float) -> list[Utterance]:
    """One bad file must not end a run, so it becomes filler that carries the reason."""
    rows, utterances = [index[number] for number in numbers], []
    with ThreadPoolExecutor(_READS_IN_FLIGHT) as pool:  # a network disk answers each read slowly
        sounds = pool.map(_sound, rows, itertools.repeat(room))
        for row, (sound, problem) in zip(rows, sounds, strict=True):
            utterance = _FILLER
            if sound:
                utterance = Utterance(audio.convert(*sound), tokenizer.encode(row.text))
            utterances.append(utterance._replace(problem=problem))
    return utterances


@dataclass
class Training(Dataset):
    """`dataset[update]` reads this rank's share of a whole update."""

    plan: Plan
    tokenizer: Tokenizer
    framing: audio.Framing  # how many frames the encoder makes of so many samples
    most_rows: list[int]  # that fit in memory at a time, for each bucket
    rank: int = RANK
    ranks: int = COUNT

    def __getitem__(self, update: Update) -> tuple[Update, Batch]:
        plan, rows = self.plan, update.rows[self.rank :: self.ranks]
        edge = int(plan.edges[update.bucket])
        count, micro_batch_size = self._split(update)
        filler = count * micro_batch_size - len(rows)
        utterances = _read(plan.index, rows, self.tokenizer, room=0) + [_FILLER] * filler

        # Filler borrows a real row's draws. Speeds go by the clock at the epoch's start, as they
        # did when the plan chose the buckets, and the other effects by the clock of this update.
        drawn_for = np.append(rows, np.full(filler, update.rows[0]))
        draws = plan.draws(drawn_for, update.epoch, plan.clock(update.epoch))
        draws = draws._replace(clock=plan.clock(update.epochs_done))
        frames = augment.final_frames(draws, np.array([len(each.wave) for each in utterances]))
        for place, length in enumerate(frames.tolist()):
            utterances[place] = self._fitted(utterances[place], length, edge)
        batch = collate(utterances, rows)

        # Augmentation runs later, on the GPU, but for an effect that only a CPU can make.
        began = time.perf_counter()
        waves, _ = augment.apply("workers", batch.waves, batch.sample_lengths, draws)
        spent = time.perf_counter() - began
        return update, batch._replace(waves=waves, draws=draws, edge=edge, codec_seconds=spent)

    def _fitted(self, utterance: Utterance, frames: int, edge: int) -> Utterance:
        """Make sure that the audio fits its bucket, and that the transcript fits the audio."""
        samples = (frames - 1) * HOP_SAMPLES  # the fewest that give so many frames
        if frames > edge:
            # The file is a little longer than its manifest says, and overflows its bucket. Cutting
            # it might lose a word, so play it faster, with 4 frames to spare for rounding.
            percent = math.ceil(100 * frames / (edge - 4))
            utterance = utterance._replace(wave=audio.resample(utterance.wave, percent, 100))
            samples = samples * 100 // percent
        # CTC writes at most one token in a frame. With too few frames the loss is infinite, and
        # a weight of 0 would not help, as infinity times 0 is not a number.
        encoder_frames = max(self.framing.frames(samples), 1)
        if frames_needed(utterance.tokens) > encoder_frames:
            problem = "is too short for its transcript. Check the text, or lower --subsampling"
            return _FILLER._replace(problem=problem)
        return utterance

    def _split(self, update: Update) -> tuple[int, int]:
        bucket = update.bucket
        return split(self.plan.batch_sizes[bucket], self.ranks, self.most_rows[bucket])

    def in_parts(self, loaded: tuple[Update, Batch]) -> tuple[Update, list[Batch]]:
        """Cut into micro-batches. A worker does not, as each tensor it sends holds a file open."""
        update, batch = loaded
        _, micro_batch_size = self._split(update)
        return update, batch.parts(micro_batch_size)


@dataclass
class Scoring(Dataset):
    """`dataset[rows]` reads one of the `scoring_batches`, with no augmentation."""

    index: Index
    tokenizer: Tokenizer

    def __getitem__(self, rows: np.ndarray) -> Batch:
        room = self.index.records["duration"][rows].max() + _SPARE_SECONDS / len(rows)
        return collate(_read(self.index, rows, self.tokenizer, room), rows)

    def mended(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The same rows. One that was not read may only have lacked room, so it is tried alone."""
        for batch in batches:
            is_read = batch.weights.bool().numpy()
            if is_read.all():
                yield batch
                continue
            if is_read.any():
                yield self[batch.rows[is_read]]
            yield from (self[np.array([row])] for row in batch.rows[~is_read])


def scoring_batches(index: Index, rows: np.ndarray, seconds: float) -> Iterator[np.ndarray]:
    """Every row once, longest first, in batches of at most `seconds` with their padding."""
    durations = index.records["duration"]
    rows = rows[np.argsort(-durations[rows], kind="stable")]
    while len(rows):
        count = max(1, int(seconds / max(durations[rows[0]], 0.5)))
        yield rows[:count]
        rows = rows[count:]


def loading(
    dataset: Dataset, jobs: Iterable[Any], worker_count: int, device: torch.device
) -> AbstractContextManager[Iterator[Any]]:
    """In a `with`, gives `dataset[job]` for each job in order, read ahead by worker processes."""
    loader = DataLoader(
        dataset,
        sampler=jobs,
        batch_size=None,  # each job is a whole batch already
        num_workers=worker_count,
        pin_memory=device.type == "cuda",  # so that the copy to the GPU need not be waited for
        collate_fn=workers.shared,
        worker_init_fn=workers.ignore_signals,
    )
    return workers.supervised(loader)
