"""Finding the fastest micro-batch size and recomputation whose estimated peak memory fits a budget."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from zeroloop.config.settings import Settings
from zeroloop.memory.estimate import TrainingLayout, peak_bytes
from zeroloop.model.attention import LONG_MAX_HEAD_DIM
from zeroloop.model.head import CHUNK_LOGITS
from zeroloop.model.inspection import ModelShape
from zeroloop.model.recomputation import MemoryPlan

# Micro-batch sizes, in tokens.
AMPLE_TOKENS = 8192  # a larger micro-batch is no faster
EFFICIENT_TOKENS = 2048  # a smaller one loses more speed than recomputation does
SEARCH_STEP_TOKENS = 256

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
        if layout.fused:
            yield replace(selective, recomputed_layers=shape.layers, offload_inputs=True)


def fit(
    shape: ModelShape, layout: TrainingLayout, settings: Settings, budget: float, lengths: RowLengths
) -> MemoryPlan:
    """The fastest plan that fits in `budget` bytes. If none does, the one that needs the least memory."""

    def clamp(tokens: int) -> int:
        """A micro-batch must hold the longest row, and never needs to hold more than a whole step."""
        return max(lengths.longest, min(lengths.heaviest_step, tokens))

    def with_tokens(plan: MemoryPlan, tokens: int) -> MemoryPlan:
        """Rows are never split, so plan only for as many tokens as whole rows can fill."""
        max_rows = tokens // lengths.shortest
        return replace(plan, tokens=min(tokens, max_rows * lengths.longest))

    if settings.micro_batch_tokens == "auto":
        max_tokens = clamp(AMPLE_TOKENS)
        efficient_tokens = clamp(EFFICIENT_TOKENS)
        min_tokens = lengths.longest
    else:
        max_tokens = efficient_tokens = min_tokens = clamp(settings.micro_batch_tokens)

    # Shrink the micro-batch down to an efficient size before recomputing more. Go below that only if nothing else fits.
    plans = list(candidate_plans(shape, layout, settings.gradient_checkpointing))
    for lower_limit in (efficient_tokens, min_tokens):
        sizes = [*range(max_tokens, lower_limit, -SEARCH_STEP_TOKENS), lower_limit]
        for plan in plans:
            for tokens in sizes:
                candidate = with_tokens(plan, tokens)
                if peak_bytes(shape, layout, candidate, lengths.target_fraction) <= usable(budget, layout):
                    return candidate
    return with_tokens(plans[-1], min_tokens)


def try_graphs(
    shape: ModelShape, layout: TrainingLayout, plan: MemoryPlan, fit_to: Callable[[TrainingLayout], MemoryPlan]
) -> tuple[TrainingLayout, MemoryPlan, str | None]:
    """Plan again with CUDA graphs, which need memory of their own. `fit_to` is `fit` for a given layout.

    Returns the new layout, the new plan and None. If graphs would be slower, returns the given ones and the reason.
    """
    # Only rows longer than AMPLE_TOKENS make a micro-batch this large, unless the user has set its size.
    if plan.tokens > AMPLE_TOKENS and shape.head_size <= LONG_MAX_HEAD_DIM:
        return layout, plan, "rows this long have a faster attention kernel outside them"

    graph_layout = replace(layout, cuda_graphs=True)
    graph_plan = fit_to(graph_layout)
    if graph_plan.recomputed_layers > plan.recomputed_layers or graph_plan.offload_inputs:
        return layout, plan, "memory is too tight"
    return graph_layout, graph_plan, None
