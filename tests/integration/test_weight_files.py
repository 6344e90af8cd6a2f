"""Weight files that do not fit their config.json are refused before step 1, however the model is loaded."""

import json
import re
import shutil

import pytest
from safetensors.torch import load_file, save_file
from support.cli import refused, zeroloop
from support.families import FAMILIES
from support.runs import Job

slow = pytest.mark.slow

EXPERT = "model.layers.0.mlp.experts.1.up_proj.weight"
LOADINGS = [{}, {"quantization_bit": 4}, {"stage": 3}, pytest.param({"stage": 3, "ranks": 2}, marks=slow)]


def with_config(source, folder, **values):
    model = shutil.copytree(source, folder / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | values))
    return model


@pytest.mark.parametrize("settings", LOADINGS, ids=str)
@pytest.mark.parametrize(
    ("family", "values", "weight"),
    [
        ({}, {"vocab_size": 300}, "(embed_tokens|lm_head)"),
        ({}, {"intermediate_size": 64}, "mlp"),
        pytest.param(FAMILIES["qwen3-moe"], {"moe_intermediate_size": 32}, "experts", marks=slow),
    ],
    ids=["vocabulary", "mlp", "experts"],
)
def test_a_weight_of_another_shape_is_named(tmp_path, models, family, values, weight, settings):
    error = Job(tmp_path, with_config(models(**family), tmp_path, **values), **settings).refused()
    assert "do not fit its config.json" in error
    assert re.search(weight, error)


@pytest.mark.parametrize("settings", LOADINGS, ids=str)
def test_a_mixture_that_lacks_one_experts_matrix_is_refused(tmp_path, models, settings):
    model = with_config(models(**FAMILIES["qwen3-moe"]), tmp_path)
    weights = {name: weight.clone() for name, weight in load_file(model / "model.safetensors").items()}
    del weights[EXPERT]
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    assert "do not fit its config.json" in Job(tmp_path, model, **settings).refused()


@pytest.mark.parametrize("command", [("export", "model", "copy"), ("generate", "model", "--prompt", "red")])
def test_the_tools_refuse_them_too(tmp_path, models, command):
    with_config(models(), tmp_path, intermediate_size=64)
    refused(zeroloop(tmp_path, *command), "do not fit its config.json")
