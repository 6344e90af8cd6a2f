"""Stand-ins for the kernels' modules, which need a GPU."""

import sys
from types import SimpleNamespace

import torch

from zeroloop.fast import setup
from zeroloop.model.head import score_in_torch


def use_stand_in_kernels(ops_class):
    """Call it in a rank's process. `ops_class` takes the place of TritonOps."""
    setup.why_no_warm_up = lambda *_: None
    setup.why_no_kernels = lambda *_: None
    sys.modules["zeroloop.fast.kernels.operations"] = SimpleNamespace(TritonOps=ops_class)
    sys.modules["zeroloop.fast.kernels.cross_entropy"] = SimpleNamespace(score_in_triton=score_in_torch)
    optimizer = SimpleNamespace(accumulate=torch.Tensor.add_, replace_adamw_step=lambda optimizer: None)
    sys.modules["zeroloop.fast.kernels.optimizer"] = optimizer
