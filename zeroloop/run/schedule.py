"""The global batch size and the number of steps. They are settled when a run first starts, and saved with it."""

import math
from dataclasses import dataclass

from zeroloop.config import Settings, UserError, notice

DEFAULT_GLOBAL_BATCH_SIZE = 16
BATCH_SETTINGS = ("global_batch_size", "per_device_train_batch_size", "gradient_accumulation_steps")


@dataclass(frozen=True)
class Schedule:
    global_batch_size: int  # rows in a step, over all ranks
    steps_per_epoch: int
    total_steps: int
    total_tokens: int  # approximate, if the last epoch is not whole


def make_schedule(settings: Settings, global_batch_size: int, row_count: int, tokens_per_epoch: int) -> Schedule:
    steps_per_epoch = math.ceil(row_count / global_batch_size)
    # Rounded first: 1.1 epochs of 10 steps are 11 steps, though the product of the floats is a little more.
    steps_for_epochs = math.ceil(round(settings.num_train_epochs * steps_per_epoch, 6))
    total_steps = settings.max_steps or max(1, steps_for_epochs)
    total_tokens = int(tokens_per_epoch * total_steps / steps_per_epoch)
    return Schedule(global_batch_size, steps_per_epoch, total_steps, total_tokens)


def implied_batch_size(settings: Settings, world_size: int) -> int | None:
    """Per-device size x accumulation x world size, if either factor is set."""
    per_device = settings.per_device_train_batch_size
    accumulation = settings.gradient_accumulation_steps
    if not per_device and not accumulation:
        return None
    return (per_device or 1) * (accumulation or 1) * world_size


def requested_batch_size(settings: Settings, world_size: int) -> int:
    """The global batch size of a new run."""
    return settings.global_batch_size or implied_batch_size(settings, world_size) or DEFAULT_GLOBAL_BATCH_SIZE


def check_batch_settings(settings: Settings, world_size: int) -> None:
    """For a new run. If the settings disagree, `global_batch_size` wins, unless a DeepSpeed config is one side."""
    explicit = settings.global_batch_size
    implied = implied_batch_size(settings, world_size)
    if not explicit or not implied:
        return
    # As in DeepSpeed, a factor that is left out takes whatever value makes up the global batch.
    both_factors = settings.per_device_train_batch_size and settings.gradient_accumulation_steps
    agree = explicit == implied if both_factors else explicit % implied == 0
    if agree:
        return

    sources = {name: settings.stated_by.get(name) for name in BATCH_SETTINGS if getattr(settings, name)}
    if any(sources.values()) and not all(sources.values()):
        total, *factors = (f"{source or name} ({getattr(settings, name)})" for name, source in sources.items())
        raise UserError(
            f"{total} does not agree with {' x '.join(factors)} x ranks ({world_size}). "
            'Drop the setting, or write "auto" in the config.'
        )
    notice(f"A step takes global_batch_size, {explicit} rows, not per-device size x accumulation x ranks, {implied}.")
