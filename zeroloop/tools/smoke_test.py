"""The real work that `zeroloop doctor` tries on each rank: a matmul, attention, an all-reduce and one engine step.

checks.py imports this only once it has seen torch and DeepSpeed import. Other imports stay inside the checks, where
their failure is reported.
"""

import time
from collections.abc import Callable

import deepspeed
import torch
from torch import Tensor, nn

from zeroloop.config import Settings, UserError
from zeroloop.config.project import SHIPPED_PROJECT
from zeroloop.config.verbosity import silence_libraries
from zeroloop.distributed.context import DistContext
from zeroloop.model.device import DTYPES, choose_precision, measure_flops

TIMING_ATTEMPTS = 3  # the best counts, since the first one loads kernels
GPU_ATTENTION_SHAPE = (1, 16, 8192, 128)  # (batch, heads, tokens, head_dim)
CPU_ATTENTION_SHAPE = (1, 2, 512, 64)
GPU_ALL_REDUCE_ELEMENTS = 2**25
CPU_ALL_REDUCE_ELEMENTS = 2**20


class SmokeTest:
    """Each check returns a line for the report, or raises. The last two need `join_ranks` to have run."""

    def __init__(self) -> None:
        self.on_gpu = torch.cuda.is_available()
        self.device = torch.device("cuda", torch.cuda.current_device()) if self.on_gpu else torch.device("cpu")
        self.precision = choose_precision("auto", self.device)
        self.dtype = DTYPES[self.precision]

    def time_matmul(self) -> str:
        flops_per_second = measure_flops(self.device, self.dtype)
        return f"{flops_per_second / 1e12:.3g} TFLOP/s in {self.precision}"

    def time_attention(self) -> str:
        shape = GPU_ATTENTION_SHAPE if self.on_gpu else CPU_ATTENTION_SHAPE
        qkv = torch.randn(shape, device=self.device, dtype=self.dtype, requires_grad=True)

        def forward_and_backward() -> Tensor:
            attn_out = nn.functional.scaled_dot_product_attention(qkv, qkv, qkv, is_causal=True)
            return torch.autograd.grad(attn_out.sum(), qkv)[0]

        seconds = best_seconds(forward_and_backward)
        _, heads, tokens, head_dim = shape
        flops = 6 * heads * head_dim * tokens**2  # two matmuls forward and four backward, halved by the causal mask
        tflops = flops / seconds / 1e12
        return f"{seconds * 1e3:.1f} ms for {tokens:,} tokens, forward and backward: {tflops:.3g} TFLOP/s"

    def join_ranks(self) -> str:
        """Make the process groups by the very code that training uses."""
        from zeroloop.tools import project

        silence_libraries()
        self.dist = DistContext.from_environment()
        project.shipped("train").init_distributed(self.dist)
        return f"ranks: {self.dist.world_size}, nodes: {len(self.dist.nodes)}"

    def time_all_reduce(self) -> str:
        world_size = self.dist.world_size
        all_on_gpu = all(self.dist.all_gather_object(self.on_gpu))  # every rank must choose the same size
        elements = GPU_ALL_REDUCE_ELEMENTS if all_on_gpu else CPU_ALL_REDUCE_ELEMENTS
        buffer = torch.empty(elements, device=self.device)

        def sum_ones() -> Tensor:
            torch.distributed.all_reduce(buffer.fill_(1))
            return buffer

        seconds = best_seconds(sum_ones)
        if not (buffer == world_size).all():
            raise UserError("The sum came out wrong. Set NCCL_P2P_DISABLE=1, and check the IOMMU and the driver.")
        bytes_sent = 2 * (world_size - 1) / world_size * buffer.nbytes  # by each rank of a ring: NCCL's bus bandwidth
        gigabits_per_second = 8 * bytes_sent / seconds / 1e9
        return f"{seconds * 1e3:.1f} ms for {buffer.nbytes // 2**20} MiB: {gigabits_per_second:.3g} Gbit/s"

    def take_engine_step(self) -> str:
        engine = self.build_engine()
        input_ids = torch.arange(32, device=self.device)[None]  # (1, tokens)
        loss_before = engine(input_ids=input_ids, labels=input_ids).loss
        engine.backward(loss_before, scale_wrt_gas=False)
        engine.step()
        loss_after = engine(input_ids=input_ids, labels=input_ids).loss

        self.dist.all_gather_object(None)  # a barrier: rank 0 hosts the rendezvous store, and must not exit early
        torch.distributed.destroy_process_group()
        change = f"from {loss_before.item():.3f} to {loss_after.item():.3f}"
        if not loss_after < loss_before:
            raise ArithmeticError(f"the loss went {change}")
        return f"ZeRO-1 with LoRA in {self.precision}: the loss fell {change}"

    def build_engine(self) -> deepspeed.DeepSpeedEngine:
        """LoRA on a tiny Llama, which brings out conflicts of Transformers and PEFT with other installed packages."""
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM, LlamaConfig

        from zeroloop.tools import project

        model_config = LlamaConfig(
            num_hidden_layers=1, vocab_size=64, hidden_size=64, intermediate_size=64, num_attention_heads=2
        )
        model = AutoModelForCausalLM.from_config(model_config, dtype=self.dtype)
        model = get_peft_model(model, LoraConfig(target_modules="all-linear"), autocast_adapter_dtype=False)
        model.to(self.device)
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trainable, lr=0.01)

        zero1 = SHIPPED_PROJECT / "ds_configs" / "zero1.json"
        ds_config = project.shipped("model_setup").build_ds_config(zero1, Settings(precision=self.precision))
        ds_config["zero_optimization"]["reduce_bucket_size"] = 2**16  # a tiny model needs no large bucket
        ds_config["fp16"]["initial_scale_power"] = 4  # a large loss scale would overflow, and skip the only step
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=ds_config)
        return engine


def best_seconds(action: Callable[[], Tensor]) -> float:
    seconds = []
    for _ in range(TIMING_ATTEMPTS):
        start = time.perf_counter()
        action().flatten()[0].item()  # reading the result waits for the device
        seconds.append(time.perf_counter() - start)
    return min(seconds)
