"""Every setting of a run, in one dataclass. The flags, `--help` and `--config` are made from it.

`Config` is what the user asked for, where None means "choose for me". At a run's first start,
`sized` and `scheduled` make those choices from the corpus. The result is a `Settings`, which is
printed and then stays fixed.

New to speech? The model hears audio as frames, one every 10 ms, and writes text as tokens, which
are letters or pieces of words. It learns by CTC, a loss that needs no timings, thanks to an extra
"blank" token that writes nothing. `model.py` explains that, and docs/tour.md has pictures.
An utterance is one clip with its transcript, and a manifest lists them, one on a line. The model is
an encoder, which is a stack of blocks, and a head, which is the layer that scores the tokens.

Try: python train.py --help
"""

import argparse
import json
import math
import os
import tomllib
from dataclasses import Field, asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

from console import Parser, UserError, expanded, nearest, read_text, within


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
_PLATEAU_UPDATES = 600  # a new model may take so many to find its first words


def setting(default: Any, help: str, **rules: object) -> Any:
    """Rules: `choices`, `least`, `above`, `below`; `free` if a resume may change it."""
    return field(default=default, metadata={"help": help, **rules})


@dataclass(frozen=True)
class Config:
    """Each field has its default, its help and its limits. A new field is a new flag.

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
        "speech", "What the features are normalised over. utterance counts the pauses too.",
        choices=("speech", "utterance"))
    head: str | None = setting(
        None, "CTC alone, or a second decoder that trains beside it. By default ctc, or the "
        "published decoder of --pretrained, if that knows the language.", choices=HEADS)
    streaming: bool = setting(
        False, "Train one model for live speech and for whole files.")
    dropout: float | None = setting(
        None, "The share of each layer's output that training drops. By default 0.1, or 0 for a "
        "model no larger than the little preset.", least=0, below=1)
    pretrained: str | None = setting(
        None, "Start from a published Parakeet, Whisper or wav2vec2 model: its hub name or folder.")
    language: str | None = setting(
        None, "For the decoder of --pretrained: an ISO 639-1 code, such as fr. By default, it is "
        "found from the corpus.")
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
        None, "Passes over the corpus. By default 32: more for a tiny one, and fewer for a large "
        "one.", least=1)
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
        None, "The peak learning rate of all pretrained weights.", above=0)
    freeze_steps: int | None = setting(
        None, "Updates in which a pretrained encoder waits, while the new head learns.", least=0)
    warmup_steps: int | None = setting(
        None, "Updates over which the learning rate rises to its peak.", least=0)
    decay_epochs: float | None = setting(
        None, "The epoch by which the learning rate has fallen. By default, the last.", above=0)
    intermediate_weight: float = setting(
        0.3, "The share of the CTC loss that is taken at the middle block. 0 is plain CTC.",
        least=0, below=1)
    augment: tuple[str, ...] = setting(
        # They grow from nothing: a new model that hears them all may never find the words.
        ("speed", "overload[p=0:0.15]", "music[p=0:0.08]", "pause[p=0:0.4]", "fade[p=0:0.4]",
         "room[p=0:0.4]", "noise[p=0:0.5]", "line[p=0:0.2]", "specaugment[bands=0:3,rate=0:1]",
         "join[p=0:0.8]"),
        "Random changes to the audio, such as 'reverb[p=0.1]', or none.")
    augment_ramp: float | None = setting(
        None, "Epochs over which a value written a:b in --augment moves from a to b. By default, "
        "the whole run, and for a new model at least 600 updates.", above=0)
    splice: float | None = setting(
        None, "The chance that training cuts an utterance before a word. The pieces are shuffled "
        "into a new sentence. By default 0.5 for under 10 hours, but 0 with --init, --head, "
        "--streaming or --pretrained.", least=0, below=1)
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
        for each in fields(self):
            object.__setattr__(self, each.name, _checked(each, getattr(self, each.name)))
        if self.epochs and self.max_steps:
            raise UserError("--epochs and --max-steps both set the run's length. Give only one.")
        if self.width and self.width % 8:
            raise UserError(f"--width must be a multiple of 8. Try {round(self.width / 8) * 8}.")
        if self.mel_norm == "utterance" and (self.streaming or self.pretrained):
            raise UserError("this encoder has features of its own. Leave --mel-norm out.")
        if self.streaming and self.pretrained:
            raise UserError("a pretrained encoder hears whole utterances. Leave --streaming out.")
        if self.splice and (self.streaming or self.pretrained):  # whose words may come out late
            raise UserError("--splice is not for a streaming or pretrained model. Give --splice 0.")
        if self.streaming and not any(x.strip().startswith("chunks") for x in self.augment):
            entries = [each for each in self.augment if each != "none"]  # or it could not stream
            object.__setattr__(self, "augment", (*entries, "chunks[p=0.5]"))
        if self.min_seconds > self.max_seconds:
            raise UserError("--min-seconds is above --max-seconds, which leaves no rows. Lower it.")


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


def _filled(config: Config, **defaults: object) -> Config:
    """With these values, but only where the user has left the choice to us."""
    unset: dict[str, Any] = {
        name: value for name, value in defaults.items() if getattr(config, name) is None
    }
    return replace(config, **unset)


def sized(config: Config, hours: float, characters: int) -> Config:
    """Choose what follows from the size of the corpus: the model, the tokens and the batch."""
    if not config.pretrained:  # a pretrained model brings its own size and rates
        for name in "encoder_lr", "freeze_steps", "train_layers", "language":
            if getattr(config, name) not in (None, 0):
                raise UserError(f"{flag(name)} is for --pretrained. Leave it out.")
        if "published" in (config.tokens, config.head):
            raise UserError("a published head or its tokens need --pretrained. Leave them out.")
        fitting = next(name for name, preset in PRESETS.items() if hours < preset.under_hours)
        preset = PRESETS[config.preset or fitting]
        config = _filled(config, preset=fitting, layers=preset.layers, width=preset.width)
        config = _filled(config, optimizer="muon")
        layers, width = config.layers or 0, config.width or 0
        if layers <= PRESETS["little"].layers and width <= PRESETS["little"].width:
            config = _filled(config, dropout=0.0)  # on top of augmentation, it cost accuracy
        is_plain = config.head in (None, "ctc") and not (config.init or config.streaming)
        is_spliced = is_plain and hours < 10 and "none" not in config.augment
        config = _filled(config, splice=0.5 if is_spliced else 0.0)
        lr = 7e-3 * 96 / max(width, 96)  # 0.0053 for tiny, 0.0013 for large
        if config.optimizer == "adamw":
            lr /= 2
        if config.init:  # a trained model needs only a nudge
            lr /= 3
        config = _filled(config, lr=float(f"{lr:.2g}"))
    config = _filled(config, dropout=0.1, head="ctc")

    # Pieces of words need enough text to be seen often, or the model learns each by heart.
    has_much_text = characters > 100_000
    config = _filled(config, tokens="bpe" if has_much_text or config.vocab_size else "char")
    if config.tokens == "bpe":
        vocab_size = next(size for size, most in _VOCAB_SIZES.items() if characters <= most)
        config = _filled(config, vocab_size=vocab_size)

    # A small corpus needs many updates, and a large one must keep eight GPUs busy.
    # This gives 32 s for an hour of speech, and 670 s for 100 hours.
    return _filled(config, batch_seconds=round(_clamped(32 * hours**0.66, 12, 3200)))


def scheduled(config: Config, hours: float, epoch_updates: int, is_resumed: bool = False) -> Config:
    """Choose what follows from the number of updates in an epoch: the length and the schedule."""
    usual_epochs = 32 if hours <= 100 else round(32 * (100 / hours) ** 0.35)  # 14 for 1,000 h
    usual_epochs = max(usual_epochs, math.ceil(1000 / epoch_updates))  # at least 1,000 updates
    if config.max_steps:
        epochs = config.max_steps / epoch_updates
    else:
        epochs = config.epochs or usual_epochs
        config = replace(config, epochs=int(epochs))
    if config.patience and epochs > 2 * usual_epochs and not is_resumed:
        # Such a length only means "no limit". Do not stretch the schedules out of reach.
        config = _filled(config, decay_epochs=usual_epochs)
    if config.decay_epochs:
        epochs = min(epochs, config.decay_epochs)

    updates = round(epochs * epoch_updates)
    is_new = not (config.init or config.pretrained)
    return _filled(
        config,
        augment_ramp=max(epochs, is_new * _PLATEAU_UPDATES / epoch_updates),
        warmup_steps=min(_clamped(updates // 40, 100, 5000), updates // 10),
        freeze_steps=min(updates // 10, 500) if config.pretrained else None,
        valid_every=_clamped(updates // 20, 100, 5000),
    )


def settled(config: Config) -> Settings:
    """The same values, once `sized` and `scheduled` have left no choice open."""
    settings = Settings(**asdict(_filled(config, freeze_steps=0, splice=0.0)))
    assert all(getattr(settings, name) is not None for name in Settings.__annotations__)
    return settings


def plateau_steps(config: Settings) -> int:
    """A CTC model starts by saying nothing at all. That is healthy for about so many updates."""
    return (
        config.freeze_steps
        + config.warmup_steps
        + (3000 if config.pretrained else _PLATEAU_UPDATES)
    )


def splicing_step(config: Settings) -> float:
    """From this update on, the model can find a row's words, so they can be put in a new order."""
    return plateau_steps(config) if config.splice else math.inf


def _clamped(value: float, least: float, most: float) -> float:
    return min(max(value, least), most)


# From flags and files to a `Config`. A first reading can stop here.


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _kind(setting: Field) -> Any:
    return (get_args(setting.type) or [setting.type])[0]


def _checked(setting: Field, value: Any) -> Any:
    """From a flag's text or a file's value to the field's type, within its limits."""
    name, kind, rules = flag(setting.name), _kind(setting), setting.metadata
    if value is None and setting.default is None:
        return None
    if isinstance(setting.default, tuple):
        return tuple(map(str, value if isinstance(value, list | tuple) else [value]))
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    try:
        typed = kind(float(str(value))) if kind in (int, float) else value
        if type(typed) is not kind or (kind in (int, float) and typed - float(value) != 0):
            raise ValueError  # such as 2.5 for a whole number, or an infinity
    except (ValueError, TypeError, OverflowError):
        wanted = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}
        raise UserError(f"{name} takes {wanted[kind]}, not {value!r}.") from None
    if "choices" in rules and typed not in rules["choices"]:
        hint = nearest(str(typed), map(str, rules["choices"]))
        raise UserError(f"{name} cannot be {typed}. {hint}")
    if "least" in rules and typed < rules["least"]:
        raise UserError(f"{name} cannot be {typed}. The least is {rules['least']}.")
    if "above" in rules and typed <= rules["above"]:
        raise UserError(f"{name} cannot be {typed}. It must be above {rules['above']}.")
    if "below" in rules and typed >= rules["below"]:
        raise UserError(f"{name} cannot be {typed}. It must be below {rules['below']}.")
    return typed


def overridden(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`base` with `changes`. A new length or preset replaces the old, however that was given."""
    replaced: list[str] = []
    if changes.get("epochs") or changes.get("max_steps"):
        replaced += "epochs", "max_steps"
    if changes.get("preset") not in (None, base.get("preset")):
        replaced += "layers", "width", "subsampling"
        if "format" in base:  # a run's own config.json, in which these followed from the size
            replaced += "lr", "dropout"
    if base.get("splice") and (changes.get("streaming") or "none" in changes.get("augment", ())):
        replaced.append("splice")
    return {name: value for name, value in base.items() if name not in replaced} | changes


def _from_file(path: Path) -> dict[str, Any]:
    """Settings from TOML, or from JSON such as a run's own config.json."""
    try:
        text = read_text(path, 1_000_000)
        found = json.loads(text) if text.lstrip().startswith("{") else tomllib.loads(text)
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: {error}. --config takes a TOML or JSON file.") from None
    found = {key.replace("-", "_"): value for key, value in found.items()}
    known = {each.name: each for each in fields(Config)}
    try:
        for key in found.keys() - {"format", "code"}:
            if key not in known:
                raise UserError(f"there is no setting {key}. {nearest(key, known)}")
            _checked(known[key], found[key])
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return found


def _from_flags(argv: list[str]) -> dict[str, Any]:
    about = "Train a recogniser."
    parser = Parser("train.py", description=about, argument_default=argparse.SUPPRESS)
    about = "Read settings from TOML or JSON. Flags override them."
    parser.add_argument("--config", metavar="FILE", type=Path, help=about)
    for each in fields(Config):
        shown = " ".join(each.default) if isinstance(each.default, tuple) else each.default
        about = each.metadata["help"] + (f" Default: {shown}." if shown else "")
        choices = "|".join(map(str, each.metadata.get("choices", ())))
        options: dict[str, Any] = {"metavar": choices or {int: "N", float: "X"}.get(_kind(each))}
        if isinstance(each.default, tuple):
            options = {"nargs": "+", "action": "extend"}
        elif isinstance(each.default, bool):
            options = {"action": "store_true"}
        parser.add_argument(flag(each.name), help=about, **options)
    flags = vars(parser.read(argv))
    return overridden(_from_file(flags.pop("config")), flags) if "config" in flags else flags


def parse(command: list[str] | Config) -> dict[str, Any]:
    """Only the settings that were asked for: by flags, or by a `Config` unlike the default."""
    if isinstance(command, Config):
        given = {name: x for name, x in asdict(command).items() if x != getattr(Config, name)}
    else:
        given = _from_flags(command)
    config = Config(**{name: x for name, x in given.items() if name not in ("format", "code")})
    asked = {name: x for name, x in asdict(config).items() if name in given and x is not None}
    for name in asked.keys() & {"train", "valid"}:  # a run's config then serves from any folder
        asked[name] = tuple(os.path.abspath(expanded(path)) for path in asked[name])
    for name in filter(asked.get, ["data_root", "text_rules"]):
        asked[name] = os.path.abspath(expanded(asked[name]))
    return asked


# The flags of decode.py, which are here so that its --help need not wait for torch.

USUAL_BEAM = 16
USUAL_LM_WEIGHT, BONUS_PER_WEIGHT = 0.15, 3.0  # with nothing to tune on: more harms a good model


def recognising_flags(script: str, about: str) -> Parser:
    """What every command that turns speech into text takes. `decode.load` has the same options."""
    parser = Parser(script, description=about)
    add = parser.add_argument
    add("run", help="a run folder, a checkpoint, or a published model's hub name or folder")
    about = "the head to use (default: ctc, or a published decoder where that is the better one)"
    add("--mode", choices=HEADS, help=about)
    about = "for a published decoder, such as fr (default: the run's, or else it is detected)"
    add("--language", metavar="CODE", help=about)
    about = f"hypotheses to keep (default: greedy search, or {USUAL_BEAM} where a beam is needed)"
    add("--beam", type=within(int, 1, 10_000), metavar="N", help=about)
    add("--lm", type=Path, metavar="ARPA", help="an n-gram language model: plain, .gz or .xz")
    about = f"of its log-probability (default: tuned on the run's rows, or {USUAL_LM_WEIGHT})"
    add("--lm-weight", type=within(float, 0, 100), metavar="X", help=about)
    about = f"added for each word (default: tuned too, or {BONUS_PER_WEIGHT:g} times the weight)"
    add("--word-bonus", type=within(float, -100, 100), metavar="X", help=about)
    about = "taken from each blank, so that fewer sounds are passed over (default: tuned too, or 0)"
    add("--blank-penalty", type=within(float, 0, 100), metavar="X", help=about)
    add("--lexicon", choices=("on", "off"), help="keep to its words (default: tuned too, or off)")
    add("--hotwords", type=Path, metavar="FILE", help="words or phrases to favour, one on a line")
    about = "for a --streaming model: hear this much at a time, as a live listener would"
    add("--chunk-ms", type=within(int, 20, 10_000), metavar="N", help=about)
    add("--device", choices=("cpu", "cuda", "mps"), help="cuda if there is one")
    about = "the tiers of ELAN and Praat files that hold the speech"
    add("--tier", nargs="+", action="extend", default=[], metavar="NAME", help=about)
    add("--overwrite", action="store_true", help="replace outputs that someone has changed")
    return parser


def decode_flags(argv: list[str]) -> argparse.Namespace:
    parser = recognising_flags("decode.py", "Score a model on a manifest.")
    add = parser.add_argument
    add("manifest", nargs="+", help="a manifest, a corpus folder, or several")
    add("--data-root", metavar="DIR", help="audio paths start here, not at the manifest")
    add("--output", type=Path, metavar="FILE.jsonl", help="write the rows with their results")
    add("--against", type=Path, metavar="FILE.jsonl", help="compare with another system's --output")
    add("--by", metavar="COLUMN", help="give the rates for each value of this column")
    add("--nbest", type=within(int, 1, 10_000), metavar="N", help="add the N best to --output")
    add("--tune", action="store_true", help="find the LM's weights on these rows instead")
    add("--row", type=within(int, 1, 2**31), metavar="N", help="score only the Nth row")
    add("--plot", type=Path, metavar="FILE.png", help="draw the first row's CTC peaks and beam")
    args = parser.read(argv)
    if args.tune and not args.lm:
        raise UserError("--tune finds the weights of a language model. Give one with --lm.")
    if args.tune:
        args.lm_weight = USUAL_LM_WEIGHT  # any value, so that the run's own rows are not tried
    if args.against and args.row:
        raise UserError("--against compares whole manifests. Leave --row out.")
    if args.nbest and not args.output:
        raise UserError("--nbest writes its texts into the rows of --output. Give that file.")
    if (args.nbest or 0) > (args.beam or math.inf):
        raise UserError(f"--nbest {args.nbest} needs a --beam at least as wide. Raise it.")
    if args.plot:
        args.mode = args.mode or "ctc"
    if args.nbest:
        args.beam = args.beam or max(args.nbest, USUAL_BEAM)
    return args
