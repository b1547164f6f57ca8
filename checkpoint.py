"""Saving and loading. A checkpoint is complete in itself, and holds no code.

`best.pt` has the format's version, the config, the tokenizer with its normalisation, and the
averaged weights. `last.pt`, and `previous.pt` before it, add `training`: the raw weights, the
optimizers and the position.
"""

import pickle
import re
import shutil
import unicodedata
import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

import torch

from audio import SAMPLE_RATE
from config import FORMAT, Config, Settings, settled
from console import UserError, nearest, warn
from model import BLOCKS, AnyEncoder, Decoder, Encoder, Model, UtteranceEncoder
from runtime import files, texts
from text import Normalizer, Tokenizer

BEST, LAST, PREVIOUS = "best.pt", "last.pt", "previous.pt"
_MOST_RULE_BYTES = 1_000_000


class Damaged(UserError):
    """The file cannot be read as a checkpoint."""


class Resumable(TypedDict):
    """What it takes to go on training, beyond what decoding needs."""

    weights: dict[str, torch.Tensor]  # as the optimizers left them
    optimizers: list[dict[str, Any]]
    scaler: dict[str, Any]
    progress: dict[str, Any]
    given: dict[str, Any]  # the settings that the user asked for
    train: dict[str, str]  # what each corpus is known by
    valid: dict[str, str]
    machine: str
    most_rows: list[int]
    # Since format 2: the rows of the corpus that are held out, and those of them that validate.
    split: NotRequired[dict[str, torch.Tensor]]


@dataclass
class Checkpoint:
    config: Settings
    tokenizer: Tokenizer
    weights: dict[str, torch.Tensor]  # the moving average
    layout: dict[str, Any] | None  # of a pretrained encoder
    usual_seconds: float  # few of the utterances that it learnt from were longer
    training: Resumable | None = None


class Trained(NamedTuple):
    """What decoding needs."""

    model: Model
    tokenizer: Tokenizer
    head: str = "ctc"
    usual_seconds: float = 20.0

    @property
    def device(self) -> torch.device:
        return self.model.head.weight.device

    @property
    def frame_seconds(self) -> float:
        return self.model.encoder.framing.hop_samples / SAMPLE_RATE


def _read_rules(path: Path) -> tuple[tuple[str, str], ...]:
    rules: dict[str, str] = {}
    if not path.is_file():
        raise UserError(f"there is no file {path}. Give --text-rules a text file.")
    for number, line in enumerate(texts.whole(path, _MOST_RULE_BYTES).split("\n"), 1):
        if not line.strip(" \t"):
            continue
        # An editor may have taken the tab from the end of a line that puts nothing.
        find, _, put = unicodedata.normalize("NFC", line).rstrip("\t").partition("\t")
        if not find or "\t" in put or ("\t" not in line and " " in find):
            raise UserError(f"{path}:{number}: write what to find, one tab, and what to put.")
        if rules.setdefault(find, put) != put:
            raise UserError(f"{path}:{number}: an earlier line has {find} too. Keep only one.")
    return tuple(rules.items())


def normalizer(config: Config) -> Normalizer:
    rules = _read_rules(files.expanded(config.text_rules)) if config.text_rules else ()
    return Normalizer(config.normalize == "on", config.keep_chars, rules)


def check_encoder(config: Config) -> None:
    if config.encoder not in BLOCKS:
        hint = nearest(config.encoder, BLOCKS)
        raise UserError(f"the encoder {config.encoder} is not in model.BLOCKS. {hint}")


def build_model(config: Config, tokenizer: Tokenizer, layout: dict[str, Any] | None) -> Model:
    """An untrained model. `layout` describes a pretrained encoder."""
    check_encoder(config)
    assert config.layers and config.width and config.dropout is not None, "sized chooses these"
    encoder: AnyEncoder
    if layout:
        from extras.pretrained import published

        encoder = published.encoder(layout, config)
    else:
        assert config.subsampling
        size = config.layers, config.width, config.subsampling
        if config.streaming:
            from extras.streaming.encoder import StreamingEncoder

            encoder = StreamingEncoder(config.encoder, *size, config.dropout)
        elif config.mel_norm == "utterance":
            encoder = UtteranceEncoder(config.encoder, *size, config.dropout)
        else:
            encoder = Encoder(config.encoder, *size, config.dropout)

    decoder: Decoder | None = None
    if config.head == "attention":
        from extras.heads.attention import AttentionDecoder

        layers = min(max(config.layers // 3, 2), 6)
        decoder = AttentionDecoder(len(tokenizer), config.width, layers, config.dropout)
    elif config.head == "transducer":
        from extras.heads.transducer import Transducer

        decoder = Transducer(len(tokenizer), config.width, config.dropout)
    return Model(encoder, len(tokenizer), decoder)


def save(checkpoint: Checkpoint, path: Path) -> None:
    """Write atomically. What `last.pt` was becomes `previous.pt`."""
    raw = checkpoint.training["weights"] if checkpoint.training else {}
    if not all(weight.isfinite().all() for weight in [*checkpoint.weights.values(), *raw.values()]):
        warn(f"the weights are not finite, so {path} stays as it was.")
        return
    contents = {
        "format": FORMAT,
        "config": asdict(checkpoint.config),
        "tokenizer": checkpoint.tokenizer.model,
        "normalizer": asdict(checkpoint.tokenizer.normalize),
        "weights": checkpoint.weights,
        "layout": checkpoint.layout,
        "usual_seconds": checkpoint.usual_seconds,
        "training": checkpoint.training,
    }
    with files.replacing(path, path.with_name(PREVIOUS) if path.name == LAST else None) as file:
        torch.save(contents, file)


def _load_file(path: Path) -> Checkpoint:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not check the sums that torch.save writes
                raise zipfile.BadZipFile
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        contents = None  # it holds code, which is never run
    except (FileNotFoundError, PermissionError):
        raise
    except Exception:  # damage takes many forms
        remedy = "Use another from the run" if path.suffix == ".pt" else "The model comes first"
        raise Damaged(f"{path} is damaged, or is no checkpoint. {remedy}.") from None
    if not (isinstance(contents, dict) and {"format", "tokenizer"} <= contents.keys()):
        raise UserError(f"{path} is not a plainasr checkpoint. Give a run folder or its {BEST}.")
    if contents["format"] > FORMAT:
        raise UserError(
            f"{path} has format {contents['format']}, from a later plainasr. Update this one."
        )
    if contents["format"] == 1 and not contents["layout"]:
        contents["config"]["mel_norm"] = "utterance"
    config = settled(Config(**contents["config"]))
    as_in_format_1 = {"enabled": config.normalize == "on", "keep": config.keep_chars, "version": 1}
    normalize = Normalizer(**contents.get("normalizer", as_in_format_1))
    tokenizer = Tokenizer(contents["tokenizer"], normalize)
    if config.tokens == "published":
        from extras.pretrained.alphabet import Alphabet

        tokenizer = Alphabet(contents["tokenizer"], normalize)
    rest = (contents[name] for name in ("weights", "layout", "usual_seconds", "training"))
    return Checkpoint(config, tokenizer, *rest)


def first_whole(paths: list[Path]) -> tuple[Checkpoint, Path] | None:
    """The first of these that is there and undamaged. None if none is there."""
    present = [path for path in paths if path.is_file()]
    for path, fallback in zip(present, present[1:], strict=False):
        try:
            return _load_file(path), path
        except Damaged:
            warn(f"{path} is damaged. Trying {fallback.name} instead.")
    return (_load_file(present[-1]), present[-1]) if present else None


def load(run: str | Path, names: tuple[str, ...] = (BEST, LAST, PREVIOUS)) -> Checkpoint:
    """A checkpoint, or the first of `names` that a run folder can give."""
    run = files.expanded(run)
    found = first_whole([run / name for name in names] if run.is_dir() else [run])
    if not found:
        raise UserError(
            f"there is no checkpoint at {run}. Give a run's --out folder, or a .pt in it. A "
            "published model's name has its owner, as in nvidia/parakeet-ctc-0.6b."
        )
    return found[0]


def is_published(source: str) -> bool:
    """Is it a folder that transformers has saved, or no path and shaped like a name on the hub?"""
    config = Path(source, "config.json")
    if config.is_file():
        return b'"model_type"' in config.read_bytes()
    is_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and not source.endswith(".pt")
    return bool(is_name) and not Path(source).parent.exists()


def trained(source: str | Path, device: torch.device, chunk_ms: int | None = None) -> Trained:
    """The model of a run folder or a checkpoint, or one that was published with a CTC head.

    With `chunk_ms`, a streaming model hears that much at a time, as it would live.
    """
    found = _trained(source, device)
    if chunk_ms:
        from extras.streaming.encoder import hear_in_chunks

        hear_in_chunks(found.model.encoder, chunk_ms)
    return found


def _trained(source: str | Path, device: torch.device) -> Trained:
    if is_published(str(source)):
        from extras.pretrained import published

        model, tokenizer = published.recogniser(str(source))
        return Trained(model.to(device), tokenizer)
    saved = load(source)
    model = build_model(saved.config, saved.tokenizer, saved.layout)
    model.load_state_dict(saved.weights)
    return Trained(model.to(device).eval(), saved.tokenizer, saved.config.head, saved.usual_seconds)


def reserve_space(out: Path, parameters: int, frozen: int = 0) -> int:
    """The most bytes that the checkpoints will take. Refuses if the disk does not have them."""
    # Three of four tensors a parameter (last, previous, one being written), and best.pt. Those of
    # the parameters that are frozen have one tensor in each.
    needed = 4 * (parameters - frozen) * (3 * 4 + 1) + 4 * frozen * 4 + 2_000_000
    held = sum(
        (out / name).stat().st_size for name in (BEST, LAST, PREVIOUS) if (out / name).exists()
    )
    free = shutil.disk_usage(out).free
    if free + held < needed:
        raise UserError(
            f"checkpoints need {needed / 1e6:,.0f} MB in {out}, which has "
            f"{(free + held) / 1e6:,.0f} MB for them. Free some space, or put --out on another "
            "disk."
        )
    return needed
