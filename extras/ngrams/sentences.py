"""The sentences that `lm.py train` learns from: a run's, a corpus's, or those of a text file."""

import re
from argparse import Namespace
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import checkpoint
from checkpoint import BEST, LAST, PREVIOUS
from console import UserError, say, warn
from corpus import folders, lineage, spelling
from corpus.transcripts import TIMED, has_times
from extras.ngrams.arpa import END, START, UNKNOWN
from runtime.texts import lines
from text import Normalizer

_MANIFEST_SUFFIXES = {".json", ".jsonl", ".csv", ".tsv", ".tar", ".scp", ".list"}


def _is_plain_text(path: Path) -> bool:
    if not path.is_file() or _MANIFEST_SUFFIXES & {suffix.lower() for suffix in path.suffixes}:
        return False
    if folders.ANNOTATION_NAME.search(path.name):
        return False
    head = "".join(line for _, line in islice(lines(path), 20))
    if has_times(head):
        raise UserError(f"{path} {TIMED}.")
    return not re.match(r'\s*\{.*"(audio_filepath|wav)"', head)


def _of_corpus(path: Path, tiers: list[str]) -> Iterator[str]:
    say(
        f"taking every row of {path}. Scores on any of them will flatter: for a run that held some "
        "out, give its folder instead."
    )
    bad, example = 0, ""
    for row in folders.read(path, None, tiers):
        yield row.text
        if row.problem and not row.text:
            bad, example = bad + 1, example or row.named(row.problem)
    if bad:
        warn(f"{bad:,} rows gave no text, such as {example}.")


def of(args: Namespace) -> Iterator[str]:
    """Normalised as the run does it, or as by default, but for the flags that were given."""
    source, normalize = args.text, Normalizer()
    texts: Iterable[str]
    if folders.is_run(source) or source.suffix == ".pt":
        saved = checkpoint.load(source, (LAST, PREVIOUS, BEST))
        rows = lineage.trained_rows(saved, lineage.folder_of(source))
        normalize, texts = saved.tokenizer.normalize, (row.text for row in rows)
    elif _is_plain_text(source):
        texts = (line for _, line in lines(source))
    else:
        texts = _of_corpus(source, args.tier or [])
    normalize = spelling.normalizer_of(args, normalize)
    for text in texts:
        words = (word for word in text.split() if word.lower() not in (START, END, UNKNOWN))
        yield normalize(" ".join(words))
