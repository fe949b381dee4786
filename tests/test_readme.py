"""`make demo` runs, and the manual's links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import bundles, commands

ROOT = bundles.FIXTURES.parent


@pytest.mark.slow
def test_make_demo_verifies_the_toy_routes_redacts_and_evaluates(toy_bundle, tmp_path, monkeypatch, capfd):
    """`toy_bundle` fills the cache."""
    recipe = subprocess.run(
        ["make", "--dry-run", "demo"], cwd=ROOT, capture_output=True, text=True, check=True
    ).stdout.replace("\\\n", " ")
    (tmp_path / "fixtures").symlink_to(bundles.FIXTURES)
    monkeypatch.chdir(tmp_path)
    lines = [shlex.split(line) for line in re.findall(r"^\.venv/bin/s1rt (.*)", recipe, re.MULTILINE)]
    assert [line[0] for line in lines] == ["compile", "ask", "ask", "eval"]
    assert {"team.accuracy=0.9", "injection.accuracy=0.9", "pii.f1=0.85"} <= set(lines[-1])
    outcomes = [commands.run(capfd, *line) for line in lines]
    for outcome in outcomes:  # so compile verified the bundle, and eval met its minimums
        assert outcome.status == 0, outcome.out + outcome.err
    _, routed, redacted, _ = outcomes
    assert re.search(r"team\W+billing", routed.out)
    assert redacted.out == "I am [PERSON]. Write to [EMAIL_ADDRESS] or call [PHONE_NUMBER].\n"
    assert "is a toy" in recipe and "generated" in recipe and "knows only" in recipe


def test_the_demo_says_in_a_line_that_a_model_did_not_download(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    offline = os.environ | {"PATH": path, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    command = [ROOT / "examples/trained_demo.sh", tmp_path]
    done = subprocess.run(command, env=offline, capture_output=True, text=True, check=True)
    assert ["did not download" in line for line in (done.stdout + done.stderr).splitlines()] == [True, True]


@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", bundles.TOY / "README.md", *sorted((ROOT / "docs").glob("*.md"))],
    ids=lambda p: p.name,
)
def test_links_within_the_manual_lead_somewhere(page: Path):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], target
