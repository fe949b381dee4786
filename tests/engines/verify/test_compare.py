from dataclasses import replace

import numpy as np
import pytest
from polygraphy.comparator import Comparator

from s1rt.engines.verify.answers import answer_differences, change_of
from s1rt.engines.verify.compare import Pair, compare, differences, run_results
from s1rt.export.reference.drift import gates_for_traffic
from s1rt.runtime.plan import MarkedSpan, OptionDecision, SpanDecision
from s1rt.store.frozen.gates import ChangeMargins, Drift, Gate, Gates, gate_for_states

VALUES = np.random.default_rng(0).standard_normal((200, 16)).astype(np.float32)
LEEWAY = ChangeMargins(score=0.1, lead=0.05)


def check(actual, expected=VALUES, gate=Gate(1e-3), subject="states"):  # noqa: B008
    return compare("cpu", subject, "stage0", {"case": Pair(expected, actual)}, gate)[0]


def with_value(value, rows=0):
    changed = VALUES.copy()
    changed[rows, 3] = value
    return changed


def test_polygraphy_alone_passes_a_missing_output():
    runs = [run_results("a", {"x": VALUES}), run_results("b", {"x": VALUES, "y": VALUES})]
    assert Comparator.compare_accuracy(runs)


@pytest.mark.parametrize(
    ("actual", "expected", "cause"),
    [
        (None, VALUES, "nothing"),
        (VALUES[:-1], VALUES, "shape"),
        (VALUES.T, VALUES, "shape"),
        (VALUES.astype(np.float64), VALUES, "type"),
        (VALUES[:0], VALUES[:0], "no values"),
        (with_value(np.nan), VALUES, "NaN"),
        (with_value(np.inf), with_value(np.inf), "infinity"),
    ],
)
def test_what_cannot_be_compared_fails_at_any_tolerance(actual, expected, cause):
    result = check(actual, expected, Gate(np.inf))
    assert not result.passed and cause in result.detail


def test_no_cases_fail():
    assert not compare("cpu", "logits", "candidate", {}, Gate(1))[0].passed


def test_one_value_beyond_the_gate_fails():
    assert check(VALUES + np.float32(9e-4), subject="logits").passed
    assert not check(with_value(VALUES[0, 3] + 1.1e-3), subject="logits").passed


def test_a_huge_error_is_measured_as_a_finite_one():
    result = check(with_value(3e38), VALUES * np.float32(1e-6))
    assert not result.passed and np.isfinite(result.worst.error)


def moved(rows, by):
    actual = VALUES.copy()
    actual[rows, 3] += by
    return actual


def test_bf16_lets_one_token_in_a_hundred_stray_but_not_far_and_not_unseen():
    gate = Gate(0.1, mean=0.01, bulk=0.05)
    result, outputs = compare("bf16", "logits", "head", {"case": Pair(VALUES, moved([0, 1], 0.19))}, gate)
    assert result.passed and result.bulk.error == 0
    assert result.worst.error == pytest.approx(0.19) == np.abs(outputs[0].actual - outputs[0].expected).max()
    assert not check(moved([0, 1, 2], 0.11), gate=gate, subject="logits").passed
    assert not check(moved(range(len(VALUES) // 20 + 1), 0.06), gate=gate, subject="logits").passed
    assert not check(moved([0], 0.21), gate=gate, subject="logits").passed


def test_a_zeroed_token_fails_the_widest_gate_of_a_deep_model():
    actual = VALUES.copy()
    actual[5] = 0
    assert not check(actual, gate=Gate(0.6, mean=0.05)).passed


def test_one_odd_request_widens_only_its_own_gate():
    def gates(drift):
        return Gates({"stage0": gate_for_states(Drift(drift, drift / 10, drift))}, {}, {})

    traffic = gates_for_traffic(gates(0.02), {"a": gates(0.01), "b": gates(0.03), "odd": gates(5)})
    assert [traffic.of_case(name).tensors for name in ("a", "b", "odd")] == [
        gates(d).tensors for d in (0.03, 0.03, 5)
    ]
    off = moved([0], 1)
    pairs = {"odd": Pair(VALUES, off, Gate(2)), "a": Pair(VALUES, off)}
    assert compare("bf16", "logits", "head", pairs, Gate(0.1))[0].detail.startswith("In a,")


def test_the_numbers_of_one_answer_are_compared_apart_from_the_others():
    def response(noul):
        return {"answers": {"q.x": {"noul": noul}, "q.y": {"noul": 0.5}}, "usage": {"q": 1}}

    found = {
        q: list(answer_differences(response(0.0003), response(0.475), q, ["q", "q.y"], 0.1))
        for q in ("q", "q.y")
    }
    assert found == {"q": ["response.answers.q.x.noul is 0.475, not 0.0003"], "q.y": []}


@pytest.mark.parametrize(("probed", "allowed"), [(0.05, True), (2.0, False)])
def test_a_threshold_may_move_only_if_a_word_lay_near_the_probe_that_chose_it(probed, allowed):
    spans = (MarkedSpan(0, 1, "PERSON"), MarkedSpan(2, 3, "PERSON"))
    before = SpanDecision("q", "A B", np.array([[-1.0], [probed]]), 0.1, spans, probe_threshold=0.5)
    after = replace(before, logits=np.array([[-1.0], [probed - 0.06]]), threshold=0.95, spans=())
    assert change_of("t", "case", before, after, LEEWAY).allowed is allowed


def test_bf16_fails_a_small_error_in_every_value():
    result = check(VALUES * np.float32(1.05), gate=Gate(0.1, mean=0.01))
    assert not result.passed and "mean" in result.detail


@pytest.mark.parametrize(
    "other",
    [
        {"b": [0.5], "a": "x"},
        {"a": "y", "b": [0.5]},
        {"a": "x", "b": []},
        {"a": "x", "b": [float("nan")]},
        {"a": "x"},
    ],
)
def test_any_structural_difference_is_found(other):
    response = {"a": "x", "b": [0.5]}
    assert not list(differences(response, {"a": "x", "b": [0.5001]}, 1e-3))
    assert list(differences(response, other, 1e-3))


def choice(first):
    return OptionDecision("q", "choice", ("a", "b"), np.array([first, 1 - first]))


@pytest.mark.parametrize(
    ("lead", "allowed_change", "allowed"), [(0.51, LEEWAY, True), (0.53, LEEWAY, False), (0.51, None, False)]
)
def test_a_choice_may_change_only_in_bf16_and_only_if_it_was_close(lead, allowed_change, allowed):
    assert change_of("t", "case", choice(lead), choice(0.6), allowed_change) is None
    assert change_of("t", "case", choice(lead), choice(0.49), allowed_change).allowed is allowed


@pytest.mark.parametrize(("logit", "allowed"), [(0.05, True), (2.0, False)])
def test_a_changed_span_is_listed_and_allowed_only_near_its_threshold(logit, allowed):
    span = MarkedSpan(0, 5, "PERSON")
    before = SpanDecision("q", "Alice", np.array([[logit]]), 0.5, (span,))
    change = change_of("t", "case", before, replace(before, logits=np.array([[-0.01]]), spans=()), LEEWAY)
    assert (change.lost, change.gained, change.allowed) == ((span,), (), allowed)


@pytest.mark.parametrize("index", [0, 150_000, -1])
def test_polygraphy_gets_the_one_wrong_value_of_an_output_too_large_to_keep(index):
    expected = np.random.default_rng(0).standard_normal(300_000).astype(np.float32)
    actual = expected.copy()
    actual[index] -= 1
    result, (output,) = compare("cpu", "logits", "head", {"case": Pair(expected, actual)}, Gate(1e-3))
    assert not result.passed
    assert len(output.actual) == 131_072
    assert np.abs(output.actual - output.expected).max() == pytest.approx(1)


def test_a_few_rows_of_int8_states_are_judged_by_their_mean_error():
    rows = np.ones((2, 96), np.float32)
    one_value = rows.copy()
    one_value[0, 0] = 2  # an error of 0.5, since their scale is 2

    def passes(actual, target="int8"):
        return compare(target, "states", "stage0", {"case": Pair(rows, actual)}, Gate(0.4, 0.1))[0].passed

    assert passes(one_value) and not passes(one_value, "bf16")
    assert not passes(rows + np.float32(0.3)) and not passes(one_value * one_value)
