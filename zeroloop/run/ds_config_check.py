"""Letting DeepSpeed's own parser find the faults in a config file early.

`deepspeed.initialize` would find them too, but with a traceback, and only after the model has loaded.
"""

from pathlib import Path

from deepspeed.runtime.config import DeepSpeedConfig, DeepSpeedConfigError

from zeroloop.config import UserError, notice
from zeroloop.config.ds_config import LOOP_SECTIONS, parse_ds_config, read_ds_config, without_auto
from zeroloop.config.overrides import SETTING_OF_KEY
from zeroloop.distributed.context import DistContext
from zeroloop.run.record import without_paths

PARSER_ERRORS = (DeepSpeedConfigError, ValueError, TypeError, AssertionError, AttributeError, KeyError)
KEYS_THAT_STATE_SETTINGS = (*LOOP_SECTIONS, *SETTING_OF_KEY, "fp16", "bf16")
BATCH_KEYS = {"train_batch_size": None, "train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}


def check_ds_config(path: str) -> None:
    for key, value in read_ds_config(path).items():  # one key at a time, so that the message can name it
        try:
            DeepSpeedConfig({"zero_optimization": {"stage": 1}, key: value} | BATCH_KEYS)
        except PARSER_ERRORS as error:
            location, reason = describe(error, key)
            raise UserError(f"DeepSpeed refuses {location} in {path}: {reason}. Correct it, or remove it.") from None


def check_chosen_ds_config(file: Path, dist: DistContext) -> None:
    """For a file of ds_configs/ that was chosen automatically, and which the user may have edited."""
    dist.raise_on_all_ranks(check_ds_config, str(file))
    ds_config = without_paths(read_ds_config(str(file)))
    if any(other != ds_config for other in dist.all_gather_object(ds_config)):
        raise UserError(f"The nodes' files in {file.parent} differ. Give every node the same files.")
    # The choice depends on the hardware, so it must not change what is learnt.
    stated = [key for key in without_auto(parse_ds_config(str(file))) if key in KEYS_THAT_STATE_SETTINGS]
    if stated:
        notice(
            f"{file} was chosen to fit, so the settings override its {', '.join(stated)}. "
            f"To use all of it, add --deepspeed {file}"
        )


def describe(error: Exception, key: str) -> tuple[str, str]:
    """The dotted key that is wrong, and why. Only pydantic's errors say where inside a section the fault lies."""
    if not hasattr(error, "errors"):
        return key, str(error).rstrip(".")
    fault = error.errors()[0]
    location = ".".join(map(str, (key, *fault["loc"])))
    if fault["type"] == "extra_forbidden":
        return location, "it knows no such key"
    return location, str(fault["msg"]).rstrip(".")
