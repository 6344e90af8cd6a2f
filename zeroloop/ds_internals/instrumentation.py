"""Wrapping the engine's methods and DeepSpeed's collectives, so that they can be timed and marked for profilers."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import deepspeed.comm.comm
from deepspeed import DeepSpeedEngine

Scope = Callable[[], AbstractContextManager[None]]  # entered around each call

COLLECTIVES = (
    "all_reduce",
    "all_reduce_coalesced",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_tensor",
    "broadcast",
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_coalesced",
)


@contextmanager
def wrap_engine(engine: DeepSpeedEngine, forward: Scope, backward: Scope, step: Scope) -> Iterator[None]:
    with (
        wrap_method(engine, "forward", forward),
        wrap_method(engine, "backward", backward),
        wrap_method(engine, "step", step),
    ):
        yield


@contextmanager
def wrap_collectives(scope: Scope) -> Iterator[None]:
    """They also become blocking, since one that overlaps with compute could not be timed apart from it."""
    backend = deepspeed.comm.comm.cdb
    with ExitStack() as stack:
        for name in COLLECTIVES:
            if hasattr(backend, name):
                stack.enter_context(wrap_method(backend, name, scope, wait=True))
        yield


@contextmanager
def wrap_method(owner: object, name: str, scope: Scope, wait: bool = False) -> Iterator[None]:
    original = getattr(owner, name)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with scope():
            result = original(*args, **kwargs)
            if wait and hasattr(result, "wait"):
                result.wait()
        return result

    vars(owner)[name] = wrapper
    try:
        yield
    finally:
        vars(owner)[name] = original
