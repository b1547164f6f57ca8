"""Refusing a setting of `config.py` that is of the wrong type, out of range, or against another."""

import math
import os
from dataclasses import Field
from typing import Any, get_args

from console import UserError, nearest


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def value_type(setting: Field) -> Any:
    return (get_args(setting.type) or [setting.type])[0]


def check_value(setting: Field, value: Any) -> Any:
    """From a flag's text or a file's value to the field's type, within its limits."""
    if value is None:
        return setting.default
    if isinstance(setting.default, tuple):
        values = value if isinstance(value, list | tuple) else [value]
        return tuple(_check_one(setting, str(each)) for each in values)
    return _check_one(setting, value)


def _check_one(setting: Field, value: Any) -> Any:
    name, kind, rules = flag(setting.name), value_type(setting), setting.metadata
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    try:
        typed = kind(float(str(value))) if kind in (int, float) else value
        if type(typed) is not kind:
            raise ValueError
        if kind in (int, float) and (typed != float(value) or math.isinf(typed)):
            raise ValueError  # such as 2.5 for a whole number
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


def check_together(config: Any) -> None:
    if config.epochs and config.max_steps:
        raise UserError("--epochs and --max-steps both set the run's length. Give only one.")
    if config.width and config.width % 8:
        raise UserError(f"--width must be a multiple of 8. Try {round(config.width / 8) * 8}.")
    if config.mel_norm == "utterance" and (config.streaming or config.pretrained):
        raise UserError("this encoder has features of its own. Leave --mel-norm out.")
    if config.streaming and config.pretrained:
        raise UserError("a pretrained encoder takes whole utterances. Leave --streaming out.")
    # Such a model may write a word too late to show where to cut.
    if config.splice and (config.streaming or config.pretrained):
        raise UserError("--splice is not for a streaming or pretrained model. Give --splice 0.")
    if config.min_seconds > config.max_seconds:
        raise UserError("--min-seconds is above --max-seconds, which leaves nothing. Lower it.")


def check_not_for_pretrained(config: Any) -> None:
    """Ask once it is known that the model is not pretrained, as --init may bring one."""
    for name in "encoder_lr", "freeze_steps", "train_layers", "language":
        if getattr(config, name) not in (None, 0):
            raise UserError(f"{flag(name)} is for --pretrained. Leave it out.")
    if "published" in (config.tokens, config.head):
        raise UserError("a published head or its tokens need --pretrained. Leave them out.")
