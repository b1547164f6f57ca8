"""From a manifest to batches: the tokenizer, the sampler, the dataset and `collate`.

`manifest.py` reads a manifest into an `Index`, where an utterance's id is its place, and
`index[id]` is its `Row`: the path, the text and the duration. A `Selection` is some utterances of
an index. `.ids` lists them, `.column(name)` is one field of each, and `.sample(n)` is n of them.

Utterances differ in length, and a batch is padded to one length. So they are sorted into buckets
by length, and each step takes a fixed number from one bucket: its global batch. That is padded to
the bucket's boundary, which is its greatest length. With so few shapes, the peak of memory is known
before step 1.

The sampler depends on the corpus and the settings, and never on the machine. Every rank (a process
of the job, as a rule with its own GPU) makes the same global batches and reads its own share. It
cuts that share into micro-batches, which fit in memory. So more ranks or less memory give the same
steps, and a position in a run is two integers: the epoch, and the step within it.

Augmentation (the next file) matters here because it changes an utterance's length: by its speed,
or by joining another to it, its partner. An entry is one effect of `--augment`, such as
`noise[p=0:0.5]`, whose chance rises from 0 to 0.5 as a clock goes from 0 to 1 during the run. Draws
are the entries' random values for each utterance.

Try: python train.py --dry-run

Shapes: B utterances, S samples, U tokens. Boundaries are in frames of 10 ms, or 160 samples.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

import audio
import augment
import buckets
import manifest
from augment import Draws
from augment_syntax import Entry
from config import PRESETS, Config
from console import UserError, say, warn
from manifest import Row, Selection
from model import BLANK, FRAME_RATE, HOP_SAMPLES, SAMPLE_RATE, Framing, frame_count, to_device
from text import Normalizer, Tokenizer, frames_needed, train_tokenizer

READS_IN_FLIGHT = 16  # threads, as a network disk answers each read slowly
_MOST_BUCKETS = 32
_JOINED_SECONDS = 8  # the most for a joined pair: a longer utterance has sentences enough
_NEIGHBOURS = 8  # a partner is one of so many that follow, so it is likely the same speaker's


# The tokens, and a frame rate at which they fit.


def new_tokenizer(
    train: Selection, kind: str | None = "char", vocab_size: int | None = None,
    normalize: Normalizer = Normalizer(),  # noqa: B008, as it is frozen
) -> Tokenizer:  # fmt: skip
    """Learn characters ("char") or pieces of words ("bpe") from the training transcripts."""
    texts = [row.text for row in train.sample(50_000)]
    if not any(map(normalize, texts)):
        raise UserError(f"the transcripts of {train.index.sources[0]} are empty. Check `text`.")
    texts += train.index.meta["numbers"]  # so that every sign within a number has a token
    kind = "char" if kind == "char" else "bpe"
    tokenizer = train_tokenizer(texts, train.index.characters, kind, vocab_size or 0, normalize)
    if vocab_size and vocab_size != len(tokenizer):
        say(f"text     --vocab-size {vocab_size} becomes {len(tokenizer)}, for this text.")
    return tokenizer


def choose_subsampling(config: Config, train: Selection, tokenizer: Tokenizer) -> int:
    """How many frames the encoder merges into one: the preset's number, or less.

    CTC writes at most one token in a frame, so a transcript needs at least as many frames.
    """
    sample = train.sample(1000)
    samples = sample.column("duration") * SAMPLE_RATE / 1.1  # a tenth to spare, for being sped up
    needed = np.array([frames_needed(tokenizer.encode(row.text)) for row in sample])

    def share_too_short(factor: int) -> float:
        return np.mean(needed > Framing(factor * HOP_SAMPLES).frames(samples))

    factor = wanted = config.subsampling or PRESETS[config.preset or "tiny"].subsampling
    while not config.subsampling and factor > 2 and share_too_short(factor) > 0.02:
        factor //= 2
    if factor != wanted:
        say(f"subsampling by {factor}: by {wanted}, these tokens would not fit the frames.")
    if share_too_short(factor) > 0.1:
        warn(
            f"up to {share_too_short(factor):.0%} of the utterances have more tokens than frames, "
            "and will be skipped. Check the text, lower --subsampling, or raise --vocab-size."
        )
    return factor


# The sampler: which utterances make up each step.


class GlobalBatch(NamedTuple):
    """The utterances from which one step learns, over all ranks."""

    epoch: int
    number: int  # of the step, within the epoch
    epoch_steps: int  # how many steps this epoch has
    bucket: int
    ids: np.ndarray  # at most the bucket's batch size; padding utterances make up the rest
    seconds: float  # of audio in these utterances: what the loss is divided by

    @property
    def epochs_done(self) -> float:
        return self.epoch + self.number / self.epoch_steps


class Epoch(NamedTuple):
    """Step `i` takes `sizes[i]` ids of `order`, from `starts[i]` on, padded for `buckets[i]`.

    These are arrays, as a list of millions of `GlobalBatch`es would take gigabytes.
    """

    order: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    buckets: np.ndarray


class BucketSampler:
    """Global batches of about `batch_seconds`, each of utterances that are alike in length."""

    def __init__(
        self, train: Selection, batch_seconds: float, entries: Sequence[Entry] = (), seed: int = 0,
        weighted_ids: Callable[[int], np.ndarray] | None = None,
    ) -> None:  # fmt: skip
        self.index, self.ids, self.entries, self.seed = train.index, train.ids, list(entries), seed
        self._weighted_ids = weighted_ids
        self.ramp_epochs = math.inf  # over which the augmentation's clock goes from 0 to 1
        self._joins = [entry for entry in entries if entry.name == "join"]
        self.latest: tuple[int, Epoch] | None = None  # the one epoch that is held, and its number
        ids = self.epoch_ids(0)
        self.boundaries = self._choose_boundaries(ids, batch_seconds)
        self.batch_sizes = buckets.batch_sizes(self.boundaries, batch_seconds, len(ids))

    def epoch_ids(self, epoch: int) -> np.ndarray:
        """Each utterance once, unless --train-weights repeats some or leaves some out.

        A repeat has an id beyond the index, so that its augmentation differs. `id % len(index)` is
        then the utterance.
        """
        return self._weighted_ids(epoch) if self._weighted_ids else self.ids

    def _choose_boundaries(self, ids: np.ndarray, batch_seconds: float) -> np.ndarray:
        # The buckets must suit the lengths at both ends of the run, as augmentation may change.
        sample = ids[:: 1 + len(ids) // 100_000]
        at_start, at_end = self.frames(sample, 0, clock=0), self.frames(sample, 1, clock=1)
        durations = self.index.records["duration"][self.ids]
        mean_seconds = self.index.records["duration"][sample % len(self.index)].mean()
        joined = min(2 * durations.max(), _JOINED_SECONDS) if self._joins else 0
        most_samples = round(max(durations.max(), joined) * SAMPLE_RATE)
        longest = augment.most_frames(self.entries, most_samples)
        epoch_steps = mean_seconds * len(ids) / batch_seconds
        most_buckets = min(_MOST_BUCKETS, int(epoch_steps / 4))
        return buckets.choose_boundaries(np.concatenate([at_start, at_end]), longest, most_buckets)

    def batches(self, first_epoch: int = 0, first_number: int = 0) -> Iterator[GlobalBatch]:
        """Every global batch from this position on, without end: a `DataLoader`'s `sampler`."""
        for epoch in itertools.count(first_epoch):
            order, starts, sizes, bucket_of_step = self.epoch(epoch)
            for number in range(first_number if epoch == first_epoch else 0, len(starts)):
                ids = order[starts[number] : starts[number] + sizes[number]].copy()
                seconds = float(self.frames(ids, epoch, self.clock(epoch)).sum()) / FRAME_RATE
                bucket = int(bucket_of_step[number])
                yield GlobalBatch(epoch, number, len(starts), bucket, ids, seconds)

    def epoch(self, epoch: int) -> Epoch:
        if self.latest is None or self.latest[0] != epoch:
            self.latest = None  # free the last one before making the next
            self.latest = epoch, self._shuffle(epoch)
        return self.latest[1]

    def epoch_steps(self, epoch: int) -> int:
        """It differs a little from epoch to epoch, as augmentation changes the lengths."""
        return len(self.epoch(epoch).starts)

    def total_steps(self, epochs: int) -> int:
        return sum(self.epoch_steps(epoch) for epoch in range(epochs))

    def _shuffle(self, epoch: int) -> Epoch:
        """Shuffle the utterances within each bucket, cut them into batches, and shuffle those."""
        rng = np.random.default_rng([self.seed, epoch])
        ids = self.epoch_ids(epoch)
        bucket_of_id = self._assign_buckets(ids, epoch)
        by_bucket = [
            rng.permutation(ids[bucket_of_id == bucket]) for bucket in range(len(self.boundaries))
        ]
        counts = [len(each) for each in by_bucket]
        starts, sizes, bucket_of_step = buckets.cut(counts, self.boundaries, self.batch_sizes)
        turns = rng.permutation(len(starts))
        return Epoch(np.concatenate(by_bucket), starts[turns], sizes[turns], bucket_of_step[turns])

    def _assign_buckets(self, ids: np.ndarray, epoch: int) -> np.ndarray:
        """For each utterance, the first bucket that is long enough."""
        assigned = []
        for some in np.array_split(ids, 1 + len(ids) // 32_768):  # which fit in the CPU's cache
            frames = self.frames(some, epoch, self.clock(epoch))
            assigned.append(self.boundaries.searchsorted(frames).astype(np.uint8))
        return np.concatenate(assigned)

    # An utterance's length after augmentation, which is known without reading its audio.

    def clock(self, epochs_done: float) -> float:
        """From 0 to 1 over --augment-ramp, for augmentation that grows or fades."""
        return min(1.0, epochs_done / self.ramp_epochs)

    def frames(self, ids: np.ndarray, epoch: int, clock: float) -> np.ndarray:
        """Each utterance's length in this epoch, after any join or change of speed."""
        draws, seconds = self.draw(ids, epoch, clock)
        return augment.final_frames(draws, np.rint(seconds * SAMPLE_RATE).astype(int))

    def draw(self, ids: np.ndarray, epoch: int, clock: float) -> tuple[Draws, np.ndarray]:
        """How these will be augmented in this epoch, and their seconds, partners included."""
        partners = self.partners(ids, epoch, clock)

        def with_partner(column: str) -> np.ndarray:
            values = self.index.records[column]
            return values[ids % len(values)] + np.where(partners < 0, 0.0, values[partners])

        seconds = with_partner("duration")
        characters_a_second = with_partner("characters") / seconds
        keys = augment.hash_keys(self.seed, epoch, ids)
        return augment.draw(self.entries, keys, clock, characters_a_second, seconds), seconds

    def partners(self, ids: np.ndarray, epoch: int, clock: float) -> np.ndarray:
        """The id that the effect `join` puts after each of these in this epoch, or -1."""
        if not self._joins:
            return np.full(len(ids), -1)
        keys = augment.hash_keys(self.seed, epoch, ids)
        ids = ids % len(self.index)
        ahead = 1 + (keys % _NEIGHBOURS).astype(int)
        others = self.ids.take(self.ids.searchsorted(ids) + ahead, mode="wrap")
        durations = self.index.records["duration"]
        fits = durations[ids] + durations[others] <= _JOINED_SECONDS
        return np.where(fits & augment.is_chosen(self._joins, keys, clock), others, -1)


# Reading: from a manifest's row to an utterance, and from utterances to a batch.


class Utterance(NamedTuple):
    wave: Tensor  # (S,)
    tokens: list[int]
    metadata: dict[str, Any] = {}  # its row of the manifest, with any column such as an accent
    weight: float = 1.0  # of its loss
    problem: str = ""  # why it is skipped, if it is


def padding_utterance(problem: str = "") -> Utterance:
    """It keeps a batch at its fixed shape, and stands in for an utterance that cannot be used."""
    return Utterance(torch.zeros(HOP_SAMPLES), [], weight=0.0, problem=problem)


def load_utterance(row: Row, tokenizer: Tokenizer) -> Utterance:
    """Read the audio at 16 kHz, and tokenise the text. One bad file must not end a run."""
    row = manifest.check_words(row, tokenizer.normalize)
    if row.problem:
        return padding_utterance(row.problem)
    try:
        return Utterance(audio.read(row.clip), tokenizer.encode(row.text), row.fields())
    except audio.BadAudio as error:
        return padding_utterance(str(error))


@dataclass
class Batch:
    waves: Tensor  # (B, S), padded with zeros
    sample_lengths: Tensor  # (B,)
    tokens: Tensor  # (B, U), padded with blanks
    token_lengths: Tensor  # (B,)
    weights: Tensor  # (B,): 1, or 0 for a padding utterance
    metadata: list[dict[str, Any]]  # each utterance's, which the model gets too
    problems: list[str]
    ids: list[int] = field(default_factory=list)  # padding utterances come last, and have no id
    # Only a batch for training has the rest.
    global_batch: GlobalBatch = field(default=None)  # type: ignore[assignment]
    boundary: int = 0
    draws: Draws | None = None
    partners: dict[int, dict[str, Any]] = field(default_factory=dict)  # their metadata, by id

    def split(self, size: int) -> list["Batch"]:
        """Cut into micro-batches of `size` utterances each, which copies no audio."""
        micro_batches = []
        for start in range(0, len(self.waves), size):
            share = slice(start, start + size)
            fields: dict[str, Any] = {
                name: value[share]
                for name, value in vars(self).items()
                if isinstance(value, Tensor | list)
            }
            draws = self.draws.select(share) if self.draws else None
            micro_batches.append(replace(self, **fields, draws=draws))
        return micro_batches

    def pin_memory(self) -> "Batch":
        """A `DataLoader` calls this, so that the copy to the GPU need not be waited for."""
        return replace(self, waves=self.waves.pin_memory())

    def to(self, device: torch.device) -> "Batch":
        """The lengths stay on the CPU, where reading them does not wait for the GPU."""
        waves, tokens = to_device(self.waves, device), to_device(self.tokens, device)
        return replace(self, waves=waves, tokens=tokens, weights=to_device(self.weights, device))

    def other_view(self) -> "Batch":
        """The very same audio, frame for frame, with other masks on its features."""
        assert self.draws
        return replace(self, draws=self.draws._replace(view=self.draws.view + 1))

    def augment(self, domain: str, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Augment at one stage (or domain), then pad to the bucket's boundary.

        The encoder calls this on the GPU, for the waveform ("signal"), its "spectrogram", and the
        "features" made from that.
        """
        assert self.draws
        x = x.clone() if x is self.waves else x  # effects work in place: keep the original
        x, lengths = augment.apply(domain, x, lengths, self.draws)
        if domain == "signal":
            # As a rule this is the boundary. But the `tempo` effect shortens an utterance only at
            # the next stage, so it may still be longer. Then round up, so the shapes stay few.
            longest = frame_count(int(lengths.max()))
            frames = max(self.boundary, buckets.round_up(longest, self.boundary // 2))
            x = augment.resize(x, frames * HOP_SAMPLES - 1)  # one more would begin a new frame
        elif domain == "spectrogram":
            x = augment.resize(x, self.boundary)
        return x, lengths


def collate(utterances: list[Utterance]) -> Batch:
    """Stack them, padded to the longest. `Batch.augment` pads on to the boundary, on the GPU."""
    # One blank more, so that even a batch of empty transcripts has a column of tokens.
    tokens = [torch.tensor([*each.tokens, BLANK]) for each in utterances]
    return Batch(
        waves=pad_sequence([each.wave for each in utterances], batch_first=True),
        sample_lengths=torch.tensor([len(each.wave) for each in utterances]),
        tokens=pad_sequence(tokens, batch_first=True, padding_value=BLANK),
        token_lengths=torch.tensor([len(each.tokens) for each in utterances]),
        weights=torch.tensor([each.weight for each in utterances]),
        metadata=[each.metadata for each in utterances],
        problems=[each.problem for each in utterances],
    )


# The dataset.


def accumulation(batch_size: int, world_size: int, limit: int) -> tuple[int, int]:
    """The fewest micro-batches of up to `limit` utterances for a rank's share, and their size."""
    count = math.ceil(batch_size / (world_size * limit))
    return count, math.ceil(batch_size / (world_size * count))


@dataclass
class TrainingSet(Dataset):
    """`dataset[global_batch]` reads this rank's whole share, so a `DataLoader` need not batch."""

    sampler: BucketSampler
    tokenizer: Tokenizer
    framing: Framing  # how many frames the encoder makes of so many samples
    micro_batch_limits: Sequence[int] = ()  # the utterances that fit in memory, for each bucket
    load: Callable[[Row, Tokenizer], Utterance] = load_utterance
    rank: int = 0
    world_size: int = 1

    def __getitem__(self, global_batch: GlobalBatch) -> Batch:
        sampler, epoch = self.sampler, global_batch.epoch
        ids = global_batch.ids[self.rank :: self.world_size]
        boundary = int(sampler.boundaries[global_batch.bucket])
        count, size = self.accumulation(global_batch.bucket)
        missing = count * size - len(ids)
        utterances = self._load(ids % len(sampler.index)) + [padding_utterance()] * missing
        partners = self._join(utterances, sampler.partners(ids, epoch, sampler.clock(epoch)))

        # Padding utterances take a real one's draws. Joins and speeds go by the clock at the
        # epoch's start, as when the sampler chose the buckets, and other effects by this step's.
        drawn_for = np.append(ids, np.full(missing, global_batch.ids[0]))
        draws, _ = sampler.draw(drawn_for, epoch, sampler.clock(epoch))
        draws = draws._replace(clock=sampler.clock(global_batch.epochs_done))
        frames = augment.final_frames(draws, np.array([len(each.wave) for each in utterances]))
        for place, length in enumerate(frames.tolist()):
            utterances[place] = self._fit(utterances[place], length, boundary)
        # An effect such as `music` (in extras/) replaces the speech, so the text must be empty.
        for place in np.flatnonzero(augment.is_erased(draws)).tolist():
            utterances[place] = utterances[place]._replace(tokens=[])

        batch = collate(utterances)
        batch.ids = (ids % len(sampler.index)).tolist()
        batch.global_batch, batch.boundary = global_batch, boundary
        batch.draws, batch.partners = draws, partners
        # Augmentation runs later, on the GPU, but for any effect that only a CPU can make.
        batch.waves, _ = augment.apply("workers", batch.waves, batch.sample_lengths, draws)
        return batch

    def _load(self, ids: np.ndarray) -> list[Utterance]:
        rows = [self.sampler.index[each] for each in ids]
        with ThreadPoolExecutor(READS_IN_FLIGHT) as pool:
            return list(pool.map(self.load, rows, itertools.repeat(self.tokenizer)))

    def _join(self, utterances: list[Utterance], partner_ids: np.ndarray) -> dict[int, dict]:
        """Lengthen the utterances by their partners, and give the partners' metadata by id."""

        def may_train(utterance: Utterance) -> bool:
            frames = frame_count(len(utterance.wave))
            return self._fit(utterance, frames, boundary=frames).weight > 0

        places, joined = np.flatnonzero(partner_ids >= 0), {}
        for place, second in zip(places.tolist(), self._load(partner_ids[places]), strict=True):
            first = utterances[place]
            if may_train(first) and may_train(second):
                wave = augment.join(first.wave, second.wave)
                utterances[place] = first._replace(wave=wave, tokens=first.tokens + second.tokens)
                joined[int(partner_ids[place])] = second.metadata
        return joined

    def _fit(self, utterance: Utterance, frames: int, boundary: int) -> Utterance:
        """Make sure that its `frames` fit its bucket, and that its tokens fit its frames."""
        samples = (frames - 1) * HOP_SAMPLES  # the fewest that give so many frames
        if frames > boundary:
            # The file is a little longer than its manifest says, and overflows its bucket. Cutting
            # it might lose a word, so play it faster, with 4 frames to spare for rounding.
            percent = math.ceil(100 * frames / (boundary - 4))
            utterance = utterance._replace(wave=audio.resample(utterance.wave, percent, 100))
            samples = samples * 100 // percent
        # CTC writes at most one token in a frame. With too few frames the loss is infinite, and
        # a weight of 0 would not help, as infinity times 0 is not a number.
        encoder_frames = max(self.framing.frames(samples), 1)
        if frames_needed(utterance.tokens) > encoder_frames:
            problem = "is too short for its transcript. Check the text, or lower --subsampling"
            return padding_utterance(problem)
        return utterance

    def accumulation(self, bucket: int) -> tuple[int, int]:
        """How many micro-batches this rank runs for a step of this bucket, and their size."""
        batch_size = self.sampler.batch_sizes[bucket]
        limit = self.micro_batch_limits[bucket] if len(self.micro_batch_limits) else batch_size
        return accumulation(batch_size, self.world_size, limit)

    def micro_batches(self, batch: Batch) -> list[Batch]:
        """Split in the main process, as each tensor that a worker sends holds a file open."""
        _, size = self.accumulation(batch.global_batch.bucket)
        return batch.split(size)
