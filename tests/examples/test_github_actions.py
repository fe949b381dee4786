import os
import re
import shlex
import shutil
import subprocess
import time
from importlib import metadata
from pathlib import Path

import pytest
from typer.main import get_command

from s1rt.cli import app
from s1rt.runtime.cache import cached, is_cached

ROOT = Path(__file__).parents[2]
WORKFLOW = ROOT / "examples" / "github-actions.yml"


def commands(program):
    return re.findall(rf"^ +(?:run: )?({program} .*)$", WORKFLOW.read_text(), re.MULTILINE)


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on PATH")
def test_actionlint_accepts_the_workflow(tmp_path):
    config = tmp_path / "actionlint.yaml"
    config.write_text("self-hosted-runner:\n  labels: [rtx4090]\n")
    result = subprocess.run(["actionlint", "-config-file", config, WORKFLOW], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_workflows_commands_parse():
    lines = [shlex.split(line)[1:] for line in commands("s1rt")]
    assert [name for name, *_ in lines] == ["compile", "verify", "verify", "slim"]
    parsed = [get_command(app).commands[name].make_context(name, rest).params for name, *rest in lines]
    assert parsed[1]["backend"] == parsed[3]["backend"] == "tensorrt"
    assert parsed[2]["require_gpu"]


def test_the_workflow_installs_extras_that_exist():
    extras = ",".join(re.findall(r"s1rt\[(.*?)\]", WORKFLOW.read_text())).split(",")
    assert set(extras) <= set(metadata.metadata("s1rt").get_all("Provides-Extra"))


def test_pruning_drops_only_the_entries_that_went_unused(tmp_path, monkeypatch):
    monkeypatch.setenv("S1RT_CACHE", str(tmp_path))
    keys = ("used again", "unused")

    def entry(key):
        return cached("graphs", key, lambda folder: (folder / "file").write_text(key))

    for key in keys:
        entry(key)
    long_ago = time.time() - 8 * 86_400
    for path in tmp_path.rglob("*"):
        os.utime(path, (long_ago, long_ago))
    entry("used again")

    [prune] = commands("find")
    subprocess.run(prune, shell=True, check=True)
    assert [is_cached("graphs", key) for key in keys] == [True, False]
    assert prune in (ROOT / "docs" / "ci.md").read_text()
