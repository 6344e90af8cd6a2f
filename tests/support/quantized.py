"""Tiny base models in each quantized format, each beside a plain twin that holds the same numbers."""

import json
import shutil

import torch
from bitsandbytes.functional import dequantize_4bit
from safetensors.torch import load_file, save_file
from transformers import BitsAndBytesConfig

from support.cli import plain
from support.families import FAMILIES

BLOCK = 16
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def announce(folder, **quantization):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def save_pair(source, folder, quantize, **quantization):
    """Save a quantized model and its plain twin. `quantize(name, weight)` gives the tensors of each, or None."""
    quantized_tensors = {}
    plain_tensors = {}
    for name, weight in load_file(source / "model.safetensors").items():
        stored, plain_tensors[name] = quantize(name, weight) or ({name: weight}, weight)
        quantized_tensors |= stored
    for name, tensors in [("quantized", quantized_tensors), ("plain", plain_tensors)]:
        shutil.copytree(source, folder / name)
        save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
    announce(folder / "quantized", **quantization)


def to_fp8(name, weight):
    if not name.endswith("_proj.weight"):
        return None
    scales = torch.rand(len(weight) // BLOCK, weight.shape[1] // BLOCK) / 100 + 0.01
    scale_of_each = torch.kron(scales, torch.ones(BLOCK, BLOCK))
    values = (weight / scale_of_each).to(torch.float8_e4m3fn)
    return {name: values, f"{name}_scale_inv": scales}, values.float() * scale_of_each


def to_mxfp4(name, weight):
    """Random codes: two in a byte, the low half first, with a power of two for each 32."""
    if not name.endswith("_proj"):
        return None
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
    exponents = torch.randint(-6, -3, codes.shape[:-1])
    values = FP4_VALUES[codes] * 2.0 ** exponents[..., None]
    blocks = codes[..., 0::2] + 16 * codes[..., 1::2]
    stored = {f"{name}_blocks": blocks.byte(), f"{name}_scales": (exponents + 127).byte()}
    return stored, values.flatten(2).mT.contiguous()


def save_fp8(models, folder):
    save_pair(models(), folder, to_fp8, quant_method="fp8", weight_block_size=[BLOCK, BLOCK])


def save_fp8_mixture(models, folder):
    """Each expert's matrix has scales of its own."""
    source = models(**FAMILIES["qwen3-moe"])
    save_pair(source, folder, to_fp8, quant_method="fp8", weight_block_size=[BLOCK, BLOCK])


def save_mxfp4(models, folder):
    source = models(**FAMILIES["gpt-oss"], intermediate_size=32, router_aux_loss_coef=0.0)
    save_pair(source, folder, to_mxfp4, quant_method="mxfp4")


def save_bitsandbytes(models, folder):
    """In FP4 with fp16 matmuls, so that it differs from what `quantization_bit` would make."""
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="fp4", bnb_4bit_compute_dtype=torch.float16)
    source = models(hidden_size=64, intermediate_size=64)  # with AVX-512, bitsandbytes needs rows of whole blocks
    model = plain(source, quantization_config=config, device_map="cpu")
    weights = dict(model.named_parameters())

    def dequantized(name, weight):
        if hasattr(weights[name], "quant_state"):
            return {}, dequantize_4bit(weights[name].data, weights[name].quant_state).contiguous()
        return None

    save_pair(source, folder, dequantized)
    model.save_pretrained(folder / "quantized")
