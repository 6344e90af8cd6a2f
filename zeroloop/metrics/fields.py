"""The log's own fields, and the checks on the metrics that a user adds to them."""

import math
from collections.abc import Mapping
from typing import SupportsFloat

import numpy as np
from torch import Tensor

from zeroloop.config import UserError

Scalar = Tensor | float

EVAL_PREFIX = "eval_"
OWN_FIELDS = (
    "current_steps",
    "total_steps",
    "loss",
    "lr",
    "epoch",
    "percentage",
    "elapsed_time",
    "remaining_time",
    "grad_norm",
    "tokens_per_second",
    "num_input_tokens_seen",
    "mfu",
    "peak_memory_gib",
    "skipped_steps",
    "eval_loss",
)


def check_metrics(metrics: Mapping[str, Scalar]) -> None:
    """It reads no tensor's value, so it causes no host sync."""
    for name, value in metrics.items():
        if name in OWN_FIELDS:
            raise UserError(f"{name} is one of the log's own fields. Give your metric another name, such as my_{name}.")
        if isinstance(value, Tensor | np.ndarray) and math.prod(value.shape) != 1:
            raise UserError(f"The metric {name} has shape {list(value.shape)}. Log one number, such as its sum.")
        if not isinstance(value, SupportsFloat):
            raise UserError(f"The metric {name} is a {type(value).__name__}. Log one number.")


def eval_fields(loss: Scalar, metrics: Mapping[str, Scalar]) -> dict[str, Scalar]:
    """An evaluation's values by their names in the log, which all start with eval_."""
    fields: dict[str, Scalar] = {}
    for name, value in metrics.items():
        field = EVAL_PREFIX + name.removeprefix(EVAL_PREFIX)
        if field in fields:
            raise UserError(f"Two metrics would both be logged as {field}. Give one of them another name.")
        fields[field] = value
    check_metrics(fields)
    return {"eval_loss": loss, **fields}
