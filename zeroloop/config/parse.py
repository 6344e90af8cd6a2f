"""Reading the command line and the recipe into checked settings.

From the lowest priority to the highest, a value comes from: the dataclass's default, the quick-start recipe, a
DeepSpeed config or an adapter's config, the user's recipe, a flag. If one of those configs contradicts the recipe or a
flag, that is an error.
"""

import difflib
import glob
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TypeVar, get_type_hints

from zeroloop.config.differences import report_differences
from zeroloop.config.foreign_key_tables import NEAREST_SETTINGS
from zeroloop.config.foreign_keys import is_foreign_key, without_foreign_keys
from zeroloop.config.help_text import help_text
from zeroloop.config.hub_cache import use_cache_dir
from zeroloop.config.messages import UserError, did_you_mean, print_rank0, without_secrets
from zeroloop.config.output_dir import default_output_dir
from zeroloop.config.overrides import adapter_overrides, apply_overrides, ds_config_overrides
from zeroloop.config.recipe import load_recipe
from zeroloop.config.settings import Settings
from zeroloop.config.urls import refuse_url, without_urls
from zeroloop.config.values import RawValues, SettingValues, convert

S = TypeVar("S", bound=Settings)

MIN_WORD_SIMILARITY = 0.75  # a word of four letters may have two of them swapped


def read_settings(kind: type[S], arguments: Sequence[str] | None = None, quick_start: Path | None = None) -> S:
    """Read `[recipe.yaml] [--setting value ...]` into `kind`, which is `Settings` or a subclass.

    Flags override the recipe. If neither names a model or a dataset, the `quick_start` recipe supplies the defaults.
    """
    recipe, flags = split_arguments(sys.argv[1:] if arguments is None else arguments)
    if "help" in flags:
        print_rank0(help_text(kind))
        raise SystemExit(0)

    refuse_url(recipe, "The recipe's argument")
    recipe_keys = load_recipe(Path(recipe)) if recipe else {}
    given = convert_recipe(kind, recipe_keys, Path(recipe)) if recipe else {}
    given |= convert_all(kind, flags, "on the command line", recipe=given)
    if 0 < given.get("warmup_steps", 0) < 1:  # the Trainer's way to give a ratio
        given["warmup_ratio"] = given.pop("warmup_steps")
    defaults: SettingValues = {}
    if quick_start and "model_name_or_path" not in given and "dataset" not in given:
        defaults = quick_start_defaults(kind, quick_start, given)
    settings = kind(**(defaults | given))
    settings.given = set(given)

    if settings.deepspeed:
        apply_overrides(settings, ds_config_overrides(settings))
    if settings.adapter_name_or_path and not settings.loss_of:  # --loss_of loads a saved model instead of this adapter
        apply_overrides(settings, adapter_overrides(settings))

    # The quick start's global batch size must not override factors that the user or a DeepSpeed config gave.
    has_batch_factors = settings.per_device_train_batch_size or settings.gradient_accumulation_steps
    has_global_batch_size = "global_batch_size" in settings.given or "global_batch_size" in settings.stated_by
    if has_batch_factors and not has_global_batch_size:
        settings.global_batch_size = None

    settings.check()
    if not settings.output_dir:
        settings.output_dir = default_output_dir(settings)
    use_cache_dir(settings.cache_dir)

    if was_written_for_another_trainer(kind, recipe_keys, flags):
        report_differences(settings, recipe_keys | flags)
    return settings


def was_written_for_another_trainer(settings_class: type[Settings], recipe_keys: RawValues, flags: RawValues) -> bool:
    """A key that only another trainer has shows it. A flag such as --bf16 does not: people type it from habit."""
    names = {*recipe_keys, *(flags.keys() - {"bf16", "fp16"})}
    setting_names = {field.name for field in fields(settings_class)}
    return any(is_foreign_key(name) for name in names - setting_names)


def quick_start_defaults(settings_class: type[Settings], path: Path, given: SettingValues) -> SettingValues:
    """The quick-start recipe, without the keys that would conflict with what the user gave, or override it."""
    defaults = convert_recipe(settings_class, load_recipe(path), path)
    if "val_size" in given:
        defaults.pop("eval_dataset", None)
    if "warmup_ratio" in given:
        defaults.pop("warmup_steps", None)
    return defaults


def split_arguments(arguments: Sequence[str]) -> tuple[str | None, RawValues]:
    """The recipe's path, and the flags' values as text. A flag without a value is True."""
    recipe = None
    flags: RawValues = {}
    remaining = ["--help" if argument == "-h" else argument for argument in arguments]
    while remaining:
        argument = remaining.pop(0)
        if argument.startswith("--"):
            name, equals_sign, inline_value = argument.removeprefix("--").partition("=")
            name = name.replace("-", "_")
            if equals_sign:
                flags[name] = inline_value
            elif remaining and not remaining[0].startswith("--"):
                flags[name] = remaining.pop(0)
            else:
                flags[name] = True
        elif recipe is None and "=" not in argument:
            recipe = argument
        else:
            raise UserError(
                f"Unexpected argument {without_secrets(without_urls(repr(argument)))}. "
                "Give one recipe, then --setting value; join a list with commas."
            )
    flags.pop("local_rank", None)  # DeepSpeed's launcher adds this flag, but it sets LOCAL_RANK as well
    return recipe, flags


def convert_recipe(settings_class: type[Settings], raw_values: RawValues, path: Path) -> SettingValues:
    values = convert_all(settings_class, raw_values, f"in {path}")
    for field in fields(settings_class):
        value = values.get(field.name)
        if not value or not field.metadata.get("path"):
            continue
        if isinstance(value, tuple):
            values[field.name] = tuple(resolve_path(name, path.parent) for name in value)
        else:
            values[field.name] = resolve_path(value, path.parent)
    return values


def resolve_path(name: str, recipe_folder: Path) -> str:
    """A relative path or glob is looked for in the working directory first, and then in the recipe's folder."""
    if glob.glob(name):
        return name
    if glob.glob(os.path.join(glob.escape(str(recipe_folder)), name)):
        return os.path.relpath(recipe_folder / name)
    return name  # it may be a name on the Hub


def convert_all(
    settings_class: type[Settings], raw_values: RawValues, where: str, recipe: SettingValues | None = None
) -> SettingValues:
    """Convert a recipe's keys, or the flags on top of `recipe`, to typed values. `where` names them in an error."""
    fields_by_name = {field.name: field for field in fields(settings_class)}
    hints = get_type_hints(settings_class)
    raw_values = without_foreign_keys(raw_values, fields_by_name, where, recipe or {})
    values = {}
    for name, raw in raw_values.items():  # in order, so that `stage: dpo` is reported, and not that stage's options
        if name not in fields_by_name:
            suggestion = suggest_setting(name, fields_by_name)
            raise UserError(f"Unknown setting {without_secrets(name)} {where}.{suggestion} --help lists them all.")
        values[name] = convert(fields_by_name[name], hints[name], raw, where)
    return values


def suggest_setting(name: str, setting_names: Iterable[str]) -> str:
    """A setting that lacks one of the words is no suggestion, however many letters it shares: image_column, say."""

    def has_each_word(setting_name: str) -> bool:
        spellings = [*setting_name.split("_"), setting_name.replace("_", "")]
        return all(difflib.get_close_matches(word, spellings, cutoff=MIN_WORD_SIMILARITY) for word in name.split("_"))

    if name in NEAREST_SETTINGS:
        return f" Did you mean {NEAREST_SETTINGS[name]}?"
    return did_you_mean(name, filter(has_each_word, setting_names))
