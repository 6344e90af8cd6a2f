"""The fast paths' own ways to accumulate and to update give what autograd and DeepSpeed give."""

import pytest
import torch
from support.harness import final_weights, logged
from support.kernels import use_stand_in_kernels
from support.runs import Job, patch

import train
from zeroloop.ds_internals import offloaded_step, optimizer_step, streamed_adam
from zeroloop.fast.operations import TorchOps
from zeroloop.memory import optimizer_groups


def job_for(folder, model, **settings):
    return Job(folder, model, max_steps=3, finetuning_type="full", micro_batch_tokens=150, **settings)


def overflow_in_step_2(original, engine, step, micro_batches, global_target_tokens, run):
    return original(engine, step, micro_batches, 0 if step == 2 else global_target_tokens, run)


def print_who_steps(original, *arguments):
    engine = original(*arguments)
    print("the step is in", engine.optimizer.step.__module__)
    return engine


def with_small_groups_and_chunks(rank):
    """A hook. A tiny model then streams several groups, each in several chunks and a shorter last one."""
    optimizer_groups.GROUP_ELEMENTS = 1
    streamed_adam.STREAMED_CHUNK_ELEMENTS = 1000


def print_streamed_group(original, *arguments):
    print("a group is streamed")
    return original(*arguments)


@pytest.mark.slow
def test_the_overlapped_offloaded_step_clips_skips_and_updates_as_deepspeeds_does(tmp_path, models):
    settings = {"stage": 2, "offload": True, "ranks": 2, "precision": "bf16", "max_grad_norm": 0.5, "weight_decay": 0.1}
    hooks = [patch(train, "train_step", overflow_in_step_2), patch(train, "build_engine", print_who_steps)]
    hooks += [with_small_groups_and_chunks, patch(streamed_adam.StreamedAdam, "launch_update", print_streamed_group)]
    ours = job_for(tmp_path / "ours", models(), **settings)
    output = ours.run(*hooks)
    assert f"the step is in {offloaded_step.__name__}" in output
    assert "a group is streamed" in output
    own = job_for(tmp_path / "own", models(), **settings)
    assert "the step is in deepspeed" in own.run(*hooks, patch(offloaded_step, "overlap_offloaded_step", lambda *_: 0))

    for step in (0, -1):
        assert logged(ours.out, "grad_norm")[step] == pytest.approx(logged(own.out, "grad_norm")[step], rel=1e-3)
    adam_states = [
        torch.load(job.out / "checkpoint-3" / "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt", weights_only=False)[
            "optimizer_state_dict"
        ]["base_optimizer_state"]["state"]
        for job in (ours, own)
    ]
    torch.testing.assert_close(*adam_states, rtol=0.02, atol=1e-6)  # Adam's moments show the clipping
    torch.testing.assert_close(final_weights(ours.out), final_weights(own.out))


def test_layers_that_add_to_grad_themselves_give_autograds_sum(tmp_path, models):
    def add_in_place(original, *arguments):
        """As with bf16 optimizer state, but in fp32, where a mistake cannot pass for rounding."""
        engine = original(*arguments)

        def may_add_to_grad():
            print("adding in place:", optimizer_step.is_accumulating_in_grad(engine))
            return optimizer_step.is_accumulating_in_grad(engine)

        engine.module.fused.may_add_to_grad = may_add_to_grad
        return engine

    in_place = job_for(tmp_path / "in-place", models("qwen2"))
    assert "adding in place: True" in in_place.run(patch(train, "build_engine", add_in_place))
    by_autograd = job_for(tmp_path / "by-autograd", models("qwen2"))
    by_autograd.run()
    assert logged(in_place.out, "grad_norm") == pytest.approx(logged(by_autograd.out, "grad_norm"), rel=1e-5)
    torch.testing.assert_close(final_weights(in_place.out), final_weights(by_autograd.out), atol=1e-5, rtol=0)


class KernelsThatDoNotCompile(TorchOps):
    def rms_norm_backward(self, *arguments):
        raise RuntimeError("out of resource: shared memory")


def with_a_broken_backward_kernel(rank):
    """A hook."""
    use_stand_in_kernels(KernelsThatDoNotCompile)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_kernel_that_does_not_compile_turns_off_the_kernels_and_not_the_fused_layers(tmp_path, models, stage):
    output = Job(tmp_path, models(), max_steps=1, stage=stage, save_nothing=True).run(with_a_broken_backward_kernel)
    assert "fast     sequence packing, fused layers, flat parameters" in output
    assert "kernels (they fail to run here (RuntimeError: out of resource: shared memory))" in output
