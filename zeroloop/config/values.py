"""Converting the text of a flag or a recipe key to the type that its setting declares."""

import json
import math
import os
import types
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import Field
from typing import Any, Literal, TypeAlias, Union, get_args, get_origin

import yaml

from zeroloop.config.messages import UserError

TypeHint: TypeAlias = Any  # a setting's annotation, such as `int | Literal["auto"]`
RawValue: TypeAlias = Any  # text, a list or mapping from YAML, or True for a flag that has no value
SettingValue: TypeAlias = Any  # of the type that the setting declares
RawValues = dict[str, RawValue]  # by the setting's name
SettingValues = dict[str, SettingValue]

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
NULLS = ("", "none", "null", "~")
TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "a list of names",
    Mapping: "a mapping",
}


def normalized(raw: RawValue) -> str:
    """The value as lower-case text, for comparing it with a fixed word."""
    return str(raw).strip().lower()


def union_members(hint: TypeHint) -> tuple[TypeHint, ...]:
    """`int | None` gives (int, NoneType), and a plain `int` gives (int,)."""
    is_union = get_origin(hint) in (Union, types.UnionType)
    return get_args(hint) if is_union else (hint,)


def convert(field: Field[SettingValue], hint: TypeHint, raw: RawValue, where: str) -> SettingValue:
    """The value as the first type in `hint` that accepts it. `where` says in an error where the value was written."""
    # The Hugging Face Trainer spells "no limit" as max_steps -1.
    nulls = (*NULLS, "-1") if field.name == "max_steps" else NULLS
    if type(None) in union_members(hint) and normalized(raw) in nulls:
        return None

    problem = f"{field.name} {where} has no value" if raw is True else f"{field.name} {where} is {raw!r}"
    for member in union_members(hint):
        try:
            value = parse_as(member, raw)
        except (ValueError, KeyError):
            continue
        if isinstance(value, int | float):
            check_bounds(field, value, problem)
        return expand_home(value) if field.metadata.get("path") else value
    raise UserError(f"{problem}. It takes {describe_type(hint)}.")


def check_bounds(field: Field[SettingValue], number: float, problem: str) -> None:
    least = field.metadata.get("least")
    if least is not None and number < least:
        raise UserError(f"{problem}. It must be at least {least}.")
    below = field.metadata.get("below")
    if below is not None and number >= below:
        raise UserError(f"{problem}. It must be below {below}.")


def expand_home(paths: str | tuple[str, ...]) -> str | tuple[str, ...]:
    if isinstance(paths, tuple):
        return tuple(os.path.expanduser(path) for path in paths)
    return os.path.expanduser(paths)


def parse_as(hint: TypeHint, raw: RawValue) -> SettingValue:
    """`hint` is a single type, not a union. Raises ValueError or KeyError if the value is not of that type."""
    if hint is bool:
        return BOOLEANS[normalized(raw)]
    if get_origin(hint) is tuple:
        return parse_list(raw)
    if get_origin(hint) is Mapping:
        return parse_mapping(raw)
    if not isinstance(raw, str):
        raise ValueError(raw)

    text = raw.strip()
    if get_origin(hint) is Literal:
        options = {str(option): option for option in get_args(hint)}
        return options[text.lower()]
    if hint is str:
        return text
    if hint is int:
        return parse_int(text)
    if hint is float:
        return parse_float(text)
    raise ValueError(raw)


def parse_list(raw: RawValue) -> tuple[str, ...]:
    """A YAML list of strings, or one string with commas between the items."""
    if isinstance(raw, list) and all(isinstance(item, str) for item in raw):
        items = raw
    elif not isinstance(raw, str):
        raise ValueError(raw)
    elif raw.strip() == "[]":
        items = []
    elif os.path.exists(raw.strip()):  # a file's name may contain a comma
        items = [raw]
    else:
        items = raw.split(",")
    return tuple(item.strip() for item in items if normalized(item) not in NULLS)


def parse_mapping(raw: RawValue) -> dict[str, Any]:
    """A YAML mapping, or one as text. A value that reads as JSON, such as 1e-6 or true, gets that type."""
    try:
        mapping = yaml.load(raw, yaml.BaseLoader) if isinstance(raw, str) else raw
    except yaml.YAMLError:
        raise ValueError(raw) from None
    if not isinstance(mapping, dict):
        raise ValueError(raw)
    values = dict(mapping)
    for key, text in mapping.items():
        with suppress(ValueError, TypeError):
            values[key] = json.loads(text)
    return values


def parse_int(text: str) -> int:
    """Also accepts forms such as 1e3 and 8.0."""
    if text.isdigit():
        return int(text)  # going through a float would round a large number
    number = parse_float(text)
    if not number.is_integer():
        raise ValueError(text)
    return int(number)


def parse_float(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(text)
    return number


def describe_type(hint: TypeHint) -> str:
    """What a setting takes, in words: `int | Literal["auto"]` gives "a whole number or auto"."""
    alternatives: list[str] = []
    for member in union_members(hint):
        if get_origin(member) is Literal:
            alternatives += [str(option) for option in get_args(member)]
        elif member is not type(None):
            plain_type: TypeHint = get_origin(member) or member  # `tuple` for `tuple[str, ...]`
            alternatives.append(TYPE_NAMES[plain_type])
    return " or ".join(alternatives)
