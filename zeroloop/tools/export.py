"""Write a run or a checkpoint as safetensors that from_pretrained opens. It needs no GPU."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from peft import PeftConfig, get_peft_model_state_dict, load_peft_weights
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers.dynamic_module_utils import custom_object_save

from zeroloop.checkpointing import atomic
from zeroloop.checkpointing.manifest import FORMAT
from zeroloop.config import UserError, print_rank0
from zeroloop.config.verbosity import silence_libraries
from zeroloop.dataset.chat.template import install_template
from zeroloop.model.device import DTYPES
from zeroloop.model.generation import load_config, load_tokenizer, with_saved_adapter
from zeroloop.model.loading import auto_class, explain_failure, from_pretrained
from zeroloop.tools import export_weights as weights
from zeroloop.tools import saved_model as trained
from zeroloop.tools.flags import Parser
from zeroloop.tools.saved_model import Trained


def main(arguments: Sequence[str]) -> None:
    parser = Parser("export", __doc__)
    trained.add_flags(parser)
    parser.add_argument("target", type=Path, help="A new folder.")
    parser.add_argument("--merge", action="store_true", help="Add the adapter to its base, and write a whole model.")
    parser.add_argument("--dtype", choices=DTYPES, help="Default: the base model's; for an adapter, fp32.")
    options = parser.parse_args(arguments)
    target = options.target.expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{options.target} exists, and is left as it is. Name a new folder.")
    silence_libraries()
    source = trained.find(options)
    export(source, target, options.merge, DTYPES.get(options.dtype))
    kind = ("merged model" if options.merge else "adapter") if source.is_adapter else "model"
    size = sum(path.stat().st_size for path in target.iterdir())
    print_rank0(f"Wrote the {kind} of {source.name} to {options.target} ({size / 2**20:,.1f} MiB).")
    if kind == "merged model" and not options.dtype:
        dtype = json.loads((target / "config.json").read_text())["dtype"]
        if dtype != "float32":
            print_rank0(
                f"It is rounded to {dtype}, as its base is, which can change an answer. --dtype fp32 keeps it exact."
            )


@contextmanager
def as_folder(source: Trained) -> Iterator[str]:
    """What from_pretrained opens. A checkpoint is exported for the while."""
    with tempfile.TemporaryDirectory(prefix="zeroloop-") as place:
        if source.checkpoint:
            export(source, Path(place, "model"), merge=False, dtype=DTYPES.get(source.settings.precision))
        yield str(Path(place, "model")) if source.checkpoint else source.name


def export(source: Trained, target: Path, merge: bool, dtype: torch.dtype | None) -> None:
    """The folder appears by one rename, so it is whole if it exists."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as place:
            draft = Path(place, "draft")
            draft.mkdir()
            write_tokenizer(source, draft)
            if source.is_adapter and not merge:
                write_adapter(source, draft, dtype or torch.float32)
            else:
                write_model(source, draft, dtype)
            origin = {"format": FORMAT, "identity": source.record.get("identity", {})}
            (draft / trained.ORIGIN).write_text(json.dumps(origin, indent=1) + "\n")
            for path in draft.glob("*.safetensors"):  # the library makes them readable by their owner alone
                shutil.copymode(draft / trained.ORIGIN, path)
            for path in (*draft.iterdir(), draft):
                atomic.fsync(path)
            draft.replace(target)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {target}: {error}. Make room, or choose another place.") from None


def write_tokenizer(source: Trained, target: Path) -> None:
    settings = source.settings
    if source.checkpoint:
        tokenizer = source.model_setup().load_tokenizer(settings)
    else:
        tokenizer = load_tokenizer(source.name, settings)
    tokenizer.chat_template = source.template or tokenizer.chat_template
    install_template(tokenizer, settings)
    tokenizer.save_pretrained(target)


def write_adapter(source: Trained, target: Path, dtype: torch.dtype) -> None:
    base = source.settings.model_name_or_path
    if source.checkpoint:
        model = with_adapter(source, load(base, source, empty=True))
        config, tensors = model.active_peft_config, get_peft_model_state_dict(model, save_embedding_layers=False)
    else:
        config, tensors = PeftConfig.from_pretrained(source.name), load_peft_weights(source.name, "cpu")
    config.base_model_name_or_path, config.inference_mode = os.path.abspath(base) if Path(base).is_dir() else base, True
    config.save_pretrained(target)
    cast = {
        name: each.to(dtype if each.is_floating_point() else each.dtype, copy=True) for name, each in tensors.items()
    }
    save_file(cast, target / "adapter_model.safetensors", {"format": "pt"})


@torch.no_grad()
def write_model(source: Trained, target: Path, dtype: torch.dtype | None) -> None:
    settings = source.settings
    model = load(settings.model_name_or_path if source.checkpoint or source.is_adapter else source.name, source)
    dtype = dtype or model.dtype
    if source.is_adapter:
        rounded_from = DTYPES.get(settings.precision, model.dtype) if settings.quantization_bit else None
        tensors = weights.merged_tensors(with_adapter(source, model), rounded_from)
    else:
        tensors = weights.trained_tensors(model, source.checkpoint)
    weights.write_shards(model, tensors, dtype, target)
    model.config.dtype, model.config.architectures = dtype, [type(model).__name__]
    model.config.save_pretrained(target)
    model.generation_config.to_json_file(target / "generation_config.json")
    if model._auto_class:  # it has code of its own, which its config names
        custom_object_save(model, target)


def load(name: str, source: Trained, empty: bool = False) -> Any:
    """In the dtype of its files, which Transformers then maps rather than reads. An `empty` one has only shapes."""
    trust = {"trust_remote_code": source.settings.trust_remote_code}
    config = load_config(name, source.settings)
    with explain_failure(name, "weights"):
        if not empty:
            return from_pretrained(name, config, dtype="auto", **trust)
        with torch.device("meta"):
            return auto_class(config).from_config(config, **trust)


def with_adapter(source: Trained, base: Any) -> Any:
    """The base in PEFT's wrapper, with the trained weights in fp32."""
    if not source.checkpoint:
        return with_saved_adapter(base, source.name, torch_device="cpu")
    model = source.model_setup().add_adapters(base, SimpleNamespace(**vars(source.settings) | {"precision": "fp32"}))
    index = weights.index_of(source.checkpoint, model)
    tensors = {name: index.read(name) for name in index.shapes} | weights.buffers_of(source.checkpoint)
    model.load_state_dict(tensors, strict=False, assign=True)
    return model
