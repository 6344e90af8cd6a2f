import os

# Ranks are forked from the test process, which is safe only while it has started no threads of its own.
os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", HF_DEACTIVATE_ASYNC_LOAD="1")
# Asks NVML instead of starting CUDA, which a forked rank could not start again.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import pytest


def pytest_collection_modifyitems(items):
    import torch

    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """models("llama") is the folder of a tiny model of that kind, made once."""
    import harness

    root, made = tmp_path_factory.mktemp("models"), {}

    def get(kind="llama", **changes):
        key = repr((kind, changes))
        if key not in made:
            made[key] = harness.save_tiny_model(root / f"{kind}-{len(made)}", kind, **changes)
        return made[key]

    return get
