"""Everything before step 1: the run folder, the corpus, the tokenizer, the defaults and the model.

Every rank works these out alike. Only the first one trains the tokenizer and writes files.
"""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import augment
import checkpoint
import corpus as corpora
import files
import published
import ranks
import resume
import synth
from audio import HOP_SAMPLES, SAMPLE_RATE, Framing
from checkpoint import Checkpoint
from config import DEMO, PRESETS, Config, flag, overridden, scheduled, sized
from console import UserError, say, warn
from corpus import Corpus, Selection
from data import Plan
from model import Model
from report import warn_of_unknown
from resume import Start
from run import Run
from text import Tokenizer, frames_needed, train_tokenizer

_DEMO_OUT, _DEMO_CORPUS = "runs/demo", "synthetic-speech"
_TOKENIZER_ROWS = 50_000
_MOST_UNFIT = 0.02  # the share of rows that the default subsampling may leave too few frames


def _unfit_share(train: Selection, tokenizer: Tokenizer, subsampling: int) -> float:
    """Of the rows, with a tenth to spare for being sped up."""
    rows = train.sample(1000)
    samples = np.array([(row.duration or 0) * SAMPLE_RATE / 1.1 for row in rows])
    needed = [frames_needed(tokenizer.encode(row.text)) for row in rows]
    return float(np.mean(needed > Framing(subsampling * HOP_SAMPLES).frames(samples)))


def _tokenizer(config: Config, train: Selection, start: Start, given: dict[str, Any]) -> Tokenizer:
    saved, normalize = start.saved, checkpoint.normalizer(config)
    if saved and saved.training:
        return saved.tokenizer
    asks_anew = given.keys() & {"tokens", "vocab_size"}
    if (
        saved
        and saved.tokenizer.normalize == normalize
        and not asks_anew
        and not saved.tokenizer.unknown(train.index.characters)
    ):
        return saved.tokenizer
    texts = [row.text for row in train.sample(_TOKENIZER_ROWS)]
    if not any(map(normalize, texts)):
        raise UserError(
            f"the transcripts of {train.index[0].source} are empty. Check its text column."
        )
    size = config.vocab_size or 0
    tokenizer = train_tokenizer(texts, train.index.characters, config.tokens or "", size, normalize)
    if given.get("vocab_size", len(tokenizer)) != len(tokenizer):
        limit = "needs at least" if len(tokenizer) > size else "gives at most"
        say(f"--vocab-size {size} becomes {len(tokenizer)}: this text {limit} that many tokens.")
    return tokenizer


def _subsampling(config: Config, train: Selection, tokenizer: Tokenizer) -> int:
    factor = wanted = config.subsampling or PRESETS[config.preset or ""].subsampling
    while (
        not config.subsampling
        and factor > 2
        and _unfit_share(train, tokenizer, factor) > _MOST_UNFIT
    ):
        factor //= 2
    if factor != wanted:
        say(f"subsampling by {factor}: by {wanted}, these tokens would not fit the frames.")
    if (share := _unfit_share(train, tokenizer, factor)) > 0.1:
        warn(
            f"up to {share:.0%} of the rows have more tokens than frames, and will be set aside. "
            "Check the transcripts, lower --subsampling, or use --tokens bpe with a larger "
            "--vocab-size."
        )
    return factor


def _shaped_by(layout: dict[str, Any], config: Config, given: dict[str, Any]) -> Config:
    """The settings that a pretrained encoder decides."""
    own = {"layers": layout["num_hidden_layers"], "width": layout["hidden_size"]}
    unset = {"preset": None, "subsampling": None, "encoder": "conformer"}
    for name, value in (own | unset).items():
        if given.get(name, value) != value:
            raise UserError(f"{config.pretrained} has its own size. Leave {flag(name)} out.")
    return replace(config, **own, augment=given.get("augment", ("speed", "encoder_mask")))


def _model(
    config: Config, tokenizer: Tokenizer, layout: dict[str, Any] | None, saved: Checkpoint | None
) -> Model:
    torch.manual_seed(config.seed)
    model = checkpoint.build_model(config, tokenizer, layout)
    if config.pretrained and not saved:
        ranks.together(lambda: bool(published.load_weights(model.encoder, config.pretrained or "")))
    if saved:
        old = {piece: token for token, piece in enumerate(saved.tokenizer.pieces())}
        shared = [(new, old[piece]) for new, piece in enumerate(tokenizer.pieces()) if piece in old]
        new_tokens, old_tokens = torch.tensor(shared).T
        for name, weight in model.state_dict().items():
            if name.startswith("decoder.") and config.head != saved.config.head:
                continue
            if {"head", "embedding"} & set(name.split(".")):
                # With a new alphabet, these keep what they know of each token that is in both.
                weight[new_tokens] = saved.weights[name][old_tokens]
            else:
                weight.copy_(saved.weights[name])
    return model


def _say_text(tokenizer: Tokenizer, corpus: Corpus, kind: str | None) -> None:
    counts = corpus.train.index.characters
    removed = tokenizer.normalize.removed(counts)
    removal = f"; normalisation removes {removed} (see --keep-chars)" if removed else ""
    say(f"text     {len(tokenizer)} {kind} tokens{removal}")
    warn_of_unknown(tokenizer, counts | corpus.valid.index.characters)


def _claim(out: Path, stack: ExitStack) -> None:
    out.mkdir(parents=True, exist_ok=True)
    lock = files.lock(out / ".lock", wait=False)
    if not lock:
        raise UserError(f"another live run is writing to {out}. Stop it, or give another --out.")
    stack.enter_context(lock)


def _demo_corpus(out: Path) -> tuple[Path, Path]:
    manifests = out / _DEMO_CORPUS / "train.jsonl", out / _DEMO_CORPUS / "valid.jsonl"
    say(f"no --train, so this is the demo, on synthetic speech in {out / _DEMO_CORPUS}")
    return manifests if all(map(Path.exists, manifests)) else synth.make_corpus(out / _DEMO_CORPUS)


def _prepare(given: dict[str, Any], out: Path, afresh: bool) -> Run:
    start = resume.starting_point(given, out, afresh)
    config, saved = start.config, start.saved
    checkpoint.check_encoder(config)
    if not config.pretrained and (config.encoder_lr or config.freeze_steps):
        raise UserError("--encoder-lr and --freeze-steps need --pretrained. Leave them out.")
    layout = saved.layout if saved else None
    if config.pretrained and not (saved and saved.training):
        layout = layout or ranks.first(lambda: published.read_layout(start.config.pretrained or ""))
        config = _shaped_by(layout, config, given)
    entries = augment.parse(config.augment, bool(config.pretrained))
    train: Any = config.train
    valid: Any = config.valid
    if not config.train:
        train, valid = ([path] for path in ranks.first(lambda: _demo_corpus(out)))
        if not saved and not layout:
            demo = {
                k: v for k, v in DEMO.items() if not (config.preset and k in ("layers", "width"))
            }
            config = Config(**overridden(demo, given))
    corpus = corpora.select(config, train, valid, check=not start.continuing)
    progress = resume.progress_on(corpus, start)
    corpus.summarise()
    if config.shard_window and not corpus.train.index.tars:
        raise UserError("--shard-window is for a corpus in tars. Make them: prepare.py shard M DIR")

    hours, characters = corpus.train.hours, corpus.train.index.characters
    config = sized(config, hours, sum(characters.values()))
    tokenizer = ranks.first(lambda: _tokenizer(config, corpus.train, start, given))
    if saved and tokenizer == saved.tokenizer:
        config = replace(config, tokens=saved.config.tokens, vocab_size=saved.config.vocab_size)
    _say_text(tokenizer, corpus, config.tokens)
    if not layout:
        config = replace(config, subsampling=_subsampling(config, corpus.train, tokenizer))

    index, rows = corpus.train.index, corpus.train.rows
    plan = Plan(index, rows, entries, config.seed, config.batch_seconds or 0, config.shard_window)
    epoch_updates = len(plan.epoch(0).starts)
    config = scheduled(config, hours, epoch_updates)
    plan.ramp_epochs = config.augment_ramp or math.inf
    if progress.number:  # the same share of the epoch, should --resume-from have changed its length
        updates = len(plan.epoch(progress.epoch).starts)
        progress.number = progress.number * updates // progress.epoch_updates
        progress.epoch_updates = updates
    model = _model(config, tokenizer, layout, saved)
    updates = config.max_steps or (config.epochs or 0) * epoch_updates
    training = saved.training if saved else None
    return Run(
        config, given, out, corpus, tokenizer, plan, model, progress, training, start.continuing,
        updates,
    )  # fmt: skip


@contextmanager
def opened(given: dict[str, Any]) -> Iterator[Run]:
    """The run that these settings ask for, with its folder locked against other runs."""
    afresh = not given.get("out")
    for name in "train", "resume_from", "init":
        if given.get(name) and afresh:
            raise UserError(
                f"--{name.replace('_', '-')} needs --out, the run's folder. Try --out runs/mine."
            )
    if given.get("valid") and not given.get("train") and not given.get("resume_from"):
        raise UserError("--valid needs --train. To score a model, use decode.py.")
    given = given | {"out": given.get("out") or _DEMO_OUT}
    for name in given.keys() & {"train", "valid"}:  # a run's config then serves from any folder
        given[name] = tuple(os.path.abspath(os.path.expanduser(path)) for path in given[name])
    if given.get("data_root"):
        given["data_root"] = os.path.abspath(os.path.expanduser(given["data_root"]))
    out = Path(given["out"]).expanduser()
    with ExitStack() as stack:
        ranks.first(lambda: _claim(out, stack))
        if not all(ranks.gather((out / ".lock").exists())):
            raise UserError(f"not every machine sees {out}. Put --out on a disk that they share.")
        yield _prepare(given, out, afresh)
