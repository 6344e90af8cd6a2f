"""Base models that are published quantized, as their config's `quantization_config` says.

bitsandbytes 4-bit   stays in 4 bits, as under `quantization_bit`
FP8 and MXFP4        are dequantized as they load, since their kernels are made for inference
any other format     is refused for training
"""

import re
import shlex
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import BitsAndBytesConfig, FineGrainedFP8Config, Mxfp4Config, PreTrainedConfig, PreTrainedModel

from zeroloop.config.messages import UserError, require
from zeroloop.config.settings import Settings
from zeroloop.model.experts import is_4bit
from zeroloop.model.published_4bit import reading_4bit_files

BITSANDBYTES_4BIT = "bitsandbytes 4-bit"
DEQUANTIZED_FORMATS = {"fp8": FineGrainedFP8Config, "mxfp4": Mxfp4Config}


def published_format(config: PreTrainedConfig) -> str | None:
    """Such as "fp8" or "gptq". None for a model that is not quantized."""
    section = getattr(config, "quantization_config", None)
    section = section or getattr(config.get_text_config(), "quantization_config", None)
    if not section:
        return None
    values = dict(section)
    if values.get("load_in_4bit"):
        return BITSANDBYTES_4BIT
    if values.get("load_in_8bit"):
        return "bitsandbytes 8-bit"
    return str(values.get("quant_method", "an unnamed format"))


def trains_in_4bit(config: PreTrainedConfig, settings: Settings) -> bool:
    """Whether the frozen weights take 4 bits in memory."""
    is_published_so = published_format(config) == BITSANDBYTES_4BIT and not settings.random_weights
    return bool(settings.quantization_bit) or is_published_so


def loads_whole(config: PreTrainedConfig, settings: Settings) -> bool:
    """Transformers cannot shard a model while it quantizes or dequantizes it, so each rank loads it whole first."""
    return bool(settings.quantization_bit or (published_format(config) and not settings.random_weights))


def loading_options(config: PreTrainedConfig, options: dict[str, Any]) -> dict[str, Any]:
    """The `options` of `from_pretrained`, with the `quantization_config` that this format needs."""
    format_name = published_format(config)
    if format_name == BITSANDBYTES_4BIT:
        require("bitsandbytes", "4bit", f"A model in {BITSANDBYTES_4BIT}")
        return {name: value for name, value in options.items() if name != "quantization_config"}  # its own applies
    if format_name in DEQUANTIZED_FORMATS:
        return options | {"quantization_config": DEQUANTIZED_FORMATS[format_name](dequantize=True)}
    return options


def reading_files(format_name: str | None, quantization: BitsAndBytesConfig | None) -> AbstractContextManager[None]:
    """Call `from_pretrained` inside it. It mends how Transformers reads this format."""
    if format_name == BITSANDBYTES_4BIT:
        return reading_4bit_files(quantization)
    if format_name == "fp8":
        return default_fp8_overrides()
    return nullcontext()


@contextmanager
def default_fp8_overrides() -> Iterator[None]:
    """Work around Transformers 5.16, which crashes on FP8 as one of its tables has no entry for the default experts."""
    from transformers.integrations.finegrained_fp8 import FP8Experts  # here, since it is slow to import

    with mock.patch.dict(getattr(FP8Experts, "_impl_tp_layer_overrides", {}), {None: {}}):
        yield


def cast_plain_weights(model: PreTrainedModel, meta_model: PreTrainedModel) -> None:
    """Give them the dtypes of `meta_model`, since Transformers ignores `dtype` for some weights of a quantized model.

    5.16 and 5.17 dequantize MXFP4 to bf16, and 5.27 leaves a 4-bit model's plain weights in the dtype of its files.
    """
    dtypes = {name: weight.dtype for name, weight in meta_model.named_parameters()}
    kept_in_fp32 = model._get_dtype_plan(model.config.dtype)
    for name, weight in model.named_parameters():
        if not is_4bit(weight) and not any(re.search(pattern, name) for pattern in kept_in_fp32):
            weight.data = weight.data.to(dtypes.get(name, weight.dtype))


def dequantize_fp8(tensors: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """For weights that were read straight from a checkpoint's files. Any that have no scales stay as they are."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize  # here, since it is slow to import

    result = {}
    for name, tensor in tensors.items():
        scales = tensors.get(f"{name}_scale_inv")
        if scales is not None:
            result[name] = Fp8Dequantize(None)._dequantize_one(tensor, scales).to(dtype)
        elif not name.endswith(("_scale_inv", ".activation_scale")):
            result[name] = tensor
    return result


def is_supported(format_name: str | None) -> bool:
    return format_name == BITSANDBYTES_4BIT or format_name in DEQUANTIZED_FORMATS


def check_can_train(config: PreTrainedConfig, settings: Settings) -> None:
    format_name = published_format(config)
    if not format_name or settings.random_weights or settings.loss_of:
        return
    name = settings.model_name_or_path
    if not is_supported(format_name):
        raise UserError(
            f"{name} is quantized in {format_name}, which cannot be trained. Name the model that it was made from, "
            "with --quantization_bit 4 if memory is short."
        )
    dequantize = f"train a dequantized copy, which this writes: {shlex.join(['zeroloop', 'export', name, 'FOLDER'])}"
    if settings.finetuning_type != "lora":
        raise UserError(
            f"{name} is quantized in {format_name}, so its weights cannot be trained. "
            f"Set finetuning_type to lora, name the model that it was made from, or {dequantize}"
        )
    if settings.quantization_bit and format_name != BITSANDBYTES_4BIT:
        raise UserError(
            f"{name} is quantized in {format_name}, and cannot be quantized again as it loads. "
            f"Drop quantization_bit, or {dequantize}"
        )
