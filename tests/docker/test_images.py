"""No Docker engine is needed: the Dockerfile's own commands are run in a clean virtual environment."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from s1rt.engines.slim import slim
from tests.support.servers import PATIENCE, Process

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
DOCKERFILE = ROOT / "docker/Dockerfile"
STAGES = {
    name: (parent, re.findall(r"^([A-Z]+) +(.*)$", body, re.MULTILINE))
    for parent, name, body in re.findall(
        r"^FROM (\S+) AS (\S+)$(.*?)(?=^FROM|\Z)",
        DOCKERFILE.read_text().replace("\\\n", ""),
        re.MULTILINE | re.DOTALL,
    )
}


def instructions(stage, keyword):
    """Those of the stage's parents too."""
    parent, own = STAGES[stage]
    inherited = instructions(parent, keyword) if parent in STAGES else []
    return inherited + [argument for word, argument in own if word == keyword]


@pytest.mark.parametrize("image", ["builder", "tensorrt", "cpu"])
def test_each_image_is_not_root_installs_real_extras_and_is_in_the_compose_file(image):
    assert instructions(image, "USER")[-1] not in ("0", "root")
    assert instructions(image, "COPY") == [f"--from={image}-packages /opt/s1rt /opt/s1rt"]
    extras = re.search(r"'\.\[(.*)\]'", instructions(f"{image}-packages", "RUN")[-1])[1].split(",")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(extras) <= project["optional-dependencies"].keys()
    service = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"][image]
    assert service["build"]["target"] == image


@pytest.mark.skipif(not shutil.which("hadolint"), reason="hadolint is not installed")
def test_hadolint_finds_nothing():
    run = subprocess.run(["hadolint", DOCKERFILE], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout


def test_the_cpu_images_own_commands_install_start_and_check_a_server(vela_bundle, tmp_path):
    source, venv = tmp_path / "source", tmp_path / "venv"
    source.mkdir()
    for name in re.findall(r"^!(.*)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        if (ROOT / name).exists():
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    path = os.pathsep.join([str(venv / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PYTHONPATH": "", "PIP_COMPILE": "no"}
    for command in instructions("cpu-packages", "RUN"):
        command = command.replace("/opt/s1rt", str(venv))
        run = subprocess.run(command, shell=True, cwd=source, env=environment, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
    shutil.rmtree(source)

    bundle = slim(vela_bundle, tmp_path / "bundle", "cpu")
    here = {"s1rt": venv / "bin/s1rt", "/bundle": bundle.folder, "0.0.0.0": "127.0.0.1", "8000": "0"}
    start = [here.get(word, word) for word in json.loads(instructions("cpu", "ENTRYPOINT")[-1])]
    [check] = instructions("cpu", "HEALTHCHECK")
    with Process(start, tmp_path / "log", cwd=tmp_path, env=environment) as server:
        probe = json.loads(check.partition("CMD")[2].replace("8000", str(server.client.base_url.port)))
        server.wait_until_ready()
        assert subprocess.run(probe, env=environment).returncode == 0
        body = json.loads((ROOT / "fixtures/demo/vela.json").read_text())
        assert server.client.post("/v1/systemone", json=body).json()["answers"]
        server.popen.terminate()
        assert server.popen.wait(PATIENCE) == 0
    assert subprocess.run(probe, env=environment, capture_output=True).returncode == 1
    shutil.rmtree(venv)
