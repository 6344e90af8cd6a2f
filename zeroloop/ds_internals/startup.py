"""Patches to what DeepSpeed does as it starts. None changes a result."""

import importlib
from typing import Any

import deepspeed
import torch


def skip_shared_memory_op() -> None:
    """On a CPU, `init_distributed` compiles an optional op: a minute with a compiler, and a crash without one."""
    backend_module: Any = importlib.import_module("deepspeed.comm.torch")
    backend_module.build_shm_op = lambda: None


def silence_memory_reports() -> None:
    """DeepSpeed's optimizers force debugging reports as they start, each with a full garbage collection."""
    for name in ("bf16_optimizer", "zero.stage3", "zero.parameter_offload"):
        module: Any = importlib.import_module(f"deepspeed.runtime.{name}")
        module.see_memory_usage = lambda *args, **kwargs: None


def pass_device_to_barriers(device: torch.device) -> None:
    """DeepSpeed's barriers name no GPU. If the process group is bound to none either, NCCL warns of a hang."""
    if device.type != "cuda" or torch.distributed.get_world_size() > 1:  # the group of several ranks is bound
        return

    def barrier(group: Any = None, async_op: bool = False, device_ids: Any = None) -> Any:
        return torch.distributed.barrier(group, async_op, [device.index])

    deepspeed.comm.comm.cdb.barrier = barrier
