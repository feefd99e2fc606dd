"""This machine's processor, found without torch."""

import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def cpu_name() -> str:
    return cpu_info("model name") or platform.processor() or platform.machine()


def cpu_cores() -> int:
    """Those that this process may use, and that its container's quota lets it keep busy."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, int(min([cores or 1, *_quotas()])))


def _quotas() -> Iterator[float]:
    """The cores' worth of time that cgroups allow, in version 2 or 1."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError):
            quota, period = " ".join((CGROUP / name).read_text() for name in files).split()
            if quota.isdecimal():  # no limit is "max" or -1
                yield int(quota) / int(period)


def cpu_info(field: str) -> str:
    """Empty where the system does not say."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return next((s.partition(":")[2].strip() for s in lines if s.startswith(field)), "")
    return ""
