import os
import sys
from pathlib import Path

import pytest
import yaml

from s1rt.runtime.bundle.bundle import Bundle
from s1rt.runtime.http.settings import BODY_TIMEOUT
from s1rt.store.shipping import push
from tests.support.bundles import FIXTURES
from tests.support.servers import PATIENCE, Process

OBJECTS = list(yaml.safe_load_all((FIXTURES.parent / "examples/kubernetes.yaml").read_text()))
POD = OBJECTS[0]["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]


@pytest.mark.parametrize("described", OBJECTS, ids=lambda each: each["kind"])
def test_each_object_meets_the_schema(described):
    import kubernetes_validate

    kubernetes_validate.validate(described, "1.33", strict=True)


def test_the_grace_period_outlasts_the_sleep_and_the_slowest_request():
    deadline = float(CONTAINER["args"][CONTAINER["args"].index("--deadline") + 1])
    sleep = float(CONTAINER["lifecycle"]["preStop"]["exec"]["command"][1])
    assert POD["terminationGracePeriodSeconds"] > sleep + BODY_TIMEOUT + deadline


def test_the_containers_command_serves_a_reference_under_a_key_and_answers_its_probes(tmp_path):
    reference = push(Bundle.open(FIXTURES / "format-1"), str(tmp_path / "store"))
    here = {
        "s1rt": Path(sys.executable).with_name("s1rt"),
        "$(REFERENCE)": str(reference),
        "0.0.0.0": "127.0.0.1",
        "8000": "0",
    }
    command = [here.get(word, word) for word in CONTAINER["command"] + CONTAINER["args"]]
    (key,) = (variable["name"] for variable in CONTAINER["env"] if "valueFrom" in variable)
    with Process(
        command, tmp_path / "log", env=os.environ | {key: "made-up", "S1RT_CACHE": str(tmp_path / "cache")}
    ) as server:
        server.wait_until_ready()
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert server.client.get(CONTAINER[probe]["httpGet"]["path"]).status_code == 200
        assert server.client.get("/v1/models").status_code == 401
        server.popen.terminate()
        assert server.popen.wait(PATIENCE) == 0
