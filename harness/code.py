"""Which code a run was made by."""

import hashlib
import subprocess
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import torch

_HOME = Path(__file__).resolve().parent.parent


@cache
def this_code(home: Path = _HOME) -> dict[str, Any]:
    """The commit, whether the code differs from it, a digest of the source, and torch's version."""
    digest = hashlib.sha256()
    packages = [path.parent for path in home.glob("*/__init__.py")]  # and so not tests or runs
    for path in sorted(chain(home.glob("*.py"), *(each.rglob("*.py") for each in packages))):
        digest.update(path.read_bytes())
    commit = ""
    with suppress(OSError):
        words = ["git", "-C", str(home), "describe", "--always", "--dirty", "--exclude=*"]
        if (home / ".git").exists():  # else git would answer for a folder above
            commit = subprocess.run(words, capture_output=True, text=True).stdout.strip()
    return {
        "commit": commit.removesuffix("-dirty") or None,
        "changed": commit.endswith("-dirty") if commit else None,
        "source": digest.hexdigest()[:12],
        "torch": str(torch.__version__),
    }


def describe_code(code: dict[str, Any]) -> str:
    if not code:
        return "an earlier release"
    commit = f" of commit {code['commit']}" if code["commit"] else ""
    changes = ", with changes" if code["changed"] else ""
    return f"source {code['source']}{commit}{changes}, on torch {code['torch']}"
