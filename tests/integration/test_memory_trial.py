"""The start-up trial: it leaves no trace even if it overflows, and ranks back off together if it runs out of memory."""

import re
from itertools import count

import pytest
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Stage2
from support.families import FAMILIES
from support.harness import final_weights, logged, write_ds_config
from support.kernels import use_stand_in_kernels
from support.runs import Job, assert_identical, patch, try_on_the_cpu_too
from transformers.models.llama.modeling_llama import LlamaMLP

import train
from zeroloop.fast.experts import ExpertsForward
from zeroloop.fast.layer import FusedLayer
from zeroloop.fast.operations import TorchOps
from zeroloop.fast.sharded_flats import ShardedFlats
from zeroloop.memory import measurement, trial


def job_for(folder, model, **settings):
    return Job(folder, model, **{"max_steps": 2, "finetuning_type": "full", "weight_decay": 0.1} | settings)


def allow_fp16(rank):
    get_accelerator().is_fp16_supported = lambda: True


def passes_with_nan_gradient(original, engine, batch):
    engine.backward(torch.nan * engine(batch).log_probs.sum(), scale_wrt_gas=False)


@pytest.mark.parametrize(
    ("stage", "offload", "precision"),
    [
        (1, False, "bf16"),
        (3, False, "fp16"),
        pytest.param(2, True, "bf16", marks=pytest.mark.slow),
        pytest.param(3, True, "fp32", marks=pytest.mark.slow),
    ],
)
def test_a_trial_that_overflows_leaves_no_trace(tmp_path, models, stage, offload, precision):
    # Without hysteresis, a single overflow would halve the loss scale, and so change the rounding.
    sections = {"fp16": {"enabled": True, "initial_scale_power": 4, "hysteresis": 1}} if precision == "fp16" else {}
    settings = {"deepspeed": write_ds_config(tmp_path, stage, offload, **sections), "precision": precision}
    untried = job_for(tmp_path / "untried", models(), **settings)
    untried.run(allow_fp16)
    tried = job_for(tmp_path / "tried", models(), **settings)
    tried.run(allow_fp16, try_on_the_cpu_too, patch(trial, "run_passes", passes_with_nan_gradient))
    assert_identical(tried.out, untried.out)


def backward_runs_out_of_memory(original, layer, x, context):
    """Takes the place of a layer's forward pass. Whatever the plan, it holds only 250 tokens."""
    output, backward_fn = original(layer, x, context)

    def fail(grad):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.00 GiB")

    return output, fail if len(x) > 250 else backward_fn


def fails_once(owner, method, on_call):
    """A hook. On rank 1, that call of the method runs out of memory."""
    calls = count(1)

    def fail_or_run(original, *arguments, **options):
        if next(calls) == on_call:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.00 GiB")
        return original(*arguments, **options)

    return patch(owner, method, fail_or_run, ranks=[1])


def own_layer_fails_in_the_trial(rank):
    """A hook. Transformers' layers also run in the probe, so the count of their calls starts with the trial."""

    def start_counting(original, *arguments):
        fails_once(LlamaMLP, "forward", on_call=2)(rank)
        return original(*arguments)

    patch(trial, "try_heaviest_micro_batch", start_counting)(rank)


BACKWARD_FAILS = fails_once(ShardedFlats, "ordered_by_rank", on_call=3)  # after the last layer's gradients
SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def roomy(tmp_path_factory, models):
    job = job_for(tmp_path_factory.mktemp("roomy"), models())
    job.run()
    return job


@pytest.mark.parametrize(
    ("failure", "settings"),
    [
        pytest.param(patch(FusedLayer, "forward", backward_runs_out_of_memory, ranks=[1]), {}, id="zero1-backward"),
        pytest.param(BACKWARD_FAILS, {"stage": 3}, id="zero3-backward"),
        pytest.param(fails_once(Stage2, "unscale_and_clip_grads", 2), {"stage": 2}, id="zero2-update", marks=SLOW),
        pytest.param(fails_once(Stage2, "average_tensor", on_call=2), {"stage": 2}, id="zero2-backward", marks=SLOW),
        pytest.param(fails_once(Stage3, "unscale_and_clip_grads", 1), {"stage": 3}, id="zero3-update", marks=SLOW),
        pytest.param(own_layer_fails_in_the_trial, {"stage": 3, "fast_paths": False}, id="zero3-forward", marks=SLOW),
    ],
)
def test_all_ranks_back_off_when_one_runs_out_of_memory(tmp_path, models, roomy, failure, settings):
    tight = job_for(tmp_path, models(), ranks=2, gradient_checkpointing=False, **settings)
    output = tight.run(try_on_the_cpu_too, failure)
    assert "ran out of memory, so training takes up to" in output
    assert logged(tight.out, "grad_norm") == pytest.approx(logged(roomy.out, "grad_norm"), rel=1e-4)
    torch.testing.assert_close(final_weights(tight.out), final_weights(roomy.out), atol=1e-5, rtol=0)


def test_a_size_that_the_user_set_is_not_overridden(tmp_path, models):
    job = job_for(tmp_path, models(), micro_batch_tokens=600, gradient_checkpointing=False)
    outcome = job.start(try_on_the_cpu_too, patch(FusedLayer, "forward", backward_runs_out_of_memory))
    assert outcome.statuses == [3], outcome.output
    assert "Out of memory (Tried to allocate 1.00 GiB)" in outcome.output


def test_ranks_share_one_measurement_which_leaves_no_trace_on_zero3(tmp_path, models):
    """BLOOM's eager attention is measured, but on rank 1 that fails. Ranks that planned differently would hang."""
    settings = {"ranks": 2, "stage": 3, "finetuning_type": "lora", "lora_dropout": 0.1}

    def measure_nothing(original, *arguments):
        return None

    def print_estimate(original, model, *arguments):
        plan = original(model, *arguments)
        print(f"estimate: {plan.peak_bytes:.0f}", flush=True)
        return plan

    def estimates(job, unmeasured_ranks):
        no_measurement = patch(measurement, "measure_copy", measure_nothing, ranks=unmeasured_ranks)
        output = job.run(no_measurement, patch(train, "plan_micro_batches", print_estimate))
        return [int(estimate) for estimate in re.findall(r"estimate: (\d+)", output)]

    by_formula = job_for(tmp_path / "formula", models("bloom"), **settings)
    measured = job_for(tmp_path / "measured", models("bloom"), **settings)
    formula_estimate, _ = estimates(by_formula, unmeasured_ranks=[0, 1])
    first_rank, second_rank = estimates(measured, unmeasured_ranks=[1])
    assert first_rank == second_rank > formula_estimate
    assert_identical(measured.out, by_formula.out)


def test_it_keeps_room_for_the_chunks_of_an_offloaded_update(tmp_path, models):
    """They are the master weights and both moments, in fp32. This model is smaller than one chunk."""

    def print_bytes(original, model, plan):
        print(f"room: {original(model, plan)} for {model.shape.trained}", flush=True)
        return original(model, plan)

    job = job_for(tmp_path, models(), stage=2, offload=True, precision="bf16")
    output = job.run(try_on_the_cpu_too, patch(trial, "lazy_optimizer_bytes", print_bytes))
    room, trained = map(int, re.search(r"room: (\d+) for (\d+)", output).groups())
    assert room == 3 * 4 * trained


NO_ROOM = "out of resource: shared memory"


class KernelsThatFailInTraining(TorchOps):
    """The probe launches neither of these two variants."""

    def lora_a_forward(self, x, lora_a, dropout, scaling):
        if dropout is not None:
            raise RuntimeError(NO_ROOM)
        return super().lora_a_forward(x, lora_a, dropout, scaling)

    def rms_norm_backward(self, grad_output, x, weight, rstd, offset, grad_weight, grad_residual):
        if grad_weight is not None:
            raise RuntimeError(NO_ROOM)
        return super().rms_norm_backward(grad_output, x, weight, rstd, offset, grad_weight, grad_residual)


def experts_that_fail_in_training(forward, *arguments):
    if forward.module.training:
        raise RuntimeError(NO_ROOM)
    return forward.own_forward(*arguments)


def with_kernels_that_fail_on_rank_1(rank):
    """A hook."""
    use_stand_in_kernels(KernelsThatFailInTraining if rank == 1 else TorchOps)
    ExpertsForward.run = experts_that_fail_in_training


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ({}, {"finetuning_type": "lora", "lora_dropout": 0.1}),
        pytest.param({}, {"stage": 3}, marks=SLOW),
        pytest.param(FAMILIES["olmo3"], {"stage": 2}, marks=SLOW),
        pytest.param(FAMILIES["qwen3-moe"], {"finetuning_type": "lora", "stage": 3}, marks=SLOW),
    ],
    ids=["dropout", "a norm's gradient on zero3", "by block", "experts"],
)
def test_all_ranks_go_on_without_kernels_if_one_fails_only_in_training(tmp_path, models, family, settings):
    without_kernels = job_for(tmp_path / "without", models(**family), ranks=2, **settings)
    without_kernels.run()
    job = job_for(tmp_path / "failing", models(**family), ranks=2, **settings)
    output = job.run(try_on_the_cpu_too, with_kernels_that_fail_on_rank_1)
    assert f"without kernels and CUDA graphs, since a kernel fails to run here (RuntimeError: {NO_ROOM})" in output
    assert_identical(job.out, without_kernels.out)


def test_an_error_that_is_no_kernels_is_not_blamed_on_them(tmp_path, models):
    def passes_with_a_bug(original, engine, batch):
        raise KeyError("a bug in an edit")

    job = job_for(tmp_path, models())
    outcome = job.start(
        try_on_the_cpu_too, with_kernels_that_fail_on_rank_1, patch(trial, "run_passes", passes_with_a_bug)
    )
    assert outcome.statuses == [1]
    assert "KeyError: 'a bug in an edit'" in outcome.output
    assert "without kernels and" not in outcome.output
