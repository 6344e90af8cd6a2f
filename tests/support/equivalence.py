"""A run of train.py beside the plain loop, with which it must agree in losses, gradient norms and weights."""

import pytest
import torch
from safetensors.torch import load_file

from support.harness import conversations, final_weights, logged, run_train, write_ds_config, write_rows
from support.reference import plain_loop

# Nine rows in steps of four: the third step has one row, fewer than the ranks, and the fourth starts an epoch.
ROWS, STEPS, BATCH, RATE = conversations(9), 5, 4, 2e-4


def compare(folder, model, tuning, ranks=1, stage=1, offload=False, before=None, reference=None, **settings):
    outcome = run_train(
        folder,
        ranks,
        before,
        model_name_or_path=model,
        dataset=write_rows(folder / "rows.jsonl", ROWS),
        finetuning_type=tuning,
        deepspeed=write_ds_config(folder, stage, offload),
        precision="fp32",
        max_steps=STEPS,
        global_batch_size=BATCH,
        learning_rate=RATE,
        weight_decay=0.1,
        warmup_steps=1,
        logging_steps=1,
        output_dir="out",
        **settings,
    ).succeeded()
    options = {"lora": {} if tuning == "lora" else None, "decay": 0.1, "warmup": 1} | (reference or {})
    losses, norms, trained = plain_loop(model, ROWS, STEPS, BATCH, RATE, **options)
    assert logged(folder / "out") == pytest.approx(losses, abs=1e-5)
    # Adam would hide a wrong scale of the gradient, which its norm shows.
    assert logged(folder / "out", "grad_norm") == pytest.approx(norms, rel=1e-4)
    trained.save_pretrained(folder / "expected")
    (expected,) = map(load_file, (folder / "expected").glob("*.safetensors"))
    torch.testing.assert_close(final_weights(folder / "out"), expected, atol=1e-5, rtol=0)
    return outcome.output


def fast_line(output):
    """The summary's line that lists the fast paths that are on."""
    return next((line for line in output.splitlines() if line.startswith("fast ")), "")
