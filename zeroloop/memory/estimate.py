"""The memory formula: what a model of a given shape needs on one device, and how to make it fit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from zeroloop.config.ds_config import BUCKET_ELEMENTS, offloads, zero_stage
from zeroloop.config.settings import Settings
from zeroloop.model.head import CHUNK_LOGITS
from zeroloop.model.inspection import ModelShape
from zeroloop.model.recomputation import MemoryPlan

AMPLE_TOKENS = 8192  # a larger micro-batch is no faster
EFFICIENT_TOKENS = 2048  # a smaller one costs more than recomputation does
TILE_TOKENS = 4096  # a recomputed layer takes its MLP this many tokens at a time
GATE_RANK = 32  # adapters up to this rank are computed inside the MLP's activation
SEGMENT_ELEMENTS = 2**29  # more trained weights than this are handed to DeepSpeed a layer at a time


@dataclass(frozen=True)
class TrainingLayout:
    """Where the model's state lives, and how its layers run."""

    world_size: int = 1
    stage: int = 1
    offload_optimizer: bool = False
    offload_parameters: bool = False
    element_bytes: int = 2  # bytes of a working number
    optimizer_element_bytes: int = 4
    quantized: bool = False
    dropout: bool = False
    fused: bool = True
    kernels: bool = True
    graphs: bool = False
    whole_logits: bool = False  # on the padded path
    fuses_mlp_adapters: bool = False  # the MLP's adapters are computed inside its activation, whose output is not kept

    @classmethod
    def of(cls, ds_config: dict[str, Any], settings: Settings, ranks: int, fused: bool) -> "TrainingLayout":
        stage = max(1, zero_stage(ds_config))  # stage 0 is run as stage 1
        lora, targets = settings.finetuning_type == "lora", set(settings.lora_target)
        whole_mlp = targets <= {"all", "all-linear"} or targets >= {"gate_proj", "up_proj", "down_proj"}
        return cls(
            world_size=ranks,
            stage=stage,
            offload_optimizer=offloads(ds_config, "optimizer"),
            offload_parameters=stage == 3 and offloads(ds_config, "param"),
            element_bytes=4 if settings.precision == "fp32" else 2,
            optimizer_element_bytes=2 if settings.optimizer_precision == "bf16" else 4,
            quantized=bool(settings.quantization_bit),
            dropout=lora and settings.lora_dropout > 0,
            fused=fused and stage < 3,
            fuses_mlp_adapters=lora and whole_mlp and settings.lora_rank <= GATE_RANK,
        )


def moment_bytes(shape: ModelShape, layout: TrainingLayout) -> int:
    """Adam's two moments, which do not exist before the first step."""
    return 0 if layout.offload_optimizer else 2 * layout.optimizer_element_bytes * shape.trained // layout.world_size


def state_bytes(shape: ModelShape, layout: TrainingLayout) -> float:
    """Weights, gradients and the optimizer: what stays whatever the micro-batch."""
    weights: float = layout.element_bytes * shape.parameters
    if layout.quantized:
        weights -= (layout.element_bytes - 0.52) * shape.linear  # half a byte each, and their scales
    if layout.stage == 3:
        gathered = 2 * shape.linear / shape.layers + shape.vocabulary * shape.hidden
        weights = (0 if layout.offload_parameters else weights / layout.world_size) + layout.element_bytes * gathered
    share = 0 if layout.offload_optimizer else shape.trained / layout.world_size
    master_is_weight = (
        layout.optimizer_element_bytes == layout.element_bytes == 2 and layout.world_size == 1 and layout.fused
    )
    master = 0 if master_is_weight else layout.optimizer_element_bytes * share
    gradients = layout.optimizer_element_bytes * (
        shape.trained if layout.stage == 1 else shape.trained / layout.world_size
    )
    if layout.stage == 3 and layout.offload_optimizer:
        gradients = 0
    if layout.stage > 1:
        gradients += 2 * layout.element_bytes * BUCKET_ELEMENTS
    return weights + master + moment_bytes(shape, layout) + gradients


def kept_per_token(shape: ModelShape, layout: TrainingLayout, selective_recompute: bool) -> float:
    """The elements that one layer keeps for the backward pass."""
    hidden, inner, attention = shape.hidden, shape.intermediate, 2 * (shape.query + shape.key)
    sandwich = 2 * hidden + shape.query + shape.key if shape.sandwich else 0
    if layout.fused:
        cheap = 2 * hidden + (0 if layout.fuses_mlp_adapters else inner)
        return 2 * hidden + attention + 2 * inner + sandwich + (0 if selective_recompute else cheap)
    dropped = 1.5 * (6 * hidden + inner) if layout.dropout else 0  # each adapter's own input, and its mask
    return 8 * hidden + attention + 4 * inner + 4 * sandwich + dropped


def pass_bytes(shape: ModelShape, layout: TrainingLayout, plan: MemoryPlan, trained_share: float) -> float:
    """The most that one micro-batch's forward and backward passes hold."""
    tokens, hidden, inner = plan.tokens, shape.hidden, shape.intermediate
    inputs = min(plan.recomputed_layers, 2) if plan.offload_inputs else plan.recomputed_layers
    layer = kept_per_token(shape, layout, plan.selective_recompute)
    kept = tokens * ((shape.layers - plan.recomputed_layers) * layer + (inputs + 2) * hidden)

    attention = tokens * (2 * hidden + 6 * shape.query)
    if layout.fused and plan.recomputed_layers == shape.layers:
        working = tokens * (layer - 2 * inner) + max(attention, 5 * min(tokens, TILE_TOKENS) * inner)
    else:
        working = max(attention, tokens * (3 * hidden + 2 * inner))
        working += tokens * layer if plan.recomputed_layers == shape.layers else 0
    if layout.fused and not layout.kernels:  # plain torch's intermediate results
        working += 4 * inner * (min(tokens, TILE_TOKENS) if plan.recomputed_layers == shape.layers else tokens)
    if layout.quantized:
        working += 4 * hidden * inner  # the largest pair of matrices, unpacked
    # Fresh gradients, until DeepSpeed has added them to its own. A graph keeps a second copy.
    table = shape.vocabulary * hidden if shape.head_trained else 0
    fresh = max(0, shape.trained - table)
    fresh = fresh if layout.fused and fresh <= SEGMENT_ELEMENTS else fresh // shape.layers
    working += fresh * (2 if layout.graphs else 1) + table

    if layout.whole_logits:
        head = tokens * shape.vocabulary * (1 + 8 / layout.element_bytes)
    else:
        trained = trained_share * tokens
        head = min(trained * shape.vocabulary, plan.chunk_logits) + 6 * trained * hidden + table
    # A graph's memory is its own, so the head cannot borrow from it.
    text = kept + (working + head if layout.graphs else max(working, head))
    # The tower runs before the layers keep anything, and its backward pass after they have let go.
    return layout.element_bytes * (tokens * shape.tower_kept + max(text, tokens * shape.tower))


def update_bytes(shape: ModelShape, layout: TrainingLayout) -> float:
    """What `engine.step` holds for a moment: copies of the largest piece of the gradient."""
    table = shape.vocabulary * shape.hidden if shape.head_trained else 0
    if layout.offload_optimizer:
        return 0
    largest = max(table, min(shape.trained, SEGMENT_ELEMENTS))
    if layout.stage == 1 and layout.element_bytes == 2 and layout.world_size == 1 and layout.fused:
        return 0
    if layout.stage == 1 and layout.element_bytes == 2 and layout.optimizer_element_bytes == 4:
        return 6 * largest  # joined, and then sent in bf16
    return 8 * largest / layout.world_size  # the norm is taken in fp64


def peak_bytes(shape: ModelShape, layout: TrainingLayout, plan: MemoryPlan, trained_share: float = 1.0) -> float:
    passes, update = pass_bytes(shape, layout, plan, trained_share), update_bytes(shape, layout)
    return state_bytes(shape, layout) + (passes + update if layout.graphs else max(passes, update))


def usable(budget: float, layout: TrainingLayout) -> float:
    """The allocator cannot use every byte, and several ranks need room for NCCL's buffers besides."""
    return budget * (0.96 if layout.world_size == 1 else 0.91)


def savings(shape: ModelShape, layout: TrainingLayout, checkpointing: bool | str) -> Iterator[MemoryPlan]:
    """The ways to save memory that the setting allows, fastest first."""
    selective_recompute = MemoryPlan(0, selective_recompute=layout.fused, chunk_logits=CHUNK_LOGITS // 4)
    if checkpointing is not True:
        yield MemoryPlan(0)
        yield selective_recompute
    if checkpointing is not False:
        for layers in range(shape.layers if checkpointing is True else 1, shape.layers + 1):
            yield replace(selective_recompute, recomputed_layers=layers)
        if layout.fused:
            yield replace(selective_recompute, recomputed_layers=shape.layers, offload_inputs=True)


@dataclass(frozen=True)
class RowLengths:
    """A rank's rows, in tokens."""

    shortest: int
    longest: int
    step: int  # at its heaviest
    trained_share: float = 1.0


def fit(shape: ModelShape, layout: TrainingLayout, settings: Settings, budget: float, load: RowLengths) -> MemoryPlan:
    """The fastest plan within `budget` bytes, or else the smallest.

    A micro-batch must hold the longest row, and has no use for more than a step, or for room that no row fits into.
    """
    longest, wanted = load.longest, load.step
    if settings.micro_batch_tokens == "auto":
        most = max(longest, min(wanted, AMPLE_TOKENS))
        enough, fewest = max(longest, min(wanted, EFFICIENT_TOKENS)), longest
    else:
        most = enough = fewest = max(longest, min(wanted, settings.micro_batch_tokens))

    def filled(plan: MemoryPlan, tokens: int) -> MemoryPlan:
        return replace(plan, tokens=min(tokens, tokens // load.shortest * longest))

    plans = list(savings(shape, layout, settings.gradient_checkpointing))
    for floor in (enough, fewest):
        for plan in plans:
            for tokens in [*range(most, floor, -256), floor]:
                if peak_bytes(shape, layout, filled(plan, tokens), load.trained_share) <= usable(budget, layout):
                    return filled(plan, tokens)
    return filled(plans[-1], fewest)


def try_graphs(
    shape: ModelShape, layout: TrainingLayout, plan: MemoryPlan, fit_to: Callable[[TrainingLayout], MemoryPlan]
) -> tuple[TrainingLayout, MemoryPlan, str | None]:
    """The layout and the plan with CUDA graphs, which hold memory of their own; or as they were, and the reason."""
    if plan.tokens > AMPLE_TOKENS and shape.head_size <= 128:
        return layout, plan, "rows this long have a faster attention kernel outside them"
    graphed = fit_to(replace(layout, graphs=True))
    if graphed.recomputed_layers > plan.recomputed_layers or graphed.offload_inputs:
        return layout, plan, "memory is too tight"
    return replace(layout, graphs=True), graphed, None
