"""From settings to an untrained model: ours, or a variant of `extras/` that a flag asks for."""

import os
from typing import Any

from config import Config
from console import UserError, nearest
from model import BLOCKS, Encoder, Model


def build_model(config: Config, vocab_size: int, layout: dict[str, Any] | None = None) -> Model:
    """A new model to train, if that can fit in memory. `layout` describes a pretrained encoder."""
    assert config.layers and config.width, "`choose_model_size` chooses these"
    # A block has 24 square matrices, and training holds 4 floats for each weight.
    needed = 0 if layout else 16 * 24 * config.layers * config.width**2
    if hasattr(os, "sysconf") and needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise UserError(f"this model needs over {needed / 1e9:,.0f} GB. Lower --layers or --width.")
    return make_model(config, vocab_size, layout)


def make_model(
    config: Config, vocab_size: int, layout: dict[str, Any] | None = None, to_train: bool = False
) -> Model:
    if config.encoder not in BLOCKS:
        hint = nearest(config.encoder, BLOCKS)
        raise UserError(f"the encoder {config.encoder} is not in model.BLOCKS. {hint}")
    if layout or config.streaming or config.head != "ctc" or config.mel_norm != "speech":
        from extras import variants

        return variants.build(config, vocab_size, layout, to_train)
    assert config.layers and config.width and config.subsampling and config.dropout is not None
    size = config.layers, config.width, config.subsampling
    return Model(Encoder(config.encoder, *size, config.dropout), vocab_size)
