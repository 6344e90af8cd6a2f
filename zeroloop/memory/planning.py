"""Choosing the micro-batch size and the recomputation for a model that is loaded."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from zeroloop.config import Settings, notice
from zeroloop.config.ds_config import DsConfig
from zeroloop.dataset.store import TokenizedDataset
from zeroloop.memory import estimate, measurement, search
from zeroloop.memory.device import any_rank_has_unified_memory
from zeroloop.memory.estimate import TrainingLayout
from zeroloop.memory.search import Machine, RowLengths
from zeroloop.model.inspection import MeasuredLayers
from zeroloop.model.log_prob_model import LogProbModel
from zeroloop.model.recomputation import MemoryPlan


@dataclass(frozen=True)
class MicroBatchPlan:
    max_tokens: int  # in a micro-batch; a longer row goes alone
    padded: bool  # the model cannot pack sequences, so each row counts as long as the longest
    memory: MemoryPlan  # what is recomputed, for `LogProbModel.apply_plan`
    layout: TrainingLayout
    peak_bytes: float  # estimated
    why_no_cuda_graphs: str | None


def plan_micro_batches(
    model: LogProbModel,
    settings: Settings,
    ds_config: DsConfig,
    train_dataset: TokenizedDataset,
    eval_dataset: TokenizedDataset | None,
    global_batch_size: int,
    budget: float,
) -> MicroBatchPlan:
    """The fastest micro-batch size and recomputation that fit in `budget` bytes. It changes nothing."""
    layout = replace(
        TrainingLayout.of(ds_config, settings, model.dist.world_size, model.fused is not None, model.shape),
        whole_logits=not model.packs_sequences,
        kernels=not model.why_not.kernels,
        fuses_mlp_adapters=any(path and path.fuses_mlp_adapters for path in (model.fused, model.blocks)),
        fused_blocks=model.blocks is not None and model.blocks.has_weights,
        delta_net_kernels=model.blocks is not None and model.blocks.has_delta_net_kernels,
    )
    lengths = row_lengths(model, settings, train_dataset, global_batch_size)
    machine = Machine(len(model.dist.nodes), any_rank_has_unified_memory(model.dist))
    shape = replace(model.shape, measured=measure_if_needed(model, settings, train_dataset.longest))
    fit = partial(search.fit, shape, settings=settings, budget=budget, lengths=lengths, machine=machine)
    plan = fit(layout)

    # Ranks that chose differently would plan different micro-batches and hang, so one rank's reason holds for all.
    why_no_graphs = model.dist.first_not_none(model.why_no_cuda_graphs())
    if not why_no_graphs:
        graph_layout, graph_plan, why_no_graphs = search.try_graphs(
            shape, layout, plan, fit, budget, lengths.target_fraction
        )
        if model.replay and not why_no_graphs:  # this captures the layers, so it comes last
            why_no_graphs = model.dist.first_not_none(model.replay.why_not_with(graph_plan))
        if not why_no_graphs:
            layout = graph_layout
            plan = graph_plan
    plan = search.grow_into_spare_memory(shape, layout, settings, plan, budget, lengths)
    plan = replace(
        plan,
        cuda_graph_max_seqlen=None if why_no_graphs else train_dataset.longest,
        recompute_vision_tower=model.trains_vision and settings.gradient_checkpointing is not False,
    )

    max_tokens = plan.tokens if settings.micro_batch_tokens == "auto" else settings.micro_batch_tokens
    longest_sequence = max(train_dataset.longest, eval_dataset.longest if eval_dataset else 0)
    if rope_depends_on_length(model, longest_sequence):
        notice("This model rescales its positions by the longest row in a batch, so each row goes alone.")
        max_tokens = 1
    peak_bytes = estimate.peak_bytes(shape, layout, plan, lengths.target_fraction)
    return MicroBatchPlan(max_tokens, not model.packs_sequences, plan, layout, peak_bytes, why_no_graphs)


def measure_if_needed(model: LogProbModel, settings: Settings, longest_sequence: int) -> MeasuredLayers | None:
    padded = not model.packs_sequences
    if model.fused or not measurement.needs_measuring(model.base, settings, padded):
        return None
    # The result can depend on which kernel packages a node has, and ranks that planned differently would hang.
    return model.dist.first_not_none(measurement.measure_copy(model.base, settings, longest_sequence, padded))


def row_lengths(
    model: LogProbModel, settings: Settings, dataset: TokenizedDataset, global_batch_size: int
) -> RowLengths:
    rows_per_rank = math.ceil(global_batch_size / model.dist.world_size)
    longest = int(dataset.lengths.max())
    if model.packs_sequences:
        heaviest_step = int(np.sort(dataset.lengths)[-rows_per_rank:].sum())
    else:
        heaviest_step = longest * rows_per_rank
    if model.dist.device.type == "cpu" and settings.micro_batch_tokens == "auto":  # a CPU gains nothing from more
        heaviest_step = min(heaviest_step, search.EFFICIENT_TOKENS)
    target_fraction = float((dataset.num_targets / dataset.lengths).max())
    return RowLengths(int(dataset.lengths.min()), longest, heaviest_step, target_fraction)


def rope_depends_on_length(model: LogProbModel, longest_sequence: int) -> bool:
    """LongRoPE and dynamic RoPE change their frequencies for a whole batch once it has a long enough sequence."""
    config = model.base.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return longest_sequence > rope["original_max_position_embeddings"]
    return rope.get("rope_type") == "dynamic" and longest_sequence > config.max_position_embeddings
