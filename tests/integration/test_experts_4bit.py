"""Experts in 4 bits, against a plain loop on weights that bitsandbytes has rounded."""

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import get_peft_model_state_dict
from support.cli import zeroloop
from support.families import FAMILIES
from support.harness import byte_tokenizer, final_weights, logged
from support.reference import encode, plain_loop
from support.runs import BATCH, RATE, ROWS, Job, stop_at
from transformers import AutoConfig, AutoModelForCausalLM

from zeroloop.config import Settings, UserError
from zeroloop.memory.estimate import TrainingLayout, weight_bytes
from zeroloop.model import experts_4bit, inference, loading
from zeroloop.model.inspection import planned_shape, shape_of

STEPS = 3
CPU = torch.device("cpu")
# On CPUs with AVX-512, bitsandbytes dequantizes correctly only rows that are whole blocks of 64.
SIZES = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "hidden_size": 64, "head_dim": 16}
MIXTURES = {
    # Its files have a matrix for each expert, which Transformers stacks as it loads them.
    "qwen3-moe": {"kind": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64} | SIZES,
    "gpt-oss": FAMILIES["gpt-oss"] | SIZES | {"intermediate_size": 64},  # with transposed matrices and biases
}


def rounded_copy(folder, target, with_experts=True):
    """The model in fp32, with the values that its 4-bit weights stand for."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight") or (with_experts and weight.dim() == 3):
            weight.data = dequantize_4bit(*quantize_4bit(weight.data, compress_statistics=True, quant_type="nf4"))
    model.save_pretrained(target)
    byte_tokenizer().save_pretrained(target)
    return target


def load_in_4bit(folder):
    quantization = loading.four_bits(torch.float32, with_experts=True)
    config = AutoConfig.from_pretrained(folder)
    return loading.from_pretrained(str(folder), config, quantization_config=quantization, device_map="cpu")


def test_it_trains_resumes_on_zero3_and_exports_as_a_plain_loop_on_the_rounded_weights(tmp_path, models):
    folder = models(**MIXTURES["qwen3-moe"])
    rounded = rounded_copy(folder, tmp_path / "rounded")
    losses, norms, trained = plain_loop(rounded, ROWS, STEPS, BATCH, RATE, lora={})

    job = Job(tmp_path, folder, quantization_bit=4, max_steps=STEPS)
    job.run(stop_at(2), gradient_checkpointing=True)
    assert "quantize_experts" in job.refused(quantize_experts=False)
    job.run(stage=3, ranks=2)
    assert logged(job.out) == pytest.approx(losses, abs=2e-5)
    assert logged(job.out, "grad_norm") == pytest.approx(norms, rel=1e-3)
    torch.testing.assert_close(final_weights(job.out), get_peft_model_state_dict(trained), atol=5e-5, rtol=0)

    input_ids, _ = encode(byte_tokenizer(), ROWS[0])
    expected = trained(input_ids).logits
    settings = Settings(model_name_or_path=str(folder), quantization_bit=4, quantize_experts=True, precision="fp32")
    in_4bit = inference.load_model(str(job.out / "final"), settings)
    torch.testing.assert_close(in_4bit(input_ids).logits, expected, atol=2e-4, rtol=0)
    zeroloop(tmp_path, "export", "out", "merged", "--merge").succeeded()
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(input_ids).logits, expected, atol=2e-4, rtol=0)


@pytest.mark.slow
def test_experts_without_adapters_pass_the_gradient_on(tmp_path, models):
    folder = models(**MIXTURES["gpt-oss"])
    lora = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"], "target_parameters": None}
    losses, norms, _ = plain_loop(rounded_copy(folder, tmp_path / "rounded"), ROWS, 2, BATCH, RATE, lora=lora)
    job = Job(tmp_path, folder, quantization_bit=4, lora_experts=False, max_steps=2)
    job.run()
    assert logged(job.out) == pytest.approx(losses, abs=2e-5)
    assert logged(job.out, "grad_norm") == pytest.approx(norms, rel=1e-3)


def test_a_run_that_began_with_its_experts_in_16_bits_keeps_them(tmp_path, models):
    """Its identity is that of a run of the first release."""
    folder = models(**MIXTURES["qwen3-moe"])
    rounded = rounded_copy(folder, tmp_path / "rounded", with_experts=False)
    losses, _, _ = plain_loop(rounded, ROWS, 2, BATCH, RATE, lora={})
    job = Job(tmp_path, folder, quantization_bit=4, max_steps=2)
    job.run(stop_at(1), quantize_experts=False)
    assert "quantize_experts" not in job.read("run.json")["identity"]
    job.run()
    assert logged(job.out) == pytest.approx(losses, abs=2e-5)


def test_the_backward_pass_keeps_no_dequantized_matrices(models):
    model = load_in_4bit(models(**MIXTURES["qwen3-moe"]))
    model.enable_input_require_grads()
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: shapes.append(saved.shape) or saved, lambda x: x):
        model(torch.arange(7)[None])
    assert (2 * 7, 2 * 64) in shapes  # the up projection's output
    assert not {(4, 64, 128), (64, 128), (4, 64, 64), (64, 64)} & set(shapes)


@pytest.mark.parametrize("is_random", [False, True])
def test_the_plan_counts_the_bytes_that_are_loaded(tmp_path, models, is_random):
    folder = models(**MIXTURES["qwen3-moe"] | {"moe_intermediate_size": 256})
    config = AutoConfig.from_pretrained(folder)
    quantization = loading.four_bits(torch.float32, with_experts=True)
    model = loading.random_model(config, CPU, False, quantization) if is_random else load_in_4bit(folder)
    assert model(torch.arange(7)[None]).logits.isfinite().all()

    loaded_bytes = sum(weight.nbytes for weight in model.parameters())
    settings = Settings(lora_rank=1, lora_experts=False, quantization_bit=4, quantize_experts=True)
    for shape in (planned_shape(config, settings), shape_of(model)):
        planned_bytes = weight_bytes(shape, TrainingLayout(element_bytes=4, quantized=True))
        assert planned_bytes == pytest.approx(loaded_bytes, rel=0.05)
        assert shape.largest_4bit_experts == 4 * 2 * 256 * 64


def test_experts_that_are_too_large_for_bitsandbytes_are_refused():
    config = AutoConfig.for_model("qwen3_moe", num_hidden_layers=1, num_experts=1024)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    with pytest.raises(UserError, match=r"3,221,225,472 weights in gate_up_proj.*quantize_experts"):
        experts_4bit.prepare_experts(model)
