"""The learning rate schedule of a DeepSpeed config's `scheduler` section."""

import inspect
import math

import torch
from deepspeed.runtime import lr_schedules

from zeroloop.config import Settings, UserError, notice
from zeroloop.config.messages import did_you_mean


class DsScheduler:
    """DeepSpeed's own scheduler, on a dummy optimizer, so that it can be asked about any step and holds no state."""

    def __init__(self, settings: Settings, total_steps: int) -> None:
        section = settings.sections["scheduler"]
        scheduler_class = getattr(lr_schedules, section["type"])
        accepted = inspect.signature(scheduler_class).parameters.keys() - {"optimizer", "last_batch_iteration"}
        for key in section["params"]:
            if key not in accepted:
                raise UserError(
                    f"{section['type']} in {settings.deepspeed} takes no {key}.{did_you_mean(key, accepted)} Remove it."
                )

        self.peak_lr = settings.learning_rate or 1.0
        warmup_steps = settings.warmup_steps or math.ceil(settings.warmup_ratio * total_steps)
        warmup_steps = max(1, warmup_steps)  # DeepSpeed refuses 0
        defaults = {"warmup_max_lr": self.peak_lr, "warmup_num_steps": warmup_steps, "total_num_steps": total_steps}
        params = {key: value for key, value in defaults.items() if key in accepted} | section["params"]
        self.scheduler = scheduler_class(torch.optim.SGD([torch.zeros(1)], self.peak_lr), **params)

        if warmup_steps > total_steps:
            notice(f"The scheduler warms up for {warmup_steps} steps, and this run ends after {total_steps}.")
        scheduled_steps = params.get("total_num_steps", total_steps)
        if scheduled_steps != total_steps:
            notice(f"The scheduler's total_num_steps is {scheduled_steps:.0f}, and this run has {total_steps} steps.")

    def lr_multiplier(self, step: int) -> float:
        """The learning rate of a step, counted from 1, divided by `learning_rate`."""
        self.scheduler.step(step - 2)  # in the engine, it would stand at -1 during step 1
        return self.scheduler.get_last_lr()[0] / self.peak_lr
