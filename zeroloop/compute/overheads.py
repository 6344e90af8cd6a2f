"""Work that DeepSpeed does for nothing, and how it is avoided."""

import importlib
import warnings
from typing import Any

from zeroloop.compute.device import Job


def silence_memory_reports() -> None:
    """DeepSpeed's optimizers force a debugging report as they start, each with a full garbage collection."""
    warnings.filterwarnings("ignore", r"`torch\.distributed\.", FutureWarning)  # its calls, which no user can change
    for name in ("bf16_optimizer", "zero.stage3", "zero.parameter_offload"):
        module: Any = importlib.import_module(f"deepspeed.runtime.{name}")
        module.see_memory_usage = lambda *arguments, **options: None


def drop_copies_for_one_rank(engine: Any, run: Job) -> None:
    """DeepSpeed treats one rank like many. It averages the gradient with itself, in four passes over it, and keeps
    bf16 master weights beside the bf16 weights that they equal."""
    if run.ranks > 1 or not run.settings.fast_paths:
        return
    zero = engine.optimizer
    if hasattr(zero, "bf16_groups"):
        engine.enable_backward_allreduce = False
    elif run.settings.optimizer_precision == "bf16" and hasattr(zero, "bit16_groups_flat"):
        for master, weights in zip(zero.single_partition_of_fp32_groups, zero.bit16_groups_flat, strict=True):
            master.data = weights.data
        zero._link_all_hp_params()  # its views would keep the old masters alive
