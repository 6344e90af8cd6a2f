"""Trying the heaviest micro-batch and an optimizer step before training, so that a run does not fail hours in."""

import gc
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from deepspeed import DeepSpeedEngine

from zeroloop.config import notice
from zeroloop.dataset.collation import Batch, collate
from zeroloop.dataset.store import TokenizedDataset
from zeroloop.ds_internals.trial_step import abandon_step, step_without_update, without_communication
from zeroloop.memory import estimate, search
from zeroloop.memory.planning import MicroBatchPlan
from zeroloop.model.log_prob_model import LogProbModel
from zeroloop.model.probe import describe

PlanFn = Callable[[float], MicroBatchPlan]  # from a budget in bytes to the plan for it

BACK_OFF = 0.85  # each further plan's estimated peak is at most this fraction of the last one's


class Failure(NamedTuple):
    text: str  # not the error itself, whose traceback would keep the activations alive
    is_out_of_memory: bool


def try_heaviest_micro_batch(
    engine: DeepSpeedEngine, dataset: TokenizedDataset, plan: MicroBatchPlan, plan_for: PlanFn | None = None
) -> MicroBatchPlan:
    """Run the longest rows and a step that changes nothing. Returns the plan that fitted, which the model then has.

    If any rank runs out of memory, all ranks try smaller plans from `plan_for`. If one fails in another way, all try
    without the kernels: this is the first pass to launch those for dropout and for the weights' gradients.
    """
    model: LogProbModel = engine.module
    had_kernels = not model.why_not.kernels
    with without_communication(engine):
        while failure := model.dist.first_not_none(failure_in_step(engine, dataset, plan)):
            abandon_step(engine)
            if not failure.is_out_of_memory:
                plan = go_without_kernels(model, plan, failure.text)
            elif plan_for is None:
                raise torch.OutOfMemoryError(failure.text)
            else:
                plan = back_off(model, plan, plan_for, failure.text)
    if had_kernels and model.why_not.kernels:  # only now is it known that they were at fault
        notice(f"Training goes on without kernels and CUDA graphs, since {model.why_not.kernels}.")
    return plan


def failure_in_step(engine: DeepSpeedEngine, dataset: TokenizedDataset, plan: MicroBatchPlan) -> Failure | None:
    model: LogProbModel = engine.module
    device = model.dist.device
    try:
        placeholder = torch.empty(lazy_optimizer_bytes(model, plan), dtype=torch.uint8, device=device)
        run_passes(engine, heaviest_micro_batch(dataset, plan).to(device))
        step_without_update(engine)
        del placeholder
    except torch.OutOfMemoryError as error:
        return Failure(str(error), is_out_of_memory=True)
    except Exception as error:
        if model.why_not.kernels:
            raise
        return Failure(describe(error), is_out_of_memory=False)
    return None


def lazy_optimizer_bytes(model: LogProbModel, plan: MicroBatchPlan) -> int:
    """What only real optimizer steps allocate: Adam's moments, or under offload the chunks that visit the GPU."""
    if plan.layout.offload_optimizer:
        return int(estimate.optimizer_step_bytes(model.shape, plan.layout))
    return estimate.moment_bytes(model.shape, plan.layout)


def heaviest_micro_batch(dataset: TokenizedDataset, plan: MicroBatchPlan) -> Batch:
    longest_first = np.argsort(dataset.lengths)[::-1]
    lengths = dataset.lengths[longest_first]
    if plan.padded:
        rows_that_fit = plan.memory.tokens // int(lengths[0])
    else:
        rows_that_fit = int(np.searchsorted(np.cumsum(lengths), plan.memory.tokens, side="right"))
    return collate([sequence for row in longest_first[: max(1, rows_that_fit)] for sequence in dataset[row]])


def run_passes(engine: DeepSpeedEngine, batch: Batch) -> None:
    output = engine(batch)
    # A gradient of zero cannot overflow in fp16, and an overflow would cut the step short.
    engine.backward(0 * (output.log_probs.sum() + output.router_loss), scale_wrt_gas=False)


def go_without_kernels(model: LogProbModel, plan: MicroBatchPlan, error: str) -> MicroBatchPlan:
    reason = f"a kernel fails to run here ({error})"
    model.turn_off_kernels(reason)
    model.why_not.cuda_graphs = reason  # so that a later, smaller plan has none either
    memory = replace(plan.memory, cuda_graph_max_seqlen=None)
    model.apply_plan(memory)
    return replace(plan, memory=memory, why_no_cuda_graphs=reason)


def back_off(model: LogProbModel, plan: MicroBatchPlan, plan_for: PlanFn, error: str) -> MicroBatchPlan:
    usable_fraction = search.usable(1.0, plan.layout)
    smaller = plan_for(BACK_OFF * plan.peak_bytes / usable_fraction)
    if smaller.peak_bytes >= plan.peak_bytes:  # the settings allow nothing smaller
        raise torch.OutOfMemoryError(error)
    model.apply_plan(smaller.memory)
    gc.collect()
    torch.cuda.empty_cache()  # this returns the memory pool of the last plan's CUDA graphs
    notice(
        f"The heaviest micro-batch ran out of memory, so training takes up to {smaller.max_tokens:,} tokens at a "
        f"time, with {smaller.memory.recomputed_layers} of {model.shape.layers} layers recomputed."
    )
    return smaller
