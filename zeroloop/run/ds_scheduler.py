"""The parts of a user's DeepSpeed config that take DeepSpeed's own code: its parser and its schedulers."""

import inspect
import math

import torch
from deepspeed.runtime import lr_schedules
from deepspeed.runtime.config import DeepSpeedConfig, DeepSpeedConfigError

from zeroloop.config import Settings, UserError, notice
from zeroloop.config.ds_config import read_ds_config
from zeroloop.config.messages import did_you_mean


def check_ds_config(settings: Settings) -> None:
    """Let DeepSpeed find its faults now. It would otherwise do so with a traceback, after the model has loaded."""
    if not settings.deepspeed:
        return
    batch = {"train_batch_size": None, "train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}
    for key, value in read_ds_config(settings.deepspeed).items():  # one at a time, so that the message can name it
        try:
            DeepSpeedConfig({"zero_optimization": {"stage": 1}, key: value} | batch)
        except (DeepSpeedConfigError, ValueError, TypeError, AssertionError, AttributeError, KeyError) as error:
            fault = error.errors()[0] if hasattr(error, "errors") else {"loc": (), "msg": str(error), "type": ""}
            reason = "it knows no such key" if fault["type"] == "extra_forbidden" else str(fault["msg"]).rstrip(".")
            where = ".".join(map(str, (key, *fault["loc"])))
            raise UserError(
                f"DeepSpeed refuses {where} in {settings.deepspeed}: {reason}. Correct it, or remove it."
            ) from None


class Scheduler:
    """The config's scheduler, on an optimizer of its own, so that it can be asked about any step."""

    def __init__(self, settings: Settings, total_steps: int) -> None:
        section, self.peak = settings.sections["scheduler"], settings.learning_rate or 1.0
        kind = getattr(lr_schedules, section["type"])
        known = inspect.signature(kind).parameters.keys() - {"optimizer", "last_batch_iteration"}
        for key in section["params"].keys() - known:
            raise UserError(
                f"{section['type']} in {settings.deepspeed} takes no {key}.{did_you_mean(key, known)} Remove it."
            )
        warmup = max(1, settings.warmup_steps or math.ceil(settings.warmup_ratio * total_steps))  # it refuses 0
        auto = {"warmup_max_lr": self.peak, "warmup_num_steps": warmup, "total_num_steps": total_steps}
        params = {key: value for key, value in auto.items() if key in known} | section["params"]
        self.scheduler = kind(torch.optim.SGD([torch.zeros(1)], self.peak), **params)
        if warmup > total_steps:
            notice(f"The scheduler warms up for {warmup} steps, and this run ends after {total_steps}.")
        if (end := params.get("total_num_steps", total_steps)) != total_steps:
            notice(f"The scheduler's total_num_steps is {end:.0f}, and this run has {total_steps} steps.")

    def share(self, step: int) -> float:
        """Of `learning_rate`. The engine's scheduler stands at -1 during step 1, and moves on after each step."""
        self.scheduler.step(step - 2)
        return self.scheduler.get_last_lr()[0] / self.peak
