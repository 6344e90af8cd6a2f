"""Running `engine.step` for its memory alone, and recovering from a pass that ran out of memory."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from deepspeed import DeepSpeedEngine

ENGINE_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")


def step_without_update(engine: DeepSpeedEngine) -> None:
    """Reduce, clip and clear the gradients as every step does, finite or not.

    The weights, the optimizer's state, fp16's loss scale and the engine's counters stay as they were.
    """
    zero = engine.optimizer
    counters = {name: getattr(engine, name) for name in ENGINE_COUNTERS}
    with ExitStack() as stack:
        for optimizer in (engine.basic_optimizer, getattr(zero, "backup_optimizer", None)):
            if optimizer is not None:
                stack.enter_context(disabled(optimizer, "step"))
        stack.enter_context(disabled(zero, "_update_scale"))
        stack.enter_context(disabled(zero, "_lazy_init_hp_params_optimizer_state"))  # there is no state to link yet
        # With DeepSpeed's CPU Adam, ZeRO-3 would leave copying the weights and scaling the gradients to its `step`.
        stack.enter_context(disabled(zero, "_grad_scale_for_cpu_adam"))
        engine.step()
    vars(engine).update(counters)


@contextmanager
def disabled(owner: object, method: str) -> Iterator[None]:
    """Inside this block, the method does nothing and returns None."""
    earlier_patch = vars(owner).get(method)
    vars(owner)[method] = lambda *args, **kwargs: None
    try:
        yield
    finally:
        del vars(owner)[method]
        if earlier_patch:
            vars(owner)[method] = earlier_patch


def abandon_pass(engine: DeepSpeedEngine) -> None:
    """After an exception in a forward or a backward pass on ZeRO-1, let the next pass start afresh."""
    zero = engine.optimizer
    zero.exit_backward()
    zero.clear_backward_seen_flag()
    engine.zero_grad()
