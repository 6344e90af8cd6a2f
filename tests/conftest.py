import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# Ranks are forked from the test process, which is safe only while it has started no threads and no CUDA.
# So it sees no GPU, and the GPU tests start processes of their own, with the environment as it was.
# The workers of pytest-xdist inherit the changed environment, so a variable hands them the original one.
ORIGINAL_ENVIRONMENT = json.loads(os.environ.setdefault("ZEROLOOP_TEST_ENVIRONMENT", json.dumps(dict(os.environ))))
os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", HF_DEACTIVATE_ASYNC_LOAD="1")
os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")


@pytest.fixture(scope="session", autouse=True)
def own_token_cache(tmp_path_factory):
    os.environ["ZEROLOOP_CACHE"] = ORIGINAL_ENVIRONMENT["ZEROLOOP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def gpu_environment():
    """For a subprocess that should see the GPU. Skips the test if there is none."""
    ask = [sys.executable, "-c", "import torch; raise SystemExit(not torch.cuda.is_available())"]
    if not shutil.which("nvidia-smi") or subprocess.run(ask, env=ORIGINAL_ENVIRONMENT).returncode:
        pytest.skip("needs a CUDA GPU")
    paths = [str(Path(__file__).parents[1]), str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return ORIGINAL_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "2"}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """models("llama") is the folder of a tiny model of that kind, made once."""
    from support import harness

    root, made = tmp_path_factory.mktemp("models"), {}

    def get(kind="llama", **changes):
        key = repr((kind, changes))
        if key not in made:
            made[key] = harness.save_tiny_model(root / f"{kind}-{len(made)}", kind, **changes)
        return made[key]

    return get
