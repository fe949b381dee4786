import pytest

from s1rt.runtime.backends.host import available_bytes

MACHINE = {"proc/meminfo": "MemTotal:   90 kB\nMemAvailable:   8 kB\n"}
V2 = {
    "memory.max": "5000",
    "memory.current": "4000",
    "memory.stat": "file_mapped 100\ninactive_file 300\nactive_file 200",
}
V1 = {
    "memory.limit_in_bytes": "5000",
    "memory.usage_in_bytes": "4500",
    "memory.stat": "total_mapped_file 0\ntotal_inactive_file 30\ntotal_active_file 0",
}


def inside(folder, files):
    return MACHINE | {f"sys/fs/cgroup/{folder}/{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("files", "available"),
    [
        ({}, None),
        (MACHINE, 8192),
        (inside(".", V2), 1400),
        (inside(".", V2 | {"memory.max": "max\n"}), 8192),
        (inside("system.slice", V2) | {"proc/self/cgroup": "0::/system.slice/guard.service\n"}, 1400),
        (inside("memory", V1), 530),
    ],
)
def test_the_tightest_limit_counts_and_unmapped_cache_is_free(tmp_path, files, available):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_bytes(tmp_path) == available
