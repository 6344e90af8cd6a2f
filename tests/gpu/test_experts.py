"""The routed experts against plain PEFT in fp32, on uneven routing: with torch's grouped matmul, and with our kernels.

The checks run as a script: in bf16 and in 4 bits on a GPU, or in fp32 in Triton's interpreter.
"""

import os
import subprocess
import sys
import tempfile

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from zeroloop.fast.experts import find_experts
from zeroloop.model import loading
from zeroloop.model.experts import dense_matrices, is_4bit, route_adapters
from zeroloop.model.experts_4bit import unpacked_for_peft

NUM_EXPERTS, TOKENS = 9, 333
SIZES = {"vocab_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
BOTH = ["gate_up_proj", "down_proj"]


def config_of(kind, hidden, intermediate):
    sizes = {
        "qwen3_moe": {"num_experts": NUM_EXPERTS, "moe_intermediate_size": intermediate},
        "mixtral": {
            "num_local_experts": NUM_EXPERTS,
            "intermediate_size": intermediate,
            "hidden_act": "gelu_pytorch_tanh",  # as in Gemma 4
        },
        "gpt_oss": {"num_local_experts": NUM_EXPERTS, "intermediate_size": intermediate},
    }
    return AutoConfig.for_model(kind, hidden_size=hidden, num_experts_per_tok=2, **SIZES, **sizes[kind])


def with_adapters(base, rank, projections):
    lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=["q_proj"], target_parameters=projections)
    with unpacked_for_peft(base):
        return get_peft_model(base, lora, autocast_adapter_dtype=False)


def plain_and_routed(config, rank, projections, in_4bit, device, dtype):
    """Two models with the same values in their experts."""
    base = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, parameter in base.named_parameters():
        parameter.data = config.hidden_size**-0.5 * torch.randn_like(parameter)
        # A fifth of the values lie far beyond gpt-oss's clamp. Near it, rounding would decide which have a gradient.
        if name.endswith("gate_up_proj_bias"):
            draws = torch.rand_like(parameter)
            parameter.data += 16.0 * (draws < 0.1) - 16.0 * (draws > 0.9)
    options = {"quantization_config": loading.four_bits(dtype, with_experts=True)} if in_4bit else {}
    with tempfile.TemporaryDirectory() as folder:
        base.save_pretrained(folder)
        loaded = loading.from_pretrained(folder, config, dtype=dtype, device_map={"": device}, **options)
    routed = with_adapters(loaded, rank, projections)
    route_adapters(routed, dropout=0.0)

    plain = with_adapters(base, rank, projections).to(device)
    for name, parameter in routed.named_parameters():
        if "lora_" in name:
            std = config.hidden_size**-0.5 if "lora_A" in name else 0.25 * rank**-0.5
            parameter.data = (std * torch.randn_like(parameter)).to(dtype)
        if ".experts." in name:
            assert is_4bit(parameter) == (in_4bit and name.endswith("_proj")), name
            plain.get_parameter(name).data = dense_matrices(parameter, True, dtype).float()
    return plain, routed


def experts_of(model):
    return model.get_decoder().layers[0].mlp.experts


def output_and_gradients(model, forward, hidden, top_k_index, top_k_weights, grad_output):
    inputs = [tensor.to(model.dtype).requires_grad_() for tensor in (hidden.clone(), top_k_weights.clone())]
    output = forward(inputs[0], top_k_index, inputs[1])
    adapters = [parameter for parameter in experts_of(model).parameters() if parameter.requires_grad]
    return [output, *torch.autograd.grad(output, inputs + adapters, grad_output.to(model.dtype))]


def check(kind, hidden_size, intermediate, rank, projections=BOTH, in_4bit=False):
    on_gpu = not os.environ.get("TRITON_INTERPRET")
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    torch.manual_seed(0)
    config = config_of(kind, hidden_size, intermediate)
    plain, routed = plain_and_routed(config, rank, projections, in_4bit, device, dtype)

    # One expert gets every token, one gets a single token, and four get none, the first and the last among them.
    second = torch.randint(4, 7, (TOKENS,))
    second[0] = 2
    top_k_index = torch.stack([torch.ones_like(second), second], dim=1).to(device)
    hidden, grad_output = torch.randn(2, TOKENS, hidden_size, device=device).to(dtype)
    top_k_weights = torch.rand(TOKENS, 2, device=device).to(dtype)
    arguments = (hidden, top_k_index, top_k_weights, grad_output)

    expected_results = output_and_gradients(plain, experts_of(plain), *arguments)
    (block,) = find_experts(routed)
    for forward in (experts_of(routed), block.run):
        results = output_and_gradients(routed, forward, *arguments)
        errors = [
            ((result.float() - expected).norm() / expected.norm()).item()
            for result, expected in zip(results, expected_results, strict=True)
        ]
        print(kind, rank, in_4bit, " ".join(f"{error:.1e}" for error in errors))
        assert all(error < (0.02 if on_gpu else 1e-5) for error in errors), errors

    output = block.run(hidden.requires_grad_(), top_k_index, top_k_weights).sum()
    output.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="inplace operation"):
        output.backward()


def check_all():
    # The widths fill no whole number of tiles, and the widest takes the activation's kernel more than one block.
    check("qwen3_moe", 320, 200, rank=16)
    check("gpt_oss", 72, 1096, rank=3)
    check("mixtral", 64, 48, rank=72, projections=["down_proj"])
    check("qwen3_moe", 64, 48, rank=16, projections=None)
    if torch.cuda.is_available():
        check("qwen3_moe", 320, 192, rank=16, in_4bit=True)
        check("gpt_oss", 320, 192, rank=16, in_4bit=True)


def test_experts(gpu_environment):
    subprocess.run([sys.executable, __file__], env=gpu_environment, check=True)


@pytest.mark.slow
def test_experts_in_tritons_interpreter():
    pytest.importorskip("triton", minversion="3.8")  # the interpreter of 3.6 fails with NumPy 2.4
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


if __name__ == "__main__":
    check_all()
