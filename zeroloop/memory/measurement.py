"""Measuring the activations of layers that no formula in estimate.py describes.

A copy of the adapted model runs on the meta device. That needs no weights and no memory, so it also serves `zeroloop
plan` and the choice of the ZeRO stage, and rows can have their real length. Layers that are alike run only once.
"""

import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from zeroloop.config import Settings
from zeroloop.memory.meta_operations import LongLoopError, MetaOperations, without_autocast
from zeroloop.memory.saved_tensors import SavedTensors
from zeroloop.model.attention import Packing, packed, use_packed_attention
from zeroloop.model.fusable import uses_dora
from zeroloop.model.inspection import ActivationBytes, MeasuredLayers, ModelShape, meta_model, shape_of_meta_model
from zeroloop.model.layer_widths import has_known_layers
from zeroloop.model.loading import takes_images
from zeroloop.model.recurrent import keep_transformers_off_fla, run_each_sequence_alone
from zeroloop.model.workarounds import turn_off_hub_kernels

# A pass that indexes tensors more often than this is a scan that loops over its tokens, which on long rows takes many
# seconds. It saves the same for each token, so short rows will do.
MAX_INDEXINGS = 500
SHORT_ROW_TOKENS = 64

LayerKind = tuple[object, ...]  # see `kind_of`


def measured_shape(config: PreTrainedConfig, settings: Settings, longest_row: int) -> ModelShape:
    """`planned_shape`, with the layers' activations if they need measuring."""
    model = meta_model(config, settings)
    shape = shape_of_meta_model(model, config, settings)
    padded = settings.reference_mode or shape.padded
    if not needs_measuring(model, settings, padded):
        return shape
    return replace(shape, measured=measure_layers(model, longest_row, padded))


def measure_copy(model: PreTrainedModel, settings: Settings, longest_row: int, padded: bool) -> MeasuredLayers | None:
    """For a model that is loaded. It does not run itself, since that would take memory, and set off ZeRO-3's hooks."""
    config = copy.deepcopy(model.config)
    config._attn_implementation = None  # as it was before packing replaced it
    try:
        model_copy = meta_model(config, settings)
    except Exception:  # Its code may need values even to build it, or an edited model_setup.py ignores the settings.
        return None
    return measure_layers(model_copy, longest_row, padded)


def needs_measuring(model: PreTrainedModel, settings: Settings, padded: bool) -> bool:
    """Whether the formulas could miss part of what this model's layers save."""
    has_eager_attention = model.config.get_text_config()._attn_implementation.endswith("eager")
    if padded and has_eager_attention:  # it saves its scores
        return True
    if padded and not settings.reference_mode:  # a model that cannot be packed does more than its modules' names say
        return True
    return uses_dora(settings) or not has_known_layers(decoder_of(model))


def decoder_of(model: PreTrainedModel) -> PreTrainedModel:
    return model.get_decoder() if takes_images(model.config) else model.base_model


def measure_layers(model: PreTrainedModel, longest_row: int, padded: bool) -> MeasuredLayers | None:
    """`model` is on the meta device, and is of no use afterwards. Returns None if it cannot run there."""
    try:
        with warnings.catch_warnings(), torch.device("meta"), torch.enable_grad(), without_autocast():
            warnings.simplefilter("ignore")
            meta_pass = MetaPass(model, padded)
            try:
                # A single packed row would be a special case, whose outputs need no joining.
                return meta_pass.measure(2 * [longest_row], 3 * [longest_row], MAX_INDEXINGS)
            except LongLoopError:
                return meta_pass.measure([SHORT_ROW_TOKENS], [2 * SHORT_ROW_TOKENS], max_indexings=math.inf)
    except Exception:  # A model's code can fail in any way where it needs values. The formulas then have to do.
        return None


class LayerBytes(NamedTuple):
    """`MeasuredLayers`, for one micro-batch."""

    saved: float
    saved_with_blocks: float
    heaviest_layer: float
    heaviest_layer_with_blocks: float
    largest_tensor: float


@dataclass
class LayerRun:
    tensors: SavedTensors
    output: Any = None
    calls: int = 1  # of all layers of this kind


class MetaPass:
    def __init__(self, model: PreTrainedModel, padded: bool) -> None:
        """It sets the model up as `LogProbModel` does."""
        self.decoder = decoder_of(model)
        self.padded = padded
        self.num_layers = model.config.get_text_config().num_hidden_layers
        self.runs: dict[LayerKind, LayerRun] = {}  # by kind of layer
        self.running: SavedTensors | None = None

        turn_off_hub_kernels(model)
        keep_transformers_off_fla(self.decoder)
        if not padded:
            use_packed_attention(model.config.get_text_config())
            run_each_sequence_alone(self.decoder, sharded=False)
        model.train()
        # The first layer stands for later ones, whose inputs need a gradient.
        model.get_input_embeddings().requires_grad_(True)
        for layer in decoder_layers(self.decoder, self.num_layers):
            layer.forward = partial(self.run_layer, layer, kind_of(layer), layer.forward)

    def measure(self, small: list[int], large: list[int], max_indexings: float) -> MeasuredLayers:
        """From two micro-batches, given as their rows' lengths. Their difference is what grows with the tokens."""
        large_sizes = self.run(large, max_indexings)
        small_sizes = self.run(small, max_indexings)
        sizes = {}
        for name, small_size, large_size in zip(LayerBytes._fields, small_sizes, large_sizes, strict=True):
            per_token = (large_size - small_size) / (sum(large) - sum(small))
            sizes[name] = ActivationBytes(fixed=max(0, small_size - per_token * sum(small)), per_token=per_token)
        return MeasuredLayers(**sizes)

    def run(self, lengths: list[int], max_indexings: float) -> LayerBytes:
        self.runs = {}
        with MetaOperations(self.on_result, max_indexings):
            self.run_decoder(lengths)
        runs = self.runs.values()
        return LayerBytes(
            saved=sum(run.calls * run.tensors.saved_bytes() for run in runs) / self.num_layers,
            saved_with_blocks=sum(run.calls * run.tensors.saved_bytes_with_blocks() for run in runs) / self.num_layers,
            heaviest_layer=max(run.tensors.saved_bytes() for run in runs),
            heaviest_layer_with_blocks=max(run.tensors.saved_bytes_with_blocks() for run in runs),
            largest_tensor=max(run.tensors.largest_result_bytes for run in runs),
        )

    def run_decoder(self, lengths: list[int]) -> None:
        input_ids = torch.zeros(len(lengths), lengths[0], dtype=torch.long)
        if self.padded:
            self.decoder(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False)
            return
        input_ids = input_ids.view(1, -1)
        # This max_seqlen turns sliding windows off. Here they would need a mask, which FlashAttention does without.
        packing = Packing(torch.zeros(len(lengths) + 1, dtype=torch.int32), max_seqlen=1, lengths=lengths)
        with packed(packing):
            self.decoder(
                input_ids=input_ids, position_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False
            )

    def run_layer(
        self, layer: nn.Module, kind: LayerKind, own_forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """A layer's `forward`. Meta tensors have no values, so an earlier layer's output can stand for this one's."""
        kind = (kind, torch.is_grad_enabled())  # a model that loops over its layers may train only the last rounds
        if kind in self.runs:
            self.runs[kind].calls += 1
            return self.runs[kind].output
        self.running = SavedTensors(layer)
        try:
            with self.running.recording():
                self.runs[kind] = LayerRun(self.running, own_forward(*args, **kwargs))
        finally:
            self.running = None
        return self.runs[kind].output

    def on_result(self, tensor: Tensor) -> None:
        if self.running:
            self.running.on_result(tensor)


def decoder_layers(decoder: nn.Module, num_layers: int) -> list[nn.Module]:
    layers: list[nn.Module] = [module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer)]
    if layers:
        return layers
    # Older models, and those with code of their own, have no such base class.
    stacks = [child for child in decoder.children() if isinstance(child, nn.ModuleList) and len(child) == num_layers]
    return [layer for stack in stacks for layer in stack]


def kind_of(layer: nn.Module) -> LayerKind:
    """It is equal for layers with the same modules, switches and weight shapes."""
    classes = tuple(type(module) for module in layer.modules())
    # Only whether each is on. A factor such as a residual's may differ in every layer, and changes no size.
    options = [value for module in layer.modules() for value in vars(module).values()]
    switches = tuple(bool(option) for option in options if isinstance(option, bool | float))
    weights = tuple((weight.shape, weight.requires_grad) for weight in layer.parameters())
    return classes, switches, weights
