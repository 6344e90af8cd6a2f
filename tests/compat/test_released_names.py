"""The names that release 0.1.0 exported, and their members, still exist and take the same arguments."""

import importlib
import inspect
import json
from operator import attrgetter
from pathlib import Path

# "module:name" gives the parameters that it had in the release, or null if it is not called.
RELEASED = json.loads((Path(__file__).parent / "released_names.json").read_text())


def parameters_today(key, count):
    module, name = key.split(":")
    value = attrgetter(name)(importlib.import_module(module))
    return list(inspect.signature(value).parameters)[:count] if count else []


def test_every_released_name_takes_its_released_arguments_in_their_order():
    released = {key: parameters or [] for key, parameters in RELEASED.items()}
    assert {key: parameters_today(key, len(parameters)) for key, parameters in released.items()} == released
