"""What this device can do."""

import time
from typing import Any, Protocol

import torch
from deepspeed.accelerator import get_accelerator

from zeroloop.config.messages import notice
from zeroloop.fast.operations import Operations

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

WORTH_A_WARM_UP = 50_000  # tokens; a run with fewer ends before compiling and capturing have paid for themselves


class Job(Protocol):
    """What this folder reads of a `Run`."""

    settings: Any
    rank: int
    ranks: int
    device: torch.device
    memory: int
    ds_config: dict[str, Any]
    total_steps: int
    total_tokens: int
    folder: Any
    padded: bool

    def gather(self, value: Any) -> list[Any]: ...


def on_any_rank(run: Job, reason: str | None) -> str | None:
    """Ranks that took different paths would plan different micro-batches and hang, so one's reason holds for all."""
    return next(filter(None, run.gather(reason)), None)


def choose_precision(wanted: str, device: torch.device) -> str:
    if device.type == "cuda":
        available = ["bf16"] * torch.cuda.is_bf16_supported(including_emulation=False) + ["fp16", "fp32"]
    else:  # fp32 comes first because most CPUs only emulate bf16, some twenty times slower
        available = ["fp32", "bf16"] + ["fp16"] * bool(get_accelerator().is_fp16_supported())
    if wanted in available:
        return wanted
    if wanted != "auto":
        notice(f"This device has no {wanted}, so the run uses {available[0]}.")
    return available[0]


def why_no_warm_up(run: Job) -> str | None:
    """What rules out both kernels and graphs."""
    if not run.settings.fast_paths:
        return "fast_paths is off"
    if run.device.type != "cuda":
        return "there is no GPU"
    return "the run is too short to repay their warm-up" if run.total_tokens < WORTH_A_WARM_UP else None


def choose_operations(run: Job) -> tuple[Operations, str | None]:
    """The fused kernels, or plain torch and the reason."""
    if reason := why_no_warm_up(run):
        return Operations(), reason
    if run.settings.precision == "fp32" or torch.cuda.get_device_capability(run.device) < (8, 0):
        return Operations(), "they need 16 bits on Ampere or later"
    try:
        from zeroloop.fast.kernels.operations import Kernels
    except ImportError as error:
        return Operations(), f'{error.name} is missing: pip install ".[kernels]"'
    try:  # Triton builds its launcher with the C compiler, which a slim image lacks
        x = torch.ones(16, 64, device=run.device, dtype=DTYPES[run.settings.precision])
        Kernels().norm(x, x[0], 1e-6, 0.0)
    except Exception as error:
        return Operations(), f"Triton cannot run here: {str(error).strip().splitlines()[0]}"
    return Kernels(), None


def measure_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The rate of a large matrix product: the ceiling against which `mfu` is logged."""
    side, repeats, tries = (4096, 8, 3) if device.type == "cuda" else (256, 1, 20)  # other programs share a CPU
    x = torch.randn(side, side, device=device, dtype=dtype, generator=torch.Generator(device))
    times = []
    for _ in range(tries):
        start = time.perf_counter()
        for _ in range(repeats):
            y = x @ x.T
        y[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * side**3 * repeats / min(times)
