"""Trading time for memory: the plan that says how, and gradient checkpointing of Transformers' own layers."""

from collections.abc import Callable
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from zeroloop.config import notice
from zeroloop.model.activation_offload import offload_inputs_of
from zeroloop.model.head import CHUNK_LOGITS

WHY_NO_GRAPHS_WITH_DROPOUT = "a layer that is recomputed inside them could not draw the same dropout masks again"


@dataclass(frozen=True)
class MemoryPlan:
    tokens: int  # in a micro-batch
    selective_recompute: bool = False  # fused layers recompute their norms and activation, which is nearly free
    recomputed_layers: int = 0  # how many layers, from the first, keep only their input for the backward pass
    offload_inputs: bool = False  # those inputs wait on the host
    chunk_logits: int = CHUNK_LOGITS  # the most logits that the head holds at a time
    recompute_vision_tower: bool = False  # gradient checkpointing covers all of the tower's layers, or none
    cuda_graph_max_seqlen: int | None = None  # fused layers replay CUDA graphs for sequences up to this length
    several_long_rows: bool = False  # a micro-batch may hold them, and attention then takes each alone


def enable_gradient_checkpointing(
    model: PreTrainedModel, has_vision: bool, layers: int, recomputed: int, offload_inputs: bool
) -> None:
    """For any vision tower, and for the first `recomputed` of the decoder's `layers`."""
    if not model.supports_gradient_checkpointing:
        notice(f"{type(model).__name__} cannot recompute its activations, and keeps them all.")
        return
    # Later releases of Transformers have renamed this method.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})  # the reentrant kind crashes ZeRO-2

    decoder = model.get_decoder() if has_vision else model
    checkpointable = [module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer)]
    # Enabling has hooked the embeddings, so that their output needs a gradient. That would draw a frozen tower into
    # the backward pass, and end CUDA graphs. Only a model whose own code calls the reentrant kind needs it.
    if has_vision or checkpointable:
        model.disable_input_require_grads()
    for layer in checkpointable[len(checkpointable) - layers + recomputed :]:
        layer.gradient_checkpointing = False
    if offload_inputs:
        offload_inputs_of([layer for layer in checkpointable if layer.gradient_checkpointing])


def recompute_in_forward_context(model: PreTrainedModel) -> None:
    """Let a checkpointed layer see the packing and the fused blocks again when the backward pass recomputes it.

    Both are context variables, which by then have been reset.
    """

    def checkpoint_in_context(
        checkpoint: Callable[..., Any], layer_fn: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        # A capture cannot read the generator's state. Layers that draw from it are never recomputed inside a graph.
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            kwargs["preserve_rng_state"] = False
        return checkpoint(partial(copy_context().run, layer_fn), *args, **kwargs)

    for module in model.modules():
        checkpoint = vars(module).get("_gradient_checkpointing_func")
        if checkpoint:
            vars(module)["_gradient_checkpointing_func"] = partial(checkpoint_in_context, checkpoint)
