"""`zeroloop evaluate` and `generate` answer about images as the model does on each row alone."""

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

from zeroloop.model import generation as answers

NEW_TOKENS = 6


def own_answer(base, final, kind, row, folder):
    """Plain Transformers and PEFT, on the row up to its last answer."""
    inputs = own_inputs(base, kind, row, folder)
    end = int((inputs.pop("labels")[0] != -100).int().diff().eq(1).nonzero()[-1]) + 1
    inputs = {
        name: value[:, :end] if "ids" in name or name == "attention_mask" else value for name, value in inputs.items()
    }
    model = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), final)
    with torch.no_grad():
        output = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
    return AutoTokenizer.from_pretrained(base).decode(output[0, end:], skip_special_tokens=True)


@pytest.mark.parametrize(
    "kind", ["qwen2_5_vl", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("idefics3", "qwen3_vl", "gemma3"))]
)
def test_evaluate_and_generate(tmp_path, tmp_path_factory, kind):
    base, rows = tiny_model(tmp_path_factory.getbasetemp(), kind), mixed_rows(tmp_path)
    write_jsonl(tmp_path / "rows.jsonl", rows)
    short_answers = lambda _: setattr(answers, "NEW_TOKENS", NEW_TOKENS)  # noqa: E731
    trained = run(tmp_path, base, before=short_answers, max_steps=2, eval_dataset="rows.jsonl", show_answers=3)
    trained.succeeded()
    final = shutil.copytree(tmp_path / "out" / "final", tmp_path / "elsewhere")  # its pixel limits must travel with it
    expected = [own_answer(base, final, kind, row, tmp_path) for row in rows]
    assert len(set(expected)) > 1
    assert re.findall(r"^after   (.*)", trained.output, re.M) == [" ".join(each.split()) for each in expected[:3]]
    assert re.search(r"^images  .*1.png, .*2.png$", trained.output, re.M)

    short = ("--max_new_tokens", NEW_TOKENS)
    zeroloop(tmp_path, "evaluate", final, "--dataset", "rows.jsonl", "--output", "scores", *short).succeeded()
    lines = [json.loads(line) for line in (tmp_path / "scores" / "predictions.jsonl").read_text().splitlines()]
    assert [line["prediction"] for line in lines] == expected
    assert [line.get("images", []) for line in lines] == [[str(tmp_path / n) for n in row["images"]] for row in rows]
    loss = json.loads((tmp_path / "scores" / "metrics.json").read_text())["metrics"]["loss"]
    assert loss == pytest.approx(logged(tmp_path / "out", "eval_loss")[-1], abs=1e-5)

    asked = zeroloop(tmp_path, "generate", "out", "--image", "0.png", "--prompt", "What is it?", *short)
    assert expected[0].strip() and expected[0] in asked.succeeded().output
    refused(zeroloop(tmp_path, "generate", "out", "--image", "gone.png", "--prompt", "What?"), "gone.png", "missing")
    refused(zeroloop(tmp_path, "evaluate", "out", "--image_max_pixels", "5000"), "saved with the model")
