"""Tiny models, saved as those that are published in bitsandbytes 4-bit."""

import json
import shutil

from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from safetensors.torch import load_file, save_file
from transformers import BitsAndBytesConfig

from support.cli import plain
from support.families import FAMILIES

NF4 = {"quant_type": "nf4", "compress_statistics": True}
# On CPUs with AVX-512, bitsandbytes dequantizes correctly only rows that are whole blocks of 64.
SIZES = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
QWEN3_MOE = FAMILIES["qwen3-moe"] | SIZES | {"moe_intermediate_size": 64}
MIXTRAL = {"kind": "mixtral", "num_local_experts": 4} | SIZES  # its files name the experts and the router differently


def is_linear_in_transformers_4(name):
    return ".layers." in name and "norm" not in name


def is_linear_in_transformers_5(name):
    return ".self_attn." in name and "norm" not in name


def flat(state):
    """With AVX-512, bitsandbytes takes the wrong scales for a matrix whose rows are not whole blocks."""
    state.shape = (state.shape.numel(),)
    return state


def publish(source, folder, is_quantized, skipped=None, blocksize=64):
    """Write `published` in 4 bits, with the scales in another file than their weights, and `dequantized`."""
    weights = {}
    scales = {}
    dequantized = load_file(source / "model.safetensors")
    for name, weight in dequantized.items():
        weights[name] = weight
        if is_quantized(name):
            weights[name], state = quantize_4bit(weight, blocksize=blocksize, **NF4)
            scales |= {f"{name}.{key}": tensor.clone() for key, tensor in state.as_dict(packed=True).items()}
            dequantized[name] = dequantize_4bit(weights[name], flat(state)).view(weight.shape)
    save_file(dequantized, shutil.copytree(source, folder / "dequantized") / "model.safetensors", {"format": "pt"})

    published = shutil.copytree(source, folder / "published", ignore=shutil.ignore_patterns("*.safetensors"))
    files = {"weights.safetensors": weights, "scales.safetensors": scales}
    for file_name, tensors in files.items():
        save_file(tensors, published / file_name, {"format": "pt"})
    weight_map = {key: file_name for file_name, tensors in files.items() for key in tensors}
    (published / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    quantization.llm_int8_skip_modules = skipped
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": quantization.to_dict()}
    (published / "config.json").write_text(json.dumps(config))
    return published


def with_rounded_experts(folder):
    model = plain(folder / "dequantized")
    for weight in model.parameters():
        if weight.dim() == 3:
            weight.data = dequantize_4bit(*quantize_4bit(weight.data, **NF4))
    model.save_pretrained(shutil.copytree(folder / "dequantized", folder / "rounded"))
    return folder / "rounded"
