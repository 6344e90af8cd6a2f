"""The little that the supervisor reads from train.py's arguments. Mistakes in them are left for train.py to report."""

import re
from contextlib import suppress

from zeroloop.config import UserError
from zeroloop.config.parse import split_arguments
from zeroloop.config.text import read_text
from zeroloop.config.values import RawValues, normalized

NON_TRAINING_MODES = ("preview", "preview_file", "loss_of", "dry_run", "profile", "help")
OFF = ("false", "no", "off", "0", "none", "null", "~")
START_OVER_FLAG = re.compile(r"--start[_-]over(?P<inline_value>=.*)?", re.DOTALL)
START_OVER_KEY = re.compile(r"""^[^#\n]*\bstart[_-]over["']?\s*:\s*["']?(?P<value>\w*)""", re.IGNORECASE | re.MULTILINE)


def given_flags(arguments: list[str]) -> RawValues:
    with suppress(UserError):
        return split_arguments(arguments)[1]
    return {}


def recipe_text(arguments: list[str]) -> str:
    """Empty if no recipe is named, or if it cannot be read."""
    with suppress(UserError):
        recipe, _ = split_arguments(arguments)
        if recipe:
            return read_text(recipe, "recipe")
    return ""


def trains_no_run(arguments: list[str]) -> bool:
    """Whether the flags ask for a preview, a dry run or the like."""
    flags = given_flags(arguments)
    return any(name in flags and normalized(flags[name]) not in OFF for name in NON_TRAINING_MODES)


def starts_over(arguments: list[str]) -> bool:
    flags = given_flags(arguments)
    if "start_over" in flags:
        return normalized(flags["start_over"]) not in OFF
    return recipe_starts_over(arguments)


def recipe_starts_over(arguments: list[str]) -> bool:
    return any(match["value"].lower() not in OFF for match in START_OVER_KEY.finditer(recipe_text(arguments)))


def without_start_over(arguments: list[str]) -> list[str]:
    """The arguments for any attempt but the first, which must keep what the run has saved."""
    kept = []
    value_may_follow = False
    for argument in arguments:
        is_its_value = value_may_follow and not argument.startswith("--")
        flag = START_OVER_FLAG.fullmatch(argument)
        value_may_follow = flag is not None and not flag["inline_value"]
        if not flag and not is_its_value:
            kept.append(argument)
    if recipe_starts_over(kept):
        kept.append("--start_over=false")
    return kept
