"""What the machine, or its container, gives this process."""

import contextlib
import ctypes
import math
import os
import platform
from pathlib import Path

from s1rt.runtime.errors import S1rtError

_CGROUP = Path("/sys/fs/cgroup")


def thread_count(cgroup: Path = _CGROUP) -> int:
    """S1RT_THREADS, or else the usable cores within the container's CPU quota."""
    if named := os.environ.get("S1RT_THREADS"):
        if not named.isdecimal() or not int(named):
            raise S1rtError(f"S1RT_THREADS must be a positive whole number, not {named!r}.")
        return int(named)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")):  # cgroup v2, v1
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in files).split())
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores


def release_freed_memory() -> None:
    """glibc keeps the holes in its heap resident until it is asked to give them back."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def processor_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text("utf-8", "replace").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
