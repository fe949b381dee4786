from dataclasses import replace

import pytest

from s1rt.engines.reports.text import printable
from s1rt.engines.reports.verification import by_target, gpu_evidence, verdict
from s1rt.engines.verify.results import Check, Evidence, Target
from s1rt.evaluate.results import number
from s1rt.store.qualification import Qualification
from tests.support.verifications import TARGETS, failing, passing

RECORD = Qualification("RTX 4090", "audit", "2026-01-01", {})
NOTHING = "Nothing ran on a GPU in this verification."
NO_RECORD = "The engines are built, and have no record of passing on a GPU."


def on_a_gpu(name, passed, record):
    targets = (*TARGETS[:-1], Target(name, name, Evidence.GPU))
    checks = (*passing().checks, Check(name, "states", "stage0", passed))
    return passing(targets=targets, checks=checks, qualification=record)


@pytest.mark.parametrize(
    ("verification", "expected"),
    [
        (passing(), f"{NOTHING} {NO_RECORD}"),
        (passing(build=None), f"{NOTHING} The bundle has no engines."),
        (passing(targets=(replace(TARGETS[-1], skipped=None),)), f"{NOTHING} {NO_RECORD}"),
        (passing(qualification=RECORD), f"{NOTHING} Earlier, these engines passed audit verification on"),
        (on_a_gpu("cuda", True, None), NO_RECORD),
        (on_a_gpu("tensorrt", True, RECORD), "These engines passed audit verification on RTX 4090"),
        (on_a_gpu("tensorrt", False, RECORD), "Earlier, these engines passed"),
    ],
)
def test_no_gpu_run_is_implied_that_did_not_happen(verification, expected):
    assert gpu_evidence(verification).startswith(expected)


def test_a_target_with_no_check_has_not_passed():
    found = [(each.status, each.summary) for each in by_target(failing(checks=failing().checks[1:]))]
    assert found == [
        ("skipped", "No check of it finished."),
        ("passed", "2 checks passed, 1 on cached outputs"),
        ("failed", "2 of 4 checks failed"),
        ("skipped", "There is no GPU."),
    ]


def test_the_verdict_counts_checks_and_cases():
    assert verdict(passing()) == "5 checks passed, on 2 cases in standard mode."
    assert verdict(failing(cases=("one",), mode="fast")) == "2 of 7 checks failed, on 1 case in fast mode."
    assert verdict(passing(checks=())) == "No check ran, so nothing is verified."


def test_numbers_keep_three_digits():
    values = (0.0, -0.0, 3.456e-7, 9.25e-3, 1 / 120, 0.871671, 1.0, 123.0, 999.9, 2e30, 1200, None)
    written = "0 0 3.46e-7 0.00925 0.00833 0.872 1.00 123 1.00e3 2.00e30 1,200 \u2013"
    assert " ".join(map(number, values)) == written
    assert [number(value, "+") for value in (-0.00031, 0.0, 0.022)] == ["-0.000310", "0", "+0.0220"]


def test_only_unprintable_characters_are_spelt_out():
    assert printable("a\0\x1b\u202e\ud800\uffff") == r"a\x00\x1b\u202e\ud800\uffff"
    assert printable("é\t😀\r\n日本") == "é\t😀\n日本"
