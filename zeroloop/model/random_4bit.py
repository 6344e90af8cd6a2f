"""Random 4-bit weights, for benchmarks of QLoRA that load no checkpoint."""

import torch
from torch import nn
from transformers import PreTrainedModel

from zeroloop.config.messages import require


def initialize_in_4bit(model: PreTrainedModel, device: torch.device, quant_type: str) -> None:
    """Materialize a model that is on the meta device, and quantize every linear layer but the LM head.

    The linear layers are initialized and quantized one at a time, so their 16-bit weights never all exist at once.
    """
    bitsandbytes = require("bitsandbytes", "4bit", "quantization_bit")
    lm_head = model.get_output_embeddings()
    linears = {
        name: module for name, module in model.named_modules() if type(module) is nn.Linear and module is not lm_head
    }

    # Materialize all the rest first, with the linear layers taken out.
    for name in linears:
        model.set_submodule(name, nn.Identity())
    model.to_empty(device=device)
    for module in model.modules():
        model._init_weights(module)
    model.tie_weights()

    for name, linear in linears.items():
        linear.to_empty(device=device)
        model._init_weights(linear)
        quantized = bitsandbytes.nn.Linear4bit(
            linear.in_features,
            linear.out_features,
            bias=False,
            compute_dtype=linear.weight.dtype,
            quant_type=quant_type,
            device="meta",
        )
        # bitsandbytes quantizes a weight when `to` is called on it.
        weight = bitsandbytes.nn.Params4bit(linear.weight.data, requires_grad=False, quant_type=quant_type)
        quantized.weight = weight.to(device)
        quantized.bias = linear.bias
        del linear.weight  # frees the 16-bit weight
        model.set_submodule(name, quantized)
    model.is_loaded_in_4bit = True  # PEFT reads this to choose the kind of LoRA layer
