"""Rebuilding the settings that a saved model was trained with, from its run.json or its manifest."""

import os
from dataclasses import fields, make_dataclass
from typing import Any

from zeroloop.config import Settings
from zeroloop.run import identity
from zeroloop.run.folder import RunRecord

SettingValues = dict[str, Any]  # by name, as JSON holds them

# For these, a run's identity holds a digest of the content, or nothing, and not the setting's value.
NOT_VALUES_IN_IDENTITY = ("model_name_or_path", *identity.SEEN_IN_THE_TOKENS)


def saved_values(record: RunRecord, run_identity: SettingValues) -> SettingValues:
    """The defaults, overridden by the record's settings, and then by the identity, which travels with the weights."""
    values = identity.values_of(Settings()) | record.get("settings", {})
    return values | {name: value for name, value in run_identity.items() if name not in NOT_VALUES_IN_IDENTITY}


def resolve_paths(values: SettingValues, working_folder: str) -> SettingValues:
    """A run's relative paths are relative to the folder in which it was started."""
    resolved = dict(values)
    for field in fields(Settings):
        value = values[field.name]
        if not field.metadata.get("path") or not value:
            continue
        if isinstance(value, list):
            resolved[field.name] = [resolve_path(name, working_folder) for name in value]
        else:
            resolved[field.name] = resolve_path(value, working_folder)
    return resolved


def resolve_path(name: str, working_folder: str) -> str:
    """A name that is not found there, such as one on the Hub, stays as it is."""
    path = os.path.join(working_folder, name)
    is_glob = "*" in name
    found = os.path.exists(os.path.dirname(path) if is_glob else path)
    return os.path.normpath(path) if found else name


def build_settings(values: SettingValues) -> Settings:
    """An instance of a subclass of Settings that also has the fields which the user added in their train.py.

    The run's saved model_setup.py may read those, and `evaluate` passes them back to train.py. The values are not
    validated again: they were when the run began.
    """
    defaults = {field.name: field.default for field in fields(Settings)}
    user_fields = [(name, object, None) for name in values if name not in defaults]
    settings_class = make_dataclass("SavedSettings", user_fields, bases=(Settings,))
    values = dict(values)
    for name, default in defaults.items():
        if isinstance(default, tuple) and isinstance(values[name], list):  # JSON has turned the tuple into a list
            values[name] = tuple(values[name])
    return settings_class().with_values(**values)
