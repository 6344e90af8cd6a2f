"""Models that hold more than their class describes: more tokens, an extra head, or weights that it does not load."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from support.cards import run_code_of_card
from support.cli import logits, plain, trained_run, zeroloop
from support.families import FAMILIES, QWEN3_5
from support.harness import SIZES, final_weights, write_ds_config
from support.images import tiny_model
from support.runs import Job, patch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import model_setup

slow = pytest.mark.slow

GROWN_SIZE = SIZES["vocab_size"] + 8


def saved_tensors(folder):
    """What a loader finds, which reads only the files in the index if there is one."""
    index_file = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists():
        return load_file(folder / "model.safetensors")
    weight_map = json.loads(index_file.read_text())["weight_map"]
    return {name: load_file(folder / file)[name] for name, file in weight_map.items()}


def grow(model):
    model.resize_token_embeddings(GROWN_SIZE)
    model.value_head = torch.nn.Linear(SIZES["hidden_size"], 1)
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {"lora_target": "q_proj", "additional_target": "embed_tokens,lm_head,value_head"},
        pytest.param({"finetuning_type": "full"}, marks=slow),
    ],
)
def test_a_model_with_more_tokens_and_an_extra_head_exports_and_generates(tmp_path, models, settings):
    job = Job(tmp_path, models(), max_steps=2, learning_rate=0.01, **settings)
    job.run(patch(model_setup, "load_model", lambda load_model, *arguments: grow(load_model(*arguments))))
    if "lora_target" in settings:
        reference = PeftModel.from_pretrained(grow(plain(models())), job.out / "final")
    else:
        reference = AutoModelForCausalLM.from_pretrained(job.out / "final")
    (head,) = [tensor for name, tensor in final_weights(job.out).items() if name.endswith("value_head.weight")]

    for source in ("final", "checkpoint-2"):
        zeroloop(tmp_path, "export", job.out / source, source, "--merge").succeeded()
        assert_close(
            logits(AutoModelForCausalLM.from_pretrained(tmp_path / source)), logits(reference), atol=2e-4, rtol=0
        )
        assert_close(saved_tensors(tmp_path / source)["value_head.weight"], head)

    tokenizer = AutoTokenizer.from_pretrained(models())
    question = [{"role": "user", "content": "red"}]
    inputs = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    answer_ids = reference.generate(**inputs, max_new_tokens=4)[0, inputs["input_ids"].shape[1] :]
    output = zeroloop(tmp_path, "generate", "out", "--prompt", "red", "--max_new_tokens", 4).succeeded().output
    assert output.endswith(tokenizer.decode(answer_ids, skip_special_tokens=True) + "\n")


def add_mtp_weights(folder):
    weights = {"mtp.fc.weight": torch.randn(32, 64), "mtp.norm.weight": torch.randn(32)}
    file = folder / "model.safetensors"
    save_file(load_file(file) | weights, file, {"format": "pt"})
    return weights


def assert_holds(folder, weights):
    saved = saved_tensors(folder)
    assert_close({name: saved[name] for name in weights}, weights, atol=0, rtol=0)


@slow
def test_weights_that_transformers_does_not_load_reach_final_and_exports(tmp_path, models):
    base = shutil.copytree(models(**FAMILIES["qwen3.5"]), tmp_path / "base")
    mtp = add_mtp_weights(base)
    run = trained_run(tmp_path, base, finetuning_type="full", max_steps=1, deepspeed=write_ds_config(tmp_path, 3))
    assert_holds(run / "final", mtp)
    for source in ("final", "checkpoint-1"):
        zeroloop(tmp_path, "export", run / source, source).succeeded()
        assert_holds(tmp_path / source, mtp)
        assert_close(logits(plain(tmp_path / source)), logits(plain(run / "final")))


def save_qwen3_5_with_images(root):
    folder = tiny_model(root, "qwen3_vl")  # they share a processor and a vision tower
    arguments = json.loads((folder / "config.json").read_text())
    token_ids = {name: value for name, value in arguments.items() if name.endswith("_token_id")}
    tower = {name: value for name, value in arguments["vision_config"].items() if name != "model_type"}
    text = SIZES | QWEN3_5 | {"vocab_size": arguments["text_config"]["vocab_size"]}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=tower, **token_ids)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return folder


@slow
def test_an_image_text_adapter_opens_by_the_class_in_its_card_and_its_merge_keeps_mtp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the run names its base model by a relative path
    base = save_qwen3_5_with_images(tmp_path)
    mtp = add_mtp_weights(base)
    run = trained_run(tmp_path, base, max_steps=1)
    base_model = AutoModelForImageTextToText.from_pretrained(base)
    untrained = logits(base_model)
    expected = logits(PeftModel.from_pretrained(base_model, run / "final"))
    assert not torch.allclose(expected, untrained, atol=0.01)

    zeroloop(tmp_path, "export", run, "merged", "--merge").succeeded()
    for folder in (run / "final", tmp_path / "merged"):
        assert_close(logits(run_code_of_card(folder)["model"]), expected, atol=2e-4, rtol=0)
    assert_holds(tmp_path / "merged", mtp)
