"""The settings, tokenizer and model with which --init or --pretrained begins."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import audio
import checkpoint
import data
import ranks
from checkpoint import Checkpoint
from config import Config, flag, sized
from console import UserError, say
from extras.decoders import keeping
from extras.models import variants
from extras.pretrained import published, recipes
from manifest import Selection
from model import BLANK, Model
from text import Normalizer, Tokenizer, read_rules

_MOST_UNSPELT = 1e-4  # of the characters: a stray é should not cost a model its head
_CALIBRATION_ROWS, _CALIBRATION_SAMPLES = 40, 10 * audio.SAMPLE_RATE


def _layout_of(source: str) -> dict[str, Any]:
    if not checkpoint.is_published(source):
        raise UserError(
            f"{source} is neither a folder that transformers has saved nor a name on the hub, such "
            "as openai/whisper-base. To start from a plainasr run, use --init."
        )
    if published.is_ours(source):
        raise UserError(f"{source} was trained with plainasr. Give it to --init, which keeps more.")
    return published.read_layout(source)


def _own_tokens(
    config: Config, layout: dict[str, Any], train: Selection, normalize: Normalizer,
    inherited: Tokenizer | None,
) -> Tokenizer | None:  # fmt: skip
    """The published model's, if its head is to be kept. `inherited` is that of --init."""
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


def _with_its_decoder(
    config: Config, layout: dict[str, Any], saved: Checkpoint | None, train: Selection,
    normalize: Normalizer, device: torch.device,
) -> tuple[Config, dict[str, Any]]:  # fmt: skip
    """The settings and the layout, once it is known whether the published decoder stays."""
    source, is_asked = str(config.pretrained), config.head == "published"
    if saved:
        if is_asked and saved.config.head != "published":
            raise UserError(f"{config.init} no longer has that decoder. Leave --head out.")
        if is_asked and config.language:
            say(f"language {config.language}. For speech in another, give --language.")
        return config, keeping.with_text(layout, config, train) if is_asked else layout
    whole = published.with_decoder(layout, source) if is_asked or not config.head else None
    if is_asked and not whole:
        raise UserError(f"{source} has no decoder. Leave --head out.")
    if not whole:
        return config, layout
    whole = keeping.with_text(whole, config, train)
    config = keeping.decided(config, whole, train, normalize, device)
    return config, whole if config.head == "published" else layout


def _shaped(
    config: Config, layout: dict[str, Any], asked: dict[str, Any], hours: float,
    device: torch.device, keeps_head: bool,
) -> Config:  # fmt: skip
    """With the settings that the encoder decides, and its defaults for the others."""
    depth = layout["num_hidden_layers"]
    fixed: dict[str, Any] = {"preset": None, "encoder": "conformer"}
    has_our_blocks = layout["model_type"] in (published.TDT, published.WHISPER)  # which those size
    if not has_our_blocks:
        fixed |= {"layers": depth, "width": layout["hidden_size"], "subsampling": None}
    for name, value in fixed.items():
        if asked.get(name, value) != value:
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


def _tokenizer(
    config: Config, asked: dict[str, Any], saved: Checkpoint | None, train: Selection,
    normalize: Normalizer,
) -> Tokenizer:  # fmt: skip
    """That of --init, if it can write this text."""
    if saved and not asked.keys() & {"tokens", "vocab_size"}:
        before, kept = saved.tokenizer.normalize, replace(saved.tokenizer, normalize=normalize)
        is_alike = (before.enabled, before.keep) == (normalize.enabled, normalize.keep)
        signs = set(normalize(" ".join(train.index.meta["numbers"]))) - {*kept.pieces(), " "}
        if is_alike and not (kept.unknown(train.index.characters) or signs):
            return kept
    return data.new_tokenizer(config, train, normalize)


@torch.no_grad()
def _take_over(model: Model, config: Config, tokenizer: Tokenizer, saved: Checkpoint) -> None:
    """Under --init, the decoder may be a new one, and so may some of the tokens."""
    shared = [(token, token) for token in range(len(tokenizer))]
    if tokenizer.model != saved.tokenizer.model:
        # A published model's blank has no name, and nor have its other silent tokens.
        old = {piece: token for token, piece in enumerate(saved.tokenizer.pieces()) if piece}
        pieces = enumerate(tokenizer.pieces())
        shared = [(BLANK, BLANK), *((new, old[piece]) for new, piece in pieces if piece in old)]
    new_tokens, old_tokens = torch.tensor(shared).T
    layers = [model.head]
    if config.head in ("attention", "transducer"):
        layers += model.decoder.embedding, model.decoder.head
    by_token, fresh = {weight for layer in layers for weight in layer.parameters()}, set()
    if model.decoder and config.head != saved.config.head:
        fresh = set(model.decoder.state_dict(keep_vars=True).values())
    for name, weight in model.state_dict(keep_vars=True).items():
        if weight in fresh:
            continue
        if weight in by_token:  # these keep what they know of each token that is in both
            weight[new_tokens] = saved.weights[name][old_tokens]
        else:
            weight.copy_(saved.weights[name])


def prepared(
    config: Config, asked: dict[str, Any], saved: Checkpoint | None, train: Selection,
    device: torch.device,
) -> tuple[Config, Tokenizer, Model]:  # fmt: skip
    """`saved` is the checkpoint of --init, which has its rules and any layout in it."""
    is_inherited = saved and not asked.get("text_rules")
    rules = (
        saved.tokenizer.normalize.rules if saved and is_inherited else read_rules(config.text_rules)
    )
    normalize = Normalizer(config.normalize == "on", config.keep_chars, rules)
    layout, tokenizer, source = saved.layout if saved else None, None, config.pretrained
    if source:
        layout = layout or ranks.first(lambda: _layout_of(source))
        config, layout = ranks.first(
            lambda: _with_its_decoder(config, layout, saved, train, normalize, device)
        )
        inherited = saved.tokenizer if saved and saved.config.tokens == "published" else None
        tokenizer = ranks.first(lambda: _own_tokens(config, layout, train, normalize, inherited))
        config = _shaped(config, layout, asked, train.hours, device, bool(tokenizer))
    config = sized(config, train.hours, sum(train.index.characters.values()))
    tokenizer = tokenizer or ranks.first(lambda: _tokenizer(config, asked, saved, train, normalize))
    if saved and tokenizer.model == saved.tokenizer.model:
        config = replace(config, tokens=saved.config.tokens, vocab_size=saved.config.vocab_size)
    if config.subsampling:  # it only warns, if the tokens do not fit
        data.subsampling_for(config, train, tokenizer)

    if layout:
        tokenizer = variants.tokenizer(config, tokenizer, layout)

    torch.manual_seed(config.seed)
    model = checkpoint.build_model(config, len(tokenizer), layout)
    if saved:
        _take_over(model, config, tokenizer, saved)
    elif source:
        weights = published.load_weights(model, source)
        if config.tokens == "published":
            published.load_head(model, source, weights)
        encoder: Any = model.encoder
        encoder.calibrate(_some_waves(train))
    variants.freeze(model, config)
    if layout:
        millions = sum(weight.numel() for weight in model.trained_weights()) / 1e6
        say(
            f"trains   {millions:.2f} M parameters, with the top {config.train_layers} of "
            f"{layout['num_hidden_layers']} pretrained layers (--train-layers), those at "
            f"{config.encoder_lr:g}"
        )
    return config, tokenizer, model
