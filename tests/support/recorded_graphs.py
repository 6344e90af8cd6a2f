"""A stand-in for CUDA graphs on the CPU. Like them, it replays operators on the captured tensors, without Python."""

import contextlib

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from zeroloop.fast import block_graphs, graph_trial, setup
from zeroloop.model import attention, log_prob_model


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, captured in self.calls:
            if operator.is_view or operator is torch.ops.aten._unsafe_view.default:
                continue
            result = operator(*args, **kwargs)
            for new, old in zip(tree_leaves(result), tree_leaves(captured), strict=True):
                if isinstance(old, torch.Tensor) and new is not old:
                    old.data.copy_(new)


class RecordingPool:
    def __init__(self, device):
        self.capture_stream = contextlib.nullcontext

    def warm_up(self, launch_kernels):
        launch_kernels()

    def capture(self, launch_kernels):
        with RecordedGraph() as graph:
            launch_kernels()
        return graph


def masked_attention(query, key, value, packing, window, scale, dropout):
    """In place of the varlen kernel: it reads the sequences from `cu_seqlens` alone."""
    tokens = torch.arange(len(query), dtype=torch.int32)
    sequences = torch.searchsorted(packing.cu_seqlens, tokens, right=True)
    distance = tokens[:, None] - tokens
    visible = (sequences[:, None] == sequences) & (distance >= 0) & (distance < (window or len(query)))
    heads_first = (tensor.transpose(0, 1) for tensor in (query, key, value))
    return F.scaled_dot_product_attention(*heads_first, visible, scale=scale, enable_gqa=True).transpose(0, 1)


def use_recorded_graphs(rank=0):
    """For `run_train(before=...)`."""
    block_graphs.GraphPool = RecordingPool
    graph_trial.host_syncs_raise = contextlib.nullcontext
    setup.why_no_warm_up = lambda device, total_tokens: None
    log_prob_model.has_varlen = lambda *arguments: True
    attention.flash_varlen_attention = masked_attention
