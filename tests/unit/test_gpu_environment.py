"""The GPU tests get the environment that pytest was started in, or they would skip on a machine that has a GPU."""

import os
import subprocess
import sys
from pathlib import Path


def test_a_worker_that_inherits_the_hidden_gpus_still_knows_the_real_ones():
    worker = "import conftest; print(conftest.ORIGINAL_ENVIRONMENT['CUDA_VISIBLE_DEVICES'])"
    controller = f"import conftest, subprocess, sys; subprocess.run([sys.executable, '-c', {worker!r}])"
    environment = {"PATH": os.environ["PATH"], "CUDA_VISIBLE_DEVICES": "3"}
    command = [sys.executable, "-c", controller]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=environment, text=True)
    assert output == "3\n"
