"""`zeroloop export`: write a run or a checkpoint as safetensors that from_pretrained opens. It needs no GPU."""

import json
import os
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers import GenerationConfig, PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from zeroloop.checkpointing.atomic import commit_folder, draft_folder
from zeroloop.config import Settings, UserError, print_rank0
from zeroloop.config.verbosity import silence_libraries
from zeroloop.dataset.chat.template import install_template
from zeroloop.model import adapters
from zeroloop.model.device import DTYPES
from zeroloop.model.inference import generation_config_in, grown_vocabulary_size, load_config, load_tokenizer
from zeroloop.model.loading import Tokenizer, build_on_meta_device, explain_failure, from_pretrained, hub_options
from zeroloop.model.model_files import (
    SENTENCEPIECE_MODEL,
    base_model_file,
    copy_sentencepiece_model,
    copy_unloaded_weights,
)
from zeroloop.model.publishing import complete_folder
from zeroloop.model.quantized_checkpoints import BITSANDBYTES_4BIT, is_supported, published_format
from zeroloop.model.reshaping import reshape_to_fit
from zeroloop.model.stop_tokens import GENERATION_CONFIG
from zeroloop.tools import export_weights
from zeroloop.tools.export_card import write_card
from zeroloop.tools.export_shards import SAFETENSORS_METADATA, write_shards
from zeroloop.tools.flags import Parser
from zeroloop.tools.saved_model import SavedModel, add_model_arguments, open_saved_model

DESCRIPTION = "Write a run or a checkpoint as safetensors that from_pretrained opens. It needs no GPU."


def main(arguments: Sequence[str]) -> None:
    options = build_parser().parse_args(arguments)
    target = options.target.expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{options.target} exists, and is left as it is. Name a new folder.")
    silence_libraries()
    source = open_saved_model(options)
    export(source, target, options.merge, DTYPES.get(options.dtype))

    if not source.is_adapter:
        kind = "model"
    elif options.merge:
        kind = "merged model"
    else:
        kind = "adapter"
    size_mib = sum(file.stat().st_size for file in target.iterdir()) / 2**20
    print_rank0(f"Wrote the {kind} of {source.name} to {options.target} ({size_mib:,.1f} MiB).")
    if source.is_adapter and options.merge and not options.dtype:
        warn_if_merge_was_rounded(target)


def build_parser() -> Parser:
    parser = Parser("export", DESCRIPTION)
    add_model_arguments(parser)
    parser.add_argument("target", type=Path, help="A new folder.")
    parser.add_argument("--merge", action="store_true", help="Merge the adapter into its base model, and write that.")
    parser.add_argument("--dtype", choices=DTYPES, help="Default: the base model's; for an adapter, fp32.")
    return parser


def warn_if_merge_was_rounded(target: Path) -> None:
    dtype = json.loads((target / "config.json").read_text())["dtype"]
    if dtype != "float32":
        print_rank0(
            f"It is rounded to {dtype}, like its base model, which can change an answer. --dtype fp32 keeps it exact."
        )


@contextmanager
def as_pretrained(source: SavedModel) -> Iterator[str]:
    """A name that from_pretrained opens. For a checkpoint, that is a temporary export."""
    if not source.checkpoint:
        yield source.name
        return
    with tempfile.TemporaryDirectory(prefix="zeroloop-") as temporary:
        target = Path(temporary, "model")
        export(source, target, merge=False, dtype=DTYPES.get(source.settings.precision))
        yield str(target)


def export(source: SavedModel, target: Path, merge: bool, dtype: torch.dtype | None) -> None:
    """`target` appears by one rename, so it is complete if it exists."""
    draft = target.parent / f".{target.name}-{uuid.uuid4().hex[:8]}"  # unique, so that two exports cannot collide
    try:
        with draft_folder(draft):
            tokenizer = write_tokenizer(source, draft)
            if source.is_adapter and not merge:
                model = write_adapter(source, tokenizer, draft, dtype or torch.float32)
            else:
                model = write_model(source, tokenizer, draft, dtype)
            write_card(source, draft, merged=source.is_adapter and merge)
            stop_ids = source.end_of_turn_ids(tokenizer)
            generation_config = generation_config_of(source, model)
            complete_folder(draft, model, tokenizer, generation_config, stop_ids, source.record["identity"])
            commit_folder(draft, target)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {target}: {error}. Free some disk space, or choose another folder.") from None


def generation_config_of(source: SavedModel, model: PreTrainedModel) -> GenerationConfig:
    """An adapter's own, or else that of the whole model or the base model."""
    if not source.is_adapter:
        return model.generation_config
    base_file = base_model_file(source.settings, GENERATION_CONFIG)
    for folder in (source.name, base_file and str(base_file.parent)):  # a model on the meta device has not read it
        if folder and (generation_config := generation_config_in(folder)):
            return generation_config
    return model.generation_config


def write_tokenizer(source: SavedModel, folder: Path) -> Tokenizer:
    if source.checkpoint:  # it holds no tokenizer, so load one as its training did
        tokenizer = source.import_model_setup().load_tokenizer(source.settings)
    else:
        tokenizer = load_tokenizer(source.name, source.settings)
    tokenizer.chat_template = source.chat_template or tokenizer.chat_template
    install_template(tokenizer, source.settings)  # --chat_template, or the built-in one if there is none
    tokenizer.save_pretrained(folder)
    sentencepiece_model = source.file(SENTENCEPIECE_MODEL)
    if not sentencepiece_model and (source.checkpoint or source.is_adapter or source.lacks_end_of_turn):
        sentencepiece_model = base_model_file(source.settings, SENTENCEPIECE_MODEL)
    copy_sentencepiece_model(sentencepiece_model, tokenizer, folder)
    return tokenizer


def write_adapter(source: SavedModel, tokenizer: Tokenizer, folder: Path, dtype: torch.dtype) -> PreTrainedModel:
    """Returns the base model, on the meta device."""
    base_name = source.settings.model_name_or_path
    base_config = load_config(base_name, source.settings)
    with explain_failure(base_name, "weights"):
        base_model = build_on_meta_device(base_config, source.settings.trust_remote_code)
    if source.checkpoint:
        model = add_trained_adapter(base_model, tokenizer, source)
        adapter_config = model.active_peft_config
        tensors = get_peft_model_state_dict(model, save_embedding_layers=False)
    else:
        adapter_config = adapters.read_adapter_config(source.name)
        tensors = adapters.read_adapter_weights(source.name)
    tensors = adapters.with_saved_names(tensors, base_model.config)

    adapter_config.base_model_name_or_path = os.path.abspath(base_name) if Path(base_name).is_dir() else base_name
    adapter_config.revision = source.settings.model_revision
    adapter_config.inference_mode = True
    adapter_config.save_pretrained(folder)
    # Copied even if the dtype stays, since safetensors refuses tensors that share memory.
    copies = {
        name: tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)
        for name, tensor in tensors.items()
    }
    save_file(copies, folder / adapters.ADAPTER_WEIGHTS, SAFETENSORS_METADATA)
    return base_model


@torch.no_grad()
def write_model(source: SavedModel, tokenizer: Tokenizer, folder: Path, dtype: torch.dtype | None) -> PreTrainedModel:
    """A whole model: one that was trained in full, or the base model with the adapter merged."""
    settings = source.settings
    needs_base_model = source.checkpoint or source.is_adapter
    name = settings.model_name_or_path if needs_base_model else source.name
    model = load_memory_mapped(name, settings, dtype)
    dtype = dtype or model.dtype
    if source.is_adapter:
        was_quantized_in_training = settings.quantization_bit or model.published_format == BITSANDBYTES_4BIT
        quantized_from = DTYPES.get(settings.precision, model.dtype) if was_quantized_in_training else None
        adapted = add_trained_adapter(model, tokenizer, source)
        tensors = export_weights.merged_tensors(adapted, quantized_from, settings.quantize_experts)
    elif source.checkpoint:
        reshape_to_fit(model, source.checkpoint.index.shapes, grown_vocabulary_size(tokenizer, settings))
        tensors = export_weights.checkpoint_tensors(model, source.checkpoint)
    else:
        tensors = export_weights.model_tensors(model)
    write_shards(model, tensors, dtype, folder)
    model.config.dtype = dtype
    extra_heads = () if needs_base_model else model.unexpected_keys
    copy_unloaded_weights(model, name, settings.model_revision, folder, extra_heads)

    # The config comes after the weights, since merging may untie the embeddings.
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    if model._auto_class:  # a model with remote code, whose config names those files
        custom_object_save(model, folder)
    return model


def load_memory_mapped(name: str, settings: Settings, export_dtype: torch.dtype | None) -> PreTrainedModel:
    """Load in the dtype of the files, so that Transformers maps them instead of reading them into memory.

    A quantized model cannot be mapped. It is dequantized to `export_dtype`, or else to the dtype in its config.
    """
    model_config = load_config(name, settings)
    format_name = published_format(model_config)
    options: dict[str, object] = {"dtype": "auto", **hub_options(settings)}
    if format_name:
        if not is_supported(format_name):
            raise UserError(f"{name} is quantized in {format_name}, which cannot be exported. Use its original.")
        options |= {"dtype": export_dtype or "auto", "device_map": "cpu"}
    with explain_failure(name, "weights"):
        model = from_pretrained(name, model_config, **options)
    if format_name == BITSANDBYTES_4BIT:
        export_weights.dequantize_4bit_model(model)
    if format_name:
        export_weights.forget_load_conversions(model)
    return model


def add_trained_adapter(base_model: PreTrainedModel, tokenizer: Tokenizer, source: SavedModel) -> PeftModel:
    """The base model in PEFT's wrapper, with the trained weights in fp32."""
    min_vocabulary_size = grown_vocabulary_size(tokenizer, source.settings)
    if not source.checkpoint:
        return adapters.attach_adapter(base_model, source.name, "cpu", min_vocabulary_size)
    reshape_to_fit(base_model, source.checkpoint.index.shapes, min_vocabulary_size)
    model = source.import_model_setup().add_adapters(base_model, source.settings.with_values(precision="fp32"))
    export_weights.load_checkpoint_weights(model, source.checkpoint)
    return model
