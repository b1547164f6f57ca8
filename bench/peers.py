"""Other toolkits' Conformers, behind the interface of our `Encoder`, so that `Model` trains them.

Each has our depth, width, heads, kernel and frame rate, and the stem that its toolkit gives it.
"""

import importlib.util
from functools import partial

import common  # noqa: F401
import torchaudio
from torch import Tensor, nn

import model as ours
from model import _KERNEL_FRAMES, MELS, head_count


class WideStem(nn.Module):
    """FastConformer's: a convolution of 256 channels, then separable ones."""

    def __init__(self, width: int, subsampling: int) -> None:
        super().__init__()
        layers: list[nn.Module] = [nn.Conv2d(1, 256, 3, 2, 1), nn.ReLU(inplace=True)]
        for _ in range(subsampling.bit_length() - 2):
            layers += [
                nn.Conv2d(256, 256, 3, 2, 1, groups=256),
                nn.Conv2d(256, 256, 1),
                nn.ReLU(inplace=True),
            ]
        self.convs, self.subsampling = nn.Sequential(*layers), subsampling
        self.project = nn.Linear(256 * MELS // subsampling, width)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x = self.convs(features[..., None].permute(0, 3, 1, 2))  # channels last, its faster layout
        return self.project(x.permute(0, 2, 3, 1).flatten(2)), -(-lengths // self.subsampling)


class Torchaudio(nn.Module):
    """torchaudio has no stem of its own."""

    def __init__(self, layers: int, width: int, subsampling: int, dropout: float) -> None:
        super().__init__()
        self.width, self.stem = width, WideStem(width, subsampling)
        self.inner = torchaudio.models.Conformer(
            width, head_count(width), 4 * width, layers, _KERNEL_FRAMES, dropout
        )
        self.blocks = self.inner.conformer_layers

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x, lengths = self.stem(features, lengths)
        return self.inner(x, lengths.to(x.device))[0][None], lengths


class SpeechBrain(nn.Module):
    """As in its LibriSpeech CTC recipe, whose stem gets a third stage to subsample by 8."""

    def __init__(
        self, attention: str, layers: int, width: int, subsampling: int, dropout: float
    ) -> None:
        from speechbrain.lobes.models.convolution import ConvolutionFrontEnd
        from speechbrain.lobes.models.transformer.TransformerASR import TransformerASR

        super().__init__()
        self.width, self.subsampling, stages = width, subsampling, subsampling.bit_length() - 1
        self.stem = ConvolutionFrontEnd(
            (8, 100, MELS),
            num_blocks=stages,
            num_layers_per_block=1,
            out_channels=(64, 32, 32),
            kernel_sizes=(3, 3, 3),
            strides=(2, 2, 2),
            residuals=(False, False, False),
        )
        self.inner = TransformerASR(
            tgt_vocab=1,
            input_size=32 * MELS // subsampling,
            d_model=width,
            nhead=head_count(width),
            num_encoder_layers=layers,
            num_decoder_layers=0,
            d_ffn=4 * width,
            dropout=dropout,
            activation=nn.GELU,
            kernel_size=_KERNEL_FRAMES,
            encoder_module="conformer",
            attention_type=attention,
            normalize_before=True,
            causal=False,
        )
        self.blocks = self.inner.encoder.layers

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x, lengths = self.stem(features), -(-lengths // self.subsampling)
        return self.inner.encode(x, (lengths / x.shape[1]).to(x.device))[None], lengths


class NeMo(nn.Module):
    """FastConformer, with torch's fused attention switched on."""

    def __init__(self, layers: int, width: int, subsampling: int, dropout: float) -> None:
        from nemo.collections.asr.modules import ConformerEncoder

        super().__init__()
        self.width, self.subsampling = width, subsampling
        self.inner = ConformerEncoder(
            MELS,
            layers,
            width,
            subsampling="dw_striding",
            subsampling_factor=subsampling,
            subsampling_conv_channels=256,
            n_heads=head_count(width),
            conv_kernel_size=_KERNEL_FRAMES,
            dropout=dropout,
            dropout_pre_encoder=dropout,
            dropout_emb=0.0,
            dropout_att=0.0,
            use_pytorch_sdpa=True,
        )
        self.stem, self.blocks = self.inner.pre_encode, self.inner.layers

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x, _ = self.inner(audio_signal=features.mT, length=lengths.to(features.device))
        return x.mT[None], -(-lengths // self.subsampling)


def on_features(encoder: nn.Module, vocab_size: int) -> ours.Model:
    """A model that is given log-mels in place of waveforms."""
    encoder.features = lambda mels, lengths, augment=None: (mels, lengths)
    return ours.Model(encoder, vocab_size)


_ALL = {
    "plainasr": ("torch", partial(ours.Encoder, "conformer")),
    "torchaudio": ("torchaudio", Torchaudio),
    "SpeechBrain relative": ("speechbrain", partial(SpeechBrain, "RelPosMHAXL")),
    "SpeechBrain rotary": ("speechbrain", partial(SpeechBrain, "RoPEMHA")),
    "NeMo": ("nemo", NeMo),
}
ENCODERS = {
    name: make for name, (package, make) in _ALL.items() if importlib.util.find_spec(package)
}
MISSING = [name for name in _ALL if name not in ENCODERS]
