"""NVIDIA's driver and GPUs as nvidia-smi reports them, and which build of torch they can run.

The installer uses this before anything is installed, so it imports only the standard library.
"""

import os
import platform
import re
import subprocess
from dataclasses import dataclass

NVIDIA_SMI_TIMEOUT_SECONDS = 60
NO_DEVICES_STATUS = 6  # nvidia-smi's exit status if the driver works, but there is no GPU
HIDES_ALL_GPUS = ("", "-1", "NoDevFiles")  # values of CUDA_VISIBLE_DEVICES; Slurm sets the last in a job without GPUs
CPU_FIX = "To train on the CPU instead, set DS_ACCELERATOR=cpu."


@dataclass(frozen=True)
class TorchBuild:
    cuda: int  # its major version
    min_driver: int
    min_capability: float  # the oldest GPUs that it has kernels for
    pins: tuple[str, ...] = ()  # what replaces the torch lines of constraints.txt


DEFAULT_BUILD = TorchBuild(cuda=13, min_driver=580, min_capability=7.5)
# The last release that pip installs for CUDA 12 without being given another index. That is on x86-64 only.
CUDA_12_BUILD = TorchBuild(cuda=12, min_driver=525, min_capability=7.0, pins=("torch==2.10.0", "torchvision==0.25.0"))


@dataclass(frozen=True)
class Hardware:
    """Either field is None if nvidia-smi does not report it."""

    driver: int | None  # its major version
    capability: float | None  # the compute capability of the newest GPU, since an old card may only drive the screen

    @classmethod
    def query(cls) -> "Hardware":
        # Two queries, since an old driver refuses all of one that names compute_cap.
        drivers = re.findall(r"^\d+(?=\.\d)", query_gpus("driver_version"), re.MULTILINE)
        capabilities = re.findall(r"^\d\d?\.\d$", query_gpus("compute_cap"), re.MULTILINE)
        return cls(min(map(int, drivers), default=None), max(map(float, capabilities), default=None))

    def why_not(self, build: TorchBuild) -> str:
        """Why it cannot run that build, or "" if nothing speaks against it."""
        needs = f"and torch for CUDA {build.cuda} needs"
        if self.capability is not None and self.capability < build.min_capability:
            return f"The GPU has compute capability {self.capability}, {needs} {build.min_capability} or later."
        if self.driver is not None and self.driver < build.min_driver:
            return f"NVIDIA's driver is version {self.driver}, {needs} {build.min_driver} or later."
        return ""

    def best_build(self) -> TorchBuild | None:
        if not self.why_not(DEFAULT_BUILD):
            return DEFAULT_BUILD
        if not self.why_not(CUDA_12_BUILD) and platform.machine() == "x86_64":
            return CUDA_12_BUILD
        return None

    def advice(self) -> str:
        """How to get a torch that can use these GPUs."""
        build = self.best_build()
        reason = self.why_not(DEFAULT_BUILD)
        if build == DEFAULT_BUILD:
            return "Install a CUDA build of torch for this GPU, and check the machine with: zeroloop doctor"
        if build == CUDA_12_BUILD:
            return f"{reason} Install the CUDA 12 build: pip install {' '.join(CUDA_12_BUILD.pins)}"
        if self.capability is not None and self.capability < CUDA_12_BUILD.min_capability:
            return f"{reason} Use a newer GPU, or first install a torch that was built for this one."
        return f"{reason} Update the driver."


def nvidia_smi(*arguments: str) -> subprocess.CompletedProcess[str] | None:
    """Returns None if it is not installed."""
    command = ["nvidia-smi", *arguments]
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=NVIDIA_SMI_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, returncode=1, stdout="", stderr="it does not answer")
    except OSError:
        return None


def query_gpus(field: str) -> str:
    """The field's value for each GPU, one to a line."""
    result = nvidia_smi(f"--query-gpu={field}", "--format=csv,noheader")
    return result.stdout if result else ""


def list_gpus() -> list[str]:
    """A line for each GPU, such as "GPU 0: NVIDIA H100 (UUID: GPU-...)", and an indented one for each MIG device."""
    result = nvidia_smi("-L")
    if result is None or result.returncode != 0:
        return []
    return [line for line in result.stdout.splitlines() if line.lstrip().startswith(("GPU ", "MIG "))]


def driver_failure() -> str:
    """A message if nvidia-smi is installed but does not work, as after an update without a reboot. Otherwise ""."""
    result = nvidia_smi("-L")
    if result is None or result.returncode in (0, NO_DEVICES_STATUS):
        return ""
    reason = (result.stdout + result.stderr).strip().partition("\n")[0].rstrip(".")
    return f"NVIDIA's driver does not work: nvidia-smi fails ({reason}). Reboot, or install the driver again."


def cpu_was_asked_for() -> bool:
    return os.environ.get("DS_ACCELERATOR") == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in HIDES_ALL_GPUS
