"""Help with loading a model: clear errors, sharding under ZeRO-3, and random weights for benchmarks."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from deepspeed.utils import set_z3_leaf_modules
from torch import nn
from transformers import AutoModelForCausalLM

from zeroloop.config.messages import UserError, require


@contextmanager
def explain_failure(name: str, part: str) -> Iterator[None]:
    """Turn the many ways in which Transformers fails to find or read a model into one message."""
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        if "trust_remote_code" in str(error):
            cure = "It brings code of its own: read that, then set trust_remote_code."
        elif Path(name).is_dir():
            cure = "The folder must hold what save_pretrained writes for a causal language model and its tokenizer."
        else:
            cure = (
                "No folder has that name. Check its spelling on the Hugging Face Hub; a gated model needs HF_TOKEN, "
                "and a machine without network needs the model in its cache."
            )
        raise UserError(f"Cannot load the {part} of the model {name}: {reason}. {cure}") from None


def gather_experts_together(model: nn.Module) -> None:
    """Ranks route to different experts, and ZeRO-3 hangs unless all gather the same modules in the same order."""
    blocks = {type(each) for each in model.modules() if isinstance(getattr(each, "experts", None), nn.Module)}
    if blocks:
        set_z3_leaf_modules(model, list(blocks))


def keep_4bit_weights_trainable(model: nn.Module) -> None:
    """On a CPU with AVX-512, bitsandbytes repacks its weights for inference at the first evaluation, for good."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]


def random_model(config: Any, device: torch.device, sharded: bool, quantization: Any, **options: Any) -> Any:
    """A model built on the device from its config alone. In 4 bits, its 16-bit weights never exist all at once."""
    if sharded:
        return AutoModelForCausalLM.from_config(config, **options)
    with torch.device("meta") if quantization else device:
        model = AutoModelForCausalLM.from_config(config, **options)
    if not quantization:
        return model
    bitsandbytes = require("bitsandbytes", "4bit", "quantization_bit")
    head = model.get_output_embeddings()
    linear = {name: each for name, each in model.named_modules() if type(each) is nn.Linear and each is not head}
    for name in linear:
        model.set_submodule(name, nn.Identity())
    model.to_empty(device=device)
    for module in model.modules():
        model._init_weights(module)
    model.tie_weights()
    for name, each in linear.items():
        model._init_weights(each.to_empty(device=device))
        kind = {"quant_type": quantization.bnb_4bit_quant_type}
        packed = bitsandbytes.nn.Linear4bit(
            each.in_features, each.out_features, False, each.weight.dtype, device="meta", **kind
        )
        packed.weight = bitsandbytes.nn.Params4bit(each.weight.data, requires_grad=False, **kind).to(device)
        packed.bias, each.weight = each.bias, None
        model.set_submodule(name, packed)
    model.is_loaded_in_4bit = True  # how PEFT knows which kind of adapter to add
    return model
