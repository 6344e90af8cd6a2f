"""StreamedAdam beside torch's own optimizer, on a CPU or a GPU."""

from types import SimpleNamespace

import torch
from deepspeed.accelerator import get_accelerator

from zeroloop.ds_internals.streamed_adam import StreamedAdam, can_stream

OPTIONS = {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.1}
STEPS = 4


def zero_around(optimizer):
    """What StreamedAdam reads of DeepSpeed's optimizer."""
    return SimpleNamespace(
        optimizer=optimizer,
        single_partition_of_fp32_groups=[group["params"][0] for group in optimizer.param_groups],
        cpu_offload_pin_memory=True,
        _relink_hp_params_optimizer_state=lambda: None,
    )


def check_streamed_adam(optimizer_class, device, elements, **options):
    torch.manual_seed(0)
    expected = torch.randn(elements, device=device)
    master = get_accelerator().pin_memory(expected.to("cpu", copy=True))
    reference = optimizer_class([expected], foreach=False, **OPTIONS, **options)
    optimizer = optimizer_class([master], fused=True, **OPTIONS, **options)
    streamed = StreamedAdam(zero_around(optimizer), device)
    working_weights = torch.zeros(elements, dtype=torch.bfloat16, device=device)

    for step in range(STEPS):
        expected.grad = torch.randn(elements, device=device)
        reference.step()
        assert can_stream(streamed.zero, 0) == (step > 0)
        if step == 0:
            master.grad = expected.grad.cpu()
            optimizer.step()
        else:
            streamed.wait_for_gradients()
            streamed.launch_update(0, expected.grad, working_weights)
            torch.get_device_module(device).synchronize()

    torch.testing.assert_close(master, expected.cpu())
    torch.testing.assert_close(working_weights, master.to(working_weights), rtol=0, atol=0)
    torch.testing.assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"], check_device=False)
