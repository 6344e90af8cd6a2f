"""Speed never changes the result. The cases are in fast_path_cases.py; each runs in a process of its own."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from gpu import fast_path_cases

NAMES = [case.__name__ for case in fast_path_cases.CASES]


@pytest.fixture(scope="module")
def start(gpu_environment, tmp_path_factory, request):
    """Most of a case's time is Python starting, so all the selected ones start at once."""

    def run(name, folder):
        command = [sys.executable, fast_path_cases.__file__, name, folder]
        return subprocess.run(command, env=gpu_environment, text=True, capture_output=True, timeout=900)

    selected = [item.callspec.params["name"] for item in request.session.items if item.module is request.module]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        started = {}

        def result(name):
            for each in [name] if "PYTEST_XDIST_WORKER" in os.environ else selected:
                if each not in started:
                    started[each] = pool.submit(run, each, tmp_path_factory.mktemp(each))
            return started[name].result()

        yield result


@pytest.mark.parametrize("name", NAMES)
def test_fast_path(start, name):
    result = start(name)
    print(result.stdout)
    assert result.returncode == 0, result.stderr[-3000:]
    assert "Guessing device" not in result.stderr and "barrier()" not in result.stderr, result.stderr[-3000:]
