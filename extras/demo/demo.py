"""A run with no --train: a small model on synthetic speech, which with no --out starts afresh."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import checkpoint
from checkpoint import BEST, LAST, PREVIOUS
from config import Config, overridden
from console import UserError, say
from extras.demo import synth

CORPUS = "synthetic-speech"
_SIZE = {"layers": 3, "width": 64, "epochs": 8, "batch_seconds": 16.0}


def manifests(out: Path) -> dict[str, Any]:
    return {x: (os.path.abspath(out / CORPUS / f"{x}.jsonl"),) for x in ("train", "valid")}


def _clear(out: Path) -> None:
    paths = [out / name for name in (BEST, LAST, PREVIOUS)]
    for saved in filter(None, map(checkpoint.whole, paths)):
        if Path(saved.config.train[0]).parent.name != CORPUS:
            raise UserError(f"{out} holds a run on other data. Move it, or give the demo an --out.")
    for path in paths:
        path.unlink(missing_ok=True)


def prepared(config: Config, asked: dict[str, Any], out: Path) -> Config:
    if config.valid:
        raise UserError("--valid needs --train. To score a model, use decode.py.")
    if not (asked.get("out") or config.dry_run):
        _clear(out)
    say(f"no --train, so this is the demo, on synthetic speech in {out / CORPUS}")
    if not all(os.path.exists(path) for (path,) in manifests(out).values()):
        synth.make_corpus(out / CORPUS)
    if not (config.init or config.pretrained):
        config = Config(**overridden(_SIZE, asked | {"out": config.out}))
    return replace(config, **manifests(out))
