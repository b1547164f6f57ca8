"""A run with no --train: a small model on synthetic speech, which with no --out starts afresh."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import checkpoint
from checkpoint import BEST, DEMO_CORPUS, LAST, PREVIOUS
from config import Config, overridden
from console import UserError, say
from extras.demo import synth

_SIZE = {"layers": 3, "width": 64, "epochs": 5, "batch_seconds": 16.0, "splice": 0.0}


def manifests(out: Path) -> dict[str, Any]:
    return {x: (os.path.abspath(out / DEMO_CORPUS / f"{x}.jsonl"),) for x in ("train", "valid")}


def _clear(out: Path) -> None:
    paths = [out / name for name in (BEST, LAST, PREVIOUS)]
    for saved in filter(None, map(checkpoint.whole, paths)):
        if not checkpoint.is_demo(saved.config):
            raise UserError(f"{out} holds a run on other data. Move it, or give the demo an --out.")
    for path in paths:
        path.unlink(missing_ok=True)


def prepared(start: checkpoint.Start, asked: dict[str, Any], out: Path) -> Config:
    config = start.config
    if config.valid and not start.saved:
        raise UserError("--valid needs --train. To score a model, use decode.py.")
    if not (asked.get("out") or config.dry_run):
        _clear(out)
    say(f"no --train, so this is the demo, on synthetic speech in {out / DEMO_CORPUS}")
    if not all(os.path.exists(path) for (path,) in manifests(out).values()):
        synth.make_corpus(out / DEMO_CORPUS)
    if not (start.saved or config.pretrained):
        config = Config(**overridden(_SIZE, asked | {"out": config.out}))
    own = manifests(out)
    return replace(config, train=own["train"], valid=config.valid or own["valid"])
