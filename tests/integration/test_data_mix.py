"""A mix of split documents, conversations and token rows trains as a plain loop does, across a stop, on any layout."""

import json

import pytest
import torch
from support.dataset import write_jsonl
from support.harness import conversations, logged, run_train, write_ds_config, write_rows
from support.reference import mean_loss
from support.runs import resume_arguments, stop_at
from transformers import AutoModelForCausalLM

from data import rows_of_step

STEPS = 4
BATCH_SIZE = 6
LEARNING_RATE = 1e-3


def plain_losses(model_folder, preview_file):
    lines = map(json.loads, preview_file.read_text().splitlines())
    rows = [(torch.tensor([line["input_ids"]]), torch.tensor([line["labels"]])) for line in lines]
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=0.0)
    losses = []
    for step in range(1, STEPS + 1):
        loss = mean_loss(model, [rows[index] for index in rows_of_step(step, len(rows), BATCH_SIZE, seed=42)])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def test_a_mix_that_is_stopped_under_zero3_and_resumed_on_one_rank_equals_a_plain_loop(tmp_path, models):
    write_jsonl(tmp_path / "documents.jsonl", [{"text": f"{word} " * 40} for word in ("red", "blue")])
    write_rows(tmp_path / "chats.jsonl", [messages[:2] for messages in conversations(3)])
    write_jsonl(tmp_path / "tokens.jsonl", [{"input_ids": [5, 6, 7, index]} for index in range(6)])
    settings = {
        "model_name_or_path": models("llama"),
        "dataset": "documents.jsonl,chats.jsonl,tokens.jsonl",
        "stage": "pt",
        "cutoff_len": 64,
        "interleave_probs": "0.4,0.3,0.3",
        "max_samples": 16,
        "val_size": 2,
        "default_system": "Hi.",
        "chat_template_kwargs": '{"tone": "kind"}',
        "finetuning_type": "full",
        "max_steps": STEPS,
        "global_batch_size": BATCH_SIZE,
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
    }
    report = run_train(tmp_path, preview_file="rows.jsonl", **settings).succeeded().output
    assert "by repeating" in report
    assert "Training: 14 rows" in report  # so the fourth step begins a second epoch

    out = tmp_path / "out"
    zero3 = write_ds_config(tmp_path, stage=3)
    stopped = run_train(tmp_path, ranks=2, before=stop_at(2), output_dir=out, deepspeed=zero3, **settings)
    assert (out / "checkpoint-2").is_dir(), stopped.output
    assert len(logged(out)) == 2
    assert "Resuming from" in run_train(tmp_path, arguments=resume_arguments(out)).succeeded().output
    assert logged(out) == pytest.approx(plain_losses(models("llama"), tmp_path / "rows.jsonl"), abs=1e-5)
