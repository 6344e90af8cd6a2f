"""Loading a saved model for inference, through plain Transformers and PEFT, as whoever receives it will.

In this file, `name` is a whole model, on the Hub or in a folder, or the folder of an adapter. An adapter's base model
is `settings.model_name_or_path`.
"""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoProcessor, AutoTokenizer, PreTrainedConfig

from zeroloop.config import Settings, require
from zeroloop.model.adapters import attach_adapter, is_adapter_folder
from zeroloop.model.device import DTYPES, choose_precision
from zeroloop.model.loading import HFModel, Tokenizer, explain_failure, four_bits, from_pretrained, takes_images


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def whole_model_name(name: str, settings: Settings) -> str:
    """The base model of an adapter, or else `name` itself."""
    return settings.model_name_or_path if is_adapter_folder(name) else name


def load_config(name: str, settings: Settings) -> PreTrainedConfig:
    name = whole_model_name(name, settings)
    with explain_failure(name, "config"):
        return AutoConfig.from_pretrained(name, trust_remote_code=settings.trust_remote_code)


def load_tokenizer(name: str, settings: Settings) -> Tokenizer:
    """The model's tokenizer, or an image-text model's processor."""
    tokenizer_class = AutoTokenizer
    if takes_images(load_config(name, settings)):
        tokenizer_class = AutoProcessor
        for module in ("PIL", "torchvision"):
            require(module, "images", "An image-text model")
    if not Path(name, "tokenizer_config.json").is_file():  # other trainers may save an adapter without its tokenizer
        name = whole_model_name(name, settings)
    with explain_failure(name, "tokenizer"):
        return tokenizer_class.from_pretrained(name, trust_remote_code=settings.trust_remote_code)


def load_model(name: str, settings: Settings, device: torch.device | None = None) -> HFModel:
    """The model in `settings.precision`, quantized if the settings say so. Without a `device`, it spans all GPUs."""
    dtype = DTYPES[choose_precision(settings.precision, default_device())]
    options: dict[str, object] = {"dtype": dtype, "trust_remote_code": settings.trust_remote_code}
    if settings.quantization_bit:
        options["quantization_config"] = four_bits(dtype)
    if torch.cuda.is_available():
        options["device_map"] = {"": device} if device else "auto"
    else:
        options["device_map"] = "cpu"  # "auto" would try to offload to the disk

    base_name = whole_model_name(name, settings)
    with explain_failure(base_name, "weights"):
        model = from_pretrained(base_name, load_config(base_name, settings), **options)
    return attach_adapter(model, name) if is_adapter_folder(name) else model
