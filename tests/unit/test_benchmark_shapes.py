"""The shapes that the benchmarks state are those of the published models."""

import sys

import pytest
import torch
from support.harness import ROOT
from transformers import AutoConfig, AutoModelForCausalLM

sys.path.append(str(ROOT / "benchmarks"))
from workloads import SHAPES, WORKLOADS

# Of the language model alone, with tied weights counted once, and without Qwen3.5's multi-token prediction layer.
PUBLISHED_PARAMETERS = {
    "qwen3.5-9b": 8_953_803_264,
    "qwen3-30b-a3b": 30_532_122_624,
    "gpt-oss-20b": 20_914_757_184,
    "gemma-4-e2b": 4_628_569_344,
    "gemma-4-26b-a4b": 25_233_141_760,
    "gemma-4-31b": 30_697_345_280,
}


def parameter_shapes(config):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    return {name: parameter.shape for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("name", PUBLISHED_PARAMETERS)
def test_an_uncut_shape_has_the_published_parameter_count(name):
    assert sum(shape.numel() for shape in parameter_shapes(SHAPES[name]).values()) == PUBLISHED_PARAMETERS[name]


@pytest.mark.parametrize(
    ("name", "layers"), [("H", 16), ("H-short", 16), ("I", 12), ("J", 6), ("K-26B", 12), ("K-31B", 12)]
)
def test_a_cut_model_is_the_whole_one_without_its_later_layers(name, layers):
    workload = WORKLOADS[name]
    expected = {
        parameter: shape
        for parameter, shape in parameter_shapes(SHAPES[workload.shape]).items()
        if not parameter.startswith("model.layers.") or int(parameter.split(".")[2]) < layers
    }
    assert parameter_shapes(workload.model_config) == expected
