"""Generate docs/settings.md from the `Settings` dataclass: python docs/settings.py"""

import inspect
import re
import sys
from dataclasses import Field, fields
from pathlib import Path
from typing import get_type_hints

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from zeroloop.config import Settings
from zeroloop.config.help_text import describe_default
from zeroloop.config.values import SettingValue, TypeHint, describe_type

PAGE = Path(__file__).with_suffix(".md")
INTRODUCTION = """# Settings

Each setting is both a key of a YAML recipe and a flag: `python train.py recipe.yaml --learning_rate 1e-4`. Flags
override the recipe, and a list is written with commas. A relative path in a recipe is looked for in the working
directory, then beside the recipe. A setting marked \\* defines the run, which
[cannot be resumed](checkpoints.md#starting-again) with another value of it. Add your own to `Settings` in `train.py`.
`python docs/settings.py` generates this page."""
TABLE_HEADER = ["| Setting | Takes | Default | Meaning |", "|---|---|---|---|"]


def page() -> str:
    hints = get_type_hints(Settings)
    headings = headings_by_first_setting()
    lines = [INTRODUCTION]
    for field in fields(Settings):
        if field.name in headings:
            lines += ["", f"## {headings[field.name]}", "", *TABLE_HEADER]
        lines.append(table_row(field, hints[field.name]))
    return "\n".join(lines) + "\n"


def headings_by_first_setting() -> dict[str, str]:
    """In the dataclass's source, a comment between an empty line and a setting starts a section."""
    matches = re.findall(r"\n\n    # (.+)\n    (\w+):", inspect.getsource(Settings))
    return {name: heading for heading, name in matches}


def table_row(field: Field[SettingValue], hint: TypeHint) -> str:
    name = f"`{field.name}`"
    if field.metadata["defines_run"]:
        name += " \\*"
    default = describe_default(field)
    if default:
        default = f"`{default}`"
    return f"| {name} | {describe_type(hint)} | {default} | {field.metadata['help']} |"


if __name__ == "__main__":
    PAGE.write_text(page())
