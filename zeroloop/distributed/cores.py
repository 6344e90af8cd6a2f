"""How many cores this process may use. Slurm and containers allow fewer than the machine has."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Logical cores, within the affinity mask, the container's quota and Slurm's allocation."""
    limits = [os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if quota := container_quota():
        limits.append(math.ceil(quota))
    allocated = os.environ.get("SLURM_CPUS_ON_NODE", "")  # not every cluster enforces it
    if allocated.isdecimal():
        limits.append(int(allocated))
    return max(1, min(limits))


def compute_cores() -> int:
    """At most one for each physical core, since a second thread on a core makes no matmul faster."""
    usable = usable_cores()
    return min(usable, psutil.cpu_count(logical=False) or usable)


def container_quota() -> float | None:
    """The limit of `docker run --cpus` or of a Kubernetes pod, in cores. None if there is none."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, and v1
        with suppress(OSError):
            quota, period = " ".join((CGROUP_ROOT / name).read_text() for name in names).split()
            if quota.isdecimal():  # "max" and "-1" mean no limit
                return int(quota) / int(period)
    return None
