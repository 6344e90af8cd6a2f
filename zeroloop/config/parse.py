"""From a recipe and flags to checked settings."""

import glob
import hashlib
import json
import math
import os
import re
import sys
import textwrap
import types
from collections.abc import Sequence
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import yaml

from zeroloop.config.foreign_keys import without_foreign_keys
from zeroloop.config.messages import UserError, did_you_mean, print_rank0
from zeroloop.config.overrides import Stated, stated_by_adapter, stated_by_ds_config
from zeroloop.config.settings import Settings
from zeroloop.config.text import read_text

S = TypeVar("S", bound=Settings)

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
NOTHING = ("", "none", "null", "~")
KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", tuple: "a list of names"}


def read_settings(kind: type[S], arguments: Sequence[str] | None = None, quick_start: Path | None = None) -> S:
    """Read `[recipe.yaml] [--setting value ...]`. Flags beat the recipe.

    The `quick_start` recipe lies beneath both when neither names a model or data.
    """
    recipe, flags = split_arguments(sys.argv[1:] if arguments is None else arguments)
    if "help" in flags:
        print_rank0(help_text(kind))
        raise SystemExit(0)
    values = read_recipe(kind, Path(recipe)) if recipe else {}
    values |= convert_all(kind, flags, "on the command line", values.get("precision"))
    defaults: dict[str, Any] = {}
    if quick_start and not values.keys() & {"model_name_or_path", "dataset"}:
        defaults = read_recipe(kind, quick_start)
        if "val_size" in values:
            defaults.pop("eval_dataset", None)
        if "warmup_ratio" in values:
            defaults.pop("warmup_steps", None)
    settings = kind(**(defaults | values))
    settings.given = set(values)
    if settings.deepspeed:
        adopt(settings, stated_by_ds_config(settings))
    if settings.adapter_name_or_path and not settings.loss_of:  # that mode loads a saved model instead
        adopt(settings, stated_by_adapter(settings))
    factors = settings.per_device_train_batch_size or settings.gradient_accumulation_steps
    if factors and "global_batch_size" not in {*settings.given, *settings.stated_by}:
        settings.global_batch_size = None  # the quick start's
    settings.check()
    settings.output_dir = settings.output_dir or default_output_dir(settings)
    return settings


def adopt(settings: Settings, stated: Stated) -> None:
    """Let a file's values replace our defaults, but never a value that the user typed."""
    known, hints = {each.name: each for each in fields(settings)}, get_type_hints(type(settings))
    for name, (source, written) in stated.items():
        text = written if isinstance(written, list) else str(written)
        value, typed = convert(known[name], hints[name], text, f"({source})"), getattr(settings, name)
        agrees = sorted(typed) == sorted(value) if isinstance(value, tuple) else typed in (value, "auto")
        if name in settings.given and not agrees:
            cure = ', or write "auto" in the config' * source.endswith(f" in {settings.deepspeed}")
            raise UserError(f"{name} is {typed}, but {source} makes it {value}. Drop the setting{cure}.")
        setattr(settings, name, value)
        settings.stated_by[name] = source


def split_arguments(arguments: Sequence[str]) -> tuple[str | None, dict[str, Any]]:
    """The recipe's path, and the flags as text. A flag without a value is True."""
    recipe, flags, rest = None, dict[str, Any](), ["--help" if word == "-h" else word for word in arguments]
    while rest:
        word = rest.pop(0)
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            bare = not equals and (not rest or rest[0].startswith("--"))
            flags[name.replace("-", "_")] = True if bare else value if equals else rest.pop(0)
        elif recipe is None and "=" not in word:
            recipe = word
        else:
            raise UserError(
                f"Unexpected argument {word!r}. Give one recipe, then --setting value; join a list with commas."
            )
    flags.pop("local_rank", None)  # DeepSpeed's launcher adds it, and sets LOCAL_RANK as well
    return recipe, flags


def read_recipe(kind: type[Settings], path: Path) -> dict[str, Any]:
    text = read_text(path, "recipe")
    try:
        # Values stay text until a setting's type reads them: YAML itself takes 1e-4 for a string and `no` for false.
        content, tree = yaml.load(text, yaml.BaseLoader), yaml.compose(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        problem = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise UserError(f"The recipe {path} is not valid YAML: {problem}. Write one `setting: value` a line.") from None
    if tree is None or not isinstance(content, dict):
        raise UserError(f"The recipe {path} holds no settings. Write one `setting: value` a line.")
    written: dict[str, Any] = {}
    for key, _ in tree.value:
        name = key.value.strip().lower().replace("-", "_")
        if name in written:
            raise UserError(f"{path}, line {key.start_mark.line + 1}: {name} is set twice. Keep one of them.")
        written[name] = content[key.value]
    values = convert_all(kind, written, f"in {path}")
    for each in fields(kind):
        if each.metadata.get("path") and (value := values.get(each.name)):
            many = isinstance(value, tuple)
            values[each.name] = tuple(beside(path, name) for name in value) if many else beside(path, value)
    return values


def beside(recipe: Path, name: str) -> str:
    """A relative path means the working folder first, and then the recipe's own."""
    other = os.path.join(glob.escape(str(recipe.parent)), name)
    return os.path.relpath(recipe.parent / name) if not glob.glob(name) and glob.glob(other) else name


def convert_all(kind: type[Settings], written: dict[str, Any], where: str, precision: Any = None) -> dict[str, Any]:
    """`precision` is that of the recipe beneath, which `--bf16 false` or `--fp16 false` takes back."""
    known, hints = {each.name: each for each in fields(kind)}, get_type_hints(kind)
    written = without_foreign_keys(written, known, where)
    for name in sorted(written.keys() & {"bf16", "fp16"}):  # the Trainer's way to give the precision
        switch = written.pop(name)
        if (on := BOOLEANS.get(str(switch).strip().lower())) is None:
            raise UserError(f"{name} {where} is {switch!r}. It takes true or false.")
        if on and written.get("precision", "auto") not in (name, "auto"):
            raise UserError(f"Both {name} and {written['precision']} are asked for {where}. Keep one of them.")
        if on or (precision == name and "precision" not in written):
            written["precision"] = name if on else "auto"
    for name in written:
        if name not in known:
            raise UserError(f"Unknown setting {name} {where}.{did_you_mean(name, known)} --help lists them all.")
    return {name: convert(known[name], hints[name], value, where) for name, value in written.items()}


def choices(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, types.UnionType) else (hint,)


def convert(declared: Field[Any], hint: Any, written: Any, where: str) -> Any:
    # The Trainer spells "no limit" as max_steps -1.
    unset = (*NOTHING, "-1") if declared.name == "max_steps" else NOTHING
    if type(None) in choices(hint) and str(written).strip().lower() in unset:
        return None
    found = f"{declared.name} {where} " + ("has no value" if written is True else f"is {written!r}")
    for choice in choices(hint):
        try:
            value = read_as(choice, written)
        except (ValueError, KeyError):
            continue
        least, below = declared.metadata.get("least"), declared.metadata.get("below")
        if isinstance(value, int | float) and least is not None and value < least:
            raise UserError(f"{found}. It must be at least {least}.")
        if isinstance(value, int | float) and below is not None and value >= below:
            raise UserError(f"{found}. It must be below {below}.")
        if declared.metadata.get("path"):
            return tuple(map(os.path.expanduser, value)) if isinstance(value, tuple) else os.path.expanduser(value)
        return value
    raise UserError(f"{found}. It takes {describe(hint)}.")


def read_as(kind: Any, written: Any) -> Any:
    if kind is bool:
        return BOOLEANS[str(written).strip().lower()]
    if get_origin(kind) is tuple and isinstance(written, list) and all(isinstance(item, str) for item in written):
        return tuple(item.strip() for item in written if item.strip().lower() not in NOTHING)
    if not isinstance(written, str):
        raise ValueError(written)
    text = written.strip()
    if get_origin(kind) is tuple:
        whole = os.path.exists(text)  # a file's name may hold a comma
        parts = [] if text == "[]" else [text] if whole else text.split(",")
        return tuple(part.strip() for part in parts if part.strip().lower() not in NOTHING)
    if get_origin(kind) is Literal:
        return {str(option): option for option in get_args(kind)}[text.lower()]
    if kind is str:
        return text
    if kind is int and text.isdigit():
        return int(text)  # exact, where a float would round
    if kind in (int, float) and math.isfinite(number := float(text)) and (kind is float or number.is_integer()):
        return kind(number)
    raise ValueError(written)


def describe(hint: Any) -> str:
    return " or ".join(
        " or ".join(map(str, get_args(kind))) if get_origin(kind) is Literal else KIND_NAMES[get_origin(kind) or kind]
        for kind in choices(hint)
        if kind is not type(None)
    )


def help_text(kind: type[Settings]) -> str:
    lines, hints = ["usage: train.py [recipe.yaml] [--setting value ...]", ""], get_type_hints(kind)
    for each in fields(kind):
        default = ",".join(each.default) if isinstance(each.default, tuple) else each.default
        shown = "" if default in (None, "") else f"; default {str(default).lower()}"
        lines.append(f"--{each.name} ({describe(hints[each.name])}{shown})")
        lines += textwrap.wrap(each.metadata.get("help", ""), 100, initial_indent="    ", subsequent_indent="    ")
    return "\n".join(lines)


def default_output_dir(settings: Settings) -> str:
    """A name that the same command gives again, on any number of ranks and in any later release.

    So it is made of what was typed, and a setting that is left at its default, as a new one is, does not enter it.
    """
    batch, untouched = ("per_device_train_batch_size", "gradient_accumulation_steps"), type(settings)()
    typed: dict[str, Any] = {"deepspeed": sections} if (sections := settings.defining_sections()) else {}
    for each in fields(settings):
        value = getattr(settings, each.name)
        if (each.metadata.get("defines_run") or each.name in batch) and value != getattr(untouched, each.name):
            names: Any = value if isinstance(value, tuple) else (value,)
            typed[each.name] = [os.path.relpath(name) for name in names] if each.metadata.get("path") else value
    digest = hashlib.sha256(json.dumps(typed, sort_keys=True).encode()).hexdigest()[:8]
    words = Path(settings.model_name_or_path).name, Path(settings.dataset[0]).name.split(".")[0], digest
    return os.path.join("runs", re.sub(r"[^\w.]+", "-", "-".join(words)).strip("-"))
