"""Loading a model and its processor with Transformers, with errors that say what to fix."""

import copy
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeAlias

import torch
from peft import PeftModel
from safetensors import SafetensorError
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    BaseImageProcessor,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from zeroloop.config.messages import UserError, require
from zeroloop.config.settings import Settings
from zeroloop.ds_internals.stage3 import gather_whole
from zeroloop.model import quantized_checkpoints, weight_files
from zeroloop.model.experts_4bit import quantizing_experts, random_experts
from zeroloop.model.random_4bit import initialize_in_4bit
from zeroloop.model.recurrent import pass_input_by_position

HFModel: TypeAlias = PreTrainedModel | PeftModel
Tokenizer: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin  # an image-text model has a processor
VisionPart = Literal["tower", "projector"]


@contextmanager
def explain_failure(name: str, part: str) -> Iterator[None]:
    """Turn Transformers' many errors on loading the model `name` into one UserError. `part` is "config", say."""
    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        message = str(error).strip() or type(error).__name__
        reason = message.splitlines()[0].rstrip(".")
        if "trust_remote_code" in message:
            fix = "Its repository has its own Python code: read that code, then set trust_remote_code."
        elif "revision" in message.lower():
            fix = "Check model_revision against the branches, tags and commits of its repository."
        elif Path(name).is_dir():
            fix = "The folder must hold what save_pretrained writes for a causal language model and its tokenizer."
        else:
            fix = (
                "No folder has that name. Check its spelling on the Hugging Face Hub; a gated model needs HF_TOKEN, "
                "and a machine without network needs the model in its cache."
            )
        raise UserError(f"Cannot load the {part} of the model {name}: {reason}. {fix}") from None


def hub_options(settings: Settings) -> dict[str, Any]:
    """The arguments that every `from_pretrained` gets. A folder has no revisions, and Transformers ignores one."""
    return {"revision": settings.model_revision, "trust_remote_code": settings.trust_remote_code}


# The model


def takes_images(config: PreTrainedConfig) -> bool:
    """Whether this is a decoder-only image-text model."""
    return (
        config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        and getattr(config, "vision_config", None) is not None
        and not config.is_encoder_decoder
    )


def auto_class(config: PreTrainedConfig) -> type[AutoModelForCausalLM] | type[AutoModelForImageTextToText]:
    """The Transformers class that builds or loads this model."""
    return AutoModelForImageTextToText if takes_images(config) else AutoModelForCausalLM


def attention_options(config: PreTrainedConfig) -> dict[str, str]:
    """Work around Transformers up to at least 5.20, which gives Gemma 2 SDPA, and so silently drops its soft cap."""
    if config.model_type == "gemma2" and config.attn_logit_softcapping:
        return {"attn_implementation": "eager"}
    return {}


def from_pretrained(name: str, config: PreTrainedConfig, **options: Any) -> PreTrainedModel:
    """Transformers' `from_pretrained`, except that a weight which is missing or has another shape is a UserError."""
    published_format = quantized_checkpoints.published_format(config)
    quantization = options.get("quantization_config")
    options = quantized_checkpoints.loading_options(config, options)
    # By default, Transformers 5.27 would download kernels from the Hub and run them in place of the model's modules.
    options = {"use_kernels": False} | attention_options(config) | options
    with (
        quantizing_experts(quantization),
        quantized_checkpoints.reading_files(published_format, quantization),
        weight_files.explain_conversion_failure(name),
    ):
        model, loading_info = auto_class(config).from_pretrained(
            name, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    weight_files.check_loading_info(name, loading_info)

    is_quantized_on_load = quantization and not published_format
    if is_quantized_on_load or quantized_checkpoints.is_supported(published_format):  # other formats pack their weights
        meta_model = build_on_meta_device(config, options.get("trust_remote_code"), dtype=model.config.dtype)
        weight_files.check_quantized_shapes(name, model, meta_model)
        if published_format:
            quantized_checkpoints.cast_plain_weights(model, meta_model)
    if published_format == quantized_checkpoints.BITSANDBYTES_4BIT:
        compute_in_model_dtype(model)
    keep_4bit_weights_trainable(model)
    model.unexpected_keys = set(loading_info["unexpected_keys"])  # an export keeps these weights
    model.published_format = published_format  # dequantizing erases it from the config
    return model


def build_on_meta_device(config: PreTrainedConfig, trust_remote_code: bool | None, **options: Any) -> PreTrainedModel:
    options = attention_options(config) | options
    # Some models draw initial values on the CPU, whatever the device.
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        return auto_class(config).from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code, **options)


def load_on_meta_device(config: PreTrainedConfig, settings: Settings) -> None:
    """This takes no memory and joins no collective, so one rank can do it alone."""
    if settings.random_weights:
        build_on_meta_device(config, settings.trust_remote_code)
        return
    with torch.random.fork_rng(devices=[]):
        from_pretrained(settings.model_name_or_path, config, device_map={"": "meta"}, **hub_options(settings))


def check_files_before_sharding(config: PreTrainedConfig, settings: Settings) -> None:
    """While the weights are sharded, only rank 0 would notice a wrong shape, and the others would wait for it."""
    try:
        load_on_meta_device(config, settings)
    except UserError:
        raise
    except Exception:  # The model's code may need values. Any fault of the files is met again when they really load.
        return


def random_model(
    config: PreTrainedConfig,
    device: torch.device,
    sharded: bool,
    quantization: BitsAndBytesConfig | None,
    **options: Any,
) -> PreTrainedModel:
    """A randomly initialized model, built on the device from its config alone. `sharded` means under ZeRO-3."""
    model_class = auto_class(config)
    options = attention_options(config) | options
    if sharded:  # DeepSpeed places each weight as it partitions it
        return model_class.from_config(config, **options)
    if not quantization:
        with device:
            return model_class.from_config(config, **options)

    with torch.device("meta"):
        model = model_class.from_config(config, **options)
    with random_experts(model, device, quantization):
        initialize_in_4bit(model, device, quantization.bnb_4bit_quant_type)
    keep_4bit_weights_trainable(model)
    return model


def gather_experts_together(model: nn.Module) -> None:
    """Make ZeRO-3 gather each mixture-of-experts block whole, and not expert by expert.

    Ranks route their tokens to different experts, and ZeRO-3 hangs unless all ranks gather the same modules in the
    same order.
    """
    moe_classes = set()
    for module in model.modules():
        # JetMoE's blocks have no `experts`. PEFT reads their adapters' weights without calling the adapters' modules.
        if any(name == "experts" or is_experts_class(child) for name, child in module.named_children()):
            moe_classes.add(type(module))
    for module in model.modules():
        if type(module) in moe_classes:  # JetMoE's attention is such a block, and gets its input by keyword
            module.register_forward_pre_hook(pass_input_by_position, with_kwargs=True)
    if moe_classes:
        gather_whole(model, moe_classes)


def is_experts_class(module: nn.Module) -> bool:
    """Transformers has no base class for the modules that hold a matrix for each expert, but names them alike."""
    return type(module).__name__.endswith("Experts")


# 4-bit quantization


def four_bits(dtype: torch.dtype, with_experts: bool | None = False) -> BitsAndBytesConfig:
    """QLoRA's quantization of the frozen weights.

    An adapter learns to compensate for exactly this quantization error, so the tools use the same config.
    """
    require("bitsandbytes", "4bit", "A model in 4 bits")
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    if with_experts:
        config.with_experts = True
    return config


def compute_in_model_dtype(model: PreTrainedModel) -> None:
    """A 4-bit checkpoint names a dtype for its matmuls, often fp32 or fp16, which would override `precision`."""
    for module in model.modules():
        if hasattr(module, "compute_dtype"):
            module.compute_dtype = model.dtype


def keep_4bit_weights_trainable(model: nn.Module) -> None:
    """Work around bitsandbytes on CPUs with AVX-512.

    At the first evaluation, it would repack its weights into a layout that is for inference only, and never undo that.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]


# The processor


def text_tokenizer(tokenizer: Tokenizer) -> PreTrainedTokenizerBase:
    """The tokenizer itself, or the one inside a processor."""
    return tokenizer.tokenizer if hasattr(tokenizer, "image_processor") else tokenizer


def load_processor(settings: Settings, least: int, most: int) -> ProcessorMixin:
    """An image-text model's processor, set to resize images to between `least` and `most` pixels."""
    name = settings.model_name_or_path
    for module in ("PIL", "torchvision"):
        require(module, "images", "An image-text model")
    with explain_failure(name, "processor"):
        processor = AutoProcessor.from_pretrained(name, **hub_options(settings))
    if getattr(processor, "image_processor", None) is None or getattr(processor, "image_token", None) is None:
        raise UserError(
            f"The model {name} has no processor that inserts image tokens. Add its preprocessor_config.json, "
            "or choose a model like Qwen2.5-VL or SmolVLM."
        )
    set_pixel_limits(processor.image_processor, min_pixels=least, max_pixels=most)
    return processor


def set_pixel_limits(image_processor: BaseImageProcessor, min_pixels: int, max_pixels: int) -> None:
    """Write the limits into the processor's own `size`, so that they are saved with it in final/."""
    if getattr(image_processor, "size", None) is None:  # Gemma 4's has a fixed number of tokens for an image instead
        return
    size_class = type(image_processor.size)
    shortest_edge = image_processor.size.get("shortest_edge")
    longest_edge = image_processor.size.get("longest_edge")
    if hasattr(image_processor, "merge_size") and shortest_edge and longest_edge:
        # In Qwen's processor, the two "edges" are areas.
        image_processor.size = size_class(shortest_edge=min_pixels, longest_edge=max_pixels)
        # If these older attributes were saved too, they would override `size` at the next load.
        for attribute in ("min_pixels", "max_pixels"):
            if attribute in vars(image_processor):
                delattr(image_processor, attribute)
    elif longest_edge and not shortest_edge:
        # SmolVLM's processor scales every image, up or down, until its longer side has this length.
        image_processor.size = size_class(longest_edge=min(longest_edge, math.isqrt(max_pixels)))


# The parts of an image-text model


def vision_parts(model: PreTrainedModel) -> dict[str, VisionPart]:
    """The names of the modules and parameters outside the language model, each with the part that it belongs to."""
    if not takes_images(model.config):
        return {}
    module_names = {module: name for name, module in model.named_modules()}
    tower = model.get_encoder("image")
    known_modules = (tower, model.get_decoder(), model.get_output_embeddings())

    def other_members(parent: nn.Module) -> list[str]:
        """The full names of the direct children and parameters of `parent`, except for `known_modules`."""
        names = []
        for name, member in (*parent.named_children(), *parent.named_parameters(recurse=False)):
            if not any(member is known for known in known_modules):
                names.append(f"{module_names[parent]}.{name}".lstrip("."))
        return names

    parts: dict[str, VisionPart] = {}
    # What lies between the tower and the language model is the projector. An audio encoder is frozen with the tower.
    for name in other_members(model.base_model):
        parts[name] = "tower" if "audio" in name else "projector"
    if tower is not model:  # `get_encoder` returns the model itself if it finds no tower
        for name in other_members(tower):
            parts[name] = "projector" if "merger" in name else "tower"  # Qwen's projectors are inside its tower
    return parts


def frozen_parts(model: PreTrainedModel, settings: Settings) -> list[str]:
    """The names of the modules and parameters that `freeze_vision_tower` and `freeze_multi_modal_projector` freeze."""
    is_frozen = {"tower": settings.freeze_vision_tower, "projector": settings.freeze_multi_modal_projector}
    return [name for name, part in vision_parts(model).items() if is_frozen[part]]


def is_inside(name: str, parts: Iterable[str]) -> bool:
    """Whether the module or parameter `name` is one of `parts`, or lies inside one."""
    return any(name == part or name.startswith(f"{part}.") for part in parts)
