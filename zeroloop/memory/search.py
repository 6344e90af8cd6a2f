"""Finding the fastest micro-batch size and recomputation whose estimated peak memory fits a budget."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from zeroloop.config.settings import Settings
from zeroloop.memory.estimate import SEGMENT_ELEMENTS, TrainingLayout, peak_bytes
from zeroloop.model.attention import LONG_MAX_HEAD_DIM, LONG_SEQUENCE_TOKENS, MAX_FLASH_HEAD_DIM
from zeroloop.model.head import CHUNK_LOGITS
from zeroloop.model.inspection import ModelShape
from zeroloop.model.recomputation import WHY_NO_GRAPHS_WITH_DROPOUT, MemoryPlan

# Micro-batch sizes, in tokens.
AMPLE_TOKENS = 8192  # a larger micro-batch makes the layers no faster
EFFICIENT_TOKENS = 2048  # a smaller one loses more speed than recomputation does
EFFICIENT_TOKENS_PER_EXPERT = 512  # with fewer, an expert's matmuls wait for its weights to be read
FULL_TUNING_TOKENS = 16384  # see `grow_into_spare_memory`; twice as many gain under 1% more
SEARCH_STEP_TOKENS = 256
# ZeRO-3 moves all weights twice for each micro-batch. A layer's matmuls hide that only if they have this many tokens:
# about the GPU's FLOP/s divided by the link's bytes/s.
TOKENS_TO_HIDE_GATHER_IN_NODE = 4096
TOKENS_TO_HIDE_SLOW_GATHER = 16384  # from the host's memory, or from other nodes

LARGE_MODEL_PARAMETERS = 2_000_000_000  # from here on, an efficient micro-batch's matmuls hide their own launches

# A model's own layers launch so many kernels that a fast GPU waits for the host. So this fraction more of them may be
# recomputed, to make room for CUDA graphs. Where the GPU would not have waited, that costs about 8%.
RECOMPUTED_FRACTION_FOR_GRAPHS = 0.25

SMALL_CHUNK_LOGITS = CHUNK_LOGITS // 4  # the head's chunk size when memory is short

# The fraction of the budget that a plan may fill. The allocator loses some to fragmentation, and NCCL needs buffers.
USABLE_ON_ONE_RANK = 0.96
USABLE_WITH_NCCL = 0.91


@dataclass(frozen=True)
class RowLengths:
    """The lengths of the rows that a rank will see, in tokens."""

    shortest: int
    longest: int
    heaviest_step: int  # the most tokens that one rank gets in a step
    target_fraction: float = 1.0  # the largest fraction of a row's tokens that are targets


class Machine(NamedTuple):
    nodes: int = 1
    unified_memory: bool = False  # the GPU's memory is the host's


ONE_NODE = Machine()


def usable(budget: float, layout: TrainingLayout) -> float:
    """How many of `budget` bytes a plan may fill."""
    return budget * (USABLE_ON_ONE_RANK if layout.world_size == 1 else USABLE_WITH_NCCL)


def candidate_plans(
    shape: ModelShape, layout: TrainingLayout, gradient_checkpointing: bool | str
) -> Iterator[MemoryPlan]:
    """The plans that the `gradient_checkpointing` setting allows, fastest first. Their `tokens` is not yet set."""
    selective = MemoryPlan(tokens=0, selective_recompute=layout.fused, chunk_logits=SMALL_CHUNK_LOGITS)
    if gradient_checkpointing is not True:
        yield MemoryPlan(tokens=0)
        yield selective
    if gradient_checkpointing is not False:
        fewest_layers = shape.layers if gradient_checkpointing is True else 1
        for layers in range(fewest_layers, shape.layers + 1):
            yield replace(selective, recomputed_layers=layers)
        yield replace(selective, recomputed_layers=shape.layers, offload_inputs=True)


def efficient_tokens(layout: TrainingLayout, nodes: int) -> int:
    """The micro-batch size below which shrinking it costs more time than recomputation does."""
    if layout.stage == 3 and (layout.offload_parameters or nodes > 1):
        return TOKENS_TO_HIDE_SLOW_GATHER
    if layout.stage == 3 and layout.world_size > 1:
        return TOKENS_TO_HIDE_GATHER_IN_NODE
    return EFFICIENT_TOKENS


def fit(
    shape: ModelShape,
    layout: TrainingLayout,
    settings: Settings,
    budget: float,
    lengths: RowLengths,
    machine: Machine = ONE_NODE,
) -> MemoryPlan:
    """The fastest plan that fits in `budget` bytes. If none does, the one that needs the least memory."""

    def clamp(tokens: int) -> int:
        """A micro-batch must hold the longest row, and never needs to hold more than a whole step."""
        return max(lengths.longest, min(lengths.heaviest_step, tokens))

    if settings.micro_batch_tokens == "auto":
        efficient = efficient_tokens(layout, machine.nodes)
        max_tokens = clamp(max(AMPLE_TOKENS, efficient))
        lower_limits = [clamp(tokens) for tokens in halvings(efficient, EFFICIENT_TOKENS)] + [lengths.longest]
    else:
        max_tokens = clamp(settings.micro_batch_tokens)
        lower_limits = [max_tokens]

    plans = list(candidate_plans(shape, layout, settings.gradient_checkpointing))
    if machine.unified_memory:  # moving inputs to the host would free nothing
        plans = [plan for plan in plans if not plan.offload_inputs]

    def first_that_fits(lower_limits: list[int]) -> MemoryPlan:
        """Shrink the micro-batch to the first limit before recomputing more. Go lower only if nothing else fits."""
        for lower_limit in lower_limits:
            sizes = [*range(max_tokens, lower_limit, -SEARCH_STEP_TOKENS), lower_limit]
            for plan, tokens in product(plans, sizes):
                candidate = with_tokens(plan, tokens, lengths)
                if peak_bytes(shape, layout, candidate, lengths.target_fraction) <= usable(budget, layout):
                    return with_one_chunk_if_it_fits(shape, layout, candidate, budget, lengths.target_fraction)
        return with_tokens(plans[-1], lower_limits[-1], lengths)

    plan = first_that_fits(lower_limits)
    if not plan.recomputed_layers:
        return plan
    # A mixture reads all its experts for each micro-batch, and launches many kernels. Neither cost depends on the
    # number of tokens. So where it recomputes anyway, a larger micro-batch is worth more recomputed layers.
    efficient_for_experts = min(max_tokens, int(EFFICIENT_TOKENS_PER_EXPERT / shape.routed_fraction))
    return first_that_fits([*halvings(efficient_for_experts, lower_limits[0]), *lower_limits])


def with_tokens(plan: MemoryPlan, tokens: int, lengths: RowLengths) -> MemoryPlan:
    """Rows are never split, so plan only for as many tokens as whole rows can fill."""
    max_rows = tokens // lengths.shortest
    tokens = min(tokens, max_rows * lengths.longest)
    two_long_rows_fit = max_rows >= 2 and tokens >= 2 * LONG_SEQUENCE_TOKENS
    has_long_rows = lengths.longest >= LONG_SEQUENCE_TOKENS
    return replace(plan, tokens=tokens, several_long_rows=has_long_rows and two_long_rows_fit)


def with_one_chunk_if_it_fits(
    shape: ModelShape, layout: TrainingLayout, plan: MemoryPlan, budget: float, target_fraction: float
) -> MemoryPlan:
    """A head that is trained computes every chunk's logits twice but the last one's, so a single chunk is fastest."""
    all_logits = math.ceil(target_fraction * plan.tokens) * shape.vocab_size
    if not shape.trained_head_parameters or all_logits <= plan.chunk_logits:
        return plan
    one_chunk = replace(plan, chunk_logits=all_logits)
    spare_bytes = layout.element_bytes * all_logits  # for a loss on the logits, whose chunks grow with the head's
    if peak_bytes(shape, layout, one_chunk, target_fraction) + spare_bytes <= usable(budget, layout):
        return one_chunk
    return plan


def grow_into_spare_memory(
    shape: ModelShape, layout: TrainingLayout, settings: Settings, plan: MemoryPlan, budget: float, lengths: RowLengths
) -> MemoryPlan:
    """For full fine-tuning, the same plan with larger micro-batches, if that fits.

    Each micro-batch adds its whole gradient to the step's, so fewer of them are faster. That gains only a few percent,
    so the larger plan must give up nothing: it keeps the head in one chunk.
    """
    if settings.micro_batch_tokens != "auto" or settings.finetuning_type != "full" or plan.recomputed_layers:
        return plan
    if layout.whole_logits:  # its rows are padded, and a larger micro-batch has more padding
        return plan
    if not plan.tokens < FULL_TUNING_TOKENS <= lengths.heaviest_step:
        return plan
    larger = with_tokens(plan, FULL_TUNING_TOKENS, lengths)
    one_chunk = with_one_chunk_if_it_fits(shape, layout, larger, budget, lengths.target_fraction)
    fits_with_one_chunk = one_chunk.chunk_logits > larger.chunk_logits
    return one_chunk if fits_with_one_chunk else plan


def halvings(first: int, last: int) -> Iterator[int]:
    while first >= last:
        yield first
        first //= 2


def why_blocks_get_no_graphs(shape: ModelShape, sharded: bool) -> str | None:
    """A model without fused layers has one graph for all its layers, and a static buffer for all their gradients."""
    if sharded:
        return "on ZeRO-3 they need fused layers"
    if shape.trained_head_parameters or shape.trained > SEGMENT_ELEMENTS:
        return "with this many trained weights they need fused layers"
    if shape.head_size > MAX_FLASH_HEAD_DIM:
        return f"they need heads of at most {MAX_FLASH_HEAD_DIM}"
    return None


def try_graphs(
    shape: ModelShape,
    layout: TrainingLayout,
    plan: MemoryPlan,
    fit_to: Callable[[TrainingLayout], MemoryPlan],
    budget: float,
    target_fraction: float,
) -> tuple[TrainingLayout, MemoryPlan, str | None]:
    """Plan again with CUDA graphs, which need memory of their own. `fit_to` is `fit` for a given layout.

    Returns the new layout, the new plan and None. If graphs would be slower, returns the given ones and the reason.
    """
    # Only long rows make a micro-batch this large, or a slow link, or the user. Launches then take little of its time.
    has_long_rows = plan.tokens > AMPLE_TOKENS or (plan.several_long_rows and not layout.fused)
    if has_long_rows and shape.head_size <= LONG_MAX_HEAD_DIM:
        return layout, plan, "rows this long have a faster attention kernel outside them"

    sums_gradients_in_place = layout.stage == 1 and layout.optimizer_element_bytes == 2
    if sums_gradients_in_place and shape.trained >= LARGE_MODEL_PARAMETERS and plan.tokens >= EFFICIENT_TOKENS:
        return layout, plan, "copying this model's gradient out of them would cost more than they save"

    graph_layout = replace(layout, cuda_graphs=True)
    graph_plan = fit_to(graph_layout)
    gathers_more_often = layout.stage == 3 and layout.offload_parameters and graph_plan.tokens < plan.tokens
    more_layers_allowed = 0 if layout.fused else RECOMPUTED_FRACTION_FOR_GRAPHS * shape.layers
    recomputes_more = graph_plan.recomputed_layers > plan.recomputed_layers + more_layers_allowed
    fits = peak_bytes(shape, graph_layout, graph_plan, target_fraction) <= usable(budget, layout)
    if recomputes_more or graph_plan.offload_inputs or gathers_more_often or not fits:
        return layout, plan, "memory is too tight"
    if graph_plan.recomputed_layers and layout.lora_dropout and not layout.fused:
        return layout, plan, WHY_NO_GRAPHS_WITH_DROPOUT
    return graph_layout, graph_plan, None
