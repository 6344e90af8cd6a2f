"""What a name on the command line stands for: a run, a checkpoint, final/, an export or any other model."""

import importlib.util
import os
from dataclasses import dataclass, fields
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from peft import PeftConfig, load_peft_weights
from safetensors import SafetensorError

from zeroloop.checkpointing.atomic import read_json
from zeroloop.checkpointing.manifest import MANIFEST
from zeroloop.checkpointing.saved import SavedCheckpoint
from zeroloop.config import Settings, UserError, notice
from zeroloop.config.text import read_text
from zeroloop.run import folder, identity
from zeroloop.tools import project
from zeroloop.tools.flags import Parser

ORIGIN = "zeroloop.json"  # in an export: the part of run.json that says how to use it
BY_PATH = ("model_name_or_path", *identity.SEEN_IN_THE_TOKENS)
OVERRIDES = ("model_name_or_path", "chat_template", "trust_remote_code")


@dataclass
class Trained:
    name: str  # what from_pretrained opens, or the checkpoint
    checkpoint: SavedCheckpoint | None
    run: Path | None
    record: dict[str, Any]  # run.json, or as much of it as has travelled with the weights
    settings: Any  # those that it was trained with. `model_name_or_path` is the base, if it has one
    template: str | None  # a checkpoint's, if that was not its base model's own

    @property
    def is_adapter(self) -> bool:
        if self.checkpoint:
            return self.settings.finetuning_type == "lora"
        return Path(self.name, "adapter_config.json").is_file()

    def model_setup(self) -> Any:
        """The run's own model_setup.py, since an edit to it may change what the saved numbers mean."""
        places = [self.run / folder.CODE] if self.run else []
        path = next(each / "model_setup.py" for each in (*places, project.root()) if (each / "model_setup.py").exists())
        spec: Any = importlib.util.spec_from_file_location("saved_model_setup", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    def check_base(self) -> None:
        """Trained weights on another base would load, and give nonsense."""
        base, wanted = self.settings.model_name_or_path, self.record.get("identity", {}).get("model_name_or_path")
        cure = "Name the one that it was trained from with --model_name_or_path."
        if self.settings.random_weights:
            raise UserError(f"{self.name} was trained from random_weights, which are not kept. Train a real model.")
        if not base:
            raise UserError(f"{self.name} lies outside its run, so its base model is unknown. {cure}")
        try:
            found = identity.model_fingerprint(self.settings)
        except UserError as error:
            raise UserError(f"{self.name} needs its base model. {error} {cure}") from None
        if wanted and found != wanted:
            raise UserError(f"{base} is not the base model of {self.name}: its config or weights differ. {cure}")


def add_flags(parser: Parser) -> None:
    parser.add_argument("model", help="A run's output_dir, a checkpoint, final/, an export, or any other model.")
    parser.add_argument("--model_name_or_path", metavar="BASE", help="The base model, if it has moved.")
    parser.add_argument("--chat_template", metavar="FILE", help="A Jinja file, in the place of the one trained with.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Run the code in the model's repository.")


def locate(name: str) -> Path:
    """A run stands for its final/, or else for its newest checkpoint."""
    path = folder.through_latest(Path(name).expanduser())
    if held := folder.results(path):
        return path / held[-1]
    if (path / folder.RECORD).exists():
        raise UserError(f"The run in {path} has no checkpoint and no final/ yet. Wait, or stop it, which saves.")
    if not path.exists() and path.parent.name and (path.parent / folder.RECORD).exists():  # pruned, or still to come
        others = ", ".join(folder.results(path.parent)) or "nothing yet"
        raise UserError(f"The run in {path.parent} has no {path.name}. Name what it has: {others}.")
    return path


def find(options: Any) -> Trained:
    path = locate(options.model)
    checkpoint = SavedCheckpoint(path) if (path / MANIFEST).exists() or any(path.glob("*_states.pt")) else None
    parent = path.resolve().parent
    run = parent if (checkpoint or path.resolve().name == folder.FINAL) and (parent / folder.RECORD).exists() else None
    record = (folder.read_record(run) if run else read_json(path / ORIGIN)) or {}
    if checkpoint:
        verify(checkpoint)
    defining = checkpoint.manifest["identity"] if checkpoint else record.get("identity", {})

    values = identity.values_of(Settings()) | record.get("settings", {})
    values |= {name: value for name, value in defining.items() if name not in BY_PATH}
    if (path / "adapter_config.json").is_file():
        named = base_of_adapter(path)
        values["model_name_or_path"] = values["model_name_or_path"] or named
    values, template = anchored(values, record), None
    if checkpoint and not options.chat_template:  # anything else has a tokenizer, which carries the template
        template = template_of(checkpoint, run, record, values["chat_template"])
    values |= {"chat_template": None} | {name: value for name in OVERRIDES if (value := getattr(options, name))}
    name, settings = str(path) if path.exists() else options.model, SimpleNamespace(**values)
    trained = Trained(name, checkpoint, run, record | {"identity": defining}, settings, template)
    if checkpoint or trained.is_adapter:
        trained.check_base()
    else:
        trained.settings.quantization_bit = None  # a merged model has that rounding in its weights
    return trained


def base_of_adapter(path: Path) -> str | None:
    """Its weights are tried here too, since PEFT would look on the Hub for those that are missing."""
    try:
        load_peft_weights(str(path), "cpu", local_files_only=True)
        return PeftConfig.from_pretrained(str(path)).base_model_name_or_path
    except (OSError, ValueError, TypeError, KeyError, RuntimeError, SafetensorError):
        raise UserError(
            f"The adapter in {path} is damaged: its adapter_config.json or adapter_model.safetensors cannot be read. "
            "Copy it again."
        ) from None


def template_of(checkpoint: SavedCheckpoint, run: Path | None, record: dict[str, Any], file: str | None) -> str | None:
    """None stands for the base model's own. A manifest from the first release lacks it, and then the run is asked."""
    manifest, cure = checkpoint.manifest, "--chat_template gives another."
    if "chat_template" in manifest:
        return manifest["chat_template"]
    if not run:
        notice(f"{checkpoint.path} lies outside its run, so it gets its base model's template. {cure}")
    elif record["identity"] == manifest["identity"] and (kept := run / folder.FINAL / "chat_template.jinja").is_file():
        return read_text(kept, "chat template")
    elif file and not os.path.isfile(file):
        raise UserError(f"{checkpoint.path} was trained with {file}, which is gone. Name a copy with --chat_template.")
    elif file:
        notice(f"{file} is read again, so it must be as it was in training. {cure}")
        return read_text(file, "chat template")
    return None


def anchored(values: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
    """A run's relative paths start from the folder in which it was started."""

    def anchor(name: Any) -> Any:
        if isinstance(name, list):
            return list(map(anchor, name))
        there = os.path.join(record.get("working_folder", ""), name or "")
        return (
            os.path.normpath(there)
            if name and os.path.exists(os.path.dirname(there) if "*" in name else there)
            else name
        )

    paths = {each.name for each in fields(Settings) if each.metadata.get("path")}
    return {name: anchor(value) if name in paths else value for name, value in values.items()}


def verify(checkpoint: SavedCheckpoint) -> None:
    cure = "Copy it from the node that wrote it or from a backup, or name an earlier checkpoint."
    if not checkpoint.manifest:
        raise UserError(f"{checkpoint.path} has no sound {MANIFEST}, which zeroloop writes last. {cure}")
    for name in sorted(
        {checkpoint.manifest["client_state"], *(each["file"] for each in checkpoint.manifest["shards"])}
    ):
        if fault := checkpoint.file_fault(name):
            raise UserError(f"{checkpoint.path / name} {fault}. {cure}")
