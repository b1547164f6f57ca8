"""wav2vec2, XLS-R, HuBERT and WavLM as an encoder, through torchaudio's modules.

These take the waveform, not log-mels. As published, their results depend on the padding, so the
forward pass is written out here: every statistic is taken over an utterance's real samples alone.

Try: python train.py --pretrained facebook/wav2vec2-base-960h --train train.jsonl --out runs/mine

Shapes: B utterances, S samples, C channels, T frames, D width.
"""

import math
import re
from typing import Any

import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor, nn

from extras.pretrained.layered import freeze
from model import AnyEncoder, Augment, Framing, no_augment, non_padding_mask

_MOST_FRAMES = 3000  # encoded at once, outside training: memory grows with the square of this
FAMILIES = ("wav2vec2", "hubert", "wavlm")  # XLS-R is a wav2vec2
# What we read of config.json, with the values that transformers assumes where it is silent.
LAYOUT = {
    "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12,
    "intermediate_size": 3072, "do_stable_layer_norm": False, "feat_proj_layer_norm": True,
    "feat_extract_norm": "group", "conv_bias": False, "conv_dim": [512] * 7,
    "conv_kernel": [10, 3, 3, 3, 3, 2, 2], "conv_stride": [5, 2, 2, 2, 2, 2, 2],
    "num_conv_pos_embeddings": 128, "num_conv_pos_embedding_groups": 16,
    "num_buckets": 320, "max_bucket_distance": 800,
}  # fmt: skip
ONLY = {
    "hidden_act": "gelu", "feat_extract_activation": "gelu", "layer_norm_eps": 1e-5,
    "add_adapter": False, "adapter_attn_dim": None, "conv_pos_batch_norm": False,
}  # fmt: skip
_RENAMED = {
    rf"^({'|'.join(FAMILIES)})\.": "",
    r"^encoder\.": "transformer.",
    r"weight_g$": "parametrizations.weight.original0",
    r"weight_v$": "parametrizations.weight.original1",
}


def renamed(tensors: dict[str, Tensor], encoder: AnyEncoder) -> dict[str, Tensor]:
    """From transformers' names to torchaudio's."""
    weights = {"masked_spec_embed": torch.zeros(encoder.width)}  # some were saved without
    for name, tensor in tensors.items():
        for old, new in _RENAMED.items():
            name = re.sub(old, new, name)
        weights[name] = tensor
    for name in encoder.state_dict():
        if joined := re.fullmatch(r"(.*)attention\.in_proj_(\w+)", name):  # WavLM's, as one
            weights[name] = torch.cat([weights[f"{joined[1]}{x}_proj.{joined[2]}"] for x in "qkv"])
        elif "attention.attention." in name:
            weights[name] = weights[name.replace("attention.", "", 1)]
    return weights


def _network(layout: dict[str, Any], dropout: float) -> Any:
    convs = zip(layout["conv_dim"], layout["conv_kernel"], layout["conv_stride"], strict=True)
    options = {
        "extractor_mode": layout["feat_extract_norm"] + "_norm",
        "extractor_conv_layer_config": list(convs),
        "extractor_conv_bias": layout["conv_bias"],
        "encoder_embed_dim": layout["hidden_size"],
        "encoder_pos_conv_kernel": layout["num_conv_pos_embeddings"],
        "encoder_pos_conv_groups": layout["num_conv_pos_embedding_groups"],
        "encoder_num_layers": layout["num_hidden_layers"],
        "encoder_num_heads": layout["num_attention_heads"],
        "encoder_ff_interm_features": layout["intermediate_size"],
        "encoder_layer_norm_first": layout["do_stable_layer_norm"],
        "encoder_projection_dropout": dropout,
        "encoder_dropout": dropout,
        "encoder_attention_dropout": 0.0,
        "encoder_ff_interm_dropout": 0.0,
        "encoder_layer_drop": 0.0,  # a dropped layer has no gradient, for which DDP would wait
        "aux_num_out": None,
    }
    if layout["model_type"] != "wavlm":
        return torchaudio.models.wav2vec2_model(**options)
    buckets, distance = layout["num_buckets"], layout["max_bucket_distance"]
    return torchaudio.models.wavlm_model(
        encoder_num_buckets=buckets, encoder_max_distance=distance, **options
    )


def _normalised(x: Tensor, lengths: Tensor, norm: nn.GroupNorm) -> Tensor:
    """Each channel of (B, C, T), over each utterance's real frames."""
    if torch.compiler.is_exporting():  # a traced graph cannot read the lengths
        mask = non_padding_mask(lengths, x.shape[2], x.device)[:, None]
        x = (x - (x * mask).sum(2, keepdim=True) / lengths) * mask
        x = x * (x.square().sum(2, keepdim=True) / lengths + norm.eps).rsqrt()
        return x * norm.weight[:, None] + norm.bias[:, None]
    for utterance, length in zip(x.split(1), lengths.tolist(), strict=True):
        real = utterance[..., :length].type_as(norm.weight)
        utterance[..., :length] = torch.group_norm(real, norm.num_groups, norm.weight, norm.bias)
    return x


def _position_bias(attention: Any, frames: int, device: torch.device) -> Tensor:
    """WavLM's (1, H, T, T). torchaudio's finds a bucket for each pair of frames, on the CPU."""
    distances = torch.arange(1 - frames, frames, device=device)
    buckets = attention._relative_positions_bucket(distances)
    places = torch.arange(frames, device=device)
    pairs = buckets[places - places[:, None] + frames - 1]
    return attention.rel_attn_embed(pairs).permute(2, 0, 1)[None]


class WaveEncoder(AnyEncoder):
    """`layout` holds entries of the published model's own config.json: see `published.py`."""

    layout: dict[str, Any]
    domains = {"signal", "encoder"}
    takes_fragments = True

    def __init__(self, layout: dict[str, Any], dropout: float = 0.0) -> None:
        super().__init__()
        self.layout, self.width = layout, layout["hidden_size"]
        strides, kernels = layout["conv_stride"], layout["conv_kernel"]
        seen = 1 + sum((size - 1) * math.prod(strides[:i]) for i, size in enumerate(kernels))
        self.framing = Framing(math.prod(strides), seen)
        network = _network(layout, dropout)
        self.feature_extractor = network.feature_extractor.requires_grad_(False)
        self.feature_projection = network.encoder.feature_projection
        self.transformer = network.encoder.transformer
        self.masked_spec_embed = nn.Parameter(torch.zeros(self.width))
        if not layout["feat_proj_layer_norm"]:
            self.feature_projection.layer_norm = nn.Identity()

    @property
    def blocks(self) -> nn.ModuleList:  # type: ignore[override]
        return self.transformer.layers

    def pretrained_weights(self) -> list[nn.Parameter]:
        return list(self.parameters())

    def calibrate(self, waves: object) -> None:
        """It needs no statistics of the corpus."""

    def train_top(self, layers: int, states_folder: object = None) -> None:
        if layers == len(self.blocks):
            return
        below = [self.feature_projection, self.transformer.pos_conv_embed, self.transformer.dropout]
        if layers == 0 or not self.layout["do_stable_layer_norm"]:  # it then comes first
            below.append(self.transformer.layer_norm)
        for module in *below, *self.blocks[: len(self.blocks) - layers]:
            freeze(module)
        self.masked_spec_embed.requires_grad_(False)

    def features(
        self, waves: Tensor, sample_lengths: Tensor, augment: Augment = no_augment
    ) -> tuple[Tensor, ...]:
        """The waveforms and their lengths. Training adds (B, T, D), which is 0 where to mask."""
        waves, sample_lengths = augment("signal", waves, sample_lengths)
        if not self.training:
            return waves, sample_lengths
        shape = len(waves), max(self.framing.frames(waves.shape[1]), 1), self.width
        lengths = self.framing.frames(sample_lengths).clamp(min=1)
        kept, _ = augment("encoder", waves.new_ones(shape), lengths)
        return waves, sample_lengths, kept

    def _convolved(self, waves: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(B, S) to (B, T, C), by the front end, which is never trained."""
        real = non_padding_mask(lengths, waves.shape[1], waves.device)
        waves = waves * real
        if self.layout["do_normalize"]:
            samples = real.sum(1, keepdim=True).clamp(min=1)
            waves = (waves - waves.sum(1, keepdim=True) / samples) * real
            waves = waves * (waves.square().sum(1, keepdim=True) / samples + 1e-7).rsqrt()
        least = self.framing.window_samples  # even an empty clip has one frame
        x = F.pad(waves, (0, max(least - waves.shape[1], 0)))[:, None]
        lengths = lengths.clamp(min=least)
        for layer in self.feature_extractor.conv_layers:
            x, lengths = layer.conv(x), (lengths - layer.kernel_size) // layer.stride + 1
            if isinstance(layer.layer_norm, nn.GroupNorm):  # over time, so it would see the padding
                x = _normalised(x, lengths, layer.layer_norm)
            elif layer.layer_norm:
                x = layer.layer_norm(x)
            x = F.gelu(x)
        return x.mT, lengths

    def _transformed(self, x: Tensor, lengths: Tensor, kept: Tensor | None) -> Tensor:
        transformer, real = self.transformer, non_padding_mask(lengths, x.shape[1], x.device)
        x = self.feature_projection(x).type_as(self.masked_spec_embed)  # the sum stays precise
        if kept is not None:  # a frame that is masked whole gets the vector from pre-training
            x = torch.where(kept.any(-1, keepdim=True), x * kept, self.masked_spec_embed)
        x = x * real[..., None]
        x = x + transformer.pos_conv_embed(x)
        if not self.layout["do_stable_layer_norm"]:
            x = transformer.layer_norm(x)
        x, bias = transformer.dropout(x), None
        if self.layout["model_type"] == "wavlm":
            mask = {"key_padding_mask": real.type_as(x).log()}
            bias = _position_bias(self.blocks[0].attention, x.shape[1], x.device)
        else:
            mask = {"attention_mask": real[:, None, None, :].expand(-1, -1, x.shape[1], -1)}
        for layer in self.blocks:
            x, bias = layer(x, position_bias=bias, **mask)
        return transformer.layer_norm(x) if self.layout["do_stable_layer_norm"] else x

    def forward(
        self, waves: Tensor, sample_lengths: Tensor, kept: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """States (1, B, T, D), and their lengths."""
        hop, window = self.framing
        may_cut = not self.training and not torch.compiler.is_exporting()
        if may_cut and self.framing.frames(waves.shape[1]) > _MOST_FRAMES:
            size = (_MOST_FRAMES - 1) * hop + window
            pieces = [
                self(waves[:, start : start + size], (sample_lengths - start).clamp(0, size))[0]
                for start in range(0, waves.shape[1] - window + 1, _MOST_FRAMES * hop)
            ]
            return torch.cat(pieces, 2), self.framing.frames(sample_lengths).clamp(min=1)
        with torch.no_grad():
            x, lengths = self._convolved(waves, sample_lengths)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.frozen):
            x = self._transformed(x, lengths, kept)
        if self.frozen:  # DDP waits for a gradient of every weight, so give it zeros
            x = x + 0 * sum(weight.flatten()[0] for weight in self.parameters())
        return x[None], lengths
