"""A base model that is published quantized trains and exports like the plain model that holds the same numbers."""

import json
import shutil

import pytest
import torch
from support.cards import run_code_of_card
from support.cli import logits, plain, zeroloop
from support.harness import logged
from support.quantized import BLOCK, announce, save_bitsandbytes, save_fp8, save_fp8_mixture, save_mxfp4, to_fp8
from support.reference import plain_loop
from support.runs import BATCH, ROWS, Job, assert_identical, stop_at
from torch.testing import assert_close
from transformers import BitsAndBytesConfig

import model_setup
from zeroloop.config import Settings, UserError
from zeroloop.model.loading import keep_4bit_weights_trainable
from zeroloop.model.quantized_checkpoints import dequantize_fp8

slow = pytest.mark.slow

STEPS = 2
RATE = 1e-3


@pytest.mark.parametrize(
    ("save", "settings"),
    [
        (save_bitsandbytes, {"quantization_bit": 4}),
        (save_fp8, {}),
        pytest.param(save_bitsandbytes, {}, marks=slow),
        pytest.param(save_fp8_mixture, {}, marks=slow),
        pytest.param(save_mxfp4, {"stage": 3, "ranks": 2}, marks=slow),
    ],
)
def test_lora_trains_and_merges_as_on_the_dequantized_model(tmp_path, models, save, settings):
    torch.manual_seed(0)
    save(models, tmp_path)
    losses, _, reference = plain_loop(tmp_path / "plain", ROWS, STEPS, BATCH, RATE, lora={})
    expected = logits(reference.eval())

    job = Job(tmp_path, tmp_path / "quantized", max_steps=STEPS, learning_rate=RATE, **settings)
    job.run()
    assert logged(job.out) == pytest.approx(losses, abs=2e-5)
    zeroloop(tmp_path, "export", "out", "merged", "--merge").succeeded()
    assert "quantization_config" not in json.loads((tmp_path / "merged" / "config.json").read_text())
    assert_close(logits(plain(tmp_path / "merged")), expected, atol=1e-3, rtol=0)

    by_the_card = run_code_of_card(job.out / "final")["model"]
    keep_4bit_weights_trainable(by_the_card)
    assert_close(logits(by_the_card), expected, atol=0.01, rtol=0)  # the 4-bit one multiplies in fp16
    if "ranks" in settings:
        job.run(stop_at(1), output_dir="resumed")
        job.run(output_dir="resumed")
        assert_identical(tmp_path / "resumed", job.out)


def test_a_4bit_model_exports_dequantized_also_if_its_rows_are_not_whole_blocks(tmp_path, models):
    model = plain(models(), quantization_config=BitsAndBytesConfig(load_in_4bit=True), device_map="cpu")
    model.save_pretrained(shutil.copytree(models(), tmp_path / "quantized"))
    zeroloop(tmp_path, "export", "quantized", "plain").succeeded()

    weight = model.model.layers[0].mlp.down_proj.weight  # (32, 48)
    codes = torch.stack([weight.data >> 4, weight.data & 15], dim=-1).view(-1, 64).long()
    expected = weight.quant_state.code[codes] * weight.quant_state.absmax[:, None]
    assert_close(plain(tmp_path / "plain").model.layers[0].mlp.down_proj.weight, expected.view(32, 48))


def test_weights_that_transformers_does_not_load_are_dequantized_too():
    stored, expected = to_fp8("mtp.q_proj.weight", torch.randn(2 * BLOCK, 3 * BLOCK))
    norm = {"mtp.norm.weight": torch.randn(BLOCK)}
    assert_close(dequantize_fp8(stored | norm, torch.float32), {"mtp.q_proj.weight": expected} | norm)


@pytest.mark.parametrize(
    ("quantization", "values", "phrase"),
    [
        ({"quant_method": "gptq", "bits": 4}, {}, "quantized in gptq, which cannot be trained"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, {}, "8-bit, which cannot be trained"),
        (
            {"quant_method": "bitsandbytes", "load_in_4bit": True},
            {"finetuning_type": "full"},
            "finetuning_type to lora",
        ),
        ({"quant_method": "mxfp4"}, {"finetuning_type": "full"}, "finetuning_type to lora"),
        ({"quant_method": "fp8"}, {"quantization_bit": 4}, "Drop quantization_bit"),
    ],
)
def test_what_cannot_train_is_refused_from_the_config_alone(tmp_path, models, quantization, values, phrase):
    shutil.copy(models() / "config.json", tmp_path)
    announce(tmp_path, **quantization)
    with pytest.raises(UserError, match=phrase):
        model_setup.load_config(Settings().with_values(model_name_or_path=str(tmp_path), **values))
