from types import SimpleNamespace

import numpy as np
import pytest

from s1rt.runtime.errors import RequestError
from s1rt.runtime.families.vela.model import VelaModel
from s1rt.runtime.families.vela.planner import VelaApi
from s1rt.runtime.plan import SpanDecision
from s1rt.store.frozen.format import token_ids_of
from tests.support.vela_cases import (
    CASES,
    ERRORS,
    assert_same,
    blocks_of,
    load_case,
    planner_for,
    recorded_logits,
    replay,
)


def recorded_blocks(case):
    """Name, row and block of all that the published runtime read scores from."""
    for row in case.rows:
        for block in row["blocks"]:
            if block.get("used", True):
                yield block["question"], row, block
        for number, window in enumerate(row["windows"], 1):
            (block,) = window["blocks"]
            if block["word_positions"]:
                yield (
                    f"{block['question']} (window {number})",
                    window | {"span_head": row["span_head"]},
                    block,
                )


@pytest.mark.parametrize("name", CASES)
def test_tokens_and_read_rows_equal_the_recording(name):
    case = load_case(name)
    trees = planner_for(case.overrides, legacy=True).plan(case.request).trees
    planned = {block.name: (tree.prefix, block) for tree in trees for block in tree.blocks}
    recorded = list(recorded_blocks(case))

    assert sorted(block.name for block in blocks_of(trees)) == sorted(name for name, _, _ in recorded)
    assert len(trees) == len({tuple(row["prefix_ids"]) for _, row, _ in recorded})
    for block_name, row, expected in recorded:
        prefix, block = planned[block_name]
        readout = block.readout
        assert prefix.dtype == block.ids.dtype == np.int32
        assert prefix.tolist() == row["prefix_ids"]
        assert block.ids.tolist() == expected["ids"]
        if expected["type"] == "span":
            assert readout.graph == f"span_{row['span_head']}"
            assert (readout.words - len(prefix)).tolist() == expected["word_positions"]
            assert (readout.label_ranges - len(prefix)).tolist() == expected["label_ranges"]
        else:
            assert (readout.entries - len(prefix)).tolist() == expected["ends"]
            assert readout.query - len(prefix) == expected["query"]
            assert readout.in_set == (expected["type"] == "set")
        assert all(rows.dtype == np.int32 for call in readout.calls() for rows in call.rows.values())


@pytest.mark.parametrize("name", CASES)
def test_recorded_logits_give_the_recorded_response(name):
    case = load_case(name)
    plan = planner_for(case.overrides, legacy=True).plan(case.request)
    assert_same(plan.respond(recorded_logits(case, plan)), case.response, 1e-6)


@pytest.mark.parametrize("name", CASES)
def test_recorded_logits_give_the_recorded_prediction(name):
    case = load_case(name)
    model = VelaModel(
        planner_for(case.overrides, legacy=True), SimpleNamespace(run=lambda trees: replay(case, trees))
    )
    assert_same(model.predict(case.predict_request), case.predict, 1e-6)


@pytest.mark.parametrize("name", CASES)
def test_decisions_agree_with_the_recording(name):
    case = load_case(name)
    planner = planner_for(case.overrides, legacy=True)
    plan = planner.plan(case.request)
    rows = {row["blocks"][-1]["question"]: row for row in case.rows}
    decisions = plan.decisions(recorded_logits(case, plan))

    for decision, answer in zip(decisions, case.predict["answers"], strict=True):
        assert decision.question == answer["id"]
        if not isinstance(decision, SpanDecision):
            assert_same(decision.threshold, answer.get("threshold"), 1e-12)
            assert decision.kind == case.request["questions"][answer["id"]]["type"]
            probabilities = dict(zip(decision.names, decision.probabilities.tolist(), strict=True))
            expected = answer["probabilities"]
            if decision.kind == "noul":  # which the response gives after the noul calibration
                yes = case.response["answers"][answer["id"]]["noul"]
                expected = {"no": 1 - yes, "yes": yes}
            assert_same(probabilities, expected, 1e-6)
            continue
        row, calibration = rows[answer["id"]], planner.calibration
        broad = answer["head"] == "broad"
        temperature = calibration.broad_head.temperature if broad else calibration.temperature.span
        assert decision.windowed == bool(row["windows"])
        np.testing.assert_allclose(
            decision.logits * temperature, case.tensors[f"logits/{answer['id']}"], 1e-12
        )
        assert [vars(span) for span in decision.spans] == [
            {key: span[key] for key in ("start", "end", "label")} for span in answer["spans"]
        ]


UNSAFE = {
    "special_tokens": "its text spells special tokens",
    "state_json_string": "its string is parsed",
}


@pytest.mark.parametrize("name", CASES)
def test_the_default_rules_differ_from_the_recordings_only_where_those_are_unsafe(name):
    case = load_case(name)
    ours, theirs = (planner_for(case.overrides, overflow="truncate", legacy=each) for each in (False, True))
    plan = ours.plan(case.request)
    same = np.array_equal(token_ids_of(plan.trees), token_ids_of(theirs.plan(case.request).trees))
    assert same == (name not in UNSAFE)
    if same:
        response, expected = plan.respond(recorded_logits(case, plan)), dict(case.response)
        found = response.pop("spans", {})
        for question, spans in expected.pop(
            "spans", {}
        ).items():  # ours also keep accents, and CJK after a link
            assert {(s["start"], s["label"]) for s in spans} <= {
                (s["start"], s["label"]) for s in found[question]
            }
        assert_same(response, expected, 1e-6)


OUR_REFUSALS = {
    "body_not_object": [],
    "crash_span_over_two_parts": ["questions", "q", "over"],
    "crash_broad_head_absent": ["questions", "q", "head"],
    "crash_nan_in_state": ["state", "n"],
    "crash_lone_surrogate": ["state"],
}


@pytest.mark.parametrize("case", ERRORS, ids=lambda case: case["name"])
def test_bad_requests_get_the_recorded_error_and_never_crash(case):
    planner = planner_for(case["overrides"], legacy=True)
    with pytest.raises(RequestError) as refusal:
        (VelaApi(planner, None) if case["name"] == "other_model" else planner).plan(case["request"])
    error = refusal.value
    if case["name"] in OUR_REFUSALS:
        (detail,) = error.detail
        assert (error.status, list(detail), detail["type"]) == (422, ["loc", "msg", "type"], "value_error")
        assert detail["loc"] == ["body", *OUR_REFUSALS[case["name"]]]
    else:
        assert error.status == case["status"]
        assert_same({"detail": error.detail}, case["response"], 0)
