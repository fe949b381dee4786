"""What the machine, or its container, gives this process."""

import contextlib
import ctypes
import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

from s1rt.runtime.errors import S1rtError


def thread_count(root: Path = Path("/")) -> int:
    """S1RT_THREADS, or else the usable cores within the tightest CPU quota of this process's cgroups."""
    if named := os.environ.get("S1RT_THREADS"):
        if not named.isdecimal() or not int(named):
            raise S1rtError(f"S1RT_THREADS must be a positive whole number, not {named!r}.")
        return int(named)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroups(root, "cpu"):
        for files in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):  # cgroup v2, v1
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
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


_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", ("active_file", "inactive_file", "file_mapped")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "memory.stat",
        ("total_active_file", "total_inactive_file", "total_mapped_file"),
    ),
)
"""The limit, the usage, the statistics and their names for the page cache, in cgroup v2 and v1."""


def available_bytes(root: Path = Path("/")) -> int | None:
    """Find what the machine and this process's cgroups have left. None where the system does not tell."""
    amounts = []
    with contextlib.suppress(OSError, KeyError):
        amounts.append(1024 * _numbers(root / "proc/meminfo")["MemAvailable"])
    for folder in _cgroups(root, "memory"):
        for limit, usage, statistics, names in _CGROUP_FILES:
            with contextlib.suppress(OSError, KeyError, ValueError):  # no such file, or "max"
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                active, inactive, mapped = map(_numbers(folder / statistics).__getitem__, names)
                # Mapped files may be weights in use.
                amounts.append(room + max(0, active + inactive - mapped))
    return min(amounts, default=None)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """List the container's cgroup, and those from it down to this process, such as a systemd unit's."""
    listing = ""
    with contextlib.suppress(OSError):
        listing = (root / "proc/self/cgroup").read_text()
    for mount, names in (("", ""), (controller, rf"(?:\w+,)*{controller}(?:,\w+)*")):  # cgroup v2, v1
        yield (folder := root / "sys/fs/cgroup" / mount)
        for path in re.findall(rf"^\d+:{names}:/(.+)$", listing, re.MULTILINE):
            for part in Path(path).parts:
                yield (folder := folder / part)


def _numbers(path: Path) -> dict[str, int]:
    return {
        name: int(value) for name, value in re.findall(r"^(\w+):? +(\d+)", path.read_text(), re.MULTILINE)
    }
