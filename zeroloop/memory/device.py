"""How much memory a rank has, and setting up CUDA's allocator to stay within it."""

import math
import os

import psutil
import torch

from zeroloop.config import Settings, notice
from zeroloop.config.ds_config import DsConfig, drop_host_offload
from zeroloop.config.units import GIB
from zeroloop.distributed.context import DistContext
from zeroloop.ds_internals import pinned_memory, startup

# Where memory is unified, this much is left to the host: for the process itself, images, checkpoints and the system.
HOST_RESERVE_FRACTION = 0.1
MIN_HOST_RESERVE = 4 * GIB


def has_unified_memory(device: torch.device) -> bool:
    """Whether the GPU and the host share their memory, as on a DGX Spark."""
    return device.type == "cuda" and bool(torch.cuda.get_device_properties(device).is_integrated)


def any_rank_has_unified_memory(dist: DistContext) -> bool:
    return any(dist.any_rank(has_unified_memory(dist.device)))


def host_reserve(total_bytes: float) -> int:
    return max(MIN_HOST_RESERVE, int(HOST_RESERVE_FRACTION * total_bytes))


def free_unified_memory() -> int:
    host = psutil.virtual_memory()
    return max(0, host.available - host_reserve(host.total))


def drop_offload_if_memory_is_unified(ds_config: DsConfig, dist: DistContext) -> None:
    """What is offloaded would stay in the same memory, but outside the allocator's limit, and so take the reserve."""
    if any_rank_has_unified_memory(dist) and drop_host_offload(ds_config):
        notice("The GPU's memory is the host's, so offload would free nothing. The run goes without it.")


def measure_memory(dist: DistContext) -> tuple[str, int]:
    """A name for this rank's hardware, and the bytes that are free for it."""
    host = psutil.virtual_memory()
    local_world_size = len(dist.ranks_on(dist.node))
    if dist.device.type == "cpu":
        return f"CPU, {host.total / GIB:.0f} GiB", host.total // local_world_size
    gpu = torch.cuda.get_device_properties(dist.device)
    hardware = f"{gpu.name}, {gpu.total_memory / GIB:.0f} GiB"
    if has_unified_memory(dist.device):  # CUDA would count the host's page cache as taken
        return hardware, free_unified_memory() // local_world_size
    free_bytes, _ = torch.cuda.mem_get_info(dist.device)
    return hardware, free_bytes


def measure_all_ranks(dist: DistContext) -> tuple[list[str], int]:
    """Each rank's hardware, and the free bytes of the rank that has the fewest. Every rank must call it."""
    hardware, free_bytes = zip(*dist.all_gather_object(measure_memory(dist)), strict=True)
    return list(hardware), min(free_bytes)


def memory_budget(free_bytes: int, settings: Settings) -> float:
    return min(free_bytes, (settings.max_memory_gib or math.inf) * GIB)


def configure_allocator(device: torch.device, budget: float, settings: Settings) -> None:
    """Turn on expandable segments, and make `max_memory_gib` a hard limit. With unified memory, the budget is one."""
    if device.type != "cuda":
        return
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        # Micro-batches differ in size, which would fragment fixed segments.
        set_options = getattr(torch._C, "_accelerator_setAllocatorSettings", torch.cuda.memory._set_allocator_settings)
        set_options("expandable_segments:True")
    if has_unified_memory(device):
        startup.replace_free_memory_query(free_unified_memory)
    else:
        pinned_memory.pin_without_rounding_up()
    # Past its budget, a GPU with unified memory would take the host's, and the system would swap or kill processes.
    if settings.max_memory_gib or has_unified_memory(device):
        total_bytes = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, budget / total_bytes), device)
