"""Runs `s1rt batch`, and reads what it wrote."""

import contextlib
import json
import subprocess
import sys
import time

import pytest

QUESTIONS = {
    "team": {"type": "choice", "instructions": "Which team?", "criteria": {"billing": None, "shipping": None}}
}


def request(number):
    return {"state": f"Parcel {number} is late. " * (1 + number % 3), "questions": QUESTIONS}


def write_requests(path, count, bad=()):
    """Row n has the id n with leading zeros. The rows in `bad` have no state."""
    rows = (
        {"id": f"{n:04}", **request(n), **({"state": ""} if n in bad else {})} for n in range(1, count + 1)
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_same_answer(found, expected):
    """Shared passes change the order of FP32 sums."""
    assert found["answers"]["team"]["probabilities"] == pytest.approx(
        expected["answers"]["team"]["probabilities"], abs=1e-5
    )
    assert (found["model"], found["usage"]) == (expected["model"], expected["usage"])


def assert_complete(path, model, count, bad=()):
    """Every row of `write_requests` is there once, in order, and a spread of them have their own answers."""
    lines = read_lines(path)
    assert [(line["row"], line["id"]) for line in lines] == [(n, f"{n:04}") for n in range(1, count + 1)]
    assert {line["row"] for line in lines if "error" in line} == set(bad)
    for line in lines[:: 1 + count // 40]:
        if "error" not in line:
            assert_same_answer(line, model.system_one_request({"model": model.name, **request(line["row"])}))


@contextlib.contextmanager
def start(*arguments, program=("-m", "s1rt")):
    command = [sys.executable, *program, "batch", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def wait_for_rows(process, path, count):
    wait_for(
        lambda: process.poll() is not None or (path.exists() and path.read_bytes().count(b"\n") >= count)
    )
    assert process.poll() is None, process.stderr.read()
