"""The default `output_dir`, such as runs/Qwen2.5-7B-train-1a2b3c4d.

The same command must give the same name on any number of ranks and in any later release, or it would not find the run
that it should resume. So nothing that enters the name may ever change.
"""

import hashlib
import json
import os
import re
from dataclasses import fields
from pathlib import Path

from zeroloop.config.settings import Settings
from zeroloop.config.values import SettingValues

BATCH_FACTORS = ("per_device_train_batch_size", "gradient_accumulation_steps")
DIGEST_LENGTH = 8


def default_output_dir(settings: Settings) -> str:
    model_name = Path(settings.model_name_or_path).name
    dataset_name = Path(settings.dataset[0]).name.split(".")[0]
    serialized = json.dumps(values_that_name_the_run(settings), sort_keys=True)
    digest = hashlib.sha256(serialized.encode()).hexdigest()[:DIGEST_LENGTH]
    name = re.sub(r"[^\w.]+", "-", f"{model_name}-{dataset_name}-{digest}")
    return os.path.join("runs", name.strip("-"))


def values_that_name_the_run(settings: Settings) -> SettingValues:
    """Settings at their default are left out, so that a setting added in a later release changes no name."""
    values: SettingValues = {}
    sections = settings.defining_sections()
    if sections:
        values["deepspeed"] = sections

    defaults = type(settings)()
    for field in fields(settings):
        value = getattr(settings, field.name)
        names_the_run = field.metadata.get("defines_run") or field.name in BATCH_FACTORS
        if not names_the_run or value == getattr(defaults, field.name):
            continue
        if field.metadata.get("path"):
            paths = value if isinstance(value, tuple) else (value,)
            value = [os.path.relpath(path) for path in paths]
        values[field.name] = value
    return values
