"""Fused blocks, delta nets and attention sinks against fp32. The cases are in block_cases.py."""

import subprocess
import sys

import pytest
from gpu import block_cases


@pytest.mark.parametrize("name", block_cases.CASES)
def test_block(gpu_environment, tmp_path, name):
    command = [sys.executable, block_cases.__file__, name, tmp_path]
    result = subprocess.run(command, env=gpu_environment, text=True, capture_output=True, timeout=900)
    print(result.stdout)
    assert result.returncode == 0, result.stderr[-3000:]
