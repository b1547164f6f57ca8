"""Every setting of a run, in one dataclass. The flags, `--help` and `--config` are made from it.

`Config` is what the user asked for, where None means "choose for me". At a run's first start,
`choose_model_size` and `choose_schedule` make those choices from the corpus. The result is a
`Settings`, which is printed and then stays fixed.

New to speech? The model takes audio as frames, one every 10 ms, and writes text as tokens, which
are letters or pieces of words. It learns by CTC, a loss that needs no timings, thanks to an extra
"blank" token that writes nothing. `model.py` explains that, and docs/tour.md has pictures.
An utterance is one clip with its transcript, and a manifest lists them, one on a line. The model is
an encoder, which is a stack of blocks, and a head, which is the layer that scores the tokens.

Try: python train.py --help
"""

import math
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, NamedTuple

from config_checks import check_not_for_pretrained, check_together, check_value


class Preset(NamedTuple):
    layers: int
    width: int
    subsampling: int
    under_hours: float  # it is the default for a corpus smaller than this


PRESETS = {
    "tiny": Preset(layers=4, width=128, subsampling=4, under_hours=3),
    "little": Preset(layers=6, width=192, subsampling=4, under_hours=10),
    "small": Preset(layers=8, width=256, subsampling=8, under_hours=200),
    "medium": Preset(layers=12, width=320, subsampling=8, under_hours=800),
    "large": Preset(layers=19, width=512, subsampling=8, under_hours=math.inf),
}
HEADS = "ctc", "attention", "transducer", "published"
# Each size of vocabulary, and the most characters of training text for which it is the default.
_VOCAB_SIZES = {128: 1e6, 256: 3e6, 512: 2e7, 1024: math.inf}
_PLATEAU_STEPS = 600  # a new model may take so many to find its first words
# For decoding. The language model's weight is low, as a higher one harms a good recogniser.
USUAL_BEAM, USUAL_LM_WEIGHT, BONUS_PER_WEIGHT = 16, 0.15, 3.0


def setting(default: Any, help: str, **rules: object) -> Any:
    """A field of `Config`. Its limits are the rules `choices`, `least`, `above` and `below`.

    The other rules say when it may change. A `free` setting may at any start, and any other only
    under --resume-from. But one that `needs_init` takes --init, and the `architecture` never does.
    """
    return field(default=default, metadata={"help": help, **rules})


@dataclass(frozen=True)
class Config:
    """Each field has its default, its help and its limits. A new field is a new flag.

    Two words recur. A step is one change of the weights, from one batch of audio.
    An epoch is one pass over the corpus.
    """

    # fmt: off
    # The corpus. It is known by its content, so its paths are free to change.
    train: tuple[str, ...] = setting(
        (), "Manifests or folders to train on. Without any, the demo runs.", free=True)
    train_weights: tuple[float, ...] = setting(
        (), "How many times an epoch passes over each of --train. By default, once. At 0.5, the "
        "two halves of that corpus take turns.", above=0, below=1000)
    valid: tuple[str, ...] = setting(
        (), "Manifests or folders to validate on. By default, a part of --train.", free=True)
    out: str | None = setting(
        None, "The folder for this run. The same command again resumes it.", free=True)
    overwrite: bool = setting(
        False, "Replace files of yours in --out that have the names of a run's.", free=True)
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
        "on", "Whether transcripts lose their capitals and punctuation.", choices=("on", "off"),
        needs_init=True)
    keep_chars: str = setting(
        "", "Characters that normalisation must not remove.", needs_init=True)
    text_rules: str | None = setting(
        None, "A file of replacements to make before normalisation. On each line: what to find, a "
        "tab, and what to put.", free=True)  # the rules themselves are kept, and may not change
    tokens: str | None = setting(
        None, "Whether the model writes characters, pieces of words (byte-pair encoding), or the "
        "tokens of --pretrained, with its head. By default, characters where there is little text.",
        choices=("char", "bpe", "published"), needs_init=True)
    vocab_size: int | None = setting(
        None, "How many pieces of words. By default, more for more text.", least=1, below=65536,
        needs_init=True)

    # The model
    preset: str | None = setting(
        None, "The model's size. By default, larger for more audio.", choices=tuple(PRESETS),
        architecture=True)
    encoder: str = setting(
        "conformer", "The kind of block: conformer, transformer, or your own in model.BLOCKS.",
        architecture=True)
    layers: int | None = setting(
        None, "How many blocks. By default, the preset's.", least=1, below=256, architecture=True)
    width: int | None = setting(
        None, "The size of each frame's vector, a multiple of 8. By default, the preset's.",
        least=8, below=8192, architecture=True)
    subsampling: int | None = setting(
        None, "How many frames of 10 ms become one frame of the encoder. By default, the "
        "preset's, or less if the tokens would not fit.", choices=(2, 4, 8), architecture=True)
    mel_norm: str = setting(
        "speech", "What the features are normalised over. utterance counts the pauses too.",
        choices=("speech", "utterance"), architecture=True)
    head: str | None = setting(
        None, "CTC alone, or a second decoder that trains beside it. By default ctc, or the "
        "published decoder of --pretrained, if that knows the language.", choices=HEADS,
        needs_init=True)
    streaming: bool = setting(
        False, "Train one model for live speech and for whole files.", architecture=True)
    dropout: float | None = setting(
        None, "The share of each layer's output that training drops. By default 0.1, or 0 for a "
        "model no larger than the little preset.", least=0, below=1)
    pretrained: str | None = setting(
        None, "Start from a published Parakeet, Whisper, w2v-BERT or wav2vec2 model: its hub name "
        "or folder.", architecture=True)
    language: str | None = setting(
        None, "For the decoder of --pretrained: an ISO 639-1 code, such as fr. A manifest's "
        "column `language` overrides it. With neither, it is detected.", needs_init=True)
    train_layers: int | None = setting(
        None, "How many layers of a pretrained encoder train, from the top. 0 freezes it. By "
        "default, fewer on a CPU and for a small corpus.", least=0, needs_init=True)
    init: str | None = setting(
        None, "Fine-tune the model of this run folder or checkpoint.")
    resume_from: str | None = setting(
        None, "Resume from this checkpoint, with its optimizer, but with changed settings.",
        free=True)

    # The training
    epochs: int | None = setting(
        None, "Passes over the corpus. By default 32: more for a tiny one, and fewer for a large "
        "one.", least=1)
    max_steps: int | None = setting(
        None, "The run's length in steps, in place of --epochs.", least=1)
    patience: int | None = setting(
        None, "Stop early, after N validations in a row with no gain.", least=1, free=True)
    batch_seconds: float | None = setting(
        None, "Seconds of audio in one step, over all GPUs. By default, more for a larger "
        "corpus.", above=0)
    optimizer: str | None = setting(
        None, "The optimizer for the blocks' matrices; the rest always has AdamW. By default "
        "muon, or adamw for pretrained blocks.", choices=("muon", "adamw"), needs_init=True)
    lr: float | None = setting(
        None, "The peak learning rate. By default, lower for a wider model.", above=0)
    encoder_lr: float | None = setting(
        None, "The peak learning rate of all pretrained weights.", above=0)
    freeze_steps: int | None = setting(
        None, "Steps in which a pretrained encoder waits, while the new head learns.", least=0)
    warmup_steps: int | None = setting(
        None, "Steps over which the learning rate rises to its peak.", least=0)
    decay_epochs: float | None = setting(
        None, "The epoch by which the learning rate has fallen. By default, the last.", above=0)
    weight_decay: float = setting(
        0.1, "Each step shrinks the matrices by this times the learning rate.", least=0)
    max_grad_norm: float = setting(
        5.0, "A longer gradient is clipped to this length.", above=0)
    ctc_weight: float = setting(
        0.5, "CTC's share of the loss, beside a second decoder.", above=0, below=1)
    label_smoothing: float = setting(
        0.1, "The share of an attention decoder's target that is spread over all the tokens.",
        least=0, below=1)
    intermediate_weight: float = setting(
        0.3, "The share of the CTC loss that is taken at the middle block. 0 is plain CTC.",
        least=0, below=1)
    augment: tuple[str, ...] = setting(
        # They grow from zero: a new model that gets them all may never find the words.
        ("speed", "overload[p=0:0.15]", "pause[p=0:0.4]", "fade[p=0:0.4]", "room[p=0:0.4]",
         "noise[p=0:0.5]", "burst[p=0:0.3]", "line[p=0:0.2]", "specaugment[bands=0:3,rate=0:1]",
         "join[p=0:0.8]"),
        "Random changes to the audio, such as 'reverb[p=0.1]', or none.")
    augment_ramp: float | None = setting(
        None, "Epochs over which a value written a:b in --augment moves from a to b. By default, "
        "the whole run, and for a new model at least 600 steps.", above=0)
    splice: float | None = setting(
        None, "Make new sentences by cutting utterances between words and shuffling the pieces. "
        "This is the chance of each cut, and more and more of the steps are spliced. By default "
        "0.5 for under 10 hours, but 0 with --augment none, --init, --streaming or --pretrained.",
        least=0, below=1)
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
        10, "Steps between lines of metrics.jsonl.", least=1, free=True)
    valid_every: int | None = setting(
        None, "Steps between validations. By default, about 20 in a run.", least=1, free=True)
    save_every: int | None = setting(
        None, "Also save a checkpoint every N steps.", least=1, free=True)
    save_minutes: float = setting(
        5.0, "Minutes between checkpoints.", above=0, free=True)
    tensorboard: bool = setting(
        False, "Also write the metrics for TensorBoard.", free=True)
    dry_run: bool = setting(
        False, "Print what the run would do, read one batch, and stop.", free=True)
    # fmt: on

    def __new__(cls, *values: object, **named: object) -> "Config":
        """Remember which settings the caller gave, which override those of a checkpoint."""
        config = super().__new__(cls)
        vars(config)["named"] = named
        return config

    def __post_init__(self) -> None:
        for each in fields(self):
            object.__setattr__(self, each.name, check_value(each, getattr(self, each.name)))
        check_together(self)
        if self.streaming and not any(x.strip().startswith("chunks") for x in self.augment):
            # The effect `chunks` is what teaches a model to stream.
            entries = [each for each in self.augment if each != "none"]
            object.__setattr__(self, "augment", (*entries, "chunks[p=0.5]"))


class Settings(Config):
    """A `Config` whose choices have all been made, so that these are never None.

    Exactly one of `epochs` and `max_steps` is None. Any other None means off, or does not apply.
    """

    out: str
    tokens: str
    head: str
    layers: int
    width: int
    dropout: float
    batch_seconds: float
    optimizer: str
    lr: float
    freeze_steps: int
    warmup_steps: int
    augment_ramp: float
    splice: float
    valid_every: int


# The defaults that follow from the corpus.


def _fill_defaults(config: Config, **defaults: object) -> Config:
    """With these values, but only where the user has left the choice to us."""
    unset: dict[str, Any] = {
        name: value for name, value in defaults.items() if getattr(config, name) is None
    }
    return replace(config, **unset)


def choose_model_size(config: Config, hours: float, characters: int) -> Config:
    """Choose what follows from the size of the corpus: the model, the tokens and the batch."""
    if not config.pretrained:  # a pretrained model brings its own size and rates
        check_not_for_pretrained(config)
        fitting = next(name for name, preset in PRESETS.items() if hours < preset.under_hours)
        preset = PRESETS[config.preset or fitting]
        config = _fill_defaults(config, preset=fitting, layers=preset.layers, width=preset.width)
        config = _fill_defaults(config, optimizer="muon")
        layers, width = config.layers or 0, config.width or 0
        if layers <= PRESETS["little"].layers and width <= PRESETS["little"].width:
            config = _fill_defaults(config, dropout=0.0)  # on top of augmentation, it cost accuracy
        is_plain = not (config.init or config.streaming)
        is_spliced = is_plain and hours < 10 and "none" not in config.augment
        config = _fill_defaults(config, splice=0.5 if is_spliced else 0.0)
        lr = 7e-3 * 96 / max(width, 96)  # 0.0053 for tiny, 0.0013 for large
        if config.optimizer == "adamw":
            lr /= 2
        if config.init:  # a trained model needs only a nudge
            lr /= 3
        config = _fill_defaults(config, lr=float(f"{lr:.2g}"))
    config = _fill_defaults(config, dropout=0.1, head="ctc")

    # Pieces of words need enough text to be seen often, or the model learns each by heart.
    has_much_text = characters > 100_000
    config = _fill_defaults(config, tokens="bpe" if has_much_text or config.vocab_size else "char")
    if config.tokens == "bpe":
        vocab_size = next(size for size, most in _VOCAB_SIZES.items() if characters <= most)
        config = _fill_defaults(config, vocab_size=vocab_size)

    # A small corpus needs many steps, and a large one must keep eight GPUs busy.
    # This gives 32 s for an hour of speech, and 670 s for 100 hours.
    return _fill_defaults(config, batch_seconds=round(_clamp(32 * hours**0.66, 12, 3200)))


def choose_schedule(
    config: Config, hours: float, epoch_steps: int, resumes: bool = False
) -> Settings:
    """Choose what follows from the number of steps in an epoch: the length and the schedule."""
    usual_epochs = 32 if hours <= 100 else round(32 * (100 / hours) ** 0.35)  # 14 for 1,000 h
    usual_epochs = max(usual_epochs, math.ceil(1000 / epoch_steps))  # at least 1,000 steps
    if config.max_steps:
        epochs = config.max_steps / epoch_steps
    else:
        epochs = config.epochs or usual_epochs
        config = replace(config, epochs=int(epochs))
    if config.patience and epochs > 2 * usual_epochs and not resumes:
        # Such a length only means "no limit". Do not stretch the schedules out of reach.
        config = _fill_defaults(config, decay_epochs=usual_epochs)
    if config.decay_epochs:
        epochs = min(epochs, config.decay_epochs)

    steps = round(epochs * epoch_steps)
    is_new = not (config.init or config.pretrained)
    config = _fill_defaults(
        config,
        augment_ramp=max(epochs, _PLATEAU_STEPS / epoch_steps) if is_new else epochs,
        warmup_steps=min(_clamp(steps // 40, 100, 5000), steps // 10),
        freeze_steps=min(steps // 10, 500) if config.pretrained else None,
        valid_every=_clamp(steps // 20, 100, 5000),
    )
    return finalize_settings(config)


def finalize_settings(config: Config) -> Settings:
    """The same values, once `choose_model_size` and `choose_schedule` have left no choice open."""
    settings = Settings(**asdict(_fill_defaults(config, freeze_steps=0, splice=0.0)))
    assert all(getattr(settings, name) is not None for name in Settings.__annotations__)
    return settings


def plateau_steps(config: Settings) -> int:
    """A CTC model starts by saying nothing at all. That is healthy for about so many steps."""
    waiting_steps = config.freeze_steps + config.warmup_steps
    return waiting_steps + (3000 if config.pretrained else _PLATEAU_STEPS)


def first_splice_step(config: Settings) -> float:
    """From this step on, the model knows where the words are, so they can be shuffled."""
    return plateau_steps(config) if config.splice else math.inf


def _clamp(value: float, least: float, most: float) -> float:
    return min(max(value, least), most)
