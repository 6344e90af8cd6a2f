import os
import subprocess
import sys

import pytest
import torch
from support.cli import greedy, plain, refused, trained_run, zeroloop
from support.harness import ROOT, byte_tokenizer
from support.runs import Job, patch

from zeroloop.model import generation as answers
from zeroloop.tools import generate

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role | upper }}:\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>ASSISTANT:\n{% endif %}"
)


@pytest.fixture(scope="module")
def run(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("generate")
    (folder / "own.jinja").write_text(TEMPLATE)
    return trained_run(folder, models(), chat_template="own.jinja", max_steps=12, save_steps=12, learning_rate=0.03)


def answer(model, *turns):
    tokenizer, messages = byte_tokenizer(), [{"role": role, "content": content} for role, content in turns]
    prompt = tokenizer.apply_chat_template(messages, chat_template=TEMPLATE, add_generation_prompt=True)["input_ids"]
    return tokenizer.decode(greedy(model, prompt, 10), skip_special_tokens=True)


def test_a_run_a_checkpoint_and_exports_answer_as_peft_does_in_the_trained_template(tmp_path, run, models):
    wanted = answer(plain(models(), run / "final"), ("system", "Be brief."), ("user", "one two"))
    assert wanted.strip() and wanted != answer(plain(models()), ("system", "Be brief."), ("user", "one two"))
    zeroloop(tmp_path, "export", run, "adapter").succeeded()
    zeroloop(tmp_path, "export", run, "merged", "--merge").succeeded()
    for source in (run, run / "checkpoint-12", "adapter", "merged"):
        asked = "--system", "Be brief.", "--prompt", "one two", "--max_new_tokens", 10
        assert zeroloop(tmp_path, "generate", source, *asked).succeeded().output == wanted + "\n"


def test_a_chat_remembers_its_turns(tmp_path, run, models):
    model = plain(models(), run / "final")
    first = answer(model, ("user", "red"))
    second = answer(model, ("user", "red"), ("assistant", first.strip()), ("user", "blue"))
    outcome = zeroloop(tmp_path, "generate", run, "--max_new_tokens", 10, typed="red\n\nblue\n").succeeded()
    assert outcome.output == f"{first}\n{second}\n"


def test_sampling_follows_the_seed(tmp_path, run):
    asked = "generate", run, "--prompt", "red", "--max_new_tokens", 10, "--temperature", 2, "--seed"
    first, again, other = (zeroloop(tmp_path, *asked, seed).succeeded().output for seed in (1, 1, 2))
    assert first == again != other


def test_mistakes_are_refused(tmp_path, run, models):
    refused(zeroloop(tmp_path, "generate", run, "--prompt", " "), "empty")
    refused(zeroloop(tmp_path, "generate", run, "--temperature", "nan"), "--temperature")
    refused(zeroloop(tmp_path, "generate", models("gpt2"), "--prompt", "x" * 600), "512 positions")
    refused(zeroloop(tmp_path, "generate", tmp_path, "--prompt", "x"), "save_pretrained")


def test_a_full_gpu_is_a_message(tmp_path, run):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    refused(zeroloop(tmp_path, "generate", run, before=lambda: setattr(generate, "load_saved", full)), "out of memory")


def test_a_finished_run_stays_finished_if_its_answers_cannot_be_shown(tmp_path, models):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    job = Job(tmp_path, models(), max_steps=1, val_size=1, show_answers=1)
    assert "zeroloop generate out" in job.run(patch(answers, "load_saved", full))
    assert job.read("status.json")["state"] == "finished"


@pytest.mark.slow
def test_standard_output_holds_the_answer_alone(run, models):
    command = [sys.executable, "-m", "zeroloop", "generate", run, "--prompt", "red", "--max_new_tokens", "10"]
    environment = {name: value for name, value in os.environ.items() if name != "DS_ACCELERATOR"}
    output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    assert output == answer(plain(models(), run / "final"), ("user", "red")) + "\n"
