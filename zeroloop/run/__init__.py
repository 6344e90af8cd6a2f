"""One training run: its folder, its identity, the rules for starting it again, and its status.

    lifecycle.py      stop signals, status.json and the orderly exit of one start of train.py
    opening.py        `open_run`: takes output_dir and returns the TrainingRun
    resume_policy.py  whether this start continues, replaces or must not touch what is in output_dir
    training_run.py   what the loop calls after each step

The supervisor imports `folder` and `status`, so this file imports no torch.
"""

import importlib
from typing import Any

RELEASED_NAMES = {
    "Run": "zeroloop.compat.run",
    "Shards": "zeroloop.compat.checkpoints",
    "Checkpoint": "zeroloop.compat.checkpoints",
}


def __getattr__(name: str) -> Any:
    if name in RELEASED_NAMES:
        return getattr(importlib.import_module(RELEASED_NAMES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
