"""Loading a saved model for inference, through plain Transformers and PEFT, as whoever receives it will.

In this file, `name` is a whole model, on the Hub or in a folder, or the folder of an adapter. An adapter's base model
is `settings.model_name_or_path`.
"""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoProcessor, AutoTokenizer, GenerationConfig, PreTrainedConfig

from zeroloop.config import Settings, require
from zeroloop.model import vocabulary
from zeroloop.model.adapters import attach_adapter, is_adapter_folder
from zeroloop.model.device import DTYPES, choose_precision
from zeroloop.model.loading import (
    HFModel,
    Tokenizer,
    explain_failure,
    four_bits,
    from_pretrained,
    hub_options,
    takes_images,
    text_tokenizer,
)
from zeroloop.model.quantized_checkpoints import trains_in_4bit
from zeroloop.model.recurrent import keep_transformers_off_fla
from zeroloop.model.stop_tokens import GENERATION_CONFIG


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
        return AutoConfig.from_pretrained(name, **hub_options(settings))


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
        return tokenizer_class.from_pretrained(name, **hub_options(settings))


def load_model(name: str, settings: Settings, device: torch.device | None = None) -> HFModel:
    """The model in `settings.precision`, quantized if the settings say so. Without a `device`, it spans all GPUs."""
    dtype = DTYPES[choose_precision(settings.precision, default_device())]
    base_name = whole_model_name(name, settings)
    model_config = load_config(base_name, settings)
    options: dict[str, object] = {"dtype": dtype, **hub_options(settings)}
    if trains_in_4bit(model_config, settings):
        options["quantization_config"] = four_bits(dtype, settings.quantize_experts)
    if torch.cuda.is_available():
        options["device_map"] = {"": device} if device else "auto"
    else:
        options["device_map"] = "cpu"  # "auto" would try to offload to the disk

    with explain_failure(base_name, "weights"):
        model = from_pretrained(base_name, model_config, **options)
    if not torch.cuda.is_available():
        keep_transformers_off_fla(model)
    if is_adapter_folder(name):
        # PEFT does not read an adapter's generation config, so its model card says to do this.
        model.generation_config = generation_config_in(name) or model.generation_config
        return attach_adapter(
            model, name, min_vocabulary_size=grown_vocabulary_size(load_tokenizer(name, settings), settings)
        )
    if settings.add_special_tokens:
        add_missing_tokens(model, name, settings)
    return model


def generation_config_in(folder: str) -> GenerationConfig | None:
    if not Path(folder, GENERATION_CONFIG).is_file():
        return None
    with explain_failure(folder, "generation config"):
        return GenerationConfig.from_pretrained(folder)


def grown_vocabulary_size(tokenizer: Tokenizer, settings: Settings) -> int:
    """The size of a trained tokenizer if training made it outgrow the base model's embeddings, and otherwise 0."""
    size = len(text_tokenizer(tokenizer))
    if size <= load_config(settings.model_name_or_path, settings).get_text_config().vocab_size:
        return 0
    # Some models, such as Gemma 3 1B, are published with a token that has no embedding.
    return size if size > len(vocabulary.original_tokenizer(settings.model_name_or_path, settings)) else 0


def add_missing_tokens(model: HFModel, name: str, settings: Settings) -> None:
    """Give a run's base model the run's tokens as they were before training, so that it can read the same rows."""
    tokenizer = vocabulary.original_tokenizer(name, settings)
    size = len(tokenizer)
    vocabulary.add_special_tokens(tokenizer, settings.add_special_tokens)
    if len(tokenizer) > size:
        vocabulary.initialize_tokens(model, tokenizer, settings)
