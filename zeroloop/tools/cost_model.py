"""The arithmetic of `zeroloop plan`: what one ZeRO config costs in memory, communication, disk and time.

GPU memory comes from memory/estimate.py, the formula that training itself uses.
"""

import copy
import math
from dataclasses import dataclass
from typing import Literal

from zeroloop.config import Settings
from zeroloop.config.ds_config import DsConfig, drop_host_offload
from zeroloop.config.units import GIB
from zeroloop.memory import estimate as gpu_memory
from zeroloop.memory import search
from zeroloop.memory.device import host_reserve
from zeroloop.memory.estimate import TrainingLayout
from zeroloop.memory.search import Machine, RowLengths
from zeroloop.model.inspection import ModelShape, count_flops
from zeroloop.model.recomputation import MemoryPlan

GPU_RESERVED_BYTES = 1.5 * GIB  # for the CUDA context and NCCL's buffers
HOST_BYTES_PER_RANK = 3 * GIB  # for Python, torch and the CUDA libraries
OFFLOADED_BYTES_PER_PARAMETER = 16  # in fp32: the master weight, Adam's two moments and the gradient

# These are round figures, which is why times are only estimates.
ASSUMED_MFU = 0.4  # of a large matmul's FLOP/s
PCIE_BYTES_PER_SECOND = 20e9
CPU_ADAM_PARAMETERS_PER_SECOND = 3e8  # on one node

Verdict = Literal["fits", "too tight", "too large", "host too small"]


@dataclass(frozen=True)
class Hardware:
    gpus_per_node: int
    nodes: int
    gpu_bytes: float
    host_bytes: float | None  # of one node, if known
    unified_memory: bool
    flops_per_second: float | None  # of one GPU, if known
    link_bytes_per_second: float

    @property
    def world_size(self) -> int:
        return self.gpus_per_node * self.nodes


@dataclass(frozen=True)
class Workload:
    shape: ModelShape
    settings: Settings
    fusable: bool  # whether the fused layers apply, on the stages that allow them
    global_batch_size: int
    row_tokens: int  # every row is taken to be this long
    target_tokens: int  # of those, the ones in the loss

    @property
    def target_share(self) -> float:
        return self.target_tokens / self.row_tokens


@dataclass(frozen=True)
class Estimate:
    plan: MemoryPlan  # the micro-batch size and the recomputation that training would choose
    gpu_bytes: float  # the peak on one GPU under that plan
    min_gpu_bytes: float  # the peak with the smallest micro-batch and every saving that the settings allow
    host_bytes: float  # on one node
    traffic_bytes: float  # what one rank sends in a step
    step_seconds: float | None  # None if the GPU's speed is unknown
    verdict: Verdict


def estimate(ds_config: DsConfig, workload: Workload, hardware: Hardware) -> Estimate:
    shape = workload.shape
    budget = gpu_budget(workload.settings, hardware)
    if hardware.unified_memory:  # as training does
        ds_config = copy.deepcopy(ds_config)
        drop_host_offload(ds_config)
    layout = TrainingLayout.of(ds_config, workload.settings, hardware.world_size, workload.fusable, shape)

    loading_bytes = gpu_memory.loading_bytes(shape, layout)
    smallest_plan = fit_plan(workload, hardware, layout, budget=0)
    min_gpu_bytes = max(loading_bytes, gpu_memory.peak_bytes(shape, layout, smallest_plan, workload.target_share))
    plan = fit_plan(workload, hardware, layout, budget)
    blocks_get_graphs = layout.fused_blocks and not search.why_blocks_get_no_graphs(shape, layout.stage == 3)
    if (layout.fused or blocks_get_graphs) and layout.element_bytes == 2:
        layout, plan, _ = search.try_graphs(
            shape,
            layout,
            plan,
            lambda graph_layout: fit_plan(workload, hardware, graph_layout, budget),
            budget,
            workload.target_share,
        )
    plan = search.grow_into_spare_memory(shape, layout, workload.settings, plan, budget, row_lengths(workload, layout))

    rows_per_micro_batch = plan.tokens // workload.row_tokens
    micro_batches = math.ceil(rows_per_rank(workload, layout) / rows_per_micro_batch)
    host_bytes = host_memory_bytes(workload, hardware, layout, plan)
    return Estimate(
        plan=plan,
        gpu_bytes=max(loading_bytes, gpu_memory.peak_bytes(shape, layout, plan, workload.target_share)),
        min_gpu_bytes=min_gpu_bytes,
        host_bytes=host_bytes,
        traffic_bytes=traffic_bytes(shape, layout, micro_batches),
        step_seconds=step_seconds(workload, hardware, layout, plan, micro_batches),
        verdict=verdict(min_gpu_bytes, host_bytes, budget, hardware, layout),
    )


def gpu_budget(settings: Settings, hardware: Hardware) -> float:
    """The bytes of one GPU that tensors may take."""
    budget = hardware.gpu_bytes - GPU_RESERVED_BYTES
    if hardware.unified_memory:
        budget -= HOST_BYTES_PER_RANK + host_reserve(hardware.gpu_bytes)
    if settings.max_memory_gib:
        budget = min(budget, settings.max_memory_gib * GIB)
    return budget


def rows_per_rank(workload: Workload, layout: TrainingLayout) -> int:
    return math.ceil(workload.global_batch_size / layout.world_size)


def row_lengths(workload: Workload, layout: TrainingLayout) -> RowLengths:
    row_tokens = workload.row_tokens
    step_tokens = rows_per_rank(workload, layout) * row_tokens
    return RowLengths(row_tokens, row_tokens, step_tokens, workload.target_share)


def fit_plan(workload: Workload, hardware: Hardware, layout: TrainingLayout, budget: float) -> MemoryPlan:
    """The fastest plan within the budget, or else the smallest."""
    machine = Machine(hardware.nodes, hardware.unified_memory)
    return search.fit(workload.shape, layout, workload.settings, budget, row_lengths(workload, layout), machine)


def host_memory_bytes(workload: Workload, hardware: Hardware, layout: TrainingLayout, plan: MemoryPlan) -> float:
    """On one node: its ranks' processes, what they offload, and the weights that are gathered to write final/."""
    shape = workload.shape
    offloaded_state = 0.0  # over all ranks
    if layout.offload_optimizer:
        offloaded_state += OFFLOADED_BYTES_PER_PARAMETER * shape.trained
    if layout.offload_parameters:
        offloaded_state += gpu_memory.all_weight_bytes(shape, layout)

    per_rank = HOST_BYTES_PER_RANK + offloaded_state / hardware.world_size
    if plan.offload_inputs:  # each layer's input waits on the host for the backward pass
        per_rank += layout.element_bytes * shape.layers * shape.hidden * plan.tokens

    is_lora = workload.settings.finetuning_type == "lora"
    saved_element_bytes = 4 if is_lora else layout.element_bytes  # an adapter is saved in fp32
    return hardware.gpus_per_node * per_rank + saved_element_bytes * shape.trained


def traffic_bytes(shape: ModelShape, layout: TrainingLayout, micro_batches: int) -> float:
    """What one rank sends in a step.

    In a ring, an all-gather or a reduce-scatter sends all but the rank's own shard once. An all-reduce does so twice.
    """
    gradient_bytes = layout.element_bytes * shape.trained
    if layout.stage == 3:
        # Each micro-batch gathers the weights for the forward and the backward pass, and reduce-scatters the gradients.
        total_bytes = micro_batches * (2 * gpu_memory.all_weight_bytes(shape, layout) + gradient_bytes)
    else:
        # Stage 1 all-reduces the gradients once, and stage 2 after every micro-batch. Both gather the new weights.
        all_reduces = micro_batches if layout.stage == 2 else 1
        total_bytes = (2 * all_reduces + 1) * gradient_bytes
    return total_bytes * (layout.world_size - 1) / layout.world_size


def step_seconds(
    workload: Workload, hardware: Hardware, layout: TrainingLayout, plan: MemoryPlan, micro_batches: int
) -> float | None:
    """Compute, communication and offload, with no overlap between them."""
    if not hardware.flops_per_second:
        return None
    shape = workload.shape
    rows = rows_per_rank(workload, layout)
    flops = count_flops(shape, [workload.row_tokens] * rows, workload.target_tokens * rows)
    # Recomputation repeats the forward pass: a third of the FLOPs, or half if most weights need no gradient.
    forward_share = 1 / 3 if shape.trained > shape.linear / 2 else 1 / 2
    flops *= 1 + forward_share * plan.recomputed_layers / shape.layers

    compute = flops / (ASSUMED_MFU * hardware.flops_per_second)
    communication = traffic_bytes(shape, layout, micro_batches) / hardware.link_bytes_per_second
    return compute + communication + offload_seconds(shape, hardware, layout, micro_batches)


def offload_seconds(shape: ModelShape, hardware: Hardware, layout: TrainingLayout, micro_batches: int) -> float:
    """A step's copies over PCIe, and its update on the CPU."""
    copied_bytes = 0.0  # over all ranks
    update_seconds = 0.0
    if layout.offload_parameters:  # to the GPU, for each forward and each backward pass
        copied_bytes += 2 * micro_batches * gpu_memory.all_weight_bytes(shape, layout)
    if layout.offload_optimizer:  # each micro-batch's gradients to the host, and the new weights back
        copied_bytes += (micro_batches + 1) * layout.element_bytes * shape.trained
        update_seconds = shape.trained / hardware.nodes / CPU_ADAM_PARAMETERS_PER_SECOND
    copy_seconds = copied_bytes / hardware.world_size / PCIE_BYTES_PER_SECOND
    return copy_seconds + update_seconds


def verdict(
    min_gpu_bytes: float, host_bytes: float, budget: float, hardware: Hardware, layout: TrainingLayout
) -> Verdict:
    needed = min_gpu_bytes
    if hardware.unified_memory:  # the host's needs come from the same memory; the budget already excludes the process
        needed += host_bytes / hardware.gpus_per_node - HOST_BYTES_PER_RANK
    if needed > budget:
        return "too large"
    if not hardware.unified_memory and hardware.host_bytes and host_bytes > hardware.host_bytes:
        return "host too small"
    return "fits" if needed <= search.usable(budget, layout) else "too tight"


def checkpoint_bytes(workload: Workload) -> int:
    """The master weights and Adam's two moments, whatever the ZeRO stage."""
    element_bytes = 2 if workload.settings.optimizer_precision == "bf16" else 4
    return 3 * element_bytes * workload.shape.trained
