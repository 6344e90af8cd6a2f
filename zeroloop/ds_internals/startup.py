"""Patches to what DeepSpeed does as it starts. None changes a result."""

import importlib
from collections.abc import Callable
from typing import Any

import deepspeed
import torch
from deepspeed import DeepSpeedEngine
from deepspeed.accelerator import get_accelerator
from torch import Tensor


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


def replace_free_memory_query(free_bytes: Callable[[], int]) -> None:
    """ZeRO 1 and 2 ask NVML how much memory is free, and crash on a DGX Spark, where it answers NotSupported."""
    get_accelerator().available_memory = lambda device_index=None: free_bytes()


def broadcast_only_differing_weights() -> None:
    """ZeRO 1 and 2 send all of rank 0's weights to the other ranks, although each has loaded the same ones itself."""

    def broadcast_model(engine: DeepSpeedEngine) -> None:
        if engine.world_size == 1:
            return
        weights = [parameter.data for parameter in engine.module.parameters()]
        own_checksums = torch.stack([checksum(weight) for weight in weights])
        all_checksums = [torch.empty_like(own_checksums) for _ in range(engine.world_size)]
        torch.distributed.all_gather(all_checksums, own_checksums)
        differs = (torch.stack(all_checksums) != own_checksums).any(0).tolist()
        for weight, weight_differs in zip(weights, differs, strict=True):
            if weight_differs:
                torch.distributed.broadcast(weight, 0)

    DeepSpeedEngine._broadcast_model = broadcast_model


def checksum(tensor: Tensor) -> Tensor:
    """The sum of its bytes, taken eight at a time if they are aligned so. Integer sums are the same on any GPU."""
    data = tensor.reshape(-1).view(torch.uint8)
    if len(data) % 8 == 0 and data.storage_offset() % 8 == 0:
        data = data.view(torch.int64)
    return data.sum()
