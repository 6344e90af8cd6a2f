"""Training with what was brought along: DeepSpeed configs, other trainers' recipes, and the best checkpoint."""

import json
import re
import shutil

import pytest
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime import lr_schedules
from support.harness import ROOT, SHARED, final_weights, logged, run_train, write_ds_config, write_rows
from support.reference import plain_loop
from support.runs import BATCH, RATE, ROWS, STEPS, Job, assert_identical, patch, stop_at

import train


def rates_of(kind, params):
    """As the engine drives its scheduler: a step after each update."""
    optimizer = torch.optim.SGD([torch.zeros(1)], RATE)
    scheduler, rates = getattr(lr_schedules, kind)(optimizer, **params), []
    for _ in range(STEPS):
        rates.append(optimizer.param_groups[0]["lr"])
        scheduler.step()
    return rates


@pytest.mark.parametrize(
    ("kind", "params", "autos"),
    [
        ("WarmupLR", {"warmup_min_lr": 1e-5, "warmup_max_lr": RATE, "warmup_num_steps": 4}, []),
        ("WarmupDecayLR", {"warmup_max_lr": RATE, "warmup_num_steps": 4, "total_num_steps": STEPS}, "all"),
        ("WarmupCosineLR", {"warmup_num_steps": 4, "total_num_steps": 6, "warmup_type": "linear"}, []),
    ],
)
def test_the_rates_are_those_of_deepspeed_s_scheduler(tmp_path, models, kind, params, autos):
    section = {"type": kind, "params": dict.fromkeys(params, "auto") if autos else params}
    config = write_ds_config(tmp_path, 2, scheduler=section)
    job = Job(tmp_path, models(), deepspeed=config, warmup_ratio=0.5 if autos else None)
    job.run()
    assert logged(job.out, "lr") == pytest.approx(rates_of(kind, params), rel=1e-12, abs=0)


def test_the_scheduler_defines_the_run_and_resumes(tmp_path, models):
    def config(stage, **params):
        return write_ds_config(
            tmp_path, stage, scheduler={"type": "WarmupLR", "params": {"warmup_num_steps": 6} | params}
        )

    job = Job(tmp_path, models())
    job.run(stop_at(3), deepspeed=config(2))
    assert "What differs: deepspeed" in job.refused(deepspeed=config(2, warmup_type="linear"))
    assert "What differs: deepspeed" in job.refused(lr_scheduler_type="constant", warmup_steps=6)
    job.run(deepspeed=config(3))
    assert logged(job.out, "lr") == pytest.approx(rates_of("WarmupLR", {"warmup_num_steps": 6}))


def test_a_config_cannot_turn_off_the_norm_that_the_loop_clips_by(tmp_path, models):
    file = tmp_path / "no_norm.json"
    file.write_text('{"zero_optimization": {"stage": 2, "compute_grad_norm": false}}')
    job = Job(tmp_path, models(), max_steps=2, deepspeed=file)
    job.run()
    _, norms, _ = plain_loop(models(), ROWS, 2, BATCH, RATE, lora={})
    assert logged(job.out, "grad_norm") == pytest.approx(norms, rel=1e-3)


def test_train_batch_size_is_the_global_batch(tmp_path, models):
    config = write_ds_config(tmp_path, 2, train_batch_size=6, gradient_accumulation_steps=3)
    job = Job(tmp_path, models(), deepspeed=config, global_batch_size=None, max_steps=1)
    error = job.refused(per_device_train_batch_size=4)
    assert re.search(r"train_batch_size in .* \(6\) does not agree with per_device_train_batch_size \(4\)", error)
    assert "note:" not in job.run()
    assert job.read("run.json")["settings"]["global_batch_size"] == 6


@pytest.mark.parametrize(
    ("ds", "words"),
    [
        ({"zero_optimization": {"stage": 2, "overlap_com": True}}, "zero_optimization.overlap_com in .*no such key"),
        ({"fp16": {"enabled": True, "loss_scale_window": "long"}}, "fp16.loss_scale_window in .*integer"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_steps": 3}}}, "Did you mean warmup_num_steps"),
    ],
)
def test_what_deepspeed_refuses_is_a_plain_error(tmp_path, models, ds, words):
    (tmp_path / "ds.json").write_text(json.dumps(ds))
    assert re.search(words, Job(tmp_path, models()).refused(deepspeed="ds.json"))


# The best checkpoint


def scripted(losses):
    """A hook that gives each step's evaluation a chosen loss."""
    return patch(
        train, "evaluate", lambda _, engine, dataset, run, plan: {"loss": losses[run.step] * (run.dist.rank == 0)}
    )


@pytest.mark.parametrize(
    "layout", [{}, pytest.param({"stage": 3, "ranks": 2, "finetuning_type": "full"}, marks=pytest.mark.slow)]
)
def test_final_is_the_best_checkpoint_which_is_never_pruned(tmp_path, models, layout):
    common = {"val_size": 2, "lr_scheduler_type": "constant", **layout}
    by_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch", "save_total_limit": 1}
    job = Job(tmp_path / "best", models(), load_best_model_at_end=True, **by_epoch, **common)
    losses = scripted({2: 3.0, 4: 1.0, 6: 2.0, 8: float("nan")})
    job.run(losses, stop_at(5))
    assert "weights of step 4" in job.run(losses)
    assert job.checkpoints() == [4, 5, 6, 8]  # the best, the stop's, the newest with a finite eval_loss, the last
    short = Job(tmp_path / "short", models(), max_steps=4, **common)
    short.run()
    torch.testing.assert_close(final_weights(job.out), final_weights(short.out), atol=0, rtol=0)


@pytest.mark.slow
def test_a_damaged_best_checkpoint_costs_no_training(tmp_path, models):
    job, plain = (Job(tmp_path / name, models(), val_size=2, eval_steps=2) for name in ("best", "plain"))
    losses = scripted({2: 1.0, 4: 2.0, 6: 2.0, 8: 2.0})
    job.run(losses, stop_at(5), load_best_model_at_end=True)
    next((job.out / "checkpoint-2").glob("*optim_states.pt")).write_bytes(b"")
    assert "checkpoint-2 is the best checkpoint, but" in job.refused(losses, load_best_model_at_end=True)
    assert "checkpoint-8" in job.run(losses)
    plain.run()
    assert_identical(job.out, plain.out)


# The recipes here, and configs and recipes from the field


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({path.stem for path in ROOT.glob("recipes/*.yaml")} - {"quickstart"}))
def test_a_recipe_trains_a_tiny_model(tmp_path, models, name):
    rows = write_rows(tmp_path / "rows.jsonl", ROWS)
    own = {
        "model_name_or_path": models(),
        "dataset": rows,
        "dataset_split": "none",
        "max_steps": 3,
        "output_dir": "out",
    }
    run_train(tmp_path, arguments=[ROOT / "recipes" / f"{name}.yaml"], **own).succeeded()
    assert logged(tmp_path / "out", "total_steps")[-1] == 3
    assert all(weight.any() for weight in final_weights(tmp_path / "out").values())


def field_texts():
    return [path.read_text() for path in sorted(SHARED.glob("background/*.txt"))]


def field_configs():
    return [
        found for text in field_texts() for found in re.findall(r'^(?://.*\n)?\{\n +"(?s:.*?)^\}', text, re.MULTILINE)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("text", field_configs(), ids=range(len(field_configs())))
def test_a_config_from_the_field_runs_as_it_is(tmp_path, models, monkeypatch, text):
    for name in ("tensorboard", "wandb"):
        if name in text:
            pytest.importorskip(name)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    (tmp_path / "ds.json").write_text(text)
    job = Job(tmp_path, models(), deepspeed="ds.json", global_batch_size=None, learning_rate=None, max_steps=4)
    output = job.run()
    lacks_fp16 = not get_accelerator().is_fp16_supported()  # some CPUs have it
    assert ("This device has no fp16" in output) == ('"fp16"' in text and lacks_fp16)
    assert ("no effect: gradient_checkpointing" in output) == ("gradient_checkpointing" in text)
    assert all(logged(job.out)) and len(logged(job.out)) == 4
    assert all(weight.any() for weight in final_weights(job.out).values())


@pytest.mark.slow
def test_a_llama_factory_recipe_from_the_field_runs_as_it_is(tmp_path, models):
    found = [re.search(r"^deepspeed: .*?^eval_steps: \d+", text, re.MULTILINE | re.DOTALL) for text in field_texts()]
    if not any(found):
        pytest.skip("needs the recipes from the field")
    recipe = next(filter(None, found))[0]
    named = dict(re.findall(r"^(\w+): (\S+)", recipe, re.MULTILINE))
    (tmp_path / "recipe.yaml").write_text(recipe)
    for place in ((tmp_path / named["deepspeed"]).parent, tmp_path / named["dataset_dir"]):
        place.mkdir(parents=True)
    shutil.copy(write_ds_config(tmp_path, 3, offload=True), tmp_path / named["deepspeed"])
    write_rows(tmp_path / named["dataset_dir"] / "rows.jsonl", ROWS)
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    entry = {"file_name": "rows.jsonl", "formatting": "sharegpt", "columns": {"messages": "messages"}, "tags": tags}
    info = dict.fromkeys((named["dataset"], named["eval_dataset"]), entry)
    (tmp_path / named["dataset_dir"] / "dataset_info.json").write_text(json.dumps(info))

    output = run_train(tmp_path, arguments=["recipe.yaml"], model_name_or_path=models()).succeeded().output
    assert output.count("have no meaning here") == 1
    out = tmp_path / named["output_dir"]
    assert logged(out, "total_steps") == [2] and len(logged(out, "eval_loss")) == 1
    assert (out / "training_loss.png").is_file() and final_weights(out)
