"""Facts about a model's architecture: its sizes, and the FLOPs of training it."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from zeroloop.config.settings import Settings
from zeroloop.ds_internals.parameters import full_shape
from zeroloop.model import lora_targets, quantized_checkpoints
from zeroloop.model.device import DTYPES
from zeroloop.model.experts import has_standard_layout, route_adapters
from zeroloop.model.experts_4bit import weights_in_4bit
from zeroloop.model.layer_widths import LayerWidths, config_size, mean_layer_widths
from zeroloop.model.loading import (
    build_on_meta_device,
    explain_failure,
    frozen_parts,
    is_inside,
    takes_images,
    vision_parts,
)
from zeroloop.model.probe import unpackable_structure


@dataclass(frozen=True)
class ActivationBytes:
    """A size that depends on the micro-batch."""

    fixed: float  # such as copies of weights
    per_token: float

    def at(self, tokens: int) -> float:
        return self.fixed + self.per_token * tokens


@dataclass(frozen=True)
class MeasuredLayers:
    """What the model's own layers hold on rows of one length, without and with fused blocks in them."""

    saved: ActivationBytes  # for the backward pass; the mean over the layers
    saved_with_blocks: ActivationBytes
    heaviest_layer: ActivationBytes  # what the layer that saves the most saves
    heaviest_layer_with_blocks: ActivationBytes
    largest_tensor: ActivationBytes  # that any layer computes, whether it saves it or not


@dataclass(frozen=True)
class ModelShape:
    """The sizes that the memory estimate and the FLOP count need. All but `measured` are in elements, not bytes."""

    # Parameter counts
    parameters: int
    trained: int
    linear: int  # in the language model's linear layers, without the LM head and adapters: what 4 bits quantize

    # The language model's dimensions. Where its layers differ, the widths are means over all of them.
    layers: int
    hidden: int
    intermediate: int  # the MLP's width; in a mixture of experts, summed over the experts that one token is routed to
    q_dim: int  # heads x head_size
    kv_dim: int  # key-value heads x head_size
    vocab_size: int
    widths: LayerWidths  # in more detail, for the model's own layers

    head_trained: bool  # whether the LM head is trained
    sandwich_norms: bool = False  # as in Gemma, a norm follows attention and the MLP, besides the one before each
    inactive_expert_parameters: int = 0  # in the experts that a token is not routed to
    routed_fraction: float = 1.0  # of the tokens, that one expert gets on average
    head_size: int = 128  # the dimension of one attention head
    sliding_window: int = 0  # 0 if there is none
    sliding_layers: int = 0  # how many layers use that window
    expert_parameters: int = 0  # the part of `linear` that is in stacked experts and is not quantized
    largest_4bit_experts: int = 0  # the largest quantized parameter of stacked experts, which is dequantized whole
    recomputing_experts: bool = False  # they have adapters or are in 4 bits, and so run through model/experts.py
    in_4bit: bool = False  # the frozen linear layers are, whether by the settings or as they were published
    loads_whole: bool = False  # ZeRO-3 can shard it only after each rank has loaded all of it
    padded: bool = False  # its structure rules out packing; known only before it is loaded

    # A vision tower's activations, for each image token
    tower_peak: int = 0  # the most that exist at one time
    tower_saved: int = 0  # those that a trained tower saves for the backward pass

    measured: MeasuredLayers | None = None  # by memory/measurement.py, where no formula describes the layers

    @property
    def embedding_parameters(self) -> int:
        """In the embedding table. The LM head has as many."""
        return self.vocab_size * self.hidden

    @property
    def trained_head_parameters(self) -> int:
        return self.embedding_parameters if self.head_trained else 0


def shape_of(model: PreTrainedModel, quantize_experts: bool | None = False) -> ModelShape:
    """The model may be sharded by ZeRO-3, quantized, or on the meta device, with experts yet to be quantized."""
    config = model.config.get_text_config()
    layers = config.num_hidden_layers
    hidden = config.hidden_size
    widths = mean_layer_widths(model.get_decoder() if takes_images(model.config) else model, config)
    # A config without layer_types applies its sliding window, if it has one, to every layer.
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * layers

    active_experts = config_size(config, "num_experts_per_tok", "top_k_experts", default=1)
    experts = config_size(config, "num_local_experts", "num_experts", "n_routed_experts", default=active_experts)
    expert_weights = [
        weight for name, weight in model.named_parameters() if ".experts." in name and "lora_" not in name
    ]
    expert_parameters = sum(full_numel(weight) for weight in expert_weights)
    experts_in_4bit = weights_in_4bit(model, quantize_experts)
    unquantized_experts = {weight for weight in expert_weights if len(full_shape(weight)) == 3} - experts_in_4bit

    adapted_experts = [module.get_base_layer() for module in model.modules() if isinstance(module, ParamWrapper)]

    tower_peak, tower_saved = tower_activations(model)
    return ModelShape(
        parameters=sum(full_numel(parameter) for parameter in model.parameters()),
        trained=sum(full_numel(parameter) for parameter in model.parameters() if parameter.requires_grad),
        linear=count_linear_parameters(model),
        layers=layers,
        hidden=hidden,
        intermediate=widths.mlp + widths.routed_mlp,
        q_dim=widths.q_dim,
        kv_dim=widths.kv_dim,
        vocab_size=config.vocab_size,
        head_trained=any(parameter.requires_grad for parameter in model.get_output_embeddings().parameters()),
        sandwich_norms=any(name.endswith("post_feedforward_layernorm") for name, _ in model.named_modules()),
        inactive_expert_parameters=round(expert_parameters * (1 - active_experts / experts)),
        routed_fraction=active_experts / experts if expert_weights else 1.0,
        head_size=widths.head_size,
        sliding_window=config_size(config, "sliding_window", default=0),
        sliding_layers=layer_types.count("sliding_attention"),
        expert_parameters=sum(map(full_numel, unquantized_experts)),
        largest_4bit_experts=max(map(full_numel, experts_in_4bit), default=0),
        recomputing_experts=bool(experts_in_4bit) or any(map(has_standard_layout, adapted_experts)),
        in_4bit=any(hasattr(parameter, "quant_state") for parameter in model.parameters()),
        widths=widths,
        tower_peak=tower_peak,
        tower_saved=tower_saved,
    )


def planned_shape(config: PreTrainedConfig, settings: Settings) -> ModelShape:
    """The shape before any weights are loaded, from the model and its adapters on the meta device."""
    return shape_of_meta_model(meta_model(config, settings), config, settings)


def meta_model(config: PreTrainedConfig, settings: Settings) -> PreTrainedModel:
    """The model as the settings adapt and freeze it, on the meta device."""
    dtype = DTYPES.get(settings.precision, torch.bfloat16)
    with explain_failure(settings.model_name_or_path, "weights"):
        model = build_on_meta_device(config, settings.trust_remote_code, dtype=dtype)
    frozen = frozen_parts(model, settings)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(settings.finetuning_type == "full" and not is_inside(name, frozen))
    if settings.finetuning_type == "lora":
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            add_planned_adapters(model, settings)
    return model


def shape_of_meta_model(model: PreTrainedModel, config: PreTrainedConfig, settings: Settings) -> ModelShape:
    return replace(
        shape_of(model, settings.quantize_experts),
        in_4bit=quantized_checkpoints.trains_in_4bit(config, settings),
        loads_whole=quantized_checkpoints.loads_whole(config, settings),
        padded=unpackable_structure(model) is not None,
    )


def add_planned_adapters(model: PreTrainedModel, settings: Settings) -> None:
    targets = lora_targets.choose(model, settings)
    lora = LoraConfig(
        r=settings.lora_rank,
        use_dora=settings.use_dora and not targets.experts,
        target_modules=targets.modules,
        target_parameters=targets.experts or None,
        exclude_modules=targets.excluded,
        modules_to_save=list(settings.additional_target) or None,
    )
    # Training meets the same errors and warnings when it adds the real adapters, and explains them.
    with suppress(ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        adapted = get_peft_model(model, lora, autocast_adapter_dtype=False)
        if settings.lora_dropout or not settings.reference_mode:
            route_adapters(adapted, dropout=0.0)  # with dropout, it would repeat a notice of training's
    for layer in model.modules():
        if settings.lora_dropout and isinstance(layer, LoraLayer):  # LoraConfig refuses it beside experts
            layer.lora_dropout["default"] = nn.Dropout(settings.lora_dropout)


def full_numel(parameter: nn.Parameter) -> int:
    """The number of elements, even if the parameter is sharded or packed into 4 bits."""
    quant_state = getattr(parameter, "quant_state", None)
    if quant_state is not None:
        return quant_state.shape.numel()
    return full_shape(parameter).numel()


def count_linear_parameters(model: PreTrainedModel) -> int:
    """The elements of the language model's weight matrices, without the embeddings, the LM head and any adapters."""
    embeddings_and_head = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    embeddings_and_head.update(model.get_output_embeddings().parameters())
    vision = vision_parts(model)
    count = 0
    for name, parameter in model.named_parameters():
        if is_inside(name, vision) or "lora_" in name or parameter in embeddings_and_head:
            continue
        if len(full_shape(parameter)) > 1:
            count += full_numel(parameter)
    return count


def tower_activations(model: PreTrainedModel) -> tuple[int, int]:
    """`ModelShape.tower_peak` and `ModelShape.tower_saved`. Both are 0 for a text model."""
    parts = vision_parts(model)
    if not parts:
        return 0, 0
    config = model.config.vision_config
    hidden = config_size(config, "embed_dim", "hidden_size", default=1024)
    intermediate = config_size(config, "intermediate_size", default=4 * hidden)
    # A square of patches is merged into one token. Qwen and SmolVLM give its side in different places.
    scale_factor = config_size(model.config, "scale_factor", default=2)
    patches_per_token = config_size(config, "spatial_merge_size", default=scale_factor) ** 2
    # The factor on `hidden` is large because the norms and RoPE work in fp32, on several copies.
    one_layer = patches_per_token * (20 * hidden + 3 * intermediate)

    is_trained = any(weight.requires_grad for name, weight in model.named_parameters() if is_inside(name, parts))
    if not is_trained:
        return one_layer, 0
    # A trained tower uses gradient checkpointing. It saves each layer's input, and in the backward pass it holds one
    # layer's activations together with their gradients.
    layers = config_size(config, "depth", "num_hidden_layers", default=1)
    return 2 * one_layer, patches_per_token * hidden * layers


def count_flops(shape: ModelShape, lengths: Sequence[int], targets: int) -> float:
    """The FLOPs of a forward and a backward pass over sequences of these lengths, without any recomputation.

    For each token, a weight in a matmul costs 2 FLOPs in the forward pass and 2 for the input's gradient. If it is
    trained, its own gradient costs 2 more.
    """
    active_weights = shape.linear - shape.inactive_expert_parameters
    trained_outside_head = max(0, shape.trained - shape.trained_head_parameters)
    trained_weights = min(active_weights, trained_outside_head)
    linear_flops = (4 * active_weights + 2 * trained_weights) * sum(lengths)

    # The query-key pairs that the causal mask leaves, summed over the layers.
    full_layers = shape.layers - shape.sliding_layers
    pairs = 0.0
    for length in lengths:
        window = min(length, shape.sliding_window or length)
        full_pairs = full_layers * length**2 / 2
        sliding_pairs = shape.sliding_layers * window * (length - window / 2)
        pairs += full_pairs + sliding_pairs
    # Attention has 2 matmuls in the forward pass and 4 in the backward pass, each of 2 x q_dim FLOPs for a pair.
    attention_flops = 12 * shape.q_dim * pairs

    # The LM head runs only at the target positions.
    head_flops = (6 if shape.head_trained else 4) * shape.embedding_parameters * targets
    return linear_flops + attention_flops + head_flops
