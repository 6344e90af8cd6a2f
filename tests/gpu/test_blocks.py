"""Fused blocks, delta nets, attention sinks and quantized bases against fp32. Each case has a process of its own."""

import pytest
from gpu import block_cases, quantized_cases
from gpu.fast_path_cases import run_in_own_process


def check_case(module, name, folder, environment):
    result = run_in_own_process(module, name, folder, environment)
    print(result.stdout)
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.parametrize("name", block_cases.CASES)
def test_block(gpu_environment, tmp_path, name):
    check_case(block_cases, name, tmp_path, gpu_environment)


@pytest.mark.parametrize("name", quantized_cases.CASES)
def test_quantized_base(gpu_environment, tmp_path, name):
    check_case(quantized_cases, name, tmp_path, gpu_environment)
