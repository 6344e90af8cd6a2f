"""Which of a layer's modules compute what one of our blocks computes.

No architecture is listed. A module must have the right parts, and then give the right result on a small input.
"""

import copy
import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from zeroloop.ds_internals.parameters import full_shape
from zeroloop.fast.linear import base_layer
from zeroloop.fast.module_checks import is_plain_lora
from zeroloop.fast.operations import ACTIVATIONS
from zeroloop.model.experts import Experts
from zeroloop.model.probe import differs, hooked

LINEAR_CLASSES = ("Linear", "Linear4bit")  # the names that torch, bitsandbytes and PEFT give them
LINEAR_PACKAGES = ("torch", "bitsandbytes", "peft")
MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
TOLERANCE = 1e-5  # the trials run in fp32
MLP_INPUT_LIMIT = 100.0  # enough to reach any clamp


def is_untouched(module: nn.Module) -> bool:
    """Whether nothing in it is hooked. A block never calls the modules whose weights it reads."""
    weight_hooks = (weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in module.parameters())
    return not any(hooked(part) for part in module.modules()) and not any(weight_hooks)


def is_plain_linear(module: nn.Module | None) -> bool:
    """Whether it is a linear layer, perhaps in 4 bits, perhaps with one plain LoRA adapter."""
    if module is None:
        return False
    for part in (module, base_layer(module)):
        if type(part).__name__ not in LINEAR_CLASSES or type(part).__module__.split(".")[0] not in LINEAR_PACKAGES:
            return False
    return is_untouched(module) and (not isinstance(module, LoraLayer) or is_plain_lora(module))


def takes_one_input(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def epsilon_of(norm: nn.Module) -> float | None:
    return getattr(norm, "eps", None) or getattr(norm, "variance_epsilon", None)


def try_forward(module: nn.Module, *inputs: Tensor) -> Tensor | None:
    """None if the module rejects the inputs, which shows that it is not what it was taken for."""
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            output = module.forward(*inputs)
    except (RuntimeError, AttributeError, TypeError, ValueError, IndexError):
        return None
    return output if isinstance(output, Tensor) else None


def equals(result: Tensor | None, expected: Tensor) -> bool:
    return result is not None and not differs(result, expected, TOLERANCE)


def with_weight(norm: nn.Module, weight: Tensor) -> nn.Module:
    """A copy of the norm that has this weight, if it has one at all."""
    stand_in = copy.copy(norm)
    stand_in._parameters = dict.fromkeys(norm._parameters, nn.Parameter(weight))
    return stand_in


def rms_norm_offset(module: nn.Module) -> float | None:
    """If the module computes rms_norm(x) * (offset + weight), the offset: 0, or 1 as in Gemma 3. Otherwise None."""
    eps = epsilon_of(module)
    weights = dict(module.named_parameters())
    has_only_a_vector = all(name == "weight" and len(full_shape(weight)) == 1 for name, weight in weights.items())
    if not eps or not has_only_a_vector or not takes_one_input(module) or not is_untouched(module):
        return None

    width = full_shape(weights["weight"])[0] if weights else 8
    generator = torch.Generator().manual_seed(0)
    x = eps**0.5 * (1 + torch.randn(1, 2, width, generator=generator))  # so small that a misplaced eps shows
    weight = torch.randn(width, generator=generator) if weights else torch.ones(width)
    output = try_forward(with_weight(module, weight), x)
    for offset in (0.0, 1.0):
        if equals(output, F.rms_norm(x, [width], offset + weight, eps)):
            return offset
    return None


class StandIn(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def gated_mlp_activation(module: nn.Module) -> str | None:
    """If the module computes down_proj(activation(gate_proj(x)) * up_proj(x)), the activation's name."""
    if not all(is_plain_linear(getattr(module, name, None)) for name in MLP_PROJECTIONS):
        return None
    has_other_weights = any(not name.startswith(MLP_PROJECTIONS) for name, _ in module.named_parameters())
    if has_other_weights or not takes_one_input(module) or not is_untouched(module):
        return None

    # Its own forward pass, with cheap functions in place of its three matmuls.
    stand_in = copy.copy(module)
    stand_in._modules = module._modules | {
        "gate_proj": StandIn(lambda x: x.clone()),
        "up_proj": StandIn(lambda x: x.flip(-1)),
        "down_proj": StandIn(lambda x: x.cumsum(-1)),
    }
    small = torch.linspace(-3, 4, 64).view(1, 2, 32)  # where the activations differ from one another
    inputs = (small, MLP_INPUT_LIMIT * small)
    outputs = [try_forward(stand_in, x) for x in inputs]
    for name, activation in ACTIVATIONS.items():
        expected = [(activation(x) * x.flip(-1)).cumsum(-1) for x in inputs]
        if all(map(equals, outputs, expected)):
            return name
    return None


class ExpertActivation(NamedTuple):
    """How routed experts turn the output of their up projection into the input of their down projection."""

    name: str  # a key of ACTIVATIONS
    # With a limit it is gpt-oss's: gate and up alternate, both are clamped, alpha sharpens the gate, and up gains 1.
    limit: float | None = None
    alpha: float = 1.0

    def __call__(self, gate_up: Tensor) -> Tensor:
        activation = ACTIVATIONS[self.name]
        if self.limit is None:
            gate, up = gate_up.chunk(2, -1)
            return activation(gate) * up
        gate = gate_up[..., 0::2].clamp(max=self.limit)
        up = gate_up[..., 1::2].clamp(-self.limit, self.limit)
        return activation(self.alpha * gate) / self.alpha * (up + 1)


def expert_activation(experts: Experts) -> ExpertActivation | None:
    """For experts in the standard layout. None if it is not one that the kernels have."""
    has_other_weights = any(
        not name.startswith(("gate_up_proj", "down_proj")) for name, _ in experts.named_parameters()
    )
    if not experts.has_gate or has_other_weights:
        return None
    candidates = [ExpertActivation(name) for name in ACTIVATIONS]
    limit = getattr(experts, "limit", None)
    alpha = getattr(experts, "alpha", None)
    if limit and alpha:
        candidates.append(ExpertActivation("silu", float(limit), float(alpha)))

    small = 2 * torch.randn(2, 64, generator=torch.Generator().manual_seed(0))
    inputs = (small, MLP_INPUT_LIMIT * small)
    outputs = [try_forward(StandIn(experts._apply_gate), x) for x in inputs]
    for candidate in candidates:
        if all(map(equals, outputs, [candidate(x) for x in inputs])):
            return candidate
    return None
