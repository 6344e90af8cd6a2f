"""Fit the run to the machine: the ZeRO config before the model loads, and the micro-batch once the engine stands."""

import math
import os
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from zeroloop.config.ds_config import complete_ds_config, read_ds_config
from zeroloop.config.messages import notice
from zeroloop.dataset.collation import collate
from zeroloop.ds_internals import optimizer_step as overheads
from zeroloop.fast.decoder import unfusable_config
from zeroloop.memory import estimate as memory
from zeroloop.memory.estimate import MemoryPlan, RowLengths, TrainingLayout
from zeroloop.model.attention import has_varlen
from zeroloop.model.device import DTYPES, Job, choose_precision, why_no_warm_up
from zeroloop.model.inspection import planned_shape
from zeroloop.model.log_prob_model import LogProbModel
from zeroloop.run.summary import summarise


def budget_of(run: Job) -> float:
    return min(run.memory, (run.settings.max_memory_gib or math.inf) * memory.GIB)


def choose_ds_config(run: Job, model_config: Any, rows: Any) -> dict[str, Any]:
    """The user's DeepSpeed config or the fastest that fits, completed for the loop. Resolves the precision."""
    settings = run.settings
    overheads.silence_memory_reports()
    overheads.silence_distributed_warnings()
    settings.precision = choose_precision(settings.precision, run.device)
    if run.device.type == "cuda":
        limit_allocator(run)
    if settings.deepspeed:
        return complete_ds_config(read_ds_config(settings.deepspeed), settings)
    fused = settings.fast_paths and not unfusable_config(model_config)
    budget = budget_of(run) if run.device.type == "cuda" else math.inf  # a CPU has nowhere to offload to
    shape, longest = planned_shape(model_config, settings), int(rows.lengths.max())
    unified = run.device.type == "cuda" and bool(torch.cuda.get_device_properties(run.device).is_integrated)
    return complete_ds_config(memory.recommend(shape, settings, run.ranks, fused, budget, longest, unified), settings)


def limit_allocator(run: Job) -> None:
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        # Micro-batches differ in size, which would leave fixed segments full of holes.
        set_options = getattr(torch._C, "_accelerator_setAllocatorSettings", torch.cuda.memory._set_allocator_settings)
        set_options("expandable_segments:True")
    if run.settings.max_memory_gib:
        total = torch.cuda.get_device_properties(run.device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, budget_of(run) / total), run.device)


def prepare(engine: Any, run: Job, rows: Any, held_out: Any) -> None:
    """Resolve `micro_batch_tokens` and the recomputation, print the summary, and try the heaviest micro-batch."""
    model: LogProbModel = engine.module
    settings = run.settings
    overheads.drop_copies_for_one_rank(engine, run)
    waits = overheads.update_without_waiting(engine, run)
    if not model.no_kernels:
        overheads.update_with_kernels(engine)
    model.start(images=rows.has_images or bool(held_out and held_out.has_images))

    layout = TrainingLayout.of(run.ds_config, settings, run.ranks, bool(model.fused))
    adapted = model.fused is not None and all(layer.products.adapted for layer in model.fused.layers)
    layout = replace(layout, whole_logits=bool(model.no_packing), kernels=not model.no_kernels, adapted_gate=adapted)
    per_rank = math.ceil(settings.global_batch_size / run.ranks)
    longest, wanted = int(rows.lengths.max()), int(np.sort(rows.lengths)[-per_rank:].sum())
    run.padded = bool(model.no_packing)
    if run.padded:
        wanted = longest * per_rank
    if run.device.type == "cpu" and settings.micro_batch_tokens == "auto":
        wanted = min(wanted, memory.EFFICIENT_TOKENS)
    share = float((rows.num_targets / rows.lengths).max())

    load = RowLengths(int(rows.lengths.min()), longest, wanted, share)
    fit = partial(memory.fit, model.shape, settings=settings, budget=budget_of(run), load=load)
    plan, no_graphs = fit(layout), model.agreed(why_no_graphs(model, run))
    if not no_graphs:
        layout, plan, no_graphs = memory.try_graphs(model.shape, layout, plan, fit)

    if settings.micro_batch_tokens == "auto":
        settings.micro_batch_tokens = plan.tokens
    if positions_depend_on_length(model, max(rows.longest, held_out.longest if held_out else 0)):
        notice("This model rescales its positions by the longest row in a batch, so each row goes alone.")
        settings.micro_batch_tokens = 1
    tower = model.vision is not None and model.vision.trained and settings.gradient_checkpointing is not False
    apply(plan, model, None if no_graphs else rows.longest, tower)
    why_not = {"CUDA graphs": no_graphs} | ({"update without waiting": waits} if run.device.type == "cuda" else {})
    summarise(model, run, rows, held_out, layout, plan, why_not, memory.peak_bytes(model.shape, layout, plan, share))
    if run.device.type == "cuda":
        try_heaviest(engine, rows, plan.tokens, memory.moment_bytes(model.shape, layout), run.device)


def why_no_graphs(model: LogProbModel, run: Job) -> str | None:
    if not model.fused:
        return model.no_fusing
    if reason := why_no_warm_up(run):
        return reason
    if model.sees_images:
        return "they would keep memory that the vision tower needs between them"
    if not has_varlen(run.device, DTYPES[run.settings.precision], model.shape.head_size):
        return "they need variable-length attention, in 16 bits on Ampere or later"
    return None


def positions_depend_on_length(model: LogProbModel, longest: int) -> bool:
    config = model.base.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return longest > rope["original_max_position_embeddings"]
    return rope.get("rope_type") == "dynamic" and longest > config.max_position_embeddings


def apply(plan: MemoryPlan, model: LogProbModel, graph_rows_up_to: int | None, tower: bool) -> None:
    """The `tower`, if it is recomputed at all, is so whole."""
    model.head.chunk_logits = plan.chunk_logits
    if model.fused:
        model.fused.plan = plan
        if graph_rows_up_to:
            model.fused.capture(graph_rows_up_to)
    recomputed = 0 if model.fused else plan.recomputed
    if not recomputed and not tower:
        return
    if not model.base.supports_gradient_checkpointing:
        notice(f"{type(model.base).__name__} cannot recompute its activations, and keeps them all.")
        return
    renamed = getattr(model.base, "activation_checkpointing_enable", None)  # in later releases of Transformers
    (renamed or model.base.gradient_checkpointing_enable)({"use_reentrant": False})  # the other kind crashes ZeRO-2
    if model.vision:  # only that kind needs inputs with gradients, which would draw a frozen tower into the graph
        model.base.disable_input_require_grads()
    decoder = model.base.get_decoder() if model.vision else model.base
    layers = [module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer)]
    for layer in layers[len(layers) - model.shape.layers + recomputed :]:
        layer.gradient_checkpointing = False


def try_heaviest(engine: Any, rows: Any, tokens: int, reserved: int, device: torch.device) -> None:
    """Run out of memory now, if ever. The loss is zero, so the first step's gradient is what it would have been."""
    order = np.argsort(rows.lengths)[::-1]
    chosen = order[: max(1, int(np.searchsorted(np.cumsum(rows.lengths[order]), tokens, side="right")))]
    batch = collate([sequence for index in chosen for sequence in rows[index]]).to(device)
    room_for_the_optimizer = torch.empty(reserved, dtype=torch.uint8, device=device)
    output = engine(batch)
    engine.backward(0 * (output.log_probs.sum() + output.router_loss), scale_wrt_gas=False)
    del room_for_the_optimizer
