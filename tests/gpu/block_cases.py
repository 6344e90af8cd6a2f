"""The paths of architectures without fused layers, in bf16 against fp32. test_blocks.py runs each in its own process:

    PYTHONPATH=.:tests python tests/gpu/block_cases.py NAME FOLDER

Without a GPU the cases that train are a rehearsal, with fused blocks but no kernels.
"""

import copy
import re
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from unittest import mock

import torch
from gpu.fast_path_cases import HAS_GPU, relative_error, run, run_named_case
from support.equivalence import fast_line
from support.families import FAMILIES
from support.harness import save_tiny_model, write_ds_config
from transformers import AutoConfig, AutoModelForCausalLM

from zeroloop.fast import delta_net
from zeroloop.memory import search
from zeroloop.model import attention, recurrent, tiled_attention
from zeroloop.model.attention import Packing
from zeroloop.model.recomputation import MemoryPlan

DEVICE = "cuda" if HAS_GPU else "cpu"
LENGTHS = [1, 63, 64, 65, 3, 700, 129]  # around the kernels' tiles of 64
SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.04}
DELTA_NET = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
GEMMA4 = {"head_dim": 256, "global_head_dim": 512, "final_logit_softcapping": 30.0}
# Every token goes to every expert, or else rounding would change the routing and hide any other error.
CHANGES = {
    "qwen3.5": DELTA_NET,
    "qwen3-moe": {"num_experts_per_tok": 4},
    "gemma4-e2b": GEMMA4 | {"hidden_size_per_layer_input": 64},
    "gemma4-26b-a4b": GEMMA4 | {"top_k_experts": 4},
    "gpt-oss": {"num_experts_per_tok": 4},
}


def packing_of(lengths):
    cu_seqlens = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=DEVICE)
    return Packing(cu_seqlens, max(lengths), lengths)


def output_and_gradients(output, inputs, grad_output):
    gradients = torch.autograd.grad(output, list(inputs.values()), grad_output.to(output.dtype))
    return {"output": output, **dict(zip(inputs, gradients, strict=True))}


def assert_close(results, expected, tolerance):
    errors = {name: relative_error(results[name].float(), expected[name]) for name in expected}
    print(", ".join(f"{name} {error:.1e}" for name, error in errors.items()))
    assert all(error < tolerance for error in errors.values()), errors


def delta_net_kernels():
    """Against Transformers' own scan on each sequence, with heads that forget at once and heads that hardly forget."""
    torch.manual_seed(0)
    config = FAMILIES["qwen3.5"] | SIZES | DELTA_NET | {"num_hidden_layers": 2, "vocab_size": 64}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(config.pop("kind"), **config))
    recurrent.keep_transformers_off_fla(model)
    module = model.model.layers[0].linear_attn
    module.A_log.data = torch.linspace(-7, 2, len(module.A_log))
    module.conv1d.weight.data.normal_(std=0.5)
    module.norm.weight.data.normal_(mean=1, std=0.2)
    module.to(DEVICE, torch.bfloat16)
    exact = copy.deepcopy(module).float()
    x, grad_output = torch.randn(2, 1, sum(LENGTHS), SIZES["hidden_size"], device=DEVICE).bfloat16()

    exact_x = x.float().requires_grad_()
    output = torch.cat([exact(sequence) for sequence in exact_x.split(LENGTHS, 1)], 1)
    expected = output_and_gradients(output, {"x": exact_x, **dict(exact.named_parameters())}, grad_output)
    # A CUDA graph knows no lengths, and has empty sequences and spare chunks.
    for packing in (packing_of(LENGTHS), replace(packing_of([*LENGTHS, 0, 0]), lengths=None)):
        with attention.packed(packing):
            output = delta_net.DeltaNetForward(module).forward(None, x.requires_grad_())
        results = output_and_gradients(output, {"x": x, **dict(module.named_parameters())}, grad_output)
        assert_close(results, expected, 0.03)


def attention_in_fp32(query, key, value, sinks, window, scale):
    """With one mask over all tokens."""
    position = torch.arange(len(query), device=DEVICE)
    sequence = torch.repeat_interleave(torch.tensor(LENGTHS, device=DEVICE))
    distance = position[:, None] - position
    visible = (sequence[:, None] == sequence) & (distance >= 0) & (distance < (window or len(query)))
    group = query.shape[1] // key.shape[1]
    scores = scale * torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(group, 1))
    scores = scores.masked_fill(~visible, -torch.inf)
    log_denominator = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        log_denominator = torch.logaddexp(log_denominator, sinks[:, None, None])
    return torch.einsum("hqk,khd->qhd", (scores - log_denominator).exp(), value.repeat_interleave(group, 1))


def compare_attention(head_dim, window, with_sinks):
    """The scores have a standard deviation of 4, so that a few keys, or the sink, take most of each softmax."""
    torch.manual_seed(0)
    tokens, heads, kv_heads = sum(LENGTHS), 8, 2
    scale = 4 * head_dim**-0.5
    shapes = {"query": (tokens, heads, head_dim), "key": (tokens, kv_heads, head_dim)}
    shapes["value"] = shapes["key"]
    inputs = {name: torch.randn(shape, device=DEVICE) for name, shape in shapes.items()}
    if with_sinks:
        inputs["sinks"] = torch.linspace(-2, 12, heads, device=DEVICE)
    inputs = {name: tensor.bfloat16().requires_grad_() for name, tensor in inputs.items()}
    exact = {name: tensor.detach().float().requires_grad_() for name, tensor in inputs.items()}
    grad_output = torch.randn(shapes["query"], device=DEVICE).bfloat16()

    output = attention_in_fp32(**{"sinks": None} | exact, window=window, scale=scale)
    expected = output_and_gradients(output, exact, grad_output)
    attend = attention.attend_with_sinks if with_sinks else attention.attend
    output = attend(**inputs, packing=packing_of(LENGTHS), window=window, scale=scale)
    assert_close(output_and_gradients(output, inputs, grad_output), expected, 0.03)


def attention_with_sinks():
    for window in (None, 128):
        compare_attention(64, window, with_sinks=True)


def attention_with_wide_heads():
    tiled_attention.MAX_TILE_QUERIES = 200
    for window in (None, 128):
        compare_attention(512, window, with_sinks=False)


def save_model(family, **changes):
    save_tiny_model("model", **FAMILIES[family] | SIZES | CHANGES[family] | changes)
    model = AutoModelForCausalLM.from_pretrained("model", dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        # Gemma 4 leaves the scaling of its scores to these weights. Without it, rounding alone changes every gradient.
        if family.startswith("gemma4") and name.endswith("k_norm.weight"):
            weight.data /= len(weight) ** 0.5
    model.save_pretrained("model")


def training(family, tuning, **settings):
    """Through train.py, the fast paths' first gradient is as near to fp32 as that of the model's own modules."""
    save_model(family)
    shared = {"finetuning_type": tuning, "max_steps": 3, "eval_steps": 3, "lora_dropout": 0.0, "learning_rate": 2e-4}
    fast = run("fast", micro_batch_tokens=300, **shared, **settings)
    plain = run("plain", fast_paths=False, **shared)
    exact = run("exact", fast_paths=False, precision="fp32", **shared)

    paths = fast_line(fast.output)
    print(paths)
    assert "fused blocks" in paths, fast.output
    assert ("kernels" in paths) == HAS_GPU, fast.output
    assert ("delta nets" in paths) == (HAS_GPU and family == "qwen3.5"), fast.output
    has_experts = family in ("qwen3-moe", "gemma4-26b-a4b", "gpt-oss")
    assert ("experts" in paths) == (HAS_GPU and has_experts and tuning == "lora"), fast.output
    gets_graphs = HAS_GPU and tuning == "lora" and not family.startswith("gemma4")
    assert ("CUDA graphs" in paths) == gets_graphs, fast.output
    assert (fast.replays > 6) == gets_graphs, fast.output  # the trial and the heaviest micro-batch make three
    fast_error = relative_error(fast.gradient, exact.gradient)
    plain_error = relative_error(plain.gradient, exact.gradient)
    print(f"gradient from fp32: {fast_error:.1e} beside the plain path's {plain_error:.1e}")
    assert fast_error <= 1.25 * plain_error
    # Weights in bf16 round their first updates, so the later losses are compared with the plain path's, not fp32's.
    print(f"losses: {fast.losses.tolist()} beside {plain.losses.tolist()}, and in fp32 {exact.losses.tolist()}")
    assert relative_error(fast.losses, plain.losses) < 0.002
    assert relative_error(fast.eval_losses, plain.eval_losses) < 0.002


def dropout_under_graphs():
    """The trial admits it, which shows that a replay draws its masks from the seed, as an eager pass does."""
    save_model("qwen3.5")
    settings = {"finetuning_type": "lora", "max_steps": 3, "eval_steps": 3, "lora_dropout": 0.3, "learning_rate": 2e-4}
    graphs = run("graphs", **settings)
    plain = run("plain", fast_paths=False, **settings)
    assert ("CUDA graphs" in fast_line(graphs.output)) == HAS_GPU, graphs.output
    assert relative_error(graphs.eval_losses, plain.eval_losses) < 0.005
    recomputed = run("recomputed", gradient_checkpointing=True, **settings)
    assert ("the same dropout masks again" in recomputed.output) == HAS_GPU, recomputed.output


def training_on_stage_3(family, tuning, offload=False, **settings):
    """The same blocks and kernels run as on stage 1, on weights that another stream gathers meanwhile."""
    # Twice the layers, so that each slot is overwritten between a layer's two passes.
    layer_types = FAMILIES[family].get("layer_types", ["full_attention"] * 2)
    save_model(family, num_hidden_layers=2 * len(layer_types), layer_types=2 * layer_types)
    settings |= {"finetuning_type": tuning, "max_steps": 3, "eval_steps": 3, "lora_dropout": 0.0}
    settings |= {"learning_rate": 2e-4, "micro_batch_tokens": 300}
    stage_1 = run("stage-1", **settings)
    stage_3 = run("stage-3", deepspeed=write_ds_config(Path(), 3, offload), **settings)

    blocks = [re.findall(r"fused blocks \(.*?\)", fast_line(result.output)) for result in (stage_1, stage_3)]
    print(blocks[1])
    assert blocks[0] and blocks[1] == blocks[0], stage_3.output
    assert ("kernels" in fast_line(stage_3.output)) == HAS_GPU, stage_3.output
    print(f"gradient norms: {stage_3.grad_norms.tolist()} beside {stage_1.grad_norms.tolist()}")
    assert relative_error(stage_3.grad_norms, stage_1.grad_norms) < 0.02
    assert relative_error(stage_3.losses, stage_1.losses) < 0.002
    assert relative_error(stage_3.eval_losses, stage_1.eval_losses) < 0.002


def inputs_on_the_host(family, stage):
    """The same passes as with the inputs kept on the GPU, so only the order of atomic sums may differ."""
    layer_types = 2 * FAMILIES[family]["layer_types"]
    save_model(family, num_hidden_layers=len(layer_types), layer_types=layer_types)
    settings = {"max_steps": 3, "eval_steps": 3, "micro_batch_tokens": 300, "gradient_checkpointing": True}
    settings["deepspeed"] = write_ds_config(Path(), stage)
    kept = run("kept", **settings)
    plan = MemoryPlan(0, recomputed_layers=len(layer_types), offload_inputs=True)
    with mock.patch.object(search, "candidate_plans", lambda *_: iter([plan])):
        offloaded = run("offloaded", **settings)
    assert "inputs on the host" in offloaded.output, offloaded.output
    print(f"gradient norms: {offloaded.grad_norms.tolist()} beside {kept.grad_norms.tolist()}")
    assert relative_error(offloaded.grad_norms, kept.grad_norms) < 0.005
    assert relative_error(offloaded.eval_losses, kept.eval_losses) < 0.001


CASES = {case.__name__: case for case in (delta_net_kernels, attention_with_sinks, attention_with_wide_heads)}
CASES |= {f"{family}-lora": partial(training, family, "lora") for family in CHANGES}
CASES["qwen3.5-full-recomputed"] = partial(training, "qwen3.5", "full", gradient_checkpointing=True)
CASES |= {
    f"{family}-lora-recomputed": partial(training, family, "lora", gradient_checkpointing=True)
    for family in ("qwen3.5", "qwen3-moe", "gpt-oss")
}
CASES["dropout-under-graphs"] = dropout_under_graphs
CASES["qwen3.5-inputs-on-the-host"] = partial(inputs_on_the_host, "qwen3.5", stage=1)
CASES["zero3-gemma4-e2b-inputs-on-the-host"] = partial(inputs_on_the_host, "gemma4-e2b", stage=3)
CASES["gpt-oss-full"] = partial(training, "gpt-oss", "full")
CASES["zero3-qwen3.5-lora-offload"] = partial(training_on_stage_3, "qwen3.5", "lora", offload=True)
CASES["zero3-qwen3-moe-4bit"] = partial(training_on_stage_3, "qwen3-moe", "lora", quantization_bit=4)
CASES["zero3-gemma4-e2b-recomputed"] = partial(training_on_stage_3, "gemma4-e2b", "lora", gradient_checkpointing=True)
CASES["zero3-gpt-oss-full"] = partial(training_on_stage_3, "gpt-oss", "full")

if __name__ == "__main__":
    run_named_case(CASES)
