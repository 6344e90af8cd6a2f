"""`show_answers`, `zeroloop evaluate` and `generate` answer about images as the model does on each row alone."""

import json
import re
import shutil

import pytest
import torch
from peft import PeftModel
from support.cli import refused, zeroloop
from support.harness import logged
from support.images import mixed_rows, own_inputs, run, tiny_model, write_jsonl
from transformers import AutoModelForImageTextToText, AutoTokenizer

from zeroloop.config.terminal import printable
from zeroloop.model import sample_answers

MAX_NEW_TOKENS = 6
SHORT_ANSWERS = ("--max_new_tokens", MAX_NEW_TOKENS)
SLOW_ARCHITECTURES = [pytest.param(name, marks=pytest.mark.slow) for name in ("idefics3", "qwen3_vl", "gemma3")]


def reference_answer(base, adapter, architecture, row, folder):
    """What plain Transformers and PEFT generate from the row, cut off before its last answer."""
    inputs = own_inputs(base, architecture, row, folder)
    is_target = inputs.pop("labels")[0] != -100
    answer_starts = is_target.int().diff().eq(1).nonzero() + 1
    prompt_length = int(answer_starts[-1])
    for name in list(inputs):
        if "ids" in name or name == "attention_mask":  # those of shape (1, tokens)
            inputs[name] = inputs[name][:, :prompt_length]

    model = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), adapter)
    with torch.no_grad():
        output_ids = model.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)
    return AutoTokenizer.from_pretrained(base).decode(output_ids[0, prompt_length:], skip_special_tokens=True)


def shorten_sample_answers(rank):
    sample_answers.MAX_NEW_TOKENS = MAX_NEW_TOKENS


@pytest.mark.parametrize("architecture", ["qwen2_5_vl", *SLOW_ARCHITECTURES])
def test_evaluate_and_generate(tmp_path, tmp_path_factory, architecture):
    base = tiny_model(tmp_path_factory.getbasetemp(), architecture)
    rows = mixed_rows(tmp_path)
    write_jsonl(tmp_path / "rows.jsonl", rows)
    training = run(
        tmp_path, base, before=shorten_sample_answers, max_steps=2, eval_dataset="rows.jsonl", show_answers=3
    )
    training.succeeded()
    final = shutil.copytree(tmp_path / "out" / "final", tmp_path / "elsewhere")  # its pixel limits must travel with it
    expected = [reference_answer(base, final, architecture, row, tmp_path) for row in rows]
    assert len(set(expected)) > 1

    shown_answers = re.findall(r"^after   (.*)", training.output, re.MULTILINE)
    assert shown_answers == [printable(" ".join(answer.split())) for answer in expected[:3]]
    assert re.search(r"^images  .*1.png, .*2.png$", training.output, re.MULTILINE)

    zeroloop(tmp_path, "evaluate", final, "--dataset", "rows.jsonl", "--output", "scores", *SHORT_ANSWERS).succeeded()
    lines = [json.loads(line) for line in (tmp_path / "scores" / "predictions.jsonl").read_text().splitlines()]
    assert [line["prediction"] for line in lines] == expected
    image_paths = [[str(tmp_path / name) for name in row["images"]] for row in rows]
    assert [line.get("images", []) for line in lines] == image_paths
    loss = json.loads((tmp_path / "scores" / "metrics.json").read_text())["metrics"]["loss"]
    assert loss == pytest.approx(logged(tmp_path / "out", "eval_loss")[-1], abs=1e-5)

    outcome = zeroloop(tmp_path, "generate", "out", "--image", "0.png", "--prompt", "What is it?", *SHORT_ANSWERS)
    assert expected[0].strip()
    assert expected[0] in outcome.succeeded().output

    refused(zeroloop(tmp_path, "generate", "out", "--image", "gone.png", "--prompt", "What?"), "gone.png", "missing")
    refused(zeroloop(tmp_path, "evaluate", "out", "--image_max_pixels", "5000"), "saved with the model")
