"""The run folder, the shard index, the log, and agreement between ranks.

The names here load on first use, so that a supervisor can import `status`, `folder` and `files` without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zeroloop.run.run import Run
    from zeroloop.run.saved import Checkpoint
    from zeroloop.run.shards import Shards

__all__ = ["Checkpoint", "Run", "Shards"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = {"Checkpoint": "saved", "Run": "run", "Shards": "shards"}[name]
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
