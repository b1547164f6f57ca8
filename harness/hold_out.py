"""Which utterances train, and which are held out to validate.

The one rule: a score is only from speech that the model has not trained on, in this run or in those
that it comes from (its ancestors). An utterance is known by its fingerprint.
"""

import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

import audio
import augment
import data
import manifest
from config import Config
from console import UserError, say, warn
from data import Utterance
from harness.corpus import open_corpus
from harness.fingerprints import (
    SLACK_CENTISECONDS,
    FingerprintSet,
    distinct,
    fingerprint,
    fingerprints_of,
    no_fingerprints,
)
from manifest import Index, Row, Selection
from model import SAMPLE_RATE
from text import Tokenizer

_HELD_OUT_SHARE, _MOST_HELD_OUT_HOURS = 0.1, 2
MOST_FINGERPRINTED = 20_000  # before step 1, in search of copies
ANY_TEXT = -1  # in place of a text's hash, which an export does not give away


@dataclass
class History:
    """What a model and its ancestors have trained on and held out. Its checkpoints carry this."""

    # A fingerprint for each utterance that trained. The last `slots` of them are this run's, by
    # their ids.
    trained_on: np.ndarray = field(default_factory=lambda: no_fingerprints(0, 6))
    slots: int = 0
    # For each utterance that has validated: a hash of its text, its length, and its fingerprint.
    held_out: np.ndarray = field(default_factory=lambda: np.zeros((0, 8), np.int32))
    speakers: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # held out whole
    is_complete: bool = True  # not for a published model, whose training we cannot know
    holds_speakers: bool = False  # all that an export says of them, as a name's hash gives it away
    validates_on_trained: bool = False  # its run began before that was refused, and must resume

    @property
    def trained_in_this_run(self) -> np.ndarray:
        """A fingerprint for each id, or zeros."""
        return self.trained_on[len(self.trained_on) - self.slots :]

    @property
    def held_out_fingerprints(self) -> np.ndarray:
        return self.held_out[:, 2:]

    def released(self) -> "History":
        """With nothing held out any more."""
        return replace(
            self, held_out=self.held_out[:0], speakers=self.speakers[:0], holds_speakers=False
        )


class Split(NamedTuple):
    """Ids in the index of --train. A resumed run keeps them."""

    held_out: np.ndarray  # out of training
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
    """Decide which utterances of --train, whose `index` this is, train and which validate.

    A resumed run has `kept` its split. `spare` are the validation utterances of the run before this
    one.
    """
    usable, left_out = usable_rows(index, config)
    valid, is_held_out = usable.sample(0), np.isin(usable.ids, kept.held_out if kept else [])
    given = None
    if config.valid:
        given = manifest.everything(open_corpus(config.valid, config.data_root, config.tier))
        manifest.probe(given.index)
    if kept:
        valid = spare if spare and not len(kept.valid) else Selection(index, kept.valid)
    elif history.slots or len(history.held_out):
        valid, is_held_out, history = _inherit(usable, history, given, spare)
    elif not given:
        valid, speakers = _choose_with_words(distinct(usable))
        history = replace(history, speakers=speakers)
    valid = given or valid

    if set(config.valid) == set(config.train):
        warn("--valid is --train, so its scores say nothing of new speech.")
        history = history.released()
        if not kept:
            is_held_out[:] = False
    else:
        valid, history = _hold_out_valid(valid, history, index)
        if not kept:
            _refuse_mixed_splits(index)
            is_held_out |= is_copy(usable, history.held_out)
            is_held_out |= np.isin(usable.ids, valid.ids if valid.index is index else [])
    if is_held_out.all():
        raise UserError(
            f"every utterance of {index.sources[0]} is a validation utterance. Give more, or to "
            "score the model on what it trains on, give --valid the very same path as --train."
        )
    if not (kept or valid.column("text").any()):
        raise UserError(
            f"the validation utterances of {valid.index.sources[0]} have no words, so there is no "
            "error rate to choose a model by. Give --valid some speech."
        )

    split = Split(usable.ids[is_held_out], valid.ids if valid.index is index else valid.ids[:0])
    if len(others := np.setdiff1d(split.held_out, split.valid)):
        left_out["held out for validation, here or in an earlier run"] = Selection(index, others)
    if not kept or history.slots != len(index):
        earlier = history.trained_on[history.trained_on.any(1)]
        with_room = no_fingerprints(len(earlier) + len(index), 6)  # for this run's utterances
        with_room[: len(earlier)] = earlier
        history = replace(history, trained_on=with_room, slots=len(index))
    return Corpus(usable.where(~is_held_out), valid, split, history, left_out)


def _refuse_mixed_splits(index: Index) -> None:
    for source, splits in index.meta["splits"].items():
        if len({bool(re.match("test|dev|val|eval", name.lower())) for name in splits}) > 1:
            raise UserError(
                f"{source} has the splits {', '.join(splits)}. Take out the one that you mean: "
                f"prepare.py check {source} --split NAME --output FILE.jsonl"
            )


def _hold_out_valid(valid: Selection, history: History, train: Index) -> tuple[Selection, History]:
    """The utterances of `valid` that are new to the model, and the history with them held out."""
    fingerprints = fingerprints_of(valid)
    is_new = ~FingerprintSet(history.trained_on).have(fingerprints)
    if history.validates_on_trained and not is_new.any():
        warn(
            "this run has always validated on utterances that it trains on. Give it a new --valid."
        )
        return valid, history
    if not fingerprints[is_new].any():
        manifest.probe(train)  # which names the cause, if that is a wrong --data-root
        raise UserError(
            "no utterances are left to validate on, as the model has trained on them or their "
            "audio is gone. Give --valid speech that is new to it, such as an earlier run's "
            "valid.jsonl."
        )
    if count := np.count_nonzero(~is_new):
        say(f"valid    {count:,} utterances of --valid were trained on, and are not scored")
    if not history.is_complete:
        say("valid    what the model trained on before is not all known, and may include these")
    valid = valid.where(is_new)
    held_out = np.vstack([history.held_out, held_out_records(valid, fingerprints[is_new])])
    return valid, replace(history, held_out=np.unique(held_out, axis=0))


def usable_rows(index: Index, config: Config) -> tuple[Selection, dict[str, Selection]]:
    """The utterances that can be trained on, and the others by their reasons."""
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
    advice = "Give more utterances or a --valid, or change the limits."
    if too_long in left_out and left_out[too_long].hours > usable.hours:
        advice = "Give each sentence a row, with `offset` and `duration`. The files can stay whole."
        warn(f"most of the audio is {too_long}. {advice}")
    if len(usable.ids) < (1 if config.valid else 2):
        dropped = "".join(f"; {len(rows.ids):,} are {reason}" for reason, rows in left_out.items())
        raise UserError(
            f"{index.sources[0]} leaves {len(usable.ids)} utterances to train on{dropped}. {advice}"
        )
    return usable, left_out


def choose_validation(usable: Selection) -> tuple[Selection, np.ndarray]:
    """A tenth of the utterances, the same for every seed, and the hashes of any whole speakers.

    Whole speakers are better, as the score is then one for new voices.
    """
    records, rows = usable.index.records, usable.ids
    share = min(_HELD_OUT_SHARE, _MOST_HELD_OUT_HOURS / usable.hours)
    sample = records[rows[:: 1 + len(rows) // 100_000]]
    speakers, owners = np.unique(sample["speaker"], return_inverse=True)
    shares = np.bincount(owners, sample["duration"]) / sample["duration"].sum()
    order = np.argsort(augment.hash_keys(0, 0, speakers))  # a shuffle, by a hash of each name
    order = order[(speakers[order] != 0) & (shares[order] < 1.5 * share)]
    taken = order[shares[order].cumsum() - shares[order] / 2 < share]
    if len(speakers) >= 10 and shares[taken].sum() > share / 2:
        is_theirs = np.isin(usable.column("speaker"), speakers[taken])
        return usable.where(is_theirs), speakers[taken].astype(int)
    # With too few speakers, take one utterance from each of so many equal stretches.
    starts = np.linspace(0, len(rows), max(1, round(share * len(rows))) + 1).astype(np.uint64)
    picks = starts[:-1] + augment.hash_keys(0, 0, starts[:-1]) % np.diff(starts)  # by a hash again
    return usable.where(picks), np.zeros(0, int)


def _choose_with_words(usable: Selection) -> tuple[Selection, np.ndarray]:
    valid, speakers = choose_validation(usable)
    has_words = usable.column("text") != 0  # which is the hash of nothing
    if valid.column("text").any() or not has_words.any():
        return valid, speakers
    return choose_validation(usable.where(has_words))


def _new_to(rows: Selection, history: History) -> Selection:
    fingerprints = fingerprints_of(rows)
    return rows.where(fingerprints.any(1) & ~FingerprintSet(history.trained_on).have(fingerprints))


def _inherit(
    usable: Selection, history: History, given: Selection | None, spare: Selection | None
) -> tuple[Selection, np.ndarray, History]:
    """For a model that has trained before: what was held out stays out, and validates.

    Gives the utterances to validate on, which of `usable` the ancestors held out, and the history.
    `given` is --valid.
    """
    is_inherited = is_copy(usable, history.held_out)
    history = replace(history, validates_on_trained=False)
    if history.holds_speakers:
        theirs = np.setdiff1d(usable.column("speaker")[is_inherited], [0])
        history = replace(history, speakers=np.union1d(history.speakers, theirs))
    is_their_speaker = np.isin(usable.column("speaker"), history.speakers)
    # An unrelated corpus may well number its speakers alike, so that counts only with a link.
    is_linked = is_inherited.any()
    if given and not is_linked and is_their_speaker.any():  # only then is --valid worth reading
        is_linked = is_copy(given, history.held_out).any()
    is_held_out = is_inherited | (is_their_speaker & is_linked)
    if is_held_out.mean() > 0.9:  # nobody does that by accident
        say("train    an earlier run held nearly all these utterances out. Now they are trained on")
        history, is_held_out[:], is_inherited[:] = history.released(), False, False

    inherited = distinct(usable.where(is_inherited))
    if given:
        return inherited, is_held_out, history
    fresh, speakers = _choose_with_words(distinct(usable.where(~is_held_out)))
    may_be_trained = len(inherited.ids) and not len(history.trained_on)  # an export does not say
    if len(inherited.ids) >= len(fresh.ids) / 4 or may_be_trained:
        return inherited, is_held_out, history
    new = _new_to(fresh, history)
    if len(new.ids) < len(fresh.ids) and spare and len(_new_to(spare, history).ids):
        # An ancestor trained on this corpus, so validate as it did.
        return spare, is_held_out | is_their_speaker, history
    speakers = np.union1d(history.speakers, np.intersect1d(speakers, new.column("speaker")))
    valid = Selection(usable.index, np.union1d(inherited.ids, new.ids))
    return valid, is_held_out, replace(history, speakers=speakers)


def _centiseconds(rows: Selection) -> np.ndarray:
    return np.rint(100 * rows.column("duration")).astype(int)


def held_out_records(rows: Selection, fingerprints: np.ndarray) -> np.ndarray:
    """For `History.held_out`. An utterance that its codec has delayed gets two."""
    keys = np.column_stack([rows.column("text"), _centiseconds(rows)]).astype(np.int32)
    first, second = (np.hstack([keys, each]) for each in np.hsplit(fingerprints, 2))
    return np.vstack([first, second[(first != second).any(1)]])


def is_copy(rows: Selection, held_out: np.ndarray) -> np.ndarray:
    """Which utterances are among `History.held_out`? It reads those of the same text and length.

    That only saves work, as `load_unless_held_out` skips any that this misses.
    """

    def near(held_out: np.ndarray, slack: int) -> np.ndarray:
        texts, their_texts = rows.column("text"), held_out[:, 0].astype("u4")
        if (held_out[:, 0] == ANY_TEXT).any():
            texts, their_texts = np.zeros_like(texts), np.zeros_like(their_texts)
        places = np.flatnonzero(np.isin(texts, their_texts))
        ours = texts[places].astype(int) << 24 | _centiseconds(rows.where(places))
        theirs = np.sort(their_texts.astype(int) << 24 | held_out[:, 1])
        first, last = theirs.searchsorted(ours - slack), theirs.searchsorted(ours + slack, "right")
        return places[first < last]

    found = np.zeros(len(rows.ids), bool)
    doubtful = near(held_out, 2 * SLACK_CENTISECONDS)[:MOST_FINGERPRINTED]  # a codec's delay too
    found[doubtful] = FingerprintSet(held_out[:, 2:]).have(fingerprints_of(rows.where(doubtful)))
    was_gone = held_out[:, 2] == 0  # so there is no sound to go by
    found[near(held_out[was_gone], slack=0)] = True
    return found


def load_unless_held_out(row: Row, tokenizer: Tokenizer, held_out: FingerprintSet) -> Utterance:
    """`data.load_utterance`, with the fingerprint and any published decoder's tokens added."""
    utterance = data.load_utterance(row, tokenizer)
    if utterance.problem:
        return utterance
    try:
        decoder_tokens = tokenizer.decoder_tokens(row.text, len(utterance.wave) / SAMPLE_RATE)
        found = fingerprint(row, utterance.wave)
    except (ValueError, audio.BadAudio) as error:
        return data.padding_utterance(str(error))
    if found in held_out:  # under another transcript, so `hold_out` did not find it
        return data.padding_utterance("has the sound of a validation utterance")
    added = {"fingerprint": found, "decoder_tokens": decoder_tokens}
    return utterance._replace(metadata=utterance.metadata | added)
