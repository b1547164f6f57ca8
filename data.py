"""From a manifest to batches: the hold-out, buckets, the plan, the dataset and the `DataLoader`.

A row is one utterance with its transcript. `manifest.py` reads them into an `Index`, in which a row
is known by its number. This file decides which rows train and which go together, and reads them.
A `Selection` is some rows of an index: `.rows` are their numbers, `.column(name)` is one field of
each, `.where(mask)` is a subset, and `.sample(n)` is n evenly spaced rows.

Some rows are held out of training, to score the model on speech that is new to it (validation).

Utterances differ in length, and a batch is padded to its longest. So rows are sorted into buckets
by length, and an update takes a fixed number of rows from one bucket, padded to that bucket's edge
(its greatest length). With so few shapes, the peak of memory is known before step 1.

The plan depends on the corpus and the settings, and never on the machine. Every rank (one process
of the job, as a rule with a GPU of its own) makes the same plan and reads its own share. It cuts
that share into micro-batches, as many rows as fit in memory at a time. So more ranks or less memory
give the same updates, and a position in a run is two integers: the epoch, and the update within it.

Augmentation (the next file) matters here because it changes a row's length: by its speed, or by
joining another row to it, its partner. An entry is one effect of `--augment`, and draws are its
random values for each row. They may depend on a clock, which runs from 0 to 1 over --augment-ramp.

Try: python train.py --dry-run

Shapes: B rows, S samples, U tokens. Edges and lengths are in frames of 10 ms, or 160 samples.
"""

import itertools
import math
import multiprocessing
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

import audio
import augment
import manifest
import ranks
from config import PRESETS, Config
from console import ProgressBar, UserError, say, warn
from manifest import Index, Row, Selection
from model import BLANK, FRAME_RATE, HOP_SAMPLES, SAMPLE_RATE, Framing, Model, frame_count, moved
from text import Normalizer, Tokenizer, frames_needed, train_tokenizer

_HELD_OUT_SHARE, _MOST_HELD_OUT_HOURS = 0.1, 2
_MOST_BUCKETS = 32
_ENOUGH_PADDING = 0.03  # add no bucket once padding is this low: each is a shape to compile
_READS_IN_FLIGHT = 16
_JOINED_SECONDS = 8  # the most for two rows together: a longer row has sentences enough of its own
_NEAR_ROWS = 8  # a partner is one of so many that follow, so it is likely to be the same speaker's


# Which rows train, and which validate. For a first run, these two functions are the story.
# `hold_out`, near the end of this file, calls them, and also sees to copies and to earlier runs.


def usable_rows(index: Index, config: Config) -> tuple[Selection, dict[str, Selection]]:
    """The rows that can be trained on, and the others by their reasons."""
    rows, durations = manifest.everything(index), index.records["duration"]
    is_short = (durations > 0) & (durations < config.min_seconds)
    too_long = f"over --max-seconds {config.max_seconds:g}"
    reasons = {
        "unusable": durations == 0,
        f"under --min-seconds {config.min_seconds:g}": is_short,
        too_long: durations > config.max_seconds,
    }
    left_out = {reason: rows.where(mask) for reason, mask in reasons.items() if mask.any()}
    usable = rows.where(~np.any(list(reasons.values()), axis=0))
    advice = "Give more rows or a --valid, or change the limits."
    if too_long in left_out and left_out[too_long].hours > usable.hours:
        advice = "Give each sentence a row, with `offset` and `duration`. The files can stay whole."
        warn(f"most of the audio is {too_long}. {advice}")
    if len(usable.rows) < (1 if config.valid else 2):
        dropped = "".join(f"; {len(rows.rows):,} are {reason}" for reason, rows in left_out.items())
        raise UserError(
            f"{index.sources[0]} leaves {len(usable.rows)} rows to train on{dropped}. {advice}"
        )
    return usable, left_out


def afresh(usable: Selection) -> tuple[Selection, np.ndarray]:
    """A tenth of the rows, the same for every seed, and the hashes of any whole speakers.

    Whole speakers are better, as the score is then one for new voices.
    """
    records, rows = usable.index.records, usable.rows
    share = min(_HELD_OUT_SHARE, _MOST_HELD_OUT_HOURS / usable.hours)
    sample = records[rows[:: 1 + len(rows) // 100_000]]
    speakers, owners = np.unique(sample["speaker"], return_inverse=True)
    shares = np.bincount(owners, sample["duration"]) / sample["duration"].sum()
    order = np.argsort(augment.row_keys(0, 0, speakers))  # a shuffle, by a hash of each name
    order = order[(speakers[order] != 0) & (shares[order] < 1.5 * share)]
    taken = order[shares[order].cumsum() - shares[order] / 2 < share]
    if len(speakers) >= 10 and shares[taken].sum() > share / 2:
        return usable.where(np.isin(usable.column("speaker"), speakers[taken])), speakers[
            taken
        ].astype(int)
    # With too few speakers, take one row from each of so many equal stretches.
    starts = np.linspace(0, len(rows), max(1, round(share * len(rows))) + 1).astype(np.uint64)
    picks = starts[:-1] + augment.row_keys(0, 0, starts[:-1]) % np.diff(starts)  # by a hash again
    return usable.where(picks), np.zeros(0, int)


# The tokens, and a frame rate at which they fit.


def new_tokenizer(config: Config, train: Selection, normalize: Normalizer) -> Tokenizer:
    texts = [row.text for row in train.sample(50_000)]
    if not any(map(normalize, texts)):
        raise UserError(f"the transcripts of {train.index.sources[0]} are empty. Check `text`.")
    texts += train.index.meta["numbers"]  # so that every sign within a number has a token
    kind, size = ("char", 0) if config.tokens == "char" else ("bpe", config.vocab_size or 0)
    tokenizer = train_tokenizer(texts, train.index.characters, kind, size, normalize)
    if config.vocab_size and config.vocab_size != len(tokenizer):
        say(f"text     --vocab-size {config.vocab_size} becomes {len(tokenizer)}, for this text.")
    return tokenizer


def subsampling_for(config: Config, train: Selection, tokenizer: Tokenizer) -> int:
    """The preset's, or less: CTC writes at most one token in a frame."""
    rows = train.sample(1000)
    samples = rows.column("duration") * SAMPLE_RATE / 1.1  # a tenth to spare, for being sped up
    needed = np.array([frames_needed(tokenizer.encode(row.text)) for row in rows])

    def unfit_share(factor: int) -> float:
        return np.mean(needed > Framing(factor * HOP_SAMPLES).frames(samples))

    factor = wanted = config.subsampling or PRESETS[config.preset or "tiny"].subsampling
    while not config.subsampling and factor > 2 and unfit_share(factor) > 0.02:
        factor //= 2
    if factor != wanted:
        say(f"subsampling by {factor}: by {wanted}, these tokens would not fit the frames.")
    if unfit_share(factor) > 0.1:
        warn(
            f"up to {unfit_share(factor):.0%} of the rows have more tokens than frames, and will "
            "be set aside. Check the transcripts, lower --subsampling, or raise --vocab-size."
        )
    return factor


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


class Plan:
    """The buckets of a run, and the updates of any of its epochs. `entries` are `--augment`'s."""

    def __init__(
        self, train: Selection, entries: list[augment.Entry], seed: int, batch_seconds: float
    ) -> None:
        self.index, self.rows, self.entries, self.seed = train.index, train.rows, entries, seed
        self.ramp_epochs = math.inf  # --augment-ramp: set later, as its default needs an epoch
        self._joins = [entry for entry in entries if entry.name == "join"]
        self._latest: tuple[int, Epoch] | None = None
        self.edges = self._edges(batch_seconds)
        self.batch_sizes = self._batch_sizes(batch_seconds)

    def _edges(self, batch_seconds: float) -> np.ndarray:
        # The buckets must suit the lengths at both ends of the run, as augmentation may change.
        sample = self.rows[:: 1 + len(self.rows) // 100_000]
        at_start, at_end = self.frames(sample, 0, clock=0), self.frames(sample, 1, clock=1)
        durations = self.index.records["duration"][self.rows]
        joined = min(2 * durations.max(), _JOINED_SECONDS) if self._joins else 0
        samples = round(max(durations.max(), joined) * SAMPLE_RATE)
        longest = augment.most_frames(self.entries, samples)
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

    def clock(self, epochs_done: float) -> float:
        """From 0 to 1 over --augment-ramp, for augmentation that grows or fades."""
        return min(1.0, epochs_done / self.ramp_epochs)

    def partners(self, rows: np.ndarray, epoch: int, clock: float) -> np.ndarray:
        """The row that the effect `join` puts after each of these in this epoch, or -1."""
        if not self._joins:
            return np.full(len(rows), -1)
        keys = augment.row_keys(self.seed, epoch, rows)
        ahead = 1 + (keys % _NEAR_ROWS).astype(int)
        others = self.rows.take(self.rows.searchsorted(rows) + ahead, mode="wrap")
        durations = self.index.records["duration"]
        fits = durations[rows] + durations[others] <= _JOINED_SECONDS
        return np.where(fits & augment.is_chosen(self._joins, keys, clock), others, -1)

    def _summed(self, column: str, rows: np.ndarray, partners: np.ndarray) -> np.ndarray:
        values = self.index.records[column]
        return values[rows] + np.where(partners < 0, 0.0, values[partners])

    def draws(self, rows: np.ndarray, epoch: int, clock: float) -> tuple[augment.Draws, np.ndarray]:
        """How these rows will be augmented in this epoch, and their seconds, partners included."""
        partners = self.partners(rows, epoch, clock)
        seconds = self._summed("duration", rows, partners)
        pace = self._summed("characters", rows, partners) / seconds
        keys = augment.row_keys(self.seed, epoch, rows)
        return augment.draw(self.entries, keys, clock, pace, seconds), seconds

    def frames(self, rows: np.ndarray, epoch: int, clock: float) -> np.ndarray:
        """Each row's length in this epoch, after any join or change of speed."""
        draws, seconds = self.draws(rows, epoch, clock)
        return augment.final_frames(draws, np.rint(seconds * SAMPLE_RATE).astype(int))

    def joins_often(self, epoch: int) -> bool:
        sample = self.rows[:: 1 + len(self.rows) // 10_000]
        return bool(np.mean(self.partners(sample, epoch, self.clock(epoch)) >= 0) > 0.1)

    def updates(self, first_epoch: int, first_number: int) -> Iterator[Update]:
        """Every update from this position on, without end."""
        for epoch in itertools.count(first_epoch):
            order, starts, sizes, buckets = self.epoch(epoch)
            for number in range(first_number if epoch == first_epoch else 0, len(starts)):
                rows = order[starts[number] : starts[number] + sizes[number]].copy()
                seconds = float(self.frames(rows, epoch, self.clock(epoch)).sum()) / FRAME_RATE
                yield Update(epoch, number, len(starts), int(buckets[number]), rows, seconds)

    def epoch(self, epoch: int) -> Epoch:
        if self._latest is None or self._latest[0] != epoch:
            self._latest = None  # free the last one before making the next
            self._latest = epoch, self._planned(epoch)
        return self._latest[1]

    def _planned(self, epoch: int) -> Epoch:
        """Shuffle the rows within each bucket, cut them into updates, and shuffle the updates."""
        rng = np.random.default_rng([self.seed, epoch])
        bucket_of_row = self._bucket_of_row(epoch)
        by_bucket = [rng.permutation(self.rows[bucket_of_row == n]) for n in range(len(self.edges))]
        starts, sizes, buckets = self._cut([len(rows) for rows in by_bucket])
        turns = rng.permutation(len(starts))
        return Epoch(np.concatenate(by_bucket), starts[turns], sizes[turns], buckets[turns])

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


# Reading: from the numbers of rows to tensors.


class Utterance(NamedTuple):
    wave: Tensor  # (S,)
    tokens: list[int]
    weight: float = 1.0  # of its loss
    problem: str = ""  # what is wrong with its row, if anything
    mark: np.ndarray = np.zeros(6, np.int32)  # a fingerprint of its sound: see `mark` below
    written: list[int] = []  # its text again, if there is a published decoder with its own tokens


# It keeps a batch at its fixed shape, and stands in for a row that cannot be used.
_FILLER = Utterance(torch.zeros(HOP_SAMPLES), [], weight=0.0)


class Batch(NamedTuple):
    waves: Tensor  # (B, S), padded with zeros
    sample_lengths: Tensor  # (B,)
    tokens: Tensor  # (B, U), padded with blanks
    token_lengths: Tensor  # (B,)
    weights: Tensor  # (B,): 1, or 0 for filler
    rows: np.ndarray  # their numbers in the index, bad ones too. Added filler has none.
    marks: np.ndarray  # (B, 6)
    written: np.ndarray  # (B,) of lists
    problems: dict[int, str]  # by row
    draws: augment.Draws | None = None  # only in training, as are the next two
    edge: int = 0
    partner_marks: dict[int, np.ndarray] = {}  # of the rows that were joined to these, by row

    def parts(self, size: int) -> list["Batch"]:
        """Cut into micro-batches of `size` rows each, which copies nothing."""
        micro_batches = []
        for start in range(0, len(self.waves), size):
            share = slice(start, start + size)
            fields: dict[str, Any] = {
                name: value[share]
                for name, value in self._asdict().items()
                if isinstance(value, Tensor | np.ndarray)
            }
            fields["draws"] = self.draws and self.draws.part(share)
            fields["problems"] = {
                row: problem for row, problem in self.problems.items() if row in fields["rows"]
            }
            micro_batches.append(self._replace(**fields))
        return micro_batches

    def to(self, device: torch.device) -> "Batch":
        """The lengths stay on the CPU, where reading them does not wait for the GPU."""
        waves, tokens, weights = (moved(x, device) for x in (self.waves, self.tokens, self.weights))
        return self._replace(waves=waves, tokens=tokens, weights=weights)

    def other_view(self) -> "Batch":
        """The very same audio, frame for frame, with other masks on its features."""
        assert self.draws
        return self._replace(draws=self.draws._replace(view=self.draws.view + 1))

    def augmented(self, domain: str, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Augment at one stage (or domain), then pad to the bucket's edge.

        The encoder calls this on the GPU, for the waveform ("signal"), its "spectrogram", and the
        "features" made from that.
        """
        assert self.draws
        x = x.clone() if x is self.waves else x  # effects overwrite, and it may be heard again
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
        marks=np.stack([each.mark for each in utterances]),
        written=np.fromiter((each.written for each in utterances), object),
        problems={row: each.problem for row, each in numbered if each.problem},
    )


def _sound(row: Row, strict: bool) -> tuple[Tensor | None, str]:
    """A row's wave, or None, and its problem. Unless `strict`, a wrong duration is only named."""
    if row.problem:
        return None, row.problem
    try:
        try:
            return audio.read(row.clip), ""
        except audio.WrongDuration as error:
            is_wanted = not strict and error.seconds < (row.duration or 0) + 60
            wave = audio.convert(*audio.decode(row.clip, strict=False)) if is_wanted else None
            return (wave if wave is not None and len(wave) else None), str(error)
    except audio.BadAudio as error:
        return None, str(error)


def _read(index: Index, numbers: np.ndarray, tokenizer: Tokenizer, strict: bool) -> list[Utterance]:
    """One bad file must not end a run, so it becomes filler that carries the reason."""
    rows = [manifest.with_words(index[number], tokenizer.normalize) for number in numbers]
    utterances = []
    with ThreadPoolExecutor(_READS_IN_FLIGHT) as pool:  # a network disk answers each read slowly
        sounds = pool.map(_sound, rows, itertools.repeat(strict))
        for row, (wave, problem) in zip(rows, sounds, strict=True):
            utterance = _FILLER
            if wave is not None:
                utterance = Utterance(wave, tokenizer.encode(row.text), mark=mark(row, wave))
            if wave is not None and strict:
                try:
                    written = tokenizer.as_written(row.text, len(wave) / SAMPLE_RATE)
                    utterance = utterance._replace(written=written)
                except ValueError as error:
                    utterance, problem = _FILLER, str(error)
            utterances.append(utterance._replace(problem=problem))
    return utterances


@dataclass
class Training(Dataset):
    """`dataset[update]` reads this rank's share of a whole update."""

    plan: Plan
    tokenizer: Tokenizer
    framing: Framing  # how many frames the encoder makes of so many samples
    most_rows: list[int]  # that fit in memory at a time, for each bucket
    held: "Marks"  # of the validation rows
    rank: int = ranks.RANK
    rank_count: int = ranks.COUNT

    def __getitem__(self, update: Update) -> tuple[Update, Batch]:
        plan, rows = self.plan, update.rows[self.rank :: self.rank_count]
        edge = int(plan.edges[update.bucket])
        count, micro_batch_size = self.split(update.bucket)
        filler = count * micro_batch_size - len(rows)
        utterances = _read(plan.index, rows, self.tokenizer, strict=True) + [_FILLER] * filler
        partners = plan.partners(rows, update.epoch, plan.clock(update.epoch))
        marks = self._join(utterances, partners)

        # Filler borrows a real row's draws. Joins and speeds go by the clock at the epoch's start,
        # as they did when the plan chose the buckets, and the other effects by this update's.
        drawn_for = np.append(rows, np.full(filler, update.rows[0]))
        draws, _ = plan.draws(drawn_for, update.epoch, plan.clock(update.epoch))
        draws = draws._replace(clock=plan.clock(update.epochs_done))
        frames = augment.final_frames(draws, np.array([len(each.wave) for each in utterances]))
        for place, length in enumerate(frames.tolist()):
            utterances[place] = self._fitted(utterances[place], length, edge)
        for place in np.flatnonzero(augment.erased(draws)).tolist():  # they will be music
            nothing = self.tokenizer.as_written("", 0)
            utterances[place] = utterances[place]._replace(tokens=[], written=nothing)
        batch = collate(utterances, rows)

        # Augmentation runs later, on the GPU, but for any effect that only a CPU can make.
        waves, _ = augment.apply("workers", batch.waves, batch.sample_lengths, draws)
        return update, batch._replace(waves=waves, draws=draws, edge=edge, partner_marks=marks)

    def _join(self, utterances: list[Utterance], partners: np.ndarray) -> dict[int, np.ndarray]:
        """Lengthen the utterances by their partners, and give the marks of those."""

        def may_train(utterance: Utterance) -> bool:
            """Is it readable, not held out, and long enough for its text?"""
            frames = frame_count(len(utterance.wave))
            return self._fitted(utterance, frames, edge=frames).weight > 0

        places, marks = np.flatnonzero(partners >= 0), {}
        others = _read(self.plan.index, partners[places], self.tokenizer, strict=True)
        for place, second in zip(places.tolist(), others, strict=True):
            if may_train(first := utterances[place]) and may_train(second):
                wave = augment.join(first.wave, second.wave)
                utterances[place] = first._replace(wave=wave, tokens=first.tokens + second.tokens)
                marks[int(partners[place])] = second.mark
        return marks

    def _fitted(self, utterance: Utterance, frames: int, edge: int) -> Utterance:
        """Make sure that it may train, that it fits its bucket, and that its transcript fits it."""
        if utterance.mark in self.held:  # under another transcript, so `hold_out` did not find it
            return _FILLER._replace(problem="has the sound of a validation row")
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

    def spliced(self, batch: Batch, model: Model, chance: float) -> Batch:
        """With each row's words in a new order. `model` finds them, so no worker can do this."""
        assert batch.draws
        eighth = batch.edge * HOP_SAMPLES // 8  # pad to a multiple of this, for few shapes
        padded = augment.resized(batch.waves, _rounded_up(batch.waves.shape[1], eighth))
        heard = model.hear(padded, batch.sample_lengths)
        log_probs, hop = heard.log_probs.cpu(), self.framing.hop_samples
        waves, texts = batch.waves.clone(), batch.tokens.clone()
        for row, frames in enumerate(heard.lengths.tolist()):
            wave = waves[row, : batch.sample_lengths[row]]
            tokens = texts[row, : batch.token_lengths[row]]
            needed = frames_needed(tokens.tolist())
            if not 1 < needed <= frames:  # nothing to shuffle, or it fits only once slowed down
                continue
            spellings = np.array([self.tokenizer.spellings[each] for each in tokens.tolist()])
            key = batch.draws.keys[row, None]
            new_wave, new_tokens = augment.spliced(
                wave, tokens, spellings, log_probs[row, :frames], hop, chance, key
            )
            # New neighbours may be equal tokens, which would need one frame more.
            if frames_needed(new_tokens.tolist()) <= needed:
                wave[:], tokens[:] = new_wave, new_tokens
        return batch._replace(waves=waves, tokens=texts)

    def split(self, bucket: int) -> tuple[int, int]:
        """How many micro-batches this rank runs, and the rows in each."""
        return ranks.split(self.plan.batch_sizes[bucket], self.rank_count, self.most_rows[bucket])

    def in_parts(self, loaded: tuple[Update, Batch]) -> tuple[Update, list[Batch]]:
        """Cut into micro-batches. A worker does not, as each tensor it sends holds a file open."""
        update, batch = loaded
        _, micro_batch_size = self.split(update.bucket)
        return update, batch.parts(micro_batch_size)


def worst_batch(entries: list[augment.Entry], rows: int, edge: int, framing: Framing) -> Batch:
    """For the memory trial: full rows, the heaviest draws, and as many tokens as CTC can take."""
    draws, samples = augment.heaviest(entries, rows, edge)
    tokens = [1 + place % 2 for place in range(max(framing.frames(edge * HOP_SAMPLES) - 3, 1))]
    utterances = [Utterance(torch.rand(samples) - 0.5, tokens, written=tokens)] * rows
    return collate(utterances, np.zeros(0, int))._replace(draws=draws, edge=edge)


@dataclass
class Scoring(Dataset):
    """`dataset[rows]` reads one of the `scoring_batches`, with no augmentation."""

    index: Index
    tokenizer: Tokenizer

    def __getitem__(self, rows: np.ndarray) -> list[Batch]:
        utterances = _read(self.index, rows, self.tokenizer, strict=False)
        # A bad row may be far longer than it says, so it goes alone, and pads no other.
        good = [place for place, each in enumerate(utterances) if not each.problem]
        groups = [good, *([place] for place, each in enumerate(utterances) if each.problem)]
        return [collate([utterances[i] for i in group], rows[group]) for group in groups if group]


def scoring_batches(
    index: Index, rows: np.ndarray, seconds: float, least_seconds: float = 0.5
) -> Iterator[np.ndarray]:
    """Every row once, longest first, in batches of at most `seconds` with their padding."""
    durations = index.records["duration"]
    rows = rows[np.argsort(-durations[rows], kind="stable")]
    while len(rows):
        count = max(1, int(seconds / max(durations[rows[0]], least_seconds)))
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
        num_workers=0 if multiprocessing.current_process().daemon else worker_count,  # as in a Pool
        pin_memory=device.type == "cuda",  # so that the copy to the GPU need not be waited for
        collate_fn=ranks.shared,
        worker_init_fn=ranks.ignore_signals,
    )
    return ranks.supervised(loader)


# The hold-out. Its one rule: a score is only from speech that the model has not trained on, in this
# run or in those that it comes from (its ancestors). Names, paths and transcripts change, so a row
# is known by a fingerprint of its sound, its mark. A first reading can stop here.


@dataclass
class History:
    """What a model and its ancestors have trained on and held out. Its checkpoints carry this."""

    heard: np.ndarray = field(
        default_factory=lambda: _no_marks(0)
    )  # a mark for each row that trained
    slots: int = 0  # the last so many of those are this run's, one for each row of its index
    # For each row that has validated: a hash of its text, its length, and its mark.
    held: np.ndarray = field(default_factory=lambda: np.zeros((0, 8), np.int32))
    speakers: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # held out whole
    is_whole: bool = True  # not for a published model, whose training we cannot know
    scores_heard: bool = False  # its run began before that was refused, and must still resume

    @property
    def held_marks(self) -> np.ndarray:
        return self.held[:, 2:]

    def released(self) -> "History":
        """With nothing held out any more."""
        return replace(self, held=self.held[:0], speakers=self.speakers[:0])


class Split(NamedTuple):
    """Numbers of rows in the index of --train. A resumed run keeps them."""

    held: np.ndarray  # out of training
    valid: np.ndarray  # those of them that validate: none, where another manifest does


class Corpus(NamedTuple):
    train: Selection
    valid: Selection
    split: Split
    history: History
    left_out: dict[str, Selection]  # by reason


def hold_out(
    index: Index, config: Config, history: History, kept: Split | None = None,
    spare: Selection | None = None,
) -> Corpus:  # fmt: skip
    """Decide which rows of --train, whose `index` this is, train and which validate.

    A resumed run has `kept` its split. `spare` are the validation rows of the run before this one.
    """
    usable, left_out = usable_rows(index, config)
    valid, is_held = usable.sample(0), np.isin(usable.rows, kept.held if kept else [])
    if kept:
        valid = spare if spare and not len(kept.valid) else Selection(index, kept.valid)
    elif history.slots or len(history.held):
        from extras.starts import ancestors

        valid, is_held, history = ancestors.choice(usable, config, history, spare)
    elif not config.valid:
        valid, speakers = afresh(distinct(usable))
        history = replace(history, speakers=speakers)
    if config.valid:
        valid = manifest.everything(
            manifest.open_index(config.valid, config.data_root, config.tier)
        )
        manifest.probe(valid.index)

    if set(config.valid) == set(config.train):
        warn("--valid is --train, so its scores say nothing of new speech.")
        history = history.released()
        if not kept:
            is_held[:] = False
    else:
        valid, history = _unheard(valid, history, index)
        if not kept:
            _refuse_mixed_splits(index)
            is_held |= is_copy(usable, history.held)
            is_held |= np.isin(usable.rows, valid.rows if valid.index is index else [])
    if is_held.all():
        raise UserError(
            f"every row of {index.sources[0]} is a validation row. Give more, or to score the "
            "model on what it trains on, give --valid the very same path as --train."
        )

    split = Split(usable.rows[is_held], valid.rows if valid.index is index else valid.rows[:0])
    if len(others := np.setdiff1d(split.held, split.valid)):
        left_out["held out for validation, here or in an earlier run"] = Selection(index, others)
    if not kept or history.slots != len(index):  # make room for the marks of this run's rows
        earlier = history.heard[history.heard.any(1)]
        history = replace(history, heard=_no_marks(len(earlier) + len(index)), slots=len(index))
        history.heard[: len(earlier)] = earlier
    return Corpus(usable.where(~is_held), valid, split, history, left_out)


def _refuse_mixed_splits(index: Index) -> None:
    for source, splits in index.meta["splits"].items():
        if len({bool(re.match("test|dev|val|eval", name.lower())) for name in splits}) > 1:
            raise UserError(
                f"{source} has the splits {', '.join(splits)}. Take out the one that you mean: "
                f"prepare.py check {source} --split NAME --output FILE.jsonl"
            )


def _unheard(valid: Selection, history: History, train: Index) -> tuple[Selection, History]:
    """Those of the validation rows that the model has not heard, and the history with them held."""
    marks = marks_of(valid)
    is_new = ~Marks(history.heard).have(marks)
    if history.scores_heard and not is_new.any():
        warn("this run has always validated on rows that it trains on. Give it a new --valid.")
        return valid, history
    if not marks[is_new].any():
        manifest.probe(train)  # which names the cause, if that is a wrong --data-root
        raise UserError(
            "no rows are left to validate on, as the model has trained on them or their audio is "
            "gone. Give --valid speech that is new to it, such as an earlier run's valid.jsonl."
        )
    if not is_new.all():
        say(f"held     {(~is_new).sum():,} rows of --valid were trained on, and are not scored.")
    if not history.is_whole:
        say("held     what the model heard before is not all known, and may include these rows.")
    valid = valid.where(is_new)
    held = np.vstack([history.held, held_records(valid, marks[is_new])])
    return valid, replace(history, held=np.unique(held, axis=0))


# A mark is six numbers: the row's length in centiseconds, a hash of its recording, its start in
# that (-1 for the whole), and 96 bits from its sound. A mark of zeros is of no row.

_BITS, _MOST_DIFFERING_BITS = 96, 18  # unrelated sounds differ in 48, give or take 5
_MOST_LISTENED_ROWS = 20_000  # before step 1, in search of copies
_SLACK_CENTISECONDS = 10  # durations get rounded, and codecs pad


def _no_marks(count: int) -> np.ndarray:
    return np.zeros((count, 6), np.int32)


@cache
def _random_signs() -> np.ndarray:
    keys = augment.row_keys(0, 0, np.arange(30 * SAMPLE_RATE))
    return np.where(keys >> 63, 1, -1).astype("f4").reshape(-1, _BITS)


@lru_cache(maxsize=4096)
def _recording_hash(path: str, start: int, size: int) -> int:
    """Of a file's size, its first bytes and some from its middle."""
    count = min((size + 1) // 2, 1 << 15)
    parts = (audio.Clip(path, byte_offset=start + x, byte_size=count) for x in (0, size // 2))
    return zlib.crc32(b"".join(map(audio.file_bytes, parts)), size % 2**32)


def _sound_bits(wave: np.ndarray) -> np.ndarray:
    """Each bit is the sign of a sum of samples with random signs (SimHash; Charikar, 2002).

    So the more alike two waves are, the fewer bits differ, and a lossy codec changes few.
    """
    wave = np.pad(wave - wave.mean(), (0, -len(wave) % _BITS))
    signs = _random_signs()[: len(wave) // _BITS]
    blocks = wave[: signs.size].reshape(signs.shape)
    # The louder blocks all count alike, or one beep that many rows begin with would decide.
    levels = np.abs(blocks).mean(1)
    weights = 1 / np.maximum(levels, np.sort(levels)[2 * len(levels) // 3] + 1e-9)
    return np.packbits(np.einsum("b,bs,bs->s", weights, blocks, signs) > 0).view("<i4")


def mark(row: Row, wave: Tensor) -> np.ndarray:
    centiseconds = max(round(100 * len(wave) / SAMPLE_RATE), 1)
    file = _recording_hash(row.path, row.byte_offset, row.byte_size or os.path.getsize(row.path))
    recording = (file + (row.channel or 0)) % 2**31
    start = -1 if row.offset is None else round(100 * row.offset)
    return np.array([centiseconds, recording, start, *_sound_bits(wave.numpy())], np.int32)


class Marks:
    """Many marks, sorted so that a mark is compared with few."""

    def __init__(self, marks: np.ndarray) -> None:
        self._marks, real = marks, np.flatnonzero(marks[:, 0])
        self._by_length = real[np.argsort(marks[real, 0])]
        self._by_recording = real[np.argsort(marks[real, 1])]
        self._lengths, self._recordings = marks[self._by_length, 0], marks[self._by_recording, 1]

    def matches(self, mark: np.ndarray) -> np.ndarray:
        """The places of those that sound like it, or that share the middle of either with it."""
        length, _, start = mark[:3].tolist()
        if not length:
            return np.zeros(0, int)
        limits = np.array([length - _SLACK_CENTISECONDS, length + _SLACK_CENTISECONDS + 1], "i4")
        first, last = self._lengths.searchsorted(limits)
        alike = self._by_length[first:last]
        differing = np.bitwise_count((self._marks[alike, 3:] ^ mark[3:]).view("u4")).sum(1)
        alike = alike[differing <= _MOST_DIFFERING_BITS]
        first, last = (self._recordings.searchsorted(mark[1], side) for side in ("left", "right"))
        beside = self._by_recording[first:last]
        lengths, _, starts = self._marks[beside, :3].T
        distances = abs(starts + lengths / 2 - (start + length / 2))  # between their middles
        # Of two whole files only the sound counts, as among millions some hashes are equal.
        overlaps = (distances < np.maximum(lengths, length) / 2) & (np.maximum(starts, start) >= 0)
        return np.union1d(alike, beside[overlaps])

    def __contains__(self, mark: np.ndarray) -> bool:
        return len(self.matches(mark)) > 0

    def have(self, marks: np.ndarray) -> np.ndarray:
        return np.array([mark in self for mark in marks], bool)


@dataclass
class _Marking(Dataset):
    index: Index

    def __getitem__(self, numbers: np.ndarray) -> np.ndarray:
        def marked(row: Row) -> np.ndarray:
            wave, _ = _sound(row, strict=False)
            return _FILLER.mark if wave is None else mark(row, wave)

        with ThreadPoolExecutor(_READS_IN_FLIGHT) as pool:
            return np.stack(list(pool.map(marked, map(self.index.__getitem__, numbers))))


def marks_of(rows: Selection) -> np.ndarray:
    """(rows, 6). Other processes listen, so that a file which crashes its decoder is an error."""
    _, firsts, clip_of_row = np.unique(_clip_keys(rows), return_index=True, return_inverse=True)
    jobs = [rows.rows[firsts[start : start + 64]] for start in range(0, len(firsts), 64)]
    marks = [_no_marks(0)]
    with (
        loading(_Marking(rows.index), jobs, min(len(jobs), ranks.cores(), 8), ranks.CPU) as loaded,
        ProgressBar(len(firsts), name="listening", unit=" rows") as bar,
    ):
        for some in loaded:
            marks.append(some)
            bar.update(len(some))
    return np.concatenate(marks)[clip_of_row]


def _clip_keys(rows: Selection) -> np.ndarray:
    """Equal where a corpus lists one clip several times."""
    keys = rows.column("file").astype("u8") << 32 | rows.column("text")
    for name in "offset", "duration", "byte_offset":
        keys = augment.mix(keys, rows.column(name).view("u8"))
    return augment.mix(keys, rows.column("channel") + 1)


def distinct(rows: Selection) -> Selection:
    """With each clip once, however often it is listed."""
    return rows.where(np.sort(np.unique(_clip_keys(rows), return_index=True)[1]))


def _centiseconds(rows: Selection) -> np.ndarray:
    return np.rint(100 * rows.column("duration")).astype(int)


def held_records(rows: Selection, marks: np.ndarray) -> np.ndarray:
    """For `History.held`."""
    return np.column_stack([rows.column("text"), _centiseconds(rows), marks]).astype(np.int32)


def is_copy(rows: Selection, held: np.ndarray) -> np.ndarray:
    """Which rows are among `History.held`? It listens to those of the same text and length.

    That only saves work, as `Training` sets aside any that this misses.
    """

    def near(held: np.ndarray, slack: int) -> np.ndarray:
        places = np.flatnonzero(np.isin(rows.column("text"), held[:, 0].astype("u4")))
        some = rows.where(places)
        ours = some.column("text").astype(int) << 24 | _centiseconds(some)
        theirs = np.sort(held[:, 0].astype("u4").astype(int) << 24 | held[:, 1])
        return places[
            theirs.searchsorted(ours - slack) < theirs.searchsorted(ours + slack, "right")
        ]

    found = np.zeros(len(rows.rows), bool)
    doubtful = near(held, _SLACK_CENTISECONDS)[:_MOST_LISTENED_ROWS]
    found[doubtful] = Marks(held[:, 2:]).have(marks_of(rows.where(doubtful)))
    found[near(held[held[:, 2] == 0], slack=0)] = True  # for a row whose audio was gone
    return found
