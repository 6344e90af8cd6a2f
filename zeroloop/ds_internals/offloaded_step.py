"""A faster step for ZeRO-2 with the optimizer on the host. Only `fast.speed_up_step` installs it.

DeepSpeed waits for the whole gradient to reach the host. The CPU then clips it, updates, casts the weights to 16 bits
and zeroes the gradient, each in a pass of its own. Here the CPU only updates: the GPU clips and casts, and the copies
of the next group and of the last one run during each group's update. With Adam, the GPU also updates half of the groups
meanwhile, through streamed_adam.py.
"""

from itertools import zip_longest

import deepspeed
import torch
from deepspeed import DeepSpeedEngine
from deepspeed.runtime.utils import all_gather_dp_groups
from torch import Tensor

from zeroloop.ds_internals.optimizer_step import clipping_divisor
from zeroloop.ds_internals.streamed_adam import StreamedAdam, can_stream, split_evenly


def overlap_offloaded_step(engine: DeepSpeedEngine) -> None:
    """It applies to bf16 with fp32 accumulation, where each group's summed gradient is one tensor on the GPU."""
    zero = engine.optimizer
    if not (engine.zero_optimization_stage() == 2 and zero.cpu_offload and engine.bfloat16_enabled()):
        return
    groups = range(len(zero.bit16_groups))
    if zero.low_precision_master_weights_and_grads or not all(map(zero._use_compact_grad_partition_buffer, groups)):
        return
    device_module = torch.get_device_module(engine.device)  # a CPU's events do nothing
    streamed_adam = StreamedAdam(zero, engine.device)

    def step() -> None:
        gradients = [zero._get_compact_grad_partition_buffer(group).flat_partition for group in groups]
        squared_norm = torch.nn.utils.get_total_norm(gradients).square()
        deepspeed.comm.all_reduce(squared_norm, group=zero.dp_process_group)
        grad_norm = squared_norm.sqrt()
        zero._global_grad_norm = grad_norm
        zero.overflow = not grad_norm.isfinite()
        if not zero.overflow:
            update(gradients, clipping_divisor(grad_norm, zero.clip_grad))
        zero.averaged_gradients.clear()
        zero._offload_accumulated_param_ids.clear()

    def update(gradients: list[Tensor], divisor: Tensor | None) -> None:
        masters = zero.single_partition_of_fp32_groups
        working_weights = [shards[engine.global_rank].data for shards in zero.parallel_partitioned_bit16_groups]
        host_groups = list(groups)
        streamed_groups: list[int] = []
        if all(can_stream(zero, group) for group in groups):
            host_groups, streamed_groups = split_evenly([len(master) for master in masters])

        if divisor is not None:
            for gradient in gradients:
                gradient /= divisor
        streamed_adam.wait_for_gradients()
        arrivals = {group: device_module.Event() for group in host_groups}
        for group, arrival in arrivals.items():
            masters[group].grad.copy_(gradients[group], non_blocking=True)
            arrival.record()

        # They take turns, because launching all of a large model's chunks at once would block the host.
        for group, streamed_group in zip_longest(host_groups, streamed_groups):
            if streamed_group is not None:
                streamed_adam.launch_update(streamed_group, gradients[streamed_group], working_weights[streamed_group])
            if group is not None:
                arrivals[group].synchronize()
                zero._optimizer_step(group)
                # The gradient's buffer is free, and receives the fp32 weights, so that the GPU does the cast.
                gradients[group].copy_(masters[group].data, non_blocking=True)
                working_weights[group].copy_(gradients[group])
        device_module.synchronize()

        all_gather_dp_groups(
            groups_flat=zero.bit16_groups_flat,
            partitioned_param_groups=zero.parallel_partitioned_bit16_groups,
            dp_process_group=zero.real_dp_process_group,
            start_alignment_factor=zero.nccl_start_alignment_factor,
            allgather_bucket_size=zero.allgather_bucket_size,
        )

    zero._offload_compact_grad_partitions = lambda: None  # `update` makes that copy, after clipping
    zero.step = step
