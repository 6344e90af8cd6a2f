"""What follows a step: an evaluation, a checkpoint, a stop, or nothing."""

import time
from typing import NamedTuple

from zeroloop.config import Settings
from zeroloop.config.values import steps_between
from zeroloop.distributed.context import DistContext
from zeroloop.run.schedule import Schedule


class StepActions(NamedTuple):
    evaluate: bool
    save: bool
    stop: bool


class StepPolicy:
    """Ranks see signals and the clock at different moments, so they vote, and all get the same actions."""

    def __init__(self, settings: Settings, schedule: Schedule, has_eval_dataset: bool, dist: DistContext) -> None:
        self.settings = settings
        self.schedule = schedule
        self.has_eval_dataset = has_eval_dataset
        self.dist = dist
        self.last_save_time = time.monotonic()
        self.save_requested = False  # set it on all ranks alike

    def actions(self, step: int, stop_requested: bool) -> StepActions:
        settings = self.settings
        is_last = step == self.schedule.total_steps
        stop, save_is_overdue = self.dist.any_rank(stop_requested, self.save_is_overdue())

        evaluate = False
        if self.has_eval_dataset and settings.eval_strategy != "no":
            evaluate = is_last or self.is_scheduled(step, settings.eval_strategy, settings.eval_steps)

        save = self.is_scheduled_save(step) or self.save_requested
        if (stop or save_is_overdue) and not is_last:
            save = True
        if evaluate and settings.load_best_model_at_end:  # any evaluated step may turn out to be the best
            save = True
        return StepActions(evaluate, save and not settings.save_nothing, stop and not is_last)

    def restart_save_clock(self) -> None:
        self.last_save_time = time.monotonic()

    def save_is_overdue(self) -> bool:
        settings = self.settings
        if not settings.save_minutes or (settings.save_strategy == "no" and "save_minutes" not in settings.given):
            return False
        return time.monotonic() - self.last_save_time >= 60 * settings.save_minutes

    def is_scheduled_save(self, step: int) -> bool:
        return self.is_scheduled(step, self.settings.save_strategy, self.settings.save_steps)

    def is_scheduled(self, step: int, strategy: str, interval: float) -> bool:
        if strategy == "epoch":
            interval = self.schedule.steps_per_epoch
        return strategy != "no" and step % steps_between(interval, self.schedule.total_steps) == 0
