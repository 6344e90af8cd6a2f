"""The plan that the memory formula leads to, and the trial of the heaviest micro-batch."""

import itertools
import sys
from dataclasses import replace

import pytest
import torch
from support.harness import ROOT, conversations, final_weights, run_train, write_ds_config, write_rows
from support.runs import try_heaviest_on_the_cpu_too
from transformers import AutoConfig

from zeroloop.config import Settings
from zeroloop.config.units import GIB
from zeroloop.memory import estimate as memory
from zeroloop.memory import stages
from zeroloop.memory.estimate import RowLengths, TrainingLayout
from zeroloop.model.inspection import planned_shape

sys.path.append(str(ROOT / "benchmarks"))
from workloads import SHAPES


def shape(name, **settings):
    return planned_shape(AutoConfig.for_model(**SHAPES[name]), Settings(**settings))


def test_the_benchmarks_shapes_have_the_published_sizes():
    names = "qwen2.5-0.5b", "qwen2.5-1.5b", "qwen2.5-7b", "gemma-3-270m"
    sizes = [shape(name, finetuning_type="full").parameters for name in names]
    assert sizes == [494_032_768, 1_543_714_304, 7_615_616_512, 268_098_176]
    assert shape("qwen2.5-1.5b").trained == 18_464_768


def test_less_memory_recomputes_more_and_never_more_than_it_must():
    seven, layout, load = shape("qwen2.5-7b"), TrainingLayout(), RowLengths(20_000, 20_000, 20_000, 0.05)
    plans = [memory.fit(seven, layout, Settings(), gib * GIB, load) for gib in (130, 75, 50, 30, 18.5)]
    assert [(plan.selective_recompute, plan.offload_inputs) for plan in plans] == [
        (False, False),
        *[(True, False)] * 3,
        (True, True),
    ]
    assert all(a.recomputed_layers < b.recomputed_layers for a, b in itertools.pairwise(plans[1:]))
    one_fewer = replace(plans[2], recomputed_layers=plans[2].recomputed_layers - 1)
    peaks = [memory.peak_bytes(seven, layout, plan, 0.05) for plan in (plans[2], one_fewer)]
    assert peaks[0] <= memory.usable(50 * GIB, layout) < peaks[1]


def test_short_rows_get_smaller_micro_batches_before_any_recomputation():
    roomy, tight = (
        memory.fit(shape("qwen2.5-1.5b"), TrainingLayout(), Settings(), gib * GIB, RowLengths(9, 512, 8192))
        for gib in (80, 12)
    )
    assert roomy.tokens == 8192
    assert 2048 <= tight.tokens < 8192
    assert not tight.recomputed_layers


def test_a_micro_batch_is_planned_for_whole_rows():
    plans = [
        memory.fit(shape("qwen2.5-7b"), TrainingLayout(), Settings(), gib * GIB, RowLengths(3000, 3000, 24_000))
        for gib in (130, 35)
    ]
    assert [plan.tokens for plan in plans] == [6000, 3000]


def chosen_for_a_full_7b_model(world_size, gib, unified_memory=False, folder=None):
    settings = Settings(finetuning_type="full", precision="bf16")
    full = shape("qwen2.5-7b", finetuning_type="full")
    problem = stages.FitProblem(full, settings, True, 256, world_size, gib * GIB, unified_memory)
    return stages.first_that_fits(stages.ds_config_files(folder), problem)


def test_offload_is_not_chosen_where_memory_is_unified():
    assert chosen_for_a_full_7b_model(1, 110, unified_memory=True).name == "zero1.json"


@pytest.mark.parametrize(
    ("world_size", "gib", "name"), [(8, 140, "zero1"), (8, 40, "zero2"), (2, 79, "zero3"), (1, 79, "zero2_offload")]
)
def test_the_stage_chosen_for_a_full_7b_model(world_size, gib, name):
    assert chosen_for_a_full_7b_model(world_size, gib) == ROOT / "ds_configs" / f"{name}.json"


def test_the_choice_reads_the_users_own_files(tmp_path):
    """With the optimizer offloaded, this zero1.json fits where the shipped one does not."""
    (tmp_path / "zero1.json").write_text('{"zero_optimization": {"stage": 1, "offload_optimizer": {"device": "cpu"}}}')
    assert chosen_for_a_full_7b_model(1, 79, folder=tmp_path) == tmp_path / "zero1.json"


@pytest.mark.parametrize(("stage", "offload", "precision"), [(1, False, "bf16"), (2, True, "fp32"), (3, False, "bf16")])
def test_the_trial_leaves_no_trace_on_a_run_or_its_resume(tmp_path, models, stage, offload, precision):
    settings = {"model_name_or_path": models(), "dataset": write_rows(tmp_path / "rows.jsonl", conversations(9))}
    settings |= {"deepspeed": write_ds_config(tmp_path, stage, offload), "precision": precision, "lora_dropout": 0.1}
    settings |= {"max_steps": 3, "global_batch_size": 4, "save_steps": 2}
    run_train(tmp_path, 2, output_dir="untried", **settings).succeeded()
    for name, source in [("tried", None), ("resumed", "untried/checkpoint-2")]:
        run_train(
            tmp_path, 2, try_heaviest_on_the_cpu_too, output_dir=name, resume_from_checkpoint=source, **settings
        ).succeeded()
        torch.testing.assert_close(final_weights(tmp_path / name), final_weights(tmp_path / "untried"), rtol=0, atol=0)
