"""The experts' adapters through torch's grouped matmul in bf16, against plain PEFT in fp32, on uneven routing."""

import copy
import subprocess
import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from zeroloop.model.experts import route_adapters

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


def check(kind, rank, device):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES, **FAMILIES[kind])
    base = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=[], target_parameters=["gate_up_proj", "down_proj"])
    plain = get_peft_model(base, lora).to(device)
    for parameter in plain.parameters():
        parameter.data = (0.05 * torch.randn_like(parameter)).bfloat16().float()
    routed = copy.deepcopy(plain).bfloat16()
    route_adapters(routed, dropout=0.0)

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
        assert error < 0.02, (kind, rank, tuple(result.shape), error)


def test_grouped_matmul_on_uneven_routing(gpu_environment):
    result = subprocess.run([sys.executable, __file__, "cuda"], env=gpu_environment, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr[-3000:]


if __name__ == "__main__":
    for kind in FAMILIES:
        for rank in (3, 16):
            check(kind, rank, device=sys.argv[1])
