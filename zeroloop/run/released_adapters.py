"""A run that release 0.1.0 began keeps its adapters. That release left the meaning of `lora_target` to PEFT."""

from zeroloop.checkpointing.atomic import read_json
from zeroloop.checkpointing.manifest import read_manifest
from zeroloop.config import Settings
from zeroloop.dataset.released_rules import earlier_runs
from zeroloop.distributed.context import DistContext
from zeroloop.run.folder import RECORD


def keeps_peft_lora_targets(settings: Settings, dist: DistContext) -> bool:
    """The value of `peft_lora_targets` for this start: the user's, or else that of the run which it continues."""
    if settings.finetuning_type != "lora" or "peft_lora_targets" in settings.given:
        return settings.peft_lora_targets
    recorded = dist.first_not_none(dist.raise_on_all_ranks(recorded_value, settings))  # a new node has no record
    return settings.peft_lora_targets if recorded is None else recorded


def recorded_value(settings: Settings) -> bool | None:
    """None if this start continues no run. 0.1.0 had no such setting, so where it is absent, it is true."""
    for folder, checkpoints in earlier_runs(settings):
        # run.json may be lost, and a checkpoint may have been copied out of its folder.
        candidates = [*map(read_manifest, reversed(checkpoints)), (read_json(folder / RECORD) or {}).get("settings")]
        if saved := next(filter(None, candidates), None):
            return saved.get("peft_lora_targets", True)
    return None
