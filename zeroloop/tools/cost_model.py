"""What a ZeRO config costs besides the GPU memory of `config.memory`: host memory, traffic, disk and time."""

import math
from dataclasses import dataclass
from typing import Any

from zeroloop.config import Settings
from zeroloop.config.units import GIB
from zeroloop.memory import estimate as memory
from zeroloop.memory.estimate import MemoryPlan, ModelShape, RowLengths, TrainingLayout
from zeroloop.model.inspection import count_flops

RESERVED = 1.5 * GIB  # of a GPU, for CUDA's context and NCCL's buffers
PROCESS = 3 * GIB  # of the host, for a rank's Python, torch and CUDA libraries
# Round figures, which is why time is only an estimate.
USED_SHARE = 0.4  # of the rate of a large matrix product
HOST_BYTES_A_SECOND = 20e9  # over PCIe
HOST_UPDATES_A_SECOND = 3e8  # by AdamW, on a node's CPU


@dataclass(frozen=True)
class Machine:
    gpus: int  # on each node
    nodes: int
    gpu_bytes: float
    host_bytes: float | None
    unified: bool
    flops: float | None
    link_bytes: float  # a second

    @property
    def ranks(self) -> int:
        return self.gpus * self.nodes


@dataclass(frozen=True)
class Work:
    shape: ModelShape
    settings: Settings
    fusable: bool
    rows: int  # a step, over all ranks
    tokens: int  # a row
    trained: int  # of those


@dataclass(frozen=True)
class Cost:
    layout: TrainingLayout
    plan: MemoryPlan
    peak: float  # bytes on a GPU, with the micro-batch that training would choose
    least: float  # and with the smallest
    host: float  # bytes on a node
    traffic: float  # bytes that a rank sends in a step
    seconds: float | None  # a step
    verdict: str


def budget_of(work: Work, machine: Machine) -> float:
    free = machine.gpu_bytes - RESERVED - PROCESS * machine.unified
    return min(free, (work.settings.max_memory_gib or math.inf) * GIB)


def checkpoint_bytes(work: Work) -> int:
    """Master weights and two moments, whatever the layout."""
    return 3 * (2 if work.settings.optimizer_precision == "bf16" else 4) * work.shape.trained


def estimate(ds_config: dict[str, Any], work: Work, machine: Machine) -> Cost:
    shape, share, budget = work.shape, work.trained / work.tokens, budget_of(work, machine)
    layout = TrainingLayout.of(ds_config, work.settings, machine.ranks, work.fusable)
    rows = math.ceil(work.rows / machine.ranks)
    load = RowLengths(work.tokens, work.tokens, rows * work.tokens, share)

    def fit(layout: TrainingLayout, budget: float) -> MemoryPlan:
        return memory.fit(shape, layout, work.settings, budget, load)

    plan, least = fit(layout, budget), memory.peak_bytes(shape, layout, fit(layout, 0), share)
    if layout.fused and layout.element_bytes == 2:
        layout, plan, _ = memory.try_graphs(shape, layout, plan, lambda graphed: fit(graphed, budget))
    passes = math.ceil(rows / (plan.tokens // work.tokens))

    offloaded = 16 * shape.trained * layout.offload_optimizer  # masters, moments and gradients
    offloaded += layout.element_bytes * shape.parameters * layout.offload_parameters
    inputs = layout.element_bytes * shape.layers * shape.hidden * plan.tokens * plan.offload_inputs
    final = (
        layout.element_bytes if work.settings.finetuning_type == "full" else 4
    ) * shape.trained  # gathered to be saved
    host = machine.gpus * (PROCESS + offloaded / machine.ranks + inputs) + final

    need, room = least, budget
    if machine.unified:  # what leaves the GPU lands in the same memory
        need += host / machine.gpus - PROCESS
    if need > room or (not machine.unified and host > (machine.host_bytes or math.inf)):
        verdict = "too large" if need > room else "host too small"
    else:
        verdict = "fits" if need <= memory.usable(room, layout) else "too tight"

    traffic, seconds = traffic_bytes(shape, layout, passes), None
    if machine.flops:
        again = plan.recomputed_layers / shape.layers / (3 if shape.trained > shape.linear / 2 else 2)
        flops = count_flops(shape, [work.tokens] * rows, work.trained * rows) * (1 + again)
        moved = 2 * passes * layout.element_bytes * shape.parameters * layout.offload_parameters
        moved += (passes + 1) * layout.element_bytes * shape.trained * layout.offload_optimizer
        seconds = flops / (USED_SHARE * machine.flops) + traffic / machine.link_bytes
        seconds += moved / machine.ranks / HOST_BYTES_A_SECOND
        seconds += shape.trained * layout.offload_optimizer / machine.nodes / HOST_UPDATES_A_SECOND
    return Cost(layout, plan, memory.peak_bytes(shape, layout, plan, share), least, host, traffic, seconds, verdict)


def traffic_bytes(shape: ModelShape, layout: TrainingLayout, passes: int) -> float:
    """In a ring, a gather or a scatter sends all but a rank's own share once, and an all-reduce does so twice."""
    if layout.stage == 3:  # each pass gathers the weights twice, and scatters the gradient
        elements = passes * (2 * shape.parameters + shape.trained)
    else:  # the gradient is all-reduced, by stage 2 after every pass, and the new weights are gathered
        elements = (2 * (passes if layout.stage == 2 else 1) + 1) * shape.trained
    return layout.element_bytes * elements * (layout.world_size - 1) / layout.world_size
