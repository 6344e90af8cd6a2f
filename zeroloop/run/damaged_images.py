"""Ending a run at a damaged image without losing a step."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from zeroloop.config import UserError
from zeroloop.dataset.images import DamagedImage
from zeroloop.distributed.context import DistContext

Step = TypeVar("Step")


def stop_before_damaged_image(
    steps: Iterator[Step], dist: DistContext, request_save: Callable[[], None], advice: Callable[[], str]
) -> Iterator[Step]:
    """Yield each step only once every rank has decoded the images of the next.

    If a rank cannot, `request_save` is called before the last good step. After that step, all ranks raise that rank's
    error, followed by `advice()`.
    """

    def fetch() -> tuple[Step | None, str | None]:
        step = None
        error = None
        try:
            step = next(steps, None)
        except DamagedImage as caught:
            error = str(caught)
        return step, dist.first_not_none(error)

    step, error = fetch()
    if error:
        raise UserError(error)
    while step is not None:
        next_step, error = fetch()
        if error:
            request_save()
        yield step
        if error:
            raise UserError(error + advice())
        step = next_step
