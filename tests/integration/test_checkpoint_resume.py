"""A resumed run is the unbroken one: bit for bit on the same layout, and within rounding on any other."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from deepspeed.accelerator import get_accelerator
from safetensors.torch import load_file
from support.harness import final_weights, fork, logged, write_ds_config
from support.reference import plain_loop
from support.runs import BATCH, RATE, ROWS, STEPS, Job, assert_identical, patch, stop_at, try_heaviest_on_the_cpu_too
from transformers import AutoModelForCausalLM

import model_setup
import train
from zeroloop.checkpointing.saved import SavedCheckpoint
from zeroloop.run.training_run import TrainingRun

slow = pytest.mark.slow
BLOCKS_OF_64 = {"hidden_size": 64, "intermediate_size": 64}  # as 4-bit weights need


def allow_fp16(rank):
    get_accelerator().is_fp16_supported = lambda: True


def assert_follows_plain_loop(job, **reference):
    losses, _, trained = plain_loop(job.model, ROWS, STEPS, BATCH, RATE, **reference)
    assert logged(job.out) == pytest.approx(losses, abs=1e-5)
    trained.save_pretrained(job.folder / "expected")
    (expected,) = map(load_file, (job.folder / "expected").glob("*.safetensors"))
    torch.testing.assert_close(final_weights(job.out), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "layout",
    [
        {"stage": 1, "ranks": 2, "precision": "bf16"},
        {"stage": 2, "finetuning_type": "full", "precision": "bf16", "optimizer_precision": "bf16"},
        {"stage": 3, "ranks": 2, "finetuning_type": "full", "offload": True},
        pytest.param({"stage": 1}, marks=slow),
        pytest.param({"stage": 2, "ranks": 2, "offload": True, "fast_paths": False}, marks=slow),
        pytest.param({"stage": 2, "ranks": 2, "precision": "fp16"}, marks=slow),
        pytest.param({"stage": 3, "ranks": 2, "precision": "bf16"}, marks=slow),
        pytest.param({"stage": 3, "precision": "bf16", "optimizer_precision": "bf16"}, marks=slow),
        pytest.param({"ranks": 2, "deepspeed": Path(train.ROOT, "ds_configs", "zero3.json")}, marks=slow),
        pytest.param({"stage": 1, "precision": "bf16", "quantization_bit": 4}, marks=slow),
    ],
    ids=lambda layout: "-".join(Path(str(value)).name for value in layout.values()),
)
def test_same_layout_is_bit_identical(tmp_path, models, layout):
    settings = {"lora_dropout": 0.2, "weight_decay": 0.1, "logging_steps": 2, "val_size": 1, "eval_steps": 3} | layout
    sizes = BLOCKS_OF_64 if "quantization_bit" in layout else {}
    model = models(attention_dropout=0.1 * (layout.get("finetuning_type") == "full"), **sizes)
    unbroken, job = (Job(tmp_path / name, model, **settings) for name in ("unbroken", "broken [1]"))
    hooks = allow_fp16, try_heaviest_on_the_cpu_too
    unbroken.run(*hooks)
    job.run(*hooks, stop_at(3), output_dir=job.out)  # at an epoch's end, and in the middle of a log line
    job.run(*hooks, stop_at(4), output_dir=job.out)
    assert f"Resuming from {job.out / 'checkpoint-4'}.\n" in job.run(*hooks, output_dir=job.out)
    assert_identical(job.out, unbroken.out)
    assert logged(job.out, "eval_loss") == logged(unbroken.out, "eval_loss")


@pytest.mark.parametrize("tuning", ["full", pytest.param("lora", marks=slow)])
def test_every_step_on_another_layout(tmp_path, models, tuning):
    job = Job(tmp_path, models("qwen2"), finetuning_type=tuning, weight_decay=0.1)
    layouts = [
        {"stage": 1, "ranks": 2},
        {"stage": 3, "ranks": 3},
        {"stage": 2, "fast_paths": False},
        {"stage": 2},
        {"deepspeed": Path(train.ROOT, "ds_configs", "zero3.json"), "ranks": 2},  # small weights stay gathered
        {"stage": 2, "ranks": 2, "offload": True},
    ]
    for step, layout in enumerate(layouts, start=1):
        assert ("in another layout" in job.run(stop_at(step), **layout)) == (step > 1)
    job.run(stage=3, ranks=2, offload=True)
    assert_follows_plain_loop(job, lora={} if tuning == "lora" else None, decay=0.1)


@pytest.mark.parametrize("kind", [torch.optim.NAdam, pytest.param(torch.optim.Adagrad, marks=slow)])
def test_another_optimizer_changes_layout(tmp_path, models, monkeypatch, kind):
    def build(_, model, settings):
        return kind([each for each in model.parameters() if each.requires_grad], eps=1e-6)

    job, edit = Job(tmp_path, models()), patch(model_setup, "build_optimizer", build)
    job.run(edit, stop_at(3), stage=3, ranks=2)
    job.run(edit, stage=2)
    monkeypatch.setattr(torch.optim, "AdamW", lambda groups, lr: kind(groups, lr=lr, eps=1e-6))
    assert_follows_plain_loop(job, lora={})


def test_precision_changes_keep_masters_and_state(tmp_path, models):
    """At a rate of zero the masters must pass through each of the 16-bit layouts untouched."""
    job = Job(tmp_path, models(), save_steps=1)
    frozen = patch(train, "set_learning_rate", lambda _, optimizer, *rest: optimizer.param_groups[0].update(lr=0.0))
    job.run(stop_at(2), precision="bf16", ranks=2)
    job.run(frozen, stop_at(3), precision="fp32", stage=3)
    job.run(frozen, precision="bf16", fast_paths=False)
    first, second, third = (SavedCheckpoint(job.out / f"checkpoint-{step}").index for step in (2, 3, 4))
    for name in first.shapes:
        assert torch.equal(final_weights(job.out)[name.replace(".default", "")], first.read(name))
        for before, after in ((first, second), (second, third)):  # Adam's second moment loses at most 1 - beta2
            assert (after.read(name, "exp_avg_sq") >= 0.9989 * before.read(name, "exp_avg_sq")).all()
            assert before.read(name, "exp_avg_sq").any()
    assert any(not torch.equal(each, each.bfloat16().float()) for each in final_weights(job.out).values())


@pytest.mark.parametrize("stage", [2, pytest.param(3, marks=slow)])
def test_hyperparameters_are_the_current_ones(tmp_path, models, stage):
    """DeepSpeed's own load brings the saved ones back. The index never did, so the two must agree."""
    job = Job(tmp_path, models(), finetuning_type="full", stage=stage)
    job.run(stop_at(2))
    changes = {"weight_decay": 50, "max_grad_norm": 0.01, "resume_from_checkpoint": "out/checkpoint-2"}
    assert "in another layout" not in job.run(output_dir="same", **changes)
    assert "in another layout" in job.run(output_dir="other", stage=1, **changes)
    torch.testing.assert_close(final_weights(tmp_path / "same"), final_weights(tmp_path / "other"), atol=1e-5, rtol=0)


def test_state_of_your_own_is_restored(tmp_path, models):
    def count(original, run, step, *arguments):
        run.state["seen"] = run.state.get("seen", torch.zeros(())) + step
        original(run, step, *arguments, seen=run.state["seen"])

    job = Job(tmp_path, models())
    job.run(patch(TrainingRun, "log", count), stop_at(3))
    job.run(patch(TrainingRun, "log", count), ranks=2)
    assert logged(job.out, "seen") == [1, 3, 6, 2 * 10, 2 * 15, 2 * 21, 2 * 28, 2 * 36]  # summed over the ranks


@pytest.mark.parametrize("settings", [{"stage": 2}, {"quantization_bit": 4}, pytest.param({"stage": 3}, marks=slow)])
def test_lora_checkpoint_holds_nothing_frozen(tmp_path, models, settings):
    job = Job(tmp_path, models("qwen2", **BLOCKS_OF_64), lora_rank=2, lora_target="q_proj", **settings)
    job.run(stop_at(1))

    def elements(value):
        values = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        return value.numel() if isinstance(value, torch.Tensor) else sum(map(elements, values))

    saved = sum(elements(torch.load(path, weights_only=False)) for path in job.out.glob("checkpoint-1/*.pt"))
    assert saved == 3 * (2 * 2 * 2 * 64) + 1  # master and two moments, of A and B in two layers; Adam's step


@pytest.mark.parametrize("kind", ["qwen2", pytest.param("mixtral", marks=slow)])
def test_final_model_is_whole_and_in_the_working_precision(tmp_path, models, kind):
    job = Job(tmp_path, models(kind), finetuning_type="full", precision="bf16", stage=3, ranks=2, max_steps=2)
    job.run(save_steps=2)
    assert final_weights(job.out).keys() == load_file(job.model / "model.safetensors").keys()
    index, model = (
        SavedCheckpoint(job.out / "checkpoint-2").index,
        AutoModelForCausalLM.from_pretrained(job.out / "final"),
    )
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter, index.read(name).bfloat16(), atol=0, rtol=0)
    assert len({path.stat().st_mode for path in (job.out / "final").iterdir()}) == 1
    assert "A full fine-tune of" in (job.out / "final" / "README.md").read_text()


@slow
def test_modules_trained_beside_the_adapters(tmp_path, models):
    job = Job(tmp_path, models(), additional_target="lm_head,norm")
    job.run(stop_at(3))
    job.run(stage=3, ranks=2)
    assert_follows_plain_loop(job, lora={"modules_to_save": ["lm_head", "norm"]})


def test_buffers_and_the_loss_scale_change_layout(tmp_path, models):
    def with_buffer(original, *arguments):
        model = original(*arguments)
        model.model.norm.register_buffer("count", torch.zeros(()))
        return model

    def count(original, run, step, loss, engine, batches):
        counter = engine.module.model.model.norm.count.add_(1)
        original(run, step, loss, engine, batches, count=counter, scale=engine.optimizer.loss_scale)

    job = Job(tmp_path, models(), finetuning_type="full", precision="fp16", max_steps=4)
    hooks = allow_fp16, patch(model_setup, "build_model", with_buffer), patch(TrainingRun, "log", count)
    job.run(*hooks, stop_at(2), deepspeed=scaled(tmp_path, 2, power=3))
    job.run(*hooks, deepspeed=scaled(tmp_path, 3, power=5))
    assert logged(job.out, "count") == [1, 2, 3, 4]
    assert logged(job.out, "scale") == [8] * 4


def scaled(place, stage, power):
    path = write_ds_config(place, stage, fp16={"enabled": True, "initial_scale_power": power})
    return path.rename(place / f"scaled-{stage}.json")


@slow
def test_nvme_resumes_exactly_and_changes_layout(tmp_path, models):
    from deepspeed.ops.op_builder import AsyncIOBuilder

    if fork(lambda _: AsyncIOBuilder().load(), timeout=1800).statuses != [0]:
        pytest.skip("needs a compiler and libaio")
    # A shard is swapped only from 1 MiB up.
    model, config = models(hidden_size=256, intermediate_size=512), tmp_path / "nvme.json"
    offload = {"device": "nvme", "nvme_path": str(tmp_path)}
    config.write_text(
        json.dumps({"zero_optimization": {"stage": 3, "sub_group_size": 3e5, "offload_optimizer": offload}})
    )
    settings = {"finetuning_type": "full", "deepspeed": config, "ranks": 2}
    unbroken, job = (Job(tmp_path / name, model, **settings) for name in ("unbroken", "broken"))
    trial = try_heaviest_on_the_cpu_too
    unbroken.run(trial)
    assert list(tmp_path.glob("zero_stage_3/**/*.swp"))
    job.run(trial, stop_at(3))
    moved = job.copy(tmp_path / "moved")
    shutil.rmtree(tmp_path / "zero_stage_3")
    job.run(trial, save_steps=2)
    assert_identical(job.out, unbroken.out)
    moved.run(deepspeed=write_ds_config(tmp_path, 2), ranks=1)
    assert logged(moved.out) == pytest.approx(logged(unbroken.out), abs=1e-4)
