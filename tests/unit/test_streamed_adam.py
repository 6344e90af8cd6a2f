"""Adam in chunks, for groups whose state lives on the host."""

import pytest
import torch
from support.streaming import check_streamed_adam, zero_around

from zeroloop.ds_internals import streamed_adam


@pytest.mark.parametrize("optimizer_class", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("amsgrad", [False, True])
def test_chunks_give_torchs_weights_and_state(monkeypatch, optimizer_class, amsgrad):
    monkeypatch.setattr(streamed_adam, "STREAMED_CHUNK_ELEMENTS", 100)
    check_streamed_adam(optimizer_class, torch.device("cpu"), elements=333, amsgrad=amsgrad)


@pytest.mark.parametrize(
    ("optimizer_class", "options", "pin_memory", "is_streamed"),
    [
        (torch.optim.AdamW, {"fused": True}, True, True),
        (torch.optim.AdamW, {"fused": True}, False, False),
        (torch.optim.AdamW, {}, True, False),
        (torch.optim.SGD, {"fused": True, "momentum": 0.9}, True, False),
    ],
)
def test_only_fused_adam_with_pinned_memory_is_streamed(optimizer_class, options, pin_memory, is_streamed):
    master = torch.ones(4)
    master.grad = torch.ones(4)
    zero = zero_around(optimizer_class([master], **options))
    zero.cpu_offload_pin_memory = pin_memory
    zero.optimizer.step()
    assert streamed_adam.can_stream(zero, 0) == is_streamed


def test_the_host_and_the_gpu_get_about_half_each():
    assert streamed_adam.split_evenly([1, 5, 5, 3, 5]) == ([1, 4], [2, 3, 0])
    assert streamed_adam.split_evenly([7]) == ([0], [])
