"""Speed can be taken away: by deleting zeroloop/fast/, and further by --reference_mode."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from deepspeed import DeepSpeedEngine
from deepspeed.utils import safe_get_full_grad
from safetensors.torch import load_file, save_file
from support import reference
from support.harness import ROOT, final_weights, flags, logged
from support.runs import BATCH, RATE, ROWS, STEPS, Job, at_step, patch, stop_at
from transformers import AutoModelForCausalLM, AutoTokenizer, get_scheduler

import model_setup
import train

TRAIN_AND_USE = """
import sys
from zeroloop.tools import cli
cli.main(["train", *sys.argv[1:]])
cli.main(["export", "out/checkpoint-8", "merged", "--merge"])
cli.main(["generate", "merged", "--prompt", "red", "--max_new_tokens", "2"])
cli.main(["plan", *sys.argv[1:], "--gpu_memory_gib", "80"])
import zeroloop.compute, zeroloop.rows
print("package:", zeroloop.__path__[0])
"""


def test_everything_trains_with_the_fast_folder_deleted(tmp_path, models):
    job = Job(tmp_path, models(), save_steps=STEPS)
    shutil.copytree(ROOT / "zeroloop", tmp_path / "zeroloop", ignore=shutil.ignore_patterns("fast"))
    shutil.copytree(ROOT / "ds_configs", tmp_path / "ds_configs")
    for name in ("train.py", "model_setup.py", "data.py", "checkpoint.py"):
        shutil.copy(ROOT / name, tmp_path)
    command = [sys.executable, "-c", TRAIN_AND_USE, *flags(**job.settings)]
    result = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert f"package: {tmp_path / 'zeroloop'}" in result.stdout
    assert "fast     sequence packing\n" in result.stdout
    losses, _, _ = reference.plain_loop(job.model, ROWS, STEPS, BATCH, RATE, lora={})
    assert logged(job.out) == pytest.approx(losses, abs=1e-5)


def test_reference_mode_replaces_nothing(tmp_path, models):
    def check(original, engine, step, micro_batches, *arguments):
        model = engine.module.model
        assert model.config._attn_implementation == "sdpa"
        assert not vars(engine).keys() & {"forward", "backward", "step", "was_step_applied"}
        assert not vars(engine.optimizer).keys() & {"step", "_update_hp_grad"}
        held = [parameter for group in engine.optimizer.bf16_groups for parameter in group]
        assert {id(parameter) for parameter in held} == {id(parameter) for parameter in model.parameters()}

        calls = []
        with (
            model.register_forward_hook(lambda *_: calls.append("model")),
            model.model.layers[0].mlp.register_forward_hook(lambda *_: calls.append("mlp")),
            model.lm_head.register_forward_hook(lambda *_: calls.append("head")),
        ):
            loss = original(engine, step, micro_batches, *arguments)
        assert calls == ["mlp", "head", "model"] * len(micro_batches)
        print("checked")
        return loss

    job = Job(tmp_path, models(), reference_mode=True, finetuning_type="full", precision="bf16", max_steps=2)
    output = job.run(patch(train, "train_step", check))
    assert output.count("checked") == 2
    assert "reference_mode is on" in output and "\nfast " not in output


@pytest.mark.parametrize(("stage", "offload"), [(1, False), (2, False), (2, True), (3, False)])
def test_safe_get_full_grad_gives_the_steps_whole_gradient(tmp_path, models, stage, offload):
    def save_gradients(original, engine):
        if engine.global_steps == 0:
            gradients = {name: safe_get_full_grad(weight) for name, weight in engine.module.model.named_parameters()}
            save_file({name: gradient.clone() for name, gradient in gradients.items()}, f"rank{engine.global_rank}")
        original(engine)

    job = Job(tmp_path, models(), reference_mode=True, finetuning_type="full", micro_batch_tokens=1)
    hook = patch(DeepSpeedEngine, "step", save_gradients)
    job.run(hook, stop_at(3), stage=stage, offload=offload, ranks=2)

    model = AutoModelForCausalLM.from_pretrained(job.model)
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    rows = [reference.encode(tokenizer, ROWS[row]) for row in reference.rows_of_step(1, len(ROWS), BATCH, 42)]
    reference.mean_loss(model, rows).backward()
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    for rank in range(2):
        torch.testing.assert_close(load_file(tmp_path / f"rank{rank}"), expected, atol=1e-6, rtol=1e-4)

    # It is the same run: the fast paths can continue it.
    assert "Resuming from" in job.run(reference_mode=False)
    losses, _, _ = reference.plain_loop(job.model, ROWS, STEPS, BATCH, RATE)
    assert logged(job.out) == pytest.approx(losses, abs=1e-5)


def plain_loop_that_freezes(folder, part, after_step, decay):
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, weight_decay=decay)
    schedule = get_scheduler("cosine", optimizer, 0, STEPS)
    for step in range(1, STEPS + 1):
        rows = [reference.encode(tokenizer, ROWS[row]) for row in reference.rows_of_step(step, len(ROWS), BATCH, 42)]
        reference.mean_loss(model, rows).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step == after_step:
            model.get_submodule(part).requires_grad_(False)
    return model.state_dict()


@pytest.mark.parametrize(("stage", "offload"), [(1, False), (2, False), (2, True), (3, False)])
def test_a_weight_that_is_frozen_mid_run_stays_as_in_plain_pytorch(tmp_path, models, stage, offload):
    part = "model.layers.1.mlp"
    built = []

    def build_optimizer(_, model, settings):
        built.append(model)
        return torch.optim.AdamW(model.parameters(), weight_decay=0.5)

    freeze = at_step(3, lambda run: built[0].get_submodule(part).requires_grad_(False))
    job = Job(tmp_path, models(), reference_mode=True, finetuning_type="full", micro_batch_tokens=1)
    job.run(patch(model_setup, "build_optimizer", build_optimizer), freeze, stage=stage, offload=offload, ranks=2)
    expected = plain_loop_that_freezes(job.model, part, after_step=3, decay=0.5)
    torch.testing.assert_close(final_weights(job.out), dict(expected), atol=1e-5, rtol=0)
