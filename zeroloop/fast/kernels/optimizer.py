"""AdamW and gradient accumulation. They pass over all trained weights, so on a short step they outlast the layers.

Torch's fused AdamW reaches two thirds of the memory bandwidth, and torch adds a 16-bit gradient to an fp32 buffer
through a temporary copy. DeepSpeed's own AdamW needs a CUDA compiler.
"""

import functools
import math
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

BLOCK_SIZE = 2048
MIN_BETA = 1e-30  # a beta of 0 is raised to this, so that it has a logarithm

ParamGroup = dict[str, Any]  # one of `optimizer.param_groups`


def accumulate(buffer: Tensor, grad: Tensor) -> None:
    """buffer += grad, where their dtypes may differ."""
    size = buffer.numel()
    grid = (triton.cdiv(size, BLOCK_SIZE),)
    accumulate_kernel[grid](buffer, grad.contiguous(), size, BLOCK=BLOCK_SIZE)


def replace_adamw_step(optimizer: torch.optim.Optimizer) -> None:
    """Make `optimizer.step` use the kernel, which does the same update on the same state.

    Torch's own step still runs whenever the kernel cannot do the same. That includes the first, which makes the state.
    """
    if type(optimizer) is not torch.optim.AdamW:
        return
    torch_step = optimizer.step

    @functools.wraps(torch_step)  # this keeps the mark that an existing scheduler has left on the method
    def step(self: torch.optim.AdamW, closure: Callable[[], float] | None = None) -> float | None:
        updates = [
            (group, weight) for group in self.param_groups for weight in group["params"] if weight.grad is not None
        ]
        if closure or has_step_hooks(self) or not all(kernel_applies(self, group, weight) for group, weight in updates):
            return torch_step(closure)
        grad_scale = getattr(self, "grad_scale", None)
        found_inf = getattr(self, "found_inf", None)
        for group, weight in updates:
            adamw_update(weight, self.state[weight], group, grad_scale, found_inf)
        return None

    # Torch's schedulers wrap the step, and need it to be a bound method.
    optimizer.step = MethodType(step, optimizer)  # type: ignore[method-assign]


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    own_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own_hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def kernel_applies(optimizer: torch.optim.AdamW, group: ParamGroup, weight: Tensor) -> bool:
    has_no_tensor_options = all(isinstance(value, float | int) for value in (group["lr"], *group["betas"]))
    is_plain = group["fused"] and group["decoupled_weight_decay"] and not group["amsgrad"] and not group["maximize"]
    has_state = bool(optimizer.state.get(weight))
    return has_no_tensor_options and is_plain and has_state and weight.is_cuda and weight.dim() == 1


def adamw_update(
    weight: Tensor, state: dict[str, Tensor], group: ParamGroup, grad_scale: Tensor | None, found_inf: Tensor | None
) -> None:
    """As in torch's fused optimizers, the gradient is divided by `grad_scale`, and nothing changes if `found_inf` is 1.

    Both are scalars on the GPU, so clipping and skipping need no host sync.
    """
    assert weight.grad is not None
    state["step"] += 1 if found_inf is None else 1 - found_inf
    lr = float(group["lr"])
    beta1, beta2 = map(float, group["betas"])
    grid = (triton.cdiv(len(weight), BLOCK_SIZE),)
    adamw_kernel[grid](
        weight,
        weight.grad.contiguous(),
        state["exp_avg"],
        state["exp_avg_sq"],
        state["step"],
        grad_scale,
        found_inf,
        size=len(weight),
        lr=lr,
        lr_times_weight_decay=lr * group["weight_decay"],
        eps=float(group["eps"]),
        # These four are computed here in float64. A beta such as 0.999 would lose too many digits in fp32.
        one_minus_beta1=1 - beta1,
        one_minus_beta2=1 - beta2,
        log_beta1=math.log(max(beta1, MIN_BETA)),
        log_beta2=math.log(max(beta2, MIN_BETA)),
        BLOCK=BLOCK_SIZE,
    )


@triton.jit
def accumulate_kernel(
    buffer_ptr: tl.tensor,  # [size], updated
    grad_ptr: tl.tensor,  # [size]
    size: tl.int64,  # Triton would cut an `int` to 32 bits, and a shard can have more elements than that
    BLOCK: tl.constexpr,
) -> None:
    """One program adds BLOCK elements."""
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    buffer_ptrs = buffer_ptr + offs
    mask = offs < size
    buffer = tl.load(buffer_ptrs, mask=mask)
    grad = tl.load(grad_ptr + offs, mask=mask)
    tl.store(buffer_ptrs, buffer + grad, mask=mask)


@triton.jit
def adamw_kernel(
    weight_ptr: tl.tensor,  # [size], updated
    grad_ptr: tl.tensor,  # [size]
    exp_avg_ptr: tl.tensor,  # [size], updated
    exp_avg_sq_ptr: tl.tensor,  # [size], updated
    step_ptr: tl.tensor,  # a scalar, which already counts this step
    grad_scale_ptr: tl.tensor,  # a scalar, or None
    found_inf_ptr: tl.tensor,  # a scalar, or None
    size: tl.int64,
    lr: float,
    lr_times_weight_decay: float,
    eps: float,
    one_minus_beta1: float,
    one_minus_beta2: float,
    log_beta1: float,
    log_beta2: float,
    BLOCK: tl.constexpr,
) -> None:
    """One program updates BLOCK weights and their two moments, computing in fp32."""
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if found_inf_ptr is not None:
        size = tl.where(tl.load(found_inf_ptr) == 0, size, 0)  # a skipped step masks out every element
    mask = offs < size
    step = tl.load(step_ptr)
    weight = tl.load(weight_ptr + offs, mask=mask).to(tl.float32)
    grad = tl.load(grad_ptr + offs, mask=mask).to(tl.float32)
    exp_avg = tl.load(exp_avg_ptr + offs, mask=mask).to(tl.float32)
    exp_avg_sq = tl.load(exp_avg_sq_ptr + offs, mask=mask).to(tl.float32)
    if grad_scale_ptr is not None:
        grad *= 1 / tl.load(grad_scale_ptr)

    exp_avg += one_minus_beta1 * (grad - exp_avg)
    exp_avg_sq += one_minus_beta2 * (grad * grad - exp_avg_sq)
    denominator = tl.sqrt(exp_avg_sq) * tl.rsqrt(bias_correction(step, log_beta2)) + eps
    weight -= lr_times_weight_decay * weight
    step_size = lr / bias_correction(step, log_beta1)
    weight -= step_size * exp_avg / denominator

    tl.store(weight_ptr + offs, weight, mask=mask)
    tl.store(exp_avg_ptr + offs, exp_avg, mask=mask)
    tl.store(exp_avg_sq_ptr + offs, exp_avg_sq, mask=mask)


@triton.jit
def bias_correction(step: tl.tensor, log_beta: float) -> tl.tensor:
    """1 - beta**step, as 1 - exp(x). Near x = 0 that subtraction loses most digits, so a Taylor series takes over."""
    TAYLOR_LIMIT: tl.constexpr = -0.03
    x = step * log_beta
    return tl.where(x > TAYLOR_LIMIT, -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4))), 1 - tl.exp(x))
