"""`zeroloop generate` answers as plain PEFT does, in the chat template of training."""

import os
import subprocess
import sys

import pytest
import torch
from support.cli import greedy, plain, refused, trained_run, zeroloop
from support.harness import ROOT, byte_tokenizer
from support.runs import Job, patch

from zeroloop.model import sample_answers
from zeroloop.tools import generate

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role | upper }}:\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>ASSISTANT:\n{% endif %}"
)
MAX_NEW_TOKENS = 10


@pytest.fixture(scope="module")
def run(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("generate")
    (folder / "own.jinja").write_text(TEMPLATE)
    return trained_run(folder, models(), chat_template="own.jinja", max_steps=12, save_steps=12, learning_rate=0.03)


def reference_answer(model, *turns):
    """Each turn is a role and a text."""
    tokenizer = byte_tokenizer()
    messages = [{"role": role, "content": content} for role, content in turns]
    prompt = tokenizer.apply_chat_template(messages, chat_template=TEMPLATE, add_generation_prompt=True)["input_ids"]
    return tokenizer.decode(greedy(model, prompt, MAX_NEW_TOKENS), skip_special_tokens=True)


def generated(folder, model, *arguments, **options):
    outcome = zeroloop(folder, "generate", model, "--max_new_tokens", MAX_NEW_TOKENS, *arguments, **options)
    return outcome.succeeded().output


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")


def test_a_run_a_checkpoint_and_exports_answer_as_peft_does_in_the_trained_template(tmp_path, run, models):
    turns = [("system", "Be brief."), ("user", "one two")]
    expected = reference_answer(plain(models(), run / "final"), *turns)
    assert expected.strip()
    assert expected != reference_answer(plain(models()), *turns)

    zeroloop(tmp_path, "export", run, "adapter").succeeded()
    zeroloop(tmp_path, "export", run, "merged", "--merge").succeeded()
    for source in (run, run / "checkpoint-12", "adapter", "merged"):
        assert generated(tmp_path, source, "--system", "Be brief.", "--prompt", "one two") == expected + "\n"


def test_a_chat_remembers_its_turns(tmp_path, run, models):
    model = plain(models(), run / "final")
    first = reference_answer(model, ("user", "red"))
    second = reference_answer(model, ("user", "red"), ("assistant", first.strip()), ("user", "blue"))
    assert generated(tmp_path, run, typed="red\n\nblue\n") == f"{first}\n{second}\n"


def test_sampling_follows_the_seed(tmp_path, run):
    def sample(seed):
        return generated(tmp_path, run, "--prompt", "red", "--temperature", 2, "--seed", seed)

    first = sample(seed=1)
    assert sample(seed=1) == first
    assert sample(seed=2) != first


def test_mistakes_are_refused(tmp_path, run, models):
    refused(zeroloop(tmp_path, "generate", run, "--prompt", " "), "empty")
    refused(zeroloop(tmp_path, "generate", run, "--temperature", "nan"), "--temperature")
    refused(zeroloop(tmp_path, "generate", models("gpt2"), "--prompt", "x" * 600), "512 positions")
    refused(zeroloop(tmp_path, "generate", tmp_path, "--prompt", "x"), "save_pretrained")


def test_running_out_of_gpu_memory_gives_a_message(tmp_path, run):
    outcome = zeroloop(tmp_path, "generate", run, before=lambda: setattr(generate, "load_model", run_out_of_memory))
    refused(outcome, "out of memory")


def test_a_finished_run_stays_finished_if_its_answers_cannot_be_shown(tmp_path, models):
    job = Job(tmp_path, models(), max_steps=1, val_size=1, show_answers=1)
    assert "zeroloop generate out" in job.run(patch(sample_answers, "load_model", run_out_of_memory))
    assert job.read("status.json")["state"] == "finished"


@pytest.mark.slow
def test_standard_output_holds_only_the_answer(run, models):
    command = [sys.executable, "-m", "zeroloop", "generate", run, "--prompt=red", f"--max_new_tokens={MAX_NEW_TOKENS}"]
    # Without this variable, DeepSpeed logs its choice of the CPU.
    environment = {name: value for name, value in os.environ.items() if name != "DS_ACCELERATOR"}
    output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    assert output == reference_answer(plain(models(), run / "final"), ("user", "red")) + "\n"
