"""Settings, DeepSpeed configs and errors. Nothing here imports torch."""

import importlib
from typing import Any

from zeroloop.config.messages import UserError, exit_on_user_error, notice, print_rank0, require
from zeroloop.config.parse import read_settings
from zeroloop.config.settings import Settings, setting

__all__ = [
    "Settings",
    "UserError",
    "exit_on_user_error",
    "notice",
    "print_rank0",
    "read_settings",
    "require",
    "setting",
]


def __getattr__(name: str) -> Any:
    if name in ("plain_errors", "say"):  # released names
        return getattr(importlib.import_module("zeroloop.compat.config"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
