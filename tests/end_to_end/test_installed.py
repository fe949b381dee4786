"""The package as a service installs it: outside the checkout, with only the [cpu] extra.

Nothing is downloaded. The dependencies that the installed metadata asks for are linked in from this
environment, and nothing else is.
"""

import json
import os
import shutil
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support import cua_cases
from tests.support.vela_cases import assert_same, load_case

ROOT = Path(__file__).parents[2]
PACKAGES = {"s1rt": "s1rt"} | {name: f"s1rt/{name}" for name in ("engines", "export", "runtime", "scoring")}
PIP = sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check", "--no-cache-dir"
OFFLINE = "--no-deps", "--no-index", "--no-build-isolation"


def run(*command, cwd, input=None):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT"))
    }
    done = subprocess.run(command, cwd=cwd, input=input, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so without what git ignores."""
    folder = tmp_path_factory.mktemp("repository") / "s1rt"
    skipped = shutil.ignore_patterns(".venv", ".git", ".*cache", "build", "fixtures", "*.egg-info", "*.pyc")
    shutil.copytree(ROOT, folder, ignore=skipped)
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--no-verify", "-m", "Everything"]):
        run("git", *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module", params=["wheel", "git URL"])
def service(request, repository, tmp_path_factory):
    """A new environment, its site-packages, and the names that installing s1rt put there."""
    folder = tmp_path_factory.mktemp("service")
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    source = f"git+{repository.as_uri()}"
    if request.param == "wheel":  # by way of the source distribution, as a release is made
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository, cwd=folder)
        (source,) = folder.glob("*.whl")
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, source, cwd=folder)
    (site / "bin").rename(folder / "scripts")
    installed = {path.name.partition("-")[0] for path in site.iterdir()}
    (own,) = metadata.distributions(path=[str(site)])
    for distribution in dependencies_of(own, {"cpu"}, {}).values():
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
    return folder, site, installed


def dependencies_of(distribution, extras, found):
    for requirement in map(Requirement, distribution.requires or ()):
        marker = requirement.marker
        wanted = not marker or any(marker.evaluate({"extra": extra}) for extra in {"", *extras})
        if wanted and requirement.name not in found:
            found[requirement.name] = metadata.distribution(requirement.name)
            dependencies_of(found[requirement.name], requirement.extras, found)
    return found


def test_every_source_file_is_installed_and_nothing_but_s1rt(service, repository):
    _, site, installed = service
    expected = {
        Path(package, path.relative_to(repository / folder))
        for folder, package in PACKAGES.items()
        for path in (repository / folder).rglob("*.*")
    }
    assert installed == {"s1rt"}
    assert {
        path.relative_to(site) for path in (site / "s1rt").rglob("*.*") if path.suffix != ".pyc"
    } == expected


def test_it_answers_from_copied_bundles_without_the_export_tools(service, vela_bundle, cua_image_bundle):
    folder, site, _ = service
    assert not {"torch", "transformers", "peft", "onnx", "polygraphy"} & {
        path.name for path in site.iterdir()
    }
    vela, cua = load_case("all_kinds"), cua_cases.load_case("image-jpeg")
    for bundle, request, response in (
        (vela_bundle, vela.request, vela.response),
        (cua_image_bundle, cua["request"], cua["response"]),
    ):
        copy = shutil.copytree(bundle.folder, folder / bundle.manifest.family)
        answer = run(
            folder / "bin/python", "scripts/s1rt", "ask", copy, cwd=folder, input=json.dumps(request)
        )
        assert_same(json.loads(answer), response, 1e-4)
