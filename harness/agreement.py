"""Before step 1, all ranks must have the same settings, code and corpus.

Otherwise they would add up the gradients of different runs, and only the first's would be shown.
"""

import os
import socket
import zlib
from dataclasses import asdict
from typing import Any

from config import Config
from config_checks import flag
from console import UserError
from harness import ranks
from harness.code import this_code
from harness.start import shown
from manifest import Index
from processes import WORLD_SIZE
from text import read_rules

# A machine may have its own of these. What the paths hold is compared instead.
_LOCAL = "train valid out data_root text_rules workers micro_seconds compile overwrite".split()


def _require(facts: dict[str, str], remedy: str) -> None:
    (first_host, first), *others = ranks.gather((socket.gethostname(), facts))
    for rank, (host, theirs) in enumerate(others, 1):
        for name in (name for name in first if theirs.get(name) != first[name]):
            raise UserError(
                f"the ranks differ in {name}: rank 0 on {first_host} has {first[name]}, and rank "
                f"{rank} on {host} has {theirs.get(name)}. {remedy}"
            )


def require_same_settings(given: dict[str, Any]) -> None:
    if WORLD_SIZE == 1:
        return
    code = {"their code": f"source {this_code()['source']}"}
    _require(code, "Put the same checkout on every machine.")
    config = Config(**given)
    facts = {flag(name): shown(x) for name, x in asdict(config).items() if name not in _LOCAL}
    facts |= {f"the count of {flag(x)}": str(len(getattr(config, x))) for x in ("train", "valid")}
    if config.text_rules and os.path.exists(config.text_rules):
        rules = repr(read_rules(config.text_rules)).encode()
        facts["--text-rules"] = f"the checksum {zlib.crc32(rules):x}"
    _require(facts, "Give every machine the same flags.")


def require_same_corpus(name: str, index: Index) -> None:
    if WORLD_SIZE == 1:
        return
    facts = {f"the size of {name}": f"{len(index):,} utterances"}
    facts |= {f"the {x} of {name}": f"the digest {y[:8]}" for x, y in index.digests.items()}
    speakers = index.records["speaker"].sum(dtype="u8")
    facts[f"the speakers of {name}"] = f"the checksum {speakers:x}"
    _require(facts, "Copy the corpus to every machine again.")
