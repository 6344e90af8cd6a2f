"""A model's sizes, for the memory formula and for counting arithmetic."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from zeroloop.config.settings import Settings
from zeroloop.ds_internals.parameters import full_shape
from zeroloop.model.loading import auto_class, frozen_parts, vision_parts

FUSED_ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3", "gemma3_text", "qwen2_5_vl")
FUSED_ACTIVATIONS = ("silu", "gelu_pytorch_tanh")


@dataclass(frozen=True)
class ModelShape:
    """A model's sizes, in elements."""

    parameters: int
    trained: int
    linear: int  # in the linear layers but the head: what 4 bits shrink
    layers: int
    hidden: int
    intermediate: int  # over the experts that one token visits
    query: int  # heads times their size
    key: int
    vocabulary: int
    head_trained: bool
    sandwich: bool = False  # a norm after each block too
    idle: int = 0  # in the experts that a token does not visit
    head_size: int = 128
    window: int = 0
    window_layers: int = 0
    tower: int = 0  # what a vision tower holds for each token at its busiest
    tower_kept: int = 0  # and, if it is trained, until the backward pass


def activation_of(config: Any) -> str:
    return getattr(config, "hidden_activation", None) or config.hidden_act


def why_not_fusable(config: Any) -> str | None:
    """Why this architecture cannot be fused, if it cannot."""
    text = config.get_text_config()
    if config.model_type not in FUSED_ARCHITECTURES or activation_of(text) not in FUSED_ACTIVATIONS:
        return f"there are none for this architecture ({config.model_type})"
    return "attention has dropout" if text.attention_dropout else None


def size_of(parameter: Any) -> int:
    """Its elements, even when sharded or packed into 4 bits."""
    if getattr(parameter, "quant_state", None) is not None:
        return parameter.quant_state.shape.numel()
    return full_shape(parameter).numel()


def shape_of(model: Any) -> ModelShape:
    config, head = model.config.get_text_config(), model.get_output_embeddings()
    layers, hidden = config.num_hidden_layers, config.hidden_size
    heads = first_of(config, "num_attention_heads", default=1)
    head_size = first_of(config, "head_dim", default=hidden // heads)
    inner = first_of(config, "moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)} | {*head.parameters()}
    matrices = [
        each
        for name, each in outside(vision_parts(model), model.named_parameters())
        if len(full_shape(each)) > 1 and each not in tables and "lora_" not in name
    ]
    visited = first_of(config, "num_experts_per_tok", default=1)
    experts = first_of(config, "num_local_experts", "num_experts", "n_routed_experts", default=visited)
    idle = sum(size_of(each) for name, each in model.named_parameters() if ".experts." in name) * (
        1 - visited / experts
    )
    windows = first_of(config, "layer_types", default=["sliding_attention"] * layers).count("sliding_attention")
    return ModelShape(
        parameters=sum(map(size_of, model.parameters())),
        trained=sum(size_of(each) for each in model.parameters() if each.requires_grad),
        linear=sum(map(size_of, matrices)),
        layers=layers,
        hidden=hidden,
        intermediate=inner * visited,
        query=heads * head_size,
        key=first_of(config, "num_key_value_heads", default=heads) * head_size,
        vocabulary=config.vocab_size,
        head_trained=any(each.requires_grad for each in head.parameters()),
        sandwich=any(name.endswith("post_feedforward_layernorm") for name, _ in model.named_modules()),
        idle=round(idle),
        head_size=head_size,
        window=first_of(config, "sliding_window", default=0),
        window_layers=windows,
        **tower_sizes(model),
    )


def outside(parts: Iterable[str], named: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    prefixes = tuple(f"{part}." for part in parts)
    return [(name, each) for name, each in named if not f"{name}.".startswith(prefixes)]


def tower_sizes(model: Any) -> dict[str, Any]:
    """The elements that a vision tower holds for each image token: at its busiest, and until the backward pass."""
    if not (parts := vision_parts(model)):
        return {}
    config = model.config.vision_config
    hidden = first_of(config, "embed_dim", "hidden_size", default=1024)
    patches = first_of(config, "spatial_merge_size", default=first_of(model.config, "scale_factor", default=2)) ** 2
    # Norms and rotations work in fp32, on several copies.
    layer = patches * (20 * hidden + 3 * first_of(config, "intermediate_size", default=4 * hidden))
    text = {name for name, _ in outside(parts, model.named_parameters())}
    if not any(each.requires_grad for name, each in model.named_parameters() if name not in text):
        return {"tower": layer}
    layers = first_of(config, "depth", "num_hidden_layers", default=1)
    return {"tower": 2 * layer, "tower_kept": patches * hidden * layers}  # its layers are recomputed


def first_of(config: Any, *names: str, default: Any) -> Any:
    """Architectures spell a size in several ways, and a few give one for each layer."""
    value = next((value for name in names if (value := getattr(config, name, None))), default)
    return max(value) if isinstance(value, list) and isinstance(default, int) else value


def planned_shape(config: Any, settings: Settings) -> ModelShape:
    """The shape from the config alone, with adapters on every unfrozen linear layer if it is a LoRA run."""
    with torch.device("meta"):
        model = auto_class(config).from_config(config, trust_remote_code=settings.trust_remote_code)
    frozen = frozen_parts(model, settings)
    model.requires_grad_(False)
    for _, parameter in outside(frozen, model.named_parameters()):
        parameter.requires_grad_(True)
    shape = shape_of(model)
    if settings.finetuning_type == "full":
        return shape
    linear = [each for _, each in outside(frozen, model.named_modules()) if type(each).__name__ in ("Linear", "Conv1D")]
    sides = sum(sum(each.weight.shape) for each in linear if each is not model.get_output_embeddings())
    adapters = settings.lora_rank * sides
    return replace(shape, parameters=shape.parameters + adapters, trained=adapters, head_trained=False)


def count_flops(shape: ModelShape, lengths: Sequence[int], targets: int) -> float:
    """A product costs two operations a weight forward, two back to its input, and two more if it is trained."""
    table, active = shape.vocabulary * shape.hidden, shape.linear - shape.idle
    trained = min(active, max(0, shape.trained - table * shape.head_trained))
    pairs = 0.0
    for length in lengths:
        seen = min(length, shape.window or length)
        pairs += (shape.layers - shape.window_layers) * length**2 / 2 + shape.window_layers * seen * (length - seen / 2)
    head = (6 if shape.head_trained else 4) * table * targets
    return (4 * active + 2 * trained) * sum(lengths) + 12 * shape.query * pairs + head
