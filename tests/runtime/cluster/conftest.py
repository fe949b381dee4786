"""A real Ray on loopback: a head without CPUs, and two worker nodes with one each."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import psutil
import pytest
from ray._private import ray_constants
from ray._private.node import Node
from ray.cluster_utils import Cluster

SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, keeps every node on 127.0.0.1
    "RAY_enable_worker_prestart": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_raylet_start_wait_time_s": "120",
    "RAY_health_check_period_ms": "1000",
    "no_proxy": "*",
}


def add_node(cluster, cpus):
    cluster.add_node(num_cpus=cpus, num_gpus=0, node_ip_address="127.0.0.1", include_dashboard=False)


@pytest.fixture
def lose_a_worker(cluster):
    """Kills a worker node, which is replaced only after the test."""
    yield lambda: cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
    if len(cluster.worker_nodes) < 2:
        add_node(cluster, 1)


@pytest.fixture(scope="package")
def cluster():
    home = Path(tempfile.mkdtemp(prefix="ray"))  # pytest's folders are too long for a socket's path
    others = set(psutil.Process().children(recursive=True))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**SETTINGS, "HOME": str(home), "RAY_TMPDIR": str(home)}.items():
            patch.setenv(name, value)
        patch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)  # read from the environment at import
        # With the dashboard and statistics off, Ray 2.61 still starts this process, which asks the clouds'
        # metadata services where it runs and then reports to Ray's makers that statistics are off.
        patch.setattr(Node, "start_api_server", lambda *_, **__: None)
        cluster = Cluster()
        try:
            for cpus in (0, 1, 1):
                add_node(cluster, cpus)
            assert "dashboard" not in cluster.head_node.all_processes
            yield cluster
        finally:
            started = set(psutil.Process().children(recursive=True)) - others
            cluster.shutdown()
            for process in started:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            shutil.rmtree(home, ignore_errors=True)
