"""What augmentation does to one recording, as a file to hear and a picture to see."""

import io
from argparse import Namespace

import soundfile
import torch
import torch.nn.functional as F
from torch import Tensor
from torchaudio.transforms import GriffinLim

import audio
import augment
import outputs
from commands.flags import add_overwrite
from config import Config
from console import Parser, UserError, say, within
from extras.augmentation import effects  # noqa: F401, as importing declares them
from extras.pictures import draw_features
from harness.corpus import announce
from model import FFT_SAMPLES, HOP_SAMPLES, SAMPLE_RATE, WINDOW_SAMPLES, Encoder


def flags(argv: list[str]) -> Namespace:
    parser = Parser("augment.py", description="Hear and see what augmentation does to a recording.")
    add = parser.add_argument
    add("input", metavar="IN", help="a recording")
    add(
        "output", metavar="OUT.wav", type=outputs.of_format(".wav"), help="what the model would get"
    )
    add("--augment", nargs="+", action="extend", metavar="ENTRY", help="as in training")
    add("--seed", type=int, default=0, help="another gives other draws")
    about = "0 at a run's start, 1 at its end (default: 1)"
    add("--clock", type=within(float, 0, 1), default=1, help=about)
    about = "the features, before and after"
    add("--plot", metavar="FILE.png", type=outputs.of_format(".png"), help=about)
    add_overwrite(parser)
    return parser.read(argv)


def _resynthesised(power: Tensor) -> Tensor:
    """A waveform with about this (T, F) spectrogram. Its phases are guessed, so it rings."""
    torch.manual_seed(0)
    emphasis = 2 - 2 * torch.linspace(0, torch.pi, power.shape[1]).cos()  # that the encoder made
    power = power / emphasis.clamp(min=1e-3)
    inverse = GriffinLim(FFT_SAMPLES, 50, WINDOW_SAMPLES, HOP_SAMPLES, momentum=0.9)
    return inverse(F.pad(power.T, (0, 3)))[: len(power) * HOP_SAMPLES - HOP_SAMPLES // 2]


def main(argv: list[str]) -> None:
    """Write what the model would get, by the steps of training, and perhaps its picture."""
    args = flags(argv)
    config = Config(seed=args.seed, augment=args.augment or Config.augment)
    entries = augment.parse(config.augment)
    announce(entries, torch.device("cpu"))
    outputs.check([args.output, args.plot], args.overwrite, [args.input])
    try:
        waves = audio.read(args.input)[None]  # (1, S)
    except audio.BadAudio as error:
        raise UserError(f"{args.input} {error}.") from None
    lengths, keys = torch.tensor([waves.shape[1]]), augment.hash_keys(config.seed, 0, 0)
    draws = augment.draw(entries, keys, args.clock, seconds=waves.shape[1] / SAMPLE_RATE)
    plain, _ = Encoder.features(waves, lengths)
    results: dict[str, Tensor] = {}
    changed: set[str] = set()

    def watching(domain: str, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        y, lengths = augment.apply(domain, x.clone(), lengths, draws)
        results[domain] = y[0, : lengths[0]]
        if not y.equal(x):
            changed.add(domain)
        return y[:, : lengths[0]], lengths

    Encoder.features(*augment.apply("workers", waves, lengths, draws), watching)
    wave, encoded = results["signal"], io.BytesIO()  # a pipe could not seek to the WAV's header
    if "spectrogram" in changed:
        wave = _resynthesised(results["spectrogram"])
    soundfile.write(encoded, wave.numpy(), SAMPLE_RATE, "FLOAT", format="WAV")  # so never clipped
    with outputs.write(args.output) as file:
        file.write(encoded.getvalue())
    if any(entry.domain == "utterances" for entry in entries):
        say("join needs a second utterance, so it is not heard here.")
    if "features" in changed:
        say("effects on the features cannot be heard, but --plot shows them.")
    if args.plot:
        draw_features(args.plot, {"before": plain[0], "after": results["features"]})
