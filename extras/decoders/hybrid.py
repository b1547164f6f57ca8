"""A published encoder with two heads: the decoder that it came with, and CTC on blocks of ours.

CTC starts from scratch, so its gradient stops short of the published layers, and cannot harm them.

Shapes: B utterances, T frames.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from console import UserError
from extras.decoders.tdt import Tdt
from extras.decoders.whisper import WhisperDecoder
from extras.recordings.voice import detector_for
from model import Augment, Metadata, Model, Output, ctc_losses, no_augment, to_device


class Window(NamedTuple):
    """What Whisper's decoding needs of an utterance. A list of these is its `Output.encoded`."""

    states: Tensor
    wave: Tensor
    voiced: np.ndarray  # by the frames of `voice.py`
    language: str | None  # from its row of the manifest


class Hybrid(Model):
    encoder: Any  # it has `published`, and `topped` for our blocks

    def __init__(self, encoder: Any, vocab_size: int, dropout: float) -> None:
        """With no tokens there is no CTC head, as in a model that has not trained here."""
        is_whisper = encoder.layout["model_type"] == "whisper"
        kind = WhisperDecoder if is_whisper else Tdt
        super().__init__(encoder, max(vocab_size, 1), kind(encoder.layout, dropout))
        self.has_ctc, self.is_whisper = vocab_size > 0, is_whisper

    def pretrained_weights(self) -> list[nn.Parameter]:
        return [*super().pretrained_weights(), *self.decoder.parameters()]

    def keep_to(self, language: str) -> None:
        if not (code := self.decoder.known(language)):
            known = self.decoder.languages
            raise UserError(
                f"this model does not know --language {language}. It has {' '.join(known)}. To "
                "train it on another language, leave the flag out."
            )
        self.decoder.keep_to(code)

    def decoder_frames(self, ctc_frames: Tensor) -> Tensor:
        samples = ctc_frames * self.encoder.framing.hop_samples
        return (samples + self.encoder.mask_samples - 1) // self.encoder.mask_samples

    def _infer(self, features: tuple[Tensor, ...]) -> Output:
        published = self.encoder.published(*features)
        states, lengths = self.encoder.topped(published.detach(), *features)
        log_probs = self.head(states[0]).float().log_softmax(-1)
        return Output(log_probs if self.has_ctc else log_probs[..., :0], lengths, published)

    def forward(
        self, waves: Tensor, sample_lengths: Tensor, tokens: Tensor, token_lengths: Tensor,
        augment: Augment = no_augment, metadata: Metadata = (),
    ) -> tuple[Output, dict[str, Tensor]]:  # fmt: skip
        with torch.autocast(waves.device.type, enabled=False):
            features = self.encoder.features(waves, sample_lengths, augment)
        output = self._infer(features)
        losses = {"ctc": ctc_losses(output.log_probs, output.lengths, tokens, token_lengths)}
        if metadata:
            # An utterance whose speech augmentation has erased has no tokens for either head.
            pairs = zip(metadata, token_lengths.tolist(), strict=True)
            targets: list[list[int]] = [
                each["decoder_tokens"] if length else [] for each, length in pairs
            ]
            frames = self.decoder_frames(output.lengths)
            languages = [self.decoder.known(each.get("language")) for each in metadata]
            losses["decoder"] = self.decoder.losses(output.encoded, frames, targets, languages)
        return output, losses

    @torch.inference_mode()
    def infer(self, waves: Tensor, lengths: Tensor, metadata: Metadata = ()) -> Output:
        output = self._infer(
            self.encoder.features(to_device(waves, self.head.weight.device), lengths)
        )
        # A decoder would make words up for what is not speech, so it is given nothing to read.
        windows: Any = []
        for place, length in enumerate(lengths.tolist()):
            wave, states = waves[place, :length].cpu(), output.encoded[place]
            voiced = detector_for(self)(wave) > 0
            if not voiced.any():
                states.zero_()
            language = self.decoder.known(metadata[place].get("language")) if metadata else None
            windows.append(Window(states[: self.encoder.piece_frames // 2], wave, voiced, language))
        return output._replace(encoded=windows) if self.is_whisper else output
