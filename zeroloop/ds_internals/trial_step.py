"""Running a step for its memory alone: on each rank by itself, with no update, and recovering if it fails."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import deepspeed.comm.comm
import torch
from deepspeed import DeepSpeedEngine
from deepspeed.runtime.zero import parameter_offload, partitioned_param_coordinator, stage3
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils.timer import SynchronizedWallClockTimer
from torch import Tensor

from zeroloop.ds_internals.instrumentation import COLLECTIVES
from zeroloop.ds_internals.optimizer_step import is_bf16_optimizer

ENGINE_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")


def do_nothing(*args: Any, **kwargs: Any) -> None:
    return None


@contextmanager
def replaced(owner: object, name: str, replacement: Callable[..., Any] = do_nothing) -> Iterator[None]:
    """Inside this block, the object's method or the module's function is `replacement`."""
    earlier = vars(owner).get(name)
    vars(owner)[name] = replacement
    try:
        yield
    finally:
        del vars(owner)[name]
        if earlier:
            vars(owner)[name] = earlier


def step_without_update(engine: DeepSpeedEngine) -> None:
    """Reduce, clip and clear the gradients as every step does, finite or not.

    The weights, the optimizer's state, fp16's loss scale and the engine's counters stay as they were.
    """
    zero = engine.optimizer
    counters = {name: getattr(engine, name) for name in ENGINE_COUNTERS}
    with ExitStack() as stack:
        for optimizer in (engine.basic_optimizer, getattr(zero, "backup_optimizer", None)):
            if optimizer is not None:
                stack.enter_context(replaced(optimizer, "step"))
        stack.enter_context(replaced(zero, "_update_scale"))
        stack.enter_context(replaced(zero, "_lazy_init_hp_params_optimizer_state"))  # there is no state to link yet
        # With DeepSpeed's CPU Adam, ZeRO-3 would leave copying the weights and scaling the gradients to its `step`.
        stack.enter_context(replaced(zero, "_grad_scale_for_cpu_adam"))
        engine.step()
    vars(engine).update(counters)


# Without the other ranks


class FinishedWork:
    """Stands in for the handle of an asynchronous collective."""

    def wait(self) -> None:
        return None


def skip_collective(*args: Any, **kwargs: Any) -> FinishedWork:
    return FinishedWork()


def repeat_own_shard(output_tensor: Tensor, input_tensor: Tensor, **kwargs: Any) -> FinishedWork:
    """Stands in for an all-gather. Uninitialized weights could overflow, which would cut the step short."""
    for part in output_tensor.view(-1).split(input_tensor.numel()):
        part.copy_(input_tensor.view(-1))
    return FinishedWork()


@contextmanager
def without_communication(engine: DeepSpeedEngine) -> Iterator[None]:
    """DeepSpeed's collectives send nothing, so a rank that fails leaves no other waiting for it.

    Passes and steps allocate what they always do, but their results mean nothing.
    """
    if engine.world_size == 1:
        yield
        return
    is_stage3 = engine.zero_optimization_stage() == 3
    stand_ins: dict[str, Callable[..., FinishedWork]] = dict.fromkeys(COLLECTIVES, skip_collective)
    stand_ins["all_to_all_single"] = skip_collective
    if is_stage3:  # the other stages gather into their working weights, which must stay as they are
        stand_ins["all_gather_into_tensor"] = repeat_own_shard
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(replaced(deepspeed.comm.comm.cdb, name, stand_in))
        for module in (partitioned_param_coordinator, stage3):
            stack.enter_context(replaced(module, "assert_ints_same_as_other_ranks"))
        yield
        if is_stage3:
            release_gathered_weights(engine)


def release_gathered_weights(engine: DeepSpeedEngine) -> None:
    engine.optimizer.parameter_offload.partition_all_parameters()
    engine.optimizer.invalidate_secondary_tensor()  # the copies that zero_hpz_partition_size keeps


# Recovering


def abandon_step(engine: DeepSpeedEngine) -> None:
    """Let the next pass start afresh, wherever in a forward pass, a backward pass or a step the last one ended."""
    zero = engine.optimizer
    torch.get_device_module(engine.device).synchronize()  # other streams may still be reading what this frees
    engine._running_engine_step = False
    zero.exit_backward()
    zero.clear_backward_seen_flag()
    if isinstance(engine.timers, SynchronizedWallClockTimer):  # a timer that is running refuses to start
        for timer in engine.timers.get_timers().values():
            timer.reset()
    if engine.zero_optimization_stage() == 3:
        abandon_stage3_step(engine)
    elif not is_bf16_optimizer(zero):
        abandon_stage1_or_2_step(engine)
    for parameter in engine.module.parameters():
        parameter.grad = None
    zero.zero_grad()


def abandon_stage1_or_2_step(engine: DeepSpeedEngine) -> None:
    zero = engine.optimizer
    for bucket in zero.ipg_buckets.values():
        bucket.clear()
    zero._release_ipg_buffers()
    zero.extra_large_param_to_reduce.clear()
    zero.params_already_reduced[:] = [False] * len(zero.params_already_reduced)
    zero.averaged_gradients.clear()
    zero.all_grad_tensors.clear()
    if not zero.cpu_offload:
        for master in zero.single_partition_of_fp32_groups:
            master.grad = None


def abandon_stage3_step(engine: DeepSpeedEngine) -> None:
    zero = engine.optimizer
    for bucket in zero.ipg_buckets.values():
        bucket.clear_params()
    zero.params_already_reduced = dict.fromkeys(zero.params_already_reduced, False)

    # Ranks stopped at different modules, so each forgets the order that it has recorded, and what it was prefetching.
    coordinator = zero.parameter_offload.get_param_coordinator()
    coordinator._clean_inflight_param_registry()
    if not coordinator.is_invalid_trace():
        coordinator._invalidate_trace()
    for parameter in engine.module.parameters():
        if parameter.ds_status == ZeroParamStatus.INFLIGHT:  # its gather failed before it was registered
            parameter.ds_status = ZeroParamStatus.NOT_AVAILABLE
    coordinator.release_backward_leftovers()
    release_gathered_weights(engine)

    stack = parameter_offload.FWD_MODULE_STACK
    del stack[stack.index(engine.module) + 1 :]
    for module in engine.module.modules():
        module.applied_pre_backward_ref_cnt = 0
        module._parameters._in_forward = False
