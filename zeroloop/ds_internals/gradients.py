"""Reading the step's gradient after the last backward pass, without changing it.

Where that gradient lies depends on the stage, the precision, the offload and on whether DeepSpeed has reduced it yet.
"""

from collections.abc import Iterator

import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor

from zeroloop.ds_internals.optimizer_step import is_bf16_optimizer
from zeroloop.ds_internals.stage3 import members_of
from zeroloop.ds_internals.zero_state import Partition, Span, ZeroState

SpanGradient = tuple[Span, Tensor]  # the tensor is flat, and the span says which of its elements count


def gradient_shards(engine: DeepSpeedEngine) -> Iterator[SpanGradient]:
    """This rank's share of the gradient, averaged over the ranks, and still multiplied by `loss_scale`.

    Each element of the gradient is in the share of one rank. Every rank must run the iterator to its end.
    """
    if engine.device.type == "cuda":
        torch.cuda.synchronize()  # reductions and copies to the host run on other streams
    state = ZeroState(engine)
    # ZeRO-1 reduces in `engine.step`, or under managed accumulation in the last backward pass.
    is_unreduced = engine.zero_optimization_stage() == 1 and not engine.managed_gradient_accumulation()
    for partition in state.partitions:
        if state.is_stage3:
            yield from stage3_shards(engine, partition)
        elif is_bf16_optimizer(state.zero) or is_unreduced:
            yield from stage1_shards(engine, partition)
        else:
            yield from reduced_shards(engine, partition)


def loss_scale(engine: DeepSpeedEngine) -> float:
    """fp16's factor on the loss, or else 1."""
    return float(getattr(engine.optimizer, "loss_scale", 1.0))


def stage1_shards(engine: DeepSpeedEngine, partition: Partition) -> Iterator[SpanGradient]:
    """Every rank has a whole gradient from its own rows. Copies of them are averaged, one parameter at a time."""
    zero = engine.optimizer
    for index, span in enumerate(partition.spans):
        if is_bf16_optimizer(zero):
            own_gradient = zero.fp32_groups_gradients[partition.index][index]
        else:
            own_gradient = zero.get_gradient_for_reduction(span.parameter)
        gradient = torch.zeros(span.parameter.numel(), device=engine.device)
        if own_gradient is not None:
            gradient.copy_(own_gradient.flatten())
        torch.distributed.all_reduce(gradient)
        yield in_whole_gradient(span), gradient.div_(engine.world_size)


def reduced_shards(engine: DeepSpeedEngine, partition: Partition) -> Iterator[SpanGradient]:
    """ZeRO-2, and ZeRO-1 once it has reduced."""
    zero = engine.optimizer
    buffers = zero.averaged_gradients.get(partition.index)
    is_finalized = engine.managed_gradient_accumulation()  # the last backward pass has prepared the step's gradient

    if is_finalized and zero.cpu_offload:
        assert partition.master.grad is not None
        yield from ((span, partition.master.grad) for span in partition.spans)
    elif zero._use_compact_grad_partition_buffer(partition.index):  # 16-bit weights, with an fp32 running sum
        if buffers is not None:
            yield from ((span, buffers.flat_partition) for span in partition.spans)
    elif is_finalized:
        gradient = torch.cat([buffer.flatten() for buffer in buffers])
        yield from ((span, gradient) for span in partition.spans)
    elif zero.cpu_offload:
        for span in partition.spans:
            if zero.get_param_id(span.parameter) in zero._offload_accumulated_param_ids:
                gradient = zero._get_cpu_offload_accumulator_slice(span.parameter)
                yield Span(span.parameter, max(span.start, 0), 0, len(gradient)), gradient
    else:
        # It keeps a whole tensor for each parameter that touches the partition, but only that part is reduced.
        spans = {span.parameter: span for span in partition.spans}
        parameters = zero.params_in_partition[partition.index]
        for parameter, gradient in zip(parameters, zero.all_grad_tensors.get(partition.index) or (), strict=False):
            yield in_whole_gradient(spans[parameter]), gradient.flatten()


def stage3_shards(engine: DeepSpeedEngine, partition: Partition) -> Iterator[SpanGradient]:
    zero = engine.optimizer
    gradients = zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
    spans = {span.parameter: span for span in partition.spans}
    for parameter in zero.fp16_groups[partition.index]:
        # Despite its name, this set holds all that had a gradient in this step. The others' buffers are stale.
        if parameter.ds_id in zero._offload_boundary_param_ids:
            for member, offset in members_of(parameter):
                yield spans[member]._replace(offset=offset), gradients[parameter.ds_id]


def in_whole_gradient(span: Span) -> Span:
    """The same elements, addressed in the parameter's own flattened gradient instead of in the partition."""
    return span._replace(offset=span.start)
