"""Loading a model that is published in bitsandbytes 4-bit. Its files decide which weights are in 4 bits.

Many were saved by Transformers 4, and Transformers 5 fails on two kinds of them:

- Mixtures of experts. Each expert and the router were linear layers in 4 bits, and are now plain parameters. So they
  are dequantized as they are read. Under `quantize_experts`, each layer's stacked experts are then quantized again.
- Image-text models. Their config lists the layers that stay in 16 bits, by names that have changed since. So a layer
  whose weight is not quantized in the files becomes a plain one again.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import EllipsisType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import BitsAndBytesConfig, PreTrainedModel, modeling_utils
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from zeroloop.model.experts_4bit import includes_experts, quantizable_weights, quantize

StateDict = dict[str, Any]  # tensors, or safetensors' slices; `value[...]` reads either

# Beside a 4-bit `weight`, the files hold `weight.absmax` and so on.
SCALE_KEY = re.compile(r"(?P<weight>.+)\.((nested_)?(absmax|quant_map)|quant_state\.bitsandbytes__\w+)")


@contextmanager
def reading_4bit_files(quantization: BitsAndBytesConfig | None) -> Iterator[None]:
    """Call `from_pretrained` inside it. Routed experts end up in 4 bits if `quantization` includes them."""
    load_state_dict = modeling_utils.convert_and_load_state_dict_in_model

    def reconcile_and_load(model: PreTrainedModel, state_dict: StateDict, load_config: Any, **kwargs: Any) -> Any:
        state_dict = reconcile(model, state_dict, load_config.weight_mapping or [], load_config.dtype)
        with quantizing_on_assignment(model, quantization) if includes_experts(quantization) else nullcontext():
            return load_state_dict(model=model, state_dict=state_dict, load_config=load_config, **kwargs)

    with mock.patch.object(modeling_utils, "convert_and_load_state_dict_in_model", reconcile_and_load):
        yield


def reconcile(model: PreTrainedModel, state_dict: StateDict, conversions: list[Any], dtype: torch.dtype) -> StateDict:
    """Dequantize each 4-bit weight whose layer is plain, and make each layer plain whose weight is not in 4 bits.

    It changes the model, and returns the state dict to load into it.
    """
    from bitsandbytes.nn import Linear4bit

    weights, scales = split_off_scales(state_dict)
    result = dict(state_dict)
    for key, name in names_in_model(model, weights, conversions).items():
        module_name, _, parameter_name = name.rpartition(".")
        module = model.get_submodule(module_name)
        takes_4bit = isinstance(module, Linear4bit) and parameter_name == "weight"
        if key in scales and not takes_4bit:
            result[key] = DequantizedOnRead(weights[key], scales[key], dtype)
            for scale_key in scales[key]:
                del result[scale_key]
        if key not in scales and takes_4bit:
            model.set_submodule(module_name, plain_layer(module, dtype))
    return result


def split_off_scales(state_dict: StateDict) -> tuple[StateDict, dict[str, StateDict]]:
    """The weights, and the scales of each that is in 4 bits."""
    weights = {}
    scales: dict[str, StateDict] = {}
    for key, value in state_dict.items():
        if match := SCALE_KEY.fullmatch(key):
            scales.setdefault(match["weight"], {})[key] = value
        else:
            weights[key] = value
    return weights, scales


def names_in_model(model: PreTrainedModel, weights: StateDict, conversions: list[Any]) -> dict[str, str]:
    """For each key of the files that the model loads, the name of the parameter that it goes into."""
    renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
    converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]
    own_weights = model.state_dict()
    names = {}
    for key in weights:
        name, _ = rename_source_key(key, renamings, converters, model.base_model_prefix, own_weights)
        if name in own_weights:
            names[key] = name
        elif key in own_weights:
            names[key] = key
    return names


def plain_layer(layer_in_4bit: Any, dtype: torch.dtype) -> nn.Module:
    """The layer that Transformers replaced, on the meta device."""
    inputs = layer_in_4bit.in_features
    outputs = layer_in_4bit.out_features
    with torch.device("meta"):
        if layer_in_4bit.source_cls is Conv1D:
            return Conv1D(outputs, inputs).to(dtype)
        return nn.Linear(inputs, outputs, bias=layer_in_4bit.bias is not None, dtype=dtype)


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
