"""What final/ and an export hold besides the weights and the tokenizer, so that they work outside zeroloop."""

import json
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import GenerationConfig, PreTrainedModel

from zeroloop.checkpointing.atomic import read_json
from zeroloop.checkpointing.manifest import FORMAT
from zeroloop.config import Settings
from zeroloop.model.adapters import ADAPTER_CONFIG, is_adapter_folder
from zeroloop.model.loading import HFModel, Tokenizer, auto_class, takes_images
from zeroloop.model.model_files import (
    SENTENCEPIECE_MODEL,
    base_model_file,
    copy_sentencepiece_model,
    copy_unloaded_weights,
)
from zeroloop.model.quantized_checkpoints import BITSANDBYTES_4BIT, DEQUANTIZED_FORMATS, published_format
from zeroloop.model.saving import fix_safetensors_modes
from zeroloop.model.stop_tokens import edited_json, end_of_turn_ids, write_stop_tokens

MODEL_RECORD = "zeroloop.json"  # the part of run.json that travels with the weights
MODEL_CARD = "README.md"
USAGE_HEADING = "## How to load it"
FOUR_BIT_CAVEAT = (
    "The base model is published in 4 bits. Transformers 5 fails to load some mixtures of experts and image-text "
    "models in that format. `zeroloop export RUN FOLDER --merge` writes the trained model in plain weights."
)


def complete_final(
    folder: Path, model: HFModel, tokenizer: Tokenizer, settings: Settings, record: dict[str, Any]
) -> None:
    """`folder` holds the weights, the tokenizer and the model card. `record` is the run's."""
    base_model = model.get_base_model() if isinstance(model, PeftModel) else model
    stop_ids = end_of_turn_ids(tokenizer, settings, record["stop_ids"])
    copy_sentencepiece_model(base_model_file(settings, SENTENCEPIECE_MODEL), tokenizer, folder)
    if not is_adapter_folder(folder) and not settings.random_weights:
        copy_unloaded_weights(base_model, settings.model_name_or_path, settings.model_revision, folder)
    complete_folder(folder, base_model, tokenizer, base_model.generation_config, stop_ids, record["identity"])


def complete_folder(
    folder: Path,
    base_model: PreTrainedModel,
    tokenizer: Tokenizer,
    generation_config: GenerationConfig,
    stop_ids: list[int],
    run_identity: dict[str, Any],
) -> None:
    """`base_model` is read only for its class and config, so it may be on the meta device."""
    write_stop_tokens(folder, generation_config, tokenizer, stop_ids)
    if is_adapter_folder(folder) and takes_images(base_model.config):
        name_base_class(folder, base_model)
    card = folder / MODEL_CARD
    description, _, _ = card.read_text(encoding="utf-8").partition(USAGE_HEADING)
    card.write_text(f"{description.rstrip()}\n\n{usage(base_model, is_adapter_folder(folder))}", encoding="utf-8")
    record = {"format": FORMAT, "identity": run_identity, "end_of_turn_ids": stop_ids}
    (folder / MODEL_RECORD).write_text(json.dumps(record, indent=1) + "\n")
    fix_safetensors_modes(folder, like=folder / MODEL_RECORD)


def saved_end_of_turn_ids(folder: Path) -> list[int] | None:
    """None for a folder that another program wrote, or the first release, which saved no end-of-turn token."""
    return (read_json(folder / MODEL_RECORD) or {}).get("end_of_turn_ids")


def name_base_class(folder: Path, base_model: PreTrainedModel) -> None:
    """Make AutoPeftModel build the class that was trained.

    By the task type CAUSAL_LM, it would build the language model alone, whose modules have other names. The adapter
    would then load with a mere warning, and change nothing.
    """
    with edited_json(folder / ADAPTER_CONFIG) as config:
        config["task_type"] = None
        config["auto_mapping"] = {
            "base_model_class": type(base_model).__name__,
            "parent_library": type(base_model).__module__,
        }


def usage(base_model: PreTrainedModel, is_adapter: bool) -> str:
    """The model card's last section."""
    has_processor = takes_images(base_model.config)
    tokenizer_name = "processor" if has_processor else "tokenizer"
    tokenizer_class = "AutoProcessor" if has_processor else "AutoTokenizer"
    from_transformers = [tokenizer_class]
    lines = []
    caveats = []
    arguments = "name"
    if is_adapter:
        model_class = "AutoPeftModel" if has_processor else "AutoPeftModelForCausalLM"
        lines.append(f"from peft import {model_class}")
        from_transformers.append("GenerationConfig")
        format_name = getattr(base_model, "published_format", None) or published_format(base_model.config)
        if format_name in DEQUANTIZED_FORMATS:  # the adapter is for plain layers
            config_class = DEQUANTIZED_FORMATS[format_name].__name__
            from_transformers.append(config_class)
            arguments += f", quantization_config={config_class}(dequantize=True)"
        if format_name == BITSANDBYTES_4BIT:
            caveats = [FOUR_BIT_CAVEAT, ""]
    else:
        model_class = auto_class(base_model.config).__name__
        from_transformers.append(model_class)
    lines += [
        f"from transformers import {', '.join(sorted(from_transformers))}",
        "",
        'name = "."  # this folder, or its name on the Hub',
        f"{tokenizer_name} = {tokenizer_class}.from_pretrained(name)",
        f"model = {model_class}.from_pretrained({arguments})",
    ]
    if is_adapter:
        lines += [
            "# PEFT keeps the base model's generation config, which may lack the token that ends an answer.",
            "model.get_base_model().generation_config = GenerationConfig.from_pretrained(name)",
        ]
    return "\n".join([USAGE_HEADING, "", "```python", *lines, "```", "", *caveats])
