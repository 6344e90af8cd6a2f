"""Compiling several Triton kernels at once.

Triton compiles a kernel at its first launch, on one core, and takes a second or two for a large one. So a first run
would wait for them one after another.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
from triton import JITFunction, knobs


def run_compiling_in_parallel(launch_kernels: Callable[[], None], device: torch.device) -> None:
    """Call `launch_kernels` twice: first to learn which kernels it needs, and again once those are compiled.

    The first call skips the kernels that are not compiled, and so computes garbage. It must not keep any results, or
    use them as indices. Only the second call raises, as it does if a kernel does not compile.
    """
    with ThreadPoolExecutor(initializer=torch.get_device_module(device).set_device, initargs=(device,)) as pool:
        for kernel, specialization in missing_kernels(launch_kernels):
            pool.submit(compile_kernel, kernel, specialization)
    launch_kernels()


def missing_kernels(launch_kernels: Callable[[], None]) -> set[tuple[JITFunction, str]]:
    missing = set()

    def note_and_skip(*, fn: Any, compile: dict[str, Any], **other_details: object) -> bool:
        missing.add((fn.jit_function, compile["specialization_data"]))
        return True

    previous_hook = knobs.runtime.jit_cache_hook
    knobs.runtime.jit_cache_hook = note_and_skip
    try:
        with suppress(Exception):
            launch_kernels()
    finally:
        knobs.runtime.jit_cache_hook = previous_hook
    return missing


def compile_kernel(kernel: JITFunction, specialization: str) -> Callable[..., None]:
    """Returns its launcher, since asking for that is what makes Triton build it with the C compiler."""
    return kernel.preload(specialization).run
