"""The routed experts of a mixture, and their LoRA adapters.

Transformers keeps a layer's experts in 3-D parameters, with one matrix for each expert. PEFT adapts such a parameter by
forming W + BA for every expert at every pass. That doubles the weights' memory, takes a gradient of their full size,
and leaves no input to apply dropout to. `routed_forward` computes (xA)B on each expert's own tokens instead. It also
runs experts that are in 4 bits.

Of the wide tensors, it saves only the up projection's output for the backward pass. The inputs of both projections are
cheap to recompute.

Shapes: T tokens, each routed to K of the E experts, make S = T x K assignments. R is the adapters' rank.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from peft import PeftModel
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from zeroloop.config import notice
from zeroloop.ds_internals.parameters import full_shape
from zeroloop.model.expert_routing import ALIGNMENT_BYTES, Combine, Dispatch, Routing, grouped_matmul

GATE_NAMES = ("gate", "shared_expert_gate")  # only beside experts does such a name mean a router

Experts: TypeAlias = Any  # a module in the standard layout; Transformers has no class that declares its attributes


def is_4bit(weight: Tensor) -> bool:
    return getattr(weight, "quant_state", None) is not None


def unpacked_shape(weight: Tensor) -> torch.Size:
    """The weight's shape, even if it is sharded or packed into 4 bits."""
    return weight.quant_state.shape if is_4bit(weight) else full_shape(weight)  # type: ignore[attr-defined]


def expert_weight_names(model: nn.Module) -> list[str]:
    """The names of the 3-D parameters of all modules that are called `experts`."""
    names = []
    for name, parameter in model.named_parameters():
        if name.split(".")[-2:-1] == ["experts"] and len(unpacked_shape(parameter)) == 3:
            names.append(name)
    return names


def is_router(model: nn.Module, name: str, module: nn.Module) -> bool:
    """Whether this module weighs experts, by linear layers that `all-linear` would adapt."""
    parent_name, _, own_name = name.rpartition(".")
    is_gate_of_experts = own_name in GATE_NAMES and hasattr(model.get_submodule(parent_name), "experts")
    if not own_name.endswith("router") and not is_gate_of_experts:
        return False
    return any(isinstance(member, nn.Linear) for member in module.modules())


def route_adapters(model: PeftModel, dropout: float) -> None:
    """Turn PEFT's wrappers of the experts into `RoutedLora`, and give all adapters their dropout.

    The names and shapes of the weights stay PEFT's, so plain PEFT opens the saved adapter.
    """
    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    for layer in layers:
        if isinstance(layer, ParamWrapper) and has_standard_layout(layer.get_base_layer()):
            layer.__class__ = RoutedLora
        if dropout:
            layer.lora_dropout[model.active_adapter] = nn.Dropout(dropout)
    if dropout and any(type(layer) is ParamWrapper for layer in layers):
        notice("This model's experts have a forward pass of their own, so lora_dropout leaves their adapters out.")


def has_standard_layout(experts: nn.Module) -> bool:
    """Whether Transformers' `use_experts_implementation` describes these experts, as two projections and no more."""
    return hasattr(experts, "has_gate") and not getattr(experts, "has_post_expert_norm", False)


def projection_names(experts: nn.Module) -> tuple[str, str]:
    """The names of the two 3-D parameters, in the standard layout."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


class RoutedLora(ParamWrapper):
    """PEFT nests one wrapper in another, for the two projections. The outer one runs both."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return routed_forward(self.get_base_layer(), active_adapters(self), x, *args, **kwargs)


class Adapter(NamedTuple):
    """One adapter of one projection. Its rank is padded with zeros, which change nothing, to keep the rows aligned."""

    wrapper: RoutedLora
    name: str

    @property
    def scaling(self) -> float:
        return self.wrapper.scaling[self.name]

    @property
    def dropout_p(self) -> float:
        return getattr(self.wrapper.lora_dropout[self.name], "p", 0.0)

    def a_matrices(self) -> Tensor:
        """[E, R, in]."""
        return pad_rank(self.wrapper.lora_A[self.name].weight.unflatten(0, (self.wrapper.num_experts, -1)))

    def b_matrices(self) -> Tensor:
        """[E, R, out]."""
        lora_b = self.wrapper.lora_B[self.name].weight.unflatten(1, (-1, self.wrapper.num_experts))  # [out, R, E]
        return pad_rank(lora_b.permute(2, 1, 0))

    def apply_a(self, x: Tensor, routing: Routing) -> Tensor:
        """From [S, in] to [S, R]."""
        lora_a = self.a_matrices()
        dropped = self.wrapper.lora_dropout[self.name](x).to(lora_a.dtype)
        return grouped_matmul(dropped, lora_a.mT, routing)

    def apply_b(self, lora_hidden: Tensor, routing: Routing) -> Tensor:
        """From [S, R] to [S, out]."""
        return grouped_matmul(lora_hidden * self.scaling, self.b_matrices(), routing)


def active_adapters(wrapper: nn.Module) -> list[Adapter]:
    """Those of this wrapper and of the one inside it. As in PEFT, an adapter that is disabled is unmerged first."""
    adapters = []
    while isinstance(wrapper, RoutedLora):
        if wrapper.disable_adapters and wrapper.merged:
            wrapper.unmerge()
        if not wrapper.disable_adapters and not wrapper.merged:
            adapters += [Adapter(wrapper, name) for name in wrapper.active_adapters if name in wrapper.lora_A]
        wrapper = wrapper.base_layer
    return adapters


def pad_rank(matrices: Tensor) -> Tensor:
    """A contiguous copy of [E, R, features], with R rounded up."""
    extra_ranks = -matrices.shape[1] % (ALIGNMENT_BYTES // matrices.element_size())
    return F.pad(matrices, (0, 0, 0, extra_ranks)).contiguous()


def routed_forward(
    experts: Experts, adapters: Sequence[Adapter], hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """From hidden [T, hidden] and the router's choices and weights, both [T, K], to [T, hidden]."""
    up_name, down_name = projection_names(experts)
    activation = experts._apply_gate if experts.has_gate else experts.act_fn
    routing = Routing(top_k_index, experts.num_experts)
    top_k_weights = top_k_weights.to(hidden.dtype)

    def up_input(hidden: Tensor) -> Tensor:
        return Dispatch.apply(hidden, routing)  # [S, hidden], sorted by expert

    def down_input(up_output: Tensor, top_k_weights: Tensor) -> Tensor:
        # The down projection is linear, so the router's weights can scale its input. Scaling its output would need
        # that output in the backward pass.
        return activation(up_output) * top_k_weights.flatten().gather(0, routing.order)[:, None]  # [S, intermediate]

    up_output = project(experts, up_name, adapters, routing, up_input, hidden)
    if experts.has_bias:
        up_output += getattr(experts, f"{up_name}_bias")[routing.sorted_experts]
    down_output = project(experts, down_name, adapters, routing, down_input, up_output, top_k_weights)
    return add_down_bias(experts, Combine.apply(down_output, routing), top_k_index, top_k_weights)


def add_down_bias(experts: Experts, output: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """To each token's output, add its experts' biases times the router's weights."""
    if not experts.has_bias:
        return output
    dense_weights = output.new_zeros(len(output), experts.num_experts).scatter_add(1, top_k_index, top_k_weights)
    return torch.addmm(output, dense_weights, experts.down_proj_bias)  # [T, E] x [E, hidden]


def project(
    experts: Experts,
    name: str,
    adapters: Sequence[Adapter],
    routing: Routing,
    make_input: Callable[..., Tensor],
    *arguments: Tensor,
) -> Tensor:
    """Each row of `make_input(*arguments)`, [S, in], through its expert's matrix `name` and its adapters: [S, out].

    The backward pass calls `make_input` again, instead of keeping its result.
    """
    adapters = [adapter for adapter in adapters if adapter.wrapper.parameter_name == name]

    def input_and_lora_hiddens(*arguments: Tensor) -> list[Tensor]:
        x = make_input(*arguments)
        return [x, *(adapter.apply_a(x, routing) for adapter in adapters)]

    x, *lora_hiddens = checkpoint(input_and_lora_hiddens, *arguments, use_reentrant=False)
    weight = getattr(experts, name)
    if weight.requires_grad:
        output = grouped_matmul(x, dense_matrices(weight, experts.is_transposed, x.dtype), routing)
    else:
        output = FrozenMatmul.apply(x, weight, experts.is_transposed, routing)
    for adapter, lora_hidden in zip(adapters, lora_hiddens, strict=True):
        output += adapter.apply_b(lora_hidden, routing)
    return output


class FrozenMatmul(torch.autograd.Function):
    """`grouped_matmul` that keeps only the parameter itself for the backward pass.

    Autograd would keep every layer's dequantized matrices, or under ZeRO-3 a view that holds the gathered ones.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, is_transposed: bool, routing: Routing) -> Tensor:
        ctx.weight = weight
        ctx.is_transposed = is_transposed
        ctx.routing = routing
        return grouped_matmul(x, dense_matrices(weight, is_transposed, x.dtype), routing)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        matrices = dense_matrices(ctx.weight, ctx.is_transposed, grad_output.dtype)
        return grouped_matmul(grad_output, matrices.mT, ctx.routing), None, None, None


def dense_matrices(weight: Tensor, is_transposed: bool, dtype: torch.dtype) -> Tensor:
    """[E, in, out], from a parameter that has this shape if it `is_transposed`, and otherwise [E, out, in]."""
    if is_4bit(weight):
        from bitsandbytes.functional import dequantize_4bit

        weight = dequantize_4bit(weight.data, weight.quant_state).to(dtype)  # type: ignore[attr-defined]
    return weight if is_transposed else weight.mT
