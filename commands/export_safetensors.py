"""A model as a folder of safetensors, to hand on or to put on the hub.

It has no path of this computer. Of the corpus it has the tokens, the scores, and hashes of the
sound of the validation utterances, so that --init can hold those out. A Whisper or Parakeet that
kept its head is laid out as transformers saves it, with ours in a second file.
"""

import base64
import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

import decode
import outputs
from config import Settings
from console import UserError, say, warn
from extras.decoders.tdt import Tdt
from extras.pretrained import hub, published, whisper_files
from extras.pretrained.published import OUR_TOKENS
from harness import checkpoint
from harness.checkpoint import Checkpoint
from harness.layout import BEST, LAST, folder_of, is_published
from harness.loading import load
from harness.migrations import FORMAT, our_weights_file
from harness.recall import history_of
from harness.scoring import infer_batches, score, total
from harness.seen import is_trained_on
from harness.start import ARCHITECTURE, ONLY_BY_INIT, valid_rows
from model import Model

_WEIGHTS, _CARD = "model.safetensors", "README.md"
_MOST_SCORED = 500
_NEVER = -1e4  # the bias of a token that must not be written


def _base(saved: Checkpoint) -> str | None:
    """What it was fine-tuned from: a name on the hub, and never a path."""
    if not saved.layout:
        return None
    name = str(saved.config.pretrained)
    is_name = is_published(name) and not Path(name).exists()
    return saved.layout.get("hub_name", name if is_name else None)


def _languages(saved: Checkpoint) -> list[str]:
    listed = list((saved.layout or {}).get("languages", ()))
    return listed if len(listed) > 1 or not saved.config.language else [saved.config.language]


def _only_language(saved: Checkpoint) -> str | None:
    return found[0] if len(found := _languages(saved)) == 1 else None


def _for_transformers(saved: Checkpoint, model: Model) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Its weights by their published names, and its JSON files. Neither, if it is not theirs."""
    layout, source = saved.layout or {}, str(saved.config.pretrained)
    is_parakeet = layout.get("model_type") == published.PARAKEET
    is_parakeet_ctc = is_parakeet and saved.config.tokens == "published"
    if not (saved.config.head == "published" or is_parakeet_ctc):
        return {}, {}
    names = published.published_names(model)
    weights = {theirs: saved.weights[ours] for ours, theirs in names.items()}
    files = {
        name: {key: x for key, x in json.loads(text).items() if not key.endswith(("path", "_file"))}
        for name, text in (layout.get("files") or published.files(source)).items()
    }
    files["config.json"].pop("torch_dtype", None)
    files["config.json"]["dtype"] = "float32"
    if is_parakeet_ctc:
        order = torch.tensor([token for token, _ in published.token_order(source)]).argsort()
        weights["ctc_head.weight"] = saved.weights["head.weight"][order, :, None]
        weights["ctc_head.bias"] = saved.weights["head.bias"][order]
    elif isinstance(model.decoder, Tdt):
        banned = torch.tensor(model.decoder.banned, dtype=torch.long)
        weights["joint.head.bias"] = weights["joint.head.bias"].index_fill(0, banned, _NEVER)
    else:
        usual = files["generation_config.json"] = whisper_files.generation_config(layout)
        if usual["is_multilingual"]:
            usual |= {"language": _only_language(saved), "task": "transcribe"}
            usual["forced_decoder_ids"] = files["config.json"]["forced_decoder_ids"] = None
    return weights, files


def _described(saved: Checkpoint) -> dict[str, Any]:
    """All that `checkpoint.load` needs, beyond the weights and the tokens."""
    kept = {*ARCHITECTURE, *ONLY_BY_INIT, *Settings.__annotations__} - {"out"}
    settings = {name: x for name, x in asdict(saved.config).items() if name in kept}
    layout = saved.layout and {name: x for name, x in saved.layout.items() if name != "files"}
    if layout:
        settings["pretrained"] = _base(saved) or "a local model"
        layout["has_files"] = "files" in (saved.layout or {})
    # A rule for a letter is of the language. A longer one may hold a person's name.
    normalize, history = saved.tokenizer.normalize, saved.history
    rules = tuple(rule for rule in normalize.rules if max(map(len, rule)) <= 1)
    if left_out := len(normalize.rules) - len(rules):
        say(f"{left_out:,} of the text rules are longer than a letter, and are not exported.")
    held_out = history.held_out_fingerprints[history.held_out_fingerprints[:, 0] > 0]
    return {
        "format": FORMAT, "config": settings, "layout": layout,
        "normalizer": asdict(replace(normalize, rules=rules)), "usual_seconds": saved.usual_seconds,
        "code": saved.code, "has_heard_joins": saved.trained_on_joins, "step": saved.step,
        "by_head": saved.by_head,
        "held": base64.b64encode(held_out.astype("<i4").tobytes()).decode(),
        "holds_speakers": history.holds_speakers or bool(len(history.speakers)),
    }  # fmt: skip


def _scores(saved: Checkpoint, run: str, recogniser: decode.Recogniser) -> Iterator[str]:
    if saved.is_unchanged:
        yield "No step of fine-tuning did better in validation, so it is its base model, unchanged."
    if not (valid := valid_rows(saved.config, folder_of(run))):
        return
    results = score(infer_batches(recogniser.trained, valid.sample(_MOST_SCORED)), recogniser)
    is_old = is_trained_on(results, saved.history)
    errors = total(x for x, old in zip(results, is_old, strict=True) if x.seconds and not old)
    if not errors.words or set(saved.config.valid) == set(saved.config.train):
        return
    scores = "On its validation set of {0.utterances:,}, it {1} a WER of {0.wer:.2%} and a CER of "
    scores += "{0.cer:.2%}"
    yield scores.format(errors, "has") + (
        ", by rescoring." if recogniser.beam else ", by greedy search."
    )
    if not saved.history.is_complete:
        yield "What its base model was trained on is not all known, and may include them."
    if not saved.training:
        yield "Those utterances also chose the checkpoint, so expect more errors on other speech."
    if saved.first_errors and not saved.is_unchanged:
        yield scores.format(decode.Errors(**saved.first_errors), "had") + " before fine-tuning."


def _card(saved: Checkpoint, run: str, recogniser: decode.Recogniser, is_theirs: bool) -> str:
    header: dict[str, Any] = {"pipeline_tag": "automatic-speech-recognition"}
    header["language"] = _only_language(saved) or _languages(saved)
    header["library_name"] = "transformers" if is_theirs else "plainasr"
    lines = ["A speech recogniser, trained with plainasr."]
    if saved.layout:
        licence = saved.layout.get("licence", hub.NO_LICENCE)
        if licence == hub.NO_LICENCE and (name := _base(saved)):
            licence = hub.licence(name, download=True)
        if licence == hub.NO_LICENCE:
            warn(f"the base model's licence is not known. Look it up, and add it to {_CARD}.")
        header |= {"base_model": _base(saved), "license": None if " " in licence else licence}
        base = _base(saved) or "a model that is not on the hub"
        lines.append(f"It was fine-tuned from {base}, whose licence is {licence}.")
    lines += _scores(saved, run, recogniser)
    lines.append("```sh\nplainasr transcribe THIS_MODEL talk.wav\n```")
    fields = "".join(f"{name}: {json.dumps(value)}\n" for name, value in header.items() if value)
    return f"---\n{fields}---\n\n" + "\n\n".join(lines) + "\n"


def write(run: str, folder: Path, overwrite: bool) -> None:
    saved, recogniser = checkpoint.load(run), load(run, device="cpu").recogniser
    if folder.is_file() or any((folder / name).exists() for name in (BEST, LAST)):
        raise UserError(f"{folder} must be a folder for the export alone. Try exported/.")
    try:
        theirs, files = _for_transformers(saved, recogniser.model)
    except UserError:  # a Parakeet CTC's run has no copy of the files that describe it
        warn(f"{saved.config.pretrained} cannot be found, so transformers will not open this.")
        theirs, files = {}, {}
    shared = set(map(id, theirs.values()))
    ours = {name: x for name, x in saved.weights.items() if id(x) not in shared}
    saved.history = history_of(saved, saved.config)
    files.setdefault("config.json", {"model_type": "plainasr"})["plainasr"] = _described(saved)
    tensors = {_WEIGHTS: theirs, our_weights_file(): ours} if theirs else {_WEIGHTS: ours}

    folder.mkdir(parents=True, exist_ok=True)
    names = [*tensors, OUR_TOKENS, _CARD, *sorted(files, key="config.json".__eq__)]
    outputs.check([folder / name for name in names], overwrite)
    contents = {
        name: json.dumps(x, ensure_ascii=False, indent=1).encode() for name, x in files.items()
    }
    contents[OUR_TOKENS] = saved.tokenizer.model
    contents[_CARD] = _card(saved, run, recogniser, bool(theirs)).encode()
    with outputs.write_all([folder / name for name in names]) as drafts:
        for name, file in zip(names, drafts, strict=True):  # config.json, last, makes it a model
            if name in tensors:
                plain = {key: tensor.contiguous() for key, tensor in tensors[name].items()}
                contents[name] = safetensors.torch.save(plain, {"format": "pt"})
            file.write(contents.pop(name))
    if (earlier := folder / our_weights_file(3)).exists() and outputs.is_replaceable(earlier):
        earlier.unlink()  # of the export that this has replaced
    say(f"{folder} opens in place of a run{', and in transformers' if theirs else ''}.")
