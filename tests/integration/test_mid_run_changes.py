"""A change to the model in mid-run is honoured as in plain PyTorch, or refused."""

import re

import pytest
import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from support import reference
from support.harness import logged
from support.runs import BATCH, RATE, ROWS, Job, patch
from transformers import AutoModelForCausalLM

import train
from zeroloop.config import UserError
from zeroloop.model.mid_run_changes import ChangeGuard

STEPS = 3


def q_proj(model):
    return next(module for module in model.modules() if isinstance(module, LoraLayer))


def rescale(model):
    q_proj(model).set_scale("default", 50)


def freeze(model):
    q_proj(model).requires_grad_(False)


def unfreeze(model):
    q_proj(model).base_layer.requires_grad_(True)


def before_step_2(change):
    def train_step(original, engine, step, *arguments):
        if step == 2:
            change(engine.module.model)
        return original(engine, step, *arguments)

    return patch(train, "train_step", train_step)


@pytest.mark.parametrize(
    ("kind", "change", "layout", "words"),
    [
        ("llama", rescale, {"stage": 3}, "The scale of .*layers.0.self_attn.q_proj changed.*fast_paths"),
        ("olmo3", rescale, {}, "The scale of .*layers.0.self_attn.q_proj changed.*fast_paths"),  # in a fused block
        ("llama", freeze, {}, "q_proj.lora_A.default.weight was frozen.*reference_mode"),
        ("llama", unfreeze, {"reference_mode": True}, "q_proj.base_layer.weight was unfrozen"),
    ],
)
def test_a_change_that_would_be_ignored_is_refused(tmp_path, models, kind, change, layout, words):
    job = Job(tmp_path, models(kind, num_hidden_layers=1), max_steps=STEPS)
    assert re.search(words, job.refused(before_step_2(change), **layout))
    assert logged(job.out, "current_steps") == [1]


def test_the_models_own_layers_honour_a_new_scale(tmp_path, models, monkeypatch):
    job = Job(tmp_path, models(num_hidden_layers=1), max_steps=STEPS, fast_paths=False)
    unchanged, _, _ = reference.plain_loop(job.model, ROWS, STEPS, BATCH, RATE, lora={})
    steps = iter(range(1, STEPS + 1))
    mean_loss = reference.mean_loss

    def rescale_before_step_2(model, rows):
        if next(steps) == 2:
            rescale(model)
        return mean_loss(model, rows)

    monkeypatch.setattr(reference, "mean_loss", rescale_before_step_2)
    losses, _, _ = reference.plain_loop(job.model, ROWS, STEPS, BATCH, RATE, lora={})
    assert losses != pytest.approx(unchanged, abs=1e-4)
    job.run(before_step_2(rescale))
    assert logged(job.out) == pytest.approx(losses, abs=1e-5)


@pytest.fixture
def adapted(models):
    lora = LoraConfig(target_modules=["q_proj", "v_proj"], lora_dropout=0.1)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(models(num_hidden_layers=1)), lora)


def fused_guard(model):
    guard = ChangeGuard(model, honours_freezing=False)
    guard.start(fused_modules=model)
    return guard


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda layer: layer.scale_layer(0.5), "The scale of"),
        (lambda layer: setattr(layer, "scaling", {"default": 3.0}), "The scale of"),
        (lambda layer: layer.merge(), "The merged state of"),
        (lambda layer: layer.set_adapter([]), "The active adapter of"),
        (lambda layer: setattr(layer.lora_dropout["default"], "p", 0.5), "dropout changed"),
        (lambda layer: layer.enable_adapters(False), "Only some of the adapters"),
    ],
)
def test_the_fused_layers_refuse_any_other_change_of_an_adapter_in_evaluation_too(adapted, change, words):
    guard = fused_guard(adapted)
    guard.check()
    change(q_proj(adapted))
    with pytest.raises(UserError, match=words), torch.no_grad():
        guard.check()


def test_disable_adapter_is_no_change_and_leaves_a_frozen_adapter_frozen(adapted):
    q_proj(adapted).lora_A.requires_grad_(False)
    trained = [weight.requires_grad for weight in adapted.parameters()]
    guard = fused_guard(adapted)
    with adapted.disable_adapter():
        guard.check()
    guard.check()
    assert [weight.requires_grad for weight in adapted.parameters()] == trained
