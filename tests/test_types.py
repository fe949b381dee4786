"""`mypy --strict` accepts the documented calls and plain dicts, and rejects a misspelt key."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support.bundles import FIXTURES

pytestmark = pytest.mark.slow

ROOT = FIXTURES.parent
PAGES = ["guard-a-service", "embedding", "vela", "cua"]
CALLS = """
from typing import Any, assert_type
import s1rt

async def main(parsed: dict[str, Any]) -> None:
    model = s1rt.load("bundle", threads=2)
    question = {"type": "choice", "criteria": {"a": None, "b": None}}
    body = {"model": "m", "state": "text", "questions": {"q": question}}
    typed: s1rt.Request = {"model": "m", "state": "text", "questions": {"q": {"preset": "pii"}}}
    model.system_one_request(body), model.system_one_request(parsed), model.system_one_request(typed)
    model.system_one("text", {"q": question}), model.system_one("text", parsed)
    response = await model.system_one_async("text", {"q": {"type": "noul", "require_full_input": True}})
    assert_type(response["answers"]["q"]["noul"], float)
    assert_type((await model.redact_async("text")).spans[0]["start"], int)
    assert_type(model.score_relevance("a", "b")["score"], float)

    model.system_one("text", {"q": {"type": "noul", "instruction": "Is it?"}})  # wrong
    model.system_one("text", {"q": {"type": "nuol"}})  # wrong
    model.system_one_request({"model": "m", "stat": "text", "questions": {}})  # wrong
    model.system_one_request({"model": "m", "state": "", "questions": {"q": {"typ": "noul"}}})  # wrong
    response["answers"]["q"]["probabilties"]  # wrong
    await model.redact_async("text", treshold=0)  # wrong
    s1rt.load("bundle", threads="2")  # wrong
"""
# Other packages are left out, as reading their types would take a minute.
CONFIG = """
[mypy]
strict = True
no_site_packages = True
ignore_missing_imports = True
follow_imports = silent
[mypy-s1rt.compiler,s1rt.runtime.http.*]
follow_imports = skip
"""


def test_only_the_wrong_calls_are_rejected(tmp_path):
    for source in ("s1rt", "runtime", "scoring"):
        target = tmp_path / "s1rt" / source.removeprefix("s1rt")
        shutil.copytree(ROOT / source, target, ignore=shutil.ignore_patterns("__pycache__"))
    programs = {"calls.py": CALLS}
    for page in PAGES:
        blocks = re.findall(
            r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text("utf-8"), re.DOTALL
        )
        programs[f"{page.replace('-', '_')}.py"] = "\n".join(blocks)
    assert all(programs.values())
    for name, text in (programs | {"mypy.ini": CONFIG}).items():
        (tmp_path / name).write_text(text, "utf-8")

    done = subprocess.run(
        [sys.executable, "-m", "mypy", *programs], cwd=tmp_path, capture_output=True, text=True
    )
    wrong = {f"calls.py:{number}" for number, line in enumerate(CALLS.split("\n"), 1) if "# wrong" in line}
    assert set(re.findall(r"^(\S+:\d+): error", done.stdout, re.MULTILINE)) == wrong, (
        done.stdout + done.stderr
    )
