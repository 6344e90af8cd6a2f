"""The plan and the ZeRO stage that the memory estimate leads to, and the trial of the heaviest micro-batch."""

import itertools
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from support.harness import ROOT, conversations, final_weights, run_train, write_ds_config, write_rows
from support.runs import try_heaviest_on_the_cpu_too
from transformers import AutoConfig

from zeroloop.config import Settings
from zeroloop.config.units import GIB
from zeroloop.memory import estimate, search, stages
from zeroloop.memory.estimate import TrainingLayout
from zeroloop.memory.planning import MicroBatchPlan
from zeroloop.memory.search import RowLengths
from zeroloop.memory.trial import heaviest_micro_batch
from zeroloop.model.head import CHUNK_LOGITS
from zeroloop.model.inspection import planned_shape
from zeroloop.model.recomputation import MemoryPlan

sys.path.append(str(ROOT / "benchmarks"))
from workloads import SHAPES


def model_shape(name, **settings):
    return planned_shape(AutoConfig.for_model(**SHAPES[name]), Settings(**settings))


def plan_for(shape, lengths, gib):
    """With the default settings, on one GPU with this much memory."""
    return search.fit(shape, TrainingLayout(), Settings(), gib * GIB, lengths)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("qwen2.5-0.5b", 494_032_768),
        ("qwen2.5-1.5b", 1_543_714_304),
        ("qwen2.5-7b", 7_615_616_512),
        ("gemma-3-270m", 268_098_176),
    ],
)
def test_the_benchmarks_models_have_the_published_sizes(name, parameters):
    assert model_shape(name, finetuning_type="full").parameters == parameters


def test_the_number_of_lora_parameters():
    assert model_shape("qwen2.5-1.5b").trained == 18_464_768


@pytest.mark.parametrize(
    ("name", "gib", "tokens", "recomputes"),
    [
        ("qwen3-30b-a3b", 74, 8192, True),  # 8 of 128 experts
        ("qwen3-30b-a3b", 84, 2048, False),
        ("gpt-oss-20b", 47, 4096, True),  # 4 of 32
        ("qwen2.5-7b", 19, 2048, True),
    ],
)
def test_a_mixture_that_must_recompute_gives_each_expert_512_tokens(name, gib, tokens, recomputes):
    plan = plan_for(model_shape(name), RowLengths(shortest=2048, longest=2048, heaviest_step=16384), gib)
    assert (plan.tokens, plan.recomputed_layers > 0) == (tokens, recomputes)


def test_less_memory_recomputes_more_and_never_more_than_it_must():
    shape = model_shape("qwen2.5-7b")
    lengths = RowLengths(shortest=20_000, longest=20_000, heaviest_step=20_000, target_fraction=0.05)
    plans = [plan_for(shape, lengths, gib) for gib in (130, 75, 50, 30, 18.5)]
    assert [plan.selective_recompute for plan in plans] == [False, True, True, True, True]
    assert [plan.offload_inputs for plan in plans] == [False, False, False, False, True]
    for roomier, tighter in itertools.pairwise(plans[1:]):
        assert roomier.recomputed_layers < tighter.recomputed_layers

    layout = TrainingLayout()
    usable = search.usable(50 * GIB, layout)
    plan_for_50_gib = plans[2]
    one_layer_fewer = replace(plan_for_50_gib, recomputed_layers=plan_for_50_gib.recomputed_layers - 1)
    assert estimate.peak_bytes(shape, layout, plan_for_50_gib, lengths.target_fraction) <= usable
    assert estimate.peak_bytes(shape, layout, one_layer_fewer, lengths.target_fraction) > usable


def test_short_rows_get_smaller_micro_batches_before_any_recomputation():
    shape = model_shape("qwen2.5-1.5b")
    lengths = RowLengths(shortest=9, longest=512, heaviest_step=8192)
    assert plan_for(shape, lengths, gib=80).tokens == 8192

    tight = plan_for(shape, lengths, gib=12)
    assert 2048 <= tight.tokens < 8192
    assert not tight.recomputed_layers


def test_a_micro_batch_is_planned_for_whole_rows():
    shape = model_shape("qwen2.5-7b")
    lengths = RowLengths(shortest=3000, longest=3000, heaviest_step=24_000)
    assert plan_for(shape, lengths, gib=130).tokens == 6000
    assert plan_for(shape, lengths, gib=35).tokens == 3000


def ds_config_for_a_full_7b_model(world_size, gib, unified_memory=False, folder=None):
    problem = stages.FitProblem(
        shape=model_shape("qwen2.5-7b", finetuning_type="full"),
        settings=Settings(finetuning_type="full", precision="bf16"),
        fused=True,
        longest_row=256,
        world_size=world_size,
        budget=gib * GIB,
        unified_memory=unified_memory,
    )
    return stages.first_that_fits(stages.ds_config_files(folder), problem)


def test_offload_is_not_chosen_where_memory_is_unified():
    assert ds_config_for_a_full_7b_model(world_size=1, gib=110, unified_memory=True).name == "zero1.json"


@pytest.mark.parametrize(
    ("world_size", "gib", "name"), [(8, 140, "zero1"), (8, 40, "zero2"), (2, 79, "zero3"), (1, 79, "zero2_offload")]
)
def test_the_stage_chosen_for_a_full_7b_model(world_size, gib, name):
    assert ds_config_for_a_full_7b_model(world_size, gib) == ROOT / "ds_configs" / f"{name}.json"


def test_the_choice_reads_the_users_own_files(tmp_path):
    """With the optimizer offloaded, this zero1.json fits where the shipped one does not."""
    own_file = tmp_path / "zero1.json"
    own_file.write_text('{"zero_optimization": {"stage": 1, "offload_optimizer": {"device": "cpu"}}}')
    assert ds_config_for_a_full_7b_model(world_size=1, gib=79, folder=tmp_path) == own_file


@pytest.mark.parametrize(("stage", "offload", "precision"), [(1, False, "bf16"), (2, True, "fp32"), (3, False, "bf16")])
def test_the_trial_leaves_no_trace_on_a_run_or_its_resume(tmp_path, models, stage, offload, precision):
    world_size = 2
    settings = {
        "model_name_or_path": models(),
        "dataset": write_rows(tmp_path / "rows.jsonl", conversations(9)),
        "deepspeed": write_ds_config(tmp_path, stage, offload),
        "precision": precision,
        "lora_dropout": 0.1,  # so that the weights would also show a change to the random state
        "max_steps": 3,
        "global_batch_size": 4,
        "save_steps": 2,
    }
    run_train(tmp_path, world_size, output_dir="untried", **settings).succeeded()
    expected = final_weights(tmp_path / "untried")

    for output_dir, checkpoint in [("tried", None), ("resumed", "untried/checkpoint-2")]:
        run_train(
            tmp_path,
            world_size,
            before=try_heaviest_on_the_cpu_too,
            output_dir=output_dir,
            resume_from_checkpoint=checkpoint,
            **settings,
        ).succeeded()
        torch.testing.assert_close(final_weights(tmp_path / output_dir), expected, rtol=0, atol=0)


def test_an_additional_target_is_planned_as_trained():
    plain = model_shape("qwen2.5-7b")
    with_head = model_shape("qwen2.5-7b", additional_target=("lm_head",))
    head_parameters = 152064 * 3584
    assert with_head.trained - plain.trained == head_parameters
    layout = TrainingLayout()
    extra_bytes = estimate.model_state_bytes(with_head, layout) - estimate.model_state_bytes(plain, layout)
    assert extra_bytes == 18 * head_parameters  # a 16-bit copy, and four fp32 numbers


def test_a_trained_head_gets_one_chunk_only_if_memory_is_ample():
    shape = model_shape("qwen2.5-0.5b", finetuning_type="full")
    lengths = RowLengths(1024, 1024, 8192)
    assert plan_for(shape, lengths, gib=79).chunk_logits == 8192 * shape.vocab_size
    assert plan_for(shape, lengths, gib=19).chunk_logits <= CHUNK_LOGITS
    assert plan_for(model_shape("qwen2.5-0.5b"), lengths, gib=79).chunk_logits == CHUNK_LOGITS  # LoRA's is frozen


@pytest.mark.parametrize(
    ("settings", "step_tokens", "gib", "expected_tokens"),
    [
        ({"finetuning_type": "full"}, 2**17, 79, 16384),
        ({"finetuning_type": "full"}, 12_288, 79, 8192),
        ({"finetuning_type": "full"}, 2**17, 26, 8192),  # a larger one would fit only with the head in chunks
        ({"finetuning_type": "full", "micro_batch_tokens": 4096}, 2**17, 79, 4096),
        ({"finetuning_type": "full", "reference_mode": True}, 2**17, 139, 8192),
        ({"finetuning_type": "lora"}, 2**17, 79, 8192),
    ],
)
def test_full_tuning_takes_larger_micro_batches_from_spare_memory(settings, step_tokens, gib, expected_tokens):
    shape = model_shape("qwen2.5-0.5b", **settings)
    layout = TrainingLayout(whole_logits="reference_mode" in settings)
    lengths = RowLengths(1024, 1024, step_tokens)
    plan = search.fit(shape, layout, Settings(**settings), gib * GIB, lengths)
    plan = search.grow_into_spare_memory(shape, layout, Settings(**settings), plan, gib * GIB, lengths)
    assert plan.tokens == expected_tokens
    assert estimate.peak_bytes(shape, layout, plan) < gib * GIB


def test_weights_that_cross_a_slow_link_get_large_micro_batches_and_recomputation():
    shape = model_shape("qwen2.5-7b")
    offloaded = TrainingLayout(stage=3, offload_optimizer=True, offload_parameters=True)
    plan = search.fit(shape, offloaded, Settings(), 24 * GIB, RowLengths(4096, 4096, 16384))
    assert plan.tokens == 16384
    assert 0 < plan.recomputed_layers < shape.layers


def test_the_estimate_covers_the_measured_peak_of_four_long_rows_with_offload():
    """Workload L in docs/benchmarks.md."""
    shape = model_shape("qwen2.5-7b")
    offloaded = TrainingLayout(stage=3, offload_optimizer=True, offload_parameters=True, fuses_mlp_adapters=True)
    plan = search.fit(shape, offloaded, Settings(), 24 * GIB, RowLengths(4096, 4096, 16384))
    assert 22.7 < estimate.peak_bytes(shape, offloaded, replace(plan, recomputed_layers=18)) / GIB < 1.05 * 22.7


@pytest.mark.parametrize(("row_tokens", "several_long_rows"), [(2048, False), (4096, True), (20_000, False)])
def test_which_micro_batches_have_several_long_rows(row_tokens, several_long_rows):
    lengths = RowLengths(row_tokens, row_tokens, 4 * row_tokens)
    assert plan_for(model_shape("qwen2.5-0.5b"), lengths, gib=130).several_long_rows == several_long_rows


def test_the_trial_counts_a_padded_batchs_padding():
    lengths = [100, 10, 10, 10, 10, 10]
    dataset = RowsOfLength(lengths)
    plan = MicroBatchPlan(200, False, MemoryPlan(200), TrainingLayout(), 0, None)
    assert heaviest_micro_batch(dataset, plan).lengths == lengths
    assert heaviest_micro_batch(dataset, replace(plan, padded=True)).lengths == [100, 10]


class RowsOfLength:
    def __init__(self, lengths):
        self.lengths = np.array(lengths)

    def __getitem__(self, row):
        input_ids = np.arange(self.lengths[row])
        return [{"input_ids": input_ids, "labels": input_ids}]


def test_cuda_graphs_are_off_where_only_the_plan_without_them_fits():
    shape = model_shape("qwen2.5-1.5b")
    layout = TrainingLayout()
    settings = Settings(gradient_checkpointing=False, micro_batch_tokens=4096)
    lengths = RowLengths(shortest=10, longest=512, heaviest_step=8192)
    smallest = search.fit(shape, layout, settings, 0, lengths)
    just_enough = 1.001 * estimate.peak_bytes(shape, layout, smallest) / search.usable(1, layout)

    def why_not(budget):
        fit = partial(search.fit, shape, settings=settings, budget=budget, lengths=lengths)
        return search.try_graphs(shape, layout, fit(layout), fit, budget, target_fraction=1.0)[2]

    assert why_not(just_enough) == "memory is too tight"
    assert why_not(2 * just_enough) is None


@pytest.mark.parametrize(
    ("fused", "lora_dropout", "layers_without_graphs", "layers_with_graphs", "reason"),
    [
        (False, False, 2, 9, None),  # a quarter of the 28 layers more
        (False, False, 2, 10, "memory is too tight"),
        (False, True, 0, 0, None),
        (False, True, 0, 1, "dropout masks"),
        (True, True, 2, 2, None),
        (True, False, 2, 3, "memory is too tight"),
    ],
)
def test_how_much_is_recomputed_to_make_room_for_cuda_graphs(
    fused, lora_dropout, layers_without_graphs, layers_with_graphs, reason
):
    layout = TrainingLayout(fused=fused, lora_dropout=lora_dropout)
    plan = MemoryPlan(2048, recomputed_layers=layers_without_graphs)
    graph_plan = MemoryPlan(2048, recomputed_layers=layers_with_graphs)
    shape = model_shape("qwen2.5-1.5b")
    _, chosen, why_not = search.try_graphs(shape, layout, plan, lambda _: graph_plan, 80 * GIB, target_fraction=1.0)
    if reason:
        assert reason in why_not
        assert chosen is plan
    else:
        assert why_not is None
        assert chosen is graph_plan
