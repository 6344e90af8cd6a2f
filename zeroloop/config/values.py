"""Converting the text of a flag or a recipe key to the type that its setting declares."""

import json
import math
import os
import re
import types
from collections.abc import Mapping
from dataclasses import Field
from typing import Any, Literal, TypeAlias, Union, get_args, get_origin

from zeroloop.config.limits import check_depth, too_deep
from zeroloop.config.messages import UserError, without_secrets
from zeroloop.config.urls import refuse_url

TypeHint: TypeAlias = Any  # a setting's annotation, such as `int | Literal["auto"]`
RawValue: TypeAlias = Any  # text, a list or mapping from YAML, or True for a flag that has no value
SettingValue: TypeAlias = Any  # of the type that the setting declares
RawValues = dict[str, RawValue]  # by the setting's name
SettingValues = dict[str, SettingValue]

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
NULLS = ("", "none", "null", "~")
TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
LIST_TYPES = (tuple, list)
MAPPING_TYPES = (dict, Mapping)

# As in the Trainer, a value between 0 and 1 is a fraction of the run's steps.
STEP_COUNTS = ("warmup_steps", "logging_steps", "eval_steps", "save_steps")
# 2.000 is two in English, and two thousand in German.
GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
COUNT_KEY = r"\b\w{1,40}(?:_steps|_batch_size|_per_gpu)"
GROUPED_COUNT = re.compile(rf"""({COUNT_KEY})["']?\s*:\s*["']?({GROUPED_NUMBER.pattern})(?![\deE])""")
JSON_LIST = re.compile(r'\[\s*(".*"|[-+\d.,eE\s]*)\s*\]', re.DOTALL)  # of text or numbers; [ab].csv is a pattern


def normalized(raw: RawValue) -> str:
    """The value as lower-case text, for comparing it with a fixed word."""
    return str(raw).strip().lower()


def union_members(hint: TypeHint) -> tuple[TypeHint, ...]:
    """`int | None` gives (int, NoneType), and a plain `int` gives (int,)."""
    is_union = get_origin(hint) in (Union, types.UnionType)
    return get_args(hint) if is_union else (hint,)


def plain_type_of(hint: TypeHint) -> TypeHint:
    """`tuple` for `tuple[str, ...]`."""
    return get_origin(hint) or hint


def convert(field: Field[SettingValue], hint: TypeHint, raw: RawValue, where: str) -> SettingValue:
    """The value as the first type in `hint` that accepts it. `where` says in an error where the value was written."""
    # The Hugging Face Trainer spells "no limit" as max_steps -1.
    nulls = (*NULLS, "-1") if field.name == "max_steps" else NULLS
    if type(None) in union_members(hint) and normalized(raw) in nulls:
        return None

    problem = f"{field.name} {where} is {without_secrets(repr(raw))}"
    if raw is True:
        problem = f"{field.name} {where} has no value"
    is_count = int in union_members(hint) or field.name in (*STEP_COUNTS, "val_size")
    if is_count and GROUPED_NUMBER.fullmatch(normalized(raw)):
        raise ambiguous_count(problem, raw)
    if isinstance(raw, str) and any(plain_type_of(member) in MAPPING_TYPES for member in union_members(hint)):
        check_written_counts(raw, f"in {field.name} {where}")

    takes = describe_type(hint)
    if field.name in STEP_COUNTS:
        if fraction := parse_fraction(raw):
            return fraction
        hint = int
        takes = "a whole number, or a fraction of the run below 1"

    for member in union_members(hint):
        try:
            value = parse_as(member, raw)
        except (ValueError, KeyError):
            continue
        except RecursionError:
            raise too_deep(f"{field.name} {where}") from None
        check_depth(value, f"{field.name} {where}")
        for item in value if isinstance(value, LIST_TYPES) else [value]:
            if isinstance(item, int | float):
                check_bounds(field, item, problem)
        if field.metadata.get("path"):
            refuse_url(value, field.name)  # or the error that the file is missing would print it
            return expand_home(value)
        return value
    if takes == "a mapping":
        takes += ", which in a flag is JSON: '{\"name\": 1}'"
    raise UserError(f"{problem}. It takes {takes}.")


def ambiguous_count(problem: str, number: str) -> UserError:
    without_separator = re.sub(r"[.,]", "", number)
    return UserError(f"{problem}, which is ambiguous. Write {without_separator}, or a number without decimals.")


def check_written_counts(text: str, where: str) -> None:
    """For the text of a mapping or a DeepSpeed config. Once that is parsed, 2.000 is 2.0."""
    if match := GROUPED_COUNT.search(text):
        name, number = match.groups()
        raise ambiguous_count(f"{name} {where} is {number}", number)


def parse_fraction(raw: RawValue) -> float | None:
    """The value, if it is a number between 0 and 1."""
    try:
        number = float(normalized(raw))
    except ValueError:
        return None
    return number if 0 < number < 1 else None


def steps_between(interval: float, total_steps: int) -> int:
    """`logging_steps`, `eval_steps` or `save_steps` in steps. A fraction is rounded up, as the Trainer does."""
    return math.ceil(interval * total_steps) if interval < 1 else int(interval)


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
    plain_type = plain_type_of(hint)
    if plain_type in LIST_TYPES:
        return plain_type(parse_as(item_type(hint), item) for item in split_list(raw))
    if plain_type in MAPPING_TYPES:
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


def item_type(list_hint: TypeHint) -> TypeHint:
    return next(iter(get_args(list_hint)), str)


def split_list(raw: RawValue) -> list[RawValue]:
    """A YAML list, a JSON list, or one string with commas between the items."""
    if isinstance(raw, list):
        items = raw
    elif not isinstance(raw, str):
        raise ValueError(raw)
    elif os.path.exists(raw.strip()):  # a file's name may contain a comma
        items = [raw]
    elif JSON_LIST.fullmatch(raw.strip()):
        items = json.loads(raw, parse_int=str, parse_float=str)
    else:
        items = raw.split(",")
    return [item for item in items if normalized(item) not in NULLS]


def parse_mapping(raw: RawValue) -> dict[str, SettingValue]:
    """A YAML mapping, or a JSON object. Its values must be JSON's, since it is saved in run.json."""
    mapping = json.loads(raw) if isinstance(raw, str) else raw
    if not isinstance(mapping, dict):
        raise ValueError(raw)
    try:
        return json.loads(json.dumps(mapping, allow_nan=False))
    except TypeError:
        raise ValueError(raw) from None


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
        plain_type = plain_type_of(member)
        if plain_type is Literal:
            alternatives += [str(option) for option in get_args(member)]
        elif plain_type in LIST_TYPES:
            alternatives.append("a list of numbers" if item_type(member) in (int, float) else "a list of names")
        elif plain_type in MAPPING_TYPES:
            alternatives.append("a mapping")
        elif member is not type(None):
            alternatives.append(TYPE_NAMES[plain_type])
    return " or ".join(alternatives)
