"""Every setting of a run, in one dataclass. The flags, `--help` and `--config` are made from it.

`Config` is what the user asked for, where None means "choose for me". At a run's first start,
`sized` and `scheduled` make those choices from the corpus. The result is a `Settings`, which is
printed and then stays fixed.

New to speech? The model hears audio as frames, one every 10 ms, and writes text as tokens, which
are letters or pieces of words. It learns by CTC, a loss that needs no timings, thanks to an extra
"blank" token that writes nothing. `model.py` explains that, and docs/tour.md has pictures.

Try: python train.py --help
"""

import math
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, NamedTuple

from console import UserError
from runtime.settings import checked, read_command_line, setting
from runtime.settings import flag as flag

FORMAT = 2  # the version of a run folder and its checkpoints


class Preset(NamedTuple):
    layers: int
    width: int
    subsampling: int
    under_hours: float  # it is the default for a corpus smaller than this


PRESETS = {
    "tiny": Preset(layers=4, width=128, subsampling=4, under_hours=10),
    "small": Preset(layers=8, width=256, subsampling=8, under_hours=200),
    "medium": Preset(layers=12, width=320, subsampling=8, under_hours=800),
    "large": Preset(layers=19, width=512, subsampling=8, under_hours=math.inf),
}
# Each size of vocabulary, and the most characters of training text for which it is the default.
_VOCAB_SIZES = {128: 1e6, 256: 3e6, 512: 2e7, 1024: math.inf}
DEMO = {"layers": 3, "width": 64, "epochs": 8, "batch_seconds": 16.0}


@dataclass(frozen=True)
class Config:
    """Each field has its default, its help and its limits. A resumed run may change a `free` one.

    Two words recur. An update (or step) is one change of the weights, from one batch of audio.
    An epoch is one pass over the corpus.
    """

    # fmt: off
    # The corpus. It is known by its content, so its paths are free to change.
    train: tuple[str, ...] = setting(
        (), "Manifests or folders to train on. Without any, the demo runs.", free=True)
    valid: tuple[str, ...] = setting(
        (), "Manifests or folders to validate on. By default, a part of --train.", free=True)
    out: str | None = setting(
        None, "The folder for this run. The same command again resumes it.", free=True)
    data_root: str | None = setting(
        None, "Where audio paths start. By default, in the manifest's folder.", free=True)
    tier: tuple[str, ...] = setting(
        (), "The tiers of ELAN and Praat files that hold the speech. * matches any letters.",
        free=True)
    min_seconds: float = setting(
        0.1, "Shorter utterances are left out of training.", least=0)
    max_seconds: float = setting(
        60.0, "Longer utterances are left out of training.", above=0, below=1800)
    shard_window: int | None = setting(
        None, "For a corpus in tars on a slow disk: shuffle within N tars at a time.", least=1)

    # The text
    normalize: str = setting(
        "on", "Whether transcripts lose their capitals and punctuation.", choices=("on", "off"))
    keep_chars: str = setting(
        "", "Characters that normalisation must not remove.")
    text_rules: str | None = setting(
        None, "A file of replacements to make before normalisation. On each line: what to find, a "
        "tab, and what to put.", free=True)  # the rules themselves are kept, and may not change
    tokens: str | None = setting(
        None, "Whether the model writes characters, pieces of words (byte-pair encoding), or the "
        "tokens of --pretrained, with its head. By default, characters where there is little text.",
        choices=("char", "bpe", "published"))
    vocab_size: int | None = setting(
        None, "How many pieces of words. By default, more for more text.", least=1, below=65536)

    # The model
    preset: str | None = setting(
        None, "The model's size. By default, larger for more audio.", choices=tuple(PRESETS))
    encoder: str = setting(
        "conformer", "The kind of block: conformer, transformer, or your own in model.BLOCKS.")
    layers: int | None = setting(
        None, "How many blocks. By default, the preset's.", least=1, below=256)
    width: int | None = setting(
        None, "The size of each frame's vector, a multiple of 8. By default, the preset's.",
        least=8, below=8192)
    subsampling: int | None = setting(
        None, "How many frames of 10 ms become one frame of the encoder. By default, the "
        "preset's, or less if the tokens would not fit.", choices=(2, 4, 8))
    mel_norm: str = setting(
        "speech", "What the features are normalised over. Checkpoints of format 1 have utterance, "
        "which counts the pauses too.", choices=("speech", "utterance"))
    head: str = setting(
        "ctc", "CTC alone, or a second decoder that trains beside it.",
        choices=("ctc", "attention", "transducer"))
    streaming: bool = setting(
        False, "Train one model for live speech and for whole files.")
    dropout: float | None = setting(
        None, "The share of each layer's output that training drops. By default 0.1, or 0 for a "
        "model no larger than the tiny preset.", least=0, below=1)
    pretrained: str | None = setting(
        None, "Start from a published Parakeet, Whisper or wav2vec2 model: its hub name or folder.")
    train_layers: int | None = setting(
        None, "How many layers of a pretrained encoder train, from the top. 0 freezes it. By "
        "default, fewer on a CPU and for a small corpus.", least=0)
    init: str | None = setting(
        None, "Fine-tune the model of this run folder or checkpoint.")
    resume_from: str | None = setting(
        None, "Go on from this checkpoint, with its optimizer, but with changed settings.",
        free=True)

    # The training
    epochs: int | None = setting(
        None, "Passes over the corpus. By default about 32, and fewer for a large one.", least=1)
    max_steps: int | None = setting(
        None, "The run's length in updates, in place of --epochs.", least=1)
    patience: int | None = setting(
        None, "Stop early, after N validations in a row with no gain.", least=1, free=True)
    batch_seconds: float | None = setting(
        None, "Seconds of audio in one update, over all GPUs. By default, more for a larger "
        "corpus.", above=0)
    optimizer: str | None = setting(
        None, "The optimizer for the blocks' matrices; the rest always has AdamW. By default "
        "muon, or adamw for pretrained blocks.", choices=("muon", "adamw"))
    lr: float | None = setting(
        None, "The peak learning rate. By default, lower for a wider model.", above=0)
    encoder_lr: float | None = setting(
        None, "The peak learning rate of a pretrained encoder.", above=0)
    freeze_steps: int | None = setting(
        None, "Updates in which a pretrained encoder waits, while the new head learns.", least=0)
    warmup_steps: int | None = setting(
        None, "Updates over which the learning rate rises to its peak.", least=0)
    decay_epochs: float | None = setting(
        None, "The epoch by which the learning rate has fallen. By default, the last.", above=0)
    augment: tuple[str, ...] = setting(
        ("speed", "pause[p=0.25]", "room[p=0.15]", "noise[p=0.35]", "line[p=0.15]", "specaugment"),
        "Random changes to the audio, such as 'reverb[p=0.1]', or none.")
    augment_ramp: float | None = setting(
        None, "Epochs over which a value written a:b in --augment moves from a to b. By default, "
        "the whole run.", above=0)
    seed: int = setting(
        0, "Decides the first weights, the batches, augmentation and dropout.",
        least=0, below=2**32)
    precision: str = setting(
        "auto", "The type of number to compute in. auto is 16 bits where those are faster.",
        choices=("auto", "fp32", "bf16", "fp16"))

    # The machine. These affect the speed. Results differ only through rounding and dropout.
    device: str | None = setting(
        None, "Where to train. By default, on a CUDA GPU if there is one.",
        choices=("cpu", "cuda", "mps"), free=True)
    micro_seconds: float | None = setting(
        None, "Seconds of audio on one device at a time. By default, the most that fits on a GPU, "
        "and 120 elsewhere.", above=0, free=True)
    compile: str = setting(
        "auto", "Whether to compile the blocks. auto does so in a long run on a GPU.",
        choices=("auto", "on", "off"), free=True)
    workers: int | None = setting(
        None, "Processes that read audio, for each GPU. By default, as the cores allow.",
        least=0, free=True)

    # Reporting and saving
    log_every: int = setting(
        10, "Updates between lines of metrics.jsonl.", least=1, free=True)
    valid_every: int | None = setting(
        None, "Updates between validations. By default, about 20 in a run.", least=1, free=True)
    save_every: int | None = setting(
        None, "Also save a checkpoint every N updates.", least=1, free=True)
    save_minutes: float = setting(
        5.0, "Minutes between checkpoints.", above=0, free=True)
    tensorboard: bool = setting(
        False, "Also write the metrics for TensorBoard.", free=True)
    dry_run: bool = setting(
        False, "Print what the run would do, read one batch, and stop.", free=True)
    # fmt: on

    def __post_init__(self) -> None:
        for field in fields(self):  # from a flag's text to the field's type, within its limits
            object.__setattr__(self, field.name, checked(field, getattr(self, field.name)))
        if self.epochs and self.max_steps:
            raise UserError("--epochs and --max-steps both set the run's length. Give only one.")
        if self.width and self.width % 8:
            raise UserError(f"--width must be a multiple of 8. Try {round(self.width / 8) * 8}.")
        if self.mel_norm == "utterance" and (self.streaming or self.pretrained):
            raise UserError("this encoder has features of its own. Leave --mel-norm out.")
        if self.min_seconds > self.max_seconds:
            raise UserError("--min-seconds is above --max-seconds, which leaves no rows. Lower it.")


class Settings(Config):
    """A `Config` whose choices have all been made, so that these are never None.

    Exactly one of `epochs` and `max_steps` is None. Any other None means off, or does not apply.
    """

    out: str
    tokens: str
    layers: int
    width: int
    dropout: float
    batch_seconds: float
    optimizer: str
    lr: float
    freeze_steps: int
    warmup_steps: int
    augment_ramp: float
    valid_every: int


def parse(argv: list[str]) -> dict[str, Any]:
    """Only the settings that the user asked for: those of `--config`, then the flags over them."""
    from_file, from_flags = read_command_line(Config, "train.py", "Train a recogniser.", argv)
    asked = overridden(from_file, from_flags)
    config = Config(**asked)  # which checks them
    return {name: getattr(config, name) for name in asked if asked[name] is not None}


def overridden(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`base` with `changes`. A new length, in epochs or in steps, replaces the old in either."""
    if changes.get("epochs") or changes.get("max_steps"):
        base = {name: value for name, value in base.items() if name not in ("epochs", "max_steps")}
    return base | changes


def _filled(config: Config, **defaults: object) -> Config:
    """With these values, but only where the user has left the choice to us."""
    unset: dict[str, Any] = {
        name: value for name, value in defaults.items() if getattr(config, name) is None
    }
    return replace(config, **unset)


def sized(config: Config, hours: float, characters: int) -> Config:
    """Choose what follows from the size of the corpus: the model, the tokens and the batch."""
    if config.pretrained:  # as in published recipes for fine-tuning
        is_large = config.width is not None and config.width >= 1024
        config = _filled(config, optimizer="adamw", lr=3e-3, encoder_lr=5e-5 if is_large else 1e-4)
    else:
        fitting = next(name for name, preset in PRESETS.items() if hours < preset.under_hours)
        preset = PRESETS[config.preset or fitting]
        config = _filled(config, preset=fitting, layers=preset.layers, width=preset.width)
        config = _filled(config, optimizer="muon")
        assert config.layers and config.width
        if config.layers <= PRESETS["tiny"].layers and config.width <= PRESETS["tiny"].width:
            config = _filled(config, dropout=0.0)  # on top of augmentation, it cost accuracy
        lr = 7e-3 * 96 / max(config.width or preset.width, 96)  # 0.0053 for tiny, 0.0013 for large
        if config.optimizer == "adamw":
            lr /= 2
        if config.init:  # a trained model needs only a nudge
            lr /= 3
        config = _filled(config, lr=float(f"{lr:.2g}"))
    config = _filled(config, dropout=0.1)

    # Pieces of words need enough text to be seen often, or the model learns each by heart.
    has_much_text = characters > 100_000 and not config.pretrained
    config = _filled(config, tokens="bpe" if has_much_text or config.vocab_size else "char")
    if config.tokens == "bpe":
        vocab_size = next(size for size, most in _VOCAB_SIZES.items() if characters <= most)
        config = _filled(config, vocab_size=vocab_size)

    # A small corpus needs many updates, and a large one must keep eight GPUs busy.
    # This gives 32 s for an hour of speech, and 670 s for 100 hours.
    return _filled(config, batch_seconds=round(_clamped(32 * hours**0.66, 12, 3200)))


def scheduled(config: Config, hours: float, epoch_updates: int) -> Config:
    """Choose what follows from the number of updates in an epoch: the length and the schedule."""
    usual_epochs = 32 if hours <= 100 else round(32 * (100 / hours) ** 0.35)  # 14 for 1,000 h
    usual_epochs = max(usual_epochs, math.ceil(1000 / epoch_updates))  # at least 1,000 updates
    if config.max_steps:
        epochs = config.max_steps / epoch_updates
    else:
        epochs = config.epochs or usual_epochs
        config = replace(config, epochs=int(epochs))
    is_resumed = config.augment_ramp is not None and config.warmup_steps is not None
    if config.patience and epochs > 2 * usual_epochs and not is_resumed:
        # Such a length only means "no limit". Do not stretch the schedules out of reach.
        config = _filled(config, decay_epochs=usual_epochs)
    if config.decay_epochs:
        epochs = min(epochs, config.decay_epochs)

    updates = round(epochs * epoch_updates)
    return _filled(
        config,
        augment_ramp=epochs,
        warmup_steps=min(_clamped(updates // 40, 100, 5000), updates // 10),
        freeze_steps=min(updates // 10, 500) if config.pretrained else None,
        valid_every=_clamped(updates // 20, 100, 5000),
    )


def settled(config: Config) -> Settings:
    """The same values, once `sized` and `scheduled` have left no choice open."""
    settings = Settings(**asdict(_filled(config, freeze_steps=0)))
    assert all(getattr(settings, name) is not None for name in Settings.__annotations__)
    return settings


def plateau_steps(config: Config) -> int:
    """A CTC model starts by saying nothing at all. That is healthy for about so many updates."""
    steps = 3000 if config.pretrained else 600
    for wait in config.warmup_steps, config.freeze_steps:
        if wait:
            steps += wait
    return steps


def _clamped(value: float, least: float, most: float) -> float:
    return min(max(value, least), most)
