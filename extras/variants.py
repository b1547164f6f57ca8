"""The one place that chooses an encoder other than ours, a second head, or another tokenizer."""

from dataclasses import asdict
from typing import Any

import augment
import cache
from config import Config
from extras.augmentation import effects  # noqa: F401, as importing declares them
from extras.decoders.hybrid import Hybrid
from extras.decoders.vocabulary import Paired
from extras.heads.attention import AttentionDecoder
from extras.heads.transducer import Transducer
from extras.older import NORMALIZERS, UtteranceEncoder
from extras.pretrained import published
from extras.pretrained.alphabet import Alphabet
from extras.streaming.encoder import StreamingEncoder
from model import AnyEncoder, Encoder, Model
from text import Tokenizer


def _encoder(config: Config, layout: dict[str, Any] | None) -> AnyEncoder:
    if layout:
        return published.encoder(layout, config)
    kind = UtteranceEncoder if config.mel_norm == "utterance" else Encoder
    if config.streaming:
        kind = StreamingEncoder
    assert config.layers and config.width and config.subsampling and config.dropout is not None
    return kind(config.encoder, config.layers, config.width, config.subsampling, config.dropout)


def freeze(model: Model, config: Config) -> None:
    """--train-layers. If nothing augments the frozen layers' input, their output is remembered."""
    if config.train_layers is not None:
        is_repeated = all(entry.domain == "encoder" for entry in augment.parse(config.augment))
        encoder: Any = model.encoder
        encoder.train_top(config.train_layers, cache.root() / "states" if is_repeated else None)


def build(config: Config, vocab_size: int, layout: dict[str, Any] | None, to_train: bool) -> Model:
    encoder = _encoder(config, layout)
    assert config.layers and config.width and config.dropout is not None
    decoder: AttentionDecoder | Transducer | None = None
    if config.head == "attention":
        layers = min(max(config.layers // 3, 2), 6)
        decoder = AttentionDecoder(
            vocab_size, config.width, layers, config.dropout, config.label_smoothing
        )
    elif config.head == "transducer":
        decoder = Transducer(vocab_size, config.width, config.dropout)
    model = Model(encoder, vocab_size, decoder)
    if config.head == "published":
        model = hybrid = Hybrid(encoder, vocab_size, config.dropout)
        if config.language:
            hybrid.keep_to(config.language)
    if to_train:
        freeze(model, config)
    return model


def tokenizer(config: Config, stored: Tokenizer, layout: dict[str, Any] | None) -> Tokenizer:
    """With a published model's own tokens, or the normalisation of an earlier release."""
    normalize = NORMALIZERS[stored.normalize.version](**asdict(stored.normalize))
    if layout and config.head == "published":
        return Paired(stored.model, normalize, layout)
    return (Alphabet if config.tokens == "published" else Tokenizer)(stored.model, normalize)
