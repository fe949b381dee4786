"""The toy Vela's questions and labelled tickets. The fixture `toy_bundle` is its bundle."""

import json

from tests.support.bundles import FIXTURES

DEMO = FIXTURES / "demo"
QUESTIONS = DEMO / "questions.json"
TEST = DEMO / "test.jsonl"
VALIDATION = DEMO / "validation.jsonl"
"""What the toy's calibration is fitted on."""


def lines(path=TEST):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]
