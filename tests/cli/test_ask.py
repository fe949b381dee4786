import io
import json
import re
import sys
from functools import partial
from unittest.mock import Mock

import pytest

from s1rt.runtime.families.decider.planner import DeciderPlanner
from tests.support import commands
from tests.support.vela_cases import FIXTURES

BUNDLE = FIXTURES.parent / "format-1"
CHAT = '{"user": "I am Nora Lind", "answer": "ok"}'


@pytest.fixture
def ask(capfd):
    return partial(commands.run, capfd, "ask", BUNDLE)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (["-q", "Is it late?"], r"(yes|no) \(\d+% yes\)\n"),
        (["-q", "Is it late?", "--window", "16"], r"(yes|no) \(\d+% yes, the highest of \d windows\)\n"),
        (["--choice", "a,b", "--choice", "c=x, or y"], r"[abc]\n( +\d+%  [abc]\n){3}"),
        (["--score", "low,high"], r"(low|high) \(score 0\.\d\d, from 0 to 1\)\n +\d+%  low\n +\d+%  high\n"),
        (["--set", "a,b", "--threshold", "0"], r"a, b\n( +\d+%  [ab]\n){2}"),
        (["--span", "a", "--threshold", "0"], r'1 span\n +\d+%  a  2-40  user": "I am Nora Lind.*ok\n'),
        (["--preset", "halu", "--context", "x", "--threshold", "1"], r"halu: no spans\n"),
        (["--redact", "--span", "X", "--threshold", "0"], r'\{"\[X\]": "\[X\]", "\[X\]": "\[X\]"\}\n'),
    ],
)
def test_a_question_about_text_gets_a_readable_answer(ask, arguments, pattern):
    outcome = ask("--text", CHAT, *arguments)
    assert outcome.status == 0 and re.fullmatch(pattern, outcome.out), outcome


def test_json_gives_the_spans_of_a_redaction(ask, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CHAT.encode("utf-16"))))
    result = json.loads(ask("--text", "-", "--redact", "--threshold", "0", "--json").out)
    assert "Nora" not in result["text"]
    assert "Nora" in "".join(CHAT[span["start"] : span["end"]] for span in result["spans"])


@pytest.mark.parametrize("arguments", [["--span", "a", "--threshold", "0"], ["--redact", "--threshold", "1"]])
def test_terminal_escapes_stay_text(ask, arguments):
    out = ask("--text", "a\x1b[2J\x9b\u202e\rb", *arguments).out
    assert r"a\x1b[2J\x9b\u202e\rb" in out and out.replace("\n", "").isprintable()


@pytest.mark.parametrize("line_end", ["\n", "\r"])
def test_the_lines_of_a_batch_get_a_line_each(ask, tmp_path, line_end):
    lines = [{"id": name, "state": "Hi.", "questions": {name: {"type": "noul"}}} for name in "ab"]
    (tmp_path / "in.jsonl").write_text(line_end.join(map(json.dumps, lines)))
    out = ask(tmp_path / "in.jsonl", "--threads", "1", "--precision", "fp32").out
    assert [list(json.loads(line)["answers"]) for line in out.splitlines()] == [["a"], ["b"]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--text", "x"], "Give --question"),
        (["--choice", "a,b"], "Give it with --text"),
        (["in.json", "--text", "x"], "use --questions"),
        (["--text", "x", "--choice", "a,b", "--set", "c"], "one question at a time"),
        (["--text", "x", "--choice", "a,a"], "twice"),
        (["--text", "x", "--redact", "-q", "Is it?"], "--redact takes only"),
        (["--text", "x", "--preset", "halu"], "--context"),
        (["--text", "7 " * 9000, "-q", "Is it?"], "would lose"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_question_that_cannot_be_asked_says_why(ask, arguments, cause):
    outcome = ask(*arguments)
    assert outcome.status == 2 and cause in outcome.err


def test_a_threshold_that_would_change_nothing_is_refused(ask):
    outcome = ask("--text", CHAT, "-q", "Is it late?", "--threshold", "0.9")
    assert outcome.status == 2 and "--threshold is for sets and spans" in outcome.err


def test_decider_is_not_asked_a_question_without_words(ask, monkeypatch):
    monkeypatch.setattr("s1rt.runtime.loading.open_planner", lambda _: Mock(DeciderPlanner))
    outcome = ask("--text", CHAT, "--choice", "a,b")
    assert outcome.status == 2 and "Give it with --question" in outcome.err
