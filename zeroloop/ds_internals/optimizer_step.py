"""Patches that remove host syncs and needless passes over the gradient from `engine.backward` and `engine.step`.

Only `fast.speed_up_step` applies them. `zero` is DeepSpeed's wrapper of the torch optimizer: a BF16_Optimizer for bf16
on ZeRO-1 with fp32 accumulation, and otherwise the optimizer of that ZeRO stage.
"""

from collections.abc import Callable
from typing import Any

import torch
from deepspeed import DeepSpeedEngine
from deepspeed.runtime.base_optimizer import ZeROOptimizer
from torch import Tensor, nn


def is_bf16_optimizer(zero: ZeROOptimizer) -> bool:
    return hasattr(zero, "bf16_groups")


def can_clip_on_device(optimizer: torch.optim.Optimizer) -> bool:
    """Torch's fused optimizers divide the gradient by their `grad_scale`, and skip the step if `found_inf` is set."""
    fused = all(group.get("fused") for group in optimizer.param_groups)
    return fused and getattr(optimizer, "_step_supports_amp_scaling", False)


def clipping_divisor(grad_norm: Tensor, max_norm: float) -> Tensor | None:
    if not max_norm:
        return None
    return ((grad_norm + 1e-6) / max_norm).clamp(min=1)


def remove_host_sync(engine: DeepSpeedEngine) -> str | None:
    """DeepSpeed reads the gradient norm on the host, so the GPU idles until Python has launched the next step.

    This replaces its step by one that clips, and skips a non-finite step, on the GPU. Returns why not, if it cannot.
    """
    zero = engine.optimizer
    optimizer = engine.basic_optimizer
    if not (is_bf16_optimizer(zero) and zero.grad_acc_dtype == torch.float32):
        return "it needs bf16 on ZeRO-1, with fp32 master weights"
    if not can_clip_on_device(optimizer):
        return "it needs one of torch's fused optimizers"
    last_step_done = torch.cuda.Event() if engine.device.type == "cuda" else None

    def step() -> None:
        if last_step_done:  # the host stays at most one step ahead, so that a stop is prompt and timings are right
            last_step_done.synchronize()
        gradients, _ = zero.get_grads_for_norm()
        grad_norm = torch.nn.utils.get_total_norm(gradients)
        zero._global_grad_norm = grad_norm
        engine.was_step_applied = grad_norm.isfinite  # it now returns a tensor, which is read only when it is needed
        optimizer.found_inf = grad_norm.isfinite().logical_not().float()
        optimizer.grad_scale = clipping_divisor(grad_norm, zero.clip_grad)
        partitions = zip(zero.fp32_groups_flat_partition, zero.fp32_groups_gradient_flat_partition, strict=True)
        for master, gradient in partitions:
            master.grad = gradient
        optimizer.step()
        zero._lazy_init_hp_params_optimizer_state()
        zero.update_lp_params()
        if last_step_done:
            last_step_done.record()

    zero.step = step
    return None


def replace_gradient_accumulation(engine: DeepSpeedEngine, accumulate: Callable[[Tensor, Tensor], None]) -> None:
    """Add each bf16 gradient to its fp32 buffer with `accumulate(buffer, gradient)`, which is faster than torch's."""
    zero = engine.optimizer
    if not (is_bf16_optimizer(zero) and zero.immediate_grad_update):  # in that mode, the caller frees the gradient
        return

    def update_hp_grad(parameter: nn.Parameter, group: int, index: int, clear_lp_grads: bool) -> None:
        if parameter.grad is None:
            return
        buffer = zero.fp32_groups_gradients[group][index]
        parameter._hp_grad = buffer  # type: ignore[attr-defined]
        accumulate(buffer, parameter.grad)
        zero.fp32_groups_has_gradients[group][index] = True

    zero._update_hp_grad = update_hp_grad


def is_accumulating_in_grad(engine: DeepSpeedEngine) -> bool:
    """Whether `engine.backward` is running on ZeRO-1, which leaves `.grad` alone until the step."""
    return engine.zero_optimization_stage() == 1 and engine._running_engine_backward


def skip_single_rank_reduction(engine: DeepSpeedEngine, bf16_state: bool) -> None:
    """On one rank, DeepSpeed still averages the gradient with itself, in four passes over it."""
    zero = engine.optimizer
    if is_bf16_optimizer(zero):
        engine.enable_backward_allreduce = False
    elif bf16_state and hasattr(zero, "bit16_groups_flat"):
        zero.buffered_reduce_fallback = lambda *args, **kwargs: None
        share_bf16_master_weights(zero)
        compute_grad_norm_in_one_pass(zero)


def share_bf16_master_weights(zero: ZeROOptimizer) -> None:
    """With bf16 optimizer state on one rank, the master weights equal the working weights, so one copy is enough."""
    for master, weights in zip(zero.single_partition_of_fp32_groups, zero.bit16_groups_flat, strict=True):
        master.data = weights.data
    zero._link_all_hp_params()  # its old views would keep the old master weights alive


def compute_grad_norm_in_one_pass(zero: ZeROOptimizer) -> None:
    """DeepSpeed scans the gradient twice for overflow, which the norm shows too, and copies it to fp64 for the norm.

    For a 7B model on short rows, that costs more than the forward and backward passes.
    """

    def grad_norm(gradients: list[Tensor], *args: Any, **kwargs: Any) -> Tensor:
        norms = [torch.linalg.vector_norm(gradient, dtype=torch.float32) for gradient in gradients]
        return torch.stack(norms).norm()

    def clip_inside_the_optimizer(gradients: list[Tensor], total_norm: Tensor) -> None:
        zero.optimizer.grad_scale = clipping_divisor(total_norm, zero.clip_grad)

    zero.check_overflow = lambda **kwargs: None
    zero.get_grad_norm_direct = grad_norm
    if can_clip_on_device(zero.optimizer):  # DeepSpeed's own clipping is another pass, with a host sync for each group
        zero.unscale_and_clip_grads = clip_inside_the_optimizer
