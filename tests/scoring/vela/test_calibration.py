import pytest

from s1rt.scoring.vela.calibration import Anchor, Calibration, LengthRule, NoulCalibration, SparseRule

RULE = LengthRule((Anchor(10, 0.4), Anchor(1000, 0.1)))


def pii_threshold(gate):
    calibration = Calibration({"set:*": 0.3, "span:*": 0.5}, pii_length_rule=RULE, pii_sparse_gate=gate)
    return calibration.router_threshold("pii", ["name"], 100)


@pytest.mark.parametrize(("tokens", "threshold"), [(0, 0.4), (10, 0.4), (100, 0.2), (10**6, 0.1)])
def test_the_length_rule_is_straight_on_logarithmic_axes_and_flat_outside(tokens, threshold):
    assert RULE.threshold(tokens) == pytest.approx(threshold, abs=1e-15)


@pytest.mark.parametrize(
    ("gate", "spans", "value", "rule"),
    [
        (SparseRule(3, 0.6), 3, 0.6, "pii:length+sparse"),
        (SparseRule(3, 0.6), 4, 0.2, "pii:length"),
        (SparseRule(-1, 0.6), 0, 0.2, "pii:length"),
        (SparseRule(3, 0.1), 0, 0.2, "pii:length"),
    ],
)
def test_the_gate_raises_the_threshold_of_texts_with_few_spans(gate, spans, value, rule):
    settled = pii_threshold(gate).after_sparse_rule({0.5: spans}.__getitem__)
    assert (settled.value, settled.rule) == (pytest.approx(value), rule)


def test_noul_calibration_takes_certainty():
    assert NoulCalibration(T=2, b=0).apply(0.0) == pytest.approx(1e-6, rel=1e-5)
    assert NoulCalibration(T=2, b=0).apply(1.0) == pytest.approx(1 - 1e-6, abs=1e-9)
