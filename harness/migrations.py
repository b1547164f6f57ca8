"""Checkpoints of every released format, brought up to today's.

Format 2 added the normalisation, `mel_norm`, the ids of the held-out utterances, and
held_out.jsonl. Format 3 has the history in the checkpoint in place of that file, and a record of
the code. Format 4 adds the weights' step, the validation of step 0, what is known of the effects'
sources, and in an export what was held out. Where those are absent, they are taken as unknown.
It also has `by_head`, where format 3 kept a published decoder's scores among the weights, and a
new name for the second file of weights in an export.
"""

from pathlib import Path
from typing import Any, NamedTuple

from config import Config
from console import UserError
from decode import HeadScores
from harness.layout import demo_manifests

FORMAT = 4  # the version of a run folder and its checkpoints
_READER = 4  # the last `manifest.VERSION` of formats 1 and 2


class Unrecorded(NamedTuple):
    """What a checkpoint with no history knows, from which `recall.py` makes one."""

    config: Config
    training: dict[str, Any] | None
    folder: Path


def migrate(contents: dict[str, Any], path: Path) -> dict[str, Any]:
    if contents["format"] > FORMAT:
        raise UserError(f"{path} is from a later plainasr. Update this one.")
    return _to_format_3(contents, path.parent) if contents["format"] < 3 else contents


def _to_format_3(contents: dict[str, Any], folder: Path) -> dict[str, Any]:
    config, training = contents["config"], contents["training"]
    if contents["format"] == 1:
        if not contents["layout"]:
            config["mel_norm"] = "utterance"
        enabled = config["normalize"] == "on"
        contents["normalizer"] = {"enabled": enabled, "keep": config["keep_chars"], "version": 1}
    if not config["train"]:  # the demo named no corpus
        config |= demo_manifests(folder)
    if training:
        corpus, valid = training.pop("train"), training.pop("valid").get("content")
        training["corpus"] = corpus | {"rows": 0, "valid": valid, "reader": _READER}
        training.setdefault("split", None)
    known = Config(**{name: config[name] for name in config.keys() & vars(Config()).keys()})
    unrecorded = Unrecorded(known, training, folder)
    return contents | {"history": {"is_whole": False}, "code": {}, "unrecorded": unrecorded}


def our_weights_file(version: int = FORMAT) -> str:
    """In an export, beside the published ones. vLLM loads every *.safetensors of a folder."""
    return "plainasr.safetensors" if version < 4 else "plainasr.weights"


def take_head_scores(weights: dict[str, Any], training: Any) -> HeadScores:
    """Out of the weights of format 3, which did not keep the decoder's CER."""
    if "ctc_error" not in weights:
        return {}
    names = "ctc_error", "ctc_cer", "decoder_error"
    ctc_wer, ctc_cer, decoder_wer = (weights.pop(name).item() for name in names)
    for name in names if training else ():
        training["weights"].pop(name, None)
    return {"ctc": {"wer": ctc_wer, "cer": ctc_cer}, "published": {"wer": decoder_wer}}
