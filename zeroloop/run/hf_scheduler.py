"""The learning rate schedules that take `lr_scheduler_kwargs`. They are Transformers' own."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch
from transformers.optimization import TYPE_TO_SCHEDULER_FUNCTION, get_scheduler
from transformers.trainer_utils import SchedulerType

from zeroloop.config import Settings, UserError, notice
from zeroloop.config.messages import did_you_mean

TRANSFORMERS_SCHEDULES = ("cosine_with_min_lr", "warmup_stable_decay")
SET_BY_THE_RUN = {"optimizer", "num_warmup_steps", "num_training_steps", "last_epoch"}
TEXT_KEYS = ("warmup_type", "decay_type")
FRACTIONS = ("min_lr_rate", "min_lr_ratio")


class HfScheduler:
    """It sits on a dummy optimizer, so that it can be asked about any step and holds no state."""

    def __init__(self, settings: Settings, total_steps: int) -> None:
        name = settings.lr_scheduler_type
        peak_lr = settings.learning_rate or 1.0
        warmup_steps = settings.warmup_steps or math.ceil(settings.warmup_ratio * total_steps)
        kwargs = checked_kwargs(name, settings.lr_scheduler_kwargs or {}, peak_lr)
        if name == "warmup_stable_decay":
            kwargs |= stable_and_decay_steps(kwargs, warmup_steps, total_steps)
        # With both num_stable_steps and num_training_steps, Transformers would warn that it ignores the second.
        training_steps = None if name == "warmup_stable_decay" else total_steps
        optimizer = torch.optim.SGD([torch.zeros(1)], peak_lr)
        try:
            scheduler = get_scheduler(name, optimizer, warmup_steps, training_steps, kwargs)
        except ValueError as error:
            raise UserError(f"lr_scheduler_kwargs does not suit {name}: {error}.") from None
        (self.multiplier_after,) = scheduler.lr_lambdas

    def lr_multiplier(self, step: int) -> float:
        """The learning rate of a step, counted from 1, divided by `learning_rate`."""
        return self.multiplier_after(step - 1)


def checked_kwargs(name: str, kwargs: Mapping[str, Any], peak_lr: float) -> dict[str, Any]:
    """Transformers would take most wrong values without a word, or fail on them in mid-run."""
    accepted = inspect.signature(TYPE_TO_SCHEDULER_FUNCTION[SchedulerType(name)]).parameters.keys() - SET_BY_THE_RUN
    checked = {}
    for key, value in kwargs.items():
        if key not in accepted:
            raise UserError(
                f"lr_scheduler_kwargs has {key}, which {name} does not take.{did_you_mean(key, accepted)} "
                f"It takes {', '.join(sorted(accepted)) or 'none'}."
            )
        if value is None:
            continue
        if key in TEXT_KEYS:
            checked[key] = value
            continue
        try:
            number = float(value)
        except (TypeError, ValueError):
            number = math.nan
        most = 1.0 if key in FRACTIONS else peak_lr if key == "min_lr" else math.inf
        is_count = key.endswith("_steps")
        if not 0 <= number <= most or (is_count and not number.is_integer()):
            limits = "of at least 0" if most == math.inf else f"from 0 to {most:g}"
            kind = "whole number" if is_count else "number"
            raise UserError(f"{key} in lr_scheduler_kwargs is {value!r}. It takes a {kind} {limits}.")
        checked[key] = int(number) if is_count else number
    return checked


def stable_and_decay_steps(kwargs: dict[str, Any], warmup_steps: int, total_steps: int) -> dict[str, int]:
    """A phase that is left out takes the remaining steps. If both are, they get LLaMA-Factory's default."""
    after_warmup = max(0, total_steps - warmup_steps)
    stable = kwargs.get("num_stable_steps")
    decay = kwargs.get("num_decay_steps")
    if stable is None and decay is None:
        stable = after_warmup // 3
        notice(f"The learning rate is stable for {stable} steps, and then decays. num_decay_steps can change that.")
    if stable is None:
        stable = after_warmup - kwargs["num_decay_steps"]
    if decay is None:
        decay = max(0, after_warmup - stable)
    if stable < 0 or stable + decay != after_warmup:
        notice(f"The phases in lr_scheduler_kwargs do not add up to the {after_warmup} steps that follow the warmup.")
    return {"num_stable_steps": stable, "num_decay_steps": decay}
