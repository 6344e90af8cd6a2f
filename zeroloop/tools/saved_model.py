"""The model argument of `export`, `generate` and `evaluate`: a run, a checkpoint, final/, an export or any other model.

`open_saved_model` finds the weights, verifies them, and recovers the settings and chat template of their training.
"""

import importlib.util
import os
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from zeroloop.checkpointing.atomic import read_json
from zeroloop.checkpointing.manifest import MANIFEST
from zeroloop.checkpointing.saved import SavedCheckpoint
from zeroloop.config import Settings, UserError, notice
from zeroloop.config.chatml import CHATML
from zeroloop.config.hub_cache import use_cache_dir
from zeroloop.config.text import read_text
from zeroloop.model import adapters, stop_tokens
from zeroloop.model.loading import Tokenizer
from zeroloop.model.model_files import model_file
from zeroloop.model.publishing import MODEL_CARD, MODEL_RECORD, saved_end_of_turn_ids
from zeroloop.run import folder, identity
from zeroloop.run.folder import RunRecord
from zeroloop.tools import project, saved_settings
from zeroloop.tools.flags import Parser

CARD_TAG = b"tags: [zeroloop]"  # in the model card of a final/, whichever release wrote it
OVERRIDABLE_SETTINGS = ("model_name_or_path", "model_revision", "chat_template", "trust_remote_code")


@dataclass(frozen=True)
class SavedModel:
    name: str  # what from_pretrained opens, or the checkpoint's folder
    checkpoint: SavedCheckpoint | None
    is_adapter: bool
    run_folder: Path | None  # None unless the weights still lie in their run
    record: RunRecord  # run.json, or as much of it as has travelled with the weights
    settings: Settings  # those of its training, so `model_name_or_path` is the base model, if that is known
    chat_template: str | None  # the text of a checkpoint's template, if that was not its base model's own

    def file(self, file_name: str) -> Path | None:
        return model_file(self.name, file_name, self.settings.model_revision)

    @property
    def lacks_end_of_turn(self) -> bool:
        """Whether this is a final/ or an export of the first release, which saved no end-of-turn token."""
        if self.checkpoint or saved_end_of_turn_ids(Path(self.name)) is not None:
            return False
        card = Path(self.name, MODEL_CARD)
        return bool(self.record["identity"]) or (card.is_file() and CARD_TAG in card.read_bytes())

    def end_of_turn_ids(self, tokenizer: Tokenizer) -> list[int]:
        """The tokens at which it was trained to stop. Of a model that another program trained, none are known."""
        if self.checkpoint:
            return stop_tokens.end_of_turn_ids(tokenizer, self.settings, self.checkpoint.manifest.get("stop_ids"))
        if self.lacks_end_of_turn:
            return stop_tokens.end_of_turn_ids(tokenizer, self.settings, self.record.get("stop_ids"))
        return saved_end_of_turn_ids(Path(self.name)) or []

    def unsaved_stop_ids(self, tokenizer: Tokenizer) -> list[int]:
        """What generation must stop at, besides what the model's files say."""
        if not self.lacks_end_of_turn:
            return []
        return self.end_of_turn_ids(tokenizer)

    def import_model_setup(self) -> ModuleType:
        """The run's own copy of model_setup.py, since an edit to it may change what the saved weights mean."""
        file = project.root() / "model_setup.py"
        if self.run_folder and (self.run_folder / folder.CODE / file.name).exists():
            file = self.run_folder / folder.CODE / file.name
        spec = importlib.util.spec_from_file_location("saved_model_setup", file)
        assert spec is not None and spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


def add_model_arguments(parser: Parser) -> None:
    parser.add_argument("model", help="A run's output_dir, a checkpoint, final/, an export, or any other model.")
    parser.add_argument("--model_name_or_path", metavar="BASE", help="The base model, if it has moved.")
    parser.add_argument("--model_revision", metavar="REVISION", help="A branch, tag or commit of a model on the Hub.")
    parser.add_argument("--chat_template", metavar="FILE", help="A Jinja file to use instead of training's template.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Run the code in the model's repository.")


def open_saved_model(options: Namespace) -> SavedModel:
    """`options` holds the arguments of `add_model_arguments`."""
    path = find_weights(options.model)
    checkpoint = SavedCheckpoint(path) if is_checkpoint_folder(path) else None
    run_folder = enclosing_run(path)
    record = (folder.read_record(run_folder) if run_folder else read_json(path / MODEL_RECORD)) or {}
    if checkpoint:
        verify_checkpoint(checkpoint)
    run_identity = checkpoint.manifest["identity"] if checkpoint else record.get("identity", {})

    values = saved_settings.saved_values(record, run_identity)
    if adapters.is_adapter_folder(path):
        adapters.check_weights_file(str(path))
        adapter_config = adapters.read_adapter_config(str(path))
        values["model_name_or_path"] = values["model_name_or_path"] or adapter_config.base_model_name_or_path
        values["model_revision"] = values["model_revision"] or adapter_config.revision
    values = saved_settings.resolve_paths(values, record.get("working_folder", ""))

    # Only a checkpoint needs its template recovered. Anything else has a tokenizer, which carries it.
    chat_template = None
    if checkpoint and not options.chat_template:
        chat_template = recover_chat_template(checkpoint, run_folder, record, values["chat_template"])
    values["chat_template"] = None  # the file may have changed since
    if chat_template == CHATML:  # a manifest names the built-in template, and holds the text of any other
        values["chat_template"] = CHATML
        chat_template = None
    if options.model_name_or_path:
        values["model_revision"] = None  # it was one of another repository
    values |= {name: getattr(options, name) for name in OVERRIDABLE_SETTINGS if getattr(options, name)}

    name = str(path) if path.exists() else options.model  # a name on the Hub stays as it was typed
    is_adapter = values["finetuning_type"] == "lora" if checkpoint else adapters.is_adapter_folder(path)
    settings = saved_settings.build_settings(values)
    use_cache_dir(settings.cache_dir)
    if checkpoint or is_adapter:
        check_base_model(name, settings, run_identity.get("model_name_or_path"))
    else:
        # A model that was merged from a 4-bit run has the quantization's rounding in its weights already.
        settings = settings.with_values(quantization_bit=None)
    record = record | {"identity": run_identity}
    return SavedModel(name, checkpoint, is_adapter, run_folder, record, settings, chat_template)


def find_weights(name: str) -> Path:
    """A run's folder stands for its final/, or else for its newest checkpoint."""
    path = folder.through_latest(Path(name).expanduser())
    results = folder.results(path)
    if results:
        return path / results[-1]
    if is_run_folder(path):
        raise UserError(f"The run in {path} has no checkpoint and no final/ yet. Wait, or stop it, which saves.")
    if not path.exists() and path.parent.name and is_run_folder(path.parent):  # it was pruned, or is still to come
        available = ", ".join(folder.results(path.parent)) or "nothing yet"
        raise UserError(f"The run in {path.parent} has no {path.name}. Name what it has: {available}.")
    return path


def is_run_folder(path: Path) -> bool:
    return (path / folder.RECORD).exists()


def is_checkpoint_folder(path: Path) -> bool:
    """DeepSpeed's files count too, so that a checkpoint which has lost its manifest is reported as damaged."""
    return (path / MANIFEST).exists() or any(path.glob("*_states.pt"))


def enclosing_run(path: Path) -> Path | None:
    """The run of which `path` is a checkpoint or the final/. An export that lies in a run's folder is neither."""
    path = path.resolve()
    is_result = is_checkpoint_folder(path) or path.name == folder.FINAL
    return path.parent if is_result and is_run_folder(path.parent) else None


def verify_checkpoint(checkpoint: SavedCheckpoint) -> None:
    """Verify the checksums of the files that an export reads."""
    fix = "Copy it from the node that wrote it or from a backup, or name an earlier checkpoint."
    manifest = checkpoint.manifest
    if not manifest:
        raise UserError(f"{checkpoint.path} has no valid {MANIFEST}, which zeroloop writes last. {fix}")
    shard_files = {shard["file"] for shard in manifest["shards"]}
    for name in sorted({manifest["client_state"], *shard_files}):
        fault = checkpoint.file_fault(name)
        if fault:
            raise UserError(f"{checkpoint.path / name} {fault}. {fix}")


def recover_chat_template(
    checkpoint: SavedCheckpoint, run_folder: Path | None, record: RunRecord, template_file: str | None
) -> str | None:
    """The text of the template that the checkpoint was trained with, or None for the base model's own."""
    manifest = checkpoint.manifest
    if "chat_template" in manifest:
        return manifest["chat_template"]

    # The first release did not keep it in the manifest. Try the run's final/, and then the file that the run named.
    hint = "--chat_template gives another."
    if not run_folder:
        notice(f"{checkpoint.path} lies outside its run, so it gets its base model's template. {hint}")
        return None
    final_template = run_folder / folder.FINAL / "chat_template.jinja"
    if record["identity"] == manifest["identity"] and final_template.is_file():
        return read_text(final_template, "chat template")
    if not template_file:
        return None
    if not os.path.isfile(template_file):
        raise UserError(
            f"{checkpoint.path} was trained with {template_file}, which is gone. Name a copy with --chat_template."
        )
    notice(f"{template_file} is read again, so it must be as it was in training. {hint}")
    return read_text(template_file, "chat template")


def check_base_model(name: str, settings: Settings, expected_fingerprint: str | None) -> None:
    """Trained weights would load on another base model of the same shape, and give nonsense."""
    base_name = settings.model_name_or_path
    fix = "Name the one that it was trained from with --model_name_or_path."
    if settings.random_weights:
        raise UserError(f"{name} was trained from random_weights, which are not kept. Train a real model.")
    if not base_name:
        raise UserError(f"{name} lies outside its run, so its base model is unknown. {fix}")
    try:
        fingerprint = identity.model_fingerprint(settings)
    except UserError as error:
        raise UserError(f"{name} needs its base model. {error} {fix}") from None
    if expected_fingerprint and fingerprint != expected_fingerprint:
        raise UserError(f"{base_name} is not the base model of {name}: its config or weights differ. {fix}")
