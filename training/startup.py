"""Everything before step 1: the run folder, the corpus, the tokenizer, the defaults and the model.

Every rank works these out alike. Only the first one trains the tokenizer and writes files.
"""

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
from audio import HOP_SAMPLES, SAMPLE_RATE, Framing
from checkpoint import Checkpoint
from config import DEMO, PRESETS, Config, overridden, scheduled, settled, sized
from console import UserError, say, warn
from corpus import lineage, split, synth
from corpus.report import say_tags, warn_of_unknown
from corpus.selection import Selection
from corpus.spelling import Survey
from corpus.split import Corpus, Parent
from data import Plan
from model import Model
from runtime import files, ranks
from text import BLANK, Normalizer, Tokenizer, frames_needed, train_tokenizer
from training import fine_tuning, resume
from training.resume import Start
from training.run import Run

_DEMO_OUT = "runs/demo"
_TOKENIZER_ROWS = 50_000
_MOST_UNFIT = 0.02  # the share of rows that the default subsampling may leave too few frames


def _unfit_share(train: Selection, tokenizer: Tokenizer, subsampling: int) -> float:
    """Of the rows, with a tenth to spare for being sped up."""
    rows = train.sample(1000)
    samples = np.array([(row.duration or 0) * SAMPLE_RATE / 1.1 for row in rows])
    needed = [frames_needed(tokenizer.encode(row.text)) for row in rows]
    return float(np.mean(needed > Framing(subsampling * HOP_SAMPLES).frames(samples)))


def _normalizer(config: Config, start: Start, asked: dict[str, Any]) -> Normalizer:
    """A checkpoint has its rules in it, so their file is read only if a flag names it."""
    if not start.saved:
        return checkpoint.normalizer(config)
    before, named = start.saved.tokenizer.normalize, asked.get("text_rules")
    normalize = replace(checkpoint.normalizer(replace(config, text_rules=None)), rules=before.rules)
    if named and (named != start.saved.config.text_rules or files.expanded(named).exists()):
        normalize = checkpoint.normalizer(config)
    if start.training and set(normalize.rules) != set(before.rules):
        raise UserError(
            f"the rules in {named} are not those that this model trained with. Put them back, or "
            "fine-tune it with --init and another --out."
        )
    return before if start.training else normalize


def _tokenizer(config: Config, train: Selection, start: Start, asked: dict[str, Any]) -> Tokenizer:
    saved, normalize = start.saved, _normalizer(config, start, asked)
    if saved and saved.training:
        return saved.tokenizer
    if saved and not asked.keys() & {"tokens", "vocab_size"}:
        before, kept = saved.tokenizer.normalize, replace(saved.tokenizer, normalize=normalize)
        is_alike = (before.enabled, before.keep) == (normalize.enabled, normalize.keep)
        if is_alike and not kept.unknown(train.index.characters):
            return kept
    texts = [row.text for row in train.sample(_TOKENIZER_ROWS)]
    if not any(map(normalize, texts)):
        raise UserError(
            f"the transcripts of {train.index[0].source} are empty. Check its text column."
        )
    kind, size = ("char", 0) if config.tokens == "char" else ("bpe", config.vocab_size)
    assert size is not None
    tokenizer = train_tokenizer(texts, train.index.characters, kind, size, normalize)
    if (wanted := asked.get("vocab_size")) and wanted != len(tokenizer):
        limit = "needs at least" if len(tokenizer) > wanted else "gives at most"
        say(f"--vocab-size {wanted} becomes {len(tokenizer)}: this text {limit} that many tokens.")
    return tokenizer


def _subsampling(config: Config, train: Selection, tokenizer: Tokenizer) -> int:
    factor = wanted = config.subsampling or PRESETS[config.preset or "tiny"].subsampling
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


def _check_size(model: Model, device: torch.device) -> None:
    """Refuse a model that cannot fit, before building it has used up the machine's memory."""
    if device.type == "cuda":
        available = torch.cuda.get_device_properties(device).total_memory
    elif hasattr(os, "sysconf"):
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        return
    parameters = sum(weight.numel() for weight in model.parameters())
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    needed = 4 * (parameters + 3 * trained)  # float32: these have an average, gradient and momentum
    if needed > available:
        raise UserError(
            f"a model of {parameters / 1e6:,.0f} M parameters needs over {needed / 1e9:,.0f} GB to "
            f"train, and the {device.type} has {available / 1e9:,.0f} GB. Lower --layers or "
            "--width, or for a pretrained one --train-layers."
        )


def _freeze(model: Model, run: Run, device: torch.device) -> None:
    if run.settings.train_layers is not None:
        is_repeated = all(entry.domain == "encoder" for entry in run.plan.entries)
        model.encoder.train_top(run.settings.train_layers, is_repeated and device.type == "cpu")


def first_model(run: Run, start: Start, device: torch.device) -> Model:
    """With random weights, or published ones, or the average that a checkpoint has saved."""
    with torch.device("meta"):  # shapes with no contents
        outline = checkpoint.build_model(run.settings, run.tokenizer, run.layout)
    _freeze(outline, run, device)
    _check_size(outline, device)
    if run.settings.dry_run and device.type != "cuda" and not (start.saved or run.layout):
        return outline  # there are no weights to try loading, and no memory trial
    torch.manual_seed(run.settings.seed)
    model = checkpoint.build_model(run.settings, run.tokenizer, run.layout)
    if start.saved:
        _take_over(model, run, start.saved)
    elif run.layout:
        fine_tuning.load(model, run)
    _freeze(model, run, device)
    return model.to(device)


@torch.no_grad()
def _take_over(model: Model, run: Run, saved: Checkpoint) -> None:
    """Under --init, the decoder may be a new one, and so may some of the tokens."""
    shared = [(token, token) for token in range(len(run.tokenizer))]
    if run.tokenizer.model != saved.tokenizer.model:
        # A published model's blank has no name, and nor have its other silent tokens.
        old = {piece: token for token, piece in enumerate(saved.tokenizer.pieces()) if piece}
        pieces = enumerate(run.tokenizer.pieces())
        shared = [(BLANK, BLANK), *((new, old[piece]) for new, piece in pieces if piece in old)]
    new_tokens, old_tokens = torch.tensor(shared).T
    by_token, fresh = set(model.token_weights()), set()
    if model.decoder and run.settings.head != saved.config.head:
        fresh = set(model.decoder.state_dict(keep_vars=True).values())
    for name, weight in model.state_dict(keep_vars=True).items():
        if weight in fresh:
            continue
        if weight in by_token:  # these keep what they know of each token that is in both
            weight[new_tokens] = saved.weights[name][old_tokens]
        else:
            weight.copy_(saved.weights[name])


def _say_text(tokenizer: Tokenizer, corpus: Corpus, kind: str | None) -> None:
    counts = corpus.train.index.characters
    removed = tokenizer.normalize.removed(counts)
    removal = f"; normalisation removes {removed} (see --keep-chars)" if removed else ""
    say(f"text     {len(tokenizer)} {kind} tokens{removal}")
    say_tags(corpus.train.index, tokenizer.normalize)
    survey = Survey((row.text for row in corpus.train.sample(2000)), tokenizer.normalize)
    for remark, is_common in survey.remarks():
        say(f"warning: {remark}" if is_common else f"text     {remark}")
    warn_of_unknown(tokenizer, counts | corpus.valid.index.characters)


def _claim(out: Path, stack: ExitStack) -> None:
    out.mkdir(parents=True, exist_ok=True)
    busy = f"another live run is writing to {out}. Stop it, or give another --out."
    stack.enter_context(files.locked(out / ".lock", busy))


def _make_demo_corpus(out: Path) -> None:
    corpus = out / lineage.DEMO_CORPUS
    say(f"no --train, so this is the demo, on synthetic speech in {corpus}")
    if not (corpus / "train.jsonl").exists() or not (corpus / "valid.jsonl").exists():
        synth.make_corpus(corpus)


def _parent(start: Start, config: Config, out: Path) -> Parent | None:
    if not start.saved:
        return None
    if start.continuing:
        return lineage.itself(start.saved, out, config)
    source = config.resume_from or config.init
    assert source
    return lineage.parent(start.saved, source, config, is_resumed=bool(start.training))


def _check_pretrained_flags(config: Config) -> None:
    needing = {
        "--encoder-lr": config.encoder_lr, "--freeze-steps": config.freeze_steps,
        "--train-layers": config.train_layers is not None,
        "--tokens published": config.tokens == "published",
    }  # fmt: skip
    for name in filter(needing.get, needing) if not config.pretrained else ():
        raise UserError(f"{name} needs --pretrained. Leave it out.")


def _for_streaming(config: Config) -> Config:
    if config.streaming:
        from extras.streaming.encoder import with_chunks

        return with_chunks(config)
    if any(each.strip().startswith("chunks") for each in config.augment):
        raise UserError("--augment chunks is for training with --streaming. Add that flag.")
    return config


def _prepare(
    asked: dict[str, Any], out: Path, afresh: bool, device: torch.device
) -> tuple[Run, Start]:
    start = resume.starting_point(asked, out, afresh)
    config, saved = start.config, start.saved
    checkpoint.check_encoder(config)
    _check_pretrained_flags(config)
    config = _for_streaming(config)
    layout = saved.layout if saved else None
    if source := config.pretrained:
        layout = layout or ranks.first(lambda: fine_tuning.layout_of(source))
    encoder_kind = bool(layout), bool(layout and fine_tuning.takes_mels(layout))
    if "augment" in asked:  # before a large corpus is read
        augment.parse(config.augment, *encoder_kind)
    if not config.train:
        ranks.first(lambda: _make_demo_corpus(out))
        if not saved and not layout:
            demo = {
                k: v for k, v in DEMO.items() if not (config.preset and k in ("layers", "width"))
            }
            config = _for_streaming(Config(**overridden(demo, asked)))
    with_manifests = lineage.with_manifests(config, out)
    parent = _parent(start, with_manifests, out)
    corpus = split.select(with_manifests, parent, check=not start.continuing)
    progress = start.progress = resume.progress_on(corpus, start)
    corpus.summarise()
    if config.shard_window and not corpus.train.index.tars:
        raise UserError("--shard-window is for a corpus in tars. Make them: prepare.py shard M DIR")

    hours, characters = corpus.train.hours, corpus.train.index.characters
    tokenizer = None
    if layout and not start.training:
        inherited = saved.tokenizer if saved and saved.config.tokens == "published" else None
        reading = config, layout, corpus.train, _normalizer(config, start, asked), inherited
        tokenizer = ranks.first(lambda: fine_tuning.own_tokens(*reading))
        config = fine_tuning.shaped(config, layout, asked, hours, device, bool(tokenizer))
        progress.validation_due = bool(tokenizer)  # so that best.pt is never worse than the start
    config = sized(config, hours, sum(characters.values()))
    tokenizer = tokenizer or ranks.first(lambda: _tokenizer(config, corpus.train, start, asked))
    if saved and tokenizer.model == saved.tokenizer.model:
        config = replace(config, tokens=saved.config.tokens, vocab_size=saved.config.vocab_size)
    _say_text(tokenizer, corpus, config.tokens)
    if not layout or fine_tuning.has_our_blocks(layout):
        config = replace(config, subsampling=_subsampling(config, corpus.train, tokenizer))

    assert config.batch_seconds
    index, rows = corpus.train.index, corpus.train.rows
    entries = augment.parse(config.augment, *encoder_kind)
    plan = Plan(index, rows, entries, config.seed, config.batch_seconds, config.shard_window)
    epoch_updates = len(plan.epoch(0).starts)
    settings = settled(scheduled(config, hours, epoch_updates))
    plan.ramp_epochs = settings.augment_ramp
    if progress.number:  # the same share of the epoch, should --resume-from have changed its length
        updates_now = len(plan.epoch(progress.epoch).starts)
        progress.number = progress.number * updates_now // progress.epoch_updates
        progress.epoch_updates = updates_now
    updates = settings.epochs * epoch_updates if settings.epochs else settings.max_steps
    assert updates
    run = Run(
        settings, asked, out, corpus, parent, tokenizer, plan, layout, updates, start.continuing
    )
    return run, start


@contextmanager
def opened(asked: dict[str, Any], device: torch.device) -> Iterator[tuple[Run, Start]]:
    """The run that these settings ask for, with its folder locked against other runs."""
    afresh = not asked.get("out")
    for name in "train", "resume_from", "init":
        if asked.get(name) and afresh:
            raise UserError(
                f"--{name.replace('_', '-')} needs --out, the run's folder. Try --out runs/mine."
            )
    if asked.get("valid") and not asked.get("train") and not asked.get("resume_from"):
        raise UserError("--valid needs --train. To score a model, use decode.py.")
    asked = asked | {"out": asked.get("out") or _DEMO_OUT}
    for name in asked.keys() & {"train", "valid"}:  # a run's config then serves from any folder
        asked[name] = tuple(os.path.abspath(files.expanded(path)) for path in asked[name])
    for name in filter(asked.get, ["data_root", "text_rules"]):
        asked[name] = os.path.abspath(files.expanded(asked[name]))
    out = files.expanded(asked["out"])
    with ExitStack() as stack:
        ranks.first(lambda: _claim(out, stack))
        if not all(ranks.gather((out / ".lock").exists())):
            raise UserError(f"not every machine sees {out}. Put --out on a disk that they share.")
        yield _prepare(asked, out, afresh, device)
