"""Counts GPUs without torch, which takes seconds to import and may not be installed yet."""

import os
import subprocess

NVIDIA_SMI_TIMEOUT_SECONDS = 60
UUID_PREFIX_LENGTH = len("GPU-")  # "MIG-" is as long


def visible_gpus() -> list[str]:
    """The GPUs that a child process would see, by index or UUID, as CUDA_VISIBLE_DEVICES names them."""
    if os.environ.get("DS_ACCELERATOR") == "cpu":
        return []
    try:
        # It prints one line for each GPU: "GPU 0: NVIDIA H100 (UUID: GPU-...)".
        listing = subprocess.check_output(
            ["nvidia-smi", "-L"], stderr=subprocess.DEVNULL, text=True, timeout=NVIDIA_SMI_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return []
    num_gpus = sum(line.startswith("GPU ") for line in listing.splitlines())
    indices = [str(index) for index in range(num_gpus)]
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return indices

    visible = []
    for entry in os.environ["CUDA_VISIBLE_DEVICES"].split(","):
        device = entry.strip()
        is_known_uuid = len(device) > UUID_PREFIX_LENGTH and device in listing
        if device not in indices and not is_known_uuid:
            break  # CUDA ignores the first entry that it does not know, and all that follow
        visible.append(device)
    return visible
