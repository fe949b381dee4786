"""The manual's examples run: each `sh` or `python` block that follows a line `<!-- tested -->`.

A page's blocks run in order, in a folder with `fixtures/`, `examples/` and the bundle `toy`. A block of
output that follows `<!-- output -->` must be what the block before it printed, apart from rounding.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from s1rt.cli import app
from tests.support import bundles, commands

pytestmark = pytest.mark.slow

ROOT = bundles.FIXTURES.parent
BLOCK = re.compile(r"<!-- (tested|output) -->\n+```(\w*)\n(.*?)```", re.DOTALL)
NUMBER = re.compile(r"(\d+\.\d+)")
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [page for page in MANUAL if BLOCK.search(page.read_text("utf-8"))]


@pytest.fixture
def workspace(tmp_path, monkeypatch, toy_bundle):
    for folder in ("fixtures", "examples", "benchmarks"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    shutil.copytree(toy_bundle.folder, tmp_path / "toy")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def run_shell(script, capfd):
    """Run a script, and return what it printed. Plain s1rt commands run in this process, to save imports."""
    lines = [line for line in script.replace("\\\n", " ").splitlines() if line.strip()[:1] not in "#"]
    if not all(line.startswith("s1rt ") and not re.search(r"[|&;<>$*`]", line) for line in lines):
        done = subprocess.run(["bash", "-euo", "pipefail", "-c", script], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout
    printed = ""
    for line in lines:
        outcome = commands.run(capfd, *shlex.split(line, comments=True)[1:])
        assert outcome.status == 0, line + outcome.out + outcome.err
        printed += outcome.out
    return printed


def words_and_numbers(text):
    parts = NUMBER.split(text)
    return [part.split() for part in parts[::2]], [float(part) for part in parts[1::2]]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_and_print_what_it_shows(page, workspace, capfd):
    names, printed = {}, ""
    for mark, language, text in BLOCK.findall(page.read_text("utf-8")):
        if mark == "output":
            words, numbers = words_and_numbers(text)
            assert words_and_numbers(printed) == (words, pytest.approx(numbers, abs=0.011)), printed
        elif language == "python":
            exec(text, names)
            printed = capfd.readouterr().out
        else:
            assert language == "sh"
            printed = run_shell(text, capfd)


def test_the_task_guides_are_among_the_pages_that_run():
    guides = {"README.md", "guard-a-service.md", "ship-a-fine-tune.md", "verification.md"}
    assert guides <= {page.name for page in PAGES}


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_commands_that_need_a_published_model_or_a_server_at_least_parse(page):
    scripts = "".join(re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.DOTALL)).replace("\\\n", " ")
    group = typer.main.get_command(app)
    for line in re.findall(r"^s1rt ([^|&;<>\n]*)", scripts, re.MULTILINE):
        name, *arguments = shlex.split(line, comments=True)
        group.commands[name].make_context(name, arguments).close()  # raises on an unknown or missing option
