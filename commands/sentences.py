"""The sentences that `lm.py train` learns from: a run's, a corpus's, or those of a text file."""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

import manifest
from commands.flags import normalizer
from console import UserError, lines, say, warn
from extras.corpus import convert
from extras.corpus.transcripts import TIMED, has_times
from extras.ngrams.arpa import END, START, UNKNOWN
from harness import checkpoint
from harness.checkpoint import Checkpoint
from harness.corpus import open_corpus
from harness.hold_out import is_copy, usable_rows
from harness.layout import BEST, LAST, PREVIOUS, is_published
from harness.recall import history_of
from harness.start import Start, kept_split
from text import Normalizer

_MANIFEST_SUFFIXES = {".json", ".jsonl", ".csv", ".tsv", ".tar", ".scp", ".list"}


def _is_plain_text(path: Path) -> bool:
    if not path.is_file() or _MANIFEST_SUFFIXES & {suffix.lower() for suffix in path.suffixes}:
        return False
    if convert.has_transcripts(path):
        return False
    if has_times("".join(line for _, line in islice(lines(path), 20))):
        raise UserError(f"{path} {TIMED}.")
    return True


def _of_corpus(path: Path, tiers: list[str]) -> Iterator[str]:
    say(
        f"taking every utterance of {path}. Scores on any of them will flatter: for a run that "
        "held some out, give its folder instead."
    )
    bad, example = 0, ""
    for row in convert.rows(path, None, tiers):
        yield row.text
        if row.problem and not row.text and row.problem is not manifest.IGNORED:
            bad, example = bad + 1, example or row.named(row.problem)
    if bad:
        warn(f"{bad:,} utterances gave no text, such as {example}.")


def _trained_rows(saved: Checkpoint, source: Path) -> manifest.Selection:
    """The utterances of the run's corpus that it does not hold out."""
    config, history = saved.config, history_of(saved, saved.config)
    index = open_corpus(config.train, config.data_root, config.tier)
    kept = kept_split(Start(config, saved), index)
    if not (kept or len(history.held_out) or config.valid):
        raise UserError(
            f"the utterances that {source} held out are not known. Give its run's folder, or a "
            "text that has none of its validation sentences."
        )
    usable, _ = usable_rows(index, config)
    if kept:
        return usable.where(~np.isin(usable.ids, kept.held_out))
    is_their_speaker = np.isin(usable.column("speaker"), history.speakers)
    return usable.where(~(is_their_speaker | is_copy(usable, history.held_out)))


def of(args: Namespace) -> Iterator[str]:
    """Normalised as the run does it, or as by default, but for the flags that were given."""
    source, normalize = args.text, Normalizer()
    texts: Iterable[str]
    if source.suffix == ".pt" or any((source / name).exists() for name in (BEST, LAST, PREVIOUS)):
        run = source.parent if source.name == BEST else source
        saved = checkpoint.load(run, (LAST, PREVIOUS, BEST))
        normalize, texts = saved.tokenizer.normalize, (x.text for x in _trained_rows(saved, source))
    elif source.is_dir() and is_published(str(source)):
        raise UserError(
            f"{source} is a model, with no sentences. Give its run's folder, or a text."
        )
    elif _is_plain_text(source):
        texts = (line for _, line in lines(source))
    else:
        texts = _of_corpus(source, args.tier)
    normalize = normalizer(args, normalize)
    for text in texts:
        words = (word for word in text.split() if word.lower() not in (START, END, UNKNOWN))
        yield normalize(" ".join(words))
