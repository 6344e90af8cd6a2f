"""Help with loading a model: clear errors, processors and vision parts, sharding under ZeRO-3, and random weights."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import torch
from deepspeed.utils import set_z3_leaf_modules
from peft import PeftModel
from safetensors import SafetensorError
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    BitsAndBytesConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from zeroloop.config.messages import UserError, require

HFModel: TypeAlias = PreTrainedModel | PeftModel
Tokenizer: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin  # an image-text model has a processor


def text_tokenizer(tokenizer: Tokenizer) -> PreTrainedTokenizerBase:
    return tokenizer.tokenizer if hasattr(tokenizer, "image_processor") else tokenizer


@contextmanager
def explain_failure(name: str, part: str) -> Iterator[None]:
    """Turn the many ways in which Transformers fails to find or read a model into one message."""
    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError) as error:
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


def takes_images(config: Any) -> bool:
    known = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return known and getattr(config, "vision_config", None) is not None and not config.is_encoder_decoder


def auto_class(config: Any) -> Any:
    """The class of Transformers that builds or loads this model."""
    return AutoModelForImageTextToText if takes_images(config) else AutoModelForCausalLM


def four_bits(dtype: torch.dtype) -> Any:
    """How frozen weights are quantised. An adapter learns to correct just this rounding, so the tools use it too."""
    require("bitsandbytes", "4bit", "quantization_bit")
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )


def from_pretrained(name: str, config: Any, **options: Any) -> Any:
    """Transformers' own, except that it refuses missing weights, which Transformers fills with random numbers."""
    model, found = auto_class(config).from_pretrained(name, output_loading_info=True, **options)
    if missing := sorted(found["missing_keys"]):
        raise UserError(f"The files of {name} lack {len(missing)} weights, such as {missing[0]}. Fetch it again.")
    keep_4bit_weights_trainable(model)
    return model


def load_processor(settings: Any, least: int, most: int) -> Any:
    """The model's processor, with limits on an image's pixels put in its own terms, so that final/ keeps them."""
    name = settings.model_name_or_path
    for module in ("PIL", "torchvision"):
        require(module, "images", "An image-text model")
    with explain_failure(name, "processor"):
        processor = AutoProcessor.from_pretrained(name, trust_remote_code=settings.trust_remote_code)
    if not all(getattr(processor, part, None) is not None for part in ("image_processor", "image_token")):
        raise UserError(
            f"The model {name} has no processor that puts images among its tokens. Add its preprocessor_config.json, "
            "or choose a model like Qwen2.5-VL or SmolVLM."
        )
    images = processor.image_processor
    shortest, longest = images.size.get("shortest_edge"), images.size.get("longest_edge")
    if hasattr(images, "merge_size") and shortest and longest:  # Qwen's two "edges" are areas
        images.size = type(images.size)(shortest_edge=least, longest_edge=most)
        for stale in vars(images).keys() & {"min_pixels", "max_pixels"}:  # saved, they would win at the next load
            delattr(images, stale)
    elif longest and not shortest:  # SmolVLM scales every image, up or down, to one length
        images.size = type(images.size)(longest_edge=min(longest, math.isqrt(most)))
    return processor


def vision_parts(model: Any) -> dict[str, str]:
    """The names of all that lies outside the language model, each with its part: "tower" or "projector"."""
    if not takes_images(model.config):
        return {}
    names = {module: name for name, module in model.named_modules()}
    tower, text = model.get_encoder("image"), (model.get_decoder(), model.get_output_embeddings())

    def members(module: Any) -> list[str]:
        own = [*module.named_children(), *module.named_parameters(recurse=False)]
        return [
            f"{names[module]}.{name}".lstrip(".") for name, each in own if all(each is not x for x in (tower, *text))
        ]

    parts = {name: "tower" if "audio" in name else "projector" for name in members(model.base_model)}
    if tower is not model:  # Qwen keeps its projectors inside the tower, and calls them mergers
        parts |= {name: "projector" if "merger" in name else "tower" for name in members(tower)}
    return parts


def frozen_parts(model: Any, settings: Any) -> list[str]:
    """The names of the modules and weights that the two `freeze_` settings keep from being trained."""
    frozen = {"tower": settings.freeze_vision_tower, "projector": settings.freeze_multi_modal_projector}
    return [name for name, part in vision_parts(model).items() if frozen[part]]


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
        return auto_class(config).from_config(config, **options)
    with torch.device("meta") if quantization else device:
        model = auto_class(config).from_config(config, **options)
    if not quantization:
        return model
    bitsandbytes = require("bitsandbytes", "4bit", "quantization_bit")
    head = model.get_output_embeddings()
    linear: dict[str, Any] = {
        name: each for name, each in model.named_modules() if type(each) is nn.Linear and each is not head
    }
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
    keep_4bit_weights_trainable(model)
    model.is_loaded_in_4bit = True  # how PEFT knows which kind of adapter to add
    return model
