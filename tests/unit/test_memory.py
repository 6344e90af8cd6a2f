"""The plan that the memory formula leads to, and the trial of the heaviest micro-batch."""

import itertools
import sys
from dataclasses import replace

import pytest
import torch
from support.harness import ROOT, conversations, final_weights, run_train, write_ds_config, write_rows
from transformers import AutoConfig

from zeroloop import compute
from zeroloop.config import Settings
from zeroloop.memory import estimate as memory
from zeroloop.memory import planning as fitting
from zeroloop.memory.estimate import GIB, RowLengths, TrainingLayout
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
    assert [(plan.selective_recompute, plan.offload) for plan in plans] == [
        (False, False),
        *[(True, False)] * 3,
        (True, True),
    ]
    assert all(a.recomputed < b.recomputed for a, b in itertools.pairwise(plans[1:]))
    one_fewer = replace(plans[2], recomputed=plans[2].recomputed - 1)
    peaks = [memory.peak_bytes(seven, layout, plan, 0.05) for plan in (plans[2], one_fewer)]
    assert peaks[0] <= memory.usable(50 * GIB, layout) < peaks[1]


def test_short_rows_get_smaller_micro_batches_before_any_recomputation():
    roomy, tight = (
        memory.fit(shape("qwen2.5-1.5b"), TrainingLayout(), Settings(), gib * GIB, RowLengths(9, 512, 8192))
        for gib in (80, 12)
    )
    assert roomy.tokens == 8192
    assert 2048 <= tight.tokens < 8192
    assert not tight.recomputed


def test_a_micro_batch_is_planned_for_whole_rows():
    plans = [
        memory.fit(shape("qwen2.5-7b"), TrainingLayout(), Settings(), gib * GIB, RowLengths(3000, 3000, 24_000))
        for gib in (130, 35)
    ]
    assert [plan.tokens for plan in plans] == [6000, 3000]


def test_offload_is_not_chosen_where_memory_is_unified():
    full, settings = shape("qwen2.5-7b", finetuning_type="full"), Settings(finetuning_type="full", precision="bf16")
    assert memory.recommend(full, settings, 1, True, 110 * GIB, 256, True) == {"zero_optimization": {"stage": 1}}


@pytest.mark.parametrize(
    ("ranks", "gib", "stage", "offload"), [(8, 140, 1, 0), (8, 40, 2, 0), (2, 79, 3, 0), (1, 79, 2, 1)]
)
def test_the_stage_chosen_for_a_full_7b_model(ranks, gib, stage, offload):
    settings = Settings(finetuning_type="full", precision="bf16")
    chosen = memory.recommend(shape("qwen2.5-7b", finetuning_type="full"), settings, ranks, True, gib * GIB, 256)
    assert (chosen["zero_optimization"]["stage"], "offload_optimizer" in chosen["zero_optimization"]) == (
        stage,
        offload,
    )


@pytest.mark.parametrize(("stage", "offload", "precision"), [(1, False, "bf16"), (2, True, "fp32"), (3, False, "bf16")])
def test_the_trial_leaves_no_trace_on_a_run_or_its_resume(tmp_path, models, stage, offload, precision):
    def try_it_on_the_cpu_too(_):
        def prepare(engine, run, rows, held_out, prepare=compute.prepare):
            prepare(engine, run, rows, held_out)
            fitting.try_heaviest(engine, rows, 400, 1000, run.device)

        compute.prepare = prepare

    settings = {"model_name_or_path": models(), "dataset": write_rows(tmp_path / "rows.jsonl", conversations(9))}
    settings |= {"deepspeed": write_ds_config(tmp_path, stage, offload), "precision": precision, "lora_dropout": 0.1}
    settings |= {"max_steps": 3, "global_batch_size": 4, "save_steps": 2}
    run_train(tmp_path, 2, output_dir="untried", **settings).succeeded()
    for name, source in [("tried", None), ("resumed", "untried/checkpoint-2")]:
        run_train(
            tmp_path, 2, try_it_on_the_cpu_too, output_dir=name, resume_from_checkpoint=source, **settings
        ).succeeded()
        torch.testing.assert_close(final_weights(tmp_path / name), final_weights(tmp_path / "untried"), rtol=0, atol=0)
