"""The choices with which a run on a published model begins: its head, its tokens, its settings."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import audio
from config import Config
from config_checks import flag
from console import UserError, say
from extras.decoders import keeping
from extras.pretrained import published, recipes
from manifest import Selection
from text import Normalizer, Tokenizer

_MOST_UNSPELT = 1e-4  # of the characters: a stray é should not cost a model its head
_CALIBRATION_UTTERANCES, _CALIBRATION_SAMPLES = 40, 10 * audio.SAMPLE_RATE


def own_tokenizer(
    config: Config, layout: dict[str, Any], train: Selection, normalize: Normalizer,
    inherited: Tokenizer | None,
) -> Tokenizer | None:  # fmt: skip
    """The published model's, if its head is to be kept. `inherited` is that of --init."""
    source, is_asked = config.pretrained, config.tokens == "published"
    has_good_head = layout["model_type"] in (published.PARAKEET, published.BERT)
    is_usual = inherited if config.init else has_good_head and not published.has_our_blocks(layout)
    if not source or not (is_asked or (is_usual and not (config.tokens or config.vocab_size))):
        return None
    tokenizer = inherited or (None if config.init else published.tokenizer(source))
    problem = "lost its own head in that run" if config.init else "has no CTC head of its own"
    if tokenizer:
        tokenizer, counts = replace(tokenizer, normalize=normalize), train.index.characters
        unspelt = sum(count for char, count in counts.items() if tokenizer.unknown(char))
        if unspelt <= _MOST_UNSPELT * sum(counts.values()):
            return tokenizer
        problem = f"cannot write {' '.join(tokenizer.unknown(counts)[:30])}"
    if is_asked:
        raise UserError(f"{source} {problem}. Leave --tokens out, and it gets a new head.")
    say(f"{source} {problem}, so it gets a new head.")
    return None


def choose_decoder(
    config: Config, layout: dict[str, Any], parent: Config | None, train: Selection,
    normalize: Normalizer, device: torch.device,
) -> tuple[Config, dict[str, Any]]:  # fmt: skip
    """The settings and the layout, once it is known whether the published decoder stays.

    `parent` has the settings of --init, if that is given.
    """
    source, is_asked = str(config.pretrained), config.head == "published"
    if parent:
        if is_asked and parent.head != "published":
            raise UserError(f"{config.init} no longer has that decoder. Leave --head out.")
        if not is_asked:
            return config, layout
        is_whisper = layout["model_type"] == published.WHISPER
        if is_whisper and "" not in (listed := keeping.listed_languages(layout, train)):
            layout = layout | {"languages": {x: n / listed.total() for x, n in listed.items()}}
        elif shown := config.language or " and ".join(layout.get("languages", ())):
            say(f"language {shown}. For speech in another, give --language.")
        return config, keeping.with_text(layout, config, train)
    whole = published.with_decoder(layout, source) if is_asked or not config.head else None
    if is_asked and not whole:
        raise UserError(f"{source} has no decoder. Leave --head out.")
    if not whole:
        return config, layout
    whole = keeping.with_text(whole, config, train)
    config, whole = keeping.decide(config, whole, train, normalize, device)
    return config, whole if config.head == "published" else layout


def choose_settings(
    config: Config, layout: dict[str, Any], given: dict[str, Any], hours: float,
    device: torch.device, keeps_head: bool,
) -> Config:  # fmt: skip
    """With the settings that the encoder decides, and its defaults for the others."""
    depth = layout["num_hidden_layers"]
    fixed: dict[str, Any] = {"preset": None, "encoder": "conformer"}
    if not published.has_our_blocks(layout):  # or those are what --layers and --width size
        fixed |= {"layers": depth, "width": layout["hidden_size"], "subsampling": None}
    for name, value in fixed.items():
        if given.get(name, value) != value:
            raise UserError(f"{config.pretrained} has its own size. Leave {flag(name)} out.")
    if (config.train_layers or 0) > depth:
        raise UserError(f"{config.pretrained} has {depth} layers. Lower --train-layers.")
    usual = recipes.defaults(config, layout, hours, device.type == "cpu", keeps_head)
    if config.max_steps:
        usual.pop("epochs", None)
    lr = 5e-5 if layout["hidden_size"] >= 1024 else 1e-4  # as in published recipes
    tokens = "bpe" if config.vocab_size else "char"
    usual = {"optimizer": "adamw", "lr": 3e-3, "encoder_lr": lr, "tokens": tokens} | usual
    unset: dict[str, Any] = {name: x for name, x in usual.items() if getattr(config, name) is None}
    unset["augment"] = given.get("augment", usual["augment"])
    if keeps_head:
        unset["tokens"] = "published"
    if unset.get("train_layers", config.train_layers) == 0:  # nothing has to wait
        unset["freeze_steps"] = config.freeze_steps or 0
    return replace(config, **fixed, **unset)


def calibration_waves(train: Selection) -> Iterator[Tensor]:
    for row in train.sample(_CALIBRATION_UTTERANCES):
        with suppress(audio.BadAudio):  # it is named when the run meets it
            yield audio.read(row.clip)[:_CALIBRATION_SAMPLES]
