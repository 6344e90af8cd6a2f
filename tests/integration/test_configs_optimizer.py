"""A DeepSpeed config's optimizer against plain PyTorch, and starting from an adapter against plain PEFT."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from support.harness import byte_tokenizer, final_weights, logged, write_ds_config
from support.reference import encode, mean_loss
from support.runs import BATCH, ROWS, Job, stop_at
from transformers import AutoModelForCausalLM

from data import rows_of_step

PARAMS = {"lr": 1e-2, "betas": [0.5, 0.8], "eps": 1e-3, "weight_decay": 0.3}


def loss_at(model, step):
    return mean_loss(model, [encode(byte_tokenizer(), ROWS[row]) for row in rows_of_step(step, len(ROWS), BATCH, 42)])


@pytest.mark.parametrize(
    ("extra", "kind", "stage"), [({}, torch.optim.AdamW, 2), ({"adam_w_mode": False}, torch.optim.Adam, 3)]
)
def test_adam_means_what_it_means_to_deepspeed(tmp_path, models, extra, kind, stage):
    config = write_ds_config(tmp_path, stage, optimizer={"type": "Adam", "params": PARAMS | extra})
    job = Job(tmp_path, models(), deepspeed=config, finetuning_type="full", learning_rate=None, max_steps=4)
    job.settings["lr_scheduler_type"] = "constant"
    job.run(stop_at(2))
    as_settings = {"learning_rate": 1e-2, "adam_beta1": 0.5, "adam_beta2": 0.8, "adam_epsilon": 1e-3}
    other = write_ds_config(tmp_path, 1)
    assert "What differs: deepspeed" in job.refused(deepspeed=other, weight_decay=0.3, **as_settings)
    job.run()

    model = AutoModelForCausalLM.from_pretrained(models())
    optimizer = kind(model.parameters(), **PARAMS)
    for step in range(1, 5):
        loss_at(model, step).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(final_weights(job.out), model.state_dict(), atol=2e-5, rtol=0)


def save_adapter(folder, base, **options):
    torch.manual_seed(1)
    lora = LoraConfig(r=4, lora_alpha=12, target_modules=["q_proj", "up_proj"], init_lora_weights=False, **options)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


@pytest.mark.parametrize("layout", [{}, {"stage": 3, "ranks": 2}])
def test_training_starts_from_the_adapter(tmp_path, models, layout):
    adapter = save_adapter(tmp_path / "adapter", models(), modules_to_save=["lm_head"])
    job = Job(tmp_path, models(), adapter_name_or_path=adapter, max_steps=1, learning_rate=0, **layout)
    job.run()
    reference = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(models()), adapter)
    assert logged(job.out) == [pytest.approx(loss_at(reference, 1).item(), abs=1e-5)]
    torch.testing.assert_close(final_weights(job.out), load_file(adapter / "adapter_model.safetensors"))


def test_an_adapter_that_does_not_fit_is_refused(tmp_path, models):
    adapter = save_adapter(tmp_path / "adapter", models())
    job = Job(tmp_path, models(), adapter_name_or_path=adapter)
    assert "lora_rank is 8, but" in job.refused(lora_rank=8)
    assert "does not fit this model" in job.refused(model_name_or_path=models(num_hidden_layers=1))
    assert "no folder with an adapter_config.json" in job.refused(adapter_name_or_path="absent")
    (adapter / "adapter_model.safetensors").write_bytes(b"torn")
    assert "no readable adapter_model.safetensors" in job.refused()
    (adapter / "adapter_model.safetensors").unlink()
    assert "no readable adapter_model.safetensors" in job.refused()
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_bias": True}))
    assert "not plain LoRA (lora_bias)" in job.refused()


@pytest.mark.slow
def test_the_tools_open_a_run_that_began_with_an_adapter_and_a_scheduler(tmp_path, models):
    from support.harness import fork

    from zeroloop.tools import cli

    config = write_ds_config(tmp_path, 2, scheduler={"type": "WarmupLR", "params": {"warmup_num_steps": 2}})
    adapter = save_adapter(tmp_path / "adapter", models())
    job = Job(tmp_path, models(), adapter_name_or_path=adapter, deepspeed=config, val_size=2, eval_steps=3)
    job.run(stop_at(3))
    adapter.rename(tmp_path / "moved")
    words = ["evaluate", str(job.out), "--max_new_tokens", "0", "--output", str(tmp_path / "scores")]
    fork(lambda rank: cli.main(words)).succeeded()
    measured = json.loads((tmp_path / "scores" / "metrics.json").read_text())["metrics"]["loss"]
    assert [measured] == pytest.approx(logged(job.out, "eval_loss"), abs=1e-5)
