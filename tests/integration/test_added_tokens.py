"""`add_special_tokens` and `chat_template: chatml` on a base model, against plain PyTorch, Transformers and PEFT."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from support.base_models import BASE_SIZE, save_base_model
from support.cli import logits, plain, zeroloop
from support.harness import final_weights, logged, write_rows
from support.reference import plain_loop
from support.runs import BATCH, ROWS, Job, assert_identical, stop_at
from torch.testing import assert_close
from transformers import AutoTokenizer

slow = pytest.mark.slow

TOKENS = ["<|im_start|>", "<|im_end|>", "<mark>"]
NEW_IDS = [BASE_SIZE, BASE_SIZE + 1, BASE_SIZE + 2]
MARKED_ROWS = [[message | {"content": f"<mark>{message['content']}"} for message in row] for row in ROWS]
STEPS = 3
RATE = 1e-3


def job_with_tokens(folder, base, **settings):
    defaults = {"chat_template": "chatml", "add_special_tokens": "<mark>", "max_steps": STEPS, "learning_rate": RATE}
    job = Job(folder, base, **defaults | settings)
    write_rows(folder / "rows.jsonl", MARKED_ROWS)
    return job


@torch.no_grad()
def grown_by_hand(base, folder):
    """The base model with the tokens added, each as the mean of the rows of its characters."""
    model = plain(base)
    tokenizer = AutoTokenizer.from_pretrained(base)
    spellings = [tokenizer.encode(token) for token in TOKENS]
    tokenizer.add_tokens(TOKENS, special_tokens=True)
    model.resize_token_embeddings(len(tokenizer))
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight[NEW_IDS] = torch.stack([layer.weight[spelling].mean(0) for spelling in spellings])
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("architecture", "finetuning_type", "layout"),
    [
        ("qwen2", "lora", {"stage": 3, "ranks": 2}),  # its head is tied
        ("llama", "lora", {}),
        ("llama", "full", {"stage": 3, "ranks": 2}),
        pytest.param("phi", "lora", {"stage": 3}, marks=slow),  # its head has a bias
    ],
)
def test_added_tokens_train_resume_and_export_as_a_plain_loop_does(tmp_path, architecture, finetuning_type, layout):
    base = save_base_model(tmp_path / "base", architecture)
    lora = None
    if finetuning_type == "lora":
        lora = {"trainable_token_indices": {"embed_tokens": NEW_IDS, "lm_head": NEW_IDS}}
    losses, _, reference = plain_loop(grown_by_hand(base, tmp_path / "grown"), MARKED_ROWS, STEPS, BATCH, RATE, lora)
    expected = logits(reference.eval())

    job = job_with_tokens(tmp_path / "job", base, finetuning_type=finetuning_type, save_steps=STEPS, **layout)
    output = job.run()
    assert logged(job.out) == pytest.approx(losses, abs=2e-5)
    assert "head is not a plain" not in output
    assert "looks untrained" not in output
    job.run(stop_at(1), output_dir="resumed")
    job.run(output_dir="resumed")
    assert_identical(job.folder / "resumed", job.out)

    zeroloop(job.folder, "export", f"out/checkpoint-{STEPS}", "whole", "--merge").succeeded()
    whole = plain(job.folder / "whole")
    assert_close(logits(whole), expected, atol=1e-3, rtol=0)
    assert AutoTokenizer.from_pretrained(job.folder / "whole").encode("".join(TOKENS)) == NEW_IDS
    if finetuning_type == "lora":
        assert_close(logits(AutoPeftModelForCausalLM.from_pretrained(job.out / "final")), expected, atol=1e-3, rtol=0)
        assert whole.config.tie_word_embeddings == plain(base).config.tie_word_embeddings
        assert_close(whole.lm_head.weight[:BASE_SIZE], plain(base).lm_head.weight, atol=0, rtol=0)
        assert max(len(tensor) for tensor in final_weights(job.out).values()) < BASE_SIZE  # no whole table is saved


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokens")
    base = save_base_model(folder / "base", "qwen2")
    job = job_with_tokens(folder / "job", base, val_size=2, save_steps=STEPS, show_answers=1)
    assert "\nbefore " in job.run()  # the base model can read the prompt too
    return job


def test_the_tools_open_the_adapter_and_its_base_model(tmp_path, job):
    zeroloop(tmp_path, "export", job.out / f"checkpoint-{STEPS}", "adapter").succeeded()
    assert_close(load_file(tmp_path / "adapter" / "adapter_model.safetensors"), final_weights(job.out), atol=0, rtol=0)

    def evaluated(output, *arguments):
        zeroloop(tmp_path, "evaluate", job.out, "--max_new_tokens", 2, "--output", output, *arguments).succeeded()
        return json.loads((tmp_path / output / "metrics.json").read_text())["metrics"]["loss"]

    assert [evaluated("scores")] == pytest.approx(logged(job.out, "eval_loss"), abs=1e-5)
    prediction = json.loads((tmp_path / "scores" / "predictions.jsonl").read_text().splitlines()[0])
    assert prediction["reference"].startswith("<mark>")
    assert "<|im_end|>" not in prediction["reference"]
    assert evaluated("base-scores", "--base") > logged(job.out, "eval_loss")[0]


def test_a_run_that_starts_from_the_adapter_has_its_tokens(tmp_path, job):
    settings = {"adapter_name_or_path": job.out / "final", "add_special_tokens": None, "learning_rate": 0}
    second = job_with_tokens(tmp_path, job.model, max_steps=1, **settings)
    second.run()
    assert_close(final_weights(second.out), final_weights(job.out), atol=0, rtol=0)
    assert AutoTokenizer.from_pretrained(second.out / "final").encode("".join(TOKENS)) == NEW_IDS


def test_a_marker_that_exists_starts_afresh_only_if_it_was_never_trained(tmp_path, models):
    base = shutil.copytree(models("qwen2"), tmp_path / "base")
    model = plain(base)
    rows = model.lm_head.weight.data
    rows[257:] = rows[257]  # <|im_end|> is like the spare rows, as in a base model. <|im_start|>, 256, is not.
    model.save_pretrained(base)
    job = Job(tmp_path, base, max_steps=1, learning_rate=0)
    assert "--add_special_tokens" in job.run(output_dir="without")

    assert "looks untrained" not in job.run(chat_template="chatml")
    (trained_rows,) = [tensor for name, tensor in final_weights(job.out).items() if "trainable_tokens" in name]
    spelling = AutoTokenizer.from_pretrained(base).convert_tokens_to_ids(list("<|im_end|>"))
    assert_close(trained_rows, torch.stack([rows[256], rows[spelling].mean(0)]))


def test_a_head_that_is_trained_without_the_embeddings_is_refused(tmp_path, job):
    assert "name both in additional_target" in job_with_tokens(tmp_path, job.model).refused(additional_target="lm_head")
