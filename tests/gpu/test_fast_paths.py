"""The fast paths never change the result. The cases are in fast_path_cases.py, and each runs in its own process."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from gpu import fast_path_cases


@pytest.fixture(scope="module")
def result_of(gpu_environment, tmp_path_factory, request):
    """result_of(name) waits for that case's process. Most of a case's time is start-up, so all start together."""

    def run_case(name, folder):
        return fast_path_cases.run_in_own_process(fast_path_cases, name, folder, gpu_environment)

    selected = [item.callspec.params["name"] for item in request.session.items if item.module is request.module]
    futures = {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:

        def wait_for(name):
            # Under xdist, other workers run the other cases.
            to_start = [name] if "PYTEST_XDIST_WORKER" in os.environ else selected
            for case in to_start:
                if case not in futures:
                    futures[case] = pool.submit(run_case, case, tmp_path_factory.mktemp(case))
            return futures[name].result()

        yield wait_for


@pytest.mark.parametrize("name", [case.__name__ for case in fast_path_cases.CASES])
def test_fast_path(result_of, name):
    result = result_of(name)
    print(result.stdout)
    stderr_tail = result.stderr[-3000:]
    assert result.returncode == 0, stderr_tail
    # Torch prints these warnings if a barrier is not told its device.
    assert "Guessing device" not in result.stderr, stderr_tail
    assert "barrier()" not in result.stderr, stderr_tail
