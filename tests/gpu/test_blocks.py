"""Fused blocks, delta nets, attention sinks and quantized bases against fp32. Each case has a process of its own."""

import subprocess
import sys

import pytest
from gpu import block_cases, quantized_cases


def run_case(module, name, folder, environment):
    command = [sys.executable, module.__file__, name, folder]
    result = subprocess.run(command, env=environment, text=True, capture_output=True, timeout=900)
    print(result.stdout)
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.parametrize("name", block_cases.CASES)
def test_block(gpu_environment, tmp_path, name):
    run_case(block_cases, name, tmp_path, gpu_environment)


@pytest.mark.parametrize("name", quantized_cases.CASES)
def test_quantized_base(gpu_environment, tmp_path, name):
    run_case(quantized_cases, name, tmp_path, gpu_environment)
