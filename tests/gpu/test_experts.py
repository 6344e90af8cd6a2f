"""The experts in bf16 and in 4 bits, with adapters, against plain PEFT in fp32, on uneven routing."""

import subprocess
import sys
import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from zeroloop.model import loading
from zeroloop.model.experts import dense_matrices, is_4bit, route_adapters
from zeroloop.model.experts_4bit import unpacked_for_peft

NUM_EXPERTS, TOKENS, HIDDEN = 8, 333, 64
SIZES = {"vocab_size": 64, "hidden_size": HIDDEN, "num_hidden_layers": 1, "num_experts_per_tok": 2}
FAMILIES = {
    "qwen3_moe": {"num_experts": NUM_EXPERTS, "moe_intermediate_size": 48},
    "gpt_oss": {"num_local_experts": NUM_EXPERTS, "intermediate_size": 48},
}


def output_and_gradients(model, hidden, top_k_index, top_k_weights, grad_output):
    experts = model.get_decoder().layers[0].mlp.experts
    inputs = [tensor.to(model.dtype).requires_grad_() for tensor in (hidden.clone(), top_k_weights.clone())]
    output = experts(inputs[0], top_k_index, inputs[1])
    adapters = [parameter for parameter in experts.parameters() if parameter.requires_grad]
    return [output, *torch.autograd.grad(output, inputs + adapters, grad_output.to(model.dtype))]


def with_adapters(base, rank):
    lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=[], target_parameters=["gate_up_proj", "down_proj"])
    with unpacked_for_peft(base):
        return get_peft_model(base, lora, autocast_adapter_dtype=False)


def plain_and_routed(kind, rank, in_4bit, device):
    """Two models with the same values in their experts."""
    config = AutoConfig.for_model(kind, **SIZES, **FAMILIES[kind])
    base = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for parameter in base.parameters():
        parameter.data = 0.05 * torch.randn_like(parameter)
    options = {"quantization_config": loading.four_bits(torch.bfloat16, with_experts=True)} if in_4bit else {}
    with tempfile.TemporaryDirectory() as folder:
        base.save_pretrained(folder)
        loaded = loading.from_pretrained(folder, config, dtype=torch.bfloat16, device_map={"": device}, **options)
    routed = with_adapters(loaded, rank)
    route_adapters(routed, dropout=0.0)

    plain = with_adapters(base, rank).to(device)
    for name, parameter in routed.named_parameters():
        if "lora_" in name:
            parameter.data = (0.05 * torch.randn_like(parameter)).bfloat16()
        if ".experts." in name:
            assert is_4bit(parameter) == (in_4bit and name.endswith("_proj")), name
            plain.get_parameter(name).data = dense_matrices(parameter, True, torch.bfloat16).float()
    return plain, routed


def check(kind, rank, in_4bit, device):
    torch.manual_seed(0)
    plain, routed = plain_and_routed(kind, rank, in_4bit, device)

    # One expert gets every token, one gets a single token, and three get none.
    second = torch.randint(4, 7, (TOKENS,))
    second[0] = 2
    top_k_index = torch.stack([torch.ones_like(second), second], dim=1).to(device)
    hidden, grad_output = torch.randn(2, TOKENS, HIDDEN, device=device).bfloat16()
    top_k_weights = torch.rand(TOKENS, 2, device=device).bfloat16()
    arguments = (hidden, top_k_index, top_k_weights, grad_output)
    results = output_and_gradients(routed, *arguments)
    for result, expected in zip(results, output_and_gradients(plain, *arguments), strict=True):
        error = (result.float() - expected).norm() / expected.norm()
        assert error < 0.02, (kind, rank, in_4bit, tuple(result.shape), error)


def test_grouped_matmul_on_uneven_routing(gpu_environment):
    result = subprocess.run([sys.executable, __file__, "cuda"], env=gpu_environment, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr[-3000:]


if __name__ == "__main__":
    for kind in FAMILIES:
        for rank, in_4bit in ((3, False), (16, False), (16, True)):
            check(kind, rank, in_4bit, device=sys.argv[1])
