"""A run folder that a release wrote opens in every later one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.harness import final_weights, logged, run_train
from support.runs import resume_arguments


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_run_folder_of_format_1_resumes(tmp_path, ranks):
    """format_v1/ was written by version 0.1.0. Never regenerate it: every later version must resume it."""
    shutil.copytree(Path(__file__).parent / "format_v1", tmp_path, dirs_exist_ok=True)
    out = tmp_path / "run"
    assert "Resuming from" in run_train(tmp_path, ranks, arguments=resume_arguments(out)).succeeded().output
    # The expected values are those of reference.plain_loop, kept in files since a later torch may draw other adapters.
    assert logged(out) == pytest.approx(json.loads((tmp_path / "expected.json").read_text()), abs=1e-5)
    torch.testing.assert_close(final_weights(out), load_file(tmp_path / "expected.safetensors"), atol=1e-5, rtol=0)
