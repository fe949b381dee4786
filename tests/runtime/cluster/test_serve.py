import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import psutil
import pytest
import ray
from ray import serve

import s1rt
from s1rt.runtime.cluster.serve import DeploymentSettings, Replica, build
from tests.support import batches

pytestmark = pytest.mark.slow


def replicas():
    children = psutil.Process().children(recursive=True)
    return {
        child for child in children if "ServeReplica" in " ".join(child.as_dict(["cmdline"])["cmdline"] or ())
    }


@pytest.fixture
def client(cluster, vela_bundle):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    ray.init(cluster.address, log_to_driver=False)
    try:
        serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
        serve.run(build({"bundle": str(vela_bundle.folder), "backend": "cpu", "replicas": "2"}))
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client:
            yield client
    finally:
        serve.shutdown()
        ray.shutdown()


def test_two_replicas_answer_and_a_killed_one_is_replaced(client, vela_bundle):
    with s1rt.load(vela_bundle.folder, "cpu") as model:
        bodies = [{"model": model.name, **batches.request(n)} for n in range(8)]
        expected = [model.system_one_request(body) for body in bodies]

    def failures():
        with ThreadPoolExecutor(4) as pool:
            responses = list(pool.map(lambda body: client.post("/v1/systemone", json=body), bodies))
        for response, answer in zip(responses, expected, strict=True):
            if response.is_success:
                batches.assert_same_answer(response.json(), answer)
        return sum(not response.is_success for response in responses)

    assert failures() == 0
    assert client.get("/ready").json() == {"ready": True}
    assert client.post("/v1/systemone", json={**bodies[0], "state": ""}).status_code == 422

    victim, survivor = replicas()
    with ThreadPoolExecutor(1) as background:
        during = background.submit(lambda: [failures() for _ in range(3)])
        victim.kill()
        assert sum(during.result()) <= 4  # Ray does not retry the requests that the victim had begun
    batches.wait_for(lambda: replicas() - {victim, survivor})
    batches.wait_for(
        lambda: serve.status().applications["default"].deployments["s1rt"].replica_states == {"RUNNING": 2}
    )
    assert failures() == 0


def test_a_replica_fails_its_health_check_with_its_model(vela_bundle):
    replica = Replica(vela_bundle.folder, DeploymentSettings(str(vela_bundle.folder), "cpu"))
    replica.check_health()
    replica._model.close()
    with pytest.raises(s1rt.BackendError):
        replica.check_health()


def test_a_replica_that_cannot_load_names_its_node_and_the_cause(vela_bundle):
    with pytest.raises(s1rt.BackendError, match=f"node {socket.gethostname()}: .*bf16"):
        Replica(vela_bundle.folder, DeploymentSettings(str(vela_bundle.folder), "cpu", precision="bf16"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "missing.*backend"),
        ({"backend": "cpu", "replicas": "0"}, ">= 1"),
        ({"backend": "cpu", "replica": 2}, "unknown"),
        ({"backend": "cpu", "overflow": "ignore"}, "ignore.*overflow"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(s1rt.S1rtError, match=message):
        build({"bundle": "bundle", **arguments})


def test_a_familys_options_reach_the_replica_as_their_own_types():
    application = build({"bundle": "b", "backend": "cpu", "overflow": "error", "noul_calibration": "false"})
    assert application._bound_deployment.init_kwargs == {"overflow": "error", "noul_calibration": False}


def test_a_replica_behind_a_public_proxy_needs_a_key_or_no_auth(vela_bundle, monkeypatch):
    client = SimpleNamespace(http_config=SimpleNamespace(host="0.0.0.0"))
    monkeypatch.setattr(serve.context, "_get_global_client", lambda: client)
    closed, opened = (
        Replica(vela_bundle.folder, DeploymentSettings("", "cpu", no_auth=each)) for each in (False, True)
    )
    with closed._model, opened._model:
        assert opened.__serve_build_asgi_app__().routes
        with pytest.raises(s1rt.S1rtError, match="no_auth=true"):
            closed.__serve_build_asgi_app__()
