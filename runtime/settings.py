"""A dataclass of settings as flags, as `--help` and as a TOML or JSON file, each value checked."""

import argparse
import json
import math
import tomllib
import typing
from dataclasses import Field, field, fields
from pathlib import Path
from typing import Any

from console import Parser, UserError, nearest


def setting(default: Any, help: str, **rules: object) -> Any:
    """Rules: `choices`, `least`, `above`, `below`, and `free` if a resumed run may change it."""
    return field(default=default, metadata={"help": help, **rules})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _kind(setting: Field) -> Any:
    return (typing.get_args(setting.type) or [setting.type])[0]


def checked(setting: Field, value: Any) -> Any:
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


def _read_file(dataclass: type, path: Path) -> dict[str, Any]:
    """Settings from TOML, or from JSON such as a run's own config.json."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
        found = json.loads(text) if text.lstrip().startswith("{") else tomllib.loads(text)
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: {error}. --config takes a TOML or JSON file in UTF-8.") from None
    settings = {key.replace("-", "_"): value for key, value in found.items() if key != "format"}
    known = {setting.name: setting for setting in fields(dataclass)}
    try:
        for key in settings:
            if key not in known:
                raise UserError(f"there is no setting {key}. {nearest(key, known)}")
        return {key: checked(known[key], value) for key, value in settings.items()}
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def read_command_line(
    dataclass: type, script: str, about: str, argv: list[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings in the file of `--config`, and those of the other flags."""
    parser = Parser(script, description=about, argument_default=argparse.SUPPRESS)
    parser.add_argument(
        "--config", metavar="FILE", help="Read settings from TOML or JSON. Flags override them."
    )
    for setting in fields(dataclass):
        default, rules = setting.default, setting.metadata
        shown = " ".join(default) if isinstance(default, tuple) else default
        help = rules["help"] + (f" Default: {shown}." if shown else "")
        choices = "|".join(map(str, rules.get("choices", ())))
        options: dict[str, Any] = {"metavar": choices or {int: "N", float: "X"}.get(_kind(setting))}
        if isinstance(default, tuple):
            options = {"nargs": "+", "action": "extend"}
        elif isinstance(default, bool):
            options = {"action": "store_true"}
        parser.add_argument(flag(setting.name), help=help, **options)
    flags = vars(parser.read(argv))
    return _read_file(dataclass, Path(flags.pop("config"))) if "config" in flags else {}, flags
