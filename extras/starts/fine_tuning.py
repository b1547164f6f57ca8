"""What --pretrained adds to a start: the encoder's layout, its tokens, defaults and weights."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import audio
import checkpoint
from config import Config, flag
from console import UserError, say
from corpus.selection import Selection
from model import Model
from runtime import ranks
from text import Normalizer, Tokenizer
from training.run import Run

_MOST_UNSPELT = 1e-4  # of the characters: a stray é should not cost a model its head
_CALIBRATION_ROWS, _CALIBRATION_SAMPLES = 40, 10 * audio.SAMPLE_RATE


def layout_of(source: str) -> dict[str, Any]:
    from extras.pretrained import published

    if not checkpoint.is_published(source):
        raise UserError(
            f"{source} is neither a folder that transformers has saved nor a name on the hub, such "
            "as openai/whisper-base. To start from a plainasr run, use --init."
        )
    return published.read_layout(source)


def takes_mels(layout: dict[str, Any]) -> bool:
    from extras.pretrained import published

    return published.takes_mels(layout)


def has_our_blocks(layout: dict[str, Any]) -> bool:
    """Then --layers, --width and --subsampling are the size of those."""
    from extras.pretrained import published

    return layout["model_type"] == published.WHISPER


def own_tokens(
    config: Config, layout: dict[str, Any], train: Selection, normalize: Normalizer,
    inherited: Tokenizer | None,
) -> Tokenizer | None:  # fmt: skip
    """The published model's, if its head is to be kept. `inherited` is that of --init."""
    from extras.pretrained import published

    source, is_asked = config.pretrained, config.tokens == "published"
    is_usual = inherited if config.init else layout["model_type"] == published.PARAKEET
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


def shaped(
    config: Config, layout: dict[str, Any], asked: dict[str, Any], hours: float,
    device: torch.device, keeps_head: bool,
) -> Config:  # fmt: skip
    """With the settings that the encoder decides, and its defaults for the others."""
    from extras.pretrained import recipes

    depth = layout["num_hidden_layers"]
    fixed: dict[str, Any] = {"preset": None, "encoder": "conformer"}
    if not has_our_blocks(layout):
        fixed |= {"layers": depth, "width": layout["hidden_size"], "subsampling": None}
    for name, value in fixed.items():
        if asked.get(name, value) != value:
            raise UserError(f"{config.pretrained} has its own size. Leave {flag(name)} out.")
    if (config.train_layers or 0) > depth:
        raise UserError(f"{config.pretrained} has {depth} layers. Lower --train-layers.")
    usual = recipes.defaults(config, layout, hours, device.type == "cpu", keeps_head)
    if config.max_steps:
        usual.pop("epochs", None)
    unset = {name: value for name, value in usual.items() if getattr(config, name) is None}
    unset["augment"] = asked.get("augment", usual["augment"])
    if keeps_head:
        unset["tokens"] = "published"
    if unset.get("train_layers", config.train_layers) == 0:  # nothing has to wait
        unset["freeze_steps"] = config.freeze_steps or 0
    return replace(config, **fixed, **unset)


def _some_waves(train: Selection) -> Iterator[Tensor]:
    for row in train.sample(_CALIBRATION_ROWS):
        with suppress(audio.BadAudio):  # it is named when the run meets it
            yield audio.read(row.clip)[:_CALIBRATION_SAMPLES]


def load(model: Model, run: Run) -> None:
    from extras.pretrained import published

    def filled(source: str) -> None:
        weights = published.load_weights(model.encoder, source)
        if run.settings.tokens == "published":
            published.load_head(model, source, weights)
        model.encoder.calibrate(_some_waves(run.corpus.train))

    ranks.together(lambda: filled(run.settings.pretrained or ""))
