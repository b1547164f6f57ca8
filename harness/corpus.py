"""A run's corpus, sampler and effects, with whichever extras its files and flags ask for."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import augment
import console
import manifest
from augment_syntax import DOMAINS, Entry
from config import Config
from console import UserError, say
from data import BucketSampler
from harness.flags import parse
from manifest import Index, Selection
from model import Model


def open_corpus(
    paths: Sequence[str | Path], data_root: str | None = None, tiers: Sequence[str] = ()
) -> Index:
    """Any kind of corpus. Only one that is not JSON lines needs `extras/`."""
    places = [console.expanded(path) for path in paths]
    if all(manifest.is_ours(place) or not place.exists() for place in places):
        return manifest.open_index(paths, data_root, tiers)
    from extras.corpus import convert, parts

    parts.check_given(places)
    return manifest.open_index(paths, data_root, tiers, convert)


def with_python_rows(config: Config, rows: Iterable[Any] | None) -> Config:
    """With these dicts stored as a manifest in the run's folder, and added to --train."""
    if rows is None:
        return config
    from extras.corpus import embedded

    given = parse(config)
    given["train"] = (*config.train, embedded.stored(rows, config.out))
    return Config(**given)


def parse_augment(texts: Sequence[str], domains: Collection[str] = DOMAINS) -> list[Entry]:
    """As `augment.parse`, but an effect may be one of the extras."""
    if {text.partition("[")[0].strip() for text in texts} - {"none", *augment.EFFECTS}:
        from extras.augmentation import effects  # noqa: F401, as importing declares them
    return augment.parse(texts, domains)


def announce(entries: list[Entry], device: torch.device) -> None:
    """Print what each entry will really draw, and load the sources."""
    for entry in entries:
        shown = ", ".join(f"{name} {value}" for name, value in entry.values.items())
        if math.isfinite(longest := entry.effect.longest_seconds):
            shown += f", for utterances of up to {longest:g} s"
        say(f"augment  {entry.name} ({entry.domain}): {shown}")
        if entry.effect.source:
            entry.effect.source(entry.source, device)


def _check_weights(train: Selection, weights: Sequence[float]) -> None:
    sizes = train.index.meta["sizes"]
    if len(weights) != len(sizes):
        raise UserError(
            f"--train-weights has {len(weights)} numbers, and --train {len(sizes)} paths. Give one "
            "for each path. Shards that share a weight are given as their folder."
        )
    if max(np.bincount(train.manifests, minlength=len(sizes)) * weights) < 3:
        raise UserError("--train-weights leaves an epoch under 3 utterances. Raise them.")
    if len(train.index) * math.ceil(max(weights)) >= 2**31:
        raise UserError("--train-weights are too large for so many utterances. Lower them all.")


def by_manifest(rows: Selection) -> dict[str, np.ndarray]:
    """The places within `rows` of each manifest's, if there are several. Shards count as one."""
    found = defaultdict(list)
    for place, path in enumerate(rows.index.meta["manifests"]):
        is_shard = path.endswith((".tar", ".parquet"))
        name = re.sub(r"\d+(?=[^/\\]*$)", "*", path) if is_shard else path
        found[name].append(place)
    places = rows.manifests if len(found) > 1 else ()  # which is large for a large corpus
    parts = {name: np.flatnonzero(np.isin(places, some)) for name, some in found.items()}
    parts = {name: part for name, part in parts.items() if len(part)}
    if len(parts) < 2:
        return {}
    common = os.path.commonpath([os.path.dirname(name) for name in parts])
    return {os.path.relpath(name, common): part for name, part in parts.items()}


def bucket_sampler(train: Selection, config: Config, model: Model) -> BucketSampler:
    assert config.batch_seconds
    entries = parse_augment(config.augment, model.encoder.domains)
    weighted_ids = None
    if config.train_weights:
        from extras.corpus.weights import WeightedIds

        _check_weights(train, config.train_weights)
        weighted_ids = WeightedIds(train, config.train_weights)
    sampler = BucketSampler(train, config.batch_seconds, entries, config.seed, weighted_ids)
    if config.shard_window:
        from extras.shard_windows import WindowedSampler

        return WindowedSampler(sampler, config.shard_window)
    return sampler
