"""Finding out before training whether Triton works here. The layers' kernels are tried by the probe."""

from functools import partial

import torch

from zeroloop.fast.kernels.compiling import run_compiling_in_parallel
from zeroloop.fast.kernels.cross_entropy import score_in_triton
from zeroloop.fast.kernels.operations import TritonOps
from zeroloop.fast.kernels.optimizer import accumulate, adamw_update


def launch_kernels_outside_layers(device: torch.device, dtype: torch.dtype) -> None:
    """Raises if one of them does not compile or run."""
    run_compiling_in_parallel(partial(launch_each_kernel, device, dtype), device)


def launch_each_kernel(device: torch.device, dtype: torch.dtype) -> None:
    x = torch.ones(16, 64, device=device, dtype=dtype)
    TritonOps().rms_norm(x, x[0], 1e-6, 0.0)

    targets = torch.zeros(len(x), device=device, dtype=torch.long)
    score_in_triton(x, targets, scale=1.0, softcap=None, write_grad=True)

    weight = torch.zeros(x.numel(), device=device)
    weight.grad = torch.zeros_like(weight)
    accumulate(weight.grad, x.flatten())
    zero = weight.new_zeros(())
    state = {"step": zero.clone(), "exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}
    group = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
    adamw_update(weight, state, group, grad_scale=zero + 1, found_inf=zero)
