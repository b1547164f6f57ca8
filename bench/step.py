"""Seconds of audio trained a second, beside torchaudio's Conformer of the same size.

    python bench/step.py [--preset small] [--batch-seconds 60] [--device cuda]

Every model gets the same batch of random log-mels, precision and fused AdamW, and takes its
steps in turn with the others. Ours also pays for intermediate CTC, which the peers do not have.
"""

import argparse
import statistics
import time

import torch
import torchaudio
from common import machine, table
from torch import Tensor, nn

import model as ours
from config import PRESETS

VOCABULARY = 256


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
        self.project = nn.Linear(256 * ours.MELS // subsampling, width)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x = self.convs(features[..., None].permute(0, 3, 1, 2))  # channels last, its faster layout
        return self.project(x.permute(0, 2, 3, 1).flatten(2)), -(-lengths // self.subsampling)


class Peer(nn.Module):
    def __init__(self, stem: nn.Module, layers: int, width: int, dropout: float) -> None:
        super().__init__()
        self.stem, self.head = stem, nn.Linear(width, VOCABULARY)
        self.encoder = torchaudio.models.Conformer(
            width, ours.head_count(width), 4 * width, layers, ours._KERNEL_FRAMES, dropout
        )

    def forward(self, inputs: tuple[Tensor, Tensor], tokens: Tensor, counts: Tensor) -> Tensor:
        x, lengths = self.stem(*inputs)
        x, _ = self.encoder(x, lengths.to(x.device))
        return ours.ctc_losses(self.head(x).float().log_softmax(-1), lengths, tokens, counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="small", choices=PRESETS)
    parser.add_argument("--batch-seconds", type=float, default=60)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    device, (layers, width, subsampling, _) = torch.device(args.device), PRESETS[args.preset]
    on_gpu = device.type == "cuda"
    dtype = torch.float16 if on_gpu and not torch.cuda.is_bf16_supported(False) else torch.bfloat16
    models = {
        "plainasr": ours.Model(
            ours.Encoder("conformer", layers, width, subsampling, args.dropout), VOCABULARY
        ),
        "torchaudio, FastConformer's stem": Peer(
            WideStem(width, subsampling), layers, width, args.dropout
        ),
        "torchaudio, our stem": Peer(ours._Stem(width, subsampling), layers, width, args.dropout),
    }
    if on_gpu:  # as train.py does
        for block in models["plainasr"].encoder.blocks:
            block.compile(dynamic=False)
    rows = max(1, round(args.batch_seconds / 12))
    features = torch.randn(rows, 1200, ours.MELS, device=device)
    lengths = torch.linspace(1200, 1130, rows).long()
    tokens, counts = (
        torch.randint(1, VOCABULARY, (rows, 60), device=device),
        torch.full((rows,), 60),
    )
    optimizers = {
        name: torch.optim.AdamW(model.to(device).parameters(), 1e-4, fused=True)
        for name, model in models.items()
    }

    def step(name: str) -> None:
        with torch.autocast(device.type, dtype, enabled=on_gpu):
            losses = models[name]((features, lengths), tokens, counts)
        losses.sum().backward()
        optimizers[name].step()
        optimizers[name].zero_grad()

    speeds: dict[str, list[float]] = {name: [] for name in models}
    repeats = 10 if on_gpu else 1
    for _ in range(2 + args.steps):
        for name in models:
            began = time.perf_counter()
            for _ in range(repeats):
                step(name)
            if on_gpu:
                torch.cuda.synchronize()
            speeds[name].append(
                repeats * lengths.sum().item() / 100 / (time.perf_counter() - began)
            )
    medians = {name: statistics.median(each[2:]) for name, each in speeds.items()}
    print(
        f"{args.preset}, {rows} rows of 12 s, {dtype if on_gpu else 'float32'}, "
        f"{torch.get_num_threads()} threads; {machine()}"
    )
    table(
        ["Model", "Parameters, M", "Audio seconds a second", "plainasr is faster by"],
        (
            [
                name,
                f"{sum(p.numel() for p in models[name].parameters()) / 1e6:.1f}",
                f"{speed:,.0f}",
                f"{medians['plainasr'] / speed:.2f}",
            ]
            for name, speed in medians.items()
        ),
    )


if __name__ == "__main__":
    main()
