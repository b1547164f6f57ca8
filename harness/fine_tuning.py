"""The settings, tokenizer and model with which --init or --pretrained begins."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

import data
from config import Config, choose_model_size
from console import UserError, say
from harness import ranks
from harness.checkpoint import Checkpoint
from harness.layout import is_published
from harness.models import build_model
from manifest import Selection
from model import BLANK, Model
from text import Normalizer, Tokenizer, read_rules


def _layout_of(source: str) -> dict[str, Any]:
    from extras.pretrained import published

    if not is_published(source):
        raise UserError(
            f"{source} is neither a folder that transformers has saved nor a name on the hub, such "
            "as openai/whisper-base. To start from a plainasr run, use --init."
        )
    if published.is_ours(source):
        raise UserError(f"{source} was trained with plainasr. Give it to --init, which keeps more.")
    return published.read_layout(source)


def _tokenizer(
    config: Config, given: dict[str, Any], saved: Checkpoint | None, train: Selection,
    normalize: Normalizer,
) -> Tokenizer:  # fmt: skip
    """That of --init, if it can write this text."""
    if saved and not given.keys() & {"tokens", "vocab_size"}:
        before, kept = saved.tokenizer.normalize, replace(saved.tokenizer, normalize=normalize)
        is_alike = (before.enabled, before.keep) == (normalize.enabled, normalize.keep)
        signs = set(normalize(" ".join(train.index.meta["numbers"]))) - {*kept.pieces(), " "}
        if is_alike and not (kept.unknown(train.index.characters) or signs):
            return kept
    return data.new_tokenizer(train, config.tokens, config.vocab_size, normalize)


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


def _adapt_published(
    config: Config, given: dict[str, Any], saved: Checkpoint | None, train: Selection,
    normalize: Normalizer, device: torch.device,
) -> tuple[Config, dict[str, Any], Tokenizer | None]:  # fmt: skip
    """The settings, the encoder's layout, and the published tokenizer if its head is kept."""
    from extras.pretrained import adapting

    parent, layout = (saved.config, saved.layout) if saved else (None, None)
    found = layout or ranks.on_first_rank(partial(_layout_of, str(config.pretrained)))
    config, found = ranks.on_first_rank(
        partial(adapting.choose_decoder, config, found, parent, train, normalize, device)
    )
    inherited = saved.tokenizer if saved and saved.config.tokens == "published" else None
    tokenizer = ranks.on_first_rank(
        partial(adapting.own_tokenizer, config, found, train, normalize, inherited)
    )
    config = adapting.choose_settings(config, found, given, train.hours, device, bool(tokenizer))
    return config, found, tokenizer


def _build_published(
    config: Config, layout: dict[str, Any], tokenizer: Tokenizer, saved: Checkpoint | None,
    train: Selection, device: torch.device,
) -> tuple[Tokenizer, Model]:  # fmt: skip
    from extras import variants
    from extras.pretrained import adapting, published

    tokenizer, source = variants.tokenizer(config, tokenizer, layout), str(config.pretrained)
    model = build_model(config, len(tokenizer), layout)
    variants.freeze(model, config)
    if saved:
        _take_over(model, config, tokenizer, saved)
    else:
        weights = published.load_weights(model, source)
        if config.tokens == "published":
            published.load_head(model, source, weights)
        encoder: Any = model.encoder
        encoder.calibrate(adapting.calibration_waves(train))
    millions = sum(weight.numel() for weight in model.trained_weights()) / 1e6
    say(
        f"trains   {millions:.2f} M parameters, with the top {config.train_layers} of "
        f"{layout['num_hidden_layers']} pretrained layers (--train-layers), those at "
        f"{config.encoder_lr:g}"
    )
    if (folder := getattr(model.encoder, "states_folder", None)) and device.type == "cpu":
        say(
            f"frozen   layers run only in the first epoch, which is slow. {folder} keeps the "
            "result."
        )
    return tokenizer, model


def prepare(
    config: Config, given: dict[str, Any], saved: Checkpoint | None, train: Selection,
    device: torch.device,
) -> tuple[Config, Tokenizer, Model]:  # fmt: skip
    """`saved` is the checkpoint of --init, which has its rules and any layout in it."""
    if saved and not given.get("text_rules"):
        rules = saved.tokenizer.normalize.rules
    else:
        rules = read_rules(config.text_rules)
    normalize = Normalizer(config.normalize == "on", config.keep_chars, rules)
    layout, tokenizer = None, None
    if config.pretrained:
        config, layout, tokenizer = _adapt_published(config, given, saved, train, normalize, device)
    config = choose_model_size(config, train.hours, train.column("characters").sum())
    tokenizer = tokenizer or ranks.on_first_rank(
        lambda: _tokenizer(config, given, saved, train, normalize)
    )
    if saved and tokenizer.model == saved.tokenizer.model:
        config = replace(config, tokens=saved.config.tokens, vocab_size=saved.config.vocab_size)
    if config.subsampling:  # it only warns, if the tokens do not fit
        data.choose_subsampling(config, train, tokenizer)

    torch.manual_seed(config.seed)
    if layout:
        return config, *_build_published(config, layout, tokenizer, saved, train, device)
    assert saved
    model = build_model(config, len(tokenizer))
    _take_over(model, config, tokenizer, saved)
    return config, tokenizer, model
