"""result.json: how a run stands, for a script to read."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import console
from console import say
from harness.layout import RESULT
from processes import RANK

Status = Literal["running", "finished", "stopped", "failed"]


def _is_ours(path: Path) -> bool:
    with suppress(ValueError, AttributeError):
        return json.loads(path.read_bytes()).keys() == {"status", "step", "best"}
    return False


def write_result(folder: Path, status: Status, step: int, best: dict[str, Any] | None) -> None:
    if RANK != 0:
        return
    path = folder / RESULT
    if path.exists() and not _is_ours(path):
        path.replace(kept := console.unused_name(path.with_stem("result-earlier")))
        say(f"{path} is kept as {kept.name}.")
    with console.replacing(path) as file:
        file.write(json.dumps({"status": status, "step": step, "best": best}).encode() + b"\n")
