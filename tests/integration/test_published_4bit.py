"""Mixtures and image-text models that are published in bitsandbytes 4-bit, against the same numbers in fp32."""

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from safetensors.torch import load_file
from support import images
from support.cli import logits, plain, zeroloop
from support.harness import logged
from support.published import (
    MIXTRAL,
    QWEN3_MOE,
    SIZES,
    is_linear_in_transformers_4,
    is_linear_in_transformers_5,
    publish,
    with_rounded_experts,
)
from support.reference import plain_loop
from support.runs import BATCH, ROWS, Job, stop_at
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForImageTextToText

from zeroloop.config import Settings
from zeroloop.model import inference, loading, published_4bit

STEPS = 2
RATE = 1e-3


def load(published, dtype=torch.float32):
    options = {"quantization_config": loading.four_bits(dtype, with_experts=True), "dtype": dtype, "device_map": "cpu"}
    return loading.from_pretrained(str(published), AutoConfig.from_pretrained(published), **options)


@pytest.mark.parametrize(
    ("family", "is_quantized"),
    [
        (QWEN3_MOE, is_linear_in_transformers_4),
        pytest.param(MIXTRAL, is_linear_in_transformers_4, marks=pytest.mark.slow),
        pytest.param(QWEN3_MOE, is_linear_in_transformers_5, marks=pytest.mark.slow),
    ],
    ids=["qwen3-moe", "mixtral", "experts in 16 bits"],
)
def test_it_trains_resumes_on_zero3_and_merges_with_its_experts_in_4_bits(tmp_path, models, family, is_quantized):
    published = publish(models(**family), tmp_path, is_quantized)
    losses, norms, trained = plain_loop(with_rounded_experts(tmp_path), ROWS, STEPS, BATCH, RATE, lora={})
    expected = logits(trained.eval())

    job = Job(tmp_path, published, max_steps=STEPS, learning_rate=RATE)
    job.run(stop_at(1))
    job.run(stage=3, ranks=2)
    assert job.read("run.json")["identity"]["quantize_experts"]
    assert logged(job.out) == pytest.approx(losses, abs=2e-5)
    assert logged(job.out, "grad_norm") == pytest.approx(norms, rel=1e-3)
    assert "--merge" in (job.out / "final/README.md").read_text()

    settings = Settings(model_name_or_path=str(published), quantize_experts=True, precision="fp32")
    assert_close(logits(inference.load_model(str(job.out / "final"), settings)), expected, atol=2e-4, rtol=0)
    zeroloop(tmp_path, "export", "out", "merged", "--merge").succeeded()
    assert_close(logits(plain(tmp_path / "merged")), expected, atol=2e-4, rtol=0)


def test_a_run_that_began_with_its_experts_in_16_bits_keeps_them(tmp_path, models):
    """Its identity is that of a run of the first release."""
    published = publish(models(**QWEN3_MOE), tmp_path, is_linear_in_transformers_5)
    losses, _, _ = plain_loop(tmp_path / "dequantized", ROWS, STEPS, BATCH, RATE, lora={})
    job = Job(tmp_path, published, max_steps=STEPS, learning_rate=RATE)
    job.run(stop_at(1), quantize_experts=False)
    job.run()
    assert "quantize_experts" not in job.read("run.json")["identity"]
    assert logged(job.out) == pytest.approx(losses, abs=2e-5)


def test_alone_it_exports_with_the_published_numbers(tmp_path, models):
    publish(models(**QWEN3_MOE), tmp_path, is_linear_in_transformers_4)
    zeroloop(tmp_path, "export", "published", "exported").succeeded()
    exported = load_file(tmp_path / "exported/model.safetensors")
    assert_close(exported, load_file(tmp_path / "dequantized/model.safetensors"), atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_quantizing_nf4_again_moves_the_weights_by_under_a_percent(tmp_path, models, dtype):
    model = load(publish(models(**QWEN3_MOE), tmp_path, is_linear_in_transformers_4), dtype)
    expected = plain(tmp_path / "dequantized").model.layers[0].mlp
    mlp = model.model.layers[0].mlp
    assert_close(mlp.gate.weight, expected.gate.weight.to(dtype))
    packed = mlp.experts.gate_up_proj
    assert packed.nbytes == expected.experts.gate_up_proj.numel() // 2
    error = dequantize_4bit(packed.data, packed.quant_state) - expected.experts.gate_up_proj
    assert error.norm() < 0.01 * expected.experts.gate_up_proj.norm()


def test_only_one_weight_of_the_experts_is_ever_dequantized(tmp_path, models, monkeypatch):
    published = publish(models(**QWEN3_MOE), tmp_path, lambda name: ".experts." in name or "_proj" in name)
    monkeypatch.delenv("HF_DEACTIVATE_ASYNC_LOAD")  # conftest.py sets it, and here the loader must do so itself
    read = published_4bit.DequantizedOnRead.__getitem__
    quantize = published_4bit.quantize
    events = []
    monkeypatch.setattr(published_4bit.DequantizedOnRead, "__getitem__", lambda *a: events.append("r") or read(*a))
    monkeypatch.setattr(published_4bit, "quantize", lambda *a: events.append("Q") or quantize(*a))
    load(published)
    down_proj, gate_up_proj = 4 * "r" + "Q", 8 * "r" + "Q"
    assert "".join(events) == 2 * (down_proj + gate_up_proj)


def test_transformers_alone_still_cannot_load_it(tmp_path, models):
    """When it can, the dequantizing in published_4bit.py can go."""
    published = publish(models(**QWEN3_MOE), tmp_path, is_linear_in_transformers_4)
    with pytest.raises((RuntimeError, AssertionError)):  # which, and when, depends on its version
        logits(plain(published, device_map="cpu"))


TOWER = ["lm_head", "multi_modal_projector", "vision_tower"]
SKIPPED_BY_OLD_NAMES = {
    "gemma3": [*TOWER, "language_model.model.layers.0.mlp"],
    "mistral3": [*TOWER, "language_model.model.layers.0.mlp"],
    "qwen2_5_vl": ["lm_head", "visual", "model.layers.0.mlp"],
}


def publish_with_skipped_layers(source, folder, skipped):
    """With AVX-512, bitsandbytes multiplies correctly only rows that are whole blocks. Those of down_proj are not."""

    def is_quantized(name):
        return name.endswith("_proj.weight") and "down_proj" not in name and not name.startswith(tuple(skipped))

    return publish(source, folder, is_quantized, [*skipped, "down_proj"], blocksize=32)


@pytest.mark.parametrize("kind", SKIPPED_BY_OLD_NAMES)
def test_layers_that_the_config_skips_by_their_old_names_stay_plain(tmp_path, kind):
    published = publish_with_skipped_layers(images.tiny_model(tmp_path, kind), tmp_path, SKIPPED_BY_OLD_NAMES[kind])
    model = load(published, torch.bfloat16)
    assert model.get_decoder().layers[0].self_attn.q_proj.weight.dtype == torch.uint8
    assert type(model.get_decoder().layers[0].mlp.up_proj) is torch.nn.Linear
    expected = dict(AutoModelForImageTextToText.from_pretrained(tmp_path / "dequantized").named_parameters())
    for name, weight in model.named_parameters():
        if weight.dtype != torch.uint8:
            assert_close(weight, expected[name].bfloat16(), atol=0, rtol=0)

    zeroloop(tmp_path, "export", "published", "exported").succeeded()
    exported = load_file(tmp_path / "exported/model.safetensors")
    assert_close(exported, load_file(tmp_path / "dequantized/model.safetensors"), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "stage"), [("gemma3", 1), ("mistral3", 3), ("qwen2_5_vl", 1)])
def test_such_a_model_trains_on_images_like_a_plain_loop(tmp_path, kind, stage):
    published = publish_with_skipped_layers(images.tiny_model(tmp_path, kind), tmp_path, SKIPPED_BY_OLD_NAMES[kind])
    rows = images.mixed_rows(tmp_path)
    images.write_jsonl(tmp_path / "rows.jsonl", rows)
    images.run(tmp_path, published, stage=stage).succeeded()
    dequantized = tmp_path / "dequantized"
    inputs = [images.own_inputs(dequantized, kind, row, tmp_path) for row in rows]
    losses, _, _ = images.plain_loop(
        dequantized, inputs, images.STEPS, images.BATCH, images.RATE, lora=True, tower=False, projector=False
    )
    assert logged(tmp_path / "out") == pytest.approx(losses, abs=2e-5)


@pytest.mark.parametrize(
    ("family", "quantized", "skipped"),
    [
        (SIZES, "_proj.weight", ["lm_head", "model.layers.0"]),
        ({"kind": "gpt2", "hidden_size": 64}, "no weight", ["lm_head"]),
    ],
    ids=["it skips a 4-bit layer", "it omits a plain Conv1D"],
)
def test_the_files_overrule_the_configs_list(tmp_path, models, family, quantized, skipped):
    published = publish(models(**family), tmp_path, lambda name: name.endswith(quantized), skipped)
    assert_close(logits(load(published)), logits(plain(tmp_path / "dequantized")), atol=1e-5, rtol=0)
