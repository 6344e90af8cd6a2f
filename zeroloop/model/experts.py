"""The routed experts of a mixture, and their LoRA adapters.

Transformers keeps a layer's experts in 3-D parameters, with one matrix for each expert. PEFT adapts such a parameter by
forming W + BA for every expert at every pass. That doubles the weights' memory, takes a gradient of their full size,
and leaves no input to apply dropout to. `RoutedLora` computes (xA)B on each expert's own tokens instead.

Shapes: T tokens, each routed to K of the E experts, make S = T x K assignments. R is the adapters' rank.
"""

from typing import Any

import torch
import torch.nn.functional as F
from peft import PeftModel
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import Tensor, nn

from zeroloop.config import notice
from zeroloop.ds_internals.parameters import full_shape

ROUTER_NAMES = ("gate", "router", "shared_expert_gate")
ALIGNMENT_BYTES = 16  # torch's grouped matmul wants each row of a matrix to begin at a multiple of this


def expert_weight_names(model: nn.Module) -> list[str]:
    """The names of the 3-D parameters of all modules that are called `experts`."""
    names = []
    for name, parameter in model.named_parameters():
        if name.split(".")[-2:-1] == ["experts"] and len(full_shape(parameter)) == 3:
            names.append(name)
    return names


def is_router(model: nn.Module, name: str, module: nn.Module) -> bool:
    """Whether this module weighs the experts beside it, by linear layers that `all-linear` would adapt."""
    parent_name, _, own_name = name.rpartition(".")
    if own_name not in ROUTER_NAMES or not hasattr(model.get_submodule(parent_name), "experts"):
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


class RoutedLora(ParamWrapper):
    """PEFT nests one wrapper in another, for the two projections. The outer one runs both."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.disable_adapters or self.merged:
            return super().forward(x, *args, **kwargs)
        return self.routed_forward(x, *args, **kwargs)

    def routed_forward(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """From hidden [T, hidden] and the router's choices and weights, both [T, K], to [T, hidden]."""
        experts = self.get_base_layer()
        routing = Routing(top_k_index, experts.num_experts)
        x = Dispatch.apply(hidden, routing)  # [S, hidden], sorted by expert

        if experts.has_gate:
            activation = experts._apply_gate(self.project(x, "gate_up_proj", routing))
        else:
            activation = experts.act_fn(self.project(x, "up_proj", routing))

        # The down projection is linear, so the router's weights can scale its input. The backward pass then needs that
        # input, which it keeps anyway, and not the wider output.
        weights = top_k_weights.flatten()[routing.order, None].to(hidden.dtype)  # [S, 1]
        output = Combine.apply(self.project(activation * weights, "down_proj", routing, with_bias=False), routing)
        if experts.has_bias:
            dense_weights = hidden.new_zeros(len(hidden), experts.num_experts)  # [T, E]
            dense_weights = dense_weights.scatter_add(1, top_k_index, top_k_weights.to(hidden.dtype))
            output = torch.addmm(output, dense_weights, experts.down_proj_bias)
        return output

    def project(self, x: Tensor, name: str, routing: "Routing", with_bias: bool = True) -> Tensor:
        """Each row of x [S, in] through its expert's matrix `name` and that matrix's adapter: [S, out]."""
        experts = self.get_base_layer()
        weight = getattr(experts, name)
        output = grouped_matmul(x, weight if experts.is_transposed else weight.mT, routing)
        if with_bias and experts.has_bias:
            output = output + getattr(experts, f"{name}_bias")[routing.sorted_experts]

        wrapper: nn.Module = self
        while isinstance(wrapper, RoutedLora):
            if wrapper.parameter_name == name:
                for adapter in wrapper.active_adapters:
                    output = output + wrapper.adapter_output(x, adapter, routing)
            wrapper = wrapper.base_layer
        return output

    def adapter_output(self, x: Tensor, adapter: str, routing: "Routing") -> Tensor:
        rank = self.r[adapter]
        lora_a = self.lora_A[adapter].weight.unflatten(0, (self.num_experts, rank))  # [E, R, in]
        lora_b = self.lora_B[adapter].weight.unflatten(1, (rank, self.num_experts)).permute(2, 1, 0)  # [E, R, out]
        extra_ranks = -rank % (ALIGNMENT_BYTES // x.element_size())  # zeros, which change nothing
        lora_a = F.pad(lora_a, (0, 0, 0, extra_ranks))
        lora_b = F.pad(lora_b, (0, 0, 0, extra_ranks)).contiguous()
        low_rank = grouped_matmul(self.lora_dropout[adapter](x).to(lora_a.dtype), lora_a.mT, routing)  # [S, R]
        return grouped_matmul(low_rank * self.scaling[adapter], lora_b, routing).to(x.dtype)


class Routing:
    """The assignments of tokens to experts, sorted by expert. Nothing here waits for the GPU."""

    def __init__(self, top_k_index: Tensor, num_experts: int) -> None:
        self.top_k = top_k_index.shape[-1]
        self.sorted_experts, self.order = top_k_index.flatten().sort(stable=True)  # both [S]
        self.inverse_order = self.order.argsort()
        expert_ids = torch.arange(num_experts, device=top_k_index.device)
        self.ends = torch.searchsorted(self.sorted_experts, expert_ids, right=True, out_int32=True)  # [E]

    def dispatch(self, hidden: Tensor) -> Tensor:
        """[T, hidden] to [S, hidden]: a copy of each token for each of its experts."""
        return hidden.index_select(0, self.order // self.top_k)

    def combine(self, rows: Tensor) -> Tensor:
        """[S, hidden] to [T, hidden]: the sum over each token's experts."""
        return rows.index_select(0, self.inverse_order).unflatten(0, (-1, self.top_k)).sum(1)


# Dispatching and combining are each other's backward pass. Autograd's own would add atomically, which is slow, and
# rounds differently from run to run.


class Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, routing: Routing) -> Tensor:
        ctx.routing = routing
        return routing.dispatch(hidden)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.routing.combine(grad), None


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, routing: Routing) -> Tensor:
        ctx.routing = routing
        return routing.combine(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.routing.dispatch(grad), None


def grouped_matmul(x: Tensor, matrices: Tensor, routing: Routing) -> Tensor:
    """Each row of x [S, in] times its expert's one of matrices [E, in, out]: [S, out]."""
    is_aligned = all(size * x.element_size() % ALIGNMENT_BYTES == 0 for size in matrices.shape[1:])
    if x.is_cuda and is_aligned and torch.cuda.get_device_capability(x.device) >= (8, 0):
        if matrices.data_ptr() % ALIGNMENT_BYTES:  # a view of one of ZeRO's flat buffers can begin anywhere
            matrices = matrices.clone()
        return F.grouped_mm(x, matrices, offs=routing.ends)
    groups = x.tensor_split(routing.ends[:-1].tolist())
    return torch.cat([group @ matrix for group, matrix in zip(groups, matrices, strict=True)])
