"""A run that release 0.1.0 began keeps its adapters. That release left the meaning of `lora_target` to PEFT."""

from pathlib import Path

from zeroloop.checkpointing.atomic import read_json
from zeroloop.checkpointing.manifest import checkpoint_steps
from zeroloop.config import Settings


def keeps_peft_lora_targets(settings: Settings) -> bool:
    """The value of `peft_lora_targets` for this start: the user's, or else that of the run which it continues."""
    if settings.finetuning_type != "lora" or "peft_lora_targets" in settings.given:
        return settings.peft_lora_targets
    folders = [Path(settings.output_dir or "").expanduser()]
    if settings.resume_from_checkpoint:
        folders.append(Path(settings.resume_from_checkpoint).expanduser().parent)
    for folder in folders:
        record = read_json(folder / "run.json")
        if record and checkpoint_steps(folder):
            return record.get("settings", {}).get("peft_lora_targets", True)  # 0.1.0 had no such setting
    return settings.peft_lora_targets
