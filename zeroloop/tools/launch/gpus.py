"""Counts GPUs without torch, which takes seconds to import and may not be installed yet."""

import os

from zeroloop.distributed.driver import list_gpus

UUID_PREFIX_LENGTH = len("GPU-")  # "MIG-" is as long


def visible_gpus() -> list[str]:
    """The GPUs that a child process would see, by index or UUID, as CUDA_VISIBLE_DEVICES names them."""
    if os.environ.get("DS_ACCELERATOR") == "cpu":
        return []
    lines = list_gpus()
    listing = "\n".join(lines)
    num_gpus = sum(line.startswith("GPU ") for line in lines)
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
