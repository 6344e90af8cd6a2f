"""Compiling kernels in parallel. Triton compiles for a GPU without having one, so only its driver is a stand-in."""

import gc
import threading
from functools import partial
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402

from zeroloop.fast.kernels.compiling import run_compiling_in_parallel  # noqa: E402

CPU = torch.device("cpu")


def fill(x_ptr, VALUE: tl.constexpr):
    tl.static_assert(VALUE > 0)
    tl.store(x_ptr, VALUE)


@pytest.fixture
def driver(monkeypatch, tmp_path):
    """It lists the threads that have built a launcher, and the VALUE of each launch."""

    def build_launcher(source, metadata):
        stand_in.building_threads.append(threading.current_thread())
        (value,) = source.constants.values()
        return lambda *arguments: stand_in.launches.append(value)

    stand_in = SimpleNamespace(
        building_threads=[],
        launches=[],
        launcher_cls=build_launcher,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 2**17},
            load_binary=lambda *arguments: ("module", "function", 0, 0, 1024),
            unload_module=lambda module: None,
        ),
    )
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", stand_in)
    return stand_in


@pytest.fixture
def kernel(driver):
    kernel = triton.jit(fill)
    yield kernel
    kernel.device_caches.clear()
    gc.collect()  # unloading a compiled kernel needs the driver


def launch_each(kernel, values):
    for value in values:
        kernel[(1,)](torch.empty(1), value)


def test_each_kernel_is_compiled_once_on_another_thread_and_launched_once(driver, kernel):
    run_compiling_in_parallel(partial(launch_each, kernel, [1, 2, 1]), CPU)
    assert driver.launches == [1, 2, 1]
    assert len(driver.building_threads) == 2
    assert threading.current_thread() not in driver.building_threads


def test_a_kernel_that_does_not_compile_raises_its_own_error(driver, kernel):
    with pytest.raises(triton.CompilationError, match="static_assert"):
        run_compiling_in_parallel(partial(launch_each, kernel, [1, -1]), CPU)
    assert driver.launches == [1]
    assert triton.knobs.runtime.jit_cache_hook is None
