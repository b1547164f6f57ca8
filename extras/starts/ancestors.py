"""The hold-out of a model that has trained before: what was held out stays out, and validates."""

from dataclasses import replace

import numpy as np

import data
from config import Config
from console import say
from data import History
from manifest import Selection


def _unheard(rows: Selection, history: History) -> Selection:
    marks = data.marks_of(rows)
    return rows.where(marks.any(1) & ~data.Marks(history.heard).have(marks))


def choice(
    usable: Selection, config: Config, history: History, spare: Selection | None
) -> tuple[Selection, np.ndarray, History]:
    """The rows to validate on, which of `usable` the ancestors held out, and the history."""
    is_inherited = data.is_copy(usable, history.held)
    # An unrelated corpus may well number its speakers alike.
    speakers = history.speakers if is_inherited.any() else history.speakers[:0]
    is_held = is_inherited | np.isin(usable.column("speaker"), speakers)
    history = replace(history, scores_heard=False)
    if is_held.mean() > 0.9:  # nobody does that by accident
        say("held     an earlier run held nearly all these rows out. Now they are trained on.")
        history, is_held[:], is_inherited[:] = history.released(), False, False

    inherited = data.distinct(usable.where(is_inherited))
    if config.valid:
        return inherited, is_held, history
    fresh, speakers = data.afresh(data.distinct(usable.where(~is_held)))
    if len(inherited.rows) >= len(fresh.rows) / 4:
        return inherited, is_held, history
    new = _unheard(fresh, history)
    if len(new.rows) < len(fresh.rows) and spare and len(_unheard(spare, history).rows):
        return spare, is_held, history  # an ancestor trained on this corpus, so validate as it did
    speakers = np.union1d(history.speakers, np.intersect1d(speakers, new.column("speaker")))
    valid = Selection(usable.index, np.union1d(inherited.rows, new.rows))
    return valid, is_held, replace(history, speakers=speakers)
