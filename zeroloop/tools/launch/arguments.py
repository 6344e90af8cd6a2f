"""The little that the supervisor reads from train.py's arguments. Mistakes in them are left for train.py to report."""

import re
from contextlib import suppress
from pathlib import Path

from zeroloop.config import UserError
from zeroloop.config.parse import split_arguments
from zeroloop.config.recipe import load_recipe, read_recipe_text
from zeroloop.config.values import RawValues, normalized

NON_TRAINING_MODES = ("preview", "preview_file", "loss_of", "dry_run", "profile", "help")
OFF = ("", "false", "no", "off", "0", "none", "null", "~")
START_OVER_FLAG = re.compile(r"--start[_-]over(?P<inline_value>=.*)?", re.DOTALL)


def given_values(arguments: list[str]) -> RawValues:
    """The recipe's keys with the flags over them, as far as they can be read."""
    values: RawValues = {}
    with suppress(UserError):
        recipe, values = split_arguments(arguments)
        if recipe:
            values = load_recipe(Path(recipe)) | values
    return values


def recipe_text(arguments: list[str]) -> str:
    """Empty if no recipe is named, or if it cannot be read."""
    with suppress(UserError):
        recipe, _ = split_arguments(arguments)
        if recipe:
            return read_recipe_text(Path(recipe))
    return ""


def is_on(name: str, values: RawValues) -> bool:
    return name in values and normalized(values[name]) not in OFF


def trains_no_run(arguments: list[str]) -> bool:
    """Whether they ask for a preview, a dry run or the like."""
    values = given_values(arguments)
    return any(is_on(name, values) for name in NON_TRAINING_MODES)


def starts_over(arguments: list[str]) -> bool:
    return is_on("start_over", given_values(arguments))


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
    if starts_over(kept):  # by its recipe
        kept.append("--start_over=false")
    return kept
