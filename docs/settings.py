"""Write settings.md from the dataclass: python docs/settings.py"""

import inspect
import re
import sys
from dataclasses import fields
from pathlib import Path
from typing import get_type_hints

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from zeroloop.config import Settings
from zeroloop.config.parse import describe

PAGE = Path(__file__).with_suffix(".md")
INTRODUCTION = """# Settings

Each is a key of a YAML recipe and a flag: `python train.py recipe.yaml --learning_rate 1e-4`. Flags beat the recipe,
and a list is written with commas. A relative path in a recipe is looked for in the working folder, then beside the
recipe. A setting marked \\* defines the run, which [cannot continue](checkpoints.md#starting-again) with another
value of it. Add your own to `Settings` in `train.py`. `python docs/settings.py` writes this page."""


def page() -> str:
    lines, hints = [INTRODUCTION], get_type_hints(Settings)
    # A comment after an empty line, above a setting, starts a group.
    groups = {name: title for title, name in re.findall(r"\n\n    # (.+)\n    (\w+):", inspect.getsource(Settings))}
    for each in fields(Settings):
        if each.name in groups:
            lines += ["", f"## {groups[each.name]}", "", "| Setting | Takes | Default | |", "|---|---|---|---|"]
        default = ",".join(each.default) if isinstance(each.default, tuple) else each.default
        shown = "" if default in (None, "") else f"`{str(default).lower()}`"
        name = f"`{each.name}`" + " \\*" * each.metadata["defines_run"]
        lines.append(f"| {name} | {describe(hints[each.name])} | {shown} | {each.metadata['help']} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
