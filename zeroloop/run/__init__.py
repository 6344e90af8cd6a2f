"""The run folder, the shard index, the log, and agreement between ranks.

The names here load on first use, so that a supervisor can import `status`, `folder` and `files` without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zeroloop.checkpointing.saved import Checkpoint
    from zeroloop.ds_internals.shards import Shards
    from zeroloop.run.training_run import Run

__all__ = ["Checkpoint", "Run", "Shards"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = {"Checkpoint": "checkpointing.saved", "Run": "run.training_run", "Shards": "ds_internals.shards"}[name]
    return getattr(importlib.import_module(f"zeroloop.{module}"), name)
