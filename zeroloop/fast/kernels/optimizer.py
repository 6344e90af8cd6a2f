"""The passes over all trained weights, which outlast the layers' own work when a step has few tokens.

Torch's fused AdamW reaches two thirds of the memory's speed, and it adds a 16-bit gradient to fp32 through a copy.
DeepSpeed's own AdamW needs a CUDA compiler.
"""

import functools
import math
from types import MethodType
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

BLOCK = 2048


def accumulate(total: Tensor, gradient: Tensor) -> None:
    add_kernel[triton.cdiv(total.numel(), BLOCK),](total, gradient.contiguous(), total.numel(), BLOCK)


def replace_adamw_step(optimizer: Any) -> None:
    """The same update on the same state. What the kernel does not know stays with torch, as does the first step."""
    torchs, plain = optimizer.step, type(optimizer) is torch.optim.AdamW

    def known(group: dict[str, Any], weight: Tensor) -> bool:
        numbers = all(isinstance(each, float | int) for each in (group["lr"], *group["betas"]))
        usual = group["fused"] and group["decoupled_weight_decay"] and not group["amsgrad"] and not group["maximize"]
        return numbers and usual and bool(optimizer.state.get(weight)) and weight.is_cuda and weight.dim() == 1

    @functools.wraps(torchs)  # a scheduler that was made before leaves its mark there
    def step(_: Any, closure: Any = None) -> Any:
        work = [(group, each) for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
        hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        hooked = hooked or _global_optimizer_pre_hooks or _global_optimizer_post_hooks
        if closure or hooked or not all(known(*each) for each in work):
            return torchs(closure)
        for group, weight in work:
            adamw(weight, optimizer.state[weight], group, *map(vars(optimizer).get, ("grad_scale", "found_inf")))

    if plain:
        optimizer.step = MethodType(step, optimizer)  # torch's schedulers need a method to wrap


def adamw(
    weight: Any, state: dict[str, Tensor], group: dict[str, Any], divisor: Tensor | None, skip: Tensor | None
) -> None:
    """The gradient is divided by `divisor`, and nothing changes if `skip` is 1. Both are on the device."""
    state["step"] += 1 if skip is None else 1 - skip
    rate, (first, second) = float(group["lr"]), map(float, group["betas"])
    adamw_kernel[triton.cdiv(len(weight), BLOCK),](
        *(weight, weight.grad.contiguous(), state["exp_avg"], state["exp_avg_sq"], state["step"], divisor, skip),
        *(len(weight), rate, rate * group["weight_decay"], float(group["eps"])),
        *(1 - first, 1 - second, *(math.log(max(beta, 1e-30)) for beta in (first, second)), BLOCK),
    )


# fmt: off
# Triton would cut an `int` to 32 bits, and a shard can have more elements than that.
@triton.jit
def add_kernel(total: tl.tensor, part: tl.tensor, size: tl.int64, K: tl.constexpr) -> None:
    k = tl.program_id(0).to(tl.int64) * K + tl.arange(0, K)
    tl.store(total + k, tl.load(total + k, k < size) + tl.load(part + k, k < size), k < size)


@triton.jit
def one_less_exp(x: tl.tensor) -> tl.tensor:
    """Near zero the difference would lose most of its digits."""
    return tl.where(x > -0.03, -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4))), 1 - tl.exp(x))


@triton.jit
def adamw_kernel(
    weights: tl.tensor, gradients: tl.tensor, means: tl.tensor, squares: tl.tensor,
    steps: tl.tensor, divisor: tl.tensor, skip: tl.tensor, size: tl.int64, rate: float, decay: float, eps: float,
    mean_share: float, square_share: float, log_beta1: float, log_beta2: float, K: tl.constexpr,
) -> None:
    k = tl.program_id(0).to(tl.int64) * K + tl.arange(0, K)
    inside, step = k < (size if skip is None else tl.where(tl.load(skip) == 0, size, 0)), tl.load(steps)
    weight, gradient = tl.load(weights + k, inside).to(tl.float32), tl.load(gradients + k, inside).to(tl.float32)
    mean, square = tl.load(means + k, inside).to(tl.float32), tl.load(squares + k, inside).to(tl.float32)
    if divisor is not None:
        gradient *= 1 / tl.load(divisor)
    mean += mean_share * (gradient - mean)
    square += square_share * (gradient * gradient - square)
    spread = tl.sqrt(square) * tl.rsqrt(one_less_exp(step * log_beta2)) + eps
    tl.store(weights + k, weight - decay * weight - rate / one_less_exp(step * log_beta1) * mean / spread, inside)
    tl.store(means + k, mean, inside)
    tl.store(squares + k, square, inside)
# fmt: on
