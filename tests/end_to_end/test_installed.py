"""The package as a service installs it: `[cpu,serve]`, in an empty environment, with no constraints.

It gets the lowest versions that pyproject.toml allows; the Docker image's test installs today's. pip
downloads them, so these tests need the package index.
"""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import venv
from importlib import metadata
from itertools import chain
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import s1rt
from s1rt.runtime.bundle.bundle import MODEL
from s1rt.runtime.families.cua.config import CONFIG
from tests.support import cua_cases
from tests.support.servers import PATIENCE, Process
from tests.support.vela_cases import assert_same, load_case

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
DEPENDENCIES, EXTRAS = PYPROJECT["project"]["dependencies"], PYPROJECT["project"]["optional-dependencies"]
PACKAGES = {"s1rt": "s1rt"} | {
    name: f"s1rt/{name}" for name in ("engines", "evaluate", "export", "runtime", "scoring", "store")
}


def environment():
    """Our variables, without those that lend packages, constrain pip or point git at this checkout."""
    own = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
    return own | {"PIP_CONSTRAINT": os.devnull}


def run(*command, cwd, input=None):
    done = subprocess.run(command, cwd=cwd, input=input, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def declared():
    lines = chain(PYPROJECT["build-system"]["requires"], DEPENDENCIES, *EXTRAS.values())
    return [requirement for requirement in map(Requirement, lines) if requirement.name != "s1rt"]


def at_lowest(line):
    """Pin a requirement to its lower bound, and keep its marker."""
    requirement = Requirement(line)
    (lowest,) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
    requirement.specifier &= f"=={lowest}"
    return str(requirement)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so without what git ignores."""
    folder = tmp_path_factory.mktemp("repository") / "s1rt"
    skipped = shutil.ignore_patterns(".venv", ".git", ".*cache", "fixtures", "*.egg-info", "*.pyc")

    def ignore(parent, names):
        return skipped(parent, names) | ({"build"} if Path(parent) == ROOT else set())  # not engines/build

    shutil.copytree(ROOT, folder, ignore=ignore)
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--no-verify", "-m", "Everything"]):
        run("git", *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def service(repository, tmp_path_factory):
    """The folder of a new environment, which holds only what installing s1rt put there."""
    folder = tmp_path_factory.mktemp("service")
    venv.create(folder, symlinks=True)
    # By way of the source distribution, as a release is made.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    source, pins = wheel.as_uri(), map(at_lowest, DEPENDENCIES + EXTRAS["cpu"] + EXTRAS["serve"])
    pip = sys.executable, "-m", "pip", "--python", folder / "bin/python"
    run(*pip, "install", "--no-compile", f"s1rt[cpu,serve] @ {source}", *pins, cwd=folder)
    return folder


@pytest.fixture(params=["vela", "cua", "classifier"])
def case(request, tmp_path):
    """A copy of a bundle, a request and its recorded response."""
    if request.param == "vela":
        bundle, recorded = request.getfixturevalue("vela_bundle"), load_case("all_kinds")
        body, response = recorded.request, recorded.response
    elif request.param == "classifier":
        _, bundle = request.getfixturevalue("tiny_encoder")("bert-tagger")
        body = {"state": "I am Nora Lind.", "questions": {"names": {"preset": "labels"}}}
        with s1rt.load(bundle.folder, "cpu") as model:
            response = model.system_one_request(body)
    else:
        bundle, recorded = request.getfixturevalue("cua_image_bundle"), cua_cases.load_case("image-jpeg")
        # The recording bears the published model's name, and the tiny adapter answers under its own.
        version = json.loads((bundle.folder / MODEL / CONFIG).read_text())["version"]
        body, response = recorded["request"], recorded["response"] | {"model": f"{version}:multimodal"}
    return shutil.copytree(bundle.folder, tmp_path / "bundle"), body, response


def test_every_dependency_is_bounded_on_both_sides():
    bounds = {str(each): {bound.operator for bound in each.specifier} for each in declared()}
    assert [line for line, operators in bounds.items() if operators not in ({">=", "<"}, {"=="})] == []


def test_the_constraints_lie_within_the_bounds():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = {canonicalize_name(name): pin for name, found, pin in (x.partition("==") for x in lines) if found}
    pinned = [(each, pins[name]) for each in declared() if (name := canonicalize_name(each.name)) in pins]
    assert pinned
    assert [str(requirement) for requirement, pin in pinned if pin not in requirement.specifier] == []


def test_every_source_file_is_installed_and_no_export_tool(service, repository):
    (site,) = service.glob("lib/*/site-packages")
    installed = {canonicalize_name(each.name): each for each in metadata.distributions(path=[str(site)])}
    assert not {"torch", "transformers", "peft", "onnx", "polygraphy"} & installed.keys()
    own = {Path(file) for file in installed["s1rt"].files if not file.parts[0].endswith((".dist-info", ".."))}
    assert own == {
        Path(package, path.relative_to(repository / folder))
        for folder, package in PACKAGES.items()
        for path in (repository / folder).rglob("*.*")
    }


def test_it_answers_from_the_command_line(service, case):
    bundle, body, response = case
    answer = run(service / "bin/s1rt", "ask", bundle, cwd=service, input=json.dumps(body))
    assert_same(json.loads(answer), response, 1e-4)


def test_it_answers_over_http(service, case, tmp_path):
    bundle, body, response = case
    command = [service / "bin/s1rt", "serve", bundle, "--port", "0"]
    with Process(command, tmp_path / "log", cwd=service, env=environment()) as server:
        server.wait_until_ready()
        assert_same(server.client.post("/v1/systemone", json=body).json(), response, 1e-4)
        assert server.client.post("/v1/systemone", content="{").is_client_error
        assert server.client.get("/metrics").is_success
        server.popen.terminate()
        assert server.popen.wait(PATIENCE) == 0
    assert "Traceback" not in server.log


def test_it_gives_help_and_refuses_a_wrong_flag(service):
    assert "--backend" in run(service / "bin/s1rt", "serve", "--help", cwd=service)
    done = subprocess.run([service / "bin/s1rt", "ask", "--wrong"], env=environment(), capture_output=True)
    assert done.returncode == 2
    assert b"No such option" in done.stderr
