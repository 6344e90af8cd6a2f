"""What this device can do: its precisions and its peak FLOP/s."""

import time
from typing import Literal

import torch
from deepspeed.accelerator import get_accelerator

from zeroloop.config import UserError, notice
from zeroloop.distributed.context import DistContext

Precision = Literal["fp32", "bf16", "fp16"]
DTYPES: dict[str, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def supported_precisions(device: torch.device) -> list[Precision]:
    """The best comes first."""
    if device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return ["bf16", "fp16", "fp32"] if has_bf16 else ["fp16", "fp32"]
    # Most CPUs only emulate 16 bits, some twenty times slower than fp32.
    return ["fp32", "bf16", "fp16"] if get_accelerator().is_fp16_supported() else ["fp32", "bf16"]


def choose_precision(wanted: str, device: torch.device) -> Precision:
    supported = supported_precisions(device)
    for precision in supported:
        if precision == wanted:
            return precision
    if wanted != "auto":
        notice(f"This device has no {wanted}, so the run uses {supported[0]}.")
    return supported[0]


def choose_common_precision(wanted: str, dist: DistContext) -> Precision:
    """`choose_precision` on every rank. They must all come to the same."""
    precision = choose_precision(wanted, dist.device)
    precisions = set(dist.all_gather_object(precision))
    if len(precisions) > 1:
        raise UserError(f"The ranks' devices chose {' and '.join(sorted(precisions))}. Set precision to fp16.")
    return precision


def measure_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The FLOP/s of a large matmul: the peak against which `mfu` is logged."""
    on_gpu = device.type == "cuda"
    size = 4096 if on_gpu else 256
    matmuls = 8 if on_gpu else 1
    attempts = 3 if on_gpu else 20  # other programs share a CPU, so it takes more attempts to find it free
    x = torch.randn(size, size, device=device, dtype=dtype, generator=torch.Generator(device))
    seconds = []
    for _ in range(attempts):
        start = time.perf_counter()
        for _ in range(matmuls):
            y = x @ x.T
        y[0, 0].item()  # waits for the device
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 * matmuls / min(seconds)
