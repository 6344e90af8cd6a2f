"""What each rank of `zeroloop doctor` checks: the packages, its GPU, and then the timed work of smoke_test.py.

Any import of a large library may fail here, and that is a finding. So each is inside the check that needs it.
"""

import importlib
import os
import platform
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import PackageNotFoundError, requires, version

from zeroloop.config import UserError
from zeroloop.config.units import GIB
from zeroloop.distributed import driver
from zeroloop.tools.launch.layout import NETWORK_FIX

Check = Callable[[], str]  # returns what it found, or raises

TORCH_FIX = "Install a CUDA build of torch for this GPU, in this Python; on aarch64, use NVIDIA's PyTorch image."
INSTALL_FIX = "In zeroloop's checkout, with this Python, run: pip install -c constraints.txt ."
XXHASH_FIX = "Every checkpoint needs it. With this Python, run: pip install --force-reinstall xxhash"
TORCHAO_FIX = "PEFT refuses an old torchao, such as that in NVIDIA's images. Run: pip uninstall torchao"
NCCL_FIX = "Set NCCL_SOCKET_IFNAME to the nodes' shared interface; NCCL_DEBUG=INFO shows which one NCCL uses."
BNB_FIX = "Only quantization_bit needs it. Upgrade it, or set BNB_CUDA_VERSION to a CUDA that it was built for."
NO_GPU_FIX = "Training will use the CPU. If there is a GPU, check nvidia-smi, CUDA_VISIBLE_DEVICES and --gpus all."

STATUS_WIDTH = 5
NAME_WIDTH = 15


def run(variables: Mapping[str, object], num_gpus: int) -> None:
    """The entry point of a rank's process. `variables` are RANK and its like, and `num_gpus` is nvidia-smi's count."""
    os.environ.update({name: str(value) for name, value in variables.items()})
    passed = check_packages() and check_gpus(num_gpus) and check_training()
    if not passed:
        raise SystemExit(1)


def report(name: str, text: str, fix: str | None = None, fatal: bool = True) -> bool:
    """Print a finding. With a `fix` it is a failure, or a warning if not `fatal`. Returns False for a failure.

    Any rank prints its failures, but only local rank 0 prints the rest.
    """
    if not fix:
        status = "ok"
    elif fatal:
        status = "FAIL"
    else:
        status = "warn"

    local_rank = os.environ.get("LOCAL_RANK", "0")
    line = f"{status:{STATUS_WIDTH}}{name:{NAME_WIDTH}}{text}"
    if local_rank != "0":
        line += f" (rank {local_rank})"
    if fix:
        line += "\n" + " " * (STATUS_WIDTH + NAME_WIDTH) + fix
    if local_rank == "0" or status == "FAIL":
        print(line, flush=True)
    return status != "FAIL"


def run_check(name: str, check: Check, fix: str, fatal: bool = True) -> bool:
    """Report what the check returns, or what it raises. Returns False for a failure."""
    try:
        text = check()
    except UserError as error:  # its message names its own fix
        return report(name, "refused", str(error), fatal)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        reason = f"{type(error).__name__}: {first_line}"
        return report(name, reason, TORCHAO_FIX if "torchao" in reason else fix, fatal)
    return report(name, text)


def check_packages() -> bool:
    if not check_import("torch", TORCH_FIX):
        return False  # the other imports would only repeat its error
    results = [run_check("xxhash", try_checksum, XXHASH_FIX)]  # before datasets, which would fail for its sake
    results += [check_import(name, INSTALL_FIX) for name in ("deepspeed", "transformers", "peft", "datasets")]
    # Transformers imports these two whenever they are installed, so a broken one stops every run.
    for name in ("torchvision", "torchao"):
        if is_installed(name):
            results.append(check_import(name, f"It does not match this torch. Run: pip uninstall {name}"))
    if is_installed("bitsandbytes"):
        run_check("bitsandbytes", try_quantization, BNB_FIX, fatal=False)
    return all(results)


def check_import(package: str, fix: str) -> bool:
    return run_check(package, partial(import_supported_version, package), fix)


def import_supported_version(package: str) -> str:
    """Returns the version. Installing another trainer in the same environment may have replaced ours."""
    installed = str(importlib.import_module(package).__version__)
    if not is_installed("zeroloop"):  # a bare checkout has no metadata to compare with
        return installed

    from packaging.requirements import Requirement

    for line in requires("zeroloop") or ():
        requirement = Requirement(line)
        applies = requirement.name == package and not requirement.marker  # an extra's requirement has a marker
        if applies and not requirement.specifier.contains(installed, prereleases=True):
            raise ImportError(f"this is {installed}, and zeroloop needs {requirement}")
    return installed


def is_installed(package: str) -> bool:
    try:
        return bool(version(package))
    except PackageNotFoundError:
        return False


def try_checksum() -> str:
    """Datasets may import with an xxhash that lacks the hash of our checksums."""
    import xxhash

    xxhash.xxh3_128_hexdigest(b"")
    return xxhash.VERSION


def try_quantization() -> str:
    """bitsandbytes imports even without a library for this CUDA, and fails only when it is used."""
    import bitsandbytes
    import torch

    device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
    bitsandbytes.functional.quantize_4bit(torch.ones(64, 64, device=device), quant_type="nf4")
    return str(bitsandbytes.__version__)


def check_gpus(num_gpus: int) -> bool:
    """`num_gpus` is nvidia-smi's count."""
    import torch

    if not torch.cuda.is_available():
        return report_no_cuda(num_gpus, torch.version.cuda)

    architectures = " ".join(torch.cuda.get_arch_list())
    report("CUDA", f"{torch.version.cuda}, GPUs: {torch.cuda.device_count()}, kernels: {architectures}")
    if not run_check("GPU", try_kernel_launch, f"If it is not full, this torch has no kernels for it. {TORCH_FIX}"):
        return False
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return report("bf16", "yes")
    return report("bf16", "no", "Training will use fp16.", fatal=False)


def report_no_cuda(num_gpus: int, cuda_version: str | None) -> bool:
    """Torch sees no GPU. That is a failure only if nvidia-smi does see one."""
    build = f"built for CUDA {cuda_version}" if cuda_version else "built without CUDA"
    if not driver.cpu_was_asked_for() and (failure := driver.driver_failure()):
        return report("GPU", "none, so train.py will refuse to start", f"{failure} {driver.CPU_FIX}")
    if not num_gpus:
        return report("GPU", f"none; torch is {build}, for {platform.machine()}", NO_GPU_FIX, fatal=False)
    hardware = driver.Hardware.query()
    if hardware.why_not(driver.DEFAULT_BUILD):
        fix = hardware.advice()
    else:
        fix = "Update the driver, or install a torch for its CUDA." if cuda_version else TORCH_FIX
    return report("GPU", f"nvidia-smi shows {num_gpus}, but torch, {build}, sees none", fix)


def try_kernel_launch() -> str:
    """Select this rank's GPU and run a kernel, since torch's list of architectures cannot say which newer ones work."""
    import torch

    index = min(int(os.environ["LOCAL_RANK"]), torch.cuda.device_count() - 1)
    gpu = torch.cuda.get_device_properties(index)
    torch.cuda.set_device(index)
    torch.ones(8, device="cuda").add(1).sum().item()

    free_bytes, total_bytes = torch.cuda.mem_get_info()
    if gpu.is_integrated:
        memory = f"{total_bytes / GIB:.1f} GiB unified with the host's"
    else:
        memory = f"{free_bytes / GIB:.1f} of {total_bytes / GIB:.1f} GiB free"
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {memory}"


def check_training() -> bool:
    """Each check builds on those before it, so the first failure ends them."""
    from zeroloop.tools.smoke_test import SmokeTest

    smoke_test = SmokeTest()
    checks = [
        ("matmul", smoke_test.time_matmul, TORCH_FIX),
        ("attention", smoke_test.time_attention, TORCH_FIX),
        ("rendezvous", smoke_test.join_ranks, NETWORK_FIX),
    ]
    if os.environ["WORLD_SIZE"] != "1":
        checks.append(("all-reduce", smoke_test.time_all_reduce, NCCL_FIX))
    checks.append(("engine step", smoke_test.take_engine_step, INSTALL_FIX))
    return all(run_check(name, check, fix) for name, check, fix in checks)
