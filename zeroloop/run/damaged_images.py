"""Ending a run at a damaged image without losing a step."""

from collections.abc import Iterator
from typing import Any, TypeVar

from zeroloop.config import UserError
from zeroloop.dataset.images import DamagedImage

T = TypeVar("T")


def stopping_at_damage(steps: Iterator[T], run: Any) -> Iterator[T]:
    """The steps, each handed out only once every rank has the images of the next.

    If one has not, the step is saved, and all ranks then end with that rank's message.
    """

    def take() -> tuple[list[T], str | None]:
        try:
            taken, fault = [next(steps)], None
        except StopIteration:
            taken, fault = [], None
        except DamagedImage as error:
            taken, fault = [], str(error)
        return taken, next(filter(None, run.gather(fault)), None)

    current, fault = take()
    while current and not fault:
        following, fault = take()
        if fault:  # the loop saves when the settings say so
            run.settings.save_strategy, run.settings.save_steps = "steps", 1
        yield current[0]
        if fault and not run.settings.save_nothing and not run.trial:  # a dry run or a profile keeps nothing
            fault += (
                f" Step {run.step} is saved. Unless that copy is the very file that the run began with, the data has "
                f"changed, so add --resume_from_checkpoint {run.folder / f'checkpoint-{run.step}'}"
            )
        current = following
    if fault:
        raise UserError(fault)
