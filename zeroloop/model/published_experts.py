"""Loading a mixture of experts that is published in bitsandbytes 4-bit.

Transformers 4 had a linear layer for each expert and for the router, and saved them all in 4 bits. Transformers 5 has
plain parameters there: it fails on those files, and its own keep the experts in 16 bits.

So the weights that belong in no linear layer are dequantized as they are read. Each layer's experts are then stacked,
and under `quantize_experts` they are quantized before the next layer's are read.
"""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import EllipsisType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import BitsAndBytesConfig, PreTrainedModel, modeling_utils

from zeroloop.model.experts import expert_weight_names
from zeroloop.model.experts_4bit import includes_experts, quantizable_weights, quantize

StateDict = dict[str, Any]  # tensors, or safetensors' slices; `value[...]` reads either

QUANT_STATE_KEY = re.compile(r"(?P<weight>.+)\.quant_state\.bitsandbytes__(nf4|fp4)")
SCALE_NAMES = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")  # stored as `weight.absmax`, and so on
EXPERT_KEY = re.compile(r"\.experts\.")


@contextmanager
def reading_4bit_experts(quantization: BitsAndBytesConfig | None) -> Iterator[None]:
    """Call `from_pretrained` inside it. The experts end up in 4 bits if `quantization` includes them."""
    load_state_dict = modeling_utils.convert_and_load_state_dict_in_model

    def load_with_experts(model: PreTrainedModel, state_dict: StateDict, load_config: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if expert_weight_names(model):
                state_dict = with_plain_experts_and_routers(model, state_dict, load_config.dtype)
            if quantization and includes_experts(quantization):
                stack.enter_context(quantizing_on_assignment(model, quantization))
            return load_state_dict(model=model, state_dict=state_dict, load_config=load_config, **kwargs)

    with mock.patch.object(modeling_utils, "convert_and_load_state_dict_in_model", load_with_experts):
        yield


def with_plain_experts_and_routers(model: nn.Module, state_dict: StateDict, dtype: torch.dtype) -> StateDict:
    routers = router_names(model)
    result = dict(state_dict)
    for quant_state_key in filter(None, map(QUANT_STATE_KEY.fullmatch, state_dict)):
        key = quant_state_key["weight"]
        if not EXPERT_KEY.search(key) and not key.endswith(routers):
            continue
        scale_keys = [quant_state_key.string, *(f"{key}.{name}" for name in SCALE_NAMES)]
        scales = {scale_key: result.pop(scale_key) for scale_key in scale_keys if scale_key in result}
        if key in result:  # otherwise it is reported as missing
            result[key] = DequantizedOnRead(result[key], scales, dtype)
    return result


def router_names(model: nn.Module) -> tuple[str, ...]:
    """Such as ".gate.weight". Only the end of the name is the same in the files and in the model."""
    from bitsandbytes.nn import Linear4bit

    names = set()
    for block in model.modules():
        children = dict(block.named_children())
        if "experts" not in children:
            continue
        for name, child in children.items():
            if hasattr(child, "weight") and not isinstance(child, Linear4bit):
                names.add(f".{name}.weight")
    return tuple(names)


@dataclass
class DequantizedOnRead:
    """It stands in the state dict like a slice of a safetensors file, so that no more than a layer is in memory."""

    packed: Any
    scales: StateDict
    dtype: torch.dtype

    def __getitem__(self, everything: EllipsisType) -> Tensor:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        packed = self.packed[...]
        state = QuantState.from_dict({key: scale[...] for key, scale in self.scales.items()}, packed.device)
        shape = state.shape
        state.shape = torch.Size([shape.numel()])  # with AVX-512, bitsandbytes misreads rows that are not whole blocks
        return dequantize_4bit(packed, state).view(shape).to(self.dtype)

    def is_floating_point(self) -> bool:
        return True


@contextmanager
def quantizing_on_assignment(model: nn.Module, quantization: BitsAndBytesConfig) -> Iterator[None]:
    """Transformers quantizes nothing of a checkpoint that is quantized already, so a hook of torch's does."""
    places = set(quantizable_weights(model))

    def quantize_experts(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter:
        if (module, name) not in places:
            return weight
        packed = quantize(weight, quantization)
        packed._is_hf_initialized = True  # type: ignore[attr-defined]  # or Transformers would draw random values
        return packed

    # Its threads would read all layers at once, and so fill the GPU with experts in 16 bits.
    one_weight_at_a_time = mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1")
    with register_module_parameter_registration_hook(quantize_experts), one_weight_at_a_time:  # type: ignore[arg-type]
        yield
