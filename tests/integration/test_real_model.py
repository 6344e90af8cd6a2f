"""SmolLM2 learns from real data, and final/ is the model that the log describes."""

import json

import pytest
import torch
from peft import PeftModel
from support.harness import ROOT, SHARED, logged, run_train, write_rows
from support.reference import encode, mean_loss
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, GSM8K = "HuggingFaceTB/SmolLM2-135M-Instruct", SHARED / "data" / "gsm8k_train.jsonl"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not GSM8K.exists(), reason="needs the GSM8K sample")]


@pytest.mark.parametrize(("tuning", "rate", "stage", "ranks"), [("lora", 5e-4, 1, 1), ("full", 5e-5, 3, 2)])
def test_held_out_loss_falls_and_final_has_it(tmp_path, tuning, rate, stage, ranks):
    problems = sorted(map(json.loads, GSM8K.read_text().splitlines()[:200]), key=lambda row: len(str(row)))[:18]
    rows = [
        [{"role": role, "content": text} for role, text in zip(("system", "user", "assistant"), turns, strict=True)]
        for turns in (("Solve it.", row["question"], row["answer"]) for row in problems)
    ]
    tokenizer, base = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    outcome = run_train(
        tmp_path,
        ranks,
        model_name_or_path=MODEL,
        dataset=write_rows(tmp_path / "train.jsonl", rows[6:]),
        eval_dataset=write_rows(tmp_path / "held_out.jsonl", rows[:6]),
        finetuning_type=tuning,
        learning_rate=rate,
        global_batch_size=3,
        num_train_epochs=1,
        deepspeed=ROOT / "ds_configs" / f"zero{stage}.json",
        output_dir="out",
    ).succeeded()
    assert "note:" not in outcome.output
    held_out, final = [encode(tokenizer, messages) for messages in rows[:6]], tmp_path / "out" / "final"
    with torch.no_grad():
        before = mean_loss(base, held_out).item()
        opened = (
            PeftModel.from_pretrained(base, final) if tuning == "lora" else AutoModelForCausalLM.from_pretrained(final)
        )
        after = mean_loss(opened, held_out).item()
    print(f"held-out loss: {before:.4f} before, {after:.4f} after")
    assert logged(tmp_path / "out", "eval_loss") == pytest.approx([after], abs=1e-4)
    assert after < before - 0.1
