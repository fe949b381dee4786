import pytest

from s1rt import S1rtError
from s1rt.runtime.cluster.actors import Actors, Node

HEAD = Node(cpus=0, gpus=0)


@pytest.mark.parametrize(
    ("nodes", "backend", "count", "expected"),
    [
        ([HEAD, Node(8, 0), Node(8, 0)], "auto", None, Actors(2, "cpu", 8)),
        ([Node(8, 0), Node(8, 0)], "cpu", 3, Actors(3, "cpu", 4)),
        ([Node(16, 0), Node(6, 0)], "cpu", None, Actors(2, "cpu", 8)),
        ([Node(8, 0), Node(32, 2), Node(32, 1)], "auto", None, Actors(3, "auto", 4)),
        ([Node(4, 2)], "tensorrt", None, Actors(2, "tensorrt", 2)),
        ([Node(4, 2)], "cpu", None, Actors(1, "cpu", 4)),
    ],
)
def test_actors_fill_the_cluster(nodes, backend, count, expected):
    assert Actors.probe_pass(nodes, backend, count) == expected


def test_threads_set_the_size_of_an_actor():
    nodes = [Node(8, 1), Node(7, 1)]
    assert Actors.probe_pass(nodes, "cpu", None, threads=4) == Actors(3, "cpu", 4)
    assert Actors.probe_pass(nodes, "cuda", None, threads=6) == Actors(2, "cuda", 6)
    assert Actors.probe_pass(nodes, "cpu", 4, threads=4, or_fewer=True) == Actors(3, "cpu", 4)
    with pytest.raises(S1rtError, match="each needs 9 CPUs"):
        Actors.probe_pass(nodes, "cpu", None, threads=9, or_fewer=True)


@pytest.mark.parametrize(
    ("nodes", "backend", "count"),
    [
        ([HEAD], "auto", None),
        ([Node(8, 0)], "tensorrt", None),
        ([Node(8, 1)], "cuda", 2),
        ([Node(2, 0)], "cpu", 3),
    ],
)
def test_actors_that_ray_would_wait_for_in_vain_are_refused(nodes, backend, count):
    with pytest.raises(S1rtError, match="has room for"):
        Actors.probe_pass(nodes, backend, count)


@pytest.mark.parametrize(("backend", "gpus"), [("cpu", 0), ("cuda", 1), ("tensorrt", 1), ("auto", 1)])
def test_an_actor_reserves_its_gpu_and_uses_only_its_own_cores(backend, gpus, monkeypatch):
    monkeypatch.setenv("SETTING", "on")
    assert Actors(2, backend, 3).options(["SETTING"]) == {
        "num_cpus": 3,
        "num_gpus": gpus,
        "runtime_env": {"env_vars": {"S1RT_THREADS": "3", "SETTING": "on"}},
    }
