import json
import math

import pytest

from s1rt.runtime.errors import CheckpointError, RequestError
from s1rt.runtime.families.registry import VELA
from s1rt.runtime.families.vela.samples import samples
from tests.support.vela_cases import (
    FIXTURES,
    load_case,
    planner_for,
    read,
    recorded_logits,
    write_model_files,
)

GRAPHS = ["candidate", "span_router", "span_broad"]


@pytest.fixture
def folder(tmp_path):
    write_model_files(tmp_path, {})
    return tmp_path


def opened_with(folder, name, changes, **options):
    (folder / name).write_text(json.dumps(read(folder / name) | changes))
    return VELA.open_planner(folder, GRAPHS, **options)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"thresholds": None}, "missing required field `thresholds`"),
        ({"thresholds": {"set:*": None}}, "got `null`.*thresholds"),
        ({"thresholds": {"set:*": 0.3, "span:*": 2}}, "`span:\\*` must be from 0 to 1"),
        ({"temperature": {"set": 0}}, "`set` must be above 0.*temperature"),
        ({"temperature": {"span": "hot"}}, "temperature.span"),
        ({"broad_head": {"threshold": 0.5}}, "missing required field `temperature`.*broad_head"),
        ({"noul_calibration": {"T": -1, "b": 0}}, "`T` must be above 0"),
        ({"pii_length_rule": {"anchors": [{"n_tokens": 9, "threshold": 0.1}] * 2}}, "rising"),
        ({"pii_length_rule": {"anchors": [{"n_tokens": 9, "threshold": 0}]}}, "above 0"),
        ({"pii_length_rule": None, "pii_buckets": [{"name": "all"}]}, "`max_tokens`.*pii_buckets"),
        ({"pii_sparse_gate": {"K": 0, "t_sparse": None}}, "pii_sparse_gate.t_sparse"),
        ({"pii_sparse_gate": {"K": None, "t_sparse": 0.5}}, "pii_sparse_gate.K"),
        ({"temperature": {"span": None}}, "temperature.span"),
        ({"temperature": {"span": math.nan}}, "`span` must be above 0"),
        ({"temperature": {"span": math.inf}}, "`span` must be above 0 and finite"),
        ({"noul_calibration": {"T": 1, "b": math.nan}}, "`b` must be finite"),
    ],
)
def test_a_bad_calibration_is_refused_by_file_and_key(folder, changes, cause):
    with pytest.raises(CheckpointError, match=f"calibration.json is not valid: .*{cause}.* Correct it"):
        opened_with(folder, "calibration.json", changes)


def answer(planner, name):
    case = load_case(name)
    plan = planner.plan(case.request)
    return plan.respond(recorded_logits(case, plan))


@pytest.mark.parametrize(
    "gate",
    [
        read(FIXTURES / "calibration-gate-off.json")["pii_sparse_gate"],
        {"K": -1},
        {"K": -1.0, "t_sparse": "off", "probe_threshold": None},
        {"t_sparse": 0.9},
        {},
        None,
    ],
)
def test_a_gate_that_is_off_leaves_the_length_rules_threshold(folder, gate):
    flat = {"anchors": [{"n_tokens": 1, "threshold": 0.25}]}
    gated = opened_with(folder, "calibration.json", {"pii_length_rule": flat})
    assert list(answer(gated, "pii_sparse")["thresholds"].values()) == [0.56]
    ungated = opened_with(folder, "calibration.json", {"pii_sparse_gate": gate})
    assert list(answer(ungated, "pii_sparse")["thresholds"].values()) == [pytest.approx(0.25)]


def test_a_calibration_in_the_published_shape_opens_with_its_gate_off(folder):
    (folder / "calibration.json").write_bytes((FIXTURES / "calibration-gate-off.json").read_bytes())
    thresholds = answer(VELA.open_planner(folder, GRAPHS), "pii_sparse")["thresholds"]
    assert list(thresholds.values()) == [pytest.approx(0.24)]


CALIBRATION = read(FIXTURES / "tiny/calibration.json")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("calibration.json", {"sources": {"f1": math.nan, "longest": math.inf}}),
        ("calibration.json", {"pii_buckets": [{"name": "unused beside a length rule", "threshold": None}]}),
        ("calibration.json", {"thresholds": CALIBRATION["thresholds"] | {"span:pii": None, "note": "dev"}}),
        ("calibration.json", {"temperature": CALIBRATION["temperature"] | {"choice": "1.31", "fit": None}}),
        ("calibration.json", {"noul_calibration": {"T": 2, "b": 0, "default": None}}),
        ("calibration.json", {"pii_schema": {"text": "Which?", "labels": {"AGE": None}}}),
        ("calibration.json", {"relevance_schema": {"text": "How?", "levels": ["low", {"name": "high"}]}}),
        ("config.json", {"model_name": None, "release_date": 20261002, "description": None}),
        ("config.json", {"max_length": 16384.0, "span_head": None, "best_loss": math.nan}),
    ],
)
def test_what_does_not_change_the_arithmetic_is_accepted(folder, name, changes):
    assert answer(opened_with(folder, name, changes), "all_kinds") == answer(planner_for(), "all_kinds")


def test_the_last_bucket_may_be_endless(folder):
    buckets = [{"name": 8192, "max_tokens": math.inf, "threshold": 0.1}]
    planner = opened_with(folder, "calibration.json", {"pii_length_rule": None, "pii_buckets": buckets})
    threshold = planner.calibration.router_threshold("pii", ["PERSON"], 10**9)
    assert (threshold.value, threshold.rule) == (0.1, "pii:8192")


def test_a_window_of_no_tokens_is_refused(folder):
    with pytest.raises(CheckpointError, match="max_length"):
        opened_with(folder, "config.json", {"max_length": 0})


@pytest.mark.parametrize("name", ["config.json", "calibration.json", "tokenizer.json"])
def test_a_cut_or_missing_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:50])
    with pytest.raises(CheckpointError, match=name):
        VELA.open_planner(folder, GRAPHS)
    (folder / name).unlink()
    with pytest.raises(CheckpointError, match=name):
        VELA.open_planner(folder, GRAPHS)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_give_the_same_answers(folder, encoding):
    for path in folder.iterdir():
        path.write_text(path.read_text(encoding="utf-8") + "\n\n", encoding, newline="\r\n")
    case = load_case("all_kinds")
    saved, clean = VELA.open_planner(folder, GRAPHS).plan(case.request), planner_for().plan(case.request)
    assert saved.respond(recorded_logits(case, saved)) == clean.respond(recorded_logits(case, clean))


def test_the_tokenizers_own_truncation_is_ignored(folder):
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    planner = opened_with(folder, "tokenizer.json", {"truncation": truncation})
    assert len(planner.prompt.text.encode("1234567890")) == 10


def test_an_empty_calibration_block_turns_the_broad_head_off(folder):
    assert planner_for().routing.has_broad_head
    assert not opened_with(folder, "calibration.json", {"broad_head": {}}).routing.has_broad_head


NO_THRESHOLDS = {"thresholds": {}, "pii_length_rule": None, "pii_buckets": None}


def test_a_calibration_without_thresholds_can_still_be_verified(folder):
    planner = opened_with(folder, "calibration.json", NO_THRESHOLDS)
    assert samples("standard", planner).keys() == samples("standard", planner_for()).keys()


@pytest.mark.parametrize(
    ("name", "question", "missing"),
    [
        ("toxic", {"type": "span"}, "span:toxic"),
        ("pii", {"type": "span"}, "PII"),
        ("other", {"type": "span", "head": "router"}, "span:\\*"),
        ("other", {"type": "set"}, "set:\\*"),
    ],
)
def test_a_question_whose_threshold_is_not_calibrated_must_give_one(folder, name, question, missing):
    planner = opened_with(folder, "calibration.json", NO_THRESHOLDS)
    question = question | {"criteria": {"insult": None}}
    body = {"model": "m", "state": "Hello.", "questions": {name: question}}
    with pytest.raises(RequestError, match=f"no threshold for {missing}"):
        planner.plan(body)
    question["threshold"] = 0.2
    assert planner.plan(body).trees


@pytest.mark.parametrize(
    ("argument", "variable", "default", "on"),
    [
        (None, "", False, False),
        (None, "", True, True),
        (None, " YES ", False, True),
        (None, "0", True, False),
        (False, "1", True, False),
        (True, "0", False, True),
    ],
)
def test_noul_calibration_follows_the_argument_then_the_variable_then_the_file(
    folder, monkeypatch, argument, variable, default, on
):
    monkeypatch.setenv("VELA2_NOUL_CALIBRATION", variable)
    block = {"noul_calibration": {"T": 2, "b": 0, "default": default}}
    planner = opened_with(folder, "calibration.json", block, noul_calibration=argument)
    assert (planner.noul_calibration is not None) == on
