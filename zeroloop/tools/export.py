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
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from zeroloop.checkpointing.atomic import commit_folder, draft_folder
from zeroloop.checkpointing.manifest import FORMAT
from zeroloop.config import Settings, UserError, print_rank0
from zeroloop.config.verbosity import silence_libraries
from zeroloop.dataset.chat.template import install_template
from zeroloop.model import adapters
from zeroloop.model.device import DTYPES
from zeroloop.model.inference import load_config, load_tokenizer
from zeroloop.model.loading import auto_class, explain_failure, from_pretrained
from zeroloop.model.saving import fix_safetensors_modes
from zeroloop.tools import export_weights
from zeroloop.tools.export_shards import SAFETENSORS_METADATA, write_shards
from zeroloop.tools.flags import Parser
from zeroloop.tools.saved_model import EXPORT_RECORD, SavedModel, add_model_arguments, open_saved_model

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
            write_tokenizer(source, draft)
            if source.is_adapter and not merge:
                write_adapter(source, draft, dtype or torch.float32)
            else:
                write_model(source, draft, dtype)
            record = {"format": FORMAT, "identity": source.record["identity"]}
            (draft / EXPORT_RECORD).write_text(json.dumps(record, indent=1) + "\n")
            fix_safetensors_modes(draft, like=draft / EXPORT_RECORD)
            commit_folder(draft, target)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {target}: {error}. Free some disk space, or choose another folder.") from None


def write_tokenizer(source: SavedModel, folder: Path) -> None:
    if source.checkpoint:  # it holds no tokenizer, so load one as its training did
        tokenizer = source.import_model_setup().load_tokenizer(source.settings)
    else:
        tokenizer = load_tokenizer(source.name, source.settings)
    tokenizer.chat_template = source.chat_template or tokenizer.chat_template
    install_template(tokenizer, source.settings)  # --chat_template, or the built-in one if there is none
    tokenizer.save_pretrained(folder)


def write_adapter(source: SavedModel, folder: Path, dtype: torch.dtype) -> None:
    base_name = source.settings.model_name_or_path
    if source.checkpoint:
        model = add_trained_adapter(build_on_meta_device(base_name, source.settings), source)
        adapter_config = model.active_peft_config
        tensors = get_peft_model_state_dict(model, save_embedding_layers=False)
    else:
        adapter_config = adapters.read_adapter_config(source.name)
        tensors = adapters.read_adapter_weights(source.name)

    adapter_config.base_model_name_or_path = os.path.abspath(base_name) if Path(base_name).is_dir() else base_name
    adapter_config.inference_mode = True
    adapter_config.save_pretrained(folder)
    # Copied even if the dtype stays, since safetensors refuses tensors that share memory.
    copies = {
        name: tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)
        for name, tensor in tensors.items()
    }
    save_file(copies, folder / adapters.ADAPTER_WEIGHTS, SAFETENSORS_METADATA)


@torch.no_grad()
def write_model(source: SavedModel, folder: Path, dtype: torch.dtype | None) -> None:
    """A whole model: one that was trained in full, or the base model with the adapter merged."""
    settings = source.settings
    needs_base_model = source.checkpoint or source.is_adapter
    model = load_memory_mapped(settings.model_name_or_path if needs_base_model else source.name, settings)
    dtype = dtype or model.dtype
    if source.is_adapter:
        quantized_from = DTYPES.get(settings.precision, model.dtype) if settings.quantization_bit else None
        tensors = export_weights.merged_tensors(add_trained_adapter(model, source), quantized_from)
    elif source.checkpoint:
        tensors = export_weights.checkpoint_tensors(model, source.checkpoint)
    else:
        tensors = export_weights.model_tensors(model)
    write_shards(model, tensors, dtype, folder)

    # The config comes after the weights, since merging may untie the embeddings.
    model.config.dtype = dtype
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    model.generation_config.to_json_file(folder / "generation_config.json")
    if model._auto_class:  # a model with remote code, whose config names those files
        custom_object_save(model, folder)


def load_memory_mapped(name: str, settings: Settings) -> PreTrainedModel:
    """Load in the dtype of the files, so that Transformers maps them instead of reading them into memory."""
    model_config = load_config(name, settings)
    with explain_failure(name, "weights"):
        return from_pretrained(name, model_config, dtype="auto", trust_remote_code=settings.trust_remote_code)


def build_on_meta_device(name: str, settings: Settings) -> PreTrainedModel:
    model_config = load_config(name, settings)
    with explain_failure(name, "weights"), torch.device("meta"):
        return auto_class(model_config).from_config(model_config, trust_remote_code=settings.trust_remote_code)


def add_trained_adapter(base_model: PreTrainedModel, source: SavedModel) -> PeftModel:
    """The base model in PEFT's wrapper, with the trained weights in fp32."""
    if not source.checkpoint:
        return adapters.attach_adapter(base_model, source.name, device="cpu")
    model = source.import_model_setup().add_adapters(base_model, source.settings.with_values(precision="fp32"))
    export_weights.load_checkpoint_weights(model, source.checkpoint)
    return model
