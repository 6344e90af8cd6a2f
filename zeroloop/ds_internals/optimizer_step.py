"""Work that DeepSpeed does for nothing, and how it is avoided."""

import importlib
import warnings
from typing import Any

import torch

from zeroloop.model.device import Job


def silence_memory_reports() -> None:
    """DeepSpeed's optimizers force a debugging report as they start, each with a full garbage collection."""
    for name in ("bf16_optimizer", "zero.stage3", "zero.parameter_offload"):
        module: Any = importlib.import_module(f"deepspeed.runtime.{name}")
        module.see_memory_usage = lambda *arguments, **options: None


def silence_distributed_warnings() -> None:
    """Torch warns about how DeepSpeed calls it, which no user can change."""
    warnings.filterwarnings("ignore", r"`torch\.distributed\.", FutureWarning)


def can_clip(optimizer: Any) -> bool:
    """Whether it divides the gradient by its `grad_scale` on the way, as it does for torch's GradScaler."""
    fused = all(group.get("fused") for group in optimizer.param_groups)
    return fused and getattr(optimizer, "_step_supports_amp_scaling", False)


def excess(norm: torch.Tensor, limit: float) -> torch.Tensor | None:
    return ((norm + 1e-6) / limit).clamp(min=1) if limit else None


def update_without_waiting(engine: Any, run: Job) -> str | None:
    """DeepSpeed reads the gradient's norm on the host, so the GPU idles until Python has started the next step.

    A fused optimizer can clip, and skip a non-finite step, on the device. Returns the reason if this one cannot.
    """
    zero, optimizer = engine.optimizer, engine.basic_optimizer
    if not run.settings.fast_paths:
        return "fast_paths is off"
    if not (hasattr(zero, "bf16_groups") and zero.grad_acc_dtype == torch.float32):
        return "it needs bf16 on ZeRO-1, with fp32 masters"
    if not can_clip(optimizer):
        return "it needs one of torch's fused optimizers"
    updated = torch.cuda.Event() if run.device.type == "cuda" else None

    def step() -> None:
        if updated:  # at most one step ahead, so that a stop is prompt and the clock is right
            updated.synchronize()
        gradients, _ = zero.get_grads_for_norm()
        zero._global_grad_norm = norm = torch.nn.utils.get_total_norm(gradients)
        engine.was_step_applied = norm.isfinite
        optimizer.found_inf = norm.isfinite().logical_not().float()
        optimizer.grad_scale = excess(norm, zero.clip_grad)
        for master, gradient in zip(
            zero.fp32_groups_flat_partition, zero.fp32_groups_gradient_flat_partition, strict=True
        ):
            master.grad = gradient
        optimizer.step()
        zero._lazy_init_hp_params_optimizer_state()
        zero.update_lp_params()
        if updated:
            updated.record()

    zero.step = step
    return None


def update_with_kernels(engine: Any) -> None:
    from zeroloop.fast.kernels.optimizer import accumulate, replace_adamw_step

    replace_adamw_step(engine.basic_optimizer)
    zero = engine.optimizer

    def add_gradient(weight: Any, group: int, index: int, clear_lp_grads: bool) -> None:
        if weight.grad is not None:
            weight._hp_grad = zero.fp32_groups_gradients[group][index]
            accumulate(weight._hp_grad, weight.grad)
            zero.fp32_groups_has_gradients[group][index] = True

    if hasattr(zero, "bf16_groups") and zero.immediate_grad_update:  # which frees the 16-bit gradient itself
        zero._update_hp_grad = add_gradient


def drop_copies_for_one_rank(engine: Any, run: Job) -> None:
    """DeepSpeed treats one rank like many, and averages the gradient with itself in four passes over it."""
    zero = engine.optimizer
    if run.ranks > 1 or not run.settings.fast_paths:
        return
    if hasattr(zero, "bf16_groups"):
        engine.enable_backward_allreduce = False
    elif run.settings.optimizer_precision == "bf16" and hasattr(zero, "bit16_groups_flat"):
        zero.buffered_reduce_fallback = lambda *arguments, **options: None
        share_bf16_masters(zero)
        take_the_norm_in_one_pass(zero)


def share_bf16_masters(zero: Any) -> None:
    """DeepSpeed keeps bf16 master weights beside the bf16 weights that they equal."""
    for master, weights in zip(zero.single_partition_of_fp32_groups, zero.bit16_groups_flat, strict=True):
        master.data = weights.data
    zero._link_all_hp_params()  # its views would keep the old masters alive


def take_the_norm_in_one_pass(zero: Any) -> None:
    """DeepSpeed scans the gradient twice for overflow, which the norm shows too, and copies it to fp64 for that norm.

    For a 7B model on short rows, this costs more than the forward and backward passes.
    """

    def norm(gradients: list[torch.Tensor], *arguments: Any, **options: Any) -> torch.Tensor:
        return torch.stack([torch.linalg.vector_norm(each, dtype=torch.float32) for each in gradients]).norm()

    zero.check_overflow = lambda **options: None
    zero.get_grad_norm_direct = norm
    if can_clip(zero.optimizer):  # DeepSpeed's own waits for the device at every group, and is one more pass
        zero.unscale_and_clip_grads = lambda _, total: setattr(
            zero.optimizer, "grad_scale", excess(total, zero.clip_grad)
        )
