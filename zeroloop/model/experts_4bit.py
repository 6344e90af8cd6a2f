"""Routed experts in 4 bits. Transformers quantizes only linear layers, and most of a mixture's weights are in none.

Each 3-D parameter of the experts becomes one packed parameter of bitsandbytes, under the same name. `routed_forward` in
experts.py dequantizes it for the length of one matmul. Experts that have a layout of their own stay as they are.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer

from zeroloop.config import UserError
from zeroloop.model.experts import (
    RoutedLora,
    has_standard_layout,
    is_4bit,
    projection_names,
    routed_forward,
    unpacked_shape,
)

MAX_ELEMENTS = 2**31 - 1  # in one parameter; bitsandbytes' kernels count them in 32 bits


def includes_experts(config: BitsAndBytesConfig | None) -> bool:
    """`loading.four_bits` sets this attribute."""
    return getattr(config, "with_experts", False)


def quantizable_weights(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Each module of experts with the name of each of its 3-D parameters, whether or not that is quantized yet."""
    modules = [module for module in model.modules() if has_standard_layout(module)]
    return [(experts, name) for experts in modules for name in projection_names(experts)]


def weights_in_4bit(model: nn.Module, quantize_experts: bool | None) -> set[nn.Parameter]:
    """The experts' parameters that are quantized, or that would be under `quantize_experts`."""
    weights = [getattr(experts, name) for experts, name in quantizable_weights(model)]
    return {weight for weight in weights if quantize_experts or is_4bit(weight)}


def quantize(weight: Tensor, config: BitsAndBytesConfig) -> nn.Parameter:
    from bitsandbytes.nn import Params4bit

    options = {"quant_type": config.bnb_4bit_quant_type, "compress_statistics": config.bnb_4bit_use_double_quant}
    return Params4bit(weight.detach(), requires_grad=False, **options).to(weight.device)  # `to` quantizes


def prepare_experts(model: nn.Module) -> None:
    """Give the experts the forward pass that reads 4 bits. They may still be on the meta device."""
    for experts, name in quantizable_weights(model):
        num_elements = getattr(experts, name).numel()
        if num_elements > MAX_ELEMENTS:
            raise UserError(
                f"A layer's experts have {num_elements:,} weights in {name}, and bitsandbytes quantizes at most "
                f"{MAX_ELEMENTS:,} together. Set quantize_experts to false."
            )
        vars(experts)["forward"] = partial(routed_forward, experts, ())


# Loading


@contextmanager
def quantizing_experts(config: BitsAndBytesConfig | None) -> Iterator[None]:
    """Inside it, `from_pretrained` quantizes the experts too, if the config includes them."""
    quantizers = {"bitsandbytes_4bit": QuantizerWithExperts} if includes_experts(config) else {}
    with mock.patch.dict(AUTO_QUANTIZER_MAPPING, quantizers):
        yield


class QuantizerWithExperts(Bnb4BitHfQuantizer):
    """It quantizes each weight as soon as that is read, so only one layer's experts are ever in 16 bits."""

    def _process_model_before_weight_loading(self, model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        super()._process_model_before_weight_loading(model, *args, **kwargs)
        prepare_experts(model)

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **kwargs: Any) -> bool:
        return is_expert_weight(model, param_name) or super().param_needs_quantization(model, param_name, **kwargs)

    def get_quantize_ops(self) -> ConversionOps:
        return QuantizeWithExperts(super().get_quantize_ops(), self.quantization_config)


class QuantizeWithExperts(ConversionOps):
    def __init__(self, linear_operation: ConversionOps, config: BitsAndBytesConfig) -> None:
        self.linear_operation = linear_operation
        self.config = config

    def convert(self, input_dict: dict[str, Any], model: PreTrainedModel, **kwargs: Any) -> dict[str, Tensor]:
        """`input_dict` has each weight by its full name, as a tensor or as a list of one."""
        quantized: dict[str, Tensor] = {}
        for name, value in input_dict.items():
            if is_expert_weight(model, name):
                quantized[name] = quantize(value[0] if isinstance(value, list) else value, self.config)
            else:
                quantized |= self.linear_operation.convert({name: value}, model=model, **kwargs)
        return quantized


def is_expert_weight(model: nn.Module, full_name: str) -> bool:
    module_name, _, name = full_name.rpartition(".")
    module = model.get_submodule(module_name)
    return has_standard_layout(module) and name in projection_names(module)


@contextmanager
def random_experts(model: PreTrainedModel, device: torch.device, config: BitsAndBytesConfig) -> Iterator[None]:
    """Hide the experts' weights while the rest of a model on the meta device is materialized, and then draw them."""
    if not includes_experts(config):
        yield
        return
    prepare_experts(model)
    hidden_weights = {(experts, name): getattr(experts, name) for experts, name in quantizable_weights(model)}
    for (experts, name), weight in hidden_weights.items():
        setattr(experts, name, nn.Parameter(weight.new_empty(1, 1, 1)))
    yield
    std = getattr(model.config.get_text_config(), "initializer_range", 0.02)
    for (experts, name), weight in hidden_weights.items():
        setattr(experts, name, quantize(torch.empty_like(weight, device=device).normal_(std=std), config))


# Adapters


@contextmanager
def unpacked_for_peft(model: nn.Module) -> Iterator[None]:
    """Add adapters inside it. PEFT sizes them by the parameter's own shape, and could not add one to packed bytes."""
    weights = {(experts, name): getattr(experts, name) for experts, name in quantizable_weights(model)}
    packed = {place: weight for place, weight in weights.items() if is_4bit(weight)}
    for (experts, name), weight in packed.items():
        one_element = torch.zeros((), dtype=weight.quant_state.dtype, device=weight.device)
        setattr(experts, name, nn.Parameter(one_element.expand(unpacked_shape(weight)), requires_grad=False))
    try:
        yield
    finally:
        for (experts, name), weight in packed.items():
            setattr(experts, name, weight)
    for module in model.modules():
        if isinstance(module, ParamWrapper) and (module.get_base_layer(), module.parameter_name) in packed:
            module.__class__ = RoutedLora
