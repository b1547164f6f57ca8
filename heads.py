"""The scores of a model that has a second head, be it attention, a transducer or a published one.

A validation scores each by greedy search. The checkpoint keeps those scores, and with no --mode,
decoding takes the head that did better.
"""

from decode import HeadScores, Hypothesis, Trained

MOST_CER = 0.5  # a head with more has not yet learnt


class Cased(Hypothesis):
    """As a published decoder writes it, and in the language that it was told."""

    display_text = language = ""


def better_head(head: str, by_head: HeadScores) -> str:
    """With no scores, or on a tie, it is CTC, unless the model came with a decoder."""
    usual = head if head == "published" else "ctc"
    return min(by_head, key=lambda name: (by_head[name]["wer"], name != usual), default=usual)


def selection_error(wer: float, head: str, by_head: HeadScores) -> float:
    """What chooses best.pt and counts for --patience. `wer` is that of the better head.

    The run's own --head always counts for half, or CTC alone might choose a checkpoint in which the
    head that was asked for writes nonsense.
    """
    return (wer + by_head[head]["wer"]) / 2 if by_head else wer


def has_learnt_ctc(trained: Trained) -> bool:
    if trained.head != "published":  # then the encoder itself has learnt by CTC
        return True
    return trained.by_head.get("ctc", {"cer": 1.0})["cer"] < MOST_CER
