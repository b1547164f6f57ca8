"""Which rows a run trains and validates on. What a run held out stays so in those that follow."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from config import Config
from console import UserError, say, warn
from corpus.index import Index, open_index
from corpus.overlap import shared
from corpus.selection import Selection, everything, probe
from runtime.hashing import row_keys

_HELD_OUT_SHARE, _MOST_HELD_OUT_SECONDS = 0.1, 2 * 3600
_ENOUGH_SPEAKERS = 10
_COMPARED_ROWS = 200  # of a parent's training, to see whether a corpus is related to it


class Split(NamedTuple):
    """Numbers of rows in the index of --train, as a checkpoint keeps them."""

    held: np.ndarray  # out of training
    valid: np.ndarray  # those of them that validate: none, where other rows do


class Parent(NamedTuple):
    """The rows of the run that this one comes from, as far as they are known."""

    name: str
    held: Selection | None = None  # all that it and its own parents held out
    valid: Selection | None = None
    trained: Selection | None = None
    split: Split | None = None  # if it is to be kept, as the corpus is the same
    is_resumed: bool = False  # as opposed to fine-tuned, which may be for quite another task


@dataclass
class Corpus:
    train: Selection
    valid: Selection
    split: Split
    left_out: dict[str, Selection] = field(default_factory=dict)  # by reason
    how: str = ""  # the validation rows were chosen, if --valid did not give them

    def summarise(self) -> None:
        say(f"train    {self.train}")
        for reason, rows in self.left_out.items():
            say(f"dropped  {rows}: {reason}, such as {rows.index[rows.rows[0]].named('')}".rstrip())
        if count := self.train.index.overlapped:
            say(f"overlap  in {count:,} rows another speaker talks too. They are kept.")
        say(f"valid    {self.valid}{self.how}")


def usable_rows(index: Index, config: Config) -> tuple[Selection, dict[str, Selection]]:
    """The rows that can be trained on, and the others by their reasons."""
    rows, durations = everything(index), index.records["duration"]
    is_short = (durations > 0) & (durations < config.min_seconds)
    too_long = f"over --max-seconds {config.max_seconds:g}"
    reasons = {
        "unusable": durations == 0,
        f"under --min-seconds {config.min_seconds:g}": is_short,
        too_long: durations > config.max_seconds,
    }
    left_out = {reason: rows.where(mask) for reason, mask in reasons.items() if mask.any()}
    usable = rows.where(~np.any(list(reasons.values()), axis=0))
    advice = ""
    if too_long in left_out and left_out[too_long].hours > usable.hours:
        advice = (
            f"Most of the audio is {too_long}. Cut it up with a row for each sentence: `offset` "
            "and `duration`, or a table of file, start, end and text. The files can stay as they "
            "are."
        )
    if len(usable.rows) < (1 if config.valid else 2):
        dropped = "".join(f"; {len(rows.rows):,} are {reason}" for reason, rows in left_out.items())
        advice = advice or "Give more rows or a --valid, or change the limits."
        raise UserError(
            f"{index[0].source} leaves {len(usable.rows)} rows to train on{dropped}. {advice}"
        )
    if advice:
        warn(advice)
    return usable, left_out


def held_afresh(usable: Selection) -> tuple[np.ndarray, str]:
    """A mask of validation rows, the same for every seed: whole speakers, if there are enough."""
    records, rows = usable.index.records, usable.rows
    share = min(_HELD_OUT_SHARE, _MOST_HELD_OUT_SECONDS / 3600 / usable.hours)
    sample = records[rows[:: 1 + len(rows) // 100_000]]
    speakers, owners = np.unique(sample["speaker"], return_inverse=True)
    shares = np.bincount(owners, sample["duration"]) / sample["duration"].sum()
    order = np.argsort(row_keys(0, 0, speakers))
    order = order[(speakers[order] != 0) & (shares[order] < 1.5 * share)]
    taken = order[shares[order].cumsum() - shares[order] / 2 < share]
    if len(speakers) >= _ENOUGH_SPEAKERS and shares[taken].sum() > share / 2:
        how = f"{len(taken)} whole speaker{'s' if len(taken) > 1 else ''}"
        return np.isin(records["speaker"][rows], speakers[taken]), how
    # One row from each of so many equal stretches.
    starts = np.linspace(0, len(rows), max(1, round(share * len(rows))) + 1).astype(np.uint64)
    held = np.zeros(len(rows), bool)
    held[starts[:-1] + row_keys(0, 0, starts[:-1]) % np.diff(starts)] = True
    return held, "too few speakers are named to keep them apart, so expect a higher WER on new ones"


def _held_before(usable: Selection, parent: Parent) -> np.ndarray:
    """A mask of the rows that the parent held out."""
    if parent.split:
        return np.isin(usable.rows, parent.split.held)
    if not parent.held:
        return np.zeros(len(usable.rows), bool)
    held = shared(usable, parent.held)
    if held.mean() > 0.9:  # nobody does that by accident, and too little would be left
        warn(
            f"{held.sum():,} of the {len(held):,} rows of --train were held out by {parent.name}. "
            "They are trained on all the same, so scores on them will flatter."
        )
        held[:] = False
    return held


def _is_related(usable: Selection, parent: Parent) -> bool:
    if parent.is_resumed or not parent.trained:
        return True
    return bool(shared(usable, parent.trained.thinned(_COMPARED_ROWS)).any())


def _valid_before(usable: Selection, held: np.ndarray, parent: Parent) -> Selection | None:
    """The parent's validation rows, if they are to be ours."""
    if parent.split and len(parent.split.valid):
        return Selection(usable.index, parent.split.valid)
    if not parent.valid:
        return None
    # As this corpus has them, since they may have moved, or been corrected.
    found = usable.where(held)
    found = found.where(shared(found, parent.valid))
    if 2 * len(found.rows) > len(parent.valid.rows):
        return found
    if not (held.any() or _is_related(usable, parent)):
        return None
    if not (problem := probe(parent.valid.index)):
        return parent.valid
    if parent.split:  # all other rows have been trained on
        raise UserError(f"{parent.name} cannot validate as before: {problem} Or give --valid.")
    if len(found.rows):
        return found
    warn(
        f"the audio that {parent.name} validated on cannot be found, so other rows validate this "
        "run. If that model trained on them, they will flatter this one. Give --valid."
    )
    return None


def warn_of_overlap(valid: Selection, trained: Selection, whose: str) -> None:
    twins = trained.where(shared(trained, valid))
    if len(twins.rows):
        row = twins.index[twins.rows[0]]
        warn(
            f"{len(twins.rows):,} rows that {whose} have the audio of validation rows, such as "
            f"{row.source}:{row.line}. The scores will be better than on new speech. Take them out "
            "of one or the other."
        )


def select(config: Config, parent: Parent | None, check: bool) -> Corpus:
    """Split the rows. With `check`, also see that they point at audio, and are not in both."""
    index = open_index(config.train, config.data_root, config.tier)
    valid = (
        everything(open_index(config.valid, config.data_root, config.tier))
        if config.valid
        else None
    )
    for each in ([index, valid.index] if valid else [index]) if check else ():
        if problem := probe(each):
            raise UserError(problem)
    usable, left_out = usable_rows(index, config)

    held, how = np.zeros(len(usable.rows), bool), ""
    if parent:
        held = _held_before(usable, parent)
        if not valid and (valid := _valid_before(usable, held, parent)):
            how = f", which {parent.name} held out"
    is_inherited = bool(how)
    if not valid:
        rest = usable.where(~held)
        chosen, choice = held_afresh(rest)
        valid, how = rest.where(chosen), f", held out of --train ({choice})"
        held[~held] = chosen
    split = Split(usable.rows[held], valid.rows if valid.index is index else valid.rows[:0])
    if parent and len(split.held) > len(split.valid):
        spare = Selection(index, np.setdiff1d(split.held, split.valid))
        left_out[f"held out by {parent.name}"] = spare
    corpus = Corpus(usable.where(~held), valid, split, left_out, how)
    if not len(corpus.train.rows):
        raise UserError(f"{index[0].source} leaves no rows to train on. Give more, or a --valid.")

    if check:
        warn_of_overlap(valid, corpus.train, "this run trains on")
        if parent and parent.trained:
            warn_of_overlap(valid, parent.trained, f"{parent.name} trained on")
        elif parent and parent.held and not is_inherited:
            warn(f"the corpus of {parent.name} has moved, so it may have had our validation rows.")
    return corpus
