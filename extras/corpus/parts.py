"""Whether some Parquet files or tars are the whole of one split, by their names."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from console import UserError
from extras.corpus.columns import SPLIT_NAME

_NUMBER = re.compile(r"(\d+-of-\d+[^/\\]*|part-\d+-[^/\\]*|\d+)(?=\.parquet$)", re.I)  # or Spark's
_COUNTED = re.compile(r"(.*?)(\d+)-of-(\d{1,9})[^/\\]*")


def refuse_splits(folder: Path, paths: Sequence[Path]) -> None:
    """In a folder, the shards of one split have paths that differ only in their number."""
    splits = sorted({_NUMBER.sub("*", str(path.relative_to(folder))) for path in paths})
    if len(splits) > 1:
        raise UserError(
            f"{folder} holds several splits: {', '.join(splits[:12])}. Give the one that you mean, "
            "by its files or in a folder of its own."
        )


def refuse_gaps(paths: Sequence[Path]) -> None:
    """Names such as train-00002-of-00004 say how many shards there are."""
    numbers: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for found in filter(None, (_COUNTED.fullmatch(str(path)) for path in paths)):
        numbers[found[1]][int(found[3])].append(int(found[2]))
    for stem, by_count in numbers.items():
        (count, present), *others = sorted(by_count.items())
        if others or len(set(present)) < len(present):
            raise UserError(
                f"{stem}* has shards from several saves, of {' and of '.join(map(str, by_count))} "
                "files. Move the stale ones away."
            )
        if len(present) < count:
            raise UserError(
                f"{stem}* has {len(present)} of its {count} shards. Download the rest. To use only "
                "these, take the -of- out of their names."
            )


def check_given(paths: Sequence[Path]) -> None:
    """For those that a pattern such as *.parquet has given, which may have taken in too much."""
    shards = [path.absolute() for path in paths if path.suffix in (".parquet", ".tar")]
    if len(shards) < 2:
        return
    common, splits = os.path.commonpath(shards), {}
    for path in shards:
        names = path.relative_to(common).parts[::-1]
        for found in list(filter(None, map(SPLIT_NAME.match, names)))[:1]:
            splits[found[1].lower()] = path
    if "train" in splits and len(splits) > 1:
        raise UserError(
            "these files are of several splits, such as "
            f"{' and '.join(map(str, splits.values()))}. Give those of one. To take several on "
            "purpose, give each its own folder."
        )
    # Some of a whole set may be meant, so it is the set on the disk that must be whole.
    for stem, suffix in {(x[1], p.suffix) for p in shards if (x := _COUNTED.fullmatch(str(p)))}:
        beside = Path(stem + "0").parent.glob(f"*{suffix}")
        refuse_gaps([x for x in beside if (y := _COUNTED.fullmatch(str(x))) and y[1] == stem])
