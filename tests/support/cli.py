"""Helpers for the tests of the `zeroloop` command, and references that use only Transformers and PEFT."""

import io
import os
import sys

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from support.harness import conversations, fork, run_train, write_rows

# The subcommands are imported here once, so that no forked child pays for it again.
from zeroloop.tools import cli, doctor, evaluate, export, generate, plan, smoke_test  # noqa: F401

END_OF_TURN_ID = 257  # <|im_end|> in the byte tokenizer


def zeroloop(folder, *arguments, typed="", before=None):
    """Run the command in a forked child, in `folder`. `typed` is its standard input, and it calls `before` first."""

    def run_command(rank):
        for name in ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK", "LOCAL_RANK"):
            del os.environ[name]  # `fork` sets them, and a user's shell does not
        os.chdir(folder)
        sys.stdin = io.StringIO(typed)
        if before:
            before()
        cli.main([str(argument) for argument in arguments])

    return fork(run_command)


def refused(outcome, *phrases):
    """Assert that it exited with status 2, with no traceback, and that its error has each phrase."""
    assert outcome.statuses == [2], outcome.output
    assert "Traceback" not in outcome.output, outcome.output
    _, _, message = outcome.output.partition("error: ")
    assert all(phrase in message for phrase in phrases), outcome.output


def forget_train_py():
    """A `before` hook. The test process has imported the shipped train.py, which would hide an edited copy."""
    del sys.modules["train"]


def double_the_loss(train_py):
    train_py.write_text(train_py.read_text().replace("-output.log_probs.sum()", "-2 * output.log_probs.sum()"))


def trained_run(folder, model, world_size=1, **settings):
    """Train two steps in `folder`/run, with relative paths. Its checkpoint-2 holds the same weights as its final/."""
    write_rows(folder / "rows.jsonl", conversations(8))
    defaults = {
        "model_name_or_path": os.path.relpath(model, folder),
        "dataset": "rows.jsonl",
        "output_dir": "run",
        "token_cache_dir": folder / "cache",
        "global_batch_size": 4,
        "max_steps": 2,
        "save_steps": 1,
        "learning_rate": 0.01,
        "lora_rank": 4,
    }
    run_train(folder, world_size, **defaults | settings).succeeded()
    return folder / "run"


def plain(folder, adapter=None, **options):
    """The model as plain Transformers and PEFT load it. Its files must hold exactly its weights."""
    model, loading_info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not loading_info["missing_keys"]
    assert not loading_info["unexpected_keys"]
    return PeftModel.from_pretrained(model, adapter) if adapter else model.eval()


@torch.no_grad()
def logits(model):
    """Its logits on a fixed input."""
    return model(input_ids=torch.arange(5, 205, 5)[None]).logits


@torch.no_grad()
def greedy(model, prompt_ids, max_new_tokens):
    """Greedy decoding by whole forward passes, so that it shares no code with `generate`."""
    answer_ids = []
    while len(answer_ids) < max_new_tokens and END_OF_TURN_ID not in answer_ids:
        input_ids = torch.tensor([[*prompt_ids, *answer_ids]])
        answer_ids.append(model(input_ids=input_ids).logits[0, -1].argmax().item())
    return answer_ids
