"""Qwen3.5's gated delta net on all packed sequences at once, through the kernels of fla-core."""

from typing import TYPE_CHECKING, Any

import torch.nn.functional as F
from torch import Tensor, nn

from zeroloop.fast.block_modules import BlockForward, BlockPass
from zeroloop.model.attention import current_packing
from zeroloop.model.probe import describe, hooked
from zeroloop.model.recurrent import EachSequenceAlone

if TYPE_CHECKING:
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

INPUT_PROJECTIONS = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
PARTS = {*INPUT_PROJECTIONS, "conv1d", "norm", "out_proj"}
# The kernels' fixed configs are for this size, which all published models have. It also keeps them clear of the tile
# of 64 that Triton 3.4 to 3.7.0 miscompiles on Hopper.
HEAD_DIM = 128
CONVOLUTION_TOKENS = 4


def is_qwen_delta_net(module: nn.Module) -> bool:
    """Whether it has exactly the parts of Qwen3.5's. The probe checks that it uses them in the same way."""
    return {name for name, _ in module.named_children()} == PARTS


def why_no_kernels(modules: list["Qwen3_5GatedDeltaNet"]) -> str | None:
    """Compiles the kernels, so that a failure turns off only them."""
    for module in modules:
        if {module.head_k_dim, module.head_v_dim} != {HEAD_DIM}:
            return f"they need heads of {HEAD_DIM}"
        if module.conv_kernel_size != CONVOLUTION_TOKENS:
            return f"they need a convolution over {CONVOLUTION_TOKENS} tokens"
        if {module.activation, module.norm.activation} != {"silu"}:
            return "they need the SiLU activation"
        if hooked(module.conv1d) or hooked(module.norm) or not isinstance(module.forward, EachSequenceAlone):
            return "a delta net is replaced or hooked"
    try:
        from zeroloop.fast.kernels import delta_net as kernels

        kernels.compile_for(
            modules[0].num_k_heads,
            modules[0].num_v_heads,
            modules[0].conv_kernel_size,
            HEAD_DIM,
            modules[0].conv1d.weight.dtype,
        )
    except ImportError as error:
        return f'{error.name} is missing: pip install ".[kernels]"'
    except Exception as error:
        return f"fla-core cannot run here: {describe(error)}"
    return None


class DeltaNetForward(BlockForward):
    kind = "delta nets"
    module: "Qwen3_5GatedDeltaNet"

    def forward(self, block_pass: BlockPass, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        """From [1, T, hidden] to [1, T, hidden]."""
        from zeroloop.fast.kernels.delta_net import gated_delta_net

        packing = current_packing()
        if packing is None:  # the rows are padded
            return self.own_forward(x, *args, **kwargs)
        module = self.module
        qkv = module.in_proj_qkv(x)
        output_gate = module.in_proj_z(x)
        beta = module.in_proj_b(x).sigmoid()
        log_decay = -module.A_log.float().exp() * F.softplus(module.in_proj_a(x).float() + module.dt_bias)
        output = gated_delta_net(
            qkv,
            output_gate,
            beta,
            log_decay,
            module.conv1d.weight.squeeze(1),
            module.norm.weight,
            module.norm.variance_epsilon,
            packing,
        )
        return module.out_proj(output)
