"""The loss of `zeroloop evaluate`. train.py computes it, in its `loss_of` mode, so that the user's edits count."""

import gc
import json
import re
import tempfile
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from zeroloop.checkpointing.checksums import digest
from zeroloop.config import Settings, UserError, notice
from zeroloop.config.recipe import dump_recipe
from zeroloop.model.row_losses import RowLoss
from zeroloop.run import identity
from zeroloop.tools import project
from zeroloop.tools.saved_model import OVERRIDABLE_SETTINGS, SavedModel
from zeroloop.tools.saved_settings import SettingValues

TrainFlags = dict[str, str | bool]  # the flags for train.py, by name, as typed. One without a value is True

# These select rows of the run's own data, so they do not apply to another --dataset.
ROW_SELECTION = ["eval_dataset", "val_size", "max_samples", "dataset_config", "dataset_split", "eval_dataset_split"]
ROW_SELECTION += ["max_samples_per_dataset", "interleave_probs", "mix_strategy"]
# These do not define a run, but preparing its data needs them.
DATA_PREPARATION = ("skip_bad_rows", "token_cache_dir", "media_dir")


def build_recipe(source: SavedModel, train_flags: TrainFlags) -> SettingValues:
    """The run's settings that affect the data or the loss, and all those that the user added."""
    needed = {*OVERRIDABLE_SETTINGS, *ROW_SELECTION, *DATA_PREPARATION}
    irrelevant = {field.name for field in fields(Settings) if not field.metadata["defines_run"]} - needed
    values = identity.values_of(source.settings)
    recipe = {name: value for name, value in values.items() if value is not None and name not in irrelevant}

    if "dataset" in train_flags:
        return {name: value for name, value in recipe.items() if name not in ROW_SELECTION}
    has_eval_rows = recipe["eval_dataset"] or recipe["val_size"] or "eval_dataset" in train_flags
    if not recipe["dataset"] or not has_eval_rows:
        raise UserError(f"{source.name} has no eval dataset of its own. Name one with --dataset.")
    if "eval_dataset" in train_flags:
        del recipe["val_size"]  # train.py refuses the two together
    return recipe


def tokenizer_settings(source: SavedModel, pretrained_name: str) -> SettingValues:
    """The settings that make train.py use the saved chat template, and a whole model's own tokenizer and config."""
    values = {}
    if not source.is_adapter:
        values["model_name_or_path"] = pretrained_name
    saved_template = Path(pretrained_name, "chat_template.jinja")
    if not source.settings.chat_template and saved_template.is_file():
        values["chat_template"] = str(saved_template)
    return values


def compute_row_losses(
    source: SavedModel, recipe: SettingValues, train_arguments: Sequence[str], model_name: str
) -> list[RowLoss]:
    """Run train.py in this process, and read the file that it writes."""
    check_root_files(source)
    with tempfile.TemporaryDirectory(prefix="zeroloop-") as temporary:
        recipe_file = Path(temporary, "settings-of-the-run.yaml")  # an error in a setting quotes this name
        recipe_file.write_text(dump_recipe(recipe), encoding="utf-8")
        loss_file = Path(temporary, "losses.jsonl")
        project.train([str(recipe_file), *train_arguments, f"--loss_of={model_name}", f"--loss_file={loss_file}"])
        if not loss_file.exists():
            raise UserError("train.py measured nothing. Leave out the flags of its other modes, such as --preview.")
        gc.collect()  # frees train.py's model, before the one for generation is loaded
        return [json.loads(line) for line in loss_file.read_text().splitlines()]


def check_root_files(source: SavedModel) -> None:
    """Refuse a train.py that would start to train, and say if the root files are not those that trained the model."""
    root = project.root()
    contents = identity.root_files(root)
    if not re.search(rb"(?<!--)loss_of", contents["train.py"]):  # a docstring's mention of --loss_of does not count
        raise UserError(f"{root / 'train.py'} has no `loss_of` mode. Copy that from a new `zeroloop init`.")
    run_digests = source.record.get("root_files", {})
    edited = [name for name in contents if name in run_digests and run_digests[name] != digest(contents[name])]
    if edited:
        notice(f"The run was trained with another {' and '.join(edited)} than the one in {root}, which is used here.")


def warn_if_rows_differ_from_run(source: SavedModel, rows: list[RowLoss]) -> None:
    run_fingerprint = source.record.get("held_out")
    if run_fingerprint is None or run_fingerprint == rows[0]["of"]:
        return
    message = "These rows or tokens are not those of the run's eval dataset: the data, data.py or a flag differs."
    if source.settings.val_size:  # a random split, which changes altogether if the data has one row more or less
        message += " Some may have been trained on; --dataset names others."
    notice(message)
