import os

import pytest

from s1rt.runtime.backends.host import thread_count
from s1rt.runtime.errors import S1rtError


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "10000 100000\n"}, 1),
        ({"cpu.max": "6400000 100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
        ({"cpu.max": "800000 100000", "a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ({"a/b/cpu.max": "300000 100000", "a/other/cpu.max": "100000 100000"}, 3),
        ({"cpu/c/cpu.cfs_quota_us": "500000\n", "cpu/c/cpu.cfs_period_us": "100000\n"}, 5),
    ],
)
def test_threads_are_the_usable_cores_within_the_containers_quota(files, threads, tmp_path, monkeypatch):
    monkeypatch.delenv("S1RT_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    own = {"proc/self/cgroup": "4:cpuset:/other\n3:cpu,cpuacct:/c\n0::/a/b\n"}
    for name, text in (own | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert thread_count(tmp_path) == threads


def test_the_variable_overrides_the_machine(monkeypatch):
    monkeypatch.setenv("S1RT_THREADS", "37")
    assert thread_count() == 37


@pytest.mark.parametrize("value", ["0", "-1", "1.5", "many"])
def test_a_bad_variable_is_refused(value, monkeypatch):
    monkeypatch.setenv("S1RT_THREADS", value)
    with pytest.raises(S1rtError, match="S1RT_THREADS must be a positive whole number"):
        thread_count()
