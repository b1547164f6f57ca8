"""The defaults of fine-tuning, which follow from the family, the corpus and the device.

Those for a CPU come from a few trials on held-out French and English. Those for a GPU are the usual
ones of published recipes, and have not been run.
"""

import math
from typing import Any

from config import Config
from extras.pretrained.published import BERT, PARAKEET, TDT, WHISPER, has_our_blocks

_REMEMBERING = ("encoder_mask[rate=2]",)  # nothing before the frozen layers, so they run only once


def _on_our_blocks(config: Config, depth: int, hours: float, on_cpu: bool) -> dict[str, Any]:
    layers, width = (2, 128) if hours < 1 else (2, 192) if hours < 50 else (4, 256)
    is_frozen = on_cpu or hours < 1
    tokens = config.tokens or ("bpe" if hours >= 2 or config.vocab_size else "char")
    chosen: dict[str, Any] = {
        "layers": layers, "width": width, "tokens": tokens,
        "subsampling": 2 if tokens == "char" else 4,  # at 40 ms, letters go missing
        "optimizer": "muon", "lr": 3e-3, "encoder_lr": 5e-5,
        "train_layers": 0 if is_frozen else depth // 2 if hours < 50 else depth,
        "augment": _REMEMBERING if on_cpu else ("speed", "specaugment"),
    }  # fmt: skip
    if hours < 1:
        return chosen | {"epochs": max(24, math.ceil(3.3 / hours))}  # at least about 1,000 steps
    if hours < 50:
        chosen["batch_seconds"] = round(16 * hours**0.66)  # half the usual, for more steps
    return chosen | {"epochs": 8} if hours < 1000 else chosen


def _with_its_head(depth: int, hours: float, on_cpu: bool) -> dict[str, Any]:
    """It is good already, and needs only a nudge."""
    top = 2 if on_cpu else max(depth // 4, 2) if hours < 10 else depth
    return {
        "train_layers": min(top, depth), "lr": 1e-4, "encoder_lr": 5e-5, "freeze_steps": 0,
        "epochs": max(3, math.ceil(0.7 / hours)),  # at least about 200 steps
    }  # fmt: skip


def _with_its_decoder(family: str, depth: int, hours: float, on_cpu: bool) -> dict[str, Any]:
    """CTC learns beside it at --lr, and in the same few epochs."""
    chosen: dict[str, Any] = {"encoder_lr": 3e-4}
    least_layers, most_epochs = 1, 8
    if family == WHISPER:  # which gains little until its encoder learns too
        # At three times this rate, it lost its place in utterances longer than those that it
        # trained on.
        chosen = {"encoder_lr": 1e-5, "augment": ("speed", "specaugment")}
        least_layers, most_epochs = 6, 6
    top = least_layers if on_cpu else max(depth // 4, least_layers) if hours < 10 else depth
    epochs = min(max(3, round(1.5 / hours)), most_epochs)
    return chosen | {"train_layers": min(top, depth), "epochs": epochs, "freeze_steps": 0}


def defaults(
    config: Config, layout: dict[str, Any], hours: float, on_cpu: bool, keeps_head: bool
) -> dict[str, Any]:
    depth, family = layout["num_hidden_layers"], layout["model_type"]
    if has_our_blocks(layout):
        chosen = _on_our_blocks(config, depth, hours, on_cpu)
        if family == TDT:
            chosen["subsampling"] = 4
        if family == BERT and not on_cpu:  # it has never met a transcript, so it gains the most
            chosen["train_layers"] = max(chosen["train_layers"], depth // 3)
        if config.head == "published":
            chosen |= _with_its_decoder(family, depth, hours, on_cpu)
        return chosen
    chosen = {"train_layers": depth, "augment": ("speed", "encoder_mask")}
    if family in (PARAKEET, BERT):
        chosen["train_layers"] = min(4, depth) if on_cpu else depth
        chosen["augment"] = ("encoder_mask",) if on_cpu else ("speed", "specaugment")
    return chosen | _with_its_head(depth, hours, on_cpu) if keeps_head else chosen
