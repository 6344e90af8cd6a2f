"""Trying the heaviest micro-batch and an optimizer step before training, so that a run does not fail hours in."""

import gc
from collections.abc import Callable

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

PlanFn = Callable[[float], MicroBatchPlan]  # from a budget in bytes to the plan for it

BACK_OFF = 0.85  # each further plan's estimated peak is at most this fraction of the last one's


def try_heaviest_micro_batch(
    engine: DeepSpeedEngine, dataset: TokenizedDataset, plan: MicroBatchPlan, plan_for: PlanFn | None = None
) -> MicroBatchPlan:
    """Run the longest rows and a step that changes nothing. Returns the plan that fitted, which the model then has.

    If any rank runs out of memory, all ranks try smaller plans from `plan_for`.
    """
    model: LogProbModel = engine.module
    with without_communication(engine):
        while error := model.dist.first_not_none(out_of_memory_in_step(engine, dataset, plan)):
            abandon_step(engine)
            if plan_for is None:
                raise torch.OutOfMemoryError(error)
            plan = back_off(model, plan, plan_for, error)
    return plan


def out_of_memory_in_step(engine: DeepSpeedEngine, dataset: TokenizedDataset, plan: MicroBatchPlan) -> str | None:
    """Returns the error's text, and not the error, whose traceback would keep the activations alive."""
    model: LogProbModel = engine.module
    device = model.dist.device
    try:
        # Adam's moments do not exist before its first step, so this takes their place.
        placeholder = torch.empty(estimate.moment_bytes(model.shape, plan.layout), dtype=torch.uint8, device=device)
        run_passes(engine, heaviest_micro_batch(dataset, plan).to(device))
        step_without_update(engine)
        del placeholder
    except torch.OutOfMemoryError as error:
        return str(error)
    return None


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
