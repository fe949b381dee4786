"""Tells whether more models fit the host's memory. Linux would not refuse them, but kill the process."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", ("active_file", "inactive_file", "file_mapped")),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "memory/memory.stat",
        ("total_active_file", "total_inactive_file", "total_mapped_file"),
    ),
)
"""The limit, the usage, the statistics and their names for the page cache, in cgroup v2 and v1."""


def available_bytes(root: Path = Path("/")) -> int | None:
    """Find what the machine and this process's cgroups have left. None where the system does not tell."""
    amounts = []
    with contextlib.suppress(OSError, KeyError):
        amounts.append(1024 * _numbers(root / "proc/meminfo")["MemAvailable"])
    for folder in _cgroups(root):
        for limit, usage, statistics, names in _CGROUP_FILES:
            with contextlib.suppress(OSError, KeyError, ValueError):  # no such file, or "max"
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                active, inactive, mapped = map(_numbers(folder / statistics).__getitem__, names)
                amounts.append(
                    room + max(0, active + inactive - mapped)
                )  # mapped files may be weights in use
    return min(amounts, default=None)


def _cgroups(root: Path) -> Iterator[Path]:
    """List the container's cgroup, and those from it down to this process, such as a systemd unit's."""
    yield (folder := root / "sys/fs/cgroup")
    with contextlib.suppress(OSError):
        for path in re.findall(r"^0::/(.+)$", (root / "proc/self/cgroup").read_text(), re.MULTILINE):
            for part in Path(path).parts:
                yield (folder := folder / part)


def _numbers(path: Path) -> dict[str, int]:
    return {
        name: int(value) for name, value in re.findall(r"^(\w+):? +(\d+)", path.read_text(), re.MULTILINE)
    }
