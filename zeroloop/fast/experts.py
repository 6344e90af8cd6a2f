"""Frozen routed experts, with or without adapters, through the kernels of kernels/experts.py."""

from collections.abc import Iterator
from typing import Any

from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn

from zeroloop.fast.block_matching import ExpertActivation, expert_activation
from zeroloop.fast.block_modules import BlockForward, BlockPass
from zeroloop.fast.module_checks import is_patched
from zeroloop.model.expert_routing import Routing
from zeroloop.model.experts import (
    Adapter,
    Experts,
    RoutedLora,
    active_adapters,
    add_down_bias,
    has_standard_layout,
    projection_names,
)


def find_experts(decoder: nn.Module) -> Iterator["ExpertsForward"]:
    """A block for each layer's experts that the kernels can run."""
    for name, module in decoder.named_modules():
        if name.rpartition(".")[2] != "experts":
            continue
        experts = module.get_base_layer() if isinstance(module, RoutedLora) else module
        if isinstance(experts, ParamWrapper) or not has_standard_layout(experts) or is_patched(module):
            continue
        if activation := expert_activation(experts):
            forward = ExpertsForward(module, experts, activation)
            if forward.kernels_apply():
                yield forward


class ExpertsForward(BlockForward):
    """`module` is the experts, or the outer wrapper of their adapters."""

    kind = "experts"

    def __init__(self, module: nn.Module, experts: Experts, activation: ExpertActivation) -> None:
        super().__init__(module)
        self.experts = experts
        self.activation = activation

    def kernels_apply(self) -> bool:
        """They have no dropout, no gradients for the experts' own weights, and one adapter for each projection."""
        adapters = active_adapters(self.module)
        has_dropout = any(adapter.dropout_p for adapter in adapters)
        is_trained = any(weight.requires_grad for weight in self.experts.parameters())
        adapted_projections = {adapter.wrapper.parameter_name for adapter in adapters}
        return not has_dropout and not is_trained and len(adapted_projections) == len(adapters)

    def forward(self, block_pass: BlockPass, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        if not self.kernels_apply():  # the user has changed the adapters since the start
            return self.own_forward(x, *args, **kwargs)
        return self.run(x, *args, **kwargs)

    def run(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """From hidden [T, hidden] and the router's choices and weights, both [T, K], to [T, hidden]."""
        from zeroloop.fast.kernels.experts import FusedExperts, Projection

        experts = self.experts
        adapters: dict[str, Adapter] = {
            adapter.wrapper.parameter_name: adapter for adapter in active_adapters(self.module)
        }
        up_bias = experts.gate_up_proj_bias if experts.has_bias else None
        lora_matrices: list[Tensor | None] = []
        projections = []
        for name, bias in zip(projection_names(experts), (up_bias, None), strict=True):
            adapter = adapters.get(name)
            if adapter:
                lora_matrices += [adapter.a_matrices().to(hidden.dtype), adapter.b_matrices().to(hidden.dtype)]
            else:
                lora_matrices += [None, None]
            scaling = adapter.scaling if adapter else 0.0
            projections.append(Projection(getattr(experts, name), experts.is_transposed, bias, scaling))

        top_k_weights = top_k_weights.to(hidden.dtype).contiguous()
        routing = Routing(top_k_index, experts.num_experts)
        output = FusedExperts.apply(
            hidden.contiguous(), top_k_weights, *lora_matrices, *projections, self.activation, routing
        )
        return add_down_bias(experts, output, top_k_index, top_k_weights)
