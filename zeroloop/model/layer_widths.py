"""How wide the tensors in a decoder layer are, read from the model's modules, or else from its config."""

import math
import sys
from collections import Counter
from dataclasses import dataclass, fields
from statistics import mean
from typing import TYPE_CHECKING

from torch import nn
from transformers import PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from zeroloop.model.experts import has_standard_layout
from zeroloop.model.recurrent import TORCH_SCAN, convolution_of

if TYPE_CHECKING:
    from transformers.models.llama.modeling_llama import LlamaAttention

ATTENTION_PARTS = {"q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm", "v_norm"}


@dataclass(frozen=True)
class LayerWidths:
    """In elements for each token. A layer has 0 for a part that it lacks."""

    q_dim: int  # heads x head_size
    kv_dim: int  # key-value heads x head_size
    head_size: int
    mlp: int  # the intermediate size of the MLPs that every token passes through
    norms: int  # the inputs of all norms together
    attention_gate: int = 0  # the gate on attention's output, as in Qwen3.5
    side_linears: int = 0  # the inputs and outputs of linear layers outside any block, as for Gemma 4's layer inputs
    routed_tokens: int = 0  # how many experts a token is routed to
    routed_mlp: int = 0  # the intermediate sizes of those experts together
    recurrent: int = 0  # the channels of a recurrent block's convolution, plus those of its output


def config_size(config: PreTrainedConfig, *names: str, default: int) -> int:
    """The first of `names` that the config sets, since architectures name the same size differently.

    Where layers differ in it, the largest.
    """
    if getattr(config, "is_heterogeneous", False):
        return max(config_size(layer, *names, default=default) for layer in config.per_layer_config)
    for name in names:
        value = getattr(config, name, None)
        if value:
            return max(value) if isinstance(value, list) else value
    return default


def mean_layer_widths(decoder: nn.Module, config: PreTrainedConfig) -> LayerWidths:
    """The mean over the decoder's layers, except for `head_size`, which is the largest."""
    from_config = widths_from_config(config)
    layers = [module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer)]
    widths = [widths_of_layer(layer, config) for layer in layers]
    if not widths:
        return from_config
    means = {
        field.name: math.ceil(mean(getattr(layer, field.name) for layer in widths)) for field in fields(LayerWidths)
    }
    means["head_size"] = max(layer.head_size for layer in widths) or from_config.head_size
    # Where no layer has modules of the usual names, as in GPT-2, the config must do.
    if not means["q_dim"]:
        means |= {"q_dim": from_config.q_dim, "kv_dim": from_config.kv_dim}
    if not means["mlp"] and not means["routed_mlp"]:
        means["mlp"] = from_config.mlp
    return LayerWidths(**means)


def widths_from_config(config: PreTrainedConfig) -> LayerWidths:
    hidden = config.hidden_size
    heads = config_size(config, "num_attention_heads", default=1)
    kv_heads = config_size(config, "num_key_value_heads", default=heads)
    head_size = config_size(config, "head_dim", default=hidden // heads)
    mlp = config_size(config, "intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
    return LayerWidths(heads * head_size, kv_heads * head_size, head_size, mlp, norms=2 * hidden)


def widths_of_layer(layer: nn.Module, config: PreTrainedConfig) -> LayerWidths:
    widths = Counter[str]()
    for name, module in layer.named_modules():
        if "experts." in name and "shared_experts." not in name:
            continue
        if is_attention(module):
            widths.update(attention_widths(module))
        elif has_linear(module, "down_proj"):
            widths["mlp"] += module.down_proj.in_features
        elif convolution := convolution_of(module):
            widths["recurrent"] += convolution.out_channels + module.out_proj.in_features
        elif name.split(".")[-1] == "experts":
            routed_tokens = config_size(config, "num_experts_per_tok", "top_k_experts", default=1)
            widths["routed_tokens"] += routed_tokens
            widths["routed_mlp"] += routed_tokens * config_size(
                config, "moe_intermediate_size", "intermediate_size", default=config.hidden_size
            )
    for name, _ in layer.named_children():
        if name != "experts" and has_linear(layer, name):
            linear = getattr(layer, name)
            widths["side_linears"] += linear.in_features + linear.out_features
    # The norms inside attention and recurrent blocks are counted with those.
    widths["norms"] += config.hidden_size * sum("Norm" in type(child).__name__ for child in layer.children())
    return LayerWidths(**{field.name: widths[field.name] for field in fields(LayerWidths)})


def has_known_layers(decoder: nn.Module) -> bool:
    """Whether the widths tell all that the layers save: each consists of parts that `widths_of_layer` knows."""
    layers = [module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer)]
    return bool(layers) and all(has_known_parts(layer) for layer in layers)


def has_known_parts(layer: nn.Module) -> bool:
    has_mixer = False
    has_mlp = False
    for name, part in layer.named_children():
        if is_plain_attention(part) or is_delta_net(part):
            has_mixer = True
        elif is_gated_mlp(part) or has_standard_experts(part):
            has_mlp = True
        elif name in ("experts", "router"):  # Gemma 4 has them beside its MLP
            continue
        elif list(part.parameters()) and not has_linear(layer, name) and not is_rms_norm(part):
            return False
    return has_mixer and has_mlp


def is_attention(module: nn.Module) -> bool:
    return has_linear(module, "q_proj") and has_linear(module, "o_proj") and hasattr(module, "head_dim")


def is_plain_attention(module: nn.Module) -> bool:
    """Latent attention can have a q_proj too, but makes its keys and values with other modules."""
    parts = {name for name, part in module.named_children() if list(part.parameters())}
    return is_attention(module) and parts <= ATTENTION_PARTS


def is_delta_net(module: nn.Module) -> bool:
    return convolution_of(module) is not None and hasattr(sys.modules[type(module).__module__], TORCH_SCAN)


def is_gated_mlp(module: nn.Module) -> bool:
    return all(has_linear(module, name) for name in ("gate_proj", "up_proj", "down_proj"))


def is_rms_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith("RMSNorm")


def has_standard_experts(module: nn.Module) -> bool:
    """Whether it is a mixture whose experts are in Transformers' standard layout, perhaps inside PEFT's wrappers."""
    experts = getattr(module, "experts", None)
    return isinstance(experts, nn.Module) and any(has_standard_layout(part) for part in experts.modules())


def has_linear(module: nn.Module, name: str) -> bool:
    return hasattr(getattr(module, name, None), "in_features")


def attention_widths(attention: "LlamaAttention") -> dict[str, int]:
    q_dim = attention.o_proj.in_features
    # A layer that borrows another layer's keys and values saves none of its own.
    kv_dim = attention.k_proj.out_features if has_linear(attention, "k_proj") else 0
    norm_widths = {"q_norm": q_dim, "k_norm": kv_dim, "v_norm": kv_dim}
    return {
        "q_dim": q_dim,
        "kv_dim": kv_dim,
        "head_size": attention.head_dim,
        "norms": sum(width for name, width in norm_widths.items() if hasattr(attention, name)),
        "attention_gate": max(0, attention.q_proj.out_features - q_dim),
    }
