"""Every setting of a run, in one dataclass. The flags, `--help` and `--config` are made from it.

A setting left at None is derived from the corpus and the model at the first start, printed, and
then fixed for the run. Try: python train.py --help
"""

import argparse
import json
import math
import tomllib
import typing
from dataclasses import Field, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from console import Parser, UserError, nearest

FORMAT = 1  # of a run folder and its checkpoints


class Preset(NamedTuple):
    layers: int
    width: int
    subsampling: int
    under_hours: float  # the default for a corpus smaller than this


PRESETS = {
    "tiny": Preset(layers=4, width=112, subsampling=4, under_hours=10),
    "small": Preset(layers=8, width=256, subsampling=8, under_hours=200),
    "medium": Preset(layers=12, width=320, subsampling=8, under_hours=800),
    "large": Preset(layers=19, width=512, subsampling=8, under_hours=math.inf),
}
_PIECES = {128: 1e6, 256: 3e6, 512: 2e7, 1024: math.inf}  # for up to so many characters of text
DEMO = {"layers": 3, "width": 64, "epochs": 8, "batch_seconds": 16.0}


def _setting(default: Any, help: str, **rules: Any) -> Any:
    """Rules: `choices`, `least`, `above`, `below`, and `free` if a resumed run may change it."""
    return field(default=default, metadata={"help": help, **rules})


@dataclass(frozen=True)
class Config:
    # Data. The corpus is known by its content, so its paths are free to change.
    train: tuple[str, ...] = _setting((), "manifests or folders; none: the demo", free=True)
    valid: tuple[str, ...] = _setting((), "validation data; none: held out of train", free=True)
    out: str | None = _setting(None, "the run folder; the same command resumes it", free=True)
    data_root: str | None = _setting(None, "audio paths start here, not at the manifest", free=True)
    min_seconds: float = _setting(0.1, "leave shorter rows out of training", least=0)
    max_seconds: float = _setting(60.0, "leave longer rows out of training", above=0, below=1800)
    shard_window: int | None = _setting(None, "shuffle within N tars at a time", least=1)

    # Text
    normalize: str = _setting("on", "off keeps case and punctuation", choices=("on", "off"))
    keep_chars: str = _setting("", "characters that normalisation must not remove")
    tokens: str | None = _setting(None, "char for little text, else bpe", choices=("char", "bpe"))
    vocab_size: int | None = _setting(None, "BPE pieces; by the text's size", least=1, below=65536)

    # Model
    preset: str | None = _setting(None, "the size; by the hours of audio", choices=tuple(PRESETS))
    encoder: str = _setting("conformer", "conformer, transformer or your own entry in model.BLOCKS")
    layers: int | None = _setting(None, "blocks; by the preset", least=1, below=256)
    width: int | None = _setting(None, "a multiple of 8; by the preset", least=8, below=8192)
    subsampling: int | None = _setting(None, "10 ms frames in an output frame", choices=(2, 4, 8))
    head: str = _setting(
        "ctc", "the others train beside CTC", choices=("ctc", "attention", "transducer")
    )
    dropout: float = _setting(0.1, "on the output of each branch of a block", least=0, below=1)
    pretrained: str | None = _setting(None, "a wav2vec2, HuBERT or WavLM: its hub name or folder")
    init: str | None = _setting(None, "fine-tune the model of this run or checkpoint")
    resume_from: str | None = _setting(None, "go on from here with changed settings", free=True)

    # Optimisation
    epochs: int | None = _setting(None, "passes over the corpus; by its size", least=1)
    max_steps: int | None = _setting(None, "the length in updates, in place of epochs", least=1)
    patience: int | None = _setting(
        None, "stop after N validations with no gain", least=1, free=True
    )
    batch_seconds: float | None = _setting(None, "audio in an update, over all GPUs", above=0)
    optimizer: str | None = _setting(
        None, "for the blocks; muon, or adamw if pretrained", choices=("muon", "adamw")
    )
    lr: float | None = _setting(None, "the peak learning rate; by the model's width", above=0)
    encoder_lr: float | None = _setting(None, "the same for a pretrained encoder", above=0)
    freeze_steps: int | None = _setting(None, "updates before a pretrained encoder learns", least=0)
    warmup_steps: int | None = _setting(None, "updates to reach the peak rate", least=0)
    decay_epochs: float | None = _setting(None, "the rate is lowest here; the run's end", above=0)
    augment: tuple[str, ...] = _setting(("speed", "specaugment"), "entries, or none")
    augment_ramp: float | None = _setting(None, "epochs in which a:b goes from a to b", above=0)
    seed: int = _setting(0, "for weights, batches, augmentation, dropout", least=0, below=2**32)
    precision: str = _setting("auto", "mixed on a GPU", choices=("auto", "fp32", "bf16", "fp16"))

    # The machine. These change the speed, and the losses only by rounding and dropout's masks.
    device: str | None = _setting(None, "cuda if any", choices=("cpu", "cuda", "mps"), free=True)
    micro_seconds: float | None = _setting(
        None, "audio on one GPU at once; tried", above=0, free=True
    )
    compile: str = _setting(
        "auto", "the blocks; auto: in a long GPU run", choices=("auto", "on", "off"), free=True
    )
    workers: int | None = _setting(None, "reading processes a rank; by cores", least=0, free=True)

    # Reporting
    log_every: int = _setting(10, "updates between lines of metrics.jsonl", least=1, free=True)
    valid_every: int | None = _setting(None, "updates between validations", least=1, free=True)
    save_every: int | None = _setting(None, "also save every N updates", least=1, free=True)
    save_minutes: float = _setting(5.0, "minutes between checkpoints", above=0, free=True)
    tensorboard: bool = _setting(False, "also write the metrics for TensorBoard", free=True)
    dry_run: bool = _setting(False, "index, plan, summarise, read one batch, stop", free=True)

    def __post_init__(self) -> None:
        for setting in fields(self):
            object.__setattr__(self, setting.name, _checked(setting, getattr(self, setting.name)))
        if self.epochs and self.max_steps:
            raise UserError("--epochs and --max-steps both set the run's length. Give only one.")
        if self.width and self.width % 8:
            raise UserError(f"--width must be a multiple of 8. Try {round(self.width / 8) * 8}.")
        if self.min_seconds > self.max_seconds:
            raise UserError("--min-seconds is above --max-seconds, which leaves no rows. Lower it.")


def plateau_steps(config: Config) -> int:
    """CTC starts by saying nothing, and that is healthy for about so many updates."""
    waits = (config.warmup_steps or 0) + (config.freeze_steps or 0)
    return waits + (3000 if config.pretrained else 600)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _kind(setting: Field) -> Any:
    return (typing.get_args(setting.type) or [setting.type])[0]


def _checked(setting: Field, value: Any) -> Any:
    """The value as its field's type, from a flag's text or from a file's number."""
    if value is None and setting.default is None:
        return None
    name, rules = flag(setting.name), setting.metadata
    kind = _kind(setting)
    if isinstance(setting.default, tuple):
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_converted(name, kind, item) for item in items)
    value = _converted(name, kind, value)
    if "choices" in rules and value not in rules["choices"]:
        hint = nearest(str(value), map(str, rules["choices"]))
        raise UserError(f"{name} cannot be {value}. {hint}")
    if "least" in rules and value < rules["least"]:
        raise UserError(f"{name} cannot be {value}. The least is {rules['least']}.")
    if "above" in rules and value <= rules["above"]:
        raise UserError(f"{name} cannot be {value}. It must be above {rules['above']}.")
    if "below" in rules and value >= rules["below"]:
        raise UserError(f"{name} cannot be {value}. It must be below {rules['below']}.")
    return value


def _converted(name: str, kind: Any, value: Any) -> Any:
    if kind in (int, float) and type(value) in (int, float, str):
        try:
            number = float(value)
            if math.isfinite(number) and kind(number) == number:
                return kind(number)
        except (ValueError, OverflowError):
            pass
    elif type(value) is kind:
        return value
    wanted = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}[kind]
    raise UserError(f"{name} takes {wanted}, not {value!r}.")


def _read_file(path: Path) -> dict[str, Any]:
    """Settings from TOML, or from JSON such as a run's own config.json."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
        found = json.loads(text) if text.lstrip().startswith("{") else tomllib.loads(text)
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: {error}. --config takes a TOML or JSON file in UTF-8.") from None
    settings = {key.replace("-", "_"): value for key, value in found.items() if key != "format"}
    known = {setting.name: setting for setting in fields(Config)}
    try:
        for key in settings:
            if key not in known:
                raise UserError(f"there is no setting {key}. {nearest(key, known)}")
        return {key: _checked(known[key], value) for key, value in settings.items()}
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def parse(argv: list[str]) -> dict[str, Any]:
    """Only the settings that the user gave, checked: those of `--config`, then the flags."""
    parser = Parser(
        "train.py", description="Train a recogniser.", argument_default=argparse.SUPPRESS
    )
    parser.add_argument("--config", metavar="FILE", help="TOML or JSON settings; flags override it")
    for setting in fields(Config):
        default, rules = setting.default, setting.metadata
        shown = " ".join(default) if isinstance(default, tuple) else default
        help = rules["help"] + (f" (default: {shown})" if shown else "")
        choices = "|".join(map(str, rules.get("choices", ())))
        options: dict[str, Any] = {"metavar": choices or {int: "N", float: "X"}.get(_kind(setting))}
        if isinstance(default, tuple):
            options = {"nargs": "+", "action": "extend"}
        elif isinstance(default, bool):
            options = {"action": "store_true"}
        parser.add_argument(flag(setting.name), help=help, **options)
    flags = vars(parser.read(argv))
    given = overridden(_read_file(Path(flags.pop("config"))) if "config" in flags else {}, flags)
    config = Config(**given)
    return {name: getattr(config, name) for name in given if given[name] is not None}


def overridden(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`base` with `changes`, in which either way to give the length replaces both."""
    if changes.get("epochs") or changes.get("max_steps"):
        base = {name: value for name, value in base.items() if name not in ("epochs", "max_steps")}
    return base | changes


def _filled(config: Config, **defaults: Any) -> Config:
    return replace(config, **{k: v for k, v in defaults.items() if getattr(config, k) is None})


def sized(config: Config, hours: float, characters: int) -> Config:
    """Fill in the defaults that follow from the size of the corpus."""
    if config.pretrained:  # as in fine-tuning recipes. Its width is known by now.
        tokens = "bpe" if config.vocab_size else "char"
        encoder_lr = 1e-4 if (config.width or 0) < 1024 else 5e-5
        config = _filled(config, tokens=tokens, optimizer="adamw", lr=3e-3, encoder_lr=encoder_lr)
    else:
        fitting = next(name for name, preset in PRESETS.items() if hours < preset.under_hours)
        layers, width, _, _ = PRESETS[config.preset or fitting]
        config = _filled(config, preset=fitting, layers=layers, width=width, optimizer="muon")
    # Pieces need enough text to be seen often, or the model learns each by heart.
    tokens = config.tokens or ("bpe" if config.vocab_size or characters > 100_000 else "char")
    pieces = next(count for count, most in _PIECES.items() if characters <= most)
    lr = 7e-3 * (96 / max(config.width or 0, 96)) * (1 if config.optimizer == "muon" else 0.5)
    return _filled(
        config,
        tokens=tokens,
        vocab_size=pieces if tokens == "bpe" else None,
        lr=float(f"{lr / 3 if config.init else lr:.2g}"),
        # A small corpus needs many updates, and a large one must keep eight GPUs busy.
        batch_seconds=round(min(max(32 * hours**0.66, 12), 3200)),
    )


def scheduled(config: Config, hours: float, epoch_updates: int) -> Config:
    """Fill in the defaults that follow from the number of updates in an epoch."""
    usual = max(round(32 * min(1, 100 / hours) ** 0.35), math.ceil(1000 / epoch_updates))
    if not config.max_steps:
        config = _filled(config, epochs=usual)
    epochs = config.epochs or (config.max_steps or 0) / epoch_updates
    if config.patience and epochs > 2 * usual and config.augment_ramp is None:
        # Such a length only means "no limit". Do not stretch the schedules out of reach.
        config = _filled(config, decay_epochs=usual)
    epochs = min(epochs, config.decay_epochs or math.inf)
    updates = round(epochs * epoch_updates)
    return _filled(
        config,
        augment_ramp=epochs,
        warmup_steps=min(max(updates // 40, 100), updates // 10, 5000),
        freeze_steps=min(updates // 10, 500) if config.pretrained else None,
        valid_every=min(max(updates // 20, 100), 5000),
    )
