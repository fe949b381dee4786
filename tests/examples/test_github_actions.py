import os
import re
import shlex
import shutil
import subprocess
import time
import tomllib
from pathlib import Path

import pytest
import yaml
from typer.main import get_command

from s1rt.cli import app
from s1rt.store.cache import cached, is_cached

ROOT = Path(__file__).parents[2]
WORKFLOW = ROOT / "examples" / "github-actions.yml"
JOBS = yaml.safe_load(WORKFLOW.read_text())["jobs"]


def commands(program):
    return re.findall(
        rf"^ +(?:run: )?({program} [^>\n]*)", WORKFLOW.read_text().replace("\\\n", ""), re.MULTILINE
    )


def steps(job, key, start):
    return [step for step in JOBS[job]["steps"] if step.get(key, "").startswith(start)]


def shell(script, folder, **variables):
    """Run a script as GitHub does, and return what it prints."""
    own = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    environment = own | {"RUNNER_TEMP": str(folder)} | variables
    return subprocess.check_output(["bash", "-e", "-c", script], cwd=folder, env=environment, text=True)


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on PATH")
def test_actionlint_accepts_the_workflow(tmp_path):
    config = tmp_path / "actionlint.yaml"
    config.write_text("self-hosted-runner:\n  labels: [rtx4090]\n")
    result = subprocess.run(["actionlint", "-config-file", config, WORKFLOW], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_workflows_commands_parse():
    lines = [shlex.split(line)[1:] for line in commands("s1rt")]
    assert [name for name, *_ in lines] == ["compile", "verify", "verify", "eval", "compare", "slim", "push"]
    parsed = [get_command(app).commands[name].make_context(name, rest).params for name, *rest in lines]
    assert {parsed[n]["backend"] for n in (1, 3, 4, 5)} == {"tensorrt"}
    assert parsed[2]["require_gpu"]
    assert list(parsed[4]["max_changed"]) == ["0.02"]


def test_what_may_quote_the_requests_stays_on_the_runner_and_the_reference_is_published(tmp_path):
    stand_in, summary = 's1rt() { echo "said by $1"; }\n', tmp_path / "summary"
    for name in ("Score", "Compare", "Push"):
        [step] = steps("qualify", "name", name)
        printed = shell(stand_in + step["run"], tmp_path, GITHUB_STEP_SUMMARY=str(summary))
        assert printed == "said by slim\n" * (name == "Push")
    assert (tmp_path / "gates.log").read_text() == "said by eval\nsaid by compare\n"
    assert summary.read_text() == "Serve `said by push`\n"


def test_the_workflow_installs_extras_that_exist():
    extras = ",".join(re.findall(r"'\.\[(.*?)\]'", WORKFLOW.read_text())).split(",")
    assert set(extras) <= set(
        tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    )


@pytest.mark.parametrize("job", JOBS)
def test_every_install_takes_the_constraints_of_the_named_commit(job, tmp_path):
    commit = shell(
        """
        git init --quiet user@origin && cd user@origin
        for pins in named later; do
            echo $pins > constraints.txt && git add .
            git -c user.name=Test -c user.email=test@example.com -c commit.gpgsign=false commit -qm $pins
        done
        git rev-parse --short HEAD~
        """,
        tmp_path,
    ).strip()
    stand_ins = """
        pip() { test "$1 $2" = "install -c"; cat "$3"; }
        .venv/bin/pip() { pip "$@"; }
        python() { :; }
    """
    [install] = steps(job, "name", "Install s1rt")
    url = f"{tmp_path}/user@origin@{commit}"
    printed = shell(stand_ins + install["run"], tmp_path, S1RT_GIT_URL=url, GITHUB_PATH=os.devnull)
    assert printed.split() == ["named"] * install["run"].count("pip install")


def test_the_bundle_travels_in_the_cache_and_only_reports_are_artifacts():
    uploads = [step["with"] for job in JOBS for step in steps(job, "uses", "actions/upload-artifact")]
    assert [upload["path"].split() for upload in uploads] == [["report", "!report/polygraphy"]] * 2 + [
        [
            f"{folder}/{name}"
            for folder in ("evaluation", "comparison")
            for name in ("summary.md", "junit.xml")
        ]
    ]
    [saved] = steps("compile", "uses", "actions/cache/save")
    [restored] = steps("qualify", "uses", "actions/cache/restore")
    assert saved["with"]["path"] == restored["with"]["path"]
    assert saved["with"]["key"] == JOBS["compile"]["outputs"]["cache-key"]
    assert restored["with"]["fail-on-cache-miss"]


@pytest.mark.parametrize("source", [WORKFLOW, ROOT / "docs" / "ci.md"], ids=lambda path: path.name)
def test_pruning_drops_only_the_entries_that_went_unused(source, tmp_path, monkeypatch):
    monkeypatch.setenv("S1RT_CACHE", str(tmp_path / "cache"))
    keys = ("used again", "unused")

    def entry(key):
        return cached("graphs", key, lambda folder: (folder / "file").write_text(key))

    for key in keys:
        entry(key)
    long_ago = time.time() - 8 * 86_400
    for path in tmp_path.rglob("*"):
        os.utime(path, (long_ago, long_ago))
    shell("touch -d '1 minute ago' started", tmp_path)
    entry("used again")

    [prune] = re.findall(r"^ *(find .*)$", source.read_text(), re.MULTILINE)
    shell(prune, tmp_path)
    assert [is_cached("graphs", key) for key in keys] == [True, False]
