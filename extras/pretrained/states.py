"""What frozen layers make of each utterance, kept on disk for later epochs, resumes and runs.

A file is named by a digest of the layers' input, in a folder that is named by one of their weights.
So nothing here goes stale, and any of it may be deleted at any time.
"""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

_SPARE_BYTES = 2e9  # of the disk. Past that, utterances are encoded again in each epoch.


def digest(tensors: Iterable[Tensor]) -> str:
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(tensor.detach().contiguous().cpu().numpy().data)
    return hashed.hexdigest()


def remembered(folder: Path, mels: Tensor, encode: Callable[[Tensor], Tensor]) -> Tensor:
    """`encode(mels)` in float16, from the folder if it is there."""
    path = folder / f"{digest([mels])[:32]}.safetensors"
    with suppress(OSError, SafetensorError):
        return safetensors.torch.load(path.read_bytes())["states"]
    states = encode(mels).half().contiguous()
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(folder).free > _SPARE_BYTES:
            draft = path.with_suffix(f".{os.getpid()}")  # another run may be writing the same
            draft.write_bytes(safetensors.torch.save({"states": states}))
            draft.replace(path)
    return states
