"""Chooses a rank's device. A machine that has GPUs trains on its CPU only if the user asks for that."""

import os
import re
import socket

import torch
from deepspeed.accelerator import get_accelerator

from zeroloop.config import UserError
from zeroloop.distributed import driver


def choose_device(local_rank: int) -> torch.device:
    accelerator = get_accelerator().device_name()
    if accelerator == "cpu":
        check_no_gpu_is_passed_over()
        return torch.device("cpu")
    if accelerator != "cuda":
        raise UserError(f"zeroloop runs on CUDA or the CPU, and DeepSpeed chose {accelerator}. Set DS_ACCELERATOR=cpu.")

    if local_rank >= torch.cuda.device_count():
        fix = "Lower --num_gpus or the hostfile's slots, or check CUDA_VISIBLE_DEVICES."
        if "SLURM_STEP_NUM_TASKS" in os.environ:
            fix = "Start one task for each GPU, and let every task see them all: --gpus-per-node, not --gpus-per-task."
        raise UserError(
            f"There are more ranks than GPUs on {socket.gethostname()}, which shows {torch.cuda.device_count()}. {fix}"
        )
    check_torch_has_kernels_for(local_rank)
    return torch.device("cuda", local_rank)


def check_no_gpu_is_passed_over() -> None:
    """DeepSpeed takes the CPU whenever torch cannot start CUDA, whatever the reason."""
    if driver.cpu_was_asked_for():
        return
    if failure := driver.driver_failure():
        raise UserError(f"{failure} {driver.CPU_FIX}")
    if not driver.list_gpus():
        return
    build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    problem = f"This machine has a GPU, but torch {torch.__version__}, {build}, cannot use it."
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        problem += f" CUDA_VISIBLE_DEVICES is {os.environ['CUDA_VISIBLE_DEVICES']}."
    raise UserError(f"{problem} {driver.CPU_FIX} {driver.Hardware.query().advice()}")


def check_torch_has_kernels_for(index: int) -> None:
    """Torch calls a GPU that is too old available, and fails only at the first kernel."""
    architectures = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    if not architectures:  # as on ROCm
        return
    major, minor = torch.cuda.get_device_capability(index)
    if 10 * major + minor < min(architectures):
        hardware = driver.Hardware(driver=None, capability=float(f"{major}.{minor}"))
        raise UserError(f"torch {torch.__version__} has no kernels for GPU {index}. {hardware.advice()}")
