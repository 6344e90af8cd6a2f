"""The text that `train.py --help` prints."""

import textwrap
from dataclasses import Field, fields
from typing import get_type_hints

from zeroloop.config.settings import Settings
from zeroloop.config.values import SettingValue, describe_type

WIDTH = 100
INDENT = "    "


def help_text(settings_class: type[Settings]) -> str:
    hints = get_type_hints(settings_class)
    lines = ["usage: train.py [recipe.yaml] [--setting value ...]", ""]
    for field in fields(settings_class):
        summary = describe_type(hints[field.name])
        default = describe_default(field)
        if default:
            summary += f"; default {default}"
        lines.append(f"--{field.name} ({summary})")
        lines += textwrap.wrap(field.metadata.get("help", ""), WIDTH, initial_indent=INDENT, subsequent_indent=INDENT)
    return "\n".join(lines)


def describe_default(field: Field[SettingValue]) -> str:
    """The default as one would type it, or "" if the setting is unset by default."""
    if field.default is None:
        return ""
    if isinstance(field.default, tuple):
        return ",".join(map(str, field.default)).lower()
    return str(field.default).lower()
