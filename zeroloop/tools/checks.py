"""The checks of `doctor` that need torch, as one rank runs them. Each imports what it needs, since that may fail."""

import importlib
import os
import platform
import time
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, requires, version
from typing import Any

from zeroloop.config import Settings, UserError
from zeroloop.config.project import SHIPPED_PROJECT
from zeroloop.config.units import GIB
from zeroloop.tools import project
from zeroloop.tools.launch.layout import NETWORK_FIX

TORCH_CURE = "Install a CUDA build of torch for this GPU, in this Python; on aarch64, use NVIDIA's PyTorch image."
INSTALL_CURE = "In zeroloop's checkout, with this Python, run: pip install -c constraints.txt ."
TORCHAO_CURE = "PEFT refuses an old torchao, such as that in NVIDIA's images. Run: pip uninstall torchao"
NCCL_CURE = "Set NCCL_SOCKET_IFNAME to the nodes' shared interface; NCCL_DEBUG=INFO shows which it takes."


def report(name: str, text: str, cure: str | None = None, fatal: bool = True) -> bool:
    """Print a finding: on a node's first rank, or wherever it is a failure. Returns whether all may go on."""
    failed, local = bool(cure) and fatal, os.environ.get("LOCAL_RANK", "0")
    if local == "0" or failed:
        line = f"{'FAIL' if failed else 'warn' if cure else 'ok':5}{name:15}{text}"
        print(line + (f" (rank {local})" if local != "0" else "") + (f"\n{'':20}{cure}" if cure else ""), flush=True)
    return not failed


def attempt(name: str, check: Callable[[], str], cure: str, fatal: bool = True) -> bool:
    try:
        text = check()
    except UserError as error:
        return report(name, "refused", str(error), fatal)
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        return report(name, reason, TORCHAO_CURE if "torchao" in reason else cure, fatal)
    return report(name, text)


def run(variables: dict[str, Any], gpus: int) -> None:
    os.environ.update({name: str(value) for name, value in variables.items()})
    if not (check_packages() and check_gpus(gpus) and check_work()):
        raise SystemExit(1)


def check_packages() -> bool:
    def load(name: str) -> Callable[[], str]:
        return lambda: supported(name, str(importlib.import_module(name).__version__))

    if not attempt("torch", load("torch"), TORCH_CURE):
        return False  # the others would only repeat it
    found = [attempt(name, load(name), INSTALL_CURE) for name in ("deepspeed", "transformers", "peft", "datasets")]
    # Transformers imports these two whenever they are installed, so a broken one stops every run.
    for name in ("torchvision", "torchao"):
        if is_installed(name):
            found.append(attempt(name, load(name), f"It does not match this torch. Run: pip uninstall {name}"))
    if is_installed("bitsandbytes"):
        cure = "Only quantization_bit needs it. Upgrade it, or set BNB_CUDA_VERSION to a CUDA that it was built for."
        attempt("bitsandbytes", quantise, cure, fatal=False)
    return all(found)


def supported(name: str, found: str) -> str:
    """Another trainer in the same Python may have put its own versions in the place of ours."""
    from packaging.requirements import Requirement

    for wanted in map(Requirement, (is_installed("zeroloop") and requires("zeroloop")) or ()):
        if wanted.name == name and not wanted.marker and not wanted.specifier.contains(found, prereleases=True):
            raise ImportError(f"this is {found}, and zeroloop needs {wanted}")
    return found


def is_installed(name: str) -> bool:
    try:
        return bool(version(name))
    except PackageNotFoundError:
        return False


def quantise() -> str:
    import bitsandbytes
    import torch

    device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
    bitsandbytes.functional.quantize_4bit(torch.ones(64, 64, device=device), quant_type="nf4")
    return str(bitsandbytes.__version__)


def check_gpus(shown: int) -> bool:
    """`shown` is the count of nvidia-smi."""
    import torch

    if not torch.cuda.is_available():
        build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
        if shown:
            cure = "Update the driver, or install a torch for its CUDA." if torch.version.cuda else TORCH_CURE
            return report("GPU", f"nvidia-smi shows {shown}, but torch, {build}, sees none", cure)
        cure = "Training will use the CPU. If there is a GPU, check nvidia-smi, CUDA_VISIBLE_DEVICES and --gpus all."
        return report("GPU", f"none; torch is {build}, for {platform.machine()}", cure, fatal=False)
    report(
        "CUDA",
        f"{torch.version.cuda}, GPUs: {torch.cuda.device_count()}, kernels: {' '.join(torch.cuda.get_arch_list())}",
    )
    number = min(int(os.environ["LOCAL_RANK"]), torch.cuda.device_count() - 1)

    def launch() -> str:
        card = torch.cuda.get_device_properties(number)
        torch.cuda.set_device(number)
        torch.ones(8, device="cuda").add(1).sum().item()  # the list of kernels cannot say which newer GPUs run them
        free, total = (each / GIB for each in torch.cuda.mem_get_info())
        memory = (
            f"{total:.1f} GiB unified with the host's" if card.is_integrated else f"{free:.1f} of {total:.1f} GiB free"
        )
        return f"{card.name}, sm_{card.major}{card.minor}, {memory}"

    if not attempt("GPU", launch, f"If it is not full, this torch has no kernels for it. {TORCH_CURE}"):
        return False
    bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return report("bf16", "yes" if bf16 else "no", None if bf16 else "Training will use fp16.", fatal=False)


def check_work() -> bool:
    work = Work()
    checks = [
        ("matrix product", work.multiply, TORCH_CURE),
        ("attention", work.attend, TORCH_CURE),
        ("rendezvous", work.connect, NETWORK_FIX),
        *[("all-reduce", work.reduce, NCCL_CURE)] * (os.environ["WORLD_SIZE"] != "1"),
        ("engine step", work.step, INSTALL_CURE),
    ]
    return all(attempt(*check) for check in checks)


class Work:
    def __init__(self) -> None:
        import torch

        from zeroloop.model.device import DTYPES, choose_precision

        self.gpu = torch.cuda.is_available()
        self.device = torch.device("cuda", torch.cuda.current_device()) if self.gpu else torch.device("cpu")
        self.precision: Any = choose_precision("auto", self.device)
        self.dtype = DTYPES[self.precision]

    def seconds(self, action: Callable[[], Any]) -> float:
        """The best of three, since the first loads kernels. Reading the result waits for the device."""
        times = []
        for _ in range(3):
            start = time.perf_counter()
            action().flatten()[0].item()
            times.append(time.perf_counter() - start)
        return min(times)

    def multiply(self) -> str:
        from zeroloop.model.device import measure_flops

        return f"{measure_flops(self.device, self.dtype) / 1e12:.3g} TFLOP/s in {self.precision}"

    def attend(self) -> str:
        import torch

        heads, tokens, size = (16, 8192, 128) if self.gpu else (2, 512, 64)
        x = torch.randn(1, heads, tokens, size, device=self.device, dtype=self.dtype, requires_grad=True)
        attention = torch.nn.functional.scaled_dot_product_attention
        seconds = self.seconds(lambda: torch.autograd.grad(attention(x, x, x, is_causal=True).sum(), x)[0])
        rate = 6 * heads * size * tokens**2 / seconds
        return f"{seconds * 1e3:.1f} ms for {tokens:,} tokens, forward and back: {rate / 1e12:.3g} TFLOP/s"

    def connect(self) -> str:
        from zeroloop.config.verbosity import silence_libraries
        from zeroloop.distributed.context import DistContext

        silence_libraries()
        self.ranks = DistContext.from_environment()
        project.shipped("train").init_distributed(self.ranks)
        return f"ranks: {self.ranks.world_size}, nodes: {len(self.ranks.nodes)}"

    def reduce(self) -> str:
        import torch

        count, gpu = self.ranks.world_size, all(self.ranks.all_gather_object(self.gpu))
        x = torch.empty(2**25 if gpu else 2**20, device=self.device)
        seconds = self.seconds(lambda: (torch.distributed.all_reduce(x.fill_(1)), x)[1])
        if not (x == count).all():
            raise UserError("The sum came out wrong. Set NCCL_P2P_DISABLE=1, and check the IOMMU and the driver.")
        rate = 2 * (count - 1) / count * x.nbytes * 8 / seconds
        return f"{seconds * 1e3:.1f} ms for {x.nbytes // 2**20} MiB: {rate / 1e9:.3g} Gbit/s"

    def step(self) -> str:
        """LoRA on a tiny Llama, so that Transformers and PEFT meet what is installed beside them."""
        import deepspeed
        import torch
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM, LlamaConfig

        sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
        model = AutoModelForCausalLM.from_config(LlamaConfig(num_hidden_layers=1, **sizes), dtype=self.dtype)
        model = get_peft_model(model, LoraConfig(target_modules="all-linear"), autocast_adapter_dtype=False)
        optimizer = torch.optim.AdamW([each for each in model.to(self.device).parameters() if each.requires_grad], 0.01)
        zero1 = SHIPPED_PROJECT / "ds_configs" / "zero1.json"
        config = project.shipped("model_setup").build_ds_config(zero1, Settings(precision=self.precision))
        config["zero_optimization"]["reduce_bucket_size"] = 2**16
        config["fp16"]["initial_scale_power"] = 4
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        ids = torch.arange(32, device=self.device)[None]
        before = engine(input_ids=ids, labels=ids).loss
        engine.backward(before, scale_wrt_gas=False)
        engine.step()
        after = engine(input_ids=ids, labels=ids).loss
        self.ranks.all_gather_object(None)  # the first rank holds the rendezvous, and must not leave early
        torch.distributed.destroy_process_group()
        if not after < before:
            raise ArithmeticError(f"the loss went from {before.item():.3f} to {after.item():.3f}")
        return f"ZeRO-1 with LoRA in {self.precision}: the loss fell from {before.item():.3f} to {after.item():.3f}"
