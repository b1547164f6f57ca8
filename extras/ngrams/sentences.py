"""The sentences that `lm.py train` learns from: a run's, a corpus's, or those of a text file."""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import checkpoint
from checkpoint import BEST, LAST, PREVIOUS
from config import Config
from console import say, warn
from corpus import folders, lineage, tables
from extras.ngrams.arpa import END, START, UNKNOWN

_MANIFEST_SUFFIXES = {".json", ".jsonl", ".csv", ".tsv", ".tar", ".scp"}


def _is_plain_text(path: Path) -> bool:
    if not path.is_file() or _MANIFEST_SUFFIXES & {suffix.lower() for suffix in path.suffixes}:
        return False
    first = next((line for _, line in tables.lines(path) if line.strip()), "")
    return '"audio_filepath"' not in first


def _of_corpus(path: Path) -> Iterator[str]:
    say(
        f"taking every row of {path}. Scores on any of them will flatter: for a run that held some "
        "out, give its folder instead."
    )
    bad, example = 0, ""
    for row in folders.read(path):
        yield row.text
        if row.problem and not row.text:
            bad, example = bad + 1, example or row.named(row.problem)
    if bad:
        warn(f"{bad:,} rows gave no text, such as {example}.")


def of(args: Namespace) -> Iterator[str]:
    """Normalised as the run does it, or as by default, but for the flags that were given."""
    source, config = args.text, Config()
    texts: Iterable[str]
    if folders.is_run(source) or source.suffix == ".pt":
        saved = checkpoint.load(source, (LAST, PREVIOUS, BEST))
        rows = lineage.trained_rows(saved, lineage.folder_of(source))
        config, texts = saved.config, (row.text for row in rows)
    elif _is_plain_text(source):
        texts = (line for _, line in tables.lines(source))
    else:
        texts = _of_corpus(source)
    given = {name: getattr(args, name) for name in ("normalize", "keep_chars")}
    config = replace(config, **{name: value for name, value in given.items() if value is not None})
    normalize = checkpoint.normalizer(config)
    for text in texts:
        words = (word for word in text.split() if word.lower() not in (START, END, UNKNOWN))
        yield normalize(" ".join(words))
