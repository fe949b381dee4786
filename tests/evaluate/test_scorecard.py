from dataclasses import replace

import numpy as np
import pytest

from s1rt.evaluate.ledger import Ledger
from s1rt.evaluate.results import Bin, Confusion, SweepPoint
from s1rt.evaluate.scorecard import Scorecard
from s1rt.scoring.outcomes import Expected
from s1rt.scoring.tallies import tally
from tests.support.labelled import decided, row, scaled


def scores(kind, rows):
    card = Scorecard()
    for number, (picked, decision) in enumerate(rows):
        card.add(row(number), kind, Expected(picked), decision)
    return card.scores(kind)


def noul(expected, yes):
    return (expected,), decided("noul", ("no", "yes"), [1 - yes, yes])


@pytest.mark.parametrize("kind", ["choice", "noul", "set"])
def test_the_values_and_their_intervals_are_of_the_same_metrics(kind):
    random, ledger, rows = np.random.default_rng(0), Ledger(), []
    for number in range(40):
        decision = scaled(kind, random.normal(size=2 if kind == "noul" else 3), 1)
        picked = tuple(random.choice(decision.names, 2 if kind == "set" else 1, replace=False).tolist())
        rows.append((picked, decision if number % 10 else None))
        ledger.add(tally(kind, Expected(picked), decision.outcome if number % 10 else None))
    found = scores(kind, rows)
    assert found.refused == 4
    for name, estimate in ledger.estimates(kind).items():
        assert found.metrics[name].value == pytest.approx(estimate.value)


def test_the_charts_and_the_mistakes_are_of_the_rows():
    found = scores("noul", [noul("yes", 0.875), noul("no", 0.625), noul("no", 0.8125), (("yes",), None)])
    assert found.confusion == Confusion("rows", ("no", "yes", "(refused)"), [[0, 2, 0], [0, 1, 1], [0, 0, 0]])
    assert found.reliability == (Bin(1, 0.625, 0), Bin(2, 0.84375, 0.5))
    assert found.sweep[-8:-6] == (SweepPoint(0.85, 1, 0.5, 2 / 3), SweepPoint(0.9, None, 0, 0))
    assert [(each.line, each.after) for each in found.mistakes] == [(3, "yes (0.812)"), (2, "yes (0.625)")]
    assert found.metrics["roc_auc"].value == 1


@pytest.mark.parametrize("rows", [[noul("no", 0.25)], [(("no",), None)]])
def test_what_scikit_learn_would_call_zero_stays_undefined(rows):
    metrics = scores("noul", rows).metrics
    assert [metrics[name].value for name in ("precision", "recall", "f1", "roc_auc")] == [None] * 4


def test_options_that_never_repeat_leave_the_result_small():
    found = scores(
        "choice", [((f"a{n}",), decided("choice", (f"a{n}", f"b{n}"), [0.25, 0.75])) for n in range(200)]
    )
    assert (len(found.labels), len(found.confusion.names), len(found.mistakes)) == (255, 21, 10)
    assert np.sum(found.confusion.counts) == 200


def test_the_thresholds_in_use_are_those_of_the_rows():
    tags = decided("set", "xy", [0.25, 0.75])
    assert scores("set", [(("x",), replace(tags, threshold=at)) for at in (0.3, 0, 0.6)]).thresholds == (
        0,
        0.6,
    )
    assert scores("noul", [noul("yes", 0.875)]).thresholds == (0.5, 0.5)
    assert scores("choice", [(("x",), decided("choice", "xy", [0.25, 0.75]))]).thresholds is None
