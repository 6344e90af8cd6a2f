"""The schedules that take lr_scheduler_kwargs give the learning rates of Transformers' own."""

import json
from types import SimpleNamespace

import pytest
import torch
from support.harness import logged
from support.runs import RATE, Job, stop_at
from transformers import get_scheduler

import train
from zeroloop import config
from zeroloop.run.opening import make_scheduler

STEPS = 14
WARMUP = 2


def transformers_rates(name, kwargs, steps=STEPS):
    optimizer = torch.optim.SGD([torch.zeros(1)], RATE)
    scheduler = get_scheduler(name, optimizer, WARMUP, steps, kwargs)
    rates = []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


def our_rates(name, kwargs):
    arguments = ["--model_name_or_path=m", "--dataset=d", f"--learning_rate={RATE}", f"--warmup_steps={WARMUP}"]
    settings = config.read_settings(
        config.Settings, [*arguments, f"--lr_scheduler_type={name}", f"--lr_scheduler_kwargs={json.dumps(kwargs)}"]
    )
    schedule = SimpleNamespace(total_steps=STEPS)
    run = SimpleNamespace(settings=settings, schedule=schedule, scheduler=make_scheduler(settings, STEPS))
    optimizer = torch.optim.SGD([torch.zeros(1)])
    rates = []
    for step in range(1, STEPS + 1):
        train.set_learning_rate(optimizer, step, run)
        rates.append(optimizer.param_groups[0]["lr"])
    return rates


@pytest.mark.filterwarnings("ignore:Both num_training_steps")
@pytest.mark.parametrize(
    ("name", "kwargs", "defaults"),
    [
        ("cosine_with_min_lr", {"min_lr": 1e-5}, {}),
        ("cosine_with_min_lr", {"min_lr_rate": 0.3, "num_cycles": 1.5}, {}),
        ("cosine", {"num_cycles": 2}, {}),
        ("warmup_stable_decay", {"num_decay_steps": 5}, {}),
        ("warmup_stable_decay", {"num_decay_steps": 13}, {}),
        ("warmup_stable_decay", {"num_decay_steps": 4, "num_stable_steps": 3, "min_lr_ratio": 0.1}, {}),
        ("warmup_stable_decay", {"num_decay_steps": 6, "decay_type": "1-sqrt", "warmup_type": "cosine"}, {}),
        ("warmup_stable_decay", {"num_stable_steps": 7}, {"num_decay_steps": 5}),
        ("warmup_stable_decay", {}, {"num_decay_steps": 8}),
    ],
)
def test_each_step_has_the_rate_of_transformers(name, kwargs, defaults):
    assert our_rates(name, kwargs) == transformers_rates(name, kwargs | defaults)


@pytest.mark.parametrize(
    ("name", "kwargs", "words"),
    [
        ("cosine_with_min_lr", {}, "One of min_lr or min_lr_rate"),
        ("cosine_with_min_lr", {"min_lr_ratio": 0.1}, "Did you mean min_lr_rate"),
        ("cosine_with_min_lr", {"min_lr": 0.1}, "from 0 to 0.0002"),
        ("warmup_stable_decay", {"num_decay_steps": 0.1}, "whole number"),
        ("warmup_stable_decay", {"decay_type": "sqrt"}, "Unknown decay type"),
        ("constant", {"min_lr": 0}, "which constant does not take"),
        ("cosine", "min_lr", "a mapping"),
    ],
)
def test_wrong_arguments_are_refused(name, kwargs, words):
    with pytest.raises(config.UserError, match=words):
        our_rates(name, kwargs)


def test_a_run_keeps_its_schedule_through_its_saved_recipe(tmp_path, models):
    (tmp_path / "recipe.yaml").write_text("lr_scheduler_type: cosine_with_min_lr\nlr_scheduler_kwargs:\n  min_lr: 1e-5")
    job = Job(tmp_path, models(num_hidden_layers=1), max_steps=5, warmup_steps=WARMUP)
    job.run(stop_at(3), arguments=["recipe.yaml"])
    assert "Resuming" in job.run(arguments=["out/recipe.yaml"])
    assert logged(job.out, "lr") == transformers_rates("cosine_with_min_lr", {"min_lr": 1e-5}, steps=5)
