"""The model card of an export: its source's, corrected for what the export holds."""

import re
from pathlib import Path

from zeroloop.model.publishing import MODEL_CARD, USAGE_HEADING
from zeroloop.run.model_card import model_card
from zeroloop.run.schedule import Schedule
from zeroloop.tools.saved_model import SavedModel


def write_card(source: SavedModel, folder: Path, merged: bool) -> None:
    card, _, _ = source_card(source).partition(USAGE_HEADING)
    if merged:
        card = re.sub(r"^library_name: peft$", "library_name: transformers", card, count=1, flags=re.MULTILINE)
        card = f"{card.rstrip()}\n\nThis is a whole model: the adapter is merged into its base model's weights.\n"
    (folder / MODEL_CARD).write_text(card, encoding="utf-8")


def source_card(source: SavedModel) -> str:
    if source.checkpoint:  # its own README is about the checkpoint's files
        step = source.checkpoint.manifest["step"]
        batch_size = source.record["identity"]["global_batch_size"]
        steps_done = Schedule(global_batch_size=batch_size, steps_per_epoch=step, total_steps=step, total_tokens=0)
        return f"{model_card(source.settings, steps_done)}- Exported from the checkpoint of step {step}\n"
    card = source.file(MODEL_CARD)
    if card:
        return card.read_text(encoding="utf-8-sig", errors="replace")
    return f"An export of {Path(source.name).name}.\n"
