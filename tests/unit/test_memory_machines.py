"""Machines that are not at hand, shown by stand-ins: a DGX Spark, consumer GPUs, and two 48 GB cards."""

from types import SimpleNamespace

import psutil
import pytest
import torch
from deepspeed.accelerator import get_accelerator
from support.harness import ROOT
from support.runs import Job, patch
from transformers import AutoConfig

import model_setup
import train
from zeroloop.config import Settings
from zeroloop.config.ds_config import drop_host_offload, read_ds_config
from zeroloop.config.units import GIB
from zeroloop.memory import device, estimate, search, stages
from zeroloop.memory.estimate import TrainingLayout
from zeroloop.memory.search import Machine, RowLengths
from zeroloop.model.attention import has_varlen
from zeroloop.model.inspection import planned_shape

GPU = torch.device("cuda", 0)
LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def llama_shape(settings, **sizes):
    return planned_shape(AutoConfig.for_model("llama", **sizes), settings)


@pytest.fixture
def spark(monkeypatch):
    """120 GiB of unified memory, of which 110 are available. Returns the limits that the allocator is given."""

    def not_supported(*arguments):
        raise RuntimeError("NVMLError_NotSupported")

    fractions = []
    properties = SimpleNamespace(name="NVIDIA GB10", total_memory=120 * GIB, is_integrated=1)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda fraction, _: fractions.append(fraction))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=120 * GIB, available=110 * GIB))
    monkeypatch.setattr(get_accelerator(), "available_memory", not_supported)
    return fractions


def test_a_spark_leaves_a_tenth_of_its_memory_to_the_host_and_never_asks_nvml(spark):
    one_rank = SimpleNamespace(device=GPU, node=0, ranks_on=lambda node: [0])
    _, free_bytes = device.measure_memory(one_rank)
    assert free_bytes == 98 * GIB

    device.configure_allocator(GPU, device.memory_budget(free_bytes, Settings()), Settings())
    assert spark == [pytest.approx(98 / 120)]
    assert get_accelerator().available_memory() == 98 * GIB


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_every_stage_starts_where_nvml_refuses(tmp_path, models, spark, stage):
    def configure_as_a_spark(rank):
        device.configure_allocator(GPU, 98 * GIB, Settings())

    job = Job(tmp_path, models(), max_steps=1, stage=stage, finetuning_type="full", save_nothing=True)
    assert "step 1/1" in job.run(configure_as_a_spark)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_spark_runs_an_offload_config_without_the_offload(tmp_path, models, stage):
    def print_offloads(original, model, optimizer, ds_config, *arguments):
        engine = original(model, optimizer, ds_config, *arguments)
        print(f"offloads: {engine.zero_offload_optimizer()}, {engine.zero_offload_param()}", flush=True)
        return engine

    as_a_spark = patch(device, "has_unified_memory", lambda original, _: True)
    job = Job(tmp_path, models(), max_steps=1, stage=stage, offload=True, save_nothing=True)
    output = job.run(as_a_spark, patch(train, "build_engine", print_offloads))
    assert "offload would free nothing" in output
    assert f"ZeRO-{stage}" in output
    assert "offloads: None, None" in output


def test_offload_to_nvme_frees_memory_anywhere_and_stays():
    nvme = {"device": "nvme", "nvme_path": "/scratch"}
    ds_config = {"zero_optimization": {"stage": 3, "offload_optimizer": nvme, "offload_param": {"device": "cpu"}}}
    assert drop_host_offload(ds_config)
    assert ds_config == {"zero_optimization": {"stage": 3, "offload_optimizer": nvme}}


@pytest.mark.parametrize("unified", [False, True])
def test_inputs_go_to_the_host_only_where_that_frees_memory(unified):
    one_long_row = RowLengths(100_000, 100_000, 100_000)
    shape = llama_shape(Settings())
    plan = search.fit(shape, TrainingLayout(), Settings(), 30 * GIB, one_long_row, Machine(unified_memory=unified))
    assert plan.offload_inputs != unified


@pytest.mark.parametrize(
    ("capability", "head_size", "dropout", "expected"),
    [
        ((8, 9), 256, 0.0, True),
        ((12, 1), 256, 0.0, True),
        ((8, 6), 192, 0.1, True),
        ((8, 9), 256, 0.1, False),
        ((8, 9), 224, 0.0, False),
        ((9, 0), 224, 0.1, True),
        ((9, 0), 512, 0.0, False),
        ((7, 5), 64, 0.0, False),
    ],
)
def test_which_heads_have_flash_attention(monkeypatch, capability, head_size, dropout, expected):
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert has_varlen(GPU, torch.bfloat16, head_size, dropout) == expected


def test_a_70b_model_in_four_bits_fits_two_48_gb_cards_on_zero3():
    settings = Settings(quantization_bit=4, precision="bf16")
    shape = llama_shape(settings, **LLAMA_70B)
    problem = stages.FitProblem(shape, settings, fused=True, longest_row=4096, world_size=2, budget=44 * GIB)
    file = stages.first_that_fits(stages.ds_config_files(), problem)
    assert file.name == "zero3.json"
    assert stages.fits(read_ds_config(str(file)), problem)


def test_zero2_is_planned_with_whole_gradients_if_they_are_in_bf16():
    shape = llama_shape(Settings(finetuning_type="full"))
    layout = TrainingLayout(world_size=4, stage=2, optimizer_element_bytes=2)
    assert estimate.gradient_bytes(shape, layout) / shape.trained == pytest.approx(2, rel=0.05)


def test_any_zero3_config_gets_the_sub_groups_of_the_shipped_one(tmp_path):
    bare = tmp_path / "bare.json"
    bare.write_text('{"zero_optimization": {"stage": 3}}')
    shipped = read_ds_config(str(ROOT / "ds_configs" / "zero3.json"))
    built = model_setup.build_ds_config(bare, Settings(precision="bf16"))
    assert built["zero_optimization"]["sub_group_size"] == shipped["zero_optimization"]["sub_group_size"]
