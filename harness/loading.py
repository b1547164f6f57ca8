"""Opening a model by name: a run's folder, a checkpoint, an export or a published model."""

import json
import os
import re
from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

import cache
import console
from config import Config
from console import UserError, say
from decode import Recogniser, Trained
from harness import checkpoint, machine
from harness.heap import keep_freed_memory
from harness.hold_out import History
from harness.layout import CONFIG, DEMO_OUT, VALID, folder_of, is_published
from model import Model
from numerals import language_code
from processes import LAUNCHED
from text import Tokenizer


@dataclass(frozen=True)
class Transcriber:
    """A `decode.Recogniser` that can be called on a whole recording."""

    recogniser: Recogniser
    history: History  # what its model has trained on
    step: int | None = None  # of its run, if that is known
    is_unchanged: bool = False  # is it a fine-tuning's step 0?
    is_tuned: bool = False  # were the LM's weights found on the run's validation utterances?
    language: str = ""  # in which numbers are read, where a row does not say

    def __repr__(self) -> str:
        return f"Transcriber(mode={self.recogniser.mode!r}, beam={self.recogniser.beam})"

    @property
    def model(self) -> Model:
        return self.recogniser.model

    @property
    def tokenizer(self) -> Tokenizer:
        return self.recogniser.tokenizer

    def __call__(
        self, sound: Any, rate: int | None = None, *, text: str | None = None,
        channel: int | None = None,
    ) -> Any:  # fmt: skip
        """The `text`, `words` and `duration` of a recording of any length: see docs/decoding.md."""
        from extras.recordings import transcripts

        with keep_freed_memory():
            return transcripts.transcribed(
                self.recogniser, sound, rate, text, channel, self.language
            )


def load_model(source: str | Path, device: torch.device) -> Transcriber:
    """With greedy search."""
    if is_published(str(source)):
        from extras.pretrained import published

        if not published.is_ours(str(source)):
            trained = published.recogniser(str(source), device)
            return Transcriber(Recogniser(trained), History(is_complete=False))
    saved = checkpoint.load(source)
    model = checkpoint.restore_model(saved).to(device).eval()
    model.encoder.takes_fragments |= saved.trained_on_joins
    trained = Trained(model, saved.tokenizer, saved.config.head, saved.usual_seconds, saved.by_head)
    loaded = Transcriber(Recogniser(trained), saved.history, saved.step, saved.is_unchanged)
    return replace(loaded, language=language_code(getattr(model.decoder, "language", None)))


def _tune_lm(
    recogniser: Recogniser, run: str | Path, lm: Any, lexicon: str | None, options: object
) -> Any:
    """The LM's weights, from the run's validation set if any. Other `options` get their own."""
    from extras.ngrams import fusion, tuning

    model, valid = console.expanded(run).resolve(), folder_of(run) / VALID
    if not (valid.exists() and valid.with_name(CONFIG).exists()):
        return None
    files = sorted(model.glob("*.pt")) if model.is_dir() else [model]
    files += valid.resolve(), console.expanded(lm).resolve()

    def build(folder: Path, notes: list[str]) -> None:
        weights = tuning.tune(recogniser, rows, fusion.load(lm), lexicon, notes)
        (folder / "weights").write_text(json.dumps(weights))

    try:
        rows = tuning.utterances(valid)
        name = ["weights", tuning.VERSION, list(map(str, files)), lexicon, options]
        folder = cache.stored(name, [*files, *(row.path for row in rows)], build)
    except UserError as error:
        say(f"{error} So the LM's weights are not tuned.")
        return None
    return fusion.Weights(*json.loads((folder / "weights").read_bytes()))


def load(
    run: str | Path, *, mode: str | None = None, beam: int | None = None,
    lm: str | Path | None = None, lm_weight: float | None = None, word_bonus: float | None = None,
    device: str | None = None, chunk_ms: int | None = None, hotwords: str | Path | None = None,
    language: str | None = None, lexicon: str | None = None, blank_penalty: float | None = None,
    vad: str | None = None,
) -> Transcriber:  # fmt: skip
    """From a run folder, a checkpoint or a published model. The options are the flags'."""
    for name, path in ("lm", lm), ("hotwords", hotwords):
        if not isinstance(path, str | os.PathLike | None):
            raise UserError(f"{name} takes the path of a file, not a {type(path).__name__}.")
    found = machine.find_device(device)
    if LAUNCHED and found.type == "cuda":
        torch.cuda.set_device(found)  # or every rank would take memory on the first GPU too
    loaded, tuned = load_model(run, found), []
    recogniser = replace(loaded.recogniser, beam=beam or 0)
    if vad not in (None, "on", "off"):
        raise UserError(f'vad cannot be {vad!r}. Give "on" or "off".')
    vars(loaded.model)["uses_vad"] = vad != "off"
    is_code = re.fullmatch("[a-z]{2,3}", language_code(language))
    if language and not is_code and recogniser.trained.head != "published":  # which has its list
        raise UserError(f"--language takes a code, such as fr, and not {language}.")
    more = lm, lm_weight, word_bonus, blank_penalty, lexicon, hotwords, chunk_ms
    is_plain = mode in (None, "ctc") and all(each is None for each in more)
    if not is_plain or recogniser.trained.head != "ctc":
        from extras import search_options

        def tune(plain: Recogniser) -> Any:
            tuned.append(_tune_lm(plain, run, lm, lexicon, options=chunk_ms))
            return tuned[0]

        recogniser = search_options.build_recogniser(recogniser, tune, mode, *more, language)
    language = language_code(language) or loaded.language
    return replace(loaded, recogniser=recogniser, is_tuned=any(tuned), language=language)


def load_by_flags(args: Namespace) -> Transcriber:
    return load(args.run, **{name: getattr(args, name) for name in load.__kwdefaults__ or ()})


def load_trained_run(config: Config) -> Any:
    """A `Transcriber`, or None after a dry run."""
    if config.dry_run:
        return None
    with machine.restore_state(machine.CPU):  # building a model draws random weights
        return load(config.out or DEMO_OUT, device=config.device)
