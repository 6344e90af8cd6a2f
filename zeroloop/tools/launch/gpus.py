"""Counting GPUs without torch, which takes seconds to import and may not be installed yet."""

import itertools
import os
import subprocess


def visible_gpus() -> list[str]:
    """The GPUs that a process started from here would see, as CUDA_VISIBLE_DEVICES names them."""
    if os.environ.get("DS_ACCELERATOR") == "cpu":
        return []
    try:
        listing = subprocess.check_output(["nvidia-smi", "-L"], stderr=subprocess.DEVNULL, text=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return []
    numbers = [str(number) for number in range(sum(line.startswith("GPU ") for line in listing.splitlines()))]
    named = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(numbers)).split(",")]
    # CUDA reads the list up to the first name that it does not know.
    return list(itertools.takewhile(lambda name: name in numbers or (len(name) > 4 and name in listing), named))
