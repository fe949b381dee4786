"""The README's commands run, with the tiny checkpoints in place of the Hub's."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import typer

from s1rt.cli import app
from tests.support import bundles, commands

ROOT = bundles.FIXTURES.parent
README = (ROOT / "README.md").read_text("utf-8")
STAND_INS = {
    "vllm-sr/Vela-2.0-0.8B": bundles.VELA,
    "Qwen/Qwen3.5-4B": bundles.CUA_BASE,
    "cua-ai/cua-s1-4b-0.2/multimodal": bundles.CUA_ADAPTERS / "multimodal",
}


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def s1rt_commands(text):
    return [
        shlex.split(line, comments=True)
        for line in re.findall(r"^(?:\.venv/bin/)?s1rt (.*)", text, re.MULTILINE)
    ]


@pytest.fixture
def workspace(tmp_path, monkeypatch, vela_bundle, cua_image_bundle):
    """The bundles fill the cache."""
    for folder in ("fixtures", "benchmarks"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)


def test_the_commands_and_the_program_run(workspace, capfd):
    lines = s1rt_commands("".join(blocks("sh")))
    assert [line[0] for line in lines] == ["compile", "ask", "serve", "compile", "ask"]
    for name, *arguments in lines:
        if name == "serve":  # it would not return, and the HTTP tests start it
            assert typer.main.get_command(app).commands[name].make_context(name, arguments)
            continue
        outcome = commands.run(capfd, name, *(STAND_INS.get(argument, argument) for argument in arguments))
        assert outcome.status == 0, outcome.err
    (program,) = blocks("python")
    exec(program, {})
    assert 0 < float(capfd.readouterr().out) < 1


def test_make_demo_answers_a_text_and_a_screenshot(workspace, capfd):
    recipe = subprocess.run(
        ["make", "--dry-run", "demo"], cwd=ROOT, capture_output=True, text=True, check=True
    ).stdout
    outcomes = [(line[0], commands.run(capfd, *line)) for line in s1rt_commands(recipe)]
    assert all(outcome.status == 0 for _, outcome in outcomes)
    models = [json.loads(outcome.out)["model"] for name, outcome in outcomes if name == "ask"]
    assert len(models) == 2 and models[1].endswith(":multimodal")
    assert "random weights" in recipe


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda p: p.name
)
def test_links_within_the_manual_lead_somewhere(page: Path):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], target
