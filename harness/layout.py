"""The names of the files in a run's folder."""

import os
import re
from pathlib import Path
from typing import Any

import console
from config import Config

BEST, LAST, PREVIOUS = "best.pt", "last.pt", "previous.pt"
CONFIG, METRICS, CURVES = "config.json", "metrics.jsonl", "curves.png"
VALID, SKIPPED, RESULT = "valid.jsonl", "skipped.jsonl", "result.json"
DEMO_OUT, DEMO_CORPUS = "runs/demo", "synthetic-speech"


def demo_manifests(out: Path) -> dict[str, Any]:
    return {x: (os.path.abspath(out / DEMO_CORPUS / f"{x}.jsonl"),) for x in ("train", "valid")}


def is_demo(config: Config) -> bool:
    return Path(config.train[0]).parent.name == DEMO_CORPUS


def folder_of(source: str | Path) -> Path:
    """Of a run, given that folder or one of its checkpoints."""
    path = console.expanded(source)
    return path if path.is_dir() else path.parent


def is_published(source: str) -> bool:
    """Is it a folder that transformers has saved, or no path and shaped like a name on the hub?"""
    if Path(source, CONFIG).is_file():
        return b'"model_type"' in Path(source, CONFIG).read_bytes()
    is_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and not source.endswith(".pt")
    return bool(is_name) and not Path(source).parent.exists()
