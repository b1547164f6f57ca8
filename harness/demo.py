"""A run with no --train: a small model on synthetic speech, which with no --out starts afresh."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from config import Config
from console import UserError, say
from harness import checkpoint
from harness.flags import override
from harness.layout import BEST, DEMO_CORPUS, LAST, PREVIOUS, demo_manifests, is_demo
from harness.start import Start

_SIZE = {"layers": 3, "width": 64, "epochs": 5, "batch_seconds": 16.0, "splice": 0.0}


def _clear(out: Path) -> None:
    paths = [out / name for name in (BEST, LAST, PREVIOUS)]
    for saved in filter(None, map(checkpoint.load_if_whole, paths)):
        if not is_demo(saved.config):
            raise UserError(f"{out} holds a run on other data. Move it, or give the demo an --out.")
    for path in paths:
        path.unlink(missing_ok=True)


def prepare(start: Start, given: dict[str, Any], out: Path) -> Config:
    config = start.config
    if config.valid and not start.saved:
        raise UserError("--valid needs --train. To score a model, use decode.py.")
    if not (given.get("out") or config.dry_run):
        _clear(out)
    say(f"no --train, so this is the demo, on synthetic speech in {out / DEMO_CORPUS}")
    if not all(os.path.exists(path) for (path,) in demo_manifests(out).values()):
        from extras import synth

        synth.make_corpus(out / DEMO_CORPUS)
    if not (start.saved or config.pretrained):
        config = Config(**override(_SIZE, given | {"out": config.out}))
    own = demo_manifests(out)
    return replace(config, train=own["train"], valid=config.valid or own["valid"])
