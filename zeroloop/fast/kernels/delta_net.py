"""The gated delta net between its projections: our convolution, then fla-core's kernels with fixed configs.

Left to itself, fla compiles and times dozens of configs for each kernel, which takes about three minutes.
In the shapes, T is the number of tokens in the micro-batch.
"""

import sys
from functools import cache

import torch
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from torch import Tensor
from triton.runtime import Autotuner, KernelInterface

from zeroloop.fast.kernels.causal_conv import CausalConv
from zeroloop.fast.kernels.compiling import run_compiling_in_parallel
from zeroloop.model.attention import Packing

HOPPER = (9, 0)  # its compute capability
CHUNK_TOKENS = 64  # fla's scan takes this many at a time

# For heads of 128 on Hopper, by kernel name. Other GPUs get the first config that fla offers them, its smallest.
HOPPER_CONFIGS = {
    "l2norm_fwd_kernel": {"BT": 32, "num_warps": 4},
    "l2norm_bwd_kernel": {"BT": 32, "num_warps": 4},
    "layer_norm_gated_fwd_kernel": {"BT": 32, "num_warps": 4},
    "layer_norm_gated_bwd_kernel": {"BT": 32, "num_warps": 4},
    "chunk_gate_cumsum_fwd_scalar_kernel": {"num_warps": 1},
    "chunk_gate_cumsum_bwd_scalar_kernel": {"num_warps": 1},
    "chunk_local_cumsum_scalar_kernel": {"num_warps": 1},
    "chunk_gated_delta_rule_fwd_kernel_intra_sub_chunk": {"BK": 64, "num_stages": 2},
    "chunk_gated_delta_rule_fwd_kernel_inter_solve": {"BK": 64, "BV": 64, "num_warps": 2, "num_stages": 1},
    "chunk_gated_delta_rule_fwd_kernel_wy": {"num_warps": 4, "num_stages": 3},
    "chunk_gated_delta_rule_fwd_kernel_h_blockdim64": {"BV": 64, "num_warps": 4, "num_stages": 3},
    "chunk_fwd_kernel_o": {"BK": 64, "BV": 64, "num_warps": 4},
    "chunk_bwd_kernel_dv_local": {"num_warps": 4, "num_stages": 2},
    "chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64": {"BV": 64, "num_warps": 4, "num_stages": 2},
    "chunk_gated_delta_rule_bwd_kernel_wy_dqkg": {"BK": 64, "BV": 128, "num_warps": 4, "num_stages": 1},
}


def gated_delta_net(
    qkv: Tensor,  # [1, T, (2 * key_heads + value_heads) * head_dim], before the convolution
    output_gate: Tensor,  # [1, T, value_heads * head_dim]
    beta: Tensor,  # [1, T, value_heads]
    log_decay: Tensor,  # [1, T, value_heads], in fp32
    conv_weight: Tensor,  # [qkv's width, 4]
    norm_weight: Tensor,  # [head_dim]
    norm_eps: float,
    packing: Packing,
) -> Tensor:
    """The convolution, the delta rule and the gated norm, within each sequence. Returns `output_gate`'s shape."""
    use_fixed_configs()
    num_tokens = qkv.shape[1]
    head_dim = len(norm_weight)
    value_dim = output_gate.shape[-1]
    key_dim = (qkv.shape[-1] - value_dim) // 2

    parts = CausalConv.apply(
        qkv.squeeze(0), conv_weight, packing.position_ids(num_tokens), (key_dim, key_dim, value_dim)
    )
    query, key, value = (part.view(1, num_tokens, -1, head_dim) for part in parts)
    output, _ = chunk_gated_delta_rule(
        query,
        key,
        value,
        log_decay,
        beta,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=packing.cu_seqlens,
        chunk_indices=packing.chunks(num_tokens, CHUNK_TOKENS),  # fla would wait for the GPU to make its own
    )
    output = rms_norm_gated(output, output_gate.unflatten(-1, (-1, head_dim)), norm_weight, None, eps=norm_eps)
    return output.flatten(2)


def compile_for(key_heads: int, value_heads: int, kernel_size: int, head_dim: int, dtype: torch.dtype) -> None:
    """A forward and a backward pass on a few tokens."""
    device = torch.device("cuda", torch.cuda.current_device())
    length = 16
    width = (2 * key_heads + value_heads) * head_dim

    def ones(*shape: int) -> Tensor:
        return torch.ones(shape, dtype=dtype, device=device, requires_grad=True)

    def both_passes() -> None:
        packing = Packing(torch.tensor([0, length], dtype=torch.int32, device=device), length, [length])
        beta = ones(1, length, value_heads)
        inputs = (ones(1, length, width), ones(1, length, value_heads * head_dim), beta, -beta.float())
        gated_delta_net(*inputs, ones(width, kernel_size), ones(head_dim), 1e-6, packing).sum().backward()

    run_compiling_in_parallel(both_passes, device)


@cache
def use_fixed_configs() -> None:
    """Leave each of these kernels a single config, of those that fla offers on this GPU. Triton then times none."""
    on_hopper = torch.cuda.get_device_capability() == HOPPER
    for name, autotuner in autotuners().items():
        wanted = HOPPER_CONFIGS[name].items() if on_hopper else {}.items()
        matches = [config for config in autotuner.configs if wanted <= config.all_kwargs().items()]
        autotuner.configs = (matches or autotuner.configs)[:1]


def autotuners() -> dict[str, Autotuner]:
    """Those of the kernels in HOPPER_CONFIGS, wherever this release of fla keeps them."""
    found = {}
    prefixes = (
        "fla.ops.common",
        "fla.ops.gated_delta_rule",
        "fla.ops.utils",
        "fla.modules.norm.l2norm",
        "fla.modules.norm.fused_norm_gate",
    )
    for module_name, module in list(sys.modules.items()):
        if not module_name.startswith(prefixes):
            continue
        for name in HOPPER_CONFIGS.keys() & vars(module).keys():
            kernel = vars(module)[name]
            while isinstance(kernel, KernelInterface) and not isinstance(kernel, Autotuner):
                kernel = kernel.fn  # the autotuner may be wrapped in `triton.heuristics`
            if isinstance(kernel, Autotuner):
                found[name] = kernel
    return found
