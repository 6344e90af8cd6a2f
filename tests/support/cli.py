"""What the tests of the command line share."""

import io
import os
import sys

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from support.harness import conversations, fork, run_train, write_rows
from zeroloop.tools import cli, doctor, evaluate, export, generate, plan  # noqa: F401  (once, not in every fork)


def zeroloop(folder, *arguments, typed="", before=None):
    def work(rank):
        for name in ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK", "LOCAL_RANK"):
            del os.environ[name]
        os.chdir(folder)
        sys.stdin = io.StringIO(typed)
        if before:
            before()
        cli.main([str(each) for each in arguments])

    return fork(work)


def refused(outcome, *words):
    assert outcome.statuses == [2] and "Traceback" not in outcome.output, outcome.output
    assert all(word in outcome.output.partition("error: ")[2] for word in words), outcome.output


def trained_run(folder, model, ranks=1, **settings):
    """Two steps in `folder`/run. Its checkpoint-2 holds the same weights as its final/. Its paths are relative."""
    write_rows(folder / "rows.jsonl", conversations(8))
    usual = {"global_batch_size": 4, "max_steps": 2, "save_steps": 1, "learning_rate": 0.01, "lora_rank": 4}
    usual |= {"dataset": "rows.jsonl", "output_dir": "run", "token_cache_dir": folder / "cache"}
    run_train(folder, ranks, model_name_or_path=os.path.relpath(model, folder), **usual | settings).succeeded()
    return folder / "run"


def plain(folder, adapter=None, **options):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return PeftModel.from_pretrained(model, adapter) if adapter else model.eval()


@torch.no_grad()
def logits(model):
    return model(input_ids=torch.arange(5, 205, 5)[None]).logits


def greedy(model, prompt, count):
    """By whole forward passes, so that it shares nothing with `generate`."""
    ids = list(prompt)
    with torch.no_grad():
        while len(ids) < len(prompt) + count and (len(ids) == len(prompt) or ids[-1] != 257):
            ids.append(model(input_ids=torch.tensor([ids])).logits[0, -1].argmax().item())
    return ids[len(prompt) :]
