"""The published runtime's recordings, against bundles of the tiny checkpoint."""

import numpy as np
import pytest

import s1rt
from s1rt.runtime.backends.contract import Program, Step
from s1rt.runtime.bundle.precision import Precision
from s1rt.runtime.families.vela.readouts import AXIS_LIMITS, OptionReadout, SpanReadout
from s1rt.runtime.plan import SpanDecision
from s1rt.store.frozen.read import read_frozen
from tests.support import bundles
from tests.support.checkpoints import copy_of, edited_json
from tests.support.runners import BF16_FORMS, STAND_INS, running
from tests.support.trees import ints
from tests.support.vela_cases import (
    CASES,
    METHOD_CALLS,
    assert_same,
    blocks_of,
    load_case,
    planner_for,
    recorded_logits,
)

pytestmark = pytest.mark.slow

LOGITS, PROBABILITIES, HEADS_ALONE = 2e-4, 1e-4, 4e-5


@pytest.fixture(scope="class")
def runner(request, vela_bundle):
    with running(vela_bundle, request.param) as scheduler:
        yield scheduler


@pytest.fixture(scope="module")
def model(vela_bundle):
    with s1rt.load(vela_bundle.folder, "cpu") as model:
        yield model


def assert_close(actual, expected, tolerance):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False, strict=True)


@pytest.mark.parametrize("runner", ["cpu", *STAND_INS], indirect=True)
class TestInFp32:
    @pytest.mark.parametrize("name", CASES)
    def test_a_case_gives_the_recorded_logits_of_every_window_and_the_response(self, runner, name):
        case = load_case(name)
        plan = planner_for(case.overrides, legacy=True).plan(case.request)
        logits = runner.run(plan.trees)
        for actual, recorded in zip(logits, recorded_logits(case, plan), strict=True):
            assert_close(actual, recorded, LOGITS)
        assert_same(plan.respond(logits), case.response, PROBABILITIES)

    def test_the_heads_alone_give_the_recorded_logits_from_the_recorded_inputs(self, runner):
        graphs = set()
        for case in map(load_case, CASES):
            for block in blocks_of(planner_for(case.overrides, legacy=True).plan(case.request).trees):
                if found := recorded_head_inputs(case.tensors, block):
                    hidden, readout = found
                    (call,) = readout.calls()
                    step = Step(call.graph, {"hidden": hidden, **call.inputs, **call.rows}, "logits")
                    logits = readout.logits([runner.backend.run(Program((step,), ("logits",)))["logits"]])
                    assert_close(logits, case.tensors[f"logits/{block.name}"], HEADS_ALONE)
                    graphs.add(call.graph)
        assert graphs == {"candidate", "span_router", "span_broad"}


def recorded_head_inputs(tensors, block):
    """The recorded states as one table, and a readout of its rows."""
    if (options := tensors.get(f"options/{block.name}")) is not None:
        readout = OptionReadout(ints(range(len(options))), len(options), block.readout.in_set)
        return np.vstack([options, tensors[f"query/{block.name}"]]), readout
    if (words := tensors.get(f"words/{block.name}")) is not None:
        hidden = np.vstack([words, tensors[f"labels/{block.name}"]])
        ranges = ints([(row, row) for row in range(len(words), len(hidden))])
        return hidden, SpanReadout(block.readout.graph, ints(range(len(words))), ranges)
    return None


@pytest.mark.parametrize("runner", BF16_FORMS, indirect=True)
class TestInBf16:
    def test_the_frozen_requests_stay_within_the_bf16_gate(self, runner, vela_bundle):
        frozen, kinds = read_frozen(vela_bundle.folder / "frozen"), set()
        for case in frozen.cases:
            plan = planner_for().plan(case.request)
            pairs = zip(plan.decisions(runner.run(plan.trees)), plan.decisions(case.logits), strict=True)
            for actual, expected in pairs:
                assert_close(
                    actual.scores,
                    expected.scores,
                    frozen.gates.at(Precision.BF16).answers[expected.kind].worst,
                )
                kinds.add(expected.kind)
                if not isinstance(expected, SpanDecision) and expected.threshold is None:
                    lead = expected.scores.max() - expected.scores[actual.scores.argmax()]
                    assert lead < frozen.gates.margins[Precision.BF16]
        assert kinds == {"choice", "noul", "score", "set", "span"}


@pytest.mark.parametrize("call", METHOD_CALLS, ids=lambda call: call["method"])
def test_a_method_gives_the_recorded_result(model, call):
    assert_same(getattr(model, call["method"])(**call["arguments"]), call["result"], PROBABILITIES)


def test_predict_answers_a_batch_as_it_was_recorded_one_by_one(model):
    cases = [load_case(name) for name in ("all_kinds", "choice", "window_long_word", "pii_sparse", "set")]
    results = model.predict([case.predict_request for case in cases])
    assert_same(results, [case.predict for case in cases], PROBABILITIES)


def test_the_noul_calibration_option_reaches_the_answer(vela_bundle):
    case = load_case("noul_calibration")
    with s1rt.load(vela_bundle.folder, "cpu", noul_calibration=True) as model:
        assert_same(model.system_one_request(case.request), case.response, PROBABILITIES)


def test_a_span_head_that_runs_in_tiles_gives_the_recorded_logits(model, monkeypatch):
    case = load_case("labels_70")
    monkeypatch.setitem(AXIS_LIMITS, "pairs", 99)
    assert len(blocks_of(model.planner.plan(case.request).trees)[0].readout.calls()) > 3
    assert_same(model.system_one_request(case.request), case.response, PROBABILITIES)


def test_a_checkpoint_with_a_short_window_and_no_broad_head_answers_as_recorded(tmp_path):
    cut, routed = load_case("truncate_targeted"), load_case("dispatch_no_broad_head")
    checkpoint = copy_of(bundles.VELA, tmp_path / "checkpoint")
    (checkpoint / "broad_head.safetensors").unlink()
    with edited_json(checkpoint / "config.json") as config:
        config["max_length"] = cut.overrides["max_length"]
    bundle = bundles.exported(checkpoint, tmp_path / "bundle")
    with s1rt.load(bundle.folder, "cpu", overflow="truncate") as model:
        for case in (cut, routed):
            assert_same(model.system_one_request(case.request), case.response, PROBABILITIES)
    assert cut.response["x_truncated"]
    with s1rt.load(bundle.folder, "cpu") as model, pytest.raises(s1rt.RequestError):
        model.system_one_request(cut.request)
